#include "gemmsmith/quantize.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "ops/args/argument.h"
#include "ops/gemm/linear.h"
#include "ops/quantize/quantize.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

Activation to_activation(std::int64_t activation) {
    // In the order of the constants, whose values never change.
    constexpr std::array kKnown = {Activation::kNone, Activation::kGelu, Activation::kGeluTanh,
                                   Activation::kSilu, Activation::kRelu, Activation::kRelu2};
    return kKnown[ops::checked_int(ops::kLinearName, "activation", activation, GEMMSMITH_ACTIVATION_NONE,
                                   GEMMSMITH_ACTIVATION_RELU2, " Use a constant such as GEMMSMITH_ACTIVATION_GELU.")];
}

}  // namespace

gemmsmith_status gemmsmith_quantize(const gemmsmith_tensor* x, const gemmsmith_tensor* data,
                                    const gemmsmith_tensor* scales, const gemmsmith_quantize_options* options,
                                    const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = "quantize";
        const gemmsmith_quantize_options given = read_tagged(call, "options", options);
        ops::QuantizeArguments arguments{
            .x = to_tensor(call, "x", x), .ue8m0 = given.ue8m0 != 0, .swiglu = given.swiglu != 0};
        if (data != nullptr || scales != nullptr) {
            arguments.result = {to_tensor(call, "data", data), to_tensor(call, "scales", scales)};
        }
        if (given.transposed_data != nullptr || given.transposed_scales != nullptr) {
            arguments.transposed = {to_tensor(call, "transposed_data", given.transposed_data),
                                    to_tensor(call, "transposed_scales", given.transposed_scales)};
        }
        if (given.block[0] != 0 || given.block[1] != 0) {
            arguments.block = {given.block[0], given.block[1]};
        }
        arguments.activation_clamp = to_optional(given.activation_clamp);
        ops::quantize(call, arguments, to_context(call, context));
    });
}

gemmsmith_status gemmsmith_linear(const gemmsmith_tensor* x, const gemmsmith_tensor* weight,
                                  const gemmsmith_tensor* weight_scales, const gemmsmith_tensor* out,
                                  const gemmsmith_linear_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kLinearName;
        const gemmsmith_linear_options given = read_tagged(call, "options", options);
        const ops::LinearArguments arguments{.x = to_tensor(call, "x", x),
                                             .weight = to_tensor(call, "weight", weight),
                                             .weight_scales = to_tensor(call, "weight_scales", weight_scales),
                                             .bias = to_optional_tensor(call, "bias", given.bias),
                                             .out = to_tensor(call, "out", out),
                                             .constant_weights = given.constant_weights != 0,
                                             .activation = to_activation(given.activation),
                                             .residual = to_optional_tensor(call, "residual", given.residual)};
        ops::linear(arguments, to_context(call, context));
    });
}
