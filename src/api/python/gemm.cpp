#include "ops/gemm.h"

#include <tvm/ffi/container/tuple.h>

#include <cstdint>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"

namespace gemmsmith::python {
namespace {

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

void fp8_gemm_nt(DLTensor* a, DLTensor* a_scales, DLTensor* b, DLTensor* b_scales, DLTensor* d, const OptionalTensor& c,
                 const OptionalTensor& bias, const OptionalTriple& recipe, const OptionalPair& recipe_a,
                 const OptionalPair& recipe_b, const tvm::ffi::Optional<double>& alpha, bool constant_weights) {
    constexpr const char* kCall = "fp8_gemm_nt";
    const ops::GemmArguments arguments{
        .a = to_tensor(a, kCall, "a"),
        .a_scales = to_tensor(a_scales, kCall, "a's scales"),
        .b = to_tensor(b, kCall, "b"),
        .b_scales = to_tensor(b_scales, kCall, "b's scales"),
        .d = to_tensor(d, kCall, "d"),
        .c = to_tensor(c, kCall, "c"),
        .bias = to_tensor(bias, kCall, "bias"),
        .alpha = alpha.value_or(1.0),
        .recipe = to_recipe(recipe, recipe_a, recipe_b),
        .constant_weights = constant_weights,
    };
    Framework framework(arguments.d.device);
    ops::fp8_gemm_nt(arguments, framework.context());
}

}  // namespace

GEMMSMITH_EXPORT(fp8_gemm_nt, fp8_gemm_nt)

}  // namespace gemmsmith::python
