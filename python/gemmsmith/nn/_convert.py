"""Swaps the linear and expert layers of a model for FP8 ones."""

import collections
import fnmatch
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from gemmsmith._ffi.arguments import to_flag, wrong_type
from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize
from gemmsmith.nn._attention import fuse_projections
from gemmsmith.nn._checkpoint import checked_pair
from gemmsmith.nn._eligibility import is_experts, is_plain_swiglu, obstacle, weights_of
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._families import FamilyExperts, TransposedLinear, stores_transposed
from gemmsmith.nn._formats import FP8, Pair
from gemmsmith.nn._kept import KeptLayers
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._mlp import fuse_mlps
from gemmsmith.nn._saving import wrap_save_pretrained
from gemmsmith.nn._summary import lines_by_kind
from gemmsmith.nn._tensor_parallel import is_sharded_linear
from gemmsmith.nn._weight_holder import WeightHolder

_CALL = "nn.convert"
_Model = TypeVar("_Model", bound=Module)

wrap_save_pretrained()  # on import, since layers also enter models by hand and from pickles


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
        heading = f"Layers converted to FP8: {len(self.converted)}. Left alone: {len(self.left_alone)}"
        return "\n".join([heading, *lines_by_kind(self.left_alone)])


def convert(model: _Model, *, skip: Sequence[str] = (), output_layer: bool = False, trainable: bool = False) -> _Model:
    """Replaces the linear layers of `model` by `nn.Linear`, and its stacked experts by `nn.Experts`, in place.

    Weights of 16 or 32 bits are quantised in 128x128 blocks, one layer at a time. Those of an FP8 checkpoint keep their
    bits. `model.conversion_report` then says what was left alone, and why. It is also logged at the level INFO.
    Layers in the model's `modules_to_not_convert` or `_keep_in_fp32_modules` stay as they are. If no layer is
    converted, there is a warning.

    Args:
        model: Any module. It may be on the CPU or on GPUs.
        skip: Patterns such as "model.layers.0" or "*.down_proj", for modules to leave alone with all that they hold.
        output_layer: Also converts a transformers model's output layer, unless it is tied to the token table.
        trainable: Keeps the parameters, and quantises them in each step. Layers that are already sharded need it.

    Returns:
        `model`.

    Raises:
        RuntimeError: An FP8 weight's scales are missing or wrong, or a pattern matches nothing. Nothing was changed.
        TypeError: An argument is not of the type shown.
    """
    if not isinstance(model, Module):
        raise wrong_type(_CALL, "model", model, "a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise RuntimeError(
            f"{_CALL}: model is itself a linear layer, which cannot change in place. Use nn.Linear.from_linear."
        )
    check_options(_CALL, skip, output_layer, trainable)
    check_patterns(_CALL, model, skip)
    kept = KeptLayers(model)
    report = survey(model, kept, skip, output_layer, trainable)
    for name in report.converted:
        _stored_pairs(name, model.get_submodule(name))

    dtype = _dtype_of(model)
    ue8m0 = kept.settings.get("scale_fmt") == "ue8m0"
    # Layers are found by name, so that each old weight is freed as soon as its layer has been replaced.
    for name in report.converted:
        layer = _replacement(name, model.get_submodule(name), trainable, ue8m0, dtype)
        # Without this mark, transformers' init_weights() would overwrite a loaded layer with random values.
        layer.__dict__["_is_hf_initialized"] = getattr(model.get_submodule(name), "_is_hf_initialized", False)
        model.set_submodule(name, layer)
    finish(_CALL, model, report)
    return model


def check_options(call: str, skip: Any, output_layer: object, trainable: object) -> None:
    if not isinstance(skip, tuple | list) or not all(isinstance(pattern, str) for pattern in skip):
        raise wrong_type(call, "skip", skip, "a list of patterns, such as ['*.down_proj']")
    to_flag(call, "output_layer", output_layer)
    to_flag(call, "trainable", trainable)


