/* A whole mixture-of-experts layer. The conventions are those of gemmsmith.h. */
#ifndef GEMMSMITH_MOE_H
#define GEMMSMITH_MOE_H

#include "gemmsmith/mlp.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gemmsmith_moe_options {
    size_t size;
    /* For each tensor that is quantised: FP32, packed as scales.h says, or for weights plain UE8M0 bytes. Their shape
     * gives their block. FP32 scales of FP8 weights may also be per channel ([E, rows, 1] or [E, rows]) or per expert
     * ([E, 1, 1] or [E]).
     */
    const gemmsmith_tensor* x_scales;
    const gemmsmith_tensor* w_gate_up_scales;
    const gemmsmith_tensor* w_down_scales;
    /* INT32 or INT64: for each number that topk_idx may hold, the expert's place in the weights, or -1. */
    const gemmsmith_tensor* expert_map;
    const double* activation_clamp; /* in host memory; NULL means none */
    /* These are as in gemmsmith_mlp_options, with a row of each bias for each expert. */
    int64_t activation;
    const double* activation_alpha;
    const double* activation_beta;
    int64_t alternating_rows;
    const gemmsmith_tensor* gate_up_bias;
    const gemmsmith_tensor* down_bias;
} gemmsmith_moe_options;

/* out[t] = the sum over t's slots of weight * (w_down[e] * activation(gate, up) + down_bias[e]), where gate and up
 * are the halves of w_gate_up[e] * x[t] + gate_up_bias[e]. A slot that names no expert adds nothing.
 *
 *   x             [T, H]      BF16, or with quantised weights E4M3 in blocks of 1x128 or 1x32
 *   w_gate_up     [E, 2I, H]  BF16, or any format that gemmsmith_linear takes. FP4 has half the columns
 *   w_down        [E, H, I]   the same
 *   topk_idx      [T, top-k]  INT32 or INT64
 *   topk_weights  [T, top-k]  FP32, BF16 or FP16
 *   out           [T, H]      BF16 or FP32
 */
GEMMSMITH_API gemmsmith_status gemmsmith_moe(const gemmsmith_tensor* x, const gemmsmith_tensor* w_gate_up,
                                             const gemmsmith_tensor* w_down, const gemmsmith_tensor* topk_idx,
                                             const gemmsmith_tensor* topk_weights, const gemmsmith_tensor* out,
                                             const gemmsmith_moe_options* options, const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
