// The formats of a layer's weight. linear, mlp and moe take no recipe: the dtypes and the scales' shape say which it
// is.
#pragma once

#include <optional>
#include <string>

#include "ops/args/operand.h"

namespace gemmsmith::ops {

// For a weight whose columns would match its input if each were one value, as INT8's do. Else it is `otherwise`.
std::string advice_on_columns(const Argument& weight, std::int64_t features, std::string otherwise);

// Checks a quantised matrix, or a stack of them, with its scales. `weight` has been through paired_along_k().
Operand weight_operand(const Argument& weight, const std::optional<Tensor>& scales, const Outputs& outputs);

}  // namespace gemmsmith::ops
