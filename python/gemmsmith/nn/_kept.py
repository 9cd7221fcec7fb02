"""The layers that a transformers model's config or class excludes from quantisation."""

import fnmatch
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from torch.nn import Module

from gemmsmith.nn._save_names import CheckpointNames

# As transformers, vLLM, compressed-tensors and bitsandbytes call the list in a `quantization_config`.
EXCLUSION_FIELDS = ("modules_to_not_convert", "ignored_layers", "ignore", "llm_int8_skip_modules")

_FP32_FIELDS = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")


def quantization_settings(module: Module) -> dict[str, Any]:
    """A copy of the `quantization_config` in the module's own config, or in that of its language model."""
    config: Any = getattr(module, "config", None)
    if not hasattr(config, "get_text_config"):
        return {}
    for holder in (config, config.get_text_config(decoder=True)):
        if given := getattr(holder, "quantization_config", None):
            return dict(given if isinstance(given, Mapping) else given.to_dict())
    return {}


def _published_settings(whole: Any) -> dict[str, Any]:
    """The `quantization_config` of the checkpoint that a model came from. transformers drops it when it dequantises."""
    if not getattr(getattr(whole, "config", None), "name_or_path", None):
        return {}
    try:
        published, _ = whole.config.get_config_dict(whole.config.name_or_path, local_files_only=True)
    except OSError:  # the checkpoint is no longer there
        return {}
    return dict(published.get("quantization_config") or {})


def exclusions_in(settings: Mapping[str, Any]) -> list[str]:
    return [entry for field in EXCLUSION_FIELDS for entry in settings.get(field) or ()]


def fp32_patterns(holders: Iterable[object]) -> set[str]:
    return {entry for holder in holders for field in _FP32_FIELDS for entry in getattr(holder, field, None) or ()}


def is_kept_in_fp32(key: str, patterns: Iterable[str]) -> bool:
    """transformers looks for each pattern anywhere in a parameter's name."""
    return any(re.search(pattern.replace("*", ".*"), key) for pattern in patterns)


class KeptLayers:
    """The exclusion lists for `model`, which may hold a transformers model or be a part of one, such as its blocks."""

    def __init__(self, model: Module) -> None:
        modules = list(model.modules())
        wholes = {name: module for name, module in model.named_modules() if hasattr(type(module), "base_model_prefix")}
        self.settings = next(filter(None, map(quantization_settings, modules)), {})
        self._fp32 = fp32_patterns(modules if wholes else [*modules, *_model_classes_beside(modules)])

        found = ((name, quantization_settings(whole) or _published_settings(whole)) for name, whole in wholes.items())
        root, root_settings = next((item for item in found if item[1]), (None, {}))
        entries = exclusions_in(self.settings or root_settings)
        self._root = f"{root}." if root else ""
        if root is None:  # `model` is a part with an unknown path, so try each entry without its leading names
            starts = [entry[dot.end() :] for entry in entries for dot in re.finditer(r"\.(?=\w|\*\.)", entry)]
        else:
            names = CheckpointNames(wholes[root])
            entries += [name for entry in entries for name in names.as_read(entry)]
            starts = [entry.removeprefix(f"{wholes[root].base_model_prefix}.") for entry in entries]
        self._ends = tuple(entries)
        self._starts = re.compile("|".join(map(_as_regex, {*entries, *starts})) or "(?!)")
        # With no config to read, a layer that was loaded unquantised beside FP8 layers must have been excluded.
        self._keeps_all = not self.settings and any(type(module).__name__ == "FP8Linear" for module in modules)

    def reason(self, name: str, weights: Iterable[str]) -> str | None:
        """Why the unquantised layer `name`, with weights of these names, is to stay so. None if it need not."""
        if any(is_kept_in_fp32(f"{name}.{weight}", self._fp32) for weight in weights):
            return "its makers keep it exact, in _keep_in_fp32_modules"
        if self._keeps_all or self._starts.match(name.removeprefix(self._root)) or name.endswith(self._ends):
            return "its makers keep it exact, in modules_to_not_convert"
        return None


def _as_regex(entry: str) -> str:
    """An entry is a regular expression for a module and all that it holds. Some checkpoints have globs instead."""
    pattern = rf"(?:{entry.removeprefix('re:')})(?:$|(?=\.)|(?<=\.))"
    try:
        re.compile(pattern)
    except re.error:
        return f"{fnmatch.translate(entry)}|{fnmatch.translate(entry + '.*')}"
    return pattern


def _model_classes_beside(modules: Iterable[Module]) -> list[type]:
    """transformers defines a family's blocks and its whole models in one file."""
    files = {type(module).__module__ for module in modules}
    members = [
        member
        for file in files
        if file.startswith("transformers.models.")
        for member in vars(sys.modules[file]).values()
    ]
    return [member for member in members if isinstance(member, type) and member.__module__ in files]
