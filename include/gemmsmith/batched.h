/* Einsums, symmetric GEMMs, and a GEMM that leaves gaps in its output. gemmsmith.h has the conventions. */
#ifndef GEMMSMITH_BATCHED_H
#define GEMMSMITH_BATCHED_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A call refuses an option that it does not take. */
typedef struct gemmsmith_einsum_options {
    size_t size;
    const gemmsmith_tensor* c; /* of d's shape and dtype: d itself, or apart from d */
    int64_t recipe_a[2];       /* for the fp8 call, as in gemmsmith_gemm_options */
    int64_t recipe_b[2];
    int64_t use_cublaslt; /* not 0: the call without scales runs in cuBLASLt */
    /* As in gemmsmith_gemm_options. With fewer dimensions than d, their last is for all the rest of d's together. */
    const gemmsmith_tensor* d_scales;
} gemmsmith_einsum_options;

/* d = c + the product that `expr` describes, such as "bhr,hdr->bhd". Each tensor has up to 4 dimensions. Each letter is
 * in at least two tensors, and at most once in each. d has stride 1 along a letter that only one operand has.
 *
 * a and b are both BF16 or both FP16, with any strides. d is BF16, FP16 or FP32. */
GEMMSMITH_API gemmsmith_status gemmsmith_einsum(const char* expr, const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                const gemmsmith_tensor* d, const gemmsmith_einsum_options* options,
                                                const gemmsmith_context* context);

/* The same from E4M3 or E5M2 operands with one summed letter. Scales have their data's order of dimensions. A scale
 * covers recipe_a[1] elements along the summed letter and, in b, recipe_b[0] along the letter that a lacks. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_einsum(const char* expr, const gemmsmith_tensor* a,
                                                    const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
                                                    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d,
                                                    const gemmsmith_einsum_options* options,
                                                    const gemmsmith_context* context);

/* As the fp8 nt GEMM, without c, bias or d_scales. `head_splits` is {left, mid, right}: the N columns of the result are
 * H heads of left + right, and d is [M, N + H * mid]. The mid columns between each head's two parts are left alone. */
GEMMSMITH_API gemmsmith_status gemmsmith_fp8_gemm_nt_skip_head_mid(
    const gemmsmith_tensor* a, const gemmsmith_tensor* a_scales, const gemmsmith_tensor* b,
    const gemmsmith_tensor* b_scales, const gemmsmith_tensor* d, const int64_t head_splits[3],
    const gemmsmith_gemm_options* options, const gemmsmith_context* context);

typedef struct gemmsmith_symmetric_options {
    size_t size;
    const gemmsmith_tensor* c; /* of d's shape and dtype: d itself, or apart from d. It need not be symmetric */
    const double* alpha;       /* in host memory; NULL means 1 */
    const double* beta;        /* likewise. With 0, c is not read */
} gemmsmith_symmetric_options;

/* In both calls the operands are of one dtype, with any strides: BF16, FP16, or FP32, which is rounded to TF32. d is
 * any of the three, with last stride 1. The tensors may all leave out the batch dimension. */

/* d = beta * c + alpha * a * transpose(a), where a is [batch, M, K] and d is [batch, M, M]. All of d is written. */
GEMMSMITH_API gemmsmith_status gemmsmith_batched_syrk(const gemmsmith_tensor* a, const gemmsmith_tensor* d,
                                                      const gemmsmith_symmetric_options* options,
                                                      const gemmsmith_context* context);

/* d = beta * c + alpha * a * b, where a is [batch, M, M], symmetric and stored in full. b and d are [batch, M, K]. */
GEMMSMITH_API gemmsmith_status gemmsmith_batched_symm(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                      const gemmsmith_tensor* d,
                                                      const gemmsmith_symmetric_options* options,
                                                      const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
