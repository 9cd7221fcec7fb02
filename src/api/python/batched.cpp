#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/gemm_arguments.h"
#include "ops/einsum/einsum.h"
#include "ops/gemm/symmetric.h"

namespace gemmsmith::python {
namespace {

ops::ScaledOutput to_output(const char* call, DLTensor* d, const OptionalTensor& c, const OptionalNumber& alpha,
                            const OptionalNumber& beta) {
    return {.d = to_tensor(d, call, "d"),
            .c = to_tensor(c, call, "c"),
            .alpha = alpha.value_or(1.0),
            .beta = beta.value_or(1.0)};
}

template <const ops::EinsumCall& kCall>
void einsum(const tvm::ffi::String& text, DLTensor* a, const OptionalTensor& a_scales, DLTensor* b,
            const OptionalTensor& b_scales, DLTensor* d, const OptionalTensor& c, const OptionalTriple& recipe,
            bool use_cublaslt) {
    ops::GemmArguments arguments = to_arguments(kCall.name, a, a_scales, b, b_scales, d, to_recipe(recipe));
    arguments.c = to_tensor(c, kCall.name, "c");
    ops::einsum(kCall, {text.data(), text.size()}, arguments, use_cublaslt, Framework(arguments.d.device).context());
}

void skip_head_mid(DLTensor* a, const OptionalTensor& a_scales, DLTensor* b, const OptionalTensor& b_scales,
                   DLTensor* d, const Triple& splits, const OptionalTriple& recipe) {
    const ops::GemmArguments arguments =
        to_arguments(ops::kSkipHeadMid.name, a, a_scales, b, b_scales, d, to_recipe(recipe));
    ops::gemm_skipping_head_mid(arguments, {splits.get<0>(), splits.get<1>(), splits.get<2>()},
                                Framework(arguments.d.device).context());
}

void syrk(DLTensor* a, DLTensor* d, const OptionalTensor& c, const OptionalNumber& alpha, const OptionalNumber& beta) {
    const Tensor factor = to_tensor(a, ops::kBatchedSyrk, "a");
    const ops::ScaledOutput output = to_output(ops::kBatchedSyrk, d, c, alpha, beta);
    ops::batched_syrk(factor, output, Framework(output.d.device).context());
}

void symm(DLTensor* a, DLTensor* b, DLTensor* d, const OptionalTensor& c, const OptionalNumber& alpha,
          const OptionalNumber& beta) {
    const Tensor left = to_tensor(a, ops::kBatchedSymm, "a");
    const Tensor right = to_tensor(b, ops::kBatchedSymm, "b");
    const ops::ScaledOutput output = to_output(ops::kBatchedSymm, d, c, alpha, beta);
    ops::batched_symm(left, right, output, Framework(output.d.device).context());
}

}  // namespace

GEMMSMITH_EXPORT(einsum, einsum<ops::kEinsum>)
GEMMSMITH_EXPORT(fp8_einsum, einsum<ops::kFp8Einsum>)
GEMMSMITH_EXPORT(fp8_gemm_nt_skip_head_mid, skip_head_mid)
GEMMSMITH_EXPORT(batched_syrk, syrk)
GEMMSMITH_EXPORT(batched_symm, symm)

}  // namespace gemmsmith::python
