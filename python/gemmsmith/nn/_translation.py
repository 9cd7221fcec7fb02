"""Turns a checkpoint as it is published into the state dict of a model that is already built."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gemmsmith.nn._checkpoint import SCALE_NAMES
from gemmsmith.nn._eligibility import is_experts, is_linear, weights_of
from gemmsmith.nn._families import stores_transposed
from gemmsmith.nn._formats import transposed
from gemmsmith.nn._published import Published
from gemmsmith.nn._routes import Route, Routes
from gemmsmith.nn._weight_holder import WeightHolder


def as_state_dict(call: str, model: Module, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Keys that lead nowhere are passed on, for `load_state_dict` to report."""
    expected, owners = _unquantized(model)
    published = Published(tensors, origin=call, own=expected)
    published.refuse_lacking_formats()
    # Some renamings would also change a name that is already the model's.
    conversions = [] if published.weights.keys() - published.calibration <= expected.keys() else _conversions_of(model)
    turned = {key for key, module in owners.items() if stores_transposed(module)}
    routes = Routes(published, model, expected, turned, conversions)

    taken = {*routes.calibration, *(key for route in routes.values() for key in route.keys)}
    entries = {key: tensor for key, tensor in tensors.items() if key not in taken}
    for route in routes.values():
        if _is_ready(route, owners, expected):
            (weight,) = route.weights
            layer = route.target.removesuffix("weight")
            entries[route.target] = tensors[weight.data]
            entries |= {layer + key.rpartition(".")[2]: tensors[key] for key in weight.scales}
            continue
        for name, result in routes.assemble(route, tensors).items():
            if not isinstance(result, tuple):
                entries[name] = result
            elif isinstance(owners.get(name), WeightHolder):
                entries[name], entries[f"{name}_scale_inv"] = transposed(result) if name in turned else result
            elif name in owners:
                raise RuntimeError(
                    f"{call}: {name} is {'FP8' if result[0].is_floating_point() else 'MXFP4'}, but its layer is a "
                    f"{type(owners[name]).__name__} in {expected[name].dtype}, which has no scales. Convert that layer "
                    "first, or dequantise the tensor."
                )
            else:  # there is no quantised form of its layer
                entries[name] = routes.unquantized(name, result)
    for copy, original in getattr(model, "all_tied_weights_keys", {}).items():  # `save_pretrained` writes only one
        if original in entries and expected.get(copy) is expected.get(original):
            entries.setdefault(copy, entries[original])
    return entries


def _is_ready(route: Route, owners: Mapping[str, Module], expected: Mapping[str, Tensor]) -> bool:
    """Whether it needs at most a new name. A linear layer reads its own two spellings, and saves as it was loaded."""
    if not route.is_direct or len(route.weights) > 1:
        return False
    (weight,) = route.weights
    if not weight.is_quantized:
        return route.target not in owners or expected[route.target].dim() == 2
    return (
        isinstance(owners.get(route.target), WeightHolder)
        and expected[route.target].dim() == 2
        and weight.data == weight.name
        and not weight.zero_points
        and all(key.rpartition(".")[2] in SCALE_NAMES for key in weight.scales)
    )


def _unquantized(model: Module) -> tuple[dict[str, Tensor], dict[str, Module]]:
    """The model's tensors as they would be with no quantised layer, and the layer of each linear or expert weight."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    expected: dict[str, Tensor] = {name: tensor for name, tensor in named if not is_lazy(tensor)}
    owners: dict[str, Module] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        if isinstance(module, WeightHolder):
            for short in module._WEIGHTS:
                weight = getattr(module, short)
                stand_in = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
                if module._holds(short) or module._is_transposed:
                    expected[prefix + short] = stand_in.mT if module._is_transposed else stand_in
                expected.pop(f"{prefix}{short}_scale_inv", None)
                owners[prefix + short] = module
        elif is_linear(module) or is_experts(module):
            owners |= {prefix + short: module for short in weights_of(module)}
    return expected, owners


def _conversions_of(model: Module) -> list[Any]:
    modeling = sys.modules.get("transformers.modeling_utils")
    find = getattr(modeling, "get_model_conversion_mapping", None)  # it came with transformers 5
    return list(find(model)) if find and modeling and isinstance(model, modeling.PreTrainedModel) else []
