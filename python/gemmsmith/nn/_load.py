"""Loads a checkpoint into a whole model, or leaves the model as it was."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from gemmsmith._ffi.arguments import to_flag, wrong_type
from gemmsmith.nn._checkpoint import SCALE_NAMES, refuse_damaged_scales
from gemmsmith.nn._formats import Pair, have_one_format
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._translation import as_state_dict
from gemmsmith.nn._weight_holder import WeightHolder

_CALL = "nn.load_checkpoint"


def load_checkpoint(model: Module, state_dict: Mapping[str, Any], *, strict: bool = True, assign: bool = False) -> Any:
    """`model.load_state_dict`, but it also takes a checkpoint's tensors as they are published.

    It freezes the linear layers that get quantised weights, and changes nothing if it fails.
    """
    if not isinstance(model, Module):
        raise wrong_type(_CALL, "model", model, "a torch.nn.Module")
    if not isinstance(state_dict, Mapping):
        raise wrong_type(_CALL, "state_dict", state_dict, "a dict of tensors by their names")
    to_flag(_CALL, "strict", strict)
    to_flag(_CALL, "assign", assign)
    entries = as_state_dict(_CALL, model, state_dict)
    new_formats = _weights_in_new_formats(model, entries)
    with _restoring(model):
        _make_room(new_formats, assign)
        with _WithoutCopies(model):  # a dry run, since only the modules and their hooks know which keys they take
            model.load_state_dict(_with_metadata(entries, state_dict), strict=strict, assign=assign)
    _make_room(new_formats, assign)
    return model.load_state_dict(_with_metadata(entries, state_dict), strict=strict, assign=assign)


def _weights_in_new_formats(model: Module, entries: dict[str, Any]) -> list[tuple[WeightHolder, str, Pair]]:
    """Each with its layer and its name there. Raises if any quantised tensor or scale is bad."""
    found: list[tuple[WeightHolder, str, Pair]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if not isinstance(module, WeightHolder):
            _refuse_fp8_for_plain_parameters(module, entries, prefix)
            continue
        as_held = collections.ChainMap(module._turned(entries, prefix), entries)
        for short, pair in module._quantized_entries(as_held, prefix).items():
            scale_name = SCALE_NAMES[1] if prefix + SCALE_NAMES[1] in entries else f"{short}_scale_inv"
            refuse_damaged_scales(_CALL, prefix + scale_name, pair[1])
            if isinstance(module, Linear) and not module.frozen:
                module._require_freezable(prefix + short)
                found.append((module, short, pair))
            elif module._holds(short) and not have_one_format(module._pair(short), pair):
                found.append((module, short, pair))
    return found


def _make_room(weights: list[tuple[WeightHolder, str, Pair]], assign: bool) -> None:
    """Has the layers hold weights in these formats, with data that is still to be loaded."""
    for layer, name, pair in weights:
        old = getattr(layer, name)
        data, scales = (
            torch.empty(part.shape, dtype=part.dtype, device="meta" if assign else old.device) for part in pair
        )
        layer._hold({name: (data, scales)}, old.dtype)


def _with_metadata(entries: Mapping[str, Any], state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """A copy with its own metadata: PyTorch records `assign` there, which would affect every later load."""
    result: Any = collections.OrderedDict(entries)
    result._metadata = copy.deepcopy(getattr(state_dict, "_metadata", None))
    return cast(Mapping[str, Any], result)


@contextlib.contextmanager
def _restoring(model: Module) -> Iterator[None]:
    """Gives every module back its attributes, its extra state and the tensor objects that it had."""
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if type(module).get_extra_state is not Module.get_extra_state:
                stack.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            if isinstance(module, WeightHolder) and hasattr(module, "_origin"):
                stack.callback(setattr, module._origin, "loaded_in_fp8", module._origin.loaded_in_fp8)
            tables: list[dict[str, Any]] = [vars(module), module._parameters, module._buffers]
            for table in tables:
                stack.callback(table.update, dict(table))
                stack.callback(table.clear)
        yield


class _WithoutCopies(TorchFunctionMode):
    """Skips each copy into a tensor of the model, having tried it on one element."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.spared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.copy_, Tensor.module_load) or id(args[0]) not in self.spared:
            return function(*args, **kwargs or {})
        target, source = args[:2]
        if target.is_inference() and not torch.is_inference_mode_enabled():
            raise RuntimeError("it was made under torch.inference_mode, so load it there too")
        if not hasattr(target, "device_mesh") or not hasattr(source, "device_mesh"):
            corner = (slice(1),) * target.dim()
            target.detach()[corner].clone().copy_(source[corner])
        return target.detach()


def _refuse_fp8_for_plain_parameters(module: Module, entries: Mapping[str, Any], prefix: str) -> None:
    """PyTorch would cast the data and drop its scales, which leaves the weight thousands of times too large."""
    for key, parameter in module.named_parameters(recurse=False):
        entry = entries.get(prefix + key)
        if _is_fp8(entry) and not _is_fp8(parameter):
            raise RuntimeError(
                f"{_CALL}: {prefix}{key} is FP8, but its layer is a {type(module).__name__} in {parameter.dtype}, "
                "which has no scales. Convert that layer first, or dequantise the tensor."
            )


def _is_fp8(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 1
