// DLPack tensors as our own views.
#pragma once

#include <dlpack/dlpack.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/optional.h>

#include <optional>

#include "core/tensor.h"

namespace gemmsmith::python {

using OptionalTensor = tvm::ffi::Optional<DLTensor*>;

// Throws Error for what a view cannot describe. The message starts with `call` and names `argument`.
Tensor to_tensor(const DLTensor* tensor, const char* call, const char* argument);
std::optional<Tensor> to_tensor(const OptionalTensor& tensor, const char* call, const char* argument);

}  // namespace gemmsmith::python
