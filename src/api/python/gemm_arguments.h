// Converts the arguments that GEMMs of every family share.
#pragma once

#include <tvm/ffi/container/tuple.h>

#include "api/python/tensor.h"
#include "ops/gemm/gemm.h"

namespace gemmsmith::python {

using OptionalNumber = Optional<double>;
using OptionalPair = Optional<tvm::ffi::Tuple<std::int64_t, std::int64_t>>;
using Triple = tvm::ffi::Tuple<std::int64_t, std::int64_t, std::int64_t>;
using OptionalTriple = Optional<Triple>;

inline ops::Recipe to_recipe(const OptionalTriple& both, const OptionalPair& a = {}, const OptionalPair& b = {}) {
    ops::Recipe recipe;
    if (const auto sizes = to_optional(both)) {
        recipe.both = {sizes->get<0>(), sizes->get<1>(), sizes->get<2>()};
    }
    if (const auto sizes = to_optional(a)) {
        recipe.a = {sizes->get<0>(), sizes->get<1>()};
    }
    if (const auto sizes = to_optional(b)) {
        recipe.b = {sizes->get<0>(), sizes->get<1>()};
    }
    return recipe;
}

inline ops::GemmArguments to_arguments(const char* call, DLTensor* a, const OptionalTensor& a_scales, DLTensor* b,
                                       const OptionalTensor& b_scales, DLTensor* d, const ops::Recipe& recipe = {},
                                       const OptionalNumber& alpha = {}) {
    return {.a = to_tensor(a, call, "a"),
            .a_scales = to_tensor(a_scales, call, "a's scales"),
            .b = to_tensor(b, call, "b"),
            .b_scales = to_tensor(b_scales, call, "b's scales"),
            .d = to_tensor(d, call, "d"),
            .alpha = alpha.value_or(1.0),
            .recipe = recipe};
}

}  // namespace gemmsmith::python
