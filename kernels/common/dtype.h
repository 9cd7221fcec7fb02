// Element types, shared by host and device code. NVRTC has no standard headers, so device code includes none.
#pragma once

namespace gemmsmith {

// An element of kE2M1 is a byte that holds two FP4 values, the first in its low half. Callers pass it as int8.
// One of kUE8M0 is the scale 2^(byte - 127), or NaN for 255.
enum class DType : unsigned char { kE4M3, kE5M2, kBF16, kFP16, kFP32, kInt32, kUInt8, kInt8, kE2M1, kInt64, kUE8M0 };

constexpr int kScaleBlock = 128;   // elements of K that share a scale in FP8
constexpr int kMxScaleBlock = 32;  // and in MXFP4 and MXFP8
constexpr int kScaleRows = 128;    // rows of b that share one, unless each has its own

constexpr bool is_fp8(DType type) {
    return type == DType::kE4M3 || type == DType::kE5M2;
}

constexpr int bytes_of(DType type) {
    if (is_fp8(type) || type == DType::kUInt8 || type == DType::kInt8 || type == DType::kE2M1 ||
        type == DType::kUE8M0) {
        return 1;
    }
    if (type == DType::kInt64) {
        return 8;
    }
    return type == DType::kBF16 || type == DType::kFP16 ? 2 : 4;
}

}  // namespace gemmsmith
