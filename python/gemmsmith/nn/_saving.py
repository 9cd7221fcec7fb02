"""Has transformers' `save_pretrained` write a model with FP8 layers so that `from_pretrained` reads it back rightly.

A layer does not know its model, and can be put into one at any time. So the method is wrapped in transformers' base
class, where it sees the whole model at the moment of saving. Models with none of our layers pass through untouched.
`model.config` is not changed, so a config that later overwrites the checkpoint's inherits its `quantization_config`.
"""

import copy
import functools
import importlib.abc
import importlib.util
import inspect
import json
import logging
import sys
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from gemmsmith._ffi.arguments import to_flag
from gemmsmith.nn._families import stores_transposed
from gemmsmith.nn._formats import values_of
from gemmsmith.nn._master_weight import values_to_save
from gemmsmith.nn._published import settings_in
from gemmsmith.nn._save_plan import CALL, SavePlan
from gemmsmith.nn._summary import lines_by_kind
from gemmsmith.nn._weight_holder import WeightHolder

_MODELING = "transformers.modeling_utils"

# The config.json files whose `quantization_config` was worked out here, for the weights beside them.
_planned_configs: set[Path] = set()


def wrap_save_pretrained() -> None:
    """Now, or when transformers is imported, which takes seconds that other users should not pay."""
    if _MODELING in sys.modules:
        _wrap(sys.modules[_MODELING])
    else:
        sys.meta_path.insert(0, _WrapOnImport())


class _WrapOnImport(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _MODELING or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            _wrap(module)

        spec.loader = copy.copy(spec.loader)  # which may serve other modules too
        spec.loader.exec_module = execute_and_wrap
        return spec  # type: ignore[no-any-return]


def _wrap(modeling: ModuleType) -> None:
    _wrap_model(modeling.PreTrainedModel)
    _wrap_config(sys.modules["transformers.configuration_utils"].PretrainedConfig)


def _wrap_model(model_class: Any) -> None:
    original = model_class.save_pretrained
    signature = inspect.signature(original)

    @functools.wraps(original)
    def save_pretrained(self: Any, *positional: Any, **named: Any) -> Any:
        dequantize = to_flag(CALL, "dequantize", named.pop("dequantize", False))
        call = signature.bind(self, *positional, **named)
        if getattr(self, "_hf_peft_config_loaded", False):  # only the adapters are saved
            return original(self, *positional, **named)
        is_ours = any(isinstance(module, WeightHolder) for module in self.modules())
        if is_ours:
            call.arguments["self"], call.arguments["state_dict"] = _prepared(self, call.arguments, dequantize)
        config_file = Path(call.arguments["save_directory"], "config.json").resolve()
        _planned_configs.discard(config_file)
        result = original(*call.args, **call.kwargs)
        if is_ours:
            _planned_configs.add(config_file)
        return result

    model_class.save_pretrained = save_pretrained


def _wrap_config(config_class: Any) -> None:
    original = config_class.to_json_file  # which the config's `save_pretrained` calls

    @functools.wraps(original)
    def to_json_file(self: Any, json_file_path: Any, *positional: Any, **named: Any) -> Any:
        file = Path(json_file_path).resolve()
        if file in _planned_configs and file.exists():
            self = _config_to_write(self, json.loads(file.read_bytes()).get("quantization_config") or {})
        return original(self, json_file_path, *positional, **named)

    config_class.to_json_file = to_json_file


def _prepared(model: Any, arguments: Mapping[str, Any], dequantize: bool) -> tuple[Any, dict[str, Any]]:
    """A stand-in for `model` that shares its modules but has the checkpoint's config, and the tensors to write."""
    quantizer = getattr(model, "hf_quantizer", None)
    entries, metadata = (None, {})
    if quantizer is not None and hasattr(quantizer, "get_state_dict_and_metadata"):
        entries, metadata = quantizer.get_state_dict_and_metadata(model)
    elif quantizer is not None:  # transformers 4.56
        entries = quantizer.get_state_dict(model)
    if entries is None:
        entries = model.state_dict() if arguments.get("state_dict") is None else arguments["state_dict"]
    is_distributed = arguments.get("distributed_checkpoint", False)
    original_format = arguments.get("save_original_format", True) and not is_distributed
    plan = SavePlan(model, entries, original_format)
    for name, layer in plan.layers.items() if hasattr(model, "hf_device_map") else ():
        if any(data.is_meta for data, _ in layer.weights.values()):
            raise RuntimeError(
                f"{CALL}: {name} is quantised and offloaded, so its data cannot be saved. Load the model without "
                "offloading, or use `gemmsmith convert`."
            )
    if is_distributed and plan.unquantized:
        name, reason = next(iter(plan.unquantized.items()))
        raise RuntimeError(
            f"{CALL}: distributed_checkpoint=True writes each layer as it is, but {name} cannot be saved in FP8: "
            f"{reason}. Pass distributed_checkpoint=False."
        )
    if not dequantize and (loaded := [name for name in plan.unquantized if plan.layers[name].was_loaded]):
        if not original_format or (published := _as_published(model, plan)) is None:
            raise RuntimeError(
                f"{CALL}: {loaded[0]} was loaded quantised, but cannot be saved so: {plan.unquantized[loaded[0]]}. "
                "Pass dequantize=True to save its values instead. To keep its bits, save model.state_dict(), which "
                "nn.load_checkpoint reads."
            )
        return published
    entries = _entries_to_write(plan, model.dtype)

    stand_in = _stand_in(model, plan.settings, plan.names.conversions)
    if quantizer is not None:  # transformers writes its state dict, and not the caller's
        stand_in.hf_quantizer = copy.copy(quantizer)
        stand_in.hf_quantizer.get_state_dict_and_metadata = lambda *_, **__: (entries, metadata)
        stand_in.hf_quantizer.get_state_dict = lambda *_: entries
    _log(plan)
    return stand_in, entries


def _stand_in(model: Any, settings: Mapping[str, Any], conversions: list[Any]) -> Any:
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), config=_config_to_write(model.config, settings), _weight_conversions=conversions)
    return stand_in


