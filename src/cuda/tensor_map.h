#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>

#include "kernels/common/dtype.h"
#include "kernels/common/tensor_map.h"

namespace gemmsmith::cuda {

// Dimension 0 is the contiguous one. Elements out of range load as zeros and are not stored.
struct TensorMapSpec {
    static constexpr int kRank = 3;  // as kernels/ptx/tma.cuh addresses them
    const void* data = nullptr;
    DType dtype = DType::kE4M3;
    std::array<std::uint64_t, kRank> shape{};
    std::array<std::uint64_t, kRank - 1> byte_strides{};  // of dimensions 1 and up
    std::array<std::uint32_t, kRank> box{};
    int swizzle_bytes = 128;       // 0, 32, 64 or 128
    int l2_promotion_bytes = 256;  // 0, 64, 128 or 256
    bool rounds_to_tf32 = false;   // FP32 as it is loaded. The tensor cores would cut the last bits off
    bool pads_fp4 = false;         // Blackwell: 16 values take 16 bytes of shared memory, and dimension 0 counts values
};

std::ostream& operator<<(std::ostream& out, const TensorMapSpec& spec);

// Needs the DeviceScope of the data's device.
TensorMap encode(const TensorMapSpec& spec);

}  // namespace gemmsmith::cuda
