add_library(stand_in_driver SHARED stand_in/cubin.cpp stand_in/driver.cpp)
target_include_directories(stand_in_driver PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(stand_in_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)

add_library(runtime_test_support STATIC support.cpp)
target_link_libraries(runtime_test_support PUBLIC gemmsmith_internal GTest::gtest)

add_executable(cache_user cache_user.cpp)
target_link_libraries(cache_user PRIVATE runtime_test_support)

gemmsmith_test(jit_test cache_test.cpp compile_test.cpp fields_test.cpp fork_safe_test.cpp memo_test.cpp cubin_patch_test.cpp)
target_link_libraries(jit_test PRIVATE runtime_test_support)
target_compile_definitions(jit_test PRIVATE
    GEMMSMITH_SOURCE_ROOT="${PROJECT_SOURCE_DIR}" GEMMSMITH_CACHE_USER="$<TARGET_FILE:cache_user>")
add_dependencies(jit_test cache_user)

# Linking the stand-in makes it the process's libcuda.so.1. An RPATH, unlike a RUNPATH, also wins over a real driver
# in LD_LIBRARY_PATH.
gemmsmith_test(cuda_test cuda_test.cpp engine_test.cpp launch_test.cpp)
target_link_libraries(cuda_test PRIVATE runtime_test_support stand_in_driver)
target_link_options(cuda_test PRIVATE LINKER:--disable-new-dtags)

gemmsmith_test(declarations_test declarations_test.cpp)
target_include_directories(declarations_test SYSTEM PRIVATE ${GEMMSMITH_CUDA_HEADERS})
