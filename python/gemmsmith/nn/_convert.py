"""Swaps the linear and expert layers of a model for FP8 ones."""

import collections
import fnmatch
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

import gemmsmith
from gemmsmith._arguments import check_flag, wrong_type
from gemmsmith._quantize import WEIGHT_BLOCK
from gemmsmith.nn._checkpoint import checked_scales
from gemmsmith.nn._eligibility import FP8, is_experts, obstacle, weights_of
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._saving import describe_in_config, save_scales_with_experts

_CALL = "nn.convert"
_Model = TypeVar("_Model", bound=Module)


@dataclass(frozen=True)
class ConversionReport:
    """What `convert` did. As text, it has one line for all the layers that differ only in their numbers.

    Attributes:
        converted: The names of the layers that were replaced.
        left_alone: The reason for each other module that holds a matrix, by its name.
    """

    converted: tuple[str, ...]
    left_alone: dict[str, str]

    def __str__(self) -> str:
        kinds = collections.Counter((re.sub(r"\b\d+\b", "*", name), why) for name, why in self.left_alone.items())
        lines = [f"  {name}{f' ({count})' if count > 1 else ''}: {why}" for (name, why), count in kinds.items()]
        return "\n".join(
            [f"Layers converted to FP8: {len(self.converted)}. Left alone: {len(self.left_alone)}", *lines]
        )


def convert(model: _Model, *, skip: Sequence[str] = (), output_layer: bool = False, trainable: bool = False) -> _Model:
    """Replaces the linear layers of `model` by `nn.Linear`, and its stacked experts by `nn.Experts`, in place.

    Weights of 16 or 32 bits are quantised in 128x128 blocks, one layer at a time. Those of an FP8 checkpoint keep their
    bits. `model.conversion_report` then says what was left alone, and why. It is also logged at the level INFO.

    Args:
        model: Any module. It may be on the CPU or on GPUs.
        skip: Patterns such as "model.layers.0" or "*.down_proj", for modules to leave alone with all that they hold.
        output_layer: Also converts a transformers model's output layer, unless it is tied to the token table.
        trainable: Keeps the parameters, and quantises them in each step. Stacked experts are then left alone.

    Returns:
        `model`.

    Raises:
        RuntimeError: An FP8 weight's scales are missing or wrong, or a pattern matches nothing. Nothing was changed.
        TypeError: An argument is not of the type shown.
    """
    _check_arguments(model, skip, output_layer, trainable)
    report = _survey(model, skip, output_layer, trainable)
    for name in report.converted:
        _check_stored_scales(name, model.get_submodule(name))

    # Layers are found by name, so that each old weight is freed as soon as its layer has been replaced.
    for name in report.converted:
        model.set_submodule(name, _replacement(model.get_submodule(name), trainable))
    if report.converted and not trainable:
        describe_in_config(model, _unquantized(model))
        save_scales_with_experts(model)
    model.__dict__["conversion_report"] = report
    logging.getLogger("gemmsmith").info("%s", report)
    return model


def _check_arguments(model: object, skip: Any, output_layer: object, trainable: object) -> None:
    if not isinstance(model, Module):
        raise wrong_type(_CALL, "model", model, "a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise RuntimeError(
            f"{_CALL}: model is itself a linear layer, which cannot change in place. Use nn.Linear.from_linear."
        )
    if not isinstance(skip, tuple | list) or not all(isinstance(pattern, str) for pattern in skip):
        raise wrong_type(_CALL, "skip", skip, "a list of patterns, such as ['*.down_proj']")
    check_flag(_CALL, "output_layer", output_layer)
    check_flag(_CALL, "trainable", trainable)
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for pattern in skip:
        if not fnmatch.filter(names, pattern):
            raise RuntimeError(
                f"{_CALL}: {pattern!r} in skip matches no module. Use the names of model.named_modules()."
            )


def _holders_of_matrices(model: Module) -> Iterator[tuple[str, Module]]:
    for name, module in model.named_modules(remove_duplicate=False):
        tensors = [*module.parameters(recurse=False), *(b for b in module.buffers(recurse=False) if b.dtype == FP8)]
        has_matrix = any(is_lazy(tensor) or tensor.dim() >= 2 for tensor in tensors)
        if name and has_matrix and not isinstance(module, Linear | Experts):
            yield name, module


def _unquantized(model: Module) -> list[str]:
    """A layer of an FP8 checkpoint that was left alone is not among these, and a trainable `Linear` is."""
    plain = [
        name
        for name, module in _holders_of_matrices(model)
        if all(p.dtype != FP8 for p in module.parameters(recurse=False))
    ]
    return plain + [name for name, module in model.named_modules() if isinstance(module, Linear) and not module.frozen]


def _survey(model: Module, skip: Sequence[str], output_layer: bool, trainable: bool) -> ConversionReport:
    uses = collections.Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    find_head: Any = getattr(model, "get_output_embeddings", lambda: None)
    head = find_head()

    def reason_for(name: str, module: Module) -> str | None:
        if any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in skip):
            return "it is in skip"
        if reason := obstacle(model, name, trainable):
            return reason
        weights = weights_of(module).values()
        if any(uses[id(weight)] > 1 for weight in weights):
            return "its weight is tied to another layer's"
        if module is head and not output_layer and all(weight.dtype != FP8 for weight in weights):
            return "it is the output layer, which FP8 checkpoints keep exact: pass output_layer=True"
        return None

    reasons = {name: reason_for(name, module) for name, module in _holders_of_matrices(model)}
    left_alone = {name: reason for name, reason in reasons.items() if reason is not None}
    return ConversionReport(tuple(name for name in reasons if name not in left_alone), left_alone)


def _check_stored_scales(name: str, module: Module) -> None:
    for key, weight in weights_of(module).items():
        if weight.dtype == FP8:
            scales = getattr(module, f"{key}_scale_inv", None)
            if scales is None or scales.is_meta:
                raise RuntimeError(f"{_CALL}: {name}.{key} is FP8, but {name}.{key}_scale_inv is missing. Load both.")
            checked_scales(f"{name}.{key}", weight, f"{name}.{key}_scale_inv", scales, _CALL)


def _pair(module: Module, key: str) -> tuple[Tensor, Tensor]:
    weight = getattr(module, key).detach()
    if weight.dtype == FP8:
        return weight, getattr(module, f"{key}_scale_inv").detach()
    return gemmsmith.quantize(weight, WEIGHT_BLOCK)


def _replacement(module: Any, trainable: bool) -> Module:
    layer: Module
    if is_experts(module):
        layer = Experts(_pair(module, "gate_up_proj"), _pair(module, "down_proj"))
    elif module.weight.dtype == FP8:
        layer = Linear.from_pair(_pair(module, "weight"), module.bias)
    else:
        layer = Linear.from_linear(module, trainable=trainable)
    return layer.train(module.training)
