"""Has transformers' `save_pretrained` write a converted model as an FP8 checkpoint."""

from collections.abc import Sequence
from typing import Any

from gemmsmith._quantize import WEIGHT_BLOCK
from gemmsmith.nn._experts import EXPERT_WEIGHTS, Experts


def describe_in_config(model: Any, unquantized: Sequence[str]) -> None:
    """Without this, transformers would save the model as an ordinary one, and later load its data with no scales."""
    config: Any = getattr(model, "config", None)
    if not hasattr(config, "save_pretrained"):
        return
    if getattr(config, "quantization_config", None) is None:
        config.quantization_config = {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(WEIGHT_BLOCK),
        }
    given = config.quantization_config
    fields = given if isinstance(given, dict) else vars(given)
    if fields.get("quant_method") == "fp8":
        fields["modules_to_not_convert"] = list(unquantized)


def save_scales_with_experts(model: Any) -> None:
    """transformers saves stacked experts one by one, but would leave their scales stacked, where no reader looks."""
    stacks = [module for module in model.modules() if isinstance(module, Experts)]
    if not stacks or not hasattr(model, "save_pretrained"):
        return
    conversions = _conversions_of(model)
    splits = [conversion for conversion in conversions if _splits(conversion, EXPERT_WEIGHTS)]
    scale_names = tuple(f"{name}_scale_inv" for name in EXPERT_WEIGHTS)
    if not splits or any(_splits(conversion, scale_names) for conversion in conversions):
        return
    if any(stack.intermediate_dim % WEIGHT_BLOCK[0] for stack in stacks):
        # Gate and up then share a block, so the data must stay stacked too.
        model._weight_conversions = [conversion for conversion in conversions if conversion not in splits]
    else:
        model._weight_conversions = [*conversions, *map(_for_scales, splits)]


def _conversions_of(model: Any) -> list[Any]:
    """The renamings and mergers that loading applies, and that saving undoes."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    try:
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:  # before transformers 5, which saves tensors as they are
        return []
    # As in saving: a model that was never loaded had no prefix removed, and so gets none back.
    usual = get_model_conversion_mapping(model, add_legacy=False)
    return [conversion for conversion in usual if type(conversion).__name__ != "PrefixChange"]


def _splits(conversion: Any, names: tuple[str, ...]) -> bool:
    return hasattr(conversion, "operations") and all(target.endswith(names) for target in conversion.target_patterns)


def _for_scales(split: Any) -> Any:
    sources = [f"{pattern}_scale_inv" for pattern in split.source_patterns]
    targets = [f"{pattern}_scale_inv" for pattern in split.target_patterns]
    twin = type(split)(source_patterns=sources, target_patterns=targets, operations=list(split.operations))
    for name in ("scope_prefix", "base_model_prefix"):  # only in later versions
        if hasattr(split, name):
            setattr(twin, name, getattr(split, name))
    return twin
