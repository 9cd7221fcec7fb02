"""Chooses the layers that a checkpoint holds in FP8, and writes the `quantization_config` that says so."""

import collections
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith.nn._checkpoint import SCALE_NAMES, checked_pair, in_fp32
from gemmsmith.nn._experts import EXPERT_WEIGHTS
from gemmsmith.nn._families import stores_transposed
from gemmsmith.nn._formats import FP8, Pair, block_of, format_name, shape_of, transposed
from gemmsmith.nn._kept import exclusions_in, quantization_settings
from gemmsmith.nn._reader import Reader, has_whole_blocks
from gemmsmith.nn._save_names import CheckpointNames
from gemmsmith.nn._weight import QuantizedWeight
from gemmsmith.nn._weight_holder import WeightHolder

CALL = "save_pretrained"

_SETTINGS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": WEIGHT_BLOCK}


@dataclass
class StoredLayer:
    """A layer whose entries in the state dict are quantised."""

    module: Module
    weights: dict[str, Pair] = field(default_factory=dict)  # by attribute, as our layers hold them

    @property
    def was_loaded(self) -> bool:
        return bool(getattr(self.module, "_loaded_in_fp8", False))

    @property
    def has_ue8m0_scales(self) -> bool:
        return all(bool((torch.frexp(in_fp32(scales)).mantissa == 0.5).all()) for _, scales in self.weights.values())

    @property
    def shares_gate_and_up_block(self) -> bool:
        return "down_proj" in self.weights and self.weights["down_proj"][0].shape[-1] % WEIGHT_BLOCK[0] != 0


