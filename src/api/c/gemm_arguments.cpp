#include "api/c/gemm_arguments.h"

#include "ops/args/argument.h"

namespace gemmsmith::c_api {
namespace {

// Zeros mean that none was given.
std::optional<std::array<std::int64_t, 2>> to_granularity(std::int64_t rows, std::int64_t k) {
    if (rows == 0 && k == 0) {
        return std::nullopt;
    }
    return std::array{rows, k};
}

void require_no_k_groups(const ops::GemmCall& call, const gemmsmith_gemm_options& options) {
    ops::require_absent(call.name, "ks_cpu", options.ks_cpu != nullptr || options.ks_cpu_count != 0);
    ops::require_absent(call.name, "use_padded_sf_layout", options.use_padded_sf_layout != 0);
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

void require_no_groups(const ops::DenseCall& call, const gemmsmith_gemm_options& options) {
    ops::require_absent(call.name, "use_psum_layout", options.use_psum_layout != 0);
    ops::require_absent(call.name, "expected_m", options.expected_m != 0);
    require_no_k_groups(call, options);
}

ops::ContiguousGroups to_groups(const ops::ContiguousCall& call, const gemmsmith_tensor* layout,
                                const gemmsmith_gemm_options& options) {
    require_no_k_groups(call, options);
    return {.grouped_layout = to_tensor(call.name, "grouped_layout", layout),
            .use_psum_layout = options.use_psum_layout != 0,
            .expected_m_for_psum_layout = unless_zero(options.expected_m)};
}

ops::MaskedGroups to_groups(const ops::MaskedCall& call, const gemmsmith_tensor* layout,
                            const gemmsmith_gemm_options& options) {
    ops::require_absent(call.name, "use_psum_layout", options.use_psum_layout != 0);
    require_no_k_groups(call, options);
    return {.masked_m = to_tensor(call.name, "masked_m", layout), .expected_m = options.expected_m};
}

ops::KGroups to_groups(const ops::KGroupedCall& call, const gemmsmith_tensor* layout,
                       const gemmsmith_gemm_options& options) {
    ops::require_absent(call.name, "expected_m", options.expected_m != 0);
    return to_k_groups(call.name, layout, options);
}

}  // namespace gemmsmith::c_api
