#include "ops/gemm_parts.h"

#include <cmath>
#include <limits>

#include "cpu/gemm.h"
#include "engine/gemm.h"
#include "kernels/common/arithmetic.h"
#include "ops/overlap.h"

namespace gemmsmith::ops {
namespace {

void require_scale_shape(const Argument& scales, const Argument& values, int rows_per_scale) {
    const std::array needed = {ceil_div(values.rows(), rows_per_scale), ceil_div(values.columns(), kScaleBlock)};
    if (scales.rows() == needed[0] && scales.columns() == needed[1]) {
        return;
    }
    const bool transposed = scales.rows() == needed[1] && scales.columns() == needed[0];
    refuse(values.call(), values.name(), "'s scales have shape ", scales.shape(), ", but ", values.name(), " is ",
           values.shape(), " in ", rows_per_scale, "x", kScaleBlock, " blocks, which needs ", List{needed}, ". ",
           transposed ? "They look transposed: pass scales.t()." : "Pass one scale for each block, partial ones too.");
}

}  // namespace

void require_product(const Argument& a, const Argument& b, const Argument& d) {
    b.require_device_of(a);
    d.require_device_of(a);
    if (a.columns() != b.columns()) {
        refuse(a.call(), "a is ", a.shape(), " and b is ", b.shape(), ", but they must be [M, K] and [N, K]. ",
               b.rows() == a.columns() ? "b looks transposed: pass b.t()." : "Pass operands with the same K.");
    }
    const std::array needed = {a.rows(), b.rows()};
    if (d.rows() != needed[0] || d.columns() != needed[1]) {
        refuse(a.call(), "d has shape ", d.shape(), ", but a is ", a.shape(), " and b is ", b.shape(), ", which needs ",
               List{needed}, ". Pass an output of that shape.");
    }
    if (d.rows() * d.columns() > kMaxOutputElements) {  // each size is below 2^31
        refuse(a.call(), "d has shape ", d.shape(), ", but the largest output has ", kMaxOutputElements,
               " elements. Split the call into smaller ones.");
    }
}

void require_addend_fits(const Argument& c, const Argument& d) {
    c.require_device_of(d);
    if (c.rows() != d.rows() || c.columns() != d.columns()) {
        refuse(c.call(), "c has shape ", c.shape(), ", but d has ", d.shape(), ". Pass a c of d's shape.");
    }
    if (c.tensor().dtype != d.tensor().dtype) {
        refuse(c.call(), "c has dtype ", c.tensor().dtype, ", but d has ", d.tensor().dtype,
               ". Convert c to d's dtype.");
    }
}

void require_bias_fits(const Argument& bias, const Argument& d) {
    bias.require_device_of(d);
    bias.require_dtype({DType::kBF16, DType::kFP16, DType::kFP32});
    if (bias.columns() != d.columns()) {
        refuse(bias.call(), "bias has shape ", bias.shape(), ", but d is ", d.shape(), ", which needs [", d.columns(),
               "]. Pass one value for each column.");
    }
}

float checked_alpha(const char* call, double alpha) {
    if (std::isnan(alpha) || std::abs(alpha) > std::numeric_limits<float>::max()) {
        refuse(call, "alpha is ", alpha, ", but must be finite as a float32.");
    }
    return static_cast<float>(alpha);
}

Matrix checked_output(const Argument& d) {
    d.require_addressable();
    d.require_contiguous_rows();
    d.require_distinct_elements();
    return d.matrix();
}

Matrix checked_input(const Argument& input, const Argument& d) {
    input.require_addressable();
    d.require_apart_from(input);
    return input.matrix();
}

Matrix checked_addend(const Argument& c, const Argument& d) {
    c.require_addressable();
    c.require_contiguous_rows();
    const Matrix addend = c.matrix();
    const bool in_place = addend.data == d.tensor().data && addend.row_stride == d.matrix().row_stride;
    if (!in_place && overlap(c.tensor(), d.tensor())) {
        refuse(c.call(), "c (at ", addend.data, ", strides ", c.strides(), ") partly overlaps d (at ", d.tensor().data,
               ", strides ", d.strides(), "). Pass d itself to accumulate in place, or a c that lies apart from it.");
    }
    return addend;
}

Operand checked_scaled_operand(const Argument& values, const char* scales_name, const std::optional<Tensor>& scales,
                               int rows_per_scale, const Argument& d) {
    if (!scales) {
        refuse(values.call(), values.name(), " has no scales. Pass the FP8 data together with its float32 scales.");
    }
    const Argument factors(values.call(), scales_name, *scales);
    factors.require_rank(2, "[row blocks, K blocks]");
    factors.require_device_of(values);
    factors.require_dtype({DType::kFP32}, "Convert it first, or unpack it if it holds UE8M0 bytes.");
    require_scale_shape(factors, values, rows_per_scale);
    return {.values = checked_input(values, d), .scales = checked_input(factors, d), .rows_per_scale = rows_per_scale};
}

void run(const GemmProblem& problem, const CallContext& context) {
    if (problem.device.kind == Device::Kind::kCpu) {
        cpu::run_gemm(problem);
    } else {
        engine::run_gemm(problem, context);
    }
}

}  // namespace gemmsmith::ops
