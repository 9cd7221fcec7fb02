// The formats of a layer's weight. linear, mlp and moe take no recipe: the dtypes and the scales' shape say which it
// is.
#pragma once

#include <optional>

#include "ops/args/operand.h"

namespace gemmsmith::ops {

// Checks a quantised matrix, or a stack of them, with its scales. `weight` has been through paired_along_k().
Operand weight_operand(const Argument& weight, const std::optional<Tensor>& scales, const Outputs& outputs);

}  // namespace gemmsmith::ops
