#include "api/python/tensor.h"

#include <tvm/ffi/dtype.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "core/error.h"

namespace gemmsmith::python {
namespace {

struct KnownType {
    DLDataTypeCode code;
    DType dtype;
};

constexpr std::array kKnownTypes{
    KnownType{kDLFloat8_e4m3fn, DType::kE4M3}, KnownType{kDLFloat, DType::kFP32},
    KnownType{kDLBfloat, DType::kBF16},        KnownType{kDLFloat, DType::kFP16},
    KnownType{kDLFloat8_e5m2, DType::kE5M2},   KnownType{kDLInt, DType::kInt32},
    KnownType{kDLUInt, DType::kUInt8},         KnownType{kDLInt, DType::kInt8},
    KnownType{kDLInt, DType::kInt64},          KnownType{kDLFloat8_e8m0fnu, DType::kUE8M0},
};

// tvm-ffi has no name for complex types.
std::string name_of(DLDataType type) {
    return type.code == kDLComplex ? concat("complex", int{type.bits}) : concat(tvm::ffi::DLDataTypeToString(type));
}

DType to_dtype(DLDataType type, const char* call, const char* argument) {
    for (const KnownType& known : kKnownTypes) {
        if (type.code == known.code && type.bits == 8 * bytes_of(known.dtype) && type.lanes == 1) {
            return known.dtype;
        }
    }
    if (type.code == kDLFloat4_e2m1fn && type.bits * type.lanes == 8) {
        return DType::kE2M1;
    }
    refuse(call, "the dtype of ", argument, " is ", name_of(type),
           ", which gemmsmith does not take. Use float8_e4m3fn for quantised data, float32 for scales, int32 for "
           "layouts, and bfloat16, float16 or float32 for the rest.");
}

Device to_device(DLDevice device, const char* call, const char* argument) {
    switch (device.device_type) {
        case kDLCPU:
        case kDLCUDAHost:
            return {Device::Kind::kCpu, 0};
        case kDLCUDA:
        case kDLCUDAManaged:
            return {Device::Kind::kCuda, device.device_id};
        default:
            refuse(call, "the device of ", argument, " has DLPack type ", static_cast<int>(device.device_type),
                   ". Move the tensor to the CPU or to a CUDA GPU.");
    }
}

}  // namespace

Tensor to_tensor(const DLTensor* tensor, const char* call, const char* argument) {
    if (tensor->ndim > Tensor::kMaxRank) {
        refuse(call, "there are ", tensor->ndim, " dimensions in ", argument, ", and no call takes more than ",
               Tensor::kMaxRank, ". Flatten the leading ones.");
    }
    Tensor view{.dtype = to_dtype(tensor->dtype, call, argument),
                .device = to_device(tensor->device, call, argument),
                .rank = tensor->ndim};
    if (tensor->data != nullptr) {
        view.data = static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
    }
    std::uint64_t dense_stride = 1;  // unsigned, since the sizes of a broadcast tensor may overflow it
    for (int axis = view.rank - 1; axis >= 0; --axis) {
        view.shape[axis] = tensor->shape[axis];
        // Before DLPack 1.2 a row-major tensor may come without strides.
        view.strides[axis] =
            tensor->strides != nullptr ? tensor->strides[axis] : static_cast<std::int64_t>(dense_stride);
        dense_stride *= static_cast<std::uint64_t>(tensor->shape[axis]);
    }
    return view;
}

std::optional<Tensor> to_tensor(const OptionalTensor& tensor, const char* call, const char* argument) {
    if (!tensor.has_value()) {
        return std::nullopt;
    }
    return to_tensor(*tensor, call, argument);
}

}  // namespace gemmsmith::python
