# A project of its own, since it must be optimised and cannot have sanitizers: Python loads it.
cmake_minimum_required(VERSION 3.24)
project(simulator LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-O2 -march=native -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)

set(root ${PROJECT_SOURCE_DIR}/../..)
set(stand_in ${root}/tests/cpp/runtime/stand_in)
include_directories(${root}/src ${stand_in})

file(GLOB_RECURSE model CONFIGURE_DEPENDS model/*.cpp)
add_library(cuda SHARED driver.cpp ${model} ${stand_in}/cubin.cpp ${stand_in}/driver.cpp)
set_target_properties(cuda PROPERTIES SOVERSION 1)
set_property(SOURCE ${stand_in}/driver.cpp PROPERTY COMPILE_OPTIONS -O0)  # it takes longer to optimise than to run

add_library(nvrtc_to_ptx SHARED nvrtc.cpp)
target_link_libraries(nvrtc_to_ptx PRIVATE ${CMAKE_DL_LIBS})
