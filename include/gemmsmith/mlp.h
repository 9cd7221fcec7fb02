/* A dense gated MLP, and the activations that it shares with moe.h. The conventions are those of gemmsmith.h. */
#ifndef GEMMSMITH_MLP_H
#define GEMMSMITH_MLP_H

#include "gemmsmith/gemmsmith.h"

#ifdef __cplusplus
extern "C" {
#endif

/* With g = min(gate, clamp) and u = min(max(up, -clamp), clamp), in FP32: */
enum {
    GEMMSMITH_GATE_SWIGLU = 0,     /* g * sigmoid(alpha * g) * (u + beta). alpha defaults to 1, and beta to 0 */
    GEMMSMITH_GATE_GEGLU = 1,      /* gelu(g) * u, with erf */
    GEMMSMITH_GATE_GEGLU_TANH = 2, /* the same with the approximation by tanh */
    /* alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta). They default to 4 and 25. A beta of 0 leaves u. */
    GEMMSMITH_GATE_SITU = 3,
    GEMMSMITH_GATE_RELU2 = 4 /* relu(g)^2. There is no up, so w_gate_up has I rows */
};

typedef struct gemmsmith_mlp_options {
    size_t size;
    /* Of out's shape and dtype, with evenly spaced rows and last stride 1: out itself, or apart from it. */
    const gemmsmith_tensor* residual;
    int64_t constant_weights;       /* not 0: a promise that no earlier kernel still writes the weights or scales */
    const double* activation_clamp; /* in host memory; NULL means none */
    int64_t activation;             /* one of the constants above */
    const double* activation_alpha; /* in host memory; NULL means the default */
    const double* activation_beta;
    int64_t alternating_rows; /* not 0: w_gate_up's even rows are gate and its odd rows up, as in gpt-oss */
    /* BF16, FP16 or FP32, with a value for each row of the weight. */
    const gemmsmith_tensor* gate_up_bias;
    const gemmsmith_tensor* down_bias;
} gemmsmith_mlp_options;

/* out = activation(gate, up) * transpose(w_down) + down_bias + residual, where gate and up are the halves of
 * x * transpose(w_gate_up) + gate_up_bias, rounded to BF16. x and the activation's result are quantised into a
 * workspace as by gemmsmith_linear. Each weight has any format that it takes.
 *
 *   x          [..., H]  BF16, FP16 or FP32, with evenly spaced rows
 *   w_gate_up  [2I, H]
 *   w_down     [N, I]
 *   out        [..., N]  BF16, FP16 or FP32, with evenly spaced rows and last stride 1
 */
GEMMSMITH_API gemmsmith_status gemmsmith_mlp(const gemmsmith_tensor* x, const gemmsmith_tensor* w_gate_up,
                                             const gemmsmith_tensor* w_gate_up_scales, const gemmsmith_tensor* w_down,
                                             const gemmsmith_tensor* w_down_scales, const gemmsmith_tensor* out,
                                             const gemmsmith_mlp_options* options, const gemmsmith_context* context);

#ifdef __cplusplus
}
#endif

#endif
