"""Loads a transformers model straight into our layers."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemmsmith._ffi.arguments import to_flag, wrong_type
from gemmsmith.nn._convert import check_options
from gemmsmith.nn._files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    CheckpointError,
    files_in,
    has_byte_order_mark,
    read_json,
    require_index_for_transformers,
)
from gemmsmith.nn._published import refuse_lacking_settings, settings_in

CALL = "nn.from_pretrained"

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SHARDING = "sharded layers cannot be frozen. Load with trainable=True, and shard the model afterwards"
_REFUSED_OPTIONS = {
    "quantization_config": "the checkpoint's own format is used. Leave it out",
    "gguf_file": "only safetensors files are read. Leave it out",
    "state_dict": "only files are read. Use nn.load_checkpoint",
    **dict.fromkeys(("distributed_config", "tp_plan", "tp_size"), _SHARDING),
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    model_class: Any = None,
    skip: Sequence[str] = (),
    output_layer: bool = False,
    trainable: bool = False,
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Loads a transformers model with `nn.Linear` and `nn.Experts` for its layers, as `convert` would leave it.

    An unquantised checkpoint is quantised one weight at a time. A quantised one keeps its bits, and the layers that its
    makers left unquantised stay so. `model.conversion_report` says what was left alone, and why.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder, with safetensors weights.
        model_class: A model class of transformers, or an auto class. By default the one that the config names.
        skip: As for `convert`, like `output_layer` and `trainable`. Quantised weights of such layers are dequantised.
        trust_remote_code: Lets transformers run the Python files that come with the model.
        options: For transformers' `from_pretrained`, such as `device_map`, `dtype` or `revision`.

    Raises:
        RuntimeError: A file, a tensor or a scale is missing or wrong, or is in a format that gemmsmith lacks.
        OSError: transformers did not find the model.
        TypeError: An argument is not of the type shown.
    """
    if not isinstance(name_or_folder, str | os.PathLike):
        raise wrong_type(CALL, "name_or_folder", name_or_folder, "a name on the Hugging Face hub, or a path")
    if model_class is not None and not hasattr(model_class, "from_pretrained"):
        raise wrong_type(CALL, "model_class", model_class, "a class such as transformers.AutoModelForCausalLM")
    check_options(CALL, skip, output_layer, trainable)
    to_flag(CALL, "trust_remote_code", trust_remote_code)
    for option, reason in _REFUSED_OPTIONS.items():
        if options.get(option) is not None:
            raise RuntimeError(f"{CALL}: {option} was given, but {reason}.")

    from gemmsmith.nn._quantizer import GemmsmithConfig, refuse_missing  # imports transformers

    name = os.path.expanduser(name_or_folder)  # noqa: PTH111 (a Path would drop the ./ that marks a folder)
    try:
        folder = Path(name, options.get("subfolder", ""))
        if folder.is_file() or (name.startswith((".", "/")) and not folder.exists()):
            raise CheckpointError(f"{folder} is not a folder. Name the one that holds {CONFIG} and the weights.")
        if variant := options.get("variant"):
            require_index_for_transformers(folder / INDEX.replace(".json", f".{variant}.json"))
        elif folder.is_dir() and files_in(folder) != [folder / WEIGHTS]:  # which names a missing shard and a tensor
            require_index_for_transformers(folder / INDEX)
        config, published, options = read_config(name, trust_remote_code, options)
        refuse_lacking_settings(published, folder / CONFIG)
        settings = GemmsmithConfig(
            published=published, skip=tuple(skip), output_layer=output_layer, trainable=trainable
        )
        settings.ignore_mismatched_sizes = options.get("ignore_mismatched_sizes", False)
        options |= {"config": config, "quantization_config": settings, "use_safetensors": True}
        wants_info = options.pop("output_loading_info", False)
        model, info = (model_class or class_for(config)).from_pretrained(
            name, trust_remote_code=trust_remote_code, output_loading_info=True, **options
        )
        refuse_missing(model, info["missing_keys"], folder)
        return (model, info) if wants_info else model
    except CheckpointError as error:
        raise CheckpointError(f"{CALL}: {error}") from None


def read_config(name: str, trust_remote_code: bool, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The config, the `quantization_config` taken out of it, which would choose another quantiser, and the rest."""
    import transformers

    options = dict(options)
    # A config would take these for its own, and a model that has several configs would then miss them.
    kept: dict[str, Any] = {key: options.pop(key) for key in ("dtype", "torch_dtype") if key in options}
    kept |= {key: options[key] for key in _HUB_OPTIONS if key in options}
    file = Path(name, options.get("subfolder", ""), CONFIG)
    config = copy.deepcopy(options.pop("config", None))
    if not isinstance(config, transformers.PretrainedConfig):
        contents = read_json(file) if config is None and file.parent.is_dir() else {}
        if "model_type" in contents and has_byte_order_mark(file):
            config_class = type(transformers.AutoConfig.for_model(contents["model_type"]))
            config, options = config_class.from_dict(contents, return_unused_kwargs=True, **options)
        else:
            config, options = transformers.AutoConfig.from_pretrained(
                config or name, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **options
            )
        options.pop("name_or_path", None)
    if has_byte_order_mark(generation := file.with_name("generation_config.json")):  # it would be passed over silently
        options.setdefault("generation_config", transformers.GenerationConfig.from_dict(read_json(generation)))
    published = settings_in(config.to_dict())
    for holder in (config, config.get_text_config(decoder=True)):
        vars(holder).pop("quantization_config", None)
    return config, published, options | kept


def class_for(config: Any) -> Any:
    import transformers

    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    is_for_it = isinstance(named, type) and getattr(named, "config_class", None) is type(config)
    return named if is_for_it else transformers.AutoModelForCausalLM
