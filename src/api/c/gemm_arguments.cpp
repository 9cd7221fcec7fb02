#include "api/c/gemm_arguments.h"

#include "api/c/convert.h"
#include "ops/args/gemm_parts.h"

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
    ops::require_absent(call, "ks_cpu", options.ks_cpu != nullptr || options.ks_cpu_count != 0);
    ops::require_absent(call, "use_padded_sf_layout", options.use_padded_sf_layout != 0);
}

}  // namespace

ops::GemmArguments to_arguments(const ops::GemmCall& call, const GemmTensors& tensors,
                                const gemmsmith_gemm_options& options) {
    return {.a = to_tensor(call.name, "a", tensors.a),
            .a_scales = to_optional_tensor(call.name, "a_scales", tensors.a_scales),
            .b = to_tensor(call.name, "b", tensors.b),
            .b_scales = to_optional_tensor(call.name, "b_scales", tensors.b_scales),
            .d = to_tensor(call.name, "d", tensors.d),
            .c = to_optional_tensor(call.name, "c", options.c),
            .bias = to_optional_tensor(call.name, "bias", options.bias),
            .alpha = options.alpha != nullptr ? *options.alpha : 1,
            .recipe = {.a = to_granularity(options.recipe_a[0], options.recipe_a[1]),
                       .b = to_granularity(options.recipe_b[0], options.recipe_b[1])},
            .constant_weights = options.constant_weights != 0};
}

void require_no_groups(const ops::DenseCall& call, const gemmsmith_gemm_options& options) {
    ops::require_absent(call, "use_psum_layout", options.use_psum_layout != 0);
    ops::require_absent(call, "expected_m", options.expected_m != 0);
    require_no_k_groups(call, options);
}

ops::ContiguousGroups to_groups(const ops::ContiguousCall& call, const gemmsmith_tensor* layout,
                                const gemmsmith_gemm_options& options) {
    require_no_k_groups(call, options);
    return {.grouped_layout = to_tensor(call.name, "grouped_layout", layout),
            .use_psum_layout = options.use_psum_layout != 0,
            .expected_m_for_psum_layout = options.expected_m != 0 ? std::optional(options.expected_m) : std::nullopt};
}

ops::MaskedGroups to_groups(const ops::MaskedCall& call, const gemmsmith_tensor* layout,
                            const gemmsmith_gemm_options& options) {
    ops::require_absent(call, "use_psum_layout", options.use_psum_layout != 0);
    require_no_k_groups(call, options);
    return {.masked_m = to_tensor(call.name, "masked_m", layout), .expected_m = options.expected_m};
}

ops::KGroups to_groups(const ops::KGroupedCall& call, const gemmsmith_tensor* layout,
                       const gemmsmith_gemm_options& options) {
    ops::require_absent(call, "expected_m", options.expected_m != 0);
    if (options.ks_cpu_count < 0 || (options.ks_cpu == nullptr) != (options.ks_cpu_count == 0)) {
        ops::refuse(call.name, "ks_cpu_count is ", options.ks_cpu_count, " and ks_cpu is ",
                    options.ks_cpu == nullptr ? "NULL" : "not NULL",
                    ". Give the lengths and the number of groups, or neither.");
    }
    return {.grouped_layout = to_tensor(call.name, "grouped_layout", layout),
            .ks_cpu = {options.ks_cpu, static_cast<std::size_t>(options.ks_cpu_count)},
            .use_psum_layout = options.use_psum_layout != 0,
            .use_padded_sf_layout =
                options.use_padded_sf_layout != 0 ? std::optional(options.use_padded_sf_layout > 0) : std::nullopt};
}

}  // namespace gemmsmith::c_api
