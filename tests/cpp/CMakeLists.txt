find_package(GTest REQUIRED)
include(GoogleTest)

function(gemmsmith_test name)
    add_executable(${name} ${ARGN})
    target_link_libraries(${name} PRIVATE gemmsmith_internal GTest::gtest_main)
    gtest_discover_tests(${name} DISCOVERY_TIMEOUT 60)
endfunction()

foreach(folder calls runtime plan operations cublaslt)
    add_subdirectory(${folder})
endforeach()
