cmake_minimum_required(VERSION 3.24)
project(gemmsmith VERSION 0.1.0 LANGUAGES C CXX)

option(GEMMSMITH_TESTS "Build the C++ tests" OFF)
option(GEMMSMITH_PYTHON "Build the Python module" OFF)
option(GEMMSMITH_C_WITH_PYTHON "Build the C library as well as the Python module" OFF)
option(GEMMSMITH_SANITIZE "Build with ASan and UBSan" OFF)
option(GEMMSMITH_PRECOMPILE "Precompile the standard and third-party headers" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(GEMMSMITH_SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
    add_compile_options(-O0)  # optimising takes longer than it saves, but for the hot code below
    add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
include(cmake/precompile.cmake)

# Everything behind the entry points. The C library, the Python module and the tests each link it.
add_library(gemmsmith_internal STATIC)
target_include_directories(gemmsmith_internal PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(gemmsmith_internal PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
gemmsmith_precompile(gemmsmith_internal)
foreach(folder core cuda jit launch backends dispatch ops)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/${folder}/*.cpp)
    target_sources(gemmsmith_internal PRIVATE ${sources})
endforeach()
add_subdirectory(src/jit)
add_subdirectory(src/api)

# Fusing a multiply with an add is free where the product is exact. Elsewhere the bits would depend on the machine.
set_property(SOURCE src/backends/cpu/microkernel.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
set_property(SOURCE src/backends/cpu/gemm.cpp PROPERTY COMPILE_OPTIONS -ffp-contract=off)

if(GEMMSMITH_SANITIZE)
    file(GLOB hot_sources src/backends/cpu/*.cpp src/backends/sm90/*.cpp src/launch/grid.cpp)
    set_property(SOURCE ${hot_sources} APPEND PROPERTY COMPILE_OPTIONS -O1)
    set_property(SOURCE ${hot_sources} PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endif()

if(GEMMSMITH_TESTS)
    enable_testing()
    add_subdirectory(tests/cpp)
endif()
