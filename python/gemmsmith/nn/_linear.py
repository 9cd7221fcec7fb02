"""A linear layer whose GEMMs are in FP8."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from gemmsmith._ffi.arguments import check_torch_tensor, split_pair, to_flag, wrong_type
from gemmsmith._ops.linear import linear, trainable_linear
from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize
from gemmsmith.nn._checkpoint import SCALE_NAMES, checked_pair, stored_scales
from gemmsmith.nn._formats import Pair, quantize_like, shape_of, values_of
from gemmsmith.nn._tensor_parallel import sharded_linear
from gemmsmith.nn._weight import QuantizedWeight
from gemmsmith.nn._weight_holder import WeightHolder, checked_dtype

_CALL = "nn.Linear"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

_Linear = TypeVar("_Linear", bound="Linear")


class _ScaleFormat(NamedTuple):
    """How a frozen layer's scales are saved."""

    name: str = SCALE_NAMES[0]
    dtype: torch.dtype = torch.float32


class _Quantized(NamedTuple):
    data: Tensor
    scales: Tensor  # as a layer holds them
    scale_format: _ScaleFormat = _ScaleFormat()


class Linear(WeightHolder, torch.nn.Linear):
    """`torch.nn.Linear`, with the forward GEMM and both gradients in block-scaled FP8.

    A new layer is trainable: `weight` is an ordinary parameter, which is quantised on every call. A frozen layer holds
    only quantised data and its scales, `weight_scale_inv`, and still passes gradients to its input and its bias. Its
    `weight` is a `QuantizedWeight`.
    """

    _CALL = _CALL
    _WEIGHTS = ("weight",)
    weight_scale_inv: Tensor
    _scale_format = _ScaleFormat()

    @classmethod
    def from_linear(cls: type[_Linear], source: torch.nn.Linear, *, trainable: bool = False) -> _Linear:
        """A layer with the parameters of `source`. Unless it is trainable, it takes a quantised copy of the weight."""
        if not isinstance(source, torch.nn.Linear):
            raise wrong_type("nn.Linear.from_linear", "source", source, "a torch.nn.Linear")
        to_flag("nn.Linear.from_linear", "trainable", trainable)
        if isinstance(source, Linear) and source.frozen:
            raise RuntimeError("nn.Linear.from_linear: source is already frozen. Copy it, or call its unfreeze().")
        if source.weight.dtype not in _FLOATS:
            raise RuntimeError(
                f"nn.Linear.from_linear: source's weight has dtype {source.weight.dtype}. Convert it to "
                "torch.bfloat16, or give quantised weights to from_pair."
            )
        layer = cls(source.weight.shape[1], source.weight.shape[0], bias=False, device="meta")
        layer.weight = source.weight
        layer.bias = source.bias
        layer.train(source.training)
        return layer if trainable else layer.freeze()

    @classmethod
    def from_pair(
        cls: type[_Linear],
        weight: Sequence[Tensor],
        bias: Tensor | None = None,
        *,
        dtype: torch.dtype | None = None,
        name: str = "weight",
    ) -> _Linear:
        """A frozen layer that shares quantised data, and takes its scales.

        E4M3 data has scales for blocks of 128x128, 32x32, 1x128 or 1x32, per channel or per tensor: their shape says
        which. MXFP4 data is int8 or uint8, with a scale for each 32 elements.

        `dtype` is the one that the weight reads as: by default the bias's, or else PyTorch's default. `name` is the
        weight's, for messages.
        """
        call = "nn.Linear.from_pair"
        data, scales = split_pair(call, name, weight)
        data, factors = checked_pair(name, data, f"{name}_scale_inv", scales, call)
        if data.dim() != 2:
            raise RuntimeError(f"{call}: {name} has shape {list(data.shape)}, but must be [N, K]. Pass one matrix.")
        layer = cls(shape_of(data)[1], data.shape[0], bias=False, device="meta")
        if bias is not None:
            check_torch_tensor(call, "bias", bias)
            if bias.shape != data.shape[:1] or bias.dtype not in _FLOATS:
                raise RuntimeError(
                    f"{call}: bias is {bias.dtype} {list(bias.shape)}, but {name} is {list(shape_of(data))}. "
                    "Pass one BF16, FP16 or FP32 value for each of its rows."
                )
            layer.bias = bias if isinstance(bias, Parameter) else Parameter(bias, bias.requires_grad)
        if dtype is None:
            dtype = torch.get_default_dtype() if bias is None else bias.dtype
        layer._hold({"weight": (data, factors.to(data.device))}, checked_dtype(call, dtype))
        layer._scale_format = _ScaleFormat(dtype=scales.dtype)
        return layer

    @property
    def frozen(self) -> bool:
        """Whether the weight is held quantised."""
        return self._holds("weight")

    def freeze(self: _Linear) -> _Linear:
        """Quantises the weight once, and drops the parameter."""
        if not self.frozen:
            self._require_freezable("weight")
            self._hold({"weight": quantize(self.weight, WEIGHT_BLOCK)}, self.weight.dtype)
        return self

    def unfreeze(self: _Linear, dtype: torch.dtype = torch.float32) -> _Linear:
        """Makes the weight a parameter again, with the values that it stood for. Make the optimiser afterwards."""
        checked_dtype("nn.Linear.unfreeze", dtype)
        if self.frozen:
            self._adopt(Parameter(values_of(self._pair("weight")).to(dtype)))
        return self

    def reset_parameters(self) -> None:
        """Draws new values as `torch.nn.Linear` does, and quantises them if the layer is frozen."""
        if not self.frozen:
            super().reset_parameters()
            return
        data, _ = self._pair("weight")
        drawn = torch.nn.Linear(self.in_features, self.out_features, self.bias is not None, data.device, torch.float32)
        entries = drawn.state_dict()
        self.load_state_dict(entries | self._turned(entries, ""))

    def forward(self, input: Tensor) -> Tensor:
        """The result has the input's dtype, or that of autocast."""
        check_torch_tensor(_CALL, "input", input)
        if input.is_meta:
            self._check_features(input, self.weight)
            return input.new_empty((*input.shape[:-1], self.out_features))
        kind = "cuda" if input.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and input.is_floating_point():
            input = input.to(torch.get_autocast_dtype(kind))
        # Module.__getattr__ takes a microsecond, and a QuantizedWeight several.
        buffers, parameters = self._buffers, self._parameters
        if "weight_scale_inv" in buffers and "weight" in buffers:
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401 (get would read both)
            return linear(input, (buffers["weight"], buffers["weight_scale_inv"]), bias)
        weight = self.weight
        self._check_input(input, weight)
        if hasattr(weight, "device_mesh"):
            return sharded_linear(input, weight, self.bias)
        return trainable_linear(input, weight, self.bias)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, frozen={self.frozen}"

    def _check_features(self, x: Tensor, weight: Tensor) -> None:
        if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
            raise RuntimeError(
                f"{_CALL}: input has shape {list(x.shape)}, but weight is {list(weight.shape)}. "
                f"Pass [..., {weight.shape[1]}]."
            )

    def _check_input(self, x: Tensor, weight: Tensor) -> None:
        self._check_features(x, weight)
        for name, tensor in (("input", x), ("weight", weight)):
            if tensor.dtype not in _FLOATS:
                raise RuntimeError(f"{_CALL}: {name} has dtype {tensor.dtype}. Convert it to torch.bfloat16.")
        if x.device != weight.device:
            raise RuntimeError(f"{_CALL}: input is on {x.device}, but weight is on {weight.device}. Move one.")

    def _require_whole(self, name: str) -> None:
        if hasattr(self.weight, "device_mesh"):
            raise RuntimeError(
                f"{_CALL}: {name} is sharded, so it cannot be frozen or take FP8. Do that before sharding, and call "
                "unfreeze() if it is to be trained."
            )

    def _require_freezable(self, name: str) -> None:
        self._require_whole(name)
        if "weight" not in self._parameters:
            raise RuntimeError(
                f"{_CALL}: {name} is computed from other tensors, so it cannot be frozen. Remove its parametrisation "
                "or pruning first."
            )

    def _adopt(self, weight: Parameter) -> None:
        self._buffers = {
            name: tensor for name, tensor in self._buffers.items() if name not in ("weight", "weight_scale_inv")
        }
        self._parameters = {"weight": weight, **self._parameters}
        self._scale_format = _ScaleFormat()

    def _replace(self, name: str, value: Any) -> None:
        """Assigning a parameter unfreezes the layer: it may be tied or trained, which a quantised copy would miss."""
        if isinstance(value, Parameter) and value.dtype in _FLOATS and not isinstance(value, QuantizedWeight):
            self._adopt(value)
        else:
            super()._replace(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Release 0.1 pickled None for an unfrozen layer's format.
        super().__setstate__(state | {"_scale_format": state.get("_scale_format") or _ScaleFormat()})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.frozen:
            name, dtype = self._scale_format
            destination[prefix + name] = stored_scales(destination.pop(prefix + "weight_scale_inv"), dtype)

    def _checked_entries(self, entries: Mapping[str, Any], prefix: str) -> _Quantized | None:
        """Raises unless this layer's entries can be loaded, and gives their weight if that is quantised."""
        name = prefix + "weight"
        scale_names = [short for short in SCALE_NAMES if prefix + short in entries]
        for short in ("weight", "bias") if self.bias is not None else ("weight",):
            if prefix + short in entries:
                check_torch_tensor(_CALL, prefix + short, entries[prefix + short])
                self._require_shape(short, prefix + short, entries[prefix + short])
        if isinstance(entries.get(name), QuantizedWeight):
            return _Quantized(*entries[name].pair)
        if not scale_names:
            if name in entries and entries[name].element_size() == 1:
                raise RuntimeError(
                    f"{_CALL}: {name} has dtype {entries[name].dtype}, but {name}_scale_inv is missing. Load both."
                )
            return None
        scale_name = prefix + scale_names[0]
        if len(scale_names) > 1:
            raise RuntimeError(f"{_CALL}: {name} has both {scale_name} and {prefix}{scale_names[1]}. Leave one out.")
        if name not in entries:
            raise RuntimeError(f"{_CALL}: {scale_name} is there, but {name} is missing. Load both.")
        self._require_whole(name)
        pair = checked_pair(name, entries[name], scale_name, entries[scale_name], _CALL)
        return _Quantized(*pair, _ScaleFormat(scale_names[0], entries[scale_name].dtype))

    def _quantized_entries(self, entries: Mapping[str, Any], prefix: str) -> dict[str, Pair]:
        weight = self._checked_entries(entries, prefix)
        return {} if weight is None else {"weight": (weight.data, weight.scales)}

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *others: Any, **named: Any
    ) -> None:
        entries = dict(state_dict)
        weight = self._checked_entries(entries, prefix)
        name, is_fp8 = prefix + "weight", weight is not None
        if weight is not None:
            entries.pop(prefix + weight.scale_format.name, None)
        elif self.frozen and name in entries:
            weight = _Quantized(*quantize_like(entries[name], self._pair("weight")))
        if weight is not None and self.frozen:
            self._make_room_for("weight", weight[:2])
            entries[name], entries[f"{name}_scale_inv"], self._scale_format = weight
            self._loaded_in_fp8 = is_fp8
        elif weight is not None:
            values = values_of((weight.data, weight.scales.to(weight.data.device)))
            entries[name] = values.to(self.weight.dtype)
        super()._load_from_state_dict(entries, prefix, local_metadata, *others, **named)
