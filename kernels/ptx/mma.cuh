// Warp-level tensor-core instructions (mma.sync), which every GPU since SM80 has.
//
// One mma takes 32 bytes along K of 16 rows of a and of 8 rows of b. Lane 4g + q holds these [row, word of 4 bytes]:
//
//     a     [g, q]   [g + 8, q]    [g, q + 4]    [g + 8, q + 4]
//     b     [g, q]   [g, q + 4]
//
// and these [row of a, row of b] of the accumulator:
//
//     sums  [g, 2q]  [g, 2q + 1]   [g + 8, 2q]   [g + 8, 2q + 1]
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::ptx {

// From SM90 to SM110 the FP8 mma.sync is only a macro for conversions. Compilers before 12.4 do not know it.
constexpr bool kHasFp8Mma =
    (kInstructionSet == 89 || kInstructionSet >= 120) && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1204;

// Lanes 8i to 8i + 7 give the addresses of matrix i's rows of 16 bytes. Lane 4g + q gets word q of each matrix's row g.
DEVICE_INLINE void load_matrices(u32 (&matrices)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
                 : "r"(row)
                 : "memory");
}

DEVICE_INLINE void load_matrices(u32 (&matrices)[2], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(matrices[0]), "=r"(matrices[1])
                 : "r"(row)
                 : "memory");
}

#define GEMMSMITH_MMA(shape, types)                                           \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." types              \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "        \
                 "{%0, %1, %2, %3};"                                          \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

// sums += a * transpose(b), for two FP8 types, or BF16, FP16 or FP32 that is rounded to TF32 already.
// Where FP8 is widened, the compiler does that once for a fragment that several steps use.
template <DType kA, DType kB = kA>
DEVICE_INLINE void multiply(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    if constexpr (kA == DType::kFP32) {
        GEMMSMITH_MMA("m16n8k8", "tf32.tf32");
    } else if constexpr (kA == DType::kBF16) {
        GEMMSMITH_MMA("m16n8k16", "bf16.bf16");
    } else if constexpr (kA == DType::kFP16) {
        GEMMSMITH_MMA("m16n8k16", "f16.f16");
    } else if constexpr (!kHasFp8Mma) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const u32 upper = a[2 * half];
            const u32 lower = a[2 * half + 1];
            multiply<DType::kFP16>(
                sums,
                {widen_fp8<kA, 0>(upper), widen_fp8<kA, 0>(lower), widen_fp8<kA, 1>(upper), widen_fp8<kA, 1>(lower)},
                {widen_fp8<kB, 0>(b[half]), widen_fp8<kB, 1>(b[half])});
        }
    } else if constexpr (kA == DType::kE4M3 && kB == DType::kE4M3) {
        GEMMSMITH_MMA("m16n8k32", "e4m3.e4m3");
    } else if constexpr (kA == DType::kE4M3) {
        GEMMSMITH_MMA("m16n8k32", "e4m3.e5m2");
    } else if constexpr (kB == DType::kE4M3) {
        GEMMSMITH_MMA("m16n8k32", "e5m2.e4m3");
    } else {
        GEMMSMITH_MMA("m16n8k32", "e5m2.e5m2");
    }
}

#undef GEMMSMITH_MMA

}  // namespace gemmsmith::ptx
