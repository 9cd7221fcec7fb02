"""Loads a checkpoint into a whole model, or leaves the model as it was."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from gemmsmith._arguments import check_flag, wrong_type
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._linear import Linear

_CALL = "nn.load_checkpoint"


def load_checkpoint(model: Module, state_dict: Mapping[str, Any], *, strict: bool = True, assign: bool = False) -> Any:
    """`model.load_state_dict`, but a bad FP8 tensor or scale is refused before the first layer is changed."""
    if not isinstance(model, Module):
        raise wrong_type(_CALL, "model", model, "a torch.nn.Module")
    if not isinstance(state_dict, Mapping):
        raise wrong_type(_CALL, "state_dict", state_dict, "a dict of tensors by their names")
    check_flag(_CALL, "strict", strict)
    check_flag(_CALL, "assign", assign)
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(module, Linear | Experts):
            module._checked_entries(state_dict, prefix)
        else:
            _refuse_fp8_for_plain_parameters(module, state_dict, prefix)
    return model.load_state_dict(state_dict, strict=strict, assign=assign)


def _refuse_fp8_for_plain_parameters(module: Module, entries: Mapping[str, Any], prefix: str) -> None:
    """PyTorch would cast the data and drop its scales, which leaves the weight thousands of times too large."""
    for key, parameter in module.named_parameters(recurse=False):
        entry = entries.get(prefix + key)
        if _is_fp8(entry) and not _is_fp8(parameter):
            raise RuntimeError(
                f"{_CALL}: {prefix}{key} is FP8, but its layer is a {type(module).__name__} in {parameter.dtype}, "
                "which has no scales. Convert that layer first, or dequantise the tensor."
            )


def _is_fp8(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize == 1
