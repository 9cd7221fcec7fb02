#include "ops/gemm/cublaslt.h"

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/string.h>

#include "api/python/export.h"
#include "api/python/framework.h"
#include "api/python/gemm_arguments.h"
#include "cuda/cublaslt_library.h"

namespace gemmsmith::python {
namespace {

ops::TiledScales to_tiled_scales(const DLTensor* scales, const char* name) {
    DLTensor start = *scales;
    start.ndim = 0;
    const auto rank = static_cast<std::size_t>(scales->ndim);
    return {.start = to_tensor(&start, ops::kNvfp4GemmName, name),
            .shape = {scales->shape, rank},
            .strides = {scales->strides, scales->strides == nullptr ? 0 : rank}};
}

template <const ops::CublasLtCall& kCall>
void gemm(DLTensor* a, DLTensor* b, DLTensor* d, const OptionalTensor& c) {
    ops::GemmArguments arguments = to_arguments(kCall.name, a, {}, b, {}, d);
    arguments.c = to_tensor(c, kCall.name, "c");
    ops::cublaslt_gemm(kCall, arguments, Framework(arguments.d.device).context());
}

void nvfp4_gemm(DLTensor* a, DLTensor* a_scales, DLTensor* b, DLTensor* b_scales, DLTensor* d,
                const OptionalTensor& c) {
    ops::GemmArguments arguments = to_arguments(ops::kNvfp4GemmName, a, {}, b, {}, d);
    arguments.c = to_tensor(c, ops::kNvfp4GemmName, "c");
    ops::cublaslt_nvfp4_gemm_nt(arguments, to_tiled_scales(a_scales, "a's scales"),
                                to_tiled_scales(b_scales, "b's scales"), Framework(arguments.d.device).context());
}

// Bytes, since a path need not be UTF-8.
tvm::ffi::Array<tvm::ffi::Bytes> report() {
    const LibraryReport found = cuda::cublaslt::report();
    return {found.path, found.version, found.problem, found.fix};
}

}  // namespace

GEMMSMITH_EXPORT(cublaslt_gemm_nt, gemm<ops::kCublasLtGemmNt>)
GEMMSMITH_EXPORT(cublaslt_gemm_nn, gemm<ops::kCublasLtGemmNn>)
GEMMSMITH_EXPORT(cublaslt_gemm_tn, gemm<ops::kCublasLtGemmTn>)
GEMMSMITH_EXPORT(cublaslt_gemm_tt, gemm<ops::kCublasLtGemmTt>)
GEMMSMITH_EXPORT(cublaslt_nvfp4_gemm_nt, nvfp4_gemm)
GEMMSMITH_EXPORT(cublaslt_report, report)

}  // namespace gemmsmith::python
