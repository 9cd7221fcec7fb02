"""Eager calls whose tensors the library cannot take as they are, or that some part of PyTorch must see.

DLPack gives an address, sizes and strides. It knows nothing of autograd, tracing, a lazy negation or a subclass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_all_disabled,
    _is_torch_function_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from gemmsmith._ffi.arguments import is_quantized_weight, stored_pair as stored_pair
from gemmsmith._torch.declaration import DECLARED, ArgumentSpec, Declaration

_C: Any = torch._C
is_jit_tracing = getattr(_C, "_is_tracing", bool)  # newer releases are dropping torch.jit.trace

# For the wrappers that `wrapper_source` writes.
Parameter = torch.nn.Parameter
is_grad_enabled = torch.is_grad_enabled
increment_version = _C._increment_version  # it skips inference tensors
is_torch_function_off = _is_torch_function_all_disabled
without_torch_function = _C.DisableTorchFunction

_NO_TYPES: set[type] = set()
_PYTORCH_TYPES: set[type] = {Tensor, torch.nn.Parameter}
_STORED_TYPES = set(_PYTORCH_TYPES)  # and each subclass met so far whose values are those in its storage


def plain_types() -> set[type]:
    """The types of tensor that may go straight to the library on this thread, now.

    Asking a subclass for its address would run its `__torch_function__`, so it qualifies once that is turned off.
    """
    if (
        _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _are_functorch_transforms_active()
        or is_jit_tracing()
        or forward_ad._current_level >= 0
    ):
        return _NO_TYPES
    if _is_torch_function_enabled():
        return _PYTORCH_TYPES
    return _NO_TYPES if _is_tracing_before_dispatch() else _STORED_TYPES


def is_addressable(tensor: Tensor) -> bool:
    """Whether the tensor is empty, or has memory whose address is a multiple of its element size."""
    address, size = tensor.data_ptr(), tensor.itemsize
    return (address > tensor.storage_offset() * size and address % size == 0) or tensor.numel() == 0


def call_below_autograd(declaration: Declaration, values: Sequence[Any]) -> Any:
    """Runs the function, through its operator if a tensor subclass or a mode must see the call."""
    tensors = list(tensors_of(declaration, values))
    has_wrapper = any(_is_wrapper(tensor) for _, _, tensor in tensors)
    if not has_wrapper and not (tensors and is_watched()):
        return run(declaration, values)

    if has_wrapper and not is_watched():
        values = _without_constant_weights(declaration.parameters, values)
    try:
        with _C._AutoDispatchBelowAutograd():
            result = call_operator(declaration.name, values)
    except RuntimeError as error:
        if not has_wrapper:
            declaration.explain(error, values)
        raise
    increment_version([tensor for parameter, _, tensor in tensors if parameter.is_written and _is_wrapper(tensor)])
    return result


def call_operator(name: str, values: Sequence[Any]) -> Any:
    """Calls `torch.ops.gemmsmith.NAME`, which `gemmsmith.operators` has registered. The compiler traces this."""
    arguments = []
    for place, parameter in enumerate(DECLARED[name].parameters):  # PyTorch 2.8 cannot trace zip here
        value = values[place]
        if parameter.takes_pair and isinstance(value, torch.Tensor):  # PyTorch would take its rows for the list
            value = [value]
        elif isinstance(value, (numpy.generic, numpy.ndarray)) and value.ndim == 0:  # the compiler sees an array
            value = value.item()
        arguments.append(value)
    result = getattr(torch.ops.gemmsmith, name).default(*arguments)
    return tuple(result) if isinstance(result, list) else result


def run_if_plain(declaration: Declaration, values: Sequence[Any]) -> Any:
    """The wrapper's fast path, for an operator's kernels. Returns NotImplemented unless all tensors are plain."""
    with without_torch_function():
        if not declaration.is_plain(*values):
            return NotImplemented
        try:
            result = declaration.function(**declaration.named(values))
        except Exception as error:
            declaration.explain(error, values)
            raise
        for parameter, value in zip(declaration.parameters, values, strict=True):
            if parameter.is_written and value is not None:
                increment_version((value,))
    return result


def run(declaration: Declaration, values: Sequence[Any]) -> Any:
    """Runs the function itself, on copies of any tensors that DLPack would misdescribe."""
    copies: list[tuple[ArgumentSpec, Tensor, Tensor]] = []

    def plain(parameter: ArgumentSpec, tensor: Tensor) -> Tensor:
        if not needs_copy(tensor):
            return tensor
        check_tensors(declaration, values)
        copies.append((parameter, tensor, plain_copy(tensor)))
        return copies[-1][2]

    with without_autograd():
        arguments = map_tensors(declaration.parameters, values, plain)
        if copies:
            arguments = _without_constant_weights(declaration.parameters, arguments)
        try:
            result = declaration.function(**declaration.named(arguments))
        except Exception as error:
            declaration.explain(error, arguments)
            raise
        for parameter, tensor, copy in copies:
            if parameter.is_written:
                _bytes_of(tensor).copy_(_bytes_of(_negated(copy) if tensor.is_neg() else copy))
    increment_version([tensor for parameter, _, tensor in tensors_of(declaration, values) if parameter.is_written])
    return result


def prepared(parameters: list[ArgumentSpec], values: Sequence[Any]) -> list[Any]:
    """Settles what depends on a tensor's Python type, which an operator cannot see. The compiler traces this."""
    results = []
    is_dequantized = False
    for place, parameter in enumerate(parameters):  # PyTorch 2.8 cannot trace zip here
        value = values[place]
        if parameter.takes_pair:
            value = stored_pair(value, parameter.takes_tensor)
        if parameter.takes_tensor and is_quantized_weight(value):
            is_dequantized = True
        results.append(value)
    if torch.is_grad_enabled():
        results = map_tensors(parameters, results, _detach_constant)
    return _without_constant_weights(parameters, results) if is_dequantized else results


