"""A trainable weight that carries its own FP8 copy, which each write renews.

PyTorch does not say when a plain parameter has changed: a write through `.data`, a fused optimiser and the replay of a
CUDA graph may all leave its version counter as it was. So the values are private to a tensor subclass, which sees every
write and quantises right after it, on the same stream. A graph that captures the write captures the quantising too.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import _foreach_supported_types
from torch.utils._pytree import tree_leaves, tree_map_only

from gemmsmith._ops.linear import linear
from gemmsmith._ops.quantize import WEIGHT_BLOCK, dequantize, quantize_with_transpose
from gemmsmith._ops.quantize_kernels import empty_pair, quantize_into
from gemmsmith._torch.declaration import DECLARED

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_CALL = "nn.cache_quantized_weights"
_NOT_SHARED = f"{_CALL}: the weight does not share its memory, since its FP8 copy would miss a write. Pass its clone()."
_COPY = ("_data", "_scales", "_transposed_data", "_transposed_scales")
_aten = torch.ops.aten

# The operators that get a master weight as it is, and read its copy through `weight_pair`.
_READ_THE_COPY = ("linear_keeping_input", "grouped_mm_keeping_input", "trainable_moe")


class MasterWeight(Tensor):
    """Acts as the values in `_master`. A view holds the tensors of the whole weight, and strides into those values.

    The weight that FSDP has gathered has only `_data` and `_scales`. It reads as what they stand for.
    """

    _parts: tuple[str, ...]  # the names of the tensors that it holds
    _master: Tensor
    _data: Tensor
    _scales: Tensor
    _transposed_data: Tensor
    _transposed_scales: Tensor

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, parts: dict[str, Tensor], dtype: torch.dtype, view: Any = None) -> "MasterWeight":
        shape, strides, offset = view or (parts["_data"].shape, None, None)
        with torch.inference_mode(False):  # a view must be able to share its base's version counter
            return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=parts["_data"].device)

    def __init__(self, parts: dict[str, Tensor], dtype: torch.dtype, view: Any = None) -> None:
        vars(self).update(parts, _parts=tuple(name for name in ("_master", *_COPY) if name in parts))

    @classmethod
    def owning(cls, values: Tensor, *, with_transpose: bool = True) -> "MasterWeight":
        """`values` is contiguous, and nothing else may hold its memory."""
        shapes = (values.shape, values.mT.shape) if with_transpose else (values.shape,)
        copy = [part for shape in shapes for part in empty_pair(values, shape, WEIGHT_BLOCK, aligned=False)]
        weight = cls({"_master": values, **dict(zip(_COPY, copy, strict=False))}, values.dtype)
        weight._renew()
        return weight

    @property
    def cached_pair(self) -> tuple[Tensor, Tensor] | None:
        """`(data, scales)`, if this is the whole weight or its transpose."""
        if self._is_whole():
            return self._data, self._scales
        if self.shape != self._data.mT.shape or self.stride() != self._data.mT.stride():
            return None
        if "_transposed_data" in self._parts:
            return self._transposed_data, self._transposed_scales
        return self._data.mT, self._scales.mT

    def _is_whole(self) -> bool:
        return self.shape == self._data.shape and self.is_contiguous()

    def _held(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self._parts}

    def _plain(self) -> Tensor:
        """The values, which are only written together with a call of `_renew`."""
        has_values = "_master" in self._parts
        whole = self._master if has_values else dequantize((self._data, self._scales), WEIGHT_BLOCK).to(self.dtype)
        return whole if self._is_whole() else whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _renew(self) -> None:
        copy = [getattr(self, name) for name in _COPY if name in self._parts]
        if type(self._master) is not Tensor:  # a tracer must see the writes
            pair, transposed_pair = quantize_with_transpose(self._master, WEIGHT_BLOCK)
            for part, new in zip(copy, (*pair, *transposed_pair), strict=False):
                part.copy_(new)
        elif not self._master.is_meta:
            quantize_into(_CALL, self._master, copy, WEIGHT_BLOCK, ue8m0=False)
            torch.autograd.graph.increment_version(copy)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        namespace, _, name = operator._schema.name.partition("::")
        if namespace == "gemmsmith" and name in _READ_THE_COPY:
            return DECLARED[name].function(*args)
        if namespace == "gemmsmith" and name == "trainable_linear" and (pair := getattr(args[1], "cached_pair", None)):
            return linear(args[0], pair, *args[2:])
        if namespace == "c10d":  # whose schemas do not say what they write, and which write after they return
            raise RuntimeError(f"{_CALL}: {operator} cannot take the weight. Broadcast or shard it before this call.")
        if torch.Tag.inplace_view in operator.tags or name == "set_":
            raise RuntimeError(
                f"{_CALL}: {operator} would change the weight's layout or memory. Apply it to a clone()."
            )
        # Under inference_mode, operators such as `reshape` and `to` arrive whole, and may or may not give a view.
        if torch.is_inference_mode_enabled() and (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if args and isinstance(args[0], cls):
            if operator.is_view:
                return _view(operator, *args, **kwargs)
            if name.endswith("_like") or name.startswith("new_") or operator is _aten._to_copy.default:
                return _new_tensor(operator, *args, **kwargs)
            if operator is _aten.copy_.default and _are_alike(*args[:2]) and "_master" in args[0]._parts:
                for part, new in zip(args[0]._held().values(), args[1]._held().values(), strict=True):
                    part.copy_(new)  # this is also how compiled code ends its writes
                return args[0]
        return _on_values(operator, args, kwargs)

    # For FSDP

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], None]:
        """This rank's share of the whole weight's pair. If the shards cut blocks or are uneven, that of its values."""
        rows, ranks = self.shape[0], mesh.size()
        has_whole_blocks = self.dim() == 3 or rows % WEIGHT_BLOCK[0] == 0
        # A lone rank gathers nothing, and some versions of FSDP then pass on only the first tensor.
        if ranks > 1 and rows * ranks == outer_size[0] and has_whole_blocks:
            weight = self if self._is_whole() else MasterWeight.owning(self.clone(), with_transpose=False)
            return (weight._data.view(torch.uint8), weight._scales), None
        values = self._plain().to(mp_policy.param_dtype or self.dtype)
        if self.shape[1:] == outer_size[1:] and (missing := -(-outer_size[0] // ranks) - rows):
            values = torch.cat([values, values.new_zeros(missing, *self.shape[1:])])
        return (values,), None

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], metadata: None, param_dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[()]] | None:
        """The weight is a view of `outputs`, which FSDP frees and fills again by itself."""
        if out is not None:
            return None
        if len(outputs) == 1:
            return outputs[0], ()
        return MasterWeight({"_data": outputs[0].view(self._data.dtype), "_scales": outputs[1]}, param_dtype), ()

    # Methods that do not go through PyTorch's dispatcher

    @property
    def data(self) -> Tensor:
        view: Tensor = super().data
        return view

    @data.setter
    def data(self, new: Any) -> None:
        if not _are_alike(self, new):
            raise RuntimeError(f"{_CALL}: the weight cannot adopt another tensor's memory. Use weight.data.copy_(new).")
        vars(self).update(new._held())

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(_NOT_SHARED)

    def data_ptr(self) -> int:
        raise RuntimeError(_NOT_SHARED)

    def storage(self) -> Any:
        raise RuntimeError(_NOT_SHARED)

    def tolist(self) -> Any:
        return self._plain().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MasterWeight(shape={list(self.shape)}, dtype={self.dtype}, device={self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        view = self.shape, self.stride(), self.storage_offset()
        copy = MasterWeight({name: part.clone() for name, part in self._held().items()}, self.dtype, view)
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Files get the plain values. They are copied, or another process could be given their memory."""
        values = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(values, self.requires_grad) if is_parameter else values).__reduce_ex__(protocol)

    # For torch.compile

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._parts), (self.dtype, self.storage_offset())

    def _stable_hash_for_caching(self) -> str:
        held = [(name, part.shape, part.stride()) for name, part in self._held().items()]
        return repr((self, self.stride(), self.storage_offset(), self.requires_grad, held))

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "MasterWeight":
        dtype, offset = context
        return MasterWeight(inner, dtype, (shape, strides, offset))


