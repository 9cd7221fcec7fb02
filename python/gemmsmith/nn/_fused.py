"""What the modules of transformers' have in common whose linear layers a converted model runs together, for inference.

Such a module keeps its layers, its state dict and its class's name, and gets a subclass with another `forward`. That
hands every call in which its layers could be observed, trained or changed to the class's own `forward`.
"""

# `Module`'s own methods have no types, and mypy does not know them for PyTorch's when called through super().
# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as all_modules

from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith._ops.split_mlp import adjacent_copies
from gemmsmith._torch.autograd import is_tracked
from gemmsmith.nn._linear import Linear

BUFFERS = ("weight", "weight_scale_inv")
_SUBCLASSES: dict[tuple[type, type, Any], type] = {}


class FusedModule(Module):
    _form: Any  # what it was found to be. An instance lacks it if the program has made that from the subclass
    _original: Any  # the class in transformers
    _original_forward: Any  # as it was when the module was fused, since libraries patch such classes

    @classmethod
    def adopt(cls, module: Any, form: object) -> None:
        vars(module)["_form"] = form
        module.__class__ = _subclass_of(cls, type(module))
        module._make_adjacent()

    def _make_adjacent(self) -> None:
        """Moves the weights that one GEMM can read together into one allocation."""
        raise NotImplementedError

    def _is_plain_inference(self, x: Any) -> bool:
        """As far as the input and this module itself say. The compiler traces this."""
        if not isinstance(x, Tensor) or x.dtype != torch.bfloat16 or x.is_meta or _has_derivative(x):
            return False
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != torch.bfloat16:
            return False
        if "_form" not in self.__dict__ or self._original.forward is not type(self)._original_forward:
            return False
        return not (self.training or all_modules._global_forward_hooks or all_modules._global_forward_pre_hooks)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """A move to another device copies each weight by itself."""
        devices = [buffer.device for buffer in self.buffers()]
        super()._apply(fn, recurse)
        if "_form" in vars(self) and devices != [buffer.device for buffer in self.buffers()]:
            self._make_adjacent()
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The subclass cannot be found by its name."""
        if "_original" not in vars(type(self)):  # a further subclass, such as FSDP's
            return super().__reduce_ex__(protocol)
        is_patched = self._original.forward is not type(self)._original_forward
        state = {name: value for name, value in self.__getstate__().items() if name != "_form" or not is_patched}
        return _new_instance, type(self).__bases__, state


def _subclass_of(fused: type, original: Any) -> type:
    key = fused, original, original.forward
    if key not in _SUBCLASSES:
        members = {"__module__": original.__module__, "_original": original, "_original_forward": original.forward}
        _SUBCLASSES[key] = type(original.__name__, (fused, original), members)
    return _SUBCLASSES[key]


def _new_instance(fused: type, original: type) -> Any:
    return object.__new__(_subclass_of(fused, original))


def _has_derivative(tensor: Tensor | None) -> bool:
    if torch.compiler.is_compiling():
        return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
    return is_tracked(tensor)


def is_wrapped(module: Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or "forward" in module.__dict__


def is_fusable(layer: Any) -> bool:
    """Whether it is frozen in 128x128 blocks, with no bias that learns."""
    if type(layer) is not Linear or "weight_scale_inv" not in layer._buffers or "bias" not in layer._parameters:
        return False
    data, scales = layer._buffers["weight"], layer._buffers["weight_scale_inv"]
    blocks = (-(-data.shape[0] // WEIGHT_BLOCK[0]), -(-data.shape[1] // WEIGHT_BLOCK[1]))
    return (
        data.dtype == torch.float8_e4m3fn and scales.shape == blocks and not _has_derivative(layer._parameters["bias"])
    )


def make_adjacent(layers: Sequence[Any]) -> None:
    """Makes the weights of fusable layers the parts of one, unless a block would span two of them."""
    weights = [layer._buffers["weight"] for layer in layers]
    devices = {layer._buffers[name].device for layer in layers for name in BUFFERS}
    is_in_memory = len(devices) == 1 and all(type(weight) is Tensor and not weight.is_meta for weight in weights)
    have_one_k = len({weight.shape[1] for weight in weights}) == 1
    if is_in_memory and have_one_k and all(len(weight) % WEIGHT_BLOCK[0] == 0 for weight in weights):
        for name in BUFFERS:
            for layer, part in zip(layers, adjacent_copies(*(each._buffers[name] for each in layers)), strict=True):
                layer._buffers[name] = part
