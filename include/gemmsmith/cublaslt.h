/* GEMMs that run in cuBLASLt, which is opened on first use. They need no Hopper GPU, and tensors on the CPU are
 * multiplied there. The conventions are those of gemmsmith.h. */
#ifndef GEMMSMITH_CUBLASLT_H
#define GEMMSMITH_CUBLASLT_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gemmsmith_cublaslt_options {
    size_t size;
    const gemmsmith_tensor* c; /* of d's shape and dtype: d itself, or apart from d */
} gemmsmith_cublaslt_options;

/* d = c + a * transpose(b). An nt call takes a [M, K] and b [N, K]. An nn call takes b transposed, a tt call takes a
 * transposed, and a tn call both.
 *
 * a and b are both BF16, FP16 or FP32, which is multiplied as TF32, or each is FP8 without scales. One stride of each
 * is 1. d is BF16, FP16 or FP32. A combination that cuBLASLt rejects gives GEMMSMITH_INVALID_ARGUMENT. */
GEMMSMITH_API gemmsmith_status gemmsmith_cublaslt_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                          const gemmsmith_tensor* d,
                                                          const gemmsmith_cublaslt_options* options,
                                                          const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_cublaslt_gemm_nn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                          const gemmsmith_tensor* d,
                                                          const gemmsmith_cublaslt_options* options,
                                                          const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_cublaslt_gemm_tn(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                          const gemmsmith_tensor* d,
                                                          const gemmsmith_cublaslt_options* options,
                                                          const gemmsmith_context* context);
GEMMSMITH_API gemmsmith_status gemmsmith_cublaslt_gemm_tt(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                          const gemmsmith_tensor* d,
                                                          const gemmsmith_cublaslt_options* options,
                                                          const gemmsmith_context* context);

/* The nt GEMM of NVFP4 operands. A GPU before Blackwell gives GEMMSMITH_UNAVAILABLE. All four are contiguous bytes:
 *
 *   a  [M, K / 2]    a_scales  [ceil(M / 128), ceil(K / 64), 32, 4, 4]
 *   b  [N, K / 2]    b_scales  [ceil(N / 128), ceil(K / 64), 32, 4, 4]
 *
 * K is a multiple of 32, and the even E2M1 value is the low nibble. The unsigned E4M3 scale of row r's block j of 16
 * values is at [r / 128, j / 4, r % 32, r % 128 / 32, j % 4]. The scales may also be given as one vector. */
GEMMSMITH_API gemmsmith_status
gemmsmith_cublaslt_nvfp4_gemm_nt(const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
                                 const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d,
                                 const gemmsmith_cublaslt_options* options, const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
