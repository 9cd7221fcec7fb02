#include "api/c/gemm_arguments.h"

namespace gemmsmith::c_api {
namespace {

// Zeros mean that none was given.
std::optional<std::array<std::int64_t, 2>> to_granularity(std::int64_t rows, std::int64_t k) {
    if (rows == 0 && k == 0) {
        return std::nullopt;
    }
    return std::array{rows, k};
}

}  // namespace

ops::GemmArguments to_arguments(const char* call, const GemmTensors& tensors, const gemmsmith_gemm_options& options) {
    return {.a = to_tensor(call, "a", tensors.a),
            .a_scales = to_optional_tensor(call, "a_scales", tensors.a_scales),
            .b = to_tensor(call, "b", tensors.b),
            .b_scales = to_optional_tensor(call, "b_scales", tensors.b_scales),
            .d = to_tensor(call, "d", tensors.d),
            .c = to_optional_tensor(call, "c", options.c),
            .bias = to_optional_tensor(call, "bias", options.bias),
            .alpha = to_optional(options.alpha).value_or(1),
            .recipe = {.a = to_granularity(options.recipe_a[0], options.recipe_a[1]),
                       .b = to_granularity(options.recipe_b[0], options.recipe_b[1])},
            .constant_weights = options.constant_weights != 0};
}

}  // namespace gemmsmith::c_api
