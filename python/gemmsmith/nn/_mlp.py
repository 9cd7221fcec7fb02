"""Runs the gated MLPs of a converted transformers model on `mlp`, for inference.

Such a module keeps its layers, its state dict and its class's name, and gets a subclass with another `forward`. That
hands every call in which its layers could be observed, trained or changed to the class's own `forward`.
"""

# `Module`'s own methods have no types, and mypy does not know them for PyTorch's when called through super().
# mypy: allow-untyped-calls

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as all_modules

from gemmsmith._ops.gate_slopes import Gate
from gemmsmith._ops.mlp import mlp
from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith._ops.split_mlp import adjacent_copies, split_mlp
from gemmsmith._torch.autograd import is_tracked
from gemmsmith.nn._linear import Linear

# The linear layers in each kind of MLP, with the down projection last.
_LAYER_NAMES = (("gate_proj", "up_proj", "down_proj"), ("gate_up_proj", "down_proj"), ("up_proj", "down_proj"))
_BUFFERS = ("weight", "weight_scale_inv")
_SUBCLASSES: dict[tuple[type, Any], type] = {}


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
            vars(module)["_mlp_form"] = form
            module.__class__ = _subclass_of(type(module))
            _make_adjacent(module)


class _FusedMlp(Module):
    _mlp_form: _Form  # which an instance lacks if the program has made it from the subclass
    _original: Any  # the class in transformers
    _original_forward: Any  # as it was when it ran on samples, since libraries patch such classes

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        if keywords or len(arguments) != 1 or not self._is_plain_inference(arguments[0]):
            return super().forward(*arguments, **keywords)
        layers: list[Any] = [self._modules[name] for name in self._mlp_form.layers]
        weights = [(layer._buffers["weight"], layer._buffers["weight_scale_inv"]) for layer in layers]
        first_bias, down_bias = layers[0]._parameters["bias"], layers[-1]._parameters["bias"]
        activation = self._mlp_form.activation
        if len(layers) == 3:
            return split_mlp(arguments[0], weights[0], weights[1], weights[2], down_bias, activation)
        return mlp(
            arguments[0], weights[0], weights[1], activation=activation, gate_up_bias=first_bias, down_bias=down_bias
        )

    def _is_plain_inference(self, x: Any) -> bool:
        """The compiler traces this."""
        if not isinstance(x, Tensor) or x.dtype != torch.bfloat16 or x.is_meta or _has_derivative(x):
            return False
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != torch.bfloat16:
            return False
        if "_mlp_form" not in self.__dict__ or self._original.forward is not type(self)._original_forward:
            return False
        for name, number in self._mlp_form.numbers.items():
            if self.__dict__.get(name) != number:
                return False
        if self.training or all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks:
            return False
        for name, child_type in self._mlp_form.child_types.items():
            child = self._modules.get(name)
            if child is None or type(child) is not child_type or child.training or _is_wrapped(child):
                return False
        return _are_fusable([self._modules[name] for name in self._mlp_form.layers])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A move to another device copies each weight by itself."""
        devices = [buffer.device for buffer in self.buffers()]
        super()._apply(fn, recurse)
        if "_mlp_form" in vars(self) and devices != [buffer.device for buffer in self.buffers()]:
            _make_adjacent(self)
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass cannot be found by its name."""
        if "_original" not in vars(type(self)):  # a further subclass, such as FSDP's
            return super().__reduce_ex__(protocol)
        is_patched = self._original.forward is not type(self)._original_forward
        state = {name: value for name, value in self.__getstate__().items() if name != "_mlp_form" or not is_patched}
        return _new_instance, (self._original,), state


def _subclass_of(original: Any) -> type:
    key = original, original.forward
    if key not in _SUBCLASSES:
        members = {"__module__": original.__module__, "_original": original, "_original_forward": original.forward}
        _SUBCLASSES[key] = type(original.__name__, (_FusedMlp, original), members)
    return _SUBCLASSES[key]


def _new_instance(original: type) -> Any:
    return object.__new__(_subclass_of(original))


def _has_derivative(tensor: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked(tensor)


def _is_wrapped(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def _are_fusable(layers: list[Any]) -> bool:
    """Whether all are frozen in 128x128 blocks, with no bias that learns, and none on a gate that is apart from up."""
    for layer in layers:
        if type(layer) is not Linear or "weight_scale_inv" not in layer._buffers or "bias" not in layer._parameters:
            return False
        data, scales = layer._buffers["weight"], layer._buffers["weight_scale_inv"]
        blocks = (-(-data.shape[0] // WEIGHT_BLOCK[0]), -(-data.shape[1] // WEIGHT_BLOCK[1]))
        bias = layer._parameters["bias"]
        if data.dtype != torch.float8_e4m3fn or scales.shape != blocks or _has_derivative(bias):
            return False
        if bias is not None and len(layers) == 3 and layer is not layers[2]:
            return False
    return True


def _make_adjacent(module: Any) -> None:
    """Makes the gate's and the up weight the halves of one, as `mlp` takes it, unless a block would span both."""
    layers = [module._modules.get(name) for name in module._mlp_form.layers]
    if len(layers) != 3 or not _are_fusable(layers):
        return
    gate, up = layers[0]._buffers, layers[1]._buffers
    devices = {buffers[name].device for buffers in (gate, up) for name in _BUFFERS}
    is_in_memory = len(devices) == 1 and not gate["weight"].is_meta and type(gate["weight"]) is Tensor
    if is_in_memory and gate["weight"].shape == up["weight"].shape and len(gate["weight"]) % WEIGHT_BLOCK[0] == 0:
        for name in _BUFFERS:
            gate[name], up[name] = adjacent_copies(gate[name], up[name])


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
    if has_more_state or any(map(_is_wrapped, others)) or not _are_fusable([children[name] for name in names]):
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
