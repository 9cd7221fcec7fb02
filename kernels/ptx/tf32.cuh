// A warp's own TF32 product.
#pragma once

#include "kernels/ptx/base.cuh"

namespace gemmsmith::ptx {

// Ties go to even. The tensor cores would just drop the low bits.
DEVICE_INLINE u32 round_to_tf32(u32 bits) {
    if constexpr (kInstructionSet >= 90) {
        u32 rounded = 0;
        asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(__uint_as_float(bits)));
        return rounded;
    } else {
        // Older GPUs can only round ties away from zero.
        return isnan(__uint_as_float(bits)) ? 0x7fffe000 : (bits + 0xfff + (bits >> 13 & 1)) & 0xffffe000;
    }
}

// sums += a * transpose(b), where a is 16 x 8 and b is 8 x 8. Lane 4g + q holds these [row, column]:
//
//     a     [g, q]   [g + 8, q]    [g, q + 4]    [g + 8, q + 4]
//     b     [g, q]   [g, q + 4]
//     sums  [g, 2q]  [g, 2q + 1]   [g + 8, 2q]   [g + 8, 2q + 1]
DEVICE_INLINE void multiply_tf32(float (&sums)[4], const u32 (&a)[4], const u32 (&b)[2]) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace gemmsmith::ptx
