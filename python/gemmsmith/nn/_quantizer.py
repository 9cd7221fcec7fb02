"""gemmsmith's entries in transformers' registries of quantisers and of experts. Importing this file adds them.

transformers finds the files, builds the model on the meta device, places it and loads it. Before it loads, the
quantiser checks the checkpoint's headers against the model, swaps in our layers, and claims the tensors that they need.
"""

# transformers' base classes are only partly typed.
# mypy: allow-untyped-calls

import copy
import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import MergeModulelist, WeightConverter
from transformers.integrations.accelerate import get_device
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize
from gemmsmith._ops.quantize_kernels import empty_pair
from gemmsmith.nn._convert import ConversionReport, check_patterns, convert, finish, frozen_layer, survey
from gemmsmith.nn._eligibility import is_experts, is_linear, weights_of
from gemmsmith.nn._families import activation_of, expert_weights, stores_transposed
from gemmsmith.nn._files import CheckpointError, Shards, in_layer_order
from gemmsmith.nn._formats import Pair
from gemmsmith.nn._grouped import Projection, routed_experts
from gemmsmith.nn._kept import KeptLayers, exclusions_in, is_kept_in_fp32
from gemmsmith.nn._published import Published
from gemmsmith.nn._published_form import form_of
from gemmsmith.nn._routes import Route, Routes
from gemmsmith.nn._weight import QuantizedWeight

NAME = "gemmsmith"

_CALL = "nn.from_pretrained"


def unquantized_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Runs any of transformers' experts modules in FP8, from its own parameters, which get gradients."""
    if getattr(module, "has_post_expert_norm", False):
        raise RuntimeError(
            f"experts_implementation is {NAME!r}, but {type(module).__name__} has a norm after each expert. Choose "
            "another implementation."
        )
    up, down = (
        Projection(weight.mT if module.is_transposed else weight, getattr(module, f"{name}_bias", None))
        for name, weight in ((name, getattr(module, name)) for name in expert_weights(module))
    )
    return routed_experts(hidden_states, top_k_index, top_k_weights, up, functools.partial(activation_of, module), down)


ALL_EXPERTS_FUNCTIONS.register(NAME, unquantized_experts)


@register_quantization_config(NAME)
@dataclass(kw_only=True)
class GemmsmithConfig(QuantizationConfigMixin):
    """The arguments of `nn.from_pretrained`. `published` is the checkpoint's own `quantization_config`."""

    published: dict[str, Any] = field(default_factory=dict)
    skip: tuple[str, ...] = ()
    output_layer: bool = False
    trainable: bool = False
    ignore_mismatched_sizes: bool = False
    quant_method: Any = NAME

    def __post_init__(self) -> None:
        self.modules_to_not_convert = exclusions_in(self.published)


def routes_into(model: Any, shards: Shards, conversions: list[Any]) -> Routes:
    """For a model that has none of our layers yet."""
    in_fp32 = model._get_dtype_plan(model.dtype)
    expected = {key: t.float() if is_kept_in_fp32(key, in_fp32) else t for key, t in model.state_dict().items()}
    turned = {
        f"{name}.{weight}"
        for name, module in model.named_modules()
        if stores_transposed(module) and (is_linear(module) or is_experts(module))
        for weight in weights_of(module)
    }
    published = Published(shards.tensors, shards.files, own=expected)
    published.refuse_lacking_formats()
    return Routes(published, model, expected, turned, conversions)


def layer_weights(model: Any) -> set[str]:
    return {
        f"{name}.{weight}"
        for name, module in model.named_modules()
        if is_linear(module) or is_experts(module)
        for weight in weights_of(module)
    }


def refuse_missing(model: Any, names: Iterable[str], checkpoint: object) -> None:
    """Raises for the first of these tensors that the checkpoint should have. transformers would make up its values.

    A class other than the one that the config names may have a new head, outside the base model.
    """
    is_named = type(model).__name__ in (model.config.architectures or ())
    base = f"{model.base_model_prefix}." if model.base_model is not model else ""
    optional = (r"num_batches_tracked$", *(model._keys_to_ignore_on_load_missing or ()))
    for name in sorted(names, key=in_layer_order):
        is_head = not name.startswith(base) or ".pooler." in f".{name}"
        if (is_named or not is_head) and not any(re.search(pattern, name) for pattern in optional):
            raise CheckpointError(
                f"{checkpoint}: no file has {name}, which a {type(model).__name__} needs. Download or copy the "
                "checkpoint again."
            )


