"""The experts of one MoE layer, in FP8."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from gemmsmith._distributed.moe import moe
from gemmsmith._ffi.arguments import check_torch_tensor, split_pair
from gemmsmith._ops.moe_training import trainable_moe
from gemmsmith._ops.quantize import WEIGHT_BLOCK, dequantize, quantize
from gemmsmith.nn._checkpoint import checked_scales
from gemmsmith.nn._weight_holder import WeightHolder, checked_dtype

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")

_CALL = "nn.Experts"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Experts(WeightHolder):
    """SwiGLU experts in FP8, as `gemmsmith.moe` runs them. It is called as transformers calls its own experts.

    Args:
        gate_up: [E, 2I, H], with the gate's rows first. For a frozen layer it is `(data, scales)`: float8_e4m3fn in
            128x128 blocks. For a trainable one it is an `nn.Parameter`, which is quantised on every call.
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
            for name, (data, scales) in zip(EXPERT_WEIGHTS, pairs, strict=True):
                scales = checked_scales(name, data, f"{name}_scale_inv", scales, _CALL)
                held[name] = data.detach(), scales.to(data.device)
            self._hold(held, checked_dtype(_CALL, dtype))
        if not are_swiglu_shapes(self.gate_up_proj.shape, self.down_proj.shape):
            raise RuntimeError(
                f"{_CALL}: gate_up is {list(self.gate_up_proj.shape)} and down is {list(self.down_proj.shape)}. "
                "Pass [E, 2I, H] and [E, H, I]."
            )
        self.num_experts, self.hidden_dim, self.intermediate_dim = self.down_proj.shape

    @property
    def frozen(self) -> bool:
        """Whether the weights are held in FP8."""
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
            weights = {name: Parameter(dequantize(self._pair(name), WEIGHT_BLOCK).to(dtype)) for name in EXPERT_WEIGHTS}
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

    def _checked_entries(self, entries: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """Raises unless this layer's entries can be loaded, and gives their scales in FP32."""
        scales = {}
        for short in EXPERT_WEIGHTS:
            name = prefix + short
            scale_name = f"{name}_scale_inv"
            is_fp8 = scale_name in entries or getattr(entries.get(name), "itemsize", None) == 1
            if not is_fp8 and (name not in entries or not self.frozen):
                continue
            for needed in (name, scale_name):
                if needed not in entries:
                    raise RuntimeError(f"{_CALL}: {needed} is missing. Load FP8 data together with its scales.")
            scales[scale_name] = checked_scales(name, entries[name], scale_name, entries[scale_name], _CALL)
            if entries[name].shape != getattr(self, short).shape:
                raise RuntimeError(
                    f"{_CALL}: {name} has shape {list(entries[name].shape)}, but the layer's is "
                    f"{list(getattr(self, short).shape)}. Load a checkpoint of this model."
                )
        return scales

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        scales = self._checked_entries(state_dict, prefix)
        entries = state_dict | scales
        for scale_name in () if self.frozen else scales:  # a parameter gets the values
            name = scale_name.removesuffix("_scale_inv")
            values = dequantize((entries[name], entries.pop(scale_name).to(entries[name].device)), WEIGHT_BLOCK)
            entries[name] = values.to(getattr(self, name.removeprefix(prefix)).dtype)
        super()._load_from_state_dict(entries, prefix, *others, **named)
        if self.frozen and len(scales) == len(EXPERT_WEIGHTS):
            self._loaded_in_fp8 = True


def are_swiglu_shapes(gate_up: Sequence[int], down: Sequence[int]) -> bool:
    return len(down) == 3 and list(gate_up) == [down[0], 2 * down[2], down[1]]
