#include "api/c/convert.h"

#include <algorithm>
#include <array>
#include <cstring>

namespace gemmsmith::c_api {
namespace {

// Far above any real struct, and below most values of a field that was never set.
constexpr std::size_t kMaxTaggedSize = 4096;

DType to_dtype(const char* call, const char* name, gemmsmith_dtype dtype) {
    // In the order of the constants, whose values never change.
    constexpr std::array kTypes = {DType::kFP32,  DType::kFP16,  DType::kBF16,  DType::kE4M3,
                                   DType::kE5M2,  DType::kInt32, DType::kUInt8, DType::kInt8,
                                   DType::kInt64, DType::kE2M1,  DType::kUE8M0};
    if (dtype < GEMMSMITH_FLOAT32 || dtype > GEMMSMITH_FLOAT8_E8M0) {
        refuse(call, name, " has dtype ", dtype,
               ", which is no gemmsmith_dtype. Use a constant such as GEMMSMITH_BFLOAT16.");
    }
    return kTypes[dtype - GEMMSMITH_FLOAT32];
}

Device to_device(const char* call, const char* name, gemmsmith_device device) {
    if (device == GEMMSMITH_CPU) {
        return {};
    }
    if (device < 0) {
        refuse(call, name, " has device ", device, ", but must have a GPU's ordinal or GEMMSMITH_CPU.");
    }
    return {.kind = Device::Kind::kCuda, .ordinal = device};
}

}  // namespace

Tensor to_tensor(const char* call, const char* name, const gemmsmith_tensor* tensor) {
    const gemmsmith_tensor& given = required(call, name, tensor);
    if (given.rank < 0 || given.rank > Tensor::kMaxRank) {
        refuse(call, name, " has rank ", given.rank, ", but must have from 0 to ", Tensor::kMaxRank, " dimensions.");
    }
    Tensor view{.data = given.data,
                .dtype = to_dtype(call, name, given.dtype),
                .device = to_device(call, name, given.device),
                .rank = static_cast<int>(given.rank)};
    std::copy_n(given.shape, view.rank, view.shape.begin());
    std::copy_n(given.strides, view.rank, view.strides.begin());
    return view;
}

std::optional<Tensor> to_optional_tensor(const char* call, const char* name, const gemmsmith_tensor* tensor) {
    if (tensor == nullptr) {
        return std::nullopt;
    }
    return to_tensor(call, name, tensor);
}

CallContext to_context(const char* call, const gemmsmith_context* context) {
    const gemmsmith_context given = read_tagged(call, "context", context);
    if ((given.allocate == nullptr) != (given.release == nullptr)) {
        refuse(call, "context has ",
               given.allocate != nullptr ? "allocate without release" : "release without allocate",
               ". Give both callbacks or neither.");
    }
    return {.stream = given.stream,
            .allocator = {.allocate = given.allocate, .release = given.release, .user = given.user}};
}

std::size_t tagged_size(const char* call, const char* name, const void* theirs) {
    std::size_t size = 0;
    std::memcpy(&size, theirs, sizeof(size));
    if (size == 0 || size % sizeof(size) != 0 || size > kMaxTaggedSize) {
        refuse(call, name, "->size is ", size, ". Zero the struct, then set size to its sizeof.");
    }
    return size;
}

void copy_tagged(const char* call, const char* name, const void* theirs, void* ours, std::size_t our_size) {
    const std::size_t their_size = tagged_size(call, name, theirs);
    const auto* bytes = static_cast<const unsigned char*>(theirs);
    for (std::size_t offset = our_size; offset < their_size; ++offset) {
        if (bytes[offset] != 0) {
            refuse(call, name, " sets a field at byte ", offset, ", which gemmsmith ", gemmsmith_version(),
                   " does not have. Upgrade the library, or leave the field 0.");
        }
    }
    std::memcpy(ours, theirs, std::min(our_size, their_size));
}

}  // namespace gemmsmith::c_api
