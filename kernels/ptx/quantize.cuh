// The steps of quantising, for SM80 and later. kernels/common/quantizing.h has the rule.
#pragma once

#include "kernels/common/quantizing.h"
#include "kernels/ptx/convert.cuh"

namespace gemmsmith::ptx {

// Unlike fmaxf, this keeps a NaN.
DEVICE_INLINE float max_or_nan(float left, float right) {
    float result = 0;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(left), "f"(right));
    return result;
}

// The same for each element of a word: two of 16 bits, or one of 32.
template <DType kType>
DEVICE_INLINE u32 max_or_nan_of_words(u32 left, u32 right) {
    u32 result = 0;
    if constexpr (kType == DType::kBF16) {
        asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(left), "r"(right));
    } else if constexpr (kType == DType::kFP16) {
        asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(left), "r"(right));
    } else {
        result = __float_as_uint(max_or_nan(__uint_as_float(left), __uint_as_float(right)));
    }
    return result;
}

// Two E4M3 codes, the first in the low byte.
DEVICE_INLINE u16 pack_e4m3(float first, float second) {
    u16 codes = 0;
    if constexpr (kInstructionSet >= 89) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(second), "f"(first));
    } else {
        codes = static_cast<u16>(round_to_e4m3(first) | round_to_e4m3(second) << 8);
    }
    return codes;
}

DEVICE_INLINE u32 pack_e4m3(float first, float second, float third, float fourth) {
    u32 codes = 0;
    asm("mov.b32 %0, {%1, %2};" : "=r"(codes) : "h"(pack_e4m3(first, second)), "h"(pack_e4m3(third, fourth)));
    return codes;
}

// The largest value among each kLanes neighbouring lanes of a converged warp.
template <int kLanes>
DEVICE_INLINE float max_across_lanes(float value) {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
        value = max_or_nan(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
}

// The largest magnitude in a scale block of which kLanes neighbouring lanes hold kCount values each.
template <int kLanes, int kCount>
DEVICE_INLINE float block_magnitude(const float (&values)[kCount]) {
    float magnitude = 0;
#pragma unroll
    for (const float value : values) {
        magnitude = max_or_nan(magnitude, fabsf(value));
    }
    return max_across_lanes<kLanes>(magnitude);
}

// Quantises such a block, and returns its scale.
template <int kLanes, int kCount>
DEVICE_INLINE float quantize_block(const float (&values)[kCount], u32 (&codes)[kCount / 4], bool ue8m0) {
    const float scale = block_scale(block_magnitude<kLanes>(values), ue8m0);
    const float factor = 1 / scale;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
        codes[i / 4] =
            pack_e4m3(values[i] * factor, values[i + 1] * factor, values[i + 2] * factor, values[i + 3] * factor);
    }
    return scale;
}

}  // namespace gemmsmith::ptx
