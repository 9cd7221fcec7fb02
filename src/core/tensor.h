#pragma once

#include <array>
#include <cstdint>
#include <ostream>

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

// The most memory that one tensor may reach over. Sums of a few byte offsets then stay far from overflow.
constexpr std::int64_t kMaxSpanBytes = std::int64_t{1} << 48;

// As PyTorch spells it.
inline std::ostream& operator<<(std::ostream& out, DType dtype) {
    constexpr std::array kNames = {"float8_e4m3fn",    "float8_e5m2", "bfloat16",      "float16",
                                   "float32",          "int32",       "uint8",         "int8",
                                   "float4_e2m1fn_x2", "int64",       "float8_e8m0fnu"};
    return out << kNames.at(static_cast<std::size_t>(dtype));
}

inline std::ostream& operator<<(std::ostream& out, Device device) {
    if (device.kind == Device::Kind::kCpu) {
        return out << "cpu";
    }
    return out << "cuda:" << device.ordinal;
}

}  // namespace gemmsmith
