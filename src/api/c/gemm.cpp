#include "ops/gemm.h"

#include "api/c/convert.h"
#include "api/c/status.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

// Zeros mean that none was given.
std::optional<std::array<std::int64_t, 2>> to_granularity(std::int64_t rows, std::int64_t k) {
    if (rows == 0 && k == 0) {
        return std::nullopt;
    }
    return std::array{rows, k};
}

}  // namespace

gemmsmith_status gemmsmith_fp8_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                       const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                       const gemmsmith_tensor* d, const gemmsmith_gemm_options* options,
                                       const gemmsmith_context* context) {
    return guarded([&] {
        constexpr const char* kCall = "fp8_gemm_nt";
        const gemmsmith_gemm_options given = read_tagged(kCall, "options", options);
        const ops::GemmArguments arguments{.a = to_tensor(kCall, "a", a),
                                           .a_scales = to_optional_tensor(kCall, "a_scales", a_scales),
                                           .b = to_tensor(kCall, "b", b),
                                           .b_scales = to_optional_tensor(kCall, "b_scales", b_scales),
                                           .d = to_tensor(kCall, "d", d),
                                           .c = to_optional_tensor(kCall, "c", given.c),
                                           .bias = to_optional_tensor(kCall, "bias", given.bias),
                                           .alpha = given.alpha != nullptr ? *given.alpha : 1,
                                           .recipe = {.a = to_granularity(given.recipe_a[0], given.recipe_a[1]),
                                                      .b = to_granularity(given.recipe_b[0], given.recipe_b[1])},
                                           .constant_weights = given.constant_weights != 0};
        ops::fp8_gemm_nt(arguments, to_context(kCall, context));
    });
}