def check_tensors(declaration: Declaration, values: Sequence[Any]) -> None:
    for parameter, name, tensor in tensors_of(declaration, values):
        if fault := fault_of(tensor, parameter.is_written):
            raise RuntimeError(f"{declaration.call_name(values)}: {name} {fault}")


def fault_of(tensor: Tensor, is_written: bool) -> str:
    """Why no call can take this tensor, as the end of an error message. Empty if the tensor is usable."""
    if _is_wrapper(tensor):
        if hasattr(tensor, "device_mesh"):
            return "is a DTensor, and the call cannot be sharded. Pass its .full_tensor() or its .to_local()."
        if tensor.is_nested:
            return "is a nested tensor. Pass a dense one, such as its .values()."
    elif tensor._is_zerotensor():
        if is_written:
            return "is one of autograd's zero tensors, which cannot be written. Pass its .clone()."
    elif _is_dense(tensor) and tensor.numel() and tensor.untyped_storage().data_ptr() == 0:
        return (
            f"has shape {list(tensor.shape)}, but no memory: its storage was freed, as FSDP frees a parameter between "
            "uses. Pass a tensor that has memory."
        )
    return ""


def needs_copy(tensor: Tensor) -> bool:
    return not _is_wrapper(tensor) and _is_dense(tensor) and (tensor.is_neg() or not is_addressable(tensor))


def plain_copy(tensor: Tensor) -> Tensor:
    """The values that PyTorch would read, in memory of their own, with the dimensions in the same order."""
    copy = torch.empty_like(tensor)
    if tensor._is_zerotensor():
        _bytes_of(copy).zero_()
        return copy
    _bytes_of(copy).copy_(_bytes_of(tensor))  # a GPU faults on an element that is not aligned
    return _negated(copy) if tensor.is_neg() else copy


def is_watched() -> bool:
    """Whether a tracer, a `TorchDispatchMode` or a `torch.func` transform expects to see every operation."""
    return bool(_len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing_before_dispatch())


@contextmanager
def without_autograd() -> Iterator[None]:
    with torch.set_grad_enabled(False), forward_ad._set_fwd_grad_enabled(False):
        yield


def tensors_of(declaration: Declaration, values: Sequence[Any]) -> Iterator[tuple[ArgumentSpec, str, Tensor]]:
    """Each PyTorch tensor among the arguments, with its name in messages."""
    for parameter, value in zip(declaration.parameters, values, strict=True):
        if parameter.takes_tensor or parameter.takes_pair:
            for name, item in parameter.items(value):
                if isinstance(item, Tensor):
                    yield parameter, name, item


def map_tensors(
    parameters: list[ArgumentSpec], values: Sequence[Any], function: Callable[[ArgumentSpec, Tensor], Tensor]
) -> list[Any]:
    results = []
    for place, parameter in enumerate(parameters):
        value = values[place]
        if parameter.takes_pair and isinstance(value, (tuple, list)):
            value = [function(parameter, item) if isinstance(item, Tensor) else item for item in value]
        elif (parameter.takes_tensor or parameter.takes_pair) and isinstance(value, Tensor):
            value = function(parameter, value)
        results.append(value)
    return results


def _detach_constant(parameter: ArgumentSpec, tensor: Tensor) -> Tensor:
    is_constant = isinstance(tensor, Parameter) and not parameter.learns
    return tensor.detach() if is_constant and tensor.requires_grad else tensor


def _without_constant_weights(parameters: list[ArgumentSpec], values: Sequence[Any]) -> list[Any]:
    """Turns `constant_weights` off, for weights that are a fresh copy, which the previous kernel may still write."""
    return [False if parameter.name == "constant_weights" else values[at] for at, parameter in enumerate(parameters)]


def _is_tracing_before_dispatch() -> bool:
    return bool(_C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch))


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether this is a wrapper subclass or a functorch tensor, whose values only PyTorch's dispatcher can reach."""
    kind = type(tensor)
    if kind not in _STORED_TYPES:
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return True
        _STORED_TYPES.add(kind)
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor))


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is strided, on the CPU or a GPU. Any other tensor is left to the function, which refuses it."""
    return (tensor.is_cuda or tensor.is_cpu) and tensor.layout == torch.strided and not tensor.is_nested


def _bytes_of(tensor: Tensor) -> Tensor:
    """Its memory as uint8, with one more dimension for the bytes of an element."""
    size = tensor.itemsize
    shape, strides = (*tensor.shape, size), (*(stride * size for stride in tensor.stride()), 1)
    view = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return view.set_(tensor.untyped_storage(), tensor.storage_offset() * size, shape, strides)


def _negated(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize == 1:  # PyTorch has no negation of FP8
        return tensor.float().neg_().to(tensor.dtype)
    return tensor.neg()
