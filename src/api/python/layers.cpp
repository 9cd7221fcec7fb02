// The quantisers, and the calls that are built on them.
#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/gemm_arguments.h"
#include "ops/gemm/linear.h"
#include "ops/quantize/quantize.h"

namespace gemmsmith::python {
namespace {

ops::QuantizedPair to_pair(DLTensor* data, DLTensor* scales, const char* call) {
    return {to_tensor(data, call, "data"), to_tensor(scales, call, "scales")};
}

void quantize(const tvm::ffi::String& name, DLTensor* x, DLTensor* data, DLTensor* scales,
              const OptionalTensor& transposed_data, const OptionalTensor& transposed_scales, std::int64_t block_rows,
              std::int64_t block_columns, bool ue8m0, bool swiglu, const Optional<double>& clamp) {
    const char* call = name.c_str();
    ops::QuantizeArguments arguments{.x = to_tensor(x, call, "x"),
                                     .result = to_pair(data, scales, call),
                                     .block = {block_rows, block_columns},
                                     .ue8m0 = ue8m0,
                                     .swiglu = swiglu,
                                     .activation_clamp = to_optional(clamp)};
    if (transposed_data.has_value() && transposed_scales.has_value()) {
        arguments.transposed = to_pair(*transposed_data, *transposed_scales, call);
    }
    ops::quantize(call, arguments, Framework(arguments.x.device).context());
}

void dequantize(DLTensor* data, DLTensor* scales, std::int64_t block, DLTensor* values) {
    const char* call = "dequantize";
    const Tensor result = to_tensor(values, call, "the result");
    ops::dequantize(call, to_pair(data, scales, call), block, result, Framework(result.device).context());
}

void linear(DLTensor* x, DLTensor* weight, DLTensor* scales, const OptionalTensor& bias, DLTensor* out,
            bool constant_weights, const Optional<tvm::ffi::String>& activation, const OptionalTensor& residual) {
    const char* call = ops::kLinearName;
    ops::LinearArguments arguments{.x = to_tensor(x, call, "x"),
                                   .weight = to_tensor(weight, call, "weight"),
                                   .weight_scales = to_tensor(scales, call, "weight's scales"),
                                   .bias = to_tensor(bias, call, "bias"),
                                   .out = to_tensor(out, call, "out"),
                                   .constant_weights = constant_weights,
                                   .residual = to_tensor(residual, call, "residual")};
    if (const auto name = to_optional(activation)) {
        arguments.activation = ops::activation_named({name->data(), name->size()});
    }
    ops::linear(arguments, Framework(arguments.x.device).context());
}

void quantize_groups(DLTensor* x, DLTensor* offs, DLTensor* data, DLTensor* scales, DLTensor* transposed_data,
                     DLTensor* transposed_scales, DLTensor* padded_lengths) {
    const char* call = ops::kGroupedMmName;
    const ops::QuantizeArguments arguments{.x = to_tensor(x, call, "x"),
                                           .result = to_pair(data, scales, call),
                                           .transposed = to_pair(transposed_data, transposed_scales, call)};
    ops::quantize_groups(call, arguments, to_tensor(offs, call, "offs"),
                         to_tensor(padded_lengths, call, "padded_lengths"), Framework(arguments.x.device).context());
}

template <auto multiply>
void multiply_groups(DLTensor* a, DLTensor* a_scales, DLTensor* b, DLTensor* b_scales, DLTensor* d, DLTensor* layout) {
    const char* call = ops::kGroupedMmName;
    const ops::GemmArguments arguments = to_arguments(call, a, a_scales, b, b_scales, d);
    multiply(arguments, to_tensor(layout, call, "offs"), Framework(arguments.d.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(quantize, quantize)
GEMMSMITH_EXPORT(dequantize, dequantize)
GEMMSMITH_EXPORT(linear, linear)
GEMMSMITH_EXPORT(quantize_groups, quantize_groups)
GEMMSMITH_EXPORT(multiply_row_groups, multiply_groups<ops::multiply_row_groups>)
GEMMSMITH_EXPORT(multiply_padded_groups, multiply_groups<ops::multiply_padded_groups>)

}  // namespace gemmsmith::python