def check_patterns(call: str, model: Module, skip: Sequence[str]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for pattern in skip:
        if not fnmatch.filter(names, pattern):
            raise RuntimeError(
                f"{call}: {pattern!r} in skip matches no module. Use the names of model.named_modules()."
            )


def finish(call: str, model: Module, report: ConversionReport) -> None:
    """For a model whose new layers have their weights."""
    fuse_mlps(model)
    fuse_projections(model)
    model.__dict__["conversion_report"] = report
    logging.getLogger("gemmsmith").info("%s", report)
    if not report.converted:
        count = sum(isinstance(module, WeightHolder) for module in model.modules())
        already = f" {count} had been converted before." if count else ""
        warnings.warn(f"{call}: no layer was converted.{already}\n{report}", stacklevel=3)


def survey(
    model: Module,
    kept: KeptLayers,
    skip: Sequence[str],
    output_layer: bool,
    trainable: bool,
    stored: Mapping[str, bool] | None = None,
) -> ConversionReport:
    """Chooses the layers to convert. For a model yet to be loaded, `stored` says which weights are quantised."""
    uses = collections.Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    ties = getattr(model, "all_tied_weights_keys", {}) if stored is not None else {}  # they are made after loading
    tied = {*ties, *ties.values()}
    is_from_quantized = stored is not None and any(stored.values())
    find_head: Any = getattr(model, "get_output_embeddings", lambda: None)
    head = find_head()

    def reason_for(name: str, module: Module) -> str | None:
        if any(fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in skip):
            return "it is in skip"
        if reason := obstacle(model, name, trainable):
            return reason
        weights = {f"{name}.{key}": weight for key, weight in weights_of(module).items()}
        if stored is None and not trainable and any(weight.is_meta for weight in weights.values()):
            return "its weight is on the meta device: load it first"
        if any(uses[id(weight)] > 1 or key in tied for key, weight in weights.items()):
            return "its weight is tied to another layer's"
        if stored is not None and not weights.keys() <= stored.keys():
            return "the checkpoint has no weight for it"
        if any(weight.itemsize == 1 if stored is None else stored[key] for key, weight in weights.items()):
            return None
        if module is head:
            reason = "it is the output layer, which FP8 checkpoints keep exact: pass output_layer=True"
            return None if output_layer else reason
        unquantized = "the checkpoint keeps it unquantised" if is_from_quantized else None
        return kept.reason(name, weights_of(module)) or unquantized

    reasons = {name: reason_for(name, module) for name, module in _holders_of_matrices(model)}
    left_alone = {name: reason for name, reason in reasons.items() if reason is not None}
    return ConversionReport(tuple(name for name in reasons if name not in left_alone), left_alone)


def frozen_layer(module: Any, pairs: dict[str, Pair], dtype: torch.dtype) -> WeightHolder:
    """The layer that stands for `module`, with these weights [..., N, K] and its own biases."""
    layer: WeightHolder
    if not is_experts(module):
        kind = TransposedLinear if stores_transposed(module) else Linear
        layer = kind.from_pair(pairs["weight"], module.bias, dtype=dtype)
    elif is_plain_swiglu(module):
        layer = Experts(pairs["gate_up_proj"], pairs["down_proj"], dtype=dtype)
    else:
        layer = FamilyExperts(module, pairs, dtype)
    return layer.train(module.training)


def _holders_of_matrices(model: Module) -> Iterator[tuple[str, Module]]:
    for name, module in model.named_modules(remove_duplicate=False):
        tensors = [*module.parameters(recurse=False), *(b for b in module.buffers(recurse=False) if b.dtype == FP8)]
        has_matrix = any(is_lazy(tensor) or tensor.dim() >= 2 for tensor in tensors)
        if name and has_matrix and not isinstance(module, WeightHolder):
            yield name, module


def _stored_pairs(name: str, module: Module) -> dict[str, Pair]:
    """The weights that transformers' own FP8 layers hold."""
    pairs = {}
    for key, weight in weights_of(module).items():
        if weight.itemsize == 1:
            scales = getattr(module, f"{key}_scale_inv", None)
            if scales is None or scales.is_meta:
                raise RuntimeError(f"{_CALL}: {name}.{key} is FP8, but {name}.{key}_scale_inv is missing. Load both.")
            block = getattr(module, "block_size", None) if weight.dtype == FP8 else None
            pairs[key] = checked_pair(f"{name}.{key}", weight, f"{name}.{key}_scale_inv", scales, _CALL, block)
            if key == "weight" and scales.shape == pairs[key][1].shape:
                pairs[key] = pairs[key][0], scales.detach()  # the layer saves them in the dtype that they come in
    return pairs


def _replacement(name: str, module: Any, trainable: bool, ue8m0: bool, model_dtype: torch.dtype) -> Module:
    weights, pairs = weights_of(module), _stored_pairs(name, module)
    was_quantized = bool(pairs)
    if trainable and not was_quantized:
        return _trainable_layer(module)
    dtype = model_dtype if was_quantized else next(iter(weights.values())).dtype
    for key in weights.keys() - pairs.keys():
        weight = weights[key].detach()
        pairs[key] = quantize(weight.mT if stores_transposed(module) else weight, WEIGHT_BLOCK, ue8m0=ue8m0)
    layer = frozen_layer(module, {key: pairs[key] for key in weights}, dtype)
    layer._loaded_in_fp8 = was_quantized
    return layer


def _trainable_layer(module: Any) -> Module:
    if is_sharded_linear(module):
        module.__class__ = Linear  # in place, since the hooks that shard its input, and FSDP, hold this very module
        return module  # type: ignore[no-any-return]
    if is_experts(module):
        return Experts(module.gate_up_proj, module.down_proj).train(module.training)
    if not stores_transposed(module):
        return Linear.from_linear(module, trainable=True)
    layer = TransposedLinear(module.weight.shape[0], module.weight.shape[1], bias=False, device="meta")
    module.weight.data, module.weight.grad = module.weight.data.mT.contiguous(), None  # an optimiser may hold it
    layer.weight, layer.bias = module.weight, module.bias
    return layer.train(module.training)


def _dtype_of(model: Module) -> torch.dtype:
    """The dtype that the model computes in, for which the weights of an FP8 checkpoint stand."""
    dtypes = (tensor.dtype for name, tensor in model.named_parameters() if "scale" not in name.rpartition(".")[2])
    return next((dtype for dtype in dtypes if dtype in (torch.bfloat16, torch.float16, torch.float32)), torch.bfloat16)
