"""How a layer holds quantised weights.

The buffers `NAME` and `NAME_scale_inv` are plain tensors, as in a checkpoint, so whatever moves, broadcasts, traces or
saves a module's tensors meets no subclass. The attribute `NAME` is a `QuantizedWeight` over both.
"""

# `Module`'s own methods have no types, and mypy does not know them for PyTorch's when called through super().
# mypy: allow-untyped-calls

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from gemmsmith._ffi.arguments import wrong_type
from gemmsmith.nn._checkpoint import SCALE_NAMES
from gemmsmith.nn._formats import FP8, have_one_format, quantize_like, shape_of, transposed
from gemmsmith.nn._weight import Origin, QuantizedWeight

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = {1: torch.uint8, 4: torch.int32}

_Holder = TypeVar("_Holder", bound="WeightHolder")

# So that `layer.weight is layer.weight`, without keeping alive a buffer that has been replaced.
_IN_USE: "weakref.WeakValueDictionary[tuple[Any, ...], QuantizedWeight]" = weakref.WeakValueDictionary()


class _Buffers(dict[str, Any]):
    """`Module._buffers`, into which functional_call, torch.export and accelerate write with no call to the module."""

    def __init__(self, layer: "WeightHolder", buffers: dict[str, Any]) -> None:
        super().__init__(buffers)
        self.call, self.names, self.origin = layer._CALL, layer._WEIGHTS, layer._origin

    def __setitem__(self, name: str, tensor: Any) -> None:
        if name in self.names and f"{name}_scale_inv" in self:
            tensor = self._as_data(name, tensor)
        super().__setitem__(name, tensor)

    def _as_data(self, name: str, tensor: Any) -> Tensor:
        if isinstance(tensor, QuantizedWeight) and tensor._origin is self.origin:
            return tensor.pair[0]
        if hasattr(tensor, "device_mesh"):
            raise sharding_refusal(self.call, name)
        if isinstance(tensor, Tensor) and not isinstance(tensor, QuantizedWeight):
            if tensor.dtype == (self[name].dtype if name in self else FP8):
                return tensor
            # accelerate brings offloaded data back cast to the weight's dtype.
            if name in self and self[name].dtype == FP8 and self[name].is_meta and not tensor.is_meta:
                data = tensor.to(FP8)
                if torch.equal(data.to(tensor.dtype), tensor):
                    return data
        raise RuntimeError(
            f"{self.call}: the buffer {name} holds E4M3 data or MXFP4, and cannot be swapped for a "
            f"{type(tensor).__name__} in {getattr(tensor, 'dtype', None)}. Give both {name} and {name}_scale_inv as a "
            f"state dict has them, or assign to the layer's {name}."
        )


def sharding_refusal(call: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"{call}: {name} is frozen, so it cannot be sharded or made a parameter. Unfreeze the layer first, or convert "
        "with trainable=True."
    )


def checked_dtype(call: str, dtype: object) -> torch.dtype:
    if not isinstance(dtype, torch.dtype):
        raise wrong_type(call, "dtype", dtype, "a torch.dtype, such as torch.bfloat16")
    if dtype not in WEIGHT_DTYPES:
        raise RuntimeError(f"{call}: dtype is {dtype}. Use torch.float32, bfloat16 or float16.")
    return dtype