_foreach_supported_types.append(MasterWeight)  # or optimisers would by default update one parameter at a time


def values_to_save(entry: Any) -> Any:
    """An entry of a state dict, for a writer that reads at its address and changes nothing."""
    return entry._plain() if isinstance(entry, MasterWeight) else entry


def _are_alike(weight: MasterWeight, other: object) -> bool:
    """Whether both are whole weights, whose tensors can stand for each other."""
    if not isinstance(other, MasterWeight) or not (weight._is_whole() and other._is_whole()):
        return False
    return all(getattr(weight, name) == getattr(other, name) for name in ("shape", "dtype", "device", "_parts"))


def _view(operator: Any, weight: MasterWeight, *args: Any, **kwargs: Any) -> Any:
    """Views stay master weights, so that writes through them are seen."""
    if operator is _aten.view.dtype and args[0] != weight.dtype:
        raise RuntimeError(_NOT_SHARED)
    whole = torch.empty(weight._data.shape, dtype=weight.dtype, device="meta")
    layouts = operator(whole.as_strided(weight.shape, weight.stride(), weight.storage_offset()), *args, **kwargs)

    def like(layout: Tensor) -> MasterWeight:
        return MasterWeight(weight._held(), weight.dtype, (layout.shape, layout.stride(), layout.storage_offset()))

    return tree_map_only(Tensor, like, layouts)


