"""The experts of one MoE layer, in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from gemmsmith._distributed.moe import moe
from gemmsmith._ffi.arguments import check_torch_tensor, split_pair
from gemmsmith._ops.formats import with_flat_blocks
from gemmsmith._ops.moe_training import trainable_moe
from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize
from gemmsmith.nn._checkpoint import checked_pair
from gemmsmith.nn._formats import values_of
from gemmsmith.nn._stacks import StackHolder
from gemmsmith.nn._weight_holder import checked_dtype

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")

_CALL = "nn.Experts"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Experts(StackHolder):
    """SwiGLU experts in FP8, as `gemmsmith.moe` runs them. It is called as transformers calls its own experts.

    Args:
        gate_up: [E, 2I, H], with the gate's rows first. For a frozen layer it is `(data, scales)`: any format of
            `nn.Linear.from_pair`. For a trainable one it is an `nn.Parameter`, which is quantised on every call.
        down: The same, [E, H, I].
        dtype: The one that frozen weights read as.

    They become `gate_up_proj` and `down_proj`. Frozen ones are `QuantizedWeight`s, whose scales are also in
    `_scale_inv` twins. Either kind of layer passes gradients to its tokens and routing weights.
    """

    _CALL = _CALL
    _WEIGHTS = EXPERT_WEIGHTS
    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    down_proj: Tensor
    down_proj_scale_inv: Tensor

    def __init__(
        self,
        gate_up: Sequence[Tensor] | Parameter,
        down: Sequence[Tensor] | Parameter,
        *,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()
        if isinstance(gate_up, Parameter) and isinstance(down, Parameter):
            self.gate_up_proj, self.down_proj = gate_up, down
            self._trainable_weights()
        else:
            pairs = split_pair(_CALL, "gate_up", gate_up), split_pair(_CALL, "down", down)
            held = {}
            for name, (data, scales) in zip(EXPERT_WEIGHTS, map(with_flat_blocks, pairs), strict=True):
                data, scales = checked_pair(name, data, f"{name}_scale_inv", scales, _CALL)
                held[name] = data, scales.to(data.device)
            self._hold(held, checked_dtype(_CALL, dtype))
        if not are_swiglu_shapes(self.gate_up_proj.shape, self.down_proj.shape):
            raise RuntimeError(
                f"{_CALL}: gate_up is {list(self.gate_up_proj.shape)} and down is {list(self.down_proj.shape)}. "
                "Pass [E, 2I, H] and [E, H, I]."
            )
        self.num_experts, self.hidden_dim, self.intermediate_dim = self.down_proj.shape

    @property
    def frozen(self) -> bool:
        """Whether the weights are held quantised."""
        return self._holds("down_proj")

    def freeze(self) -> "Experts":
        """Quantises the weights once, and drops the parameters."""
        if not self.frozen:
            weights = self._trainable_weights()
            if not all(name in self._parameters for name in EXPERT_WEIGHTS):
                raise RuntimeError(
                    f"{_CALL}: a weight is computed, so it cannot be frozen. Remove its parametrisation."
                )
            pairs = (quantize(weight, WEIGHT_BLOCK) for weight in weights)
            self._hold(dict(zip(EXPERT_WEIGHTS, pairs, strict=True)), weights[0].dtype)
        return self

    def unfreeze(self, dtype: torch.dtype = torch.float32) -> "Experts":
        """Makes the weights parameters, with the values that they stood for. Make the optimiser afterwards."""
        checked_dtype("nn.Experts.unfreeze", dtype)
        if self.frozen:
            weights = {name: Parameter(values_of(self._pair(name)).to(dtype)) for name in EXPERT_WEIGHTS}
            buffers = self._buffers.items()
            self._buffers = {name: each for name, each in buffers if name.removesuffix("_scale_inv") not in weights}
            self._parameters.update(weights)
        return self

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        group: "torch.distributed.ProcessGroup | None" = None,
        max_tokens_per_rank: int | None = None,
    ) -> Tensor:
        """[T, H] in the dtype of `hidden_states`, from each token's [T, k] experts and their weights.

        With `group`, the layer holds this rank's share of the experts. Both keywords are as for `gemmsmith.moe`.
        """
        check_torch_tensor(_CALL, "hidden_states", hidden_states)
        check_torch_tensor(_CALL, "top_k_index", top_k_index)
        check_torch_tensor(_CALL, "top_k_weights", top_k_weights)
        if not hidden_states.is_floating_point() or hidden_states.itemsize == 1:
            raise RuntimeError(f"{_CALL}: hidden_states has dtype {hidden_states.dtype}. Convert it to torch.bfloat16.")
        x, routing = hidden_states.bfloat16(), (top_k_index, top_k_weights)
        if self.frozen:
            gate_up, down = self._pair("gate_up_proj"), self._pair("down_proj")
            result = moe(x, gate_up, down, *routing, group=group, max_tokens_per_rank=max_tokens_per_rank)
        elif group is not None:
            from gemmsmith._distributed import expert_parallel, gradients

            experts = expert_parallel.Experts(*self._trainable_weights(), None)
            result = gradients.differentiable_moe(x, *routing, experts, group, max_tokens_per_rank, quantizes=True)
        elif max_tokens_per_rank is not None:
            raise RuntimeError(
                f"{_CALL}: max_tokens_per_rank is {max_tokens_per_rank}, but there is no group. Leave it out."
            )
        else:
            result = trainable_moe(x, *self._trainable_weights(), *routing)
        return result.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        sizes = (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}"
        )
        return f"{sizes}, frozen={self.frozen}"

    def _trainable_weights(self) -> tuple[Tensor, Tensor]:
        weights = self.gate_up_proj, self.down_proj
        for place, weight in enumerate(weights):
            if weight.dtype not in _FLOATS:
                raise RuntimeError(
                    f"{_CALL}: {EXPERT_WEIGHTS[place]} has dtype {weight.dtype}. Convert it to torch.bfloat16, or pass "
                    "FP8 data in a pair with its scales."
                )
        return weights


def are_swiglu_shapes(gate_up: Sequence[int], down: Sequence[int]) -> bool:
    return len(down) == 3 and list(gate_up) == [down[0], 2 * down[2], down[1]]
