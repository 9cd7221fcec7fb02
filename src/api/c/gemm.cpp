// The entry points that take gemmsmith_gemm_options.
#include "api/c/gemm_arguments.h"
#include "api/c/status.h"
#include "gemmsmith/batched.h"
#include "ops/args/argument.h"
#include "ops/gemm/cast.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

void require_no_k_groups(const ops::GemmCall& call, const gemmsmith_gemm_options& options) {
    ops::require_absent(call.name, "ks_cpu", options.ks_cpu != nullptr || options.ks_cpu_count != 0);
    ops::require_absent(call.name, "use_padded_sf_layout", options.use_padded_sf_layout != 0);
}

// Each of these refuses the options of the other families.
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

template <typename Call>
gemmsmith_status multiply(const Call& call, const GemmTensors& tensors, const gemmsmith_gemm_options* options,
                          const gemmsmith_context* context) {
    return guarded([&] {
        const gemmsmith_gemm_options given = read_tagged(call.name, "options", options);
        const ops::GemmArguments arguments = to_arguments(call.name, tensors, given);
        const ops::CastArguments cast{.scales = to_optional_tensor(call.name, "d_scales", given.d_scales)};
        if constexpr (std::is_same_v<Call, ops::DenseCall>) {
            require_no_groups(call, given);
            ops::gemm_with_cast(call, arguments, cast, to_context(call.name, context));
        } else {
            ops::gemm_with_cast(call, arguments, cast, to_context(call.name, context),
                                to_groups(call, tensors.layout, given));
        }
    });
}

}  // namespace

gemmsmith_status gemmsmith_fp8_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                       const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                       const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                       const gemmsmith_context* context) {
    return multiply(ops::kFp8GemmNt, {a, a_scales, b, b_scales, d}, options, context);
}

gemmsmith_status gemmsmith_fp8_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                       const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                       const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                       const gemmsmith_context* context) {
    return multiply(ops::kFp8GemmNn, {a, a_scales, b, b_scales, d}, options, context);
}

gemmsmith_status gemmsmith_fp8_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                       const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                       const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                       const gemmsmith_context* context) {
    return multiply(ops::kFp8GemmTn, {a, a_scales, b, b_scales, d}, options, context);
}

gemmsmith_status gemmsmith_fp8_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                       const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                       const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                       const gemmsmith_context* context) {
    return multiply(ops::kFp8GemmTt, {a, a_scales, b, b_scales, d}, options, context);
}

gemmsmith_status gemmsmith_fp8_gemm_nt_skip_head_mid(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                     const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                     const gemmsmith_tensor* d, const int64_t head_splits[3],
                                                     const gemmsmith_gemm_options* options,
                                                     const gemmsmith_context* context) {
    return guarded([&] {
        const ops::DenseCall& call = ops::kSkipHeadMid;
        const gemmsmith_gemm_options given = read_tagged(call.name, "options", options);
        require_no_groups(call, given);
        ops::require_absent(call.name, "d_scales", given.d_scales != nullptr);
        required(call.name, "head_splits", head_splits);
        const GemmTensors tensors{a, a_scales, b, b_scales, d};
        ops::gemm_skipping_head_mid(to_arguments(call.name, tensors, given),
                                    {head_splits[0], head_splits[1], head_splits[2]}, to_context(call.name, context));
    });
}

gemmsmith_status gemmsmith_bf16_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
                                        const gemmsmith_gemm_options* options, const gemmsmith_context* context) {
    return multiply(ops::kBf16GemmNt, {.a = a, .b = b, .d = d}, options, context);
}

gemmsmith_status gemmsmith_bf16_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
                                        const gemmsmith_gemm_options* options, const gemmsmith_context* context) {
    return multiply(ops::kBf16GemmNn, {.a = a, .b = b, .d = d}, options, context);
}

gemmsmith_status gemmsmith_bf16_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
                                        const gemmsmith_gemm_options* options, const gemmsmith_context* context) {
    return multiply(ops::kBf16GemmTn, {.a = a, .b = b, .d = d}, options, context);
}

gemmsmith_status gemmsmith_bf16_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
                                        const gemmsmith_gemm_options* options, const gemmsmith_context* context) {
    return multiply(ops::kBf16GemmTt, {.a = a, .b = b, .d = d}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nt_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                            const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                            const gemmsmith_tensor* d,
                                                            const gemmsmith_tensor* grouped_layout,
                                                            const gemmsmith_gemm_options* options,
                                                            const gemmsmith_context* context) {
    return multiply(ops::kFp8ContiguousNt, {a, a_scales, b, b_scales, d, grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nn_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                            const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                            const gemmsmith_tensor* d,
                                                            const gemmsmith_tensor* grouped_layout,
                                                            const gemmsmith_gemm_options* options,
                                                            const gemmsmith_context* context) {
    return multiply(ops::kFp8ContiguousNn, {a, a_scales, b, b_scales, d, grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nt_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                             const gemmsmith_tensor* d,
                                                             const gemmsmith_tensor* grouped_layout,
                                                             const gemmsmith_gemm_options* options,
                                                             const gemmsmith_context* context) {
    return multiply(ops::kBf16ContiguousNt, {.a = a, .b = b, .d = d, .layout = grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nn_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                             const gemmsmith_tensor* d,
                                                             const gemmsmith_tensor* grouped_layout,
                                                             const gemmsmith_gemm_options* options,
                                                             const gemmsmith_context* context) {
    return multiply(ops::kBf16ContiguousNn, {.a = a, .b = b, .d = d, .layout = grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_fp8_gemm_nt_masked(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                        const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                        const gemmsmith_tensor* d, const gemmsmith_tensor* masked_m,
                                                        const gemmsmith_gemm_options* options,
                                                        const gemmsmith_context* context) {
    return multiply(ops::kFp8MaskedNt, {a, a_scales, b, b_scales, d, masked_m}, options, context);
}

gemmsmith_status gemmsmith_m_grouped_bf16_gemm_nt_masked(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                         const gemmsmith_tensor* d, const gemmsmith_tensor* masked_m,
                                                         const gemmsmith_gemm_options* options,
                                                         const gemmsmith_context* context) {
    return multiply(ops::kBf16MaskedNt, {.a = a, .b = b, .d = d, .layout = masked_m}, options, context);
}

gemmsmith_status gemmsmith_k_grouped_fp8_gemm_nt_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                            const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                            const gemmsmith_tensor* d,
                                                            const gemmsmith_tensor* grouped_layout,
                                                            const gemmsmith_gemm_options* options,
                                                            const gemmsmith_context* context) {
    return multiply(ops::kFp8KGroupedNt, {a, a_scales, b, b_scales, d, grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_k_grouped_fp8_gemm_tn_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                            const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                            const gemmsmith_tensor* d,
                                                            const gemmsmith_tensor* grouped_layout,
                                                            const gemmsmith_gemm_options* options,
                                                            const gemmsmith_context* context) {
    return multiply(ops::kFp8KGroupedTn, {a, a_scales, b, b_scales, d, grouped_layout}, options, context);
}

gemmsmith_status gemmsmith_k_grouped_bf16_gemm_tn_contiguous(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                             const gemmsmith_tensor* d,
                                                             const gemmsmith_tensor* grouped_layout,
                                                             const gemmsmith_gemm_options* options,
                                                             const gemmsmith_context* context) {
    return multiply(ops::kBf16KGroupedTn, {.a = a, .b = b, .d = d, .layout = grouped_layout}, options, context);
}
