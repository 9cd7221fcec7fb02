"""A tensor that is held as quantised data and scales, and acts as the values that they stand for."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith.nn._formats import BYTES, FP8, block_of, have_one_format, shape_of, values_of
from gemmsmith.nn._rounding import requantize

_CALL = "nn.QuantizedWeight"
_NOT_IN_MEMORY = f"{_CALL}: its values are not in memory to be shared. Pass its .dequantize() or its .pair."
_aten = torch.ops.aten


@dataclass(eq=False)
class Origin:
    """What a layer shares with its weights, their views, and their copies on other devices."""

    loaded_in_fp8: bool = False  # and not quantised anew since


@dataclass(frozen=True, eq=False)
class _Address:
    """Compares as an address, by which libraries find tied weights, but cannot be read as if it held the values."""

    value: int

    def __eq__(self, other: object) -> bool:
        return other == self.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __index__(self) -> int:
        raise BufferError(_NOT_IN_MEMORY)

    _as_parameter_ = property(__index__)  # for ctypes


class QuantizedWeight(Tensor):
    """The weight of a frozen layer: E4M3 or MXFP4 data, with its scales.

    Every operation reads it as the dequantised weight, in `dtype`, and gives ordinary tensors. A write into it, or into
    a view of it, quantises the blocks that it changed. Copying E4M3 into it replaces the data and leaves the scales.
    """

    # `__dict__` is left to other libraries' marks. A view has the whole pair, and strides into its dequantised values.
    __slots__ = ("_data", "_origin", "_scales")
    _data: Tensor
    _scales: Tensor
    _origin: Origin | None

    def __new__(cls, data: Tensor, scales: Tensor, dtype: torch.dtype, view: Any = None) -> "QuantizedWeight":
        shape, strides, offset = view or (shape_of(data), None, None)
        with torch.inference_mode(False):  # a view must be able to share its base's version counter
            return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=data.device)

    def __init__(self, data: Tensor, scales: Tensor, dtype: torch.dtype, view: Any = None) -> None:
        self._data, self._scales, self._origin = data, scales, None

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        """The plain `(data, scales)`, as `gemmsmith.linear` takes them. They share the layer's memory."""
        if (pair := self._own_pair()) is None:
            raise RuntimeError(
                f"{_CALL}: a view of shape {list(self.shape)} has no scales of its own. Slice the whole weight's pair."
            )
        return pair

    def dequantize(self) -> Tensor:
        """The values, as an ordinary tensor."""
        return self._values_in(self.dtype)

    def _is_whole(self) -> bool:
        return self.shape == shape_of(self._data) and self.is_contiguous()

    def _own_pair(self) -> tuple[Tensor, Tensor] | None:
        """The `(data, scales)` behind a view of whole matrices, which may be transposed."""
        if self._is_whole():
            return self._data, self._scales
        data, scales, offset = self._spanned()
        if (self.dim(), data.dim(), len(data)) == (2, 3, 1):
            data, scales = data[0], scales[0]
        if offset == 0 and self.shape == shape_of(data) and self.is_contiguous():
            return data, scales
        is_transposable = scales.dtype != BYTES and len(set(block_of((data, scales)))) == 1
        if offset == 0 and is_transposable and self.shape == data.mT.shape and self.mT.is_contiguous():
            return data.mT, scales.mT
        return None

    def _spanned(self) -> tuple[Tensor, Tensor, int]:
        """The pair of just the experts that a view touches, and the view's offset in their values."""
        offset = int(self.storage_offset())
        if self._data.dim() == 2 or self.numel() == 0:
            return self._data, self._scales, offset
        last = offset + sum((size - 1) * stride for size, stride in zip(self.shape, self.stride(), strict=True))
        each = shape_of(self._data)[1:].numel()
        experts = slice(offset // each, last // each + 1)
        return self._data[experts], self._scales[experts], offset % each

    def _values_in(self, dtype: torch.dtype) -> Tensor:
        data, scales, offset = self._spanned()
        return values_of((data, scales)).to(dtype).as_strided(self.shape, self.stride(), offset)

    def _like(self, layout: Tensor, pair: tuple[Tensor, Tensor] | None = None) -> "QuantizedWeight":
        view = layout.shape, layout.stride(), layout.storage_offset()
        # Aliases, so that a view keeps its memory when the weight's `.data` is assigned.
        result = QuantizedWeight(*pair or (self._data.detach(), self._scales.detach()), self.dtype, view)
        result._origin = self._origin
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Defining this also turns off the fast path of PyTorch's transformer layers, which would bypass FP8 ones."""
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_exporting():
                return _exported(function, args, kwargs or {})
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if operator.namespace == "c10d":  # whose schemas do not say what they write
            raise RuntimeError(f"{_CALL}: {operator} cannot take a frozen weight. Pass each tensor of its .pair.")
        # Under inference_mode, operators such as `reshape` and `to` arrive whole, and may or may not give a view.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(args[0], cls):
            if torch.Tag.inplace_view in operator.tags:
                raise RuntimeError(f"{_CALL}: {operator} would change a frozen weight's layout. Apply it to a clone().")
            if operator.is_view:
                return _view(operator, *args, **kwargs)
            if operator is _aten._to_copy.default:
                return _converted(args[0], **kwargs)
            if operator is _aten.copy_.default and _copied_bits(*args[:2]):
                return args[0]
        return _on_values(operator, args, kwargs)

    # Methods that do not go through PyTorch's dispatcher

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if (values.shape, values.device) != (self.shape, self.device):
            raise RuntimeError(
                f"{_CALL}: the new data is {list(values.shape)} on {values.device}, but the weight is "
                f"{list(self.shape)} on {self.device}. Move the layer with .to(), or make a new one."
            )
        if torch.compiler.is_compiling() or not self._is_whole() or self._shares_memory_with(values):
            self.detach().copy_(values.detach())
            return
        # As in PyTorch, the old memory is left to those who hold it, such as `backup = weight.data`.
        with torch.inference_mode(self._data.is_inference()):
            new = self._like(self, (self._data.clone(), self._scales.clone()))
            new.copy_(values.detach())
            self._data.data, self._scales.data = new.pair
        torch.autograd.graph.increment_version((self, self._data, self._scales))

    def _shares_memory_with(self, other: Tensor) -> bool:
        return isinstance(other, QuantizedWeight) and other._memory() == self._memory()

    def _memory(self) -> tuple[int, int]:
        return self._data.untyped_storage()._cdata, int(self._data.storage_offset())

    def requires_grad_(self, mode: bool = True) -> "QuantizedWeight":
        if mode:
            raise RuntimeError(f"{_CALL}: a frozen weight gets no gradient. Unfreeze its layer, or train a clone().")
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        else:
            super().__setattr__(name, value)

    def data_ptr(self) -> Any:
        return _Address(self._data.data_ptr())

    def untyped_storage(self) -> Any:
        """That of the data, by which libraries find tied weights. The compiler cannot fake a wrapper that shares it."""
        if torch.compiler.is_compiling() or TracingContext.try_get() is not None:
            with torch._C.DisableTorchFunctionSubclass():
                return super().untyped_storage()
        return self._data.untyped_storage()

    def share_memory_(self) -> "QuantizedWeight":
        self._data.share_memory_()
        self._scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._data.is_shared())

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write would not reach the weight."""
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def __dlpack__(self, **options: Any) -> Any:
        if not options.get("copy"):
            raise BufferError(_NOT_IN_MEMORY)
        return self.dequantize().__dlpack__(**options)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __format__(self, specification: str) -> str:
        return format(self.dequantize(), specification) if self.dim() == 0 else repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        return QuantizedWeight(*copy.deepcopy(self.__reduce_ex__(0)[1], memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        view = tuple(self.shape), self.stride(), self.storage_offset()
        return QuantizedWeight, (self._data, self._scales, self.dtype, view)

    # For torch.compile

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_data", "_scales"], (self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "QuantizedWeight":
        dtype, offset = context
        return QuantizedWeight(inner["_data"], inner["_scales"], dtype, (shape, strides, offset))


torch.serialization.add_safe_globals([QuantizedWeight])


def _exported(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """torch.export cannot record a subclass that was made while it traces, so it is shown the dequantisation."""
    name = function.__name__
    if name == "__get__":
        name = function.__self__.__name__
        if name not in ("T", "mT", "H", "mH", "real"):
            return function(*args)
    if name in ("size", "stride", "storage_offset", "dim", "numel", "is_contiguous", "is_floating_point"):
        return function(*args, **kwargs)
    if name == "detach":
        return args[0]
    is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if isinstance(args[0] if is_in_place and args else kwargs.get("out"), QuantizedWeight):
        raise RuntimeError(
            f"{_CALL}: {name} writes into a frozen weight, which cannot be exported. Unfreeze the layer."
        )
    args, kwargs = tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return function(*args, **kwargs)


def _view(operator: Any, weight: QuantizedWeight, *args: Any, **kwargs: Any) -> Any:
    """Views stay tied to the pair, so that writes through them arrive."""
    if operator is _aten.view.dtype and args[0] != weight.dtype:
        if args[0].itemsize != 1:
            raise RuntimeError(f"{_CALL}: its bytes are quantised, and cannot be viewed as {args[0]}. View a clone().")
        return weight.pair[0].view(args[0])
    whole = torch.empty(shape_of(weight._data), dtype=weight.dtype, device="meta")
    layouts = operator(whole.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args, **kwargs)
    return tree_map_only(Tensor, weight._like, layouts)


def _converted(weight: QuantizedWeight, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    """A whole weight goes to another device in FP8. Any other conversion gives values."""
    dtype, device = dtype or weight.dtype, options.get("device") or weight.device
    if dtype == weight.dtype and device != weight.device and weight._is_whole():
        data, scales = (_aten._to_copy(tensor, **options) for tensor in weight.pair)
        return weight._like(weight, (data, scales))
    values: Tensor = _aten._to_copy(weight._values_in(torch.float32), dtype=dtype, **options)
    return values


def _copied_bits(weight: QuantizedWeight, source: Any) -> bool:
    """Does the copies that need no rounding, and says whether this was one."""
    if isinstance(source, QuantizedWeight):
        ours, theirs = weight._own_pair(), source._own_pair()
        if ours is None or theirs is None or weight.shape != source.shape or not have_one_format(ours, theirs):
            return False
        for target, new in zip(ours, theirs, strict=True):
            target.copy_(new)
    elif not isinstance(source, Tensor) or source.dtype != FP8:
        return False
    elif weight._data.dtype != FP8:
        raise RuntimeError(f"{_CALL}: its data is MXFP4, which E4M3 cannot replace. Load the weight with its scales.")
    elif weight._is_whole():
        weight._data.copy_(source)
    else:
        data, _, offset = weight._spanned()
        dense = data.clone(memory_format=torch.contiguous_format)
        dense.as_strided(weight.shape, weight.stride(), offset).copy_(source)
        data.copy_(dense)
    torch.autograd.graph.increment_version((weight._data, weight._scales))
    return True


def _on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on dequantised weights, and stores those that it wrote."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    outputs = [given.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, QuantizedWeight)]
    # Views of one weight share one dequantised copy, its draft, since a foreach operator may write several.
    drafts: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}
    stand_ins = {}
    is_from_fp32 = operator is _aten.copy_.default and getattr(args[1], "dtype", None) == torch.float32
    for weight in written:
        whole = weight._data, weight._scales, int(weight.storage_offset())
        data, scales, offset = weight._spanned() if len(written) == 1 else whole
        if weight._memory() not in drafts:
            values = values_of((data, scales))
            drafts[weight._memory()] = values if is_from_fp32 else values.to(weight.dtype), data, scales
        stand_ins[id(weight)] = drafts[weight._memory()][0].as_strided(weight.shape, weight.stride(), offset)

    def as_values(weight: QuantizedWeight) -> Tensor:
        return stand_ins[id(weight)] if id(weight) in stand_ins else weight.dequantize()

    args, kwargs = tree_map_only(QuantizedWeight, as_values, (args, kwargs))
    result = operator(*args, **kwargs)
    for weight in written:
        if (shape := stand_ins[id(weight)].shape) != weight.shape:
            raise RuntimeError(f"{_CALL}: {operator} gives {list(shape)}, but the weight is {list(weight.shape)}.")
    for draft in drafts.values():
        requantize(*draft)
    for weight in written:
        torch.autograd.graph.increment_version((weight._data, weight._scales))
        if weight._origin is not None:
            weight._origin.loaded_in_fp8 = False
    originals = {id(stand_ins[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
