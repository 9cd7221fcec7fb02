add_library(stand_in_cublaslt SHARED stand_in.cpp)
target_include_directories(stand_in_cublaslt PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(stand_in_cublaslt PROPERTIES
    OUTPUT_NAME cublasLt SOVERSION 13 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/stand_in)

# Linking the stand-in makes it the copy that the process has loaded. See ../calls for the RPATH.
if(TARGET gemmsmith)
    gemmsmith_test(cublaslt_test cublaslt_test.cpp)
    target_link_libraries(cublaslt_test PRIVATE gemmsmith runtime_test_support stand_in_driver stand_in_cublaslt)
    target_link_options(cublaslt_test PRIVATE LINKER:--disable-new-dtags)
endif()

gemmsmith_test(cublaslt_declarations_test declarations_test.cpp)
target_include_directories(cublaslt_declarations_test SYSTEM PRIVATE ${GEMMSMITH_CUDA_HEADERS})
