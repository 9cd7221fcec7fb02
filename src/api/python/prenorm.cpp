#include "ops/gemm/prenorm.h"

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/tensor.h"

namespace gemmsmith::python {
namespace {

void prenorm(DLTensor* a, DLTensor* b, DLTensor* d, DLTensor* sqr_sum, const Optional<std::int64_t>& num_splits) {
    const char* call = ops::kPrenormName;
    const ops::PrenormArguments arguments{
        .a = to_tensor(a, call, "a"),
        .b = to_tensor(b, call, "b"),
        .d = to_tensor(d, call, "d"),
        .sqr_sum = to_tensor(sqr_sum, call, "sqr_sum"),
        .num_splits = to_optional(num_splits),
    };
    ops::tf32_hc_prenorm_gemm(arguments, Framework(arguments.d.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(tf32_hc_prenorm_gemm, prenorm)

}  // namespace gemmsmith::python
