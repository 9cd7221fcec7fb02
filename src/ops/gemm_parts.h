// The parts that GEMM calls build a GemmProblem from. Each checks some arguments, whose ranks are already right.
#pragma once

#include <optional>

#include "core/call_context.h"
#include "core/gemm_problem.h"
#include "ops/argument.h"

namespace gemmsmith::ops {

// `a` is [M, K], `b` is [N, K] and `d` is [M, N], on one device and within the size limits.
void require_product(const Argument& a, const Argument& b, const Argument& d);

// Shape, dtype and device, which must be right even when there is nothing to compute.
void require_addend_fits(const Argument& c, const Argument& d);
void require_bias_fits(const Argument& bias, const Argument& d);

float checked_alpha(const char* call, double alpha);

// The functions below are for tensors that have elements. The output comes first, since the others rely on it.

Matrix checked_output(const Argument& d);
// Any tensor that is only read.
Matrix checked_input(const Argument& input, const Argument& d);
Matrix checked_addend(const Argument& c, const Argument& d);
// `scales_name` is what messages call the scales, which may be of any rank or missing.
Operand checked_scaled_operand(const Argument& values, const char* scales_name, const std::optional<Tensor>& scales,
                               int rows_per_scale, const Argument& d);

// Hands the problem to the backend of its device.
void run(const GemmProblem& problem, const CallContext& context);

}  // namespace gemmsmith::ops