def rearm_hooks(parameter: Tensor) -> None:
    """After `swap_tensors` a parameter still lists its hooks, but autograd calls them only once they are set again."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(parameter, name):
            setattr(parameter, name, hooks)


def _sparing(held: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Wraps `Module._apply`'s function so that it moves the `held` tensors but never casts them."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is spared for spared in held):
            return change(tensor)
        bits = tensor.view(_INTEGERS[tensor.itemsize])  # `.to(dtype)` leaves integers alone
        changed = change(bits)
        if changed is bits:
            return tensor
        if changed.dtype != bits.dtype:  # `.type(dtype)` casts integers too
            changed = bits.to(changed.device)
        return changed.view(tensor.dtype)

    return apply


class WeightHolder(torch.nn.Module):
    """The base of the layers whose weights may be held in FP8."""

    _CALL: ClassVar[str]
    _WEIGHTS: tuple[str, ...] = ()
    _buffers: dict[str, Any]
    _weight_dtype: torch.dtype
    _origin: Origin
    _is_transposed = False  # the state dict has [..., K, N], as the layer that this one stands for had

    @property
    def _loaded_in_fp8(self) -> bool:
        return self._holds(self._WEIGHTS[0]) and self._origin.loaded_in_fp8

    @_loaded_in_fp8.setter
    def _loaded_in_fp8(self, value: bool) -> None:
        self._origin.loaded_in_fp8 = value

    def _holds(self, name: str) -> bool:
        return name in self._buffers and name + "_scale_inv" in self._buffers

    def _pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self._buffers[name], self._buffers[name + "_scale_inv"]

    def _hold(
        self, pairs: dict[str, tuple[Tensor, Tensor]], dtype: torch.dtype, *, loaded_in_fp8: bool = False
    ) -> None:
        buffers = dict(self._buffers)
        for name, (data, scales) in pairs.items():
            self._parameters.pop(name, None)
            self.__dict__.pop(name, None)
            buffers |= {name: data, f"{name}_scale_inv": scales}
        self._weight_dtype, self._origin = dtype, Origin(loaded_in_fp8)
        self._buffers = _Buffers(self, buffers)

    def _make_room_for(self, name: str, pair: Sequence[Tensor]) -> None:
        """Gives a held weight the format of `pair`, which is then to be loaded. Buffers that have it stay."""
        if not have_one_format(held := self._pair(name), pair):
            data, scales = (held[0].new_empty(part.shape, dtype=part.dtype) for part in pair)
            self._set_pair(name, (data, scales))

    def _quantized_entries(self, entries: Mapping[str, Any], prefix: str) -> dict[str, tuple[Tensor, Tensor]]:
        """Raises unless this layer's entries, with weights [..., N, K], can be loaded. Gives the quantised weights."""
        raise NotImplementedError

    def _require_shape(self, name: str, key: str, entry: Tensor) -> None:
        """Raises unless the `entry` of a state dict has the shape of the weight `name`."""
        if (shape := shape_of(entry)) != (needed := getattr(self, name).shape):
            raise RuntimeError(
                f"{self._CALL}: {key} has shape {list(shape)}, but the layer's is {list(needed)}. Load a checkpoint of "
                "this model."
            )

    def _turned(self, entries: Mapping[str, Any], prefix: str) -> dict[str, Tensor]:
        """The entries that differ between this layer's state dict and the layer, as the other of the two has them."""
        turned = {}
        for name in self._WEIGHTS if self._is_transposed else ():
            key, data = prefix + name, entries.get(prefix + name)
            if not isinstance(data, Tensor) or data.dim() < 2:
                continue
            scale_keys = [each for each in (f"{key}_scale_inv", prefix + SCALE_NAMES[1]) if each in entries]
            if scale_keys and isinstance(entries[scale_keys[0]], Tensor):
                turned[key], turned[scale_keys[0]] = transposed((data, entries[scale_keys[0]]))
            else:
                turned[key] = data.mT.contiguous()
        return turned

    def _set_pair(self, name: str, pair: tuple[Tensor, Tensor]) -> None:
        self._buffers.update({name: pair[0], f"{name}_scale_inv": pair[1]})

    def __getattr__(self, name: str) -> Any:
        if name not in self._WEIGHTS or "_buffers" not in self.__dict__ or not self._holds(name):
            return super().__getattr__(name)
        data, scales = self._pair(name)
        if torch.compiler.is_dynamo_compiling():
            return QuantizedWeight(data, scales, self._weight_dtype)
        key = id(data), id(scales), self._weight_dtype, self._origin, data.device
        weight = _IN_USE.get(key)
        if weight is None:
            weight = _IN_USE[key] = QuantizedWeight(data, scales, self._weight_dtype)
            weight._origin = self._origin
            weight.__dict__ = data.__dict__  # transformers marks the tensors that it must not initialise again
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._WEIGHTS and self._holds(name):
            self._replace(name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._WEIGHTS and self._holds(name):
            super().__delattr__(f"{name}_scale_inv")
        super().__delattr__(name)

    def _replace(self, name: str, value: Any) -> None:
        data = self._buffers[name]
        if not isinstance(value, Tensor) or value.dtype not in (*WEIGHT_DTYPES, data.dtype):
            raise wrong_type(self._CALL, name, value, "a floating-point tensor")
        if hasattr(value, "device_mesh"):
            raise sharding_refusal(self._CALL, name)
        if shape_of(value) != shape_of(data):
            raise RuntimeError(
                f"{self._CALL}: the new {name} has shape {list(shape_of(value))}, but the layer's is "
                f"{list(shape_of(data))}. Make a new layer."
            )
        if value.dtype == data.dtype:
            self._buffers[name] = value.detach()
            vars(self._buffers[name]).update(vars(value))  # transformers' mark that it is loaded
            return
        if isinstance(value, QuantizedWeight) and value._is_whole():
            pair = value.pair
            self._loaded_in_fp8 = value._origin is not None and value._origin.loaded_in_fp8
        elif value.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(f"{self._CALL}: {name} is frozen, but the new one requires a gradient. Detach it.")
        else:
            pair = quantize_like(value, self._pair(name))
            self._loaded_in_fp8 = False
        self._set_pair(name, pair)
        self._weight_dtype = value.dtype

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name in self._WEIGHTS and self._holds(name):
            raise sharding_refusal(self._CALL, name)
        super().register_parameter(name, param)

    def _apply(self: _Holder, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> _Holder:
        held = [tensor for name in self._WEIGHTS if self._holds(name) for tensor in self._pair(name)]
        super()._apply(_sparing(held, fn), recurse)
        for parameter in self.parameters(recurse=False):
            rearm_hooks(parameter)
        if held and (dtype := fn(held[0].new_empty(0, dtype=self._weight_dtype)).dtype) in WEIGHT_DTYPES:
            self._weight_dtype = dtype
        return self

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_buffers": dict(self._buffers)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._holds(self._WEIGHTS[0]):
            # Release 0.1 pickled neither a dtype nor an origin.
            dtype = state.get("_weight_dtype") or next((p.dtype for p in self.parameters()), torch.bfloat16)
            self._hold({}, dtype, loaded_in_fp8=state.get("_origin", Origin()).loaded_in_fp8)
