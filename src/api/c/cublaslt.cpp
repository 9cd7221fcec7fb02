#include "gemmsmith/cublaslt.h"

#include "api/c/gemm_arguments.h"
#include "api/c/status.h"
#include "ops/gemm/cublaslt.h"

using namespace gemmsmith;
using namespace gemmsmith::c_api;

namespace {

ops::TiledScales to_tiled_scales(const char* call, const char* name, const gemmsmith_tensor* scales) {
    gemmsmith_tensor start = required(call, name, scales);
    if (start.rank < 0 || start.rank > GEMMSMITH_MAX_RANK) {
        refuse(call, name, " has rank ", start.rank, ", but must have 5 dimensions, or 1.");
    }
    const auto rank = static_cast<std::size_t>(start.rank);
    start.rank = 0;
    return {.start = to_tensor(call, name, &start), .shape = {scales->shape, rank}, .strides = {scales->strides, rank}};
}

gemmsmith_status multiply(const ops::CublasLtCall& call, const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                          const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                          const gemmsmith_context* context) {
    return guarded([&] {
        const gemmsmith_gemm_options shared{.c = read_tagged(call.name, "options", options).c};
        ops::cublaslt_gemm(call, to_arguments(call.name, {.a = a, .b = b, .d = d}, shared),
                           to_context(call.name, context));
    });
}

}  // namespace

gemmsmith_status gemmsmith_cublaslt_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                            const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                                            const gemmsmith_context* context) {
    return multiply(ops::kCublasLtGemmNt, a, b, d, options, context);
}

gemmsmith_status gemmsmith_cublaslt_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                            const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                                            const gemmsmith_context* context) {
    return multiply(ops::kCublasLtGemmNn, a, b, d, options, context);
}

gemmsmith_status gemmsmith_cublaslt_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                            const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                                            const gemmsmith_context* context) {
    return multiply(ops::kCublasLtGemmTn, a, b, d, options, context);
}

gemmsmith_status gemmsmith_cublaslt_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                            const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                                            const gemmsmith_context* context) {
    return multiply(ops::kCublasLtGemmTt, a, b, d, options, context);
}

gemmsmith_status gemmsmith_cublaslt_nvfp4_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales,
                                                  const gemmsmith_tensor* b, const gemmsmith_tensor* b_scales,
                                                  const gemmsmith_tensor* d, const gemmsmith_cublaslt_options* options,
                                                  const gemmsmith_context* context) {
    return guarded([&] {
        const char* call = ops::kNvfp4GemmName;
        const gemmsmith_gemm_options shared{.c = read_tagged(call, "options", options).c};
        ops::cublaslt_nvfp4_gemm_nt(to_arguments(call, {.a = a, .b = b, .d = d}, shared),
                                    to_tiled_scales(call, "a_scales", a_scales),
                                    to_tiled_scales(call, "b_scales", b_scales), to_context(call, context));
    });
}
