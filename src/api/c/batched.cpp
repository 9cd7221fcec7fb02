#include "gemmsmith/batched.h"

#include "api/c/gemm_arguments.h"
#include "api/c/status.h"
#include "ops/einsum/einsum.h"
#include "ops/gemm/cast.h"
#include "ops/gemm/symmetric.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

gemmsmith_status contract(const ops::EinsumCall& call, const char* expr, const GemmTensors& tensors,
                          const gemmsmith_einsum_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const gemmsmith_einsum_options given = read_tagged(call.name, "options", options);
        const gemmsmith_gemm_options shared{.c = given.c,
                                            .recipe_a = {given.recipe_a[0], given.recipe_a[1]},
                                            .recipe_b = {given.recipe_b[0], given.recipe_b[1]}};
        const char* text = &required(call.name, "expr", expr);
        const CallContext where = to_context(call.name, context);
        ops::run_with_cast(
            call.name, to_arguments(call.name, tensors, shared),
            {.scales = to_optional_tensor(call.name, "d_scales", given.d_scales)}, {}, where,
            [&](const ops::GemmArguments& plain) { ops::einsum(call, text, plain, given.use_cublaslt != 0, where); });
    });
}

ops::ScaledOutput to_output(const char* call, const gemmsmith_tensor* d, const gemmsmith_symmetric_options* options) {
    const gemmsmith_symmetric_options given = read_tagged(call, "options", options);
    return {.d = to_tensor(call, "d", d),
            .c = to_optional_tensor(call, "c", given.c),
            .alpha = to_optional(given.alpha).value_or(1),
            .beta = to_optional(given.beta).value_or(1)};
}

}  // namespace

gemmsmith_status gemmsmith_einsum(const char* expr, const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                  const gemmsmith_tensor* d, const gemmsmith_einsum_options* options,
                                  const gemmsmith_context* context) {
    return contract(ops::kEinsum, expr, {.a = a, .b = b, .d = d}, options, context);
}

gemmsmith_status gemmsmith_fp8_einsum(const char* expr, const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                      const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                      const gemmsmith_tensor* d, const gemmsmith_einsum_options* options,
                                      const gemmsmith_context* context) {
    return contract(ops::kFp8Einsum, expr, {a, a_scales, b, b_scales, d}, options, context);
}

gemmsmith_status gemmsmith_batched_syrk(const gemmsmith_tensor* a, const gemmsmith_tensor* d,
                                        const gemmsmith_symmetric_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kBatchedSyrk;
        ops::batched_syrk(to_tensor(call, "a", a), to_output(call, d, options), to_context(call, context));
    });
}

gemmsmith_status gemmsmith_batched_symm(const gemmsmith_tensor* a, const gemmsmith_tensor* b, const gemmsmith_tensor* d,
                                        const gemmsmith_symmetric_options* options, const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kBatchedSymm;
        ops::batched_symm(to_tensor(call, "a", a), to_tensor(call, "b", b), to_output(call, d, options),
                          to_context(call, context));
    });
}