class SavePlan:
    """How to save `entries`, the state dict of a transformers model that holds gemmsmith's layers.

    Attributes:
        entries: A copy, in which all scales have transformers' names.
        layers: The FP8 layers among the entries, but for those of transformers' own classes, which stay as they are.
        unquantized: The reason for each of `layers` that must be dequantised, by its name.
        gpu_only: Those of `layers` that stay as they were loaded, though only an FP8 GPU reads that form rightly.
        settings: The `quantization_config`, which is empty for an ordinary checkpoint.
        names: The conversions for saving to undo.
    """

    def __init__(self, model: Any, entries: Mapping[str, Any], original_format: bool) -> None:
        self._model = model
        self.entries = dict(entries)
        self.layers = _stored_layers(model, self.entries)
        self.unquantized: dict[str, str] = {}
        self.gpu_only: list[str] = []
        self.settings = quantization_settings(model)
        self.names = CheckpointNames(model, original_format)
        self._foreign = [name for name, module in model.named_modules() if _is_foreign_fp8(module)]

        method = self.settings.get("quant_method", "fp8")
        if method != "fp8":
            self.unquantized = dict.fromkeys(self.layers, "the model's quantization_config is for another method")
        elif self.layers or self._foreign:
            self._plan_fp8(Reader(model))
        else:
            self.settings = {}

    def _plan_fp8(self, reader: Reader) -> None:
        if any(layer.was_loaded and layer.shares_gate_and_up_block for layer in self.layers.values()):
            self.names.keep_experts_stacked()
        self.names.split_scales_with_experts()
        self._saved = self.names.as_saved(self.entries)
        # A reader of FP8 takes any `.scale` for a weight's scales, unless the model has a tensor of that very name.
        loses_a_tensor = any(
            saved.name.endswith(".scale") and not key.endswith((saved.name, "_scale_inv"))
            for key, saved in self._saved.items()
        )
        for name in self.layers:
            if loses_a_tensor and not self._foreign:
                self.unquantized[name] = "transformers would take another of the model's tensors for FP8 scales"
            elif reason := self._settings_obstacle(name) or self._obstacle(name, reader):
                self.unquantized[name] = reason
        self._keep_joined_weights_alike()
        exclusions = self._exclusions(reader)
        self.gpu_only = [name for name in self.gpu_only if name not in self.unquantized]

        kept = [self.layers[name] for name in self._in_fp8() if name in self.layers]
        if self._foreign:
            self.settings = _SETTINGS | self.settings
        elif not kept:
            self.settings = {}
            return
        elif self.settings.get("scale_fmt") == "ue8m0" and all(layer.has_ue8m0_scales for layer in kept):
            self.settings = _SETTINGS | {"scale_fmt": "ue8m0"}
        else:
            self.settings = dict(_SETTINGS)
        self.settings["modules_to_not_convert"] = exclusions

    def _in_fp8(self) -> list[str]:
        return [*self._foreign, *(name for name in self.layers if name not in self.unquantized)]

    def _settings_obstacle(self, name: str) -> str | None:
        """One config describes all the layers, so those of transformers' own classes decide it for the others."""
        layer, settings = self.layers[name], _SETTINGS | self.settings
        fits = (
            tuple(settings["weight_block_size"] or ()) == WEIGHT_BLOCK
            and settings["activation_scheme"] == "dynamic"
            and (settings.get("scale_fmt") != "ue8m0" or layer.has_ue8m0_scales)
            and ("weight" in layer.weights or settings.get("expert_dtype", "fp8") == "fp8")
        )
        return "the model's other FP8 layers have another format" if self._foreign and not fits else None

    def _obstacle(self, name: str, reader: Reader) -> str | None:
        layer = self.layers[name]
        for pair in layer.weights.values():
            if block_of(pair) != WEIGHT_BLOCK:
                return f"it is in {format_name(pair)}, and only blocks of 128x128 are written"
        shapes = {weight: shape_of(data) for weight, (data, _) in layer.weights.items()}
        if reason := reader.obstacle(name, shapes):
            return reason
        saved = [(self._saved[f"{name}.{weight}"], self._saved[f"{name}.{weight}_scale_inv"]) for weight in shapes]
        for data, scales in saved:
            are_together = scales.name in (f"{data.name}_scale_inv", f"{data.name.removesuffix('.weight')}.scale")
            if not are_together or data.is_rearranged != scales.is_rearranged:
                return "transformers would rename its weight without its scales"

        cpu_reason = None
        if self.names.splits_a_weight:
            cpu_reason = "transformers cannot dequantise this family"
        elif layer.shares_gate_and_up_block or not all(map(has_whole_blocks, shapes.values())):
            cpu_reason = "transformers misreads partial blocks"
        elif not all(data.name.endswith(".weight") for data, _ in saved) or (
            "weight" not in shapes and not all(data.is_split_by_expert for data, _ in saved)
        ):
            cpu_reason = "transformers drops the scales of tensors that are stored as these are"
        if layer.was_loaded:
            self.gpu_only += [name] if cpu_reason else []
            return None
        if "weight" in shapes and saved[0][0].is_rearranged:
            return "transformers rearranges its weight"
        if "weight" in shapes and reader.reads_weight(name):
            return "the model reads its weight, which in transformers' FP8 layers has no scales"
        return cpu_reason

    def _keep_joined_weights_alike(self) -> None:
        """Weights that are joined into one tensor must all be FP8, or none."""
        joined = collections.defaultdict(set)
        for key, saved in self._saved.items():
            if saved.is_rearranged and key.endswith(".weight"):
                joined[saved.name].add(key.removesuffix(".weight"))
        in_fp8 = set(self._in_fp8())
        for name, members in joined.items():
            if members <= in_fp8:
                continue
            if foreign := members.intersection(self._foreign):
                raise RuntimeError(
                    f"{CALL}: {name} would join {min(foreign)}, which is FP8, with {min(members - in_fp8)}, which is "
                    "not. Pass save_original_format=False."
                )
            self.unquantized |= dict.fromkeys(members & in_fp8, "it is joined with a weight that is not FP8")

    def _exclusions(self, reader: Reader) -> list[str]:
        """`modules_to_not_convert`. A layer that one of its names would match too is added to `unquantized`."""
        needed: dict[str, set[str]] = {}
        while True:
            in_fp8 = set(self._in_fp8())
            plain = [name for name in reader.replaceable() if name not in in_fp8 and name not in needed]
            if not plain:
                break
            matches = _Matcher(in_fp8, self.names)
            for name in plain:
                needed[name] = self._spellings(name)
                matched = {other for entry in needed[name] for other in matches(entry)}
                if any(other not in self.layers or self.layers[other].was_loaded for other in matched):
                    needed[name] = {f"{re.escape(name)}$"}  # exact, but only transformers 5 reads it so
                else:
                    self.unquantized |= dict.fromkeys(matched, f"excluding {name} excludes it too")

        # For other readers, such as vLLM, and for transformers' other classes of this family.
        entries = {entry for spellings in needed.values() for entry in spellings}
        matrices = [key for key, tensor in self.entries.items() if getattr(tensor, "ndim", 0) == 2]
        optional = {key.removesuffix(".weight") for key in matrices if key.endswith(".weight")} - in_fp8
        optional |= {name.removeprefix(f"{self._model.base_model_prefix}.") for name in needed}
        optional |= {"lm_head", *exclusions_in(self.settings)}
        matches = _Matcher(in_fp8, self.names)
        return sorted(entries | {entry for entry in optional - entries if _is_regex(entry) and not matches(entry)})

    def _spellings(self, name: str) -> set[str]:
        """Readers take a module's name in the model, or its name in the checkpoint, which they then convert."""
        spellings = {name}
        saved = self._saved.get(f"{name}.weight")
        if saved is not None and not saved.is_rearranged:
            spellings.add(saved.name.removesuffix(".weight"))
        if not all(name in read for read in zip(*map(self.names.as_read, spellings), strict=True)):
            spellings.add(re.escape(name))  # which no conversion recognises
        return spellings


