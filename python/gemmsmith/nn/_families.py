"""Layers that stand for those of particular model families, whose weights or activations are not the usual ones."""

import copy
import itertools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._distributed.moe import moe
from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith._ops.gate_slopes import Gate
from gemmsmith.nn._formats import Pair
from gemmsmith.nn._grouped import Projection, routed_experts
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


def gate_of(module: Any) -> Gate | None:
    """The options with which `moe` computes the module's activation, if there are any.

    Families configure it in many ways, so each candidate is tried on samples. 1000 reveals a clamp.
    """

    def numbers(*names: str) -> list[Any]:
        return [
            None,
            *(float(value) for name in names if isinstance(value := getattr(module, name, None), int | float)),
        ]

    values = torch.tensor([-1000, -9, -3, -1, 0.5, 2, 5, 9, 1000], dtype=torch.float32, device="cpu")
    parts = [part.reshape(1, -1) for part in torch.meshgrid(values, values, indexing="ij")]
    alternates = not getattr(module, "is_concatenated", True)
    if getattr(module, "has_gate", True):
        alphas = numbers("alpha", "swiglu_alpha")
        kinds: list[Any] = [("swiglu", alpha, beta) for alpha in alphas for beta in (None, 1.0)]
        kinds += [("geglu", None, None), ("geglu_tanh", None, None)]
        kinds += itertools.product(["situ"], numbers("gate_softcap"), numbers("up_softcap"))
        clamps = numbers("limit", "swiglu_limit")
        gates = [Gate(name, clamp, alpha, beta, alternates) for name, alpha, beta in kinds for clamp in clamps]
    else:
        gates, parts = [Gate("relu2")], parts[:1]
    projected = gates[0].joined(parts)
    expected = activation_of(module, projected)
    results = ((gate, gate.value_and_slopes(projected)[0]) for gate in gates)
    return next(
        (gate for gate, got in results if got.shape == expected.shape and got.allclose(expected, 1e-4, 1e-3)), None
    )


class FamilyExperts(StackHolder):
    """Frozen experts with biases, transposed weights or another activation, all as in the module that they replace.

    They run on `moe` if it has their activation, and otherwise on grouped GEMMs.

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
        self._gate = gate_of(source)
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
        x, index, weights = hidden_states, top_k_index, top_k_weights
        if runs_every_expert(self._source):
            x = x.reshape(-1, self.hidden_dim)
            index = torch.arange(self.num_experts, device=x.device).repeat_interleave(len(x) // self.num_experts)[
                :, None
            ]
            weights = torch.ones_like(index, dtype=torch.float32)
        up, down = (self._pair(name) for name in self._WEIGHTS)
        biases = [self._parameters[f"{name}_bias"] for name in self._WEIGHTS]
        has_learning_bias = torch.is_grad_enabled() and any(bias is not None and bias.requires_grad for bias in biases)
        if self._gate is None or has_learning_bias:  # `moe` has no gradient for a bias
            projections = Projection(up, biases[0]), Projection(down, biases[1])
            return routed_experts(x, index, weights, projections[0], self._activate, projections[1])
        options: dict[str, Any] = self._gate._asdict() | {"gate_up_bias": biases[0], "down_bias": biases[1]}
        return moe(x.bfloat16(), up, down, index, weights, **options).to(x.dtype)

    def extra_repr(self) -> str:
        sizes = (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}"
        )
        return f"{sizes}, as in {type(self._source).__name__}"

    def _activate(self, projected: Tensor) -> Tensor:
        return activation_of(self._source, projected)