@register_quantizer(NAME)
class GemmsmithQuantizer(HfQuantizer):
    """To transformers, the checkpoint is never quantised beforehand, so it loads one tensor at a time."""

    quantization_config: GemmsmithConfig
    _routes: Routes
    _report: ConversionReport

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is called again once "auto" has become a device for each module."""
        self._device_map = device_map if isinstance(device_map, dict) else {"": "cpu"}
        places = set(map(str, self._device_map.values()))
        if self.quantization_config.trainable and ("disk" in places or ("cpu" in places and len(places) > 1)):
            raise RuntimeError(
                f"{_CALL}: trainable is True, but device_map offloads layers to the CPU or the disk, where they cannot "
                "be trained. Place the whole model on GPUs, or leave out trainable."
            )

    def _process_model_before_weight_loading(self, model: Any, **others: Any) -> None:
        check_patterns(_CALL, model, self.quantization_config.skip)
        files = [Path(file) for file in others["checkpoint_files"]]
        self._model, self._shards, self._folder = model, Shards(files), files[0].parent

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first hook that knows how the checkpoint's names become the model's, so the layers are chosen here."""
        if not hasattr(self, "_model") or hasattr(self, "_routes"):  # an adapter is being loaded
            return weight_conversions
        self._conversions = copy.deepcopy(weight_conversions)
        self._routes = routes_into(self._model, self._shards, self._conversions)
        headers = self._assemble_headers()
        self._swap_layers({name: result for results in headers.values() for name, result in results.items()})

        routes = (self._routes[target] for target in headers)
        ours = [route for route in routes if route.is_quantized or self._held.intersection(headers[route.target])]
        keys = {key: route.target for route in ours for key in route.keys}
        if keys:
            keys |= dict.fromkeys(self._routes.calibration, min(keys.values()))  # or they would be reported
        renamings = [each for each in copy.deepcopy(weight_conversions) if not isinstance(each, WeightConverter)]
        claims = {}
        for key in sorted(self._shards.tensors, key=in_layer_order):  # some renamings depend on earlier keys
            renamed = functools.reduce(lambda name, renaming: renaming.rename_source_key(name)[0], renamings, key)
            if key in keys:
                claims[renamed] = keys[key]
        return [_Claim(claims, self), *weight_conversions]

    def _assemble_headers(self) -> dict[str, dict[str, Tensor | Pair]]:
        """What the routes of layers and of quantised tensors give, on the meta device. This checks their shapes."""
        weights, results = layer_weights(self._model), {}
        for route in self._routes.values():
            try:
                if route.is_quantized or route.target in weights:
                    results[route.target] = self._routes.assemble(route, self._shards.tensors)
                elif route.is_direct and len(route.weights) == 1:  # transformers' own error would not name it
                    self._routes.assemble(route, self._shards.tensors)
            except CheckpointError:
                if route.is_quantized or not self.quantization_config.ignore_mismatched_sizes:
                    raise
        # `from_pretrained` looks for the other tensors afterwards. These are most, and are missed before any is read.
        absent = weights.difference(self._model.all_tied_weights_keys, self._routes, *results.values())
        refuse_missing(self._model, absent, self._folder)
        return results

    def _swap_layers(self, headers: dict[str, Tensor | Pair]) -> None:
        """Puts in our layers, still on the meta device."""
        model, settings = self._model, self.quantization_config
        stored = {name: isinstance(result, tuple) for name, result in headers.items()}
        self._report = survey(model, KeptLayers(model), settings.skip, settings.output_layer, False, stored)
        self._held: set[str] = set()
        for name in () if settings.trainable else self._report.converted:
            module = model.get_submodule(name)
            keys = {weight: f"{name}.{weight}" for weight in weights_of(module)}
            pairs = {weight: self._as_pair(key, headers[key]) for weight, key in keys.items()}
            layer = frozen_layer(module, pairs, self._routes.expected[min(keys.values())].dtype)
            layer._loaded_in_fp8 = all(stored[key] for key in keys.values())
            model.set_submodule(name, layer)
            self._held |= set(keys.values())

    def _as_pair(self, name: str, result: Tensor | Pair) -> Pair:
        if isinstance(result, tuple):
            return result
        values = result.mT if name in self._routes.transposed else result
        if values.is_meta:
            return empty_pair(values, values.shape, WEIGHT_BLOCK, aligned=False)
        return quantize(values.to(self._routes.expected[name].dtype), WEIGHT_BLOCK)

    def tensors_for(self, target: str) -> dict[str, Tensor]:
        """They are read here because transformers would cast quantised data, and keep every file mapped."""
        route: Route = self._routes[target]
        device = get_device(self._device_map, target, valid_torch_device=True)
        tensors = {}
        for name, result in self._routes.assemble(route, self._shards.load(route.keys, device)).items():
            if name in self._held:
                tensors[name], tensors[f"{name}_scale_inv"] = self._as_pair(name, result)
            else:
                tensors[name] = self._routes.unquantized(name, result)
        return tensors

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        """transformers then leaves the shape unchecked, which for quantised data is not that of the weight."""
        return param_name.removesuffix("_scale_inv") in self._held

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if isinstance(param, QuantizedWeight):
            return param.pair[0].nbytes / max(param.numel(), 1)
        return param.element_size()

    def get_quantize_ops(self) -> None:
        """There is none, since `tensors_for` quantises."""

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """Leaves the model as `nn.convert` would, so that it saves, trains and pickles as such a model does."""
        settings = self.quantization_config
        self.remove_quantization_config(model)
        model._weight_conversions = [each for each in self._conversions if each.was_used()]
        if settings.trainable:
            model.config.quantization_config = {"modules_to_not_convert": settings.modules_to_not_convert}
            convert(model, skip=settings.skip, output_layer=settings.output_layer, trainable=True)
            del model.config.quantization_config
        else:
            finish(_CALL, model, self._report)
            vars(model)["_published_form"] = form_of(self._routes, self._shards, settings.published)
        if settings.published.get("quant_method") == "fp8" and not settings.trainable:
            model.config.quantization_config = settings.published
        del self._model
        return model

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True


class _Claim(WeightConverter):
    """Takes the keys in `targets`, and has the quantiser make the tensors that they are for."""

    def __init__(self, targets: dict[str, str], quantizer: GemmsmithQuantizer) -> None:
        super().__init__(NAME, NAME, [MergeModulelist()])  # it must have an operation, though none is run
        self.targets, self.quantizer = targets, quantizer

    def __deepcopy__(self, memo: Any) -> "_Claim":
        """transformers makes a copy for each key, to collect tensors in. This collects none."""
        return self

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.targets[source_key], NAME) if source_key in self.targets else (source_key, None)

    def add_tensor(self, *_: Any, **__: Any) -> None:
        """The tensor has not been read yet, and `tensors_for` reads it."""

    def convert(self, layer_name: str, *_: Any, **__: Any) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.quantizer.tensors_for(layer_name)