def _as_published(model: Any, plan: SavePlan) -> tuple[Any, dict[str, Any]] | None:
    """As `_prepared`, in the form of the checkpoint that `nn.from_pretrained` read. None if that no longer fits."""
    form = getattr(model, "_published_form", None)
    pairs = {f"{name}.{weight}": pair for name, layer in plan.layers.items() for weight, pair in layer.weights.items()}
    if form is None or (quantized := form.quantized_tensors(pairs)) is None:
        return None
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    rest = copy.copy(plan)
    kept = form.pieces.keys() & pairs.keys()
    left_out = {*kept, *(f"{key}_scale_inv" for key in kept), *(model._keys_to_ignore_on_save or ())}
    rest.entries = {key: entry for key, entry in plan.entries.items() if key not in left_out}
    rest.layers = {name: layer for name, layer in plan.layers.items() if f"{name}.{min(layer.weights)}" not in kept}
    rest.unquantized, rest.gpu_only = dict.fromkeys(rest.layers, "the checkpoint keeps it unquantised"), []
    others = _entries_to_write(rest, model.dtype)
    if any(layer.was_loaded for layer in rest.layers.values()) or any(entry.is_meta for entry in others.values()):
        return None
    # The quantised tensors have the checkpoint's names already, so transformers must be left nothing to rename.
    others = revert_weight_conversion(model, remove_tied_weights_from_state_dict(others, model))
    if (settings := form.settings_beside(others)) is None:
        return None
    _log(rest)
    return _stand_in(model, settings, []), others | quantized


def _entries_to_write(plan: SavePlan, model_dtype: torch.dtype) -> dict[str, Any]:
    entries = {key: values_to_save(entry) for key, entry in plan.entries.items()}
    for name, layer in plan.layers.items():
        for weight, (data, scales) in layer.weights.items():
            key = f"{name}.{weight}"
            if name in plan.unquantized:
                dtype = getattr(layer.module, weight).dtype
                values = values_of((data, scales))
                values = values.mT.contiguous() if stores_transposed(layer.module) else values
                entries[key] = values.to("cpu", dtype if dtype.itemsize > 1 else model_dtype)
                del entries[f"{key}_scale_inv"]
            elif entries[f"{key}_scale_inv"].itemsize == 1:
                # transformers casts scales to the type that the config names, so bytes would count as integers.
                is_ue8m0 = plan.settings.get("scale_fmt") == "ue8m0"
                entries[f"{key}_scale_inv"] = scales.to(torch.float8_e8m0fnu) if is_ue8m0 else scales
    return entries


def _config_to_write(config: Any, settings: Mapping[str, Any]) -> Any:
    config = copy.deepcopy(config)
    method = settings.get("quant_method", "fp8")
    if method == "fp8" or method != settings_in(config.to_dict()).get("quant_method"):
        for holder in (config.get_text_config(decoder=True), config):
            had_settings = vars(holder).pop("quantization_config", None) is not None
            if settings and (had_settings or holder is config):
                holder.quantization_config = dict(settings)
    return config


def _log(plan: SavePlan) -> None:
    logger = logging.getLogger("gemmsmith")
    if plan.unquantized:
        lines = "\n".join(lines_by_kind(plan.unquantized))
        logger.warning("%s: these FP8 layers are saved unquantised, to be read back rightly:\n%s", CALL, lines)
    if plan.gpu_only:
        lines = "\n".join(lines_by_kind(dict.fromkeys(plan.gpu_only, "transformers needs an FP8 GPU to read it")))
        logger.warning("%s: these FP8 layers are saved as they were loaded:\n%s", CALL, lines)
