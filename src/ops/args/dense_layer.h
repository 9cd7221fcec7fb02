// The checks that linear and mlp share: inputs with leading dimensions, quantised weights and the residual.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "ops/args/operand.h"

namespace gemmsmith::ops {

// The tensor as a matrix, with all dimensions but the last as its rows.
Tensor as_matrix(const Argument& argument);

// Checks a weight's rank, dtype and device.
void require_quantised_matrix(const Argument& weight, const Argument& x);

// A weight that multiplies x, with FP4 counted in values.
Argument checked_weight(const Argument& given, const Argument& x);

// The one check that may read device memory (args/packed_block.h), so it comes last.
void require_weight_shows_block(const Argument& weight, const std::optional<Tensor>& scales, const Operand& operand,
                                const CallContext& context);

// out has x's leading dimensions, and a column for each row of the weight.
void require_out_fits(const Argument& out, const Argument& x, const Argument& weight);

// As Epilogue::c: it is out itself, or lies apart from it. `out_rows` is out as a matrix, and has been checked.
Matrix checked_residual(const std::optional<Tensor>& given, const Argument& out, const Argument& out_rows);

}  // namespace gemmsmith::ops
