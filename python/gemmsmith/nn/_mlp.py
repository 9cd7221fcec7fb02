"""Runs the gated MLPs of a converted transformers model on `mlp`, for inference."""

# mypy: allow-untyped-calls

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ops.gate_slopes import Gate
from gemmsmith._ops.mlp import mlp
from gemmsmith._ops.split_mlp import split_mlp
from gemmsmith.nn._fused import FusedModule, is_fusable, is_wrapped, make_adjacent

# The linear layers in each kind of MLP, with the down projection last.
_LAYER_NAMES = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("up_proj", "down_proj"))


class _Form(NamedTuple):
    """What a module was found to compute, and with which children and settings."""

    layers: tuple[str, ...]
    activation: str
    child_types: dict[str, type]
    numbers: dict[str, float]  # its attributes, such as a factor that is 1 for now


def fuse_mlps(model: Module) -> None:
    """Fuses each module of transformers' that computes what `mlp` does, with frozen layers."""
    for module in model.modules():
        if form := _form_of(module):
            _FusedMlp.adopt(module, form)


class _FusedMlp(FusedModule):
    _form: _Form

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 1 or not self._is_plain_inference(arguments[0]):
            return super().forward(*arguments, **keywords)
        layers: list[Any] = [self._modules[name] for name in self._form.layers]
        weights = [(layer._buffers["weight"], layer._buffers["weight_scale_inv"]) for layer in layers]
        first_bias, down_bias = layers[0]._parameters["bias"], layers[-1]._parameters["bias"]
        activation = self._form.activation
        if len(layers) == 3:
            return split_mlp(arguments[0], weights[0], weights[1], weights[2], down_bias, activation)
        return mlp(
            arguments[0], weights[0], weights[1], activation=activation, gate_up_bias=first_bias, down_bias=down_bias
        )

    def _is_plain_inference(self, x: Any) -> bool:
        """The compiler traces this."""
        if not super()._is_plain_inference(x):
            return False
        for name, number in self._form.numbers.items():
            if self.__dict__.get(name) != number:
                return False
        for name, child_type in self._form.child_types.items():
            child = self._modules.get(name)
            if child is None or type(child) is not child_type or child.training or is_wrapped(child):
                return False
        return _are_fusable([self._modules[name] for name in self._form.layers])

    def _make_adjacent(self) -> None:
        """The gate's and the up weight become the halves of one, as `mlp` takes it."""
        layers: list[Any] = [self._modules.get(name) for name in self._form.layers]
        if len(layers) == 3 and _are_fusable(layers) and layers[0].out_features == layers[1].out_features:
            make_adjacent(layers[:2])


def _are_fusable(layers: list[Any]) -> bool:
    """Whether each is, with no bias on a gate or an up that lie apart."""
    for layer in layers:
        if not is_fusable(layer):
            return False
        if layer._parameters["bias"] is not None and len(layers) == 3 and layer is not layers[2]:
            return False
    return True


def _form_of(module: Module) -> _Form | None:
    """Only for transformers' own classes: running any other on samples might have side effects."""
    if not type(module).__module__.startswith("transformers.") or isinstance(module, _FusedMlp):
        return None
    children = dict(module.named_children())
    names = next((names for names in _LAYER_NAMES if set(names) <= children.keys()), None)
    if names is None or "forward" in vars(module) or len(inspect.signature(module.forward).parameters) != 1:
        return None
    others = [child for name, child in children.items() if name not in names]
    has_more_state = (
        module._parameters or module._buffers or any(child.state_dict() or child._modules for child in others)
    )
    if has_more_state or any(map(is_wrapped, others)) or not _are_fusable([children[name] for name in names]):
        return None
    activation = _activation_of(module, names)
    if activation is None:
        return None
    numbers = {name: value for name, value in vars(module).items() if type(value) in (int, float)}
    return _Form(names, activation, {name: type(child) for name, child in children.items()}, numbers)


class _Sample(Module):
    """Stands in for a linear layer. It gives fixed values, and keeps what it was given."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.values = values
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x.clone())
        return self.values.clone()


def _activation_of(module: Module, names: tuple[str, ...]) -> str | None:
    """Runs the module around stand-ins, since models add factors and clamps in many ways. 10000 reveals a clamp."""
    gate = torch.tensor([[[-10000, -2.7, -1, 0.5, 2, 2.7, 10000, 3]]], dtype=torch.float32, device="cpu")
    up, x, result = gate.roll(3, -1), gate.roll(1, -1), gate.roll(2, -1)
    gate_up = gate if names[0] == "up_proj" else torch.cat([gate, up], -1)
    values = (gate, up, result) if len(names) == 3 else (gate_up, result)
    samples = dict(zip(names, map(_Sample, values), strict=True))
    stand_in = copy.copy(module)
    stand_in._modules = {name: samples.get(name) or copy.copy(child) for name, child in module.named_children()}
    try:
        returned = stand_in.eval().forward(x.clone())
    except Exception:  # it does more than an MLP does, with sizes of its own
        return None
    *firsts, down = (sample.inputs for sample in samples.values())
    if not isinstance(returned, Tensor) or any(len(inputs) != 1 for inputs in (*firsts, down)):
        return None
    if not torch.equal(returned, result) or not all(torch.equal(inputs[0], x) for inputs in firsts):
        return None
    for activation in ("relu2",) if names[0] == "up_proj" else ("swiglu", "geglu", "geglu_tanh"):
        expected = Gate(activation).value_and_slopes(gate_up)[0]
        if down[0].shape == expected.shape and torch.allclose(down[0].float(), expected, rtol=1e-4, atol=1e-5):
            return activation
    return None
