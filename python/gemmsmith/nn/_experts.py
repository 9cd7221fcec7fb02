"""The experts of one MoE layer, in FP8."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gemmsmith._distributed.moe import moe
from gemmsmith._ffi.arguments import check_torch_tensor, split_pair
from gemmsmith.nn._checkpoint import checked_scales
from gemmsmith.nn._weight_holder import WeightHolder, checked_dtype

EXPERT_WEIGHTS = ("gate_up_proj", "down_proj")

_CALL = "nn.Experts"


class Experts(WeightHolder):
    """SwiGLU experts for inference, which `gemmsmith.moe` runs. It is called as transformers calls its own experts.

    Args:
        gate_up: `(data, scales)` in 128x128 blocks: float8_e4m3fn [E, 2I, H], with the gate's rows first.
        down: The same, [E, H, I].
        dtype: The one that the weights read as.

    They become the `QuantizedWeight`s `gate_up_proj` and `down_proj`, whose scales are also in `_scale_inv` twins.
    """

    _CALL = _CALL
    _WEIGHTS = EXPERT_WEIGHTS
    gate_up_proj: Tensor
    gate_up_proj_scale_inv: Tensor
    down_proj: Tensor
    down_proj_scale_inv: Tensor

    def __init__(
        self, gate_up: Sequence[Tensor], down: Sequence[Tensor], *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        super().__init__()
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

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H] in the dtype of `hidden_states`, from each token's [T, k] experts and their weights."""
        check_torch_tensor(_CALL, "hidden_states", hidden_states)
        check_torch_tensor(_CALL, "top_k_index", top_k_index)
        check_torch_tensor(_CALL, "top_k_weights", top_k_weights)
        if not hidden_states.is_floating_point() or hidden_states.itemsize == 1:
            raise RuntimeError(f"{_CALL}: hidden_states has dtype {hidden_states.dtype}. Convert it to torch.bfloat16.")
        gate_up, down = self._pair("gate_up_proj"), self._pair("down_proj")
        result = moe(hidden_states.bfloat16(), gate_up, down, top_k_index, top_k_weights)
        return result.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}"

    def _checked_entries(self, entries: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """Raises unless this layer's entries can be loaded, and gives their scales in FP32."""
        scales = {}
        for short in EXPERT_WEIGHTS:
            name = prefix + short
            scale_name = f"{name}_scale_inv"
            if name not in entries and scale_name not in entries:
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
        super()._load_from_state_dict(state_dict | scales, prefix, *others, **named)
        if len(scales) == len(EXPERT_WEIGHTS):
            self._loaded_in_fp8 = True


def are_swiglu_shapes(gate_up: Sequence[int], down: Sequence[int]) -> bool:
    return len(down) == 3 and list(gate_up) == [down[0], 2 * down[2], down[1]]
