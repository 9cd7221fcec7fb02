# Has `find_package(GTest)` fetch and build GoogleTest on a machine that lacks it. `make test` includes this file.
find_package(GTest QUIET)
if(NOT GTest_FOUND)
    message(NOTICE "GoogleTest is not installed, so it is fetched. To avoid that: apt install libgtest-dev libgmock-dev")
    include(FetchContent)
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(GTest
        GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.14.0 GIT_SHALLOW ON
        OVERRIDE_FIND_PACKAGE)
endif()