def _new_tensor(operator: Any, weight: MasterWeight, *args: Any, **kwargs: Any) -> Any:
    """`Module.to`, `to_empty` and FSDP's sharding give master weights. An optimiser's `zeros_like` does not."""
    if "_master" not in weight._parts:
        is_read = operator is _aten._to_copy.default  # otherwise FSDP may have freed the memory
        source = weight._plain() if is_read else weight._scales.new_empty((), dtype=weight.dtype).expand(weight.shape)
        return operator(source, *args, **kwargs)
    result = operator(weight._plain(), *args, **kwargs)
    is_shard = operator is _aten.new_zeros.default
    is_weight = is_shard or operator in (_aten.empty_like.default, _aten._to_copy.default)
    if not (is_weight and result.dim() == weight._data.dim() and result.dtype in FLOATS and result.is_contiguous()):
        return result
    if operator is _aten._to_copy.default and weight._is_whole() and result.dtype == weight.dtype:
        options = kwargs | {"dtype": None}  # the values may still be on their way, so they cannot be quantised here
        copy = {name: operator(part, **options) for name, part in weight._held().items() if name in _COPY}
        return MasterWeight({"_master": result, **copy}, weight.dtype)
    if kwargs.get("non_blocking") and result.is_cpu and not weight.is_cpu:
        return result
    return MasterWeight.owning(result, with_transpose="_transposed_data" in weight._parts and not is_shard)


def _on_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on the values, and renews the copy of each weight that it wrote."""
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    outputs = [given.get(argument.name) for argument in schema if argument.alias_info and argument.alias_info.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if isinstance(tensor, MasterWeight)]
    if any("_master" not in weight._parts for weight in written):
        raise RuntimeError(f"{_CALL}: {operator} writes a weight that FSDP has gathered in FP8. Call reshard() first.")
    # An `out=` of the wrong shape would resize the tensor that it is given, so that is a view of its own.
    stand_ins = {id(weight): weight._plain().view(weight.shape) for weight in written}

    def values_of(weight: MasterWeight) -> Tensor:
        return stand_ins[id(weight)] if id(weight) in stand_ins else weight._plain()

    args, kwargs = tree_map_only(MasterWeight, values_of, (args, kwargs))
    try:
        result = operator(*args, **kwargs)
    finally:  # a foreach operator may fail half-way
        for weight in {id(weight._master): weight for weight in written}.values():
            weight._renew()
    for weight in written:
        if (shape := stand_ins[id(weight)].shape) != weight.shape:
            raise RuntimeError(f"{_CALL}: {operator} gives {list(shape)}, but the weight is {list(weight.shape)}.")
    originals = {id(stand_ins[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
