// Element types, shared by host and device code. NVRTC has no standard headers, so this folder includes none.
#pragma once

namespace gemmsmith {

enum class DType : unsigned char { kE4M3, kE5M2, kBF16, kFP16, kFP32, kInt32, kUInt8, kInt8 };

constexpr int kScaleBlock = 128;  // elements of K that share a scale in FP8
constexpr int kScaleRows = 128;   // rows of b that share one, unless each has its own

constexpr bool is_fp8(DType type) {
    return type == DType::kE4M3 || type == DType::kE5M2;
}

constexpr int bytes_of(DType type) {
    if (is_fp8(type) || type == DType::kUInt8 || type == DType::kInt8) {
        return 1;
    }
    return type == DType::kBF16 || type == DType::kFP16 ? 2 : 4;
}

}  // namespace gemmsmith
