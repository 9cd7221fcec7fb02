// The simulator's own layout of the 128 opaque bytes of a tensor map.
#pragma once

#include "base.h"

namespace simulator {

struct TensorMap {
    static constexpr u32 kMark = 0x70614d54;
    static constexpr int kMostAxes = 5;
    // The driver's numbers for the types that TMA does more than copy.
    enum Type : u32 { kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9, kTensorFloat32 = 11, kDenseFp4 = 13, kPaddedFp4 = 14 };

    u32 mark = kMark;
    u32 type;
    u32 element_bits;  // in global memory
    u32 rank;
    u32 swizzle_bytes;  // 16 for none
    std::array<u32, kMostAxes> box;
    u64 address;
    std::array<u64, kMostAxes> shape;
    std::array<u64, kMostAxes - 1> byte_strides;  // from axis 1 on
};

static_assert(sizeof(TensorMap) <= 128);

}  // namespace simulator
