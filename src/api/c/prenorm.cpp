#include "gemmsmith/prenorm.h"

#include "api/c/convert.h"
#include "api/c/status.h"
#include "ops/gemm/prenorm.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

gemmsmith_status gemmsmith_tf32_hc_prenorm_gemm(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                const gemmsmith_tensor* d, const gemmsmith_tensor* sqr_sum,
                                                const gemmsmith_prenorm_options* options,
                                                const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kPrenormName;
        const std::int64_t splits = read_tagged(call, "options", options).num_splits;
        const ops::PrenormArguments arguments{.a = to_tensor(call, "a", a),
                                              .b = to_tensor(call, "b", b),
                                              .d = to_tensor(call, "d", d),
                                              .sqr_sum = to_tensor(call, "sqr_sum", sqr_sum),
                                              .num_splits = unless_zero(splits)};
        ops::tf32_hc_prenorm_gemm(arguments, to_context(call, context));
    });
}
