"""A dense gated MLP in FP8, in one call. PyTorch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, split_pair, to_flag
from gemmsmith._ops.formats import widen_whole_scales
from gemmsmith._ops.linear import MAX_DIMENSIONS, as_rows, empty_result
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_CALL = "mlp"


@operator(fake=lambda x, w_down, **_: empty_result(x, w_down))
def mlp(
    x: torch.Tensor,
    w_gate_up: Pair,
    w_down: Pair,
    *,
    activation: str = "swiglu",
    activation_clamp: float | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    alternating_rows: bool = False,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    constant_weights: bool = False,
) -> torch.Tensor:
    """`activation(gate, up) @ w_down.T + residual`, where gate and up are the halves of `x @ w_gate_up.T`.

    `x` and the activation's result are quantised to FP8 as `linear` would. Gate and up are rounded to BF16, and the
    activation runs in FP32. It is differentiable in `x`, the biases and `residual`.

    Args:
        x: BF16, FP16 or FP32, [..., H].
        w_gate_up: `(data, scales)` for [2I, H], the gate rows and then the up rows, in any format of `linear`'s.
        w_down: The same for [N, I]. Usually N is H.
        activation: One of these, where g and u are gate and up after the clamp:

            - "swiglu": `g * sigmoid(alpha * g) * (u + beta)`. By default alpha is 1 and beta is 0.
            - "geglu" and "geglu_tanh": `gelu(g) * u`, with erf or with tanh.
            - "situ": `alpha * tanh(g / alpha) * sigmoid(g) * beta * tanh(u / beta)`. By default alpha is 4 and beta is
              25. A beta of 0 leaves u as it is.
            - "relu2": `relu(g) ** 2`. There is no up, so `w_gate_up` is [I, H].
        activation_clamp: Holds gate at or below it, and up within it on both sides.
        activation_alpha: As above. gpt-oss has "swiglu" with an alpha of 1.702, a beta of 1 and a clamp of 7.
        activation_beta: As above.
        alternating_rows: `w_gate_up` is interleaved as in gpt-oss: its even rows are gate, and its odd rows up.
        gate_up_bias: BF16, FP16 or FP32, with a value for each row of `w_gate_up`.
        down_bias: The same for `w_down`.
        residual: Of the result's shape and dtype. It is added in FP32, before the result is rounded.
        constant_weights: A promise that no earlier kernel still writes the weights, so their loads may start earlier.

    Returns:
        A contiguous [..., N] in `x`'s dtype.
    """
    gate_up: Any
    down: Any
    is_pair = type(w_gate_up) is tuple and len(w_gate_up) == 2
    gate_up, gate_up_scales = w_gate_up if is_pair else split_pair(_CALL, "w_gate_up", w_gate_up)
    down, down_scales = w_down if type(w_down) is tuple and len(w_down) == 2 else split_pair(_CALL, "w_down", w_down)
    if constant_weights is not False and constant_weights is not True:
        constant_weights = to_flag(_CALL, "constant_weights", constant_weights)
    if alternating_rows is not False:
        alternating_rows = to_flag(_CALL, "alternating_rows", alternating_rows)
    if getattr(gate_up_scales, "itemsize", 4) == 2 or getattr(down_scales, "itemsize", 4) == 2:
        gate_up_scales, down_scales = widen_whole_scales(gate_up, gate_up_scales), widen_whole_scales(down, down_scales)
        constant_weights = False  # the conversion writes the new scales
    out = result = x.new_empty(*x.shape[:-1], *down.shape[:1])
    if not x.is_contiguous() or x.dim() > MAX_DIMENSIONS or not (residual is None or residual.is_contiguous()):
        x, out, residual = as_rows(_CALL, x, result, residual)
    gate = activation, activation_clamp, activation_alpha, activation_beta, alternating_rows, gate_up_bias, down_bias
    native.mlp(x, gate_up, gate_up_scales, down, down_scales, out, residual, constant_weights, *gate)
    return result
