/* Quantising to block-scaled FP8 and FP4, alone or ahead of a GEMM. The conventions are those of gemmsmith.h. */
#ifndef GEMMSMITH_QUANTIZE_H
#define GEMMSMITH_QUANTIZE_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gemmsmith_quantize_options {
    size_t size;
    /* The rows and columns that share a scale: {1, 128}, {1, 32}, {128, 1}, {32, 1} or {128, 128}. Zeros mean the
     * first. */
    int64_t block[2];
    int64_t ue8m0; /* not 0: each scale is rounded up to a power of two */
    /* Both or neither. They get the transpose of x, quantised in blocks of the same shape, from the same pass. */
    const gemmsmith_tensor* transposed_data;
    const gemmsmith_tensor* transposed_scales;
    /* Not 0: x holds the gate's columns and then as many of up, and silu(gate) * up is quantised. Only for blocks of
     * one row, with no transposed copy. */
    int64_t swiglu;
    const double* activation_clamp; /* in host memory, or NULL. It caps gate from above, and up from both sides */
} gemmsmith_quantize_options;

/* scale = max(max|x| / 448, 2^-126) for each block, and data = x * (1 / scale), rounded to nearest even.
 *
 *   x       [R, C]  BF16, FP16 or FP32, with any strides
 *   data    [R, C]  E4M3, with last stride 1
 *   scales  [ceil(R / block[0]), ceil(C / block[1])]  FP32, with any strides
 *
 * All may have one more leading dimension. With ue8m0, blocks of one row and no transposed copy, scales may be packed
 * as scales.h says. data and scales may both be NULL if only the transpose is wanted.
 *
 * With blocks of one row, no transposed copy and an even C, data may be FP4 instead: [R, C / 2] bytes, each with the
 * even column in its low half. 6 then stands in place of 448, and there is no -0. */
GEMMSMITH_API gemmsmith_status gemmsmith_quantize(const gemmsmith_tensor* x, const gemmsmith_tensor* data,
                                                  const gemmsmith_tensor* scales,
                                                  const gemmsmith_quantize_options* options,
                                                  const gemmsmith_context* context);

enum {
    GEMMSMITH_ACTIVATION_NONE = 0,
    GEMMSMITH_ACTIVATION_GELU = 1,      /* the exact form, with erf */
    GEMMSMITH_ACTIVATION_GELU_TANH = 2, /* the approximation with tanh */
    GEMMSMITH_ACTIVATION_SILU = 3,
    GEMMSMITH_ACTIVATION_RELU = 4,
    GEMMSMITH_ACTIVATION_RELU2 = 5 /* the square of ReLU */
};

typedef struct gemmsmith_linear_options {
    size_t size;
    const gemmsmith_tensor* bias; /* [N]: BF16, FP16 or FP32 */
    int64_t constant_weights;     /* not 0: a promise that no earlier kernel still writes the weight or its scales */
    int64_t activation;           /* one of the constants above; it is applied in FP32 */
    /* Of out's shape and dtype, with evenly spaced rows and last stride 1: out itself, or apart from it. */
    const gemmsmith_tensor* residual;
} gemmsmith_linear_options;

/* out = activation(x * transpose(weight) + bias) + residual, with x quantised into a workspace in blocks of 1 x 128.
 * For FP8 in blocks of 32 along K they are 1 x 32, with powers of two as scales.
 *
 *   x       [..., K]  BF16, FP16 or FP32, with evenly spaced rows
 *   weight  [N, K]    FP8 in blocks of 128 x 128, 32 x 32, 1 x 128 or 1 x 32, or [N, K / 2], FP4 in blocks of 1 x 32 or
 *                     1 x 128. The scales' shape says which. They are FP32, packed UE8M0 words or plain UE8M0 bytes.
 *                     FP32 scales of FP8 may also be per channel ([N, 1] or [N]) or per tensor ([1, 1], [1] or [])
 *   out     [..., N]  BF16, FP16 or FP32, with evenly spaced rows and last stride 1
 */
GEMMSMITH_API gemmsmith_status gemmsmith_linear(const gemmsmith_tensor* x, const gemmsmith_tensor* weight,
                                                const gemmsmith_tensor* weight_scales, const gemmsmith_tensor* out,
                                                const gemmsmith_linear_options* options,
                                                const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
