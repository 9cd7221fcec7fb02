"""The activations of `mlp` and `moe` in plain PyTorch, as the models that use them define them."""

import torch
from torch.nn.functional import gelu

GPT_OSS = {"activation_alpha": 1.702, "activation_beta": 1.0, "activation_clamp": 7.0}
GATES = {  # BF16 lacks these clamps, so no value lies on one, where the slope is a matter of convention
    "swiglu": {},
    "clamped": {"activation_clamp": 1.3},
    "gpt-oss": GPT_OSS | {"activation_clamp": 2.1},
    "geglu": {"activation": "geglu"},
    "geglu_tanh": {"activation": "geglu_tanh"},
    "situ": {"activation": "situ"},
    "tight situ": {"activation": "situ", "activation_alpha": 1.5, "activation_beta": 0.75},
    "half situ": {"activation": "situ", "activation_alpha": 2.0, "activation_beta": 0.0},
    "relu2": {"activation": "relu2"},
}


def activated(
    gate_up,
    activation="swiglu",
    activation_clamp=torch.inf,
    activation_alpha=None,
    activation_beta=None,
    alternating_rows=False,
):
    if activation == "relu2":
        return gate_up.clamp(0, activation_clamp) ** 2
    gate, up = (gate_up[..., ::2], gate_up[..., 1::2]) if alternating_rows else gate_up.chunk(2, -1)
    gate, up = gate.clamp_max(activation_clamp), up.clamp(-activation_clamp, activation_clamp)
    if activation == "swiglu":
        return gate * torch.sigmoid(gate * (activation_alpha or 1)) * (up + (activation_beta or 0))
    if activation == "situ":
        alpha, beta = activation_alpha or 4, 25 if activation_beta is None else activation_beta
        return alpha * torch.tanh(gate / alpha) * torch.sigmoid(gate) * (beta * torch.tanh(up / beta) if beta else up)
    return gelu(gate, approximate={"geglu": "none", "geglu_tanh": "tanh"}[activation]) * up
