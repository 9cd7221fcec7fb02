"""The activations of `mlp` and `moe` with their slopes, in plain PyTorch, for their derivatives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_SITU_DEFAULTS = (4.0, 25.0)
_TANH_FACTOR = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715


class Gate(NamedTuple):
    """The options of those names, which a forward pass has checked."""

    activation: str = "swiglu"
    activation_clamp: float | None = None
    activation_alpha: float | None = None
    activation_beta: float | None = None
    alternating_rows: bool = False

    def parts(self, gate_up: Tensor) -> tuple[Tensor, ...]:
        """Views of gate, and of up if there is one."""
        if self.activation == "relu2":
            return (gate_up,)
        return (gate_up[..., 0::2], gate_up[..., 1::2]) if self.alternating_rows else gate_up.chunk(2, -1)

    def joined(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `parts`."""
        return torch.stack(parts, -1).flatten(-2) if self.alternating_rows else torch.cat(parts, -1)

    def value_and_slopes(self, gate_up: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The activation in FP32, and its derivative in each of the parts."""
        parts = self.parts(gate_up.float())
        clamp = self.activation_clamp
        gate, gate_slope = self._gate_factor(parts[0] if clamp is None else parts[0].clamp(max=clamp))
        if clamp is not None:
            gate_slope = gate_slope.where(parts[0] <= clamp, 0)
        if len(parts) == 1:
            return gate, [gate_slope]
        up, up_slope = self._up_factor(parts[1] if clamp is None else parts[1].clamp(-clamp, clamp))
        slope = gate * up_slope
        return gate * up, [gate_slope * up, slope if clamp is None else slope.where(parts[1].abs() <= clamp, 0)]

    def _gate_factor(self, g: Tensor) -> tuple[Tensor, Tensor]:
        if self.activation == "relu2":
            return g.relu() * g.relu(), 2 * g.relu()
        if self.activation == "geglu":
            below = torch.erfc(-g / math.sqrt(2)) / 2
            return g * below, below + g * torch.exp(-g * g / 2) / math.sqrt(2 * math.pi)
        if self.activation == "geglu_tanh":
            below = torch.sigmoid(2 * _TANH_FACTOR * g * (1 + _TANH_CUBIC * g * g))
            return g * below, below + g * below * (1 - below) * 2 * _TANH_FACTOR * (1 + 3 * _TANH_CUBIC * g * g)
        if self.activation == "situ":
            alpha = _SITU_DEFAULTS[0] if self.activation_alpha is None else self.activation_alpha
            tanh, sigmoid = torch.tanh(g / alpha), torch.sigmoid(g)
            return alpha * tanh * sigmoid, (1 - tanh * tanh + alpha * tanh * (1 - sigmoid)) * sigmoid
        alpha = 1 if self.activation_alpha is None else self.activation_alpha
        sigmoid = torch.sigmoid(alpha * g)
        return g * sigmoid, sigmoid * (1 + alpha * g * (1 - sigmoid))

    def _up_factor(self, u: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.activation != "situ":
            return u + (self.activation_beta or 0), 1.0
        beta = _SITU_DEFAULTS[1] if self.activation_beta is None else self.activation_beta
        if beta == 0:
            return u, 1.0
        tanh = torch.tanh(u / beta)
        return beta * tanh, 1 - tanh * tanh


GPT_OSS = Gate("swiglu", 7.0, 1.702, 1.0, alternating_rows=True)
