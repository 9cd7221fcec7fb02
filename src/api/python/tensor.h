// Converts tvm-ffi's tensors, options and lists to the library's own types.
#pragma once

#include <dlpack/dlpack.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/optional.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "core/tensor.h"

namespace gemmsmith::python {

using tvm::ffi::Optional;
using OptionalTensor = Optional<DLTensor*>;
using Integers = tvm::ffi::Array<std::int64_t>;

// Throws Error for what a view cannot describe. The message starts with `call` and names `argument`.
Tensor to_tensor(const DLTensor* tensor, const char* call, const char* argument);
std::optional<Tensor> to_tensor(const OptionalTensor& tensor, const char* call, const char* argument);

template <typename T>
std::optional<T> to_optional(const Optional<T>& given) {
    return given.has_value() ? std::optional<T>(*given) : std::nullopt;
}

// None gives an empty list.
inline std::vector<std::int64_t> to_vector(const Optional<Integers>& given) {
    const std::optional<Integers> list = to_optional(given);
    return list ? std::vector<std::int64_t>(list->begin(), list->end()) : std::vector<std::int64_t>{};
}

}  // namespace gemmsmith::python
