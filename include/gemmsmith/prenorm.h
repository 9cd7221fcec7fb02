/* The GEMM that comes before a hyper-connection's normalisation. The conventions are those of gemmsmith.h. */
#ifndef GEMMSMITH_PRENORM_H
#define GEMMSMITH_PRENORM_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gemmsmith_prenorm_options {
    size_t size;
    /* Not 0: d is [num_splits, M, N] and sqr_sum is [num_splits, M], and the caller adds up their slices. Each slice
     * covers a run of 64-wide blocks of K, and the first ceil(K / 64) % num_splits runs are one block longer. */
    int64_t num_splits;
} gemmsmith_prenorm_options;

/* d = a * transpose(b) with b rounded to the nearest TF32, and sqr_sum[i] = the sum of the squares of a's row i.
 *
 *   a  [M, K]  BF16    d        [M, N]  FP32, with last stride 1
 *   b  [N, K]  FP32    sqr_sum  [M]     FP32
 */
GEMMSMITH_API gemmsmith_status gemmsmith_tf32_hc_prenorm_gemm(const gemmsmith_tensor* a, const gemmsmith_tensor* b,
                                                              const gemmsmith_tensor* d,
                                                              const gemmsmith_tensor* sqr_sum,
                                                              const gemmsmith_prenorm_options* options,
                                                              const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
