find_package(GTest REQUIRED)
include(GoogleTest)
# Our declarations of the driver, NVRTC and cuBLASLt are compared with NVIDIA's. `make test` gets those from pip.
find_path(GEMMSMITH_CUDA_HEADERS nvrtc.h REQUIRED
          HINTS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda PATH_SUFFIXES include)

# A program has other flags than a library, so the tests' headers are precompiled for an empty one.
if(GEMMSMITH_PRECOMPILE)
    file(CONFIGURE OUTPUT empty.cpp CONTENT "")
    add_executable(test_headers ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
    target_link_libraries(test_headers PRIVATE GTest::gtest_main)
    gemmsmith_precompile(test_headers <filesystem> <gtest/gtest.h> <random> <thread>)
endif()

function(gemmsmith_test name)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE gemmsmith_internal GTest::gtest_main)
    gemmsmith_reuse_precompiled(${name} test_headers)
    # LeakSanitizer guesses the size of a loaded library's thread-local storage, and crashes where it guesses wrong.
    gtest_discover_tests(${name} DISCOVERY_TIMEOUT 60 PROPERTIES ENVIRONMENT ASAN_OPTIONS=intercept_tls_get_addr=0)
endfunction()

foreach(folder calls runtime plan operations cublaslt)
    add_subdirectory(${folder})
endforeach()
