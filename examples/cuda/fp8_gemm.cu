// Queues gemmsmith's FP8 product between a program's own kernels, on its own stream, and checks every element.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <gemmsmith/gemmsmith.hpp>
#include <memory>
#include <stdexcept>

namespace {

constexpr int kDevice = 0;
constexpr int kBlock = 128;  // elements that share a scale
constexpr int kThreads = 256;

__host__ __device__ constexpr int ceil_div(int value, int divisor) {
    return (value + divisor - 1) / divisor;
}

void check_cuda(cudaError_t status) {
    if (status != cudaSuccess) {
        throw std::runtime_error(cudaGetErrorString(status));
    }
}

template <typename T>
std::unique_ptr<T, cudaError_t (*)(void*)> device_array(int count) {
    T* memory = nullptr;
    check_cuda(cudaMalloc(&memory, count * sizeof(T)));
    return {memory, cudaFree};
}

// Fills `out` with pseudo-random integers from `least` to `most`. Such small values make the right answer exact.
template <typename T>
__global__ void fill(T* out, int count, int least, int most, unsigned seed) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index < count) {
        unsigned bits = (index + seed) * 2654435761U;
        bits = (bits ^ (bits >> 15)) * 2654435761U;
        out[index] = T(static_cast<float>(least + static_cast<int>(bits >> 16) % (most - least + 1)));
    }
}

template <typename T>
auto random_array(int count, int least, int most, unsigned seed, cudaStream_t stream) {
    auto array = device_array<T>(count);
    fill<<<ceil_div(count, kThreads), kThreads, 0, stream>>>(array.get(), count, least, most, seed);
    check_cuda(cudaGetLastError());
    return array;
}

// One thread computes one element in the plainest way, and compares it with d's.
__global__ void count_wrong(const __nv_fp8_e4m3* a, const float* a_scales, const __nv_fp8_e4m3* b,
                            const float* b_scales, const __nv_bfloat16* d, int m, int n, int k, int* wrong) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x;
    if (index >= m * n) {
        return;
    }
    const int row = index / n;
    const int column = index % n;
    const int k_blocks = ceil_div(k, kBlock);
    float sum = 0;
    for (int i = 0; i < k; ++i) {
        const float left = static_cast<float>(a[row * k + i]) * a_scales[row * k_blocks + i / kBlock];
        const float right = static_cast<float>(b[column * k + i]) * b_scales[column / kBlock * k_blocks + i / kBlock];
        sum += left * right;
    }
    if (__bfloat162float(d[index]) != __bfloat162float(__float2bfloat16_rn(sum))) {
        atomicAdd(wrong, 1);
    }
}

// Returns how many elements are wrong.
int multiply_and_check(int m, int n, int k, cudaStream_t stream) {
    const int n_blocks = ceil_div(n, kBlock);
    const int k_blocks = ceil_div(k, kBlock);
    const auto a = random_array<__nv_fp8_e4m3>(m * k, -3, 3, 1U << 24, stream);
    const auto a_scales = random_array<float>(m * k_blocks, 1, 2, 2U << 24, stream);
    const auto b = random_array<__nv_fp8_e4m3>(n * k, -3, 3, 3U << 24, stream);
    const auto b_scales = random_array<float>(n_blocks * k_blocks, 1, 2, 4U << 24, stream);
    const auto d = device_array<__nv_bfloat16>(m * n);
    const auto wrong = device_array<int>(1);
    check_cuda(cudaMemsetAsync(d.get(), 0xFF, m * n * sizeof(__nv_bfloat16), stream));  // NaN
    check_cuda(cudaMemsetAsync(wrong.get(), 0, sizeof(int), stream));

    const gemmsmith::Quantized activations{gemmsmith_matrix(a.get(), GEMMSMITH_FLOAT8_E4M3, kDevice, m, k),
                                           gemmsmith_matrix(a_scales.get(), GEMMSMITH_FLOAT32, kDevice, m, k_blocks)};
    const gemmsmith::Quantized weights{
        gemmsmith_matrix(b.get(), GEMMSMITH_FLOAT8_E4M3, kDevice, n, k),
        gemmsmith_matrix(b_scales.get(), GEMMSMITH_FLOAT32, kDevice, n_blocks, k_blocks)};
    const gemmsmith::Tensor output = gemmsmith_matrix(d.get(), GEMMSMITH_BFLOAT16, kDevice, m, n);
    gemmsmith::fp8_gemm_nt(activations, weights, output, {}, stream);

    count_wrong<<<ceil_div(m * n, kThreads), kThreads, 0, stream>>>(a.get(), a_scales.get(), b.get(), b_scales.get(),
                                                                    d.get(), m, n, k, wrong.get());
    check_cuda(cudaGetLastError());
    int count = 0;
    check_cuda(cudaMemcpyAsync(&count, wrong.get(), sizeof(count), cudaMemcpyDeviceToHost, stream));
    check_cuda(cudaStreamSynchronize(stream));
    std::printf("%d x %d x %d: %d of %d elements are wrong\n", m, n, k, count, m * n);
    return count;
}

}  // namespace

int main() {
    try {
        check_cuda(cudaSetDevice(kDevice));
        cudaStream_t stream = nullptr;
        check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        int wrong = multiply_and_check(8, 4096, 2048, stream);  // a decoding step
        wrong += multiply_and_check(2048, 4096, 1024, stream);  // a prompt
        wrong += multiply_and_check(33, 1001, 200, stream);     // nothing aligned
        check_cuda(cudaStreamDestroy(stream));
        return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
    } catch (const std::exception& error) {
        std::fprintf(stderr, "%s\n", error.what());
        return EXIT_FAILURE;
    }
}
