cmake_minimum_required(VERSION 3.24)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 90)
endif()
project(gemmsmith_cuda_example LANGUAGES CXX CUDA)

find_package(gemmsmith 0.1 REQUIRED)

add_executable(fp8_gemm_cuda fp8_gemm.cu)
target_compile_features(fp8_gemm_cuda PRIVATE cuda_std_17)
target_link_libraries(fp8_gemm_cuda PRIVATE gemmsmith::gemmsmith)
