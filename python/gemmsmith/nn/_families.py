"""Layers that stand for those of particular model families, whose weights or activations are not the usual ones."""

import copy
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith.nn._formats import Pair
from gemmsmith.nn._grouped import Projection, routed_experts, sorted_experts
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._stacks import StackHolder
from gemmsmith.nn._weight_holder import WeightHolder

_CALL = "nn.Experts"


class TransposedLinear(Linear):
    """An `nn.Linear` for GPT-2's `Conv1D`. Its weight is [N, K], but its state dict keeps that layer's [K, N]."""

    _is_transposed = True

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update(self._turned(destination, prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any, **named: Any) -> None:
        super()._load_from_state_dict(state_dict | self._turned(state_dict, prefix), prefix, *others, **named)


def expert_weights(module: Module) -> tuple[str, str]:
    """The names of the two stacks in one of transformers' experts modules."""
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def runs_every_expert(module: Module) -> bool:
    """Llama 4 gives each expert every token, scaled by its routing weight, and passes no choice of experts."""
    return type(module).__name__ == "Llama4TextExperts"


def stores_transposed(module: Module) -> bool:
    """Whether its weights are [..., K, N] in its state dict."""
    if isinstance(module, WeightHolder):
        return module._is_transposed
    is_conv1d = (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")
    return is_conv1d or runs_every_expert(module) or getattr(module, "is_transposed", False) is True


def activation_of(module: Any, projected: Tensor) -> Tensor:
    """What one of transformers' experts modules does between its two products."""
    if runs_every_expert(module):
        gate, up = projected.chunk(2, dim=-1)
        return cast(Tensor, module.act_fn(gate) * up)
    return cast(
        Tensor, module._apply_gate(projected) if getattr(module, "has_gate", True) else module.act_fn(projected)
    )


class FamilyExperts(StackHolder):
    """Frozen experts with biases, transposed weights or another activation, all as in the module that they replace.

    Args:
        source: One of transformers' experts modules. Its activation is called, and its biases are shared.
        pairs: Its weights by their names, [E, N, K], as `checked_pair` gives them.
        dtype: The one that they read as.
    """

    _CALL = _CALL
    _source: Module

    def __init__(self, source: Module, pairs: dict[str, Pair], dtype: torch.dtype) -> None:
        super().__init__()
        self._WEIGHTS = expert_weights(source)
        self._is_transposed = stores_transposed(source)
        self._hold({name: pairs[name] for name in self._WEIGHTS}, dtype)
        for name in self._WEIGHTS:
            self.register_parameter(f"{name}_bias", getattr(source, f"{name}_bias", None))
        self.num_experts, self.hidden_dim, self.intermediate_dim = getattr(self, self._WEIGHTS[1]).shape
        # It is kept for its activation alone, so it is no submodule, and holds neither weights nor accelerate's hook.
        emptied = self.__dict__["_source"] = copy.copy(source)
        emptied._parameters = {}
        for name in ("forward", "_old_forward", "_hf_hook"):
            vars(emptied).pop(name, None)

    def forward(self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None) -> Tensor:
        """[T, H] in the dtype of `hidden_states`, from each token's [T, k] experts and their weights."""
        check_torch_tensor(_CALL, "hidden_states", hidden_states)
        up, down = (Projection(self._pair(name), self._parameters[f"{name}_bias"]) for name in self._WEIGHTS)
        if runs_every_expert(self._source):
            rows = hidden_states.reshape(-1, self.hidden_dim)
            groups = torch.arange(self.num_experts, device=rows.device).repeat_interleave(len(rows) // self.num_experts)
            return sorted_experts(rows, groups, up, self._activate, down)
        return routed_experts(hidden_states, top_k_index, top_k_weights, up, self._activate, down)

    def extra_repr(self) -> str:
        sizes = (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}"
        )
        return f"{sizes}, as in {type(self._source).__name__}"

    def _activate(self, projected: Tensor) -> Tensor:
        return activation_of(self._source, projected)
