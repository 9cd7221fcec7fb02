"""The reader of checkpoints as they are published: which tensors make up a weight, and what format they are in.

Publishers agree on the bits and differ in the names, so the tensors decide. A config only adds what they cannot show.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gemmsmith._ops.formats import holds_fp4
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK
from gemmsmith._ops.weight_formats import SMALL_BLOCK
from gemmsmith.nn._checkpoint import checked_pair, refuse_damaged_scales
from gemmsmith.nn._files import CheckpointError
from gemmsmith.nn._formats import FP8, Pair, grid_of, shape_of, transposed

# Each multiplies the weight, whatever its name. These follow the weight's name, and those below its layer's.
_SCALE_SUFFIXES = ("_scale_inv", "_scale", "_scales", "_weight_scale")
_LAYER_SCALES = ("scale", "qscale_weight")
# Calibrated scales of activations and of the KV cache. Our layers measure each block of activations as it comes.
_CALIBRATION = re.compile(
    r"(^|[._])((input|output|activation)_(scale|scale_ub|zero_point)|qscale_act)$|\.([qkv]|kv|prob)_(scale|zero_point)$"
)
_WEIGHT_NAME = re.compile(r"(^|\.)weight$|_proj$")
# Tensors that give away a format, by the ends of their names.
_LACKING = {
    "qweight": "INT4 or INT8 (GPTQ or AWQ)",
    "weight.absmax": "NF4 or FP4 (bitsandbytes)",
    "SCB": "INT8 (bitsandbytes)",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "pre_quant_scale": "a format with smoothed inputs (AWQ or SmoothQuant)",
    "bitmask": "a sparse format",
}
_LACKING_NAME = re.compile(rf"(?:^|\.|_proj_)({'|'.join(map(re.escape, _LACKING))})$")
_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors", "fbgemm_fp8", "modelopt")
_METHOD_NAMES = {"gptq": "INT4 or INT8 (GPTQ)", "awq": "INT4 (AWQ)", "nvfp4": "NVFP4", "modelopt_fp4": "NVFP4"}
_BLOCKS = (WEIGHT_BLOCK, SMALL_BLOCK, TOKEN_BLOCK, MX_BLOCK)


@dataclass(frozen=True)
class StoredWeight:
    """The keys of the tensors that stand for one tensor of a model.

    Attributes:
        name: The key that it would have if it were not quantised.
        scales: One key if it is quantised and sound, and none if it is not quantised.
    """

    name: str
    data: str
    is_quantized: bool = False
    scales: tuple[str, ...] = ()
    zero_points: tuple[str, ...] = ()

    @property
    def keys(self) -> tuple[str, ...]:
        return self.data, *self.scales, *self.zero_points


@dataclass
class Published:
    """A checkpoint's tensors, sorted into weights.

    Attributes:
        tensors: By their keys. They may be on the meta device.
        origins: How messages start, for each key: with its file, say. `origin` is for those that it lacks.
        own: The model's tensors, if there is a model. A key among them is not another tensor's scales.
        weights: Every tensor of the model that the checkpoint has, quantised or not, by its name.
        calibration: Those of them that are named like the scales of a static quantiser of activations.
    """

    tensors: Mapping[str, Any]
    origins: Mapping[str, object] = field(default_factory=dict)
    origin: str = ""
    own: Mapping[str, Tensor] = field(default_factory=dict)
    weights: dict[str, StoredWeight] = field(init=False)
    calibration: set[str] = field(init=False)

    def __post_init__(self) -> None:
        quantized = [weight for key in self.tensors if (weight := self._quantized_weight(key))]
        companions = {key for weight in quantized for key in weight.keys[1:]}
        self.weights = {weight.name: weight for weight in quantized if weight.data not in companions}
        rest = self.tensors.keys() - companions - {weight.data for weight in quantized}
        self.calibration = {key for key in rest if quantized and _CALIBRATION.search(key)}
        self.weights |= {key: StoredWeight(key, key) for key in sorted(rest)}

    def error(self, key: str, message: str) -> CheckpointError:
        return CheckpointError(f"{self.origins.get(key, self.origin)}: {message}")

    def refuse_lacking_formats(self) -> None:
        """Raises for the first tensor in a format that no layer takes."""
        for key in self.tensors:
            if key not in self.own and (match := _LACKING_NAME.search(key)):
                raise self.error(key, _lacking(f"{key} belongs to a weight", _LACKING[match[1]]))
        for weight in self.weights.values():
            if weight.is_quantized and (name := self._lacking_format(weight)):
                raise self.error(weight.data, _lacking(f"{weight.data} is", name))

    def pair(self, weight: StoredWeight, tensors: Mapping[str, Tensor], *, is_transposed: bool = False) -> Pair:
        """A quantised weight as a layer holds it, from its `tensors`. With `is_transposed`, FP8 is stored [K, N]."""
        data = tensors[weight.data]
        if not weight.scales:
            missing = f"{weight.name}{_SCALE_SUFFIXES[0]}"
            raise self.error(weight.data, f"{weight.data} is {data.dtype}, but {missing} is missing. Load both.")
        key, *others = weight.scales
        if others:
            raise self.error(key, f"{weight.data} has both {key} and {others[0]}. Leave one out.")
        for zeros in weight.zero_points:
            if not tensors[zeros].is_meta and tensors[zeros].float().any():
                raise self.error(zeros, _lacking(f"{zeros} is not zero, so {weight.data} is", "an asymmetric format"))
        if weight.data.endswith("_blocks"):  # gpt-oss has a dimension for the 16 bytes of each block
            data = data.flatten(-2)
        data, scales = transposed((data, tensors[key])) if is_transposed else (data, tensors[key])
        origin = str(self.origins.get(key, self.origin))
        try:
            pair = checked_pair(weight.data, data, key, scales, origin)
            refuse_damaged_scales(origin, key, pair[1])
        except RuntimeError as error:
            raise CheckpointError(str(error)) from None
        return pair

    def shape(self, weight: StoredWeight) -> torch.Size:
        """That of the values, as they are stored."""
        data = self.tensors[weight.data]
        if not weight.is_quantized:
            return torch.Size(data.shape)
        return shape_of(data.flatten(-2) if weight.data.endswith("_blocks") else data)

    def _quantized_weight(self, key: str) -> StoredWeight | None:
        data = self.tensors[key]
        if not isinstance(data, Tensor) or data.dim() < 2:
            return None
        is_wide = data.is_floating_point() and data.itemsize > 1
        if not is_wide and key in self.own and self.own[key].dtype == data.dtype:  # another library's layer takes it
            return None
        name = key if is_wide else re.sub(r"(?<=weight)_packed$|(?<=_proj)_blocks$", "", key)
        if not _WEIGHT_NAME.search(name) and data.dtype != FP8:
            return None
        spellings = [name + suffix for suffix in _SCALE_SUFFIXES]
        if name.rpartition(".")[2] == "weight" and not is_wide:
            spellings += [name.removesuffix("weight") + short for short in _LAYER_SCALES]
        scales = tuple(each for each in spellings if each in self.tensors and each not in self.own)
        if is_wide and not scales:
            return None
        zero_points = tuple(each for each in [f"{name}_zero_point"] if each in self.tensors)
        return StoredWeight(name, key, True, scales, zero_points)

    def _lacking_format(self, weight: StoredWeight) -> str | None:
        data = self.tensors[weight.data]
        if data.dtype == FP8 or (data.is_floating_point() and data.itemsize > 1):
            return None
        if not holds_fp4(data) or data.itemsize > 1:
            return f"FP8 of the type {data.dtype}" if data.is_floating_point() else f"INT4 or INT8 ({data.dtype} words)"
        scales = self.tensors[weight.scales[0]] if weight.scales else None
        if not isinstance(scales, Tensor) or scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            return None
        if scales.dtype == FP8:
            return "NVFP4"
        if list(scales.shape) == grid_of(self.shape(weight), MX_BLOCK):
            return None  # MXFP4, if its scales turn out to be powers of two
        return "INT8" if data.dtype == torch.int8 else "INT4"


def settings_in(config: Mapping[str, Any]) -> Any:
    """The `quantization_config` in the contents of a config.json."""
    text = config.get("text_config")
    return config.get("quantization_config") or (isinstance(text, Mapping) and text.get("quantization_config")) or {}


def refuse_lacking_settings(settings: Any, origin: object) -> None:
    """Raises if a `quantization_config` is for a format that no layer takes."""
    try:
        name = next(_lacking_in(settings), None) if settings else None
    except (AttributeError, TypeError) as error:
        raise CheckpointError(f"{origin}: its quantization_config is malformed: {error}.") from error
    if name:
        raise CheckpointError(f"{origin}: {_lacking('its quantization_config is for weights', name)}")


def _lacking_in(settings: Mapping[str, Any]) -> Iterator[str]:
    algorithms = [settings, *(settings.get("quantized_layers") or {}).values()]  # ModelOpt's
    for algorithm in filter(None, (each.get("quant_algo") for each in algorithms)):
        if not algorithm.startswith(("FP8", "MXFP8", "MXFP4", "W4A8_MXFP4", "W4A16_MXFP4", "MIXED_PRECISION")):
            yield algorithm
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else "unnamed")
    if method not in _METHODS and not method.startswith(("modelopt_fp8", "modelopt_mx")):
        yield _METHOD_NAMES.get(method, f"the format {method!r}")
    blocks = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        bits, size = weights.get("num_bits"), weights.get("group_size")
        if weights.get("type") == "int":
            yield f"INT{bits}"
        elif bits not in (None, 8) and (bits, size) != (4, MX_BLOCK[1]):
            yield "NVFP4" if bits == 4 else f"FP{bits}"
        blocks += [weights.get("block_structure"), size and size > 0 and (1, size)]
    yield from (f"FP8 in blocks of {list(block)}" for block in filter(None, blocks) if tuple(block) not in _BLOCKS)
    if settings.get("transform_config"):
        yield "a rotated format (transform_config)"


def _lacking(subject: str, name: str) -> str:
    return f"{subject} in {name}, which gemmsmith does not read. Use a checkpoint in BF16, FP8 E4M3, MXFP8 or MXFP4."
