#pragma once

#include <array>
#include <cstdint>
#include <iosfwd>

#include "kernels/common/dtype.h"

namespace gemmsmith {

struct Device {
    enum class Kind : std::uint8_t { kCpu, kCuda };
    Kind kind = Kind::kCpu;
    int ordinal = 0;

    bool operator==(const Device&) const = default;
};

// A borrowed, unchecked view of a caller's tensor. Strides count elements.
struct Tensor {
    static constexpr int kMaxRank = 4;
    void* data = nullptr;
    DType dtype = DType::kFP32;
    Device device;
    int rank = 0;
    std::array<std::int64_t, kMaxRank> shape{};
    std::array<std::int64_t, kMaxRank> strides{};
};

std::ostream& operator<<(std::ostream& out, DType dtype);    // as PyTorch spells it: "bfloat16"
std::ostream& operator<<(std::ostream& out, Device device);  // "cpu", "cuda:1"

}  // namespace gemmsmith