class _Matcher:
    """Finds the modules that an entry of `modules_to_not_convert` may exclude. Old readers match anywhere in a name."""

    def __init__(self, modules: Iterable[str], names: CheckpointNames) -> None:
        self._modules = sorted(modules)
        self._lines = "\n".join(self._modules)
        self._names = names

    def __call__(self, entry: str) -> list[str]:
        pattern = re.compile("|".join(filter(_is_regex, {entry, *self._names.as_read(entry)})), re.MULTILINE)
        return list(filter(pattern.search, self._modules)) if pattern.search(self._lines) else []


def _is_regex(entry: str) -> bool:
    try:
        re.compile(entry)
    except re.error:
        return False
    return True


def _is_foreign_fp8(module: Module) -> bool:
    """Whether it is another library's FP8 layer, such as an `FP8Linear` that `convert` left alone."""
    return not isinstance(module, WeightHolder) and any(
        name.endswith("_scale_inv") or parameter.dtype == FP8
        for name, parameter in module.named_parameters(recurse=False)
    )


def _stored_layers(model: Module, entries: dict[str, Any]) -> dict[str, StoredLayer]:
    """Finds the FP8 layers in `entries`, which may be older than the model, and renames their scales there."""
    layers: dict[str, StoredLayer] = {}
    for key, data in list(entries.items()):
        name, _, weight = key.rpartition(".")
        if isinstance(data, QuantizedWeight):  # a layer's attribute, or a parameter that is tied to one
            if f"{key}_scale_inv" not in entries:
                entries[key] = data.dequantize()
                continue
            data, entries[f"{key}_scale_inv"] = data.pair
            entries[key] = data
        if not isinstance(data, Tensor) or weight not in ("weight", "up_proj", *EXPERT_WEIGHTS):
            continue
        is_fp4 = data.dtype == torch.uint8 and isinstance(_submodule(model, name), WeightHolder)
        if data.dtype != FP8 and not is_fp4:
            _refuse_cast_data(key, data, entries, _submodule(model, name))
            continue
        if (module := _submodule(model, name)) is None:
            raise RuntimeError(
                f"{CALL}: state_dict has {key} in FP8, but the model has no {name}. Pass this model's state dict."
            )
        if _is_foreign_fp8(module):
            continue
        scale_key = f"{key}_scale_inv"
        if weight == "weight" and f"{name}.{SCALE_NAMES[1]}" in entries:
            entries[scale_key] = entries.pop(f"{name}.{SCALE_NAMES[1]}")
        if scale_key not in entries:
            raise RuntimeError(f"{CALL}: state_dict has {key} in FP8, but no {scale_key}. Pass both.")
        data, scales = (
            transposed((data, entries[scale_key])) if stores_transposed(module) else (data, entries[scale_key])
        )
        layers.setdefault(name, StoredLayer(module)).weights[weight] = checked_pair(key, data, scale_key, scales, CALL)
    return layers


def _submodule(model: Module, name: str) -> Module | None:
    """The named module or None, also inside wrappers that a state dict omits, such as activation checkpointing's."""
    try:
        return model.get_submodule(name)
    except AttributeError:
        return None


def _refuse_cast_data(key: str, data: Tensor, entries: Mapping[str, Any], module: Module | None) -> None:
    """E4M3 data that was cast along with a whole state dict would be read as the weight itself."""
    if isinstance(module, WeightHolder):
        for scale_key in (f"{key}_scale_inv", f"{key.removesuffix('weight')}{SCALE_NAMES[1]}"):
            if scale_key in entries:
                raise RuntimeError(
                    f"{CALL}: state_dict has {key} in {data.dtype}, but {scale_key} is for float8_e4m3fn. Cast the "
                    "model and not its state dict, or leave the scales out if these are the weight's values."
                )
