#include "ops/gemm/gemm.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tuple.h>

#include <cstdint>
#include <vector>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"

namespace gemmsmith::python {
namespace {

using OptionalNumber = tvm::ffi::Optional<double>;
using OptionalPair = tvm::ffi::Optional<tvm::ffi::Tuple<std::int64_t, std::int64_t>>;
using OptionalTriple = tvm::ffi::Optional<tvm::ffi::Tuple<std::int64_t, std::int64_t, std::int64_t>>;

ops::Recipe to_recipe(const OptionalTriple& both, const OptionalPair& a, const OptionalPair& b) {
    ops::Recipe recipe;
    if (both.has_value()) {
        const auto sizes = *both;
        recipe.both = {sizes.get<0>(), sizes.get<1>(), sizes.get<2>()};
    }
    if (a.has_value()) {
        const auto sizes = *a;
        recipe.a = {sizes.get<0>(), sizes.get<1>()};
    }
    if (b.has_value()) {
        const auto sizes = *b;
        recipe.b = {sizes.get<0>(), sizes.get<1>()};
    }
    return recipe;
}

// What every call has. Each export below starts with these arguments, in this order.
ops::GemmArguments to_arguments(const char* call, DLTensor* a, const OptionalTensor& a_scales, DLTensor* b,
                                const OptionalTensor& b_scales, const ops::Recipe& recipe, DLTensor* d,
                                const OptionalNumber& alpha) {
    return {
        .a = to_tensor(a, call, "a"),
        .a_scales = to_tensor(a_scales, call, "a's scales"),
        .b = to_tensor(b, call, "b"),
        .b_scales = to_tensor(b_scales, call, "b's scales"),
        .d = to_tensor(d, call, "d"),
        .alpha = alpha.value_or(1.0),
        .recipe = recipe,
    };
}

template <const ops::DenseCall& kCall>
void dense(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
           const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
           const OptionalNumber& alpha, const OptionalTensor& c, const OptionalTensor& bias, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, to_recipe(recipe, recipe_a, recipe_b), d, alpha);
    arguments.c = to_tensor(c, kCall.name, "c");
    arguments.bias = to_tensor(bias, kCall.name, "bias");
    arguments.constant_weights = constant_weights;
    Framework framework(arguments.d.device);
    ops::gemm(kCall, arguments, framework.context());
}

template <const ops::ContiguousCall& kCall>
void contiguous(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
                const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
                const OptionalNumber& alpha, DLTensor* grouped_layout, bool use_psum_layout,
                const tvm::ffi::Optional<std::int64_t>& expected_m, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, to_recipe(recipe, recipe_a, recipe_b), d, alpha);
    arguments.constant_weights = constant_weights;
    const ops::ContiguousGroups groups{
        .grouped_layout = to_tensor(grouped_layout, kCall.name, "grouped_layout"),
        .use_psum_layout = use_psum_layout,
        .expected_m_for_psum_layout = expected_m.has_value() ? std::optional(*expected_m) : std::nullopt,
    };
    Framework framework(arguments.d.device);
    ops::gemm(kCall, arguments, groups, framework.context());
}

template <const ops::MaskedCall& kCall>
void masked(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
            const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
            const OptionalNumber& alpha, DLTensor* masked_m, std::int64_t expected_m, bool constant_weights) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, to_recipe(recipe, recipe_a, recipe_b), d, alpha);
    arguments.constant_weights = constant_weights;
    const ops::MaskedGroups groups{.masked_m = to_tensor(masked_m, kCall.name, "masked_m"), .expected_m = expected_m};
    Framework framework(arguments.d.device);
    ops::gemm(kCall, arguments, groups, framework.context());
}

template <const ops::KGroupedCall& kCall>
void k_grouped(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
               const OptionalTriple& recipe, const OptionalPair& recipe_a, const OptionalPair& recipe_b, DLTensor* d,
               const OptionalNumber& alpha, const OptionalTensor& c,
               const tvm::ffi::Optional<tvm::ffi::Array<std::int64_t>>& ks_cpu, DLTensor* grouped_layout,
               bool use_psum_layout, const tvm::ffi::Optional<bool>& padded) {
    ops::GemmArguments arguments =
        to_arguments(kCall.name, a, a_scales, b, b_scales, to_recipe(recipe, recipe_a, recipe_b), d, alpha);
    arguments.c = to_tensor(c, kCall.name, "c");
    std::vector<std::int64_t> lengths;
    if (ks_cpu.has_value()) {
        const auto given = *ks_cpu;
        lengths.assign(given.begin(), given.end());
    }
    const ops::KGroups groups{
        .grouped_layout = to_tensor(grouped_layout, kCall.name, "grouped_layout"),
        .ks_cpu = lengths,
        .use_psum_layout = use_psum_layout,
        .use_padded_sf_layout = padded.has_value() ? std::optional(*padded) : std::nullopt,
    };
    Framework framework(arguments.d.device);
    ops::gemm(kCall, arguments, groups, framework.context());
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
