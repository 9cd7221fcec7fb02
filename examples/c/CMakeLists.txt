cmake_minimum_required(VERSION 3.24)
project(gemmsmith_c_example LANGUAGES C)

find_package(gemmsmith 0.1 REQUIRED)

add_executable(fp8_gemm fp8_gemm.c)
target_compile_features(fp8_gemm PRIVATE c_std_99)
target_link_libraries(fp8_gemm PRIVATE gemmsmith::gemmsmith)
