#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/gemm_arguments.h"

namespace gemmsmith::python {
namespace {

template <const ops::DenseCall& kCall>
void dense(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
           const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
           const OptionalNumber& alpha, const OptionalTensor& c, const OptionalTensor& bias, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, d, to_recipe(recipe, recipe_a, recipe_b), alpha);
    arguments.c = to_tensor(c, kCall.name, "c");
    arguments.bias = to_tensor(bias, kCall.name, "bias");
    arguments.constant_weights = constant_weights;
    ops::gemm(kCall, arguments, Framework(arguments.d.device).context());
}

template <const ops::ContiguousCall& kCall>
void contiguous(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
                const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
                const OptionalNumber& alpha, DLTensor* grouped_layout, bool use_psum_layout,
                const Optional<std::int64_t>& expected_m, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, d, to_recipe(recipe, recipe_a, recipe_b), alpha);
    arguments.constant_weights = constant_weights;
    const ops::ContiguousGroups groups{
        .grouped_layout = to_tensor(grouped_layout, kCall.name, "grouped_layout"),
        .use_psum_layout = use_psum_layout,
        .expected_m_for_psum_layout = to_optional(expected_m),
    };
    ops::gemm(kCall, arguments, groups, Framework(arguments.d.device).context());
}

template <const ops::MaskedCall& kCall>
void masked(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
            const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
            const OptionalNumber& alpha, DLTensor* masked_m, std::int64_t expected_m, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, d, to_recipe(recipe, recipe_a, recipe_b), alpha);
    arguments.constant_weights = constant_weights;
    const ops::MaskedGroups groups{.masked_m = to_tensor(masked_m, kCall.name, "masked_m"), .expected_m = expected_m};
    ops::gemm(kCall, arguments, groups, Framework(arguments.d.device).context());
}

template <const ops::KGroupedCall& kCall>
void k_grouped(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
               const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
               const OptionalNumber& alpha, const OptionalTensor& c, const Optional<Integers>& ks_cpu,
               DLTensor* grouped_layout, bool use_psum_layout, const Optional<bool>& padded) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, d, to_recipe(recipe, recipe_a, recipe_b), alpha);
    arguments.c = to_tensor(c, kCall.name, "c");
    const std::vector<std::int64_t> lengths = to_vector(ks_cpu);
    const ops::KGroups groups{
        .grouped_layout = to_tensor(grouped_layout, kCall.name, "grouped_layout"),
        .ks_cpu = lengths,
        .use_psum_layout = use_psum_layout,
        .use_padded_sf_layout = to_optional(padded),
    };
    ops::gemm(kCall, arguments, groups, Framework(arguments.d.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(fp8_gemm_nt, dense<ops::kFp8GemmNt>)
GEMMSMITH_EXPORT(fp8_gemm_nn, dense<ops::kFp8GemmNn>)
GEMMSMITH_EXPORT(fp8_gemm_tn, dense<ops::kFp8GemmTn>)
GEMMSMITH_EXPORT(fp8_gemm_tt, dense<ops::kFp8GemmTt>)
GEMMSMITH_EXPORT(bf16_gemm_nt, dense<ops::kBf16GemmNt>)
GEMMSMITH_EXPORT(bf16_gemm_nn, dense<ops::kBf16GemmNn>)
GEMMSMITH_EXPORT(bf16_gemm_tn, dense<ops::kBf16GemmTn>)
GEMMSMITH_EXPORT(bf16_gemm_tt, dense<ops::kBf16GemmTt>)
GEMMSMITH_EXPORT(m_grouped_fp8_gemm_nt_contiguous, contiguous<ops::kFp8ContiguousNt>)
GEMMSMITH_EXPORT(m_grouped_fp8_gemm_nn_contiguous, contiguous<ops::kFp8ContiguousNn>)
GEMMSMITH_EXPORT(m_grouped_bf16_gemm_nt_contiguous, contiguous<ops::kBf16ContiguousNt>)
GEMMSMITH_EXPORT(m_grouped_bf16_gemm_nn_contiguous, contiguous<ops::kBf16ContiguousNn>)
GEMMSMITH_EXPORT(m_grouped_fp8_gemm_nt_masked, masked<ops::kFp8MaskedNt>)
GEMMSMITH_EXPORT(m_grouped_bf16_gemm_nt_masked, masked<ops::kBf16MaskedNt>)
GEMMSMITH_EXPORT(k_grouped_fp8_gemm_nt_contiguous, k_grouped<ops::kFp8KGroupedNt>)
GEMMSMITH_EXPORT(k_grouped_fp8_gemm_tn_contiguous, k_grouped<ops::kFp8KGroupedTn>)
GEMMSMITH_EXPORT(k_grouped_bf16_gemm_tn_contiguous, k_grouped<ops::kBf16KGroupedTn>)

}  // namespace gemmsmith::python
