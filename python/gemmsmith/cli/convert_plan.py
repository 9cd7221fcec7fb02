"""Chooses the format and the layers of a converted checkpoint, such that transformers and vLLM both read it rightly.

Both read FP8 in 128x128 blocks by themselves, but only whole blocks. For a model with other sizes, and for MXFP4, the
format that they share is that of compressed-tensors. gpt-oss has an MXFP4 of its own.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping

from gemmsmith._ops.quantize import MX_BLOCK, WEIGHT_BLOCK, quantize
from gemmsmith._ops.quantize_kernels import empty_pair
from gemmsmith.cli.checkpoint import Checkpoint
from gemmsmith.nn._convert import ConversionReport, survey
from gemmsmith.nn._eligibility import is_experts, weights_of
from gemmsmith.nn._families import runs_every_expert, stores_transposed
from gemmsmith.nn._files import CheckpointError, damaged, in_layer_order
from gemmsmith.nn._formats import Pair, quantize_mx
from gemmsmith.nn._kept import KeptLayers
from gemmsmith.nn._quantizer import layer_weights, routes_into
from gemmsmith.nn._reader import Reader
from gemmsmith.nn._routes import Route
from gemmsmith.nn._save_plan import SavePlan

# Blocks are preferred, unless they would leave more than a fifth of what scales per channel can cover.
_LEAST_SHARE_IN_BLOCKS = 0.8
# vLLM joins these siblings into one layer, so they must all be quantised, or none.
_FUSED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"w1", "w3"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
    {"in_proj_qkv", "in_proj_z"},
    {"in_proj_a", "in_proj_b"},
    {"wk", "weights_proj"},
    {"query", "key", "value"},
)
_EXPERT_NAMES = (
    {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)},
    {"gate_up_proj": ("w1", "w3"), "up_proj": ("w1",), "down_proj": ("w2",)},
)


@dataclass(frozen=True)
class Scheme:
    title: str
    multiples: tuple[int, int]  # that a matrix's rows and columns must be
    quantize: Callable[[Tensor], Pair]
    suffixes: tuple[str, str]  # after a weight's name, for its data and its scales
    group: dict[str, Any] | None = None  # compressed-tensors' description of it


_FLOAT = {"type": "float", "symmetric": True, "dynamic": False}
BLOCKS = Scheme("FP8 in 128x128 blocks", WEIGHT_BLOCK, lambda x: quantize(x, WEIGHT_BLOCK), ("", "_scale_inv"))
CHANNELS = Scheme(
    "FP8 per channel",
    (1, 1),
    lambda x: quantize(x, (1, x.shape[1])),
    ("", "_scale"),
    {
        "format": "float-quantized",
        "weights": _FLOAT | {"num_bits": 8, "strategy": "channel"},
        "input_activations": _FLOAT | {"num_bits": 8, "strategy": "token", "dynamic": True},
    },
)
MXFP4 = Scheme(
    "MXFP4",
    MX_BLOCK,
    lambda x: quantize_mx(x, fp4=True),
    ("_packed", "_scale"),
    {
        "format": "mxfp4-pack-quantized",
        "weights": _FLOAT | {"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    },
)
GPT_OSS = Scheme(
    "MXFP4, as gpt-oss is published", MX_BLOCK, lambda x: _in_blocks_of_16_bytes(x), ("_blocks", "_scales")
)


class ConversionPlan:
    """What to write for `checkpoint`, whose model is `model`, on the meta device.

    Attributes:
        scheme: The format of the layers that are converted.
        report: Those layers, and the reason for each of the others.
        settings: The `quantization_config`.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any, weight_format: str) -> None:
        self._model, self._shards, self._reader = model, checkpoint.shards, Reader(model)
        self._routes = routes_into(model, self._shards, get_model_conversion_mapping(model))
        stored: dict[str, bool] = {}
        for target in (
            layer_weights(model) & self._routes.keys()
        ):  # this checks the shapes, and that no expert is missing
            stored |= dict.fromkeys(self._routes.assemble(self._routes[target], self._shards.tensors), False)
        self._refuse_missing_weights(checkpoint)
        self._survey = survey(model, KeptLayers(model), (), False, False, stored)

        in_fp4 = GPT_OSS if model.config.model_type == "gpt_oss" else MXFP4
        self.scheme = in_fp4 if weight_format == "mxfp4" else CHANNELS
        self.report, self.settings = self._choose(self.scheme)
        if self.scheme is CHANNELS:
            report, settings = self._choose(BLOCKS)
            if self._size(report) >= _LEAST_SHARE_IN_BLOCKS * self._size(self.report):
                self.scheme, self.report, self.settings = BLOCKS, report, settings
        self._route_of = {key: route for route in self._routes_of(self.report.converted) for key in route.keys}

    def tensors_for(self, key: str) -> dict[str, Tensor]:
        """What takes the place of the checkpoint's tensor `key`."""
        tensors, route = self._shards.load([key]), self._route_of.get(key)
        if route is None:
            return tensors
        if self.scheme is GPT_OSS:
            tensors[key] = tensors[key].mT
        elif tensors[key].dim() == 3:
            stack = self._routes.assemble(route, tensors)[route.target]
            assert isinstance(stack, Tensor)
            names = self._names_one_by_one(route, self.scheme)
            parts = (stack.mT if route.target in self._routes.transposed else stack).chunk(len(names), dim=1)
            tensors = {
                name.format(expert): matrix
                for name, part in zip(names, parts, strict=True)
                for expert, matrix in enumerate(part)
            }
        results: dict[str, Tensor] = {}
        for name, matrix in tensors.items():
            if not matrix.isfinite().all():
                raise damaged(self._shards.files[key], f"{key} holds NaN or infinity")
            pair = self.scheme.quantize(matrix)
            results |= {name + suffix: part for suffix, part in zip(self.scheme.suffixes, pair, strict=True)}
        return results

    def least_bytes(self) -> int:
        """Of all that `tensors_for` gives, but for the scales."""
        each = 0.5 if self.scheme in (MXFP4, GPT_OSS) else 1
        tensors = self._shards.tensors.items()
        return int(sum(tensor.numel() * each if key in self._route_of else tensor.nbytes for key, tensor in tensors))

    def _refuse_missing_weights(self, checkpoint: Checkpoint) -> None:
        """The copy would look whole, and transformers would fill the gap with random values."""
        found = set(self._routes)
        for route in self._routes.values():
            if route.converter and len(route.converter.target_patterns) > 1:
                found.update(self._routes.assemble(route, self._shards.tensors))
        for twins in self._model.all_tied_weights_keys.items():
            found.update(twins if found.intersection(twins) else ())
        optional = self._model._keys_to_ignore_on_load_missing or ()
        missing = [name for name, _ in self._model.named_parameters() if name not in found]
        for name in sorted(missing, key=in_layer_order):
            if not any(re.search(pattern, name) for pattern in optional):
                raise CheckpointError(
                    f"{checkpoint.folder}: no file has {name}, which a {type(self._model).__name__} needs. Download "
                    "or copy the checkpoint again."
                )

    def _choose(self, scheme: Scheme) -> tuple[ConversionReport, dict[str, Any]]:
        reasons = {name: reason for name in self._survey.converted if (reason := self._obstacle(name, scheme))}
        while True:  # leaving one layer alone may force another to be
            reasons |= _fused_with({*reasons, *self._survey.left_alone}, self._survey.converted)
            converted = tuple(name for name in self._survey.converted if name not in reasons)
            if scheme is GPT_OSS:
                settings = {"quant_method": "mxfp4", "modules_to_not_convert": self._stored_layers_but(converted)}
                break
            if scheme.group is not None:
                settings = self._compressed_tensors_settings(scheme.group, converted)
                break
            plan = self._save_plan(converted)
            if not plan.unquantized:
                settings = plan.settings
                break
            reasons |= plan.unquantized
        return ConversionReport(converted, self._survey.left_alone | reasons), settings

    def _obstacle(self, name: str, scheme: Scheme) -> str | None:
        module = self._model.get_submodule(name)
        if scheme is GPT_OSS:
            fits = is_experts(module) and all(
                weight.shape[1] % MX_BLOCK[1] == 0 for weight in weights_of(module).values()
            )
            return None if fits else "this family's MXFP4 is only for experts, in whole blocks"
        if not is_experts(module) and stores_transposed(module):
            return "transformers and vLLM have no quantised layer for it, but nn.from_pretrained can quantise it"
        if not is_experts(module) and self._reader.reads_weight(name):
            return "the model reads its weight, which in transformers' quantised layers has no scales"
        for weight, tensor in weights_of(module).items():
            route = self._routes.get(f"{name}.{weight}")
            if route is None or not (route.is_direct or (route.converter and route.is_one_by_one)):
                return "transformers rearranges its weight"
            rows, columns = self._routes.turned(route.target, tensor.shape)[-2:]
            if (rows // 2 if weight == "gate_up_proj" else rows) % scheme.multiples[0] or columns % scheme.multiples[1]:
                return f"its sizes are no multiples of {scheme.multiples[0]}x{scheme.multiples[1]}"
            if route.is_direct and tensor.dim() == 3 and not self._names_one_by_one(route, scheme):
                return "transformers reads this family's experts only as stacks, and would drop their scales"
            if tensor.dim() == 2 and not route.keys[0].endswith(".weight"):
                return "transformers would rename its weight without its scales"
        return None

    def _names_one_by_one(self, route: Route, scheme: Scheme) -> list[str]:
        """Under which transformers reads the matrices of a stack, with {} for the expert. There may be none."""
        layer, _, weight = route.target.rpartition(".")
        prefix = route.keys[0].rpartition(".")[0].replace("{", "{{").replace("}", "}}")
        if runs_every_expert(self._model.get_submodule(layer)):  # it builds a list of layers for compressed-tensors
            return [f"{prefix}.{{}}.{part}.weight" for part in _EXPERT_NAMES[0][weight] if scheme.group]
        for spelling in _EXPERT_NAMES:
            names = [f"{prefix}.{{}}.{part}.weight" for part in spelling[weight]]
            found = [self._routes.find(name.format(0)) for name in names]
            if all(each and each[0].target == route.target and each[0].converter for each in found):
                return names
        return []

    def _save_plan(self, converted: Iterable[str]) -> SavePlan:
        entries = dict(self._routes.expected)
        for route in self._routes_of(converted):
            weight = entries[route.target]
            entries[route.target], scales = empty_pair(weight, weight.shape, WEIGHT_BLOCK, aligned=False)
            entries[f"{route.target}_scale_inv"] = scales
        self._model.config.quantization_config = {"modules_to_not_convert": self._stored_layers_but(converted)}
        return SavePlan(self._model, entries, True)

    def _compressed_tensors_settings(self, group: dict[str, Any], converted: tuple[str, ...]) -> dict[str, Any]:
        modules = [(name, module) for name, module in self._model.named_modules() if name not in converted]
        ignored = {name for name, module in modules if isinstance(module, torch.nn.Linear)}
        # vLLM asks for a layer of experts by the names that they would have one by one.
        stacks = [key for name, module in modules if is_experts(module) for key in self._keys_of(name)]
        ignored |= {rf"re:{re.escape(key.rpartition('.')[0])}\." for key in stacks if not key.endswith(".weight")}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": group["format"],
            "config_groups": {"group_0": {"targets": ["Linear"], **group}},
            "ignore": sorted({"lm_head", *ignored, *self._stored_layers_but(converted)}),
        }

    def _stored_layers_but(self, converted: Iterable[str]) -> list[str]:
        """By the checkpoint's names. It may have layers that only vLLM builds, such as those that predict ahead."""
        keys = {key for route in self._routes_of(converted) for key in route.keys}
        matrices = (key for key, tensor in self._shards.tensors.items() if tensor.dim() == 2 and key not in keys)
        return [key.removesuffix(".weight") for key in matrices if key.endswith(".weight")]

    def _routes_of(self, layers: Iterable[str]) -> list[Route]:
        targets = (f"{name}.{weight}" for name in layers for weight in weights_of(self._model.get_submodule(name)))
        return [self._routes[target] for target in targets if target in self._routes]

    def _keys_of(self, layer: str) -> list[str]:
        return [key for route in self._routes_of([layer]) for key in route.keys]

    def _size(self, report: ConversionReport) -> int:
        return sum(self._routes.expected[route.target].numel() for route in self._routes_of(report.converted))


def _in_blocks_of_16_bytes(stack: Tensor) -> Pair:
    data, scales = quantize_mx(stack, fp4=True)
    return data.unflatten(-1, (scales.shape[-1], -1)), scales


def _fused_with(left_alone: set[str], layers: Iterable[str]) -> dict[str, str]:
    reasons = {}
    for name in set(layers) - left_alone:
        parent, _, own = name.rpartition(".")
        siblings = (sibling for group in _FUSED if own in group for sibling in sorted(group))
        if sibling := next((each for each in siblings if f"{parent}.{each}" in left_alone), None):
            reasons[name] = f"vLLM joins it with {sibling}"
    return reasons
