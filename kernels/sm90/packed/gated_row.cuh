// Quantises 128 values of a row with eight lanes, after an optional gate function. The result has the bits that the
// quantiser and the activation kernel of kernels/generic/ give.
#pragma once

#include "kernels/common/gating.h"
#include "kernels/ptx/quantize.cuh"

namespace gemmsmith::sm90::packed {

constexpr int kLaneValues = 16;
constexpr int kBlockLanes = kScaleBlock / kLaneValues;

// A lane's share of a block, in BF16.
struct Bf16Run {
    uint4 vectors[2] = {};

    DEVICE_INLINE float operator[](int i) const {
        const uint4& vector = vectors[i / 8];
        const u32 words[4] = {vector.x, vector.y, vector.z, vector.w};
        return __uint_as_float(i % 2 == 0 ? words[i / 2 % 4] << 16 : words[i / 2 % 4] & 0xffff0000);
    }
};

// Returns the block's scale. The whole warp must call it.
DEVICE_INLINE float quantize_gated(const Bf16Run& gates, const Bf16Run& ups, const GateFunction& function, float weight,
                                   bool ue8m0, u32 (&codes)[kLaneValues / 4]) {
    float values[kLaneValues];
    with_gate_function(function, [&](const auto& apply) {
#pragma unroll
        for (int i = 0; i < kLaneValues; ++i) {
            values[i] = apply(gates[i], ups[i]);
        }
    });
#pragma unroll
    for (float& value : values) {
        value *= weight;
    }
    return ptx::quantize_block<kBlockLanes>(values, codes, ue8m0);
}

}  // namespace gemmsmith::sm90::packed
