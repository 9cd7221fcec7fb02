#include "cuda/tensor_map.h"

#include <ostream>
#include <tuple>

#include "core/tensor.h"
#include "cuda/driver.h"

namespace gemmsmith::cuda {
namespace {

api::TensorMapType type_code(const TensorMapSpec& spec) {
    const DType dtype = spec.dtype;
    if (bytes_of(dtype) == 1) {
        return spec.pads_fp4 ? api::kPaddedFp4 : api::kUint8;
    }
    switch (dtype) {
        case DType::kBF16:
            return api::kBfloat16;
        case DType::kFP16:
            return api::kFloat16;
        case DType::kFP32:
            return spec.rounds_to_tf32 ? api::kTensorFloat32 : api::kFloat32;
        case DType::kInt32:
            return api::kInt32;
        default:
            fail(ErrorKind::kInternal, "no tensor map holds element type ", static_cast<int>(dtype));
    }
}

// The driver numbers both swizzles and L2 promotions 0 for none, then 1, 2 and 3 as the width doubles.
int width_code(int bytes, int narrowest, const TensorMapSpec& spec) {
    if (bytes == 0) {
        return 0;
    }
    for (int code = 1; code <= 3; ++code) {
        if (bytes == narrowest << (code - 1)) {
            return code;
        }
    }
    fail(ErrorKind::kInternal, "a width of ", bytes, " bytes is not allowed in the tensor map ", spec);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const TensorMapSpec& spec) {
    const auto& [shape, strides, box] = std::tie(spec.shape, spec.byte_strides, spec.box);
    return out << '{' << spec.dtype << " at " << spec.data << ", shape [" << shape[0] << ", " << shape[1] << ", "
               << shape[2] << "], byte strides [" << strides[0] << ", " << strides[1] << "], box [" << box[0] << ", "
               << box[1] << ", " << box[2] << "], swizzle " << spec.swizzle_bytes << ", L2 promotion "
               << spec.l2_promotion_bytes << '}';
}

TensorMap encode(const TensorMapSpec& spec) {
    constexpr std::array<std::uint32_t, TensorMapSpec::kRank> kEveryElement = {1, 1, 1};
    constexpr int kNoInterleave = 0;
    constexpr int kFillWithZeros = 0;
    alignas(128) TensorMap map{};  // CUDA 13 declares this alignment; kernels need only 64
    check(driver().cuTensorMapEncodeTiled(&map, type_code(spec), TensorMapSpec::kRank, const_cast<void*>(spec.data),
                                          spec.shape.data(), spec.byte_strides.data(), spec.box.data(),
                                          kEveryElement.data(), kNoInterleave, width_code(spec.swizzle_bytes, 32, spec),
                                          width_code(spec.l2_promotion_bytes, 64, spec), kFillWithZeros),
          "encode the tensor map ", spec);
    return TensorMap{map};  // a copy, or the compiler may encode straight into the caller's less aligned object
}

}  // namespace gemmsmith::cuda
