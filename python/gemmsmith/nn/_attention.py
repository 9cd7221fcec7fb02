"""Runs the query, key and value projections of a converted transformers model as one GEMM, in decoding."""

# mypy: allow-untyped-calls

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ops.linear import linear
from gemmsmith._ops.split_mlp import joined
from gemmsmith._torch.eager import is_watched
from gemmsmith.nn._fused import BUFFERS, FusedModule, is_fusable, is_wrapped, make_adjacent

_LAYER_NAMES = ("q_proj", "k_proj", "v_proj")
# What is saved is the latency of two small GEMMs: 9.5 us a layer for Qwen3-8B on an H200, with 1 or 16 rows. Beside
# many rows that is little, and the results would keep each other alive.
_MOST_ROWS = 128
# Their `forward` calls each projection once, on its input as it came, and does not need a contiguous result. Unlike
# an MLP, an attention module cannot be run on samples to find that out.
FAMILIES = (
    *("Gemma", "Gemma2", "Gemma3", "Glm4", "Glm4Moe", "GptOss", "Granite", "Llama", "Ministral", "Mistral"),
    *("Mixtral", "Olmo2", "Olmo3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe", "SmolLM3"),
)
_CLASS_NAMES = {f"{family}Attention" for family in FAMILIES}


def fuse_projections(model: Module) -> None:
    """Fuses each attention module of those families whose three projections are frozen."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__ not in _CLASS_NAMES or not kind.__module__.startswith("transformers.models."):
            continue
        is_own_forward = kind.forward.__module__ == kind.__module__ and "forward" not in vars(module)
        with torch.no_grad():  # a bias may ask for a gradient, as it does by default
            if is_own_forward and not isinstance(module, FusedModule) and _fusable_layers(module):
                _FusedAttention.adopt(module, _LAYER_NAMES)


def _fusable_layers(module: Module) -> list[Any]:
    layers: list[Any] = [module._modules.get(name) for name in _LAYER_NAMES]
    are_fusable = all(map(is_fusable, layers)) and len({layer._parameters["bias"] is None for layer in layers}) == 1
    return layers if are_fusable else []


class _FusedAttention(FusedModule):
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        x = arguments[0] if arguments else keywords.get("hidden_states")
        if torch.compiler.is_compiling() or (results := self._projections_of(x)) is None:
            return super().forward(*arguments, **keywords)
        # For this call, an attribute hides each layer. It hands any other input, as another thread's, to the layer.
        for name, result in zip(_LAYER_NAMES, results, strict=True):
            vars(self)[name] = functools.partial(_project, self._modules[name], x, result)
        try:
            return super().forward(*arguments, **keywords)
        finally:
            for name in _LAYER_NAMES:
                vars(self).pop(name, None)

    def _projections_of(self, x: Any) -> tuple[Tensor, ...] | None:
        """Views of one GEMM's result, or None if the layers must run themselves."""
        if type(x) is not Tensor or is_watched() or not self._is_plain_inference(x):
            return None
        layers = _fusable_layers(self)
        if not layers or any(layer.training or is_wrapped(layer) for layer in layers):
            return None
        if x.dim() == 0 or x.numel() > _MOST_ROWS * x.shape[-1]:
            return None
        data, scales = (joined(*(layer._buffers[name] for layer in layers)) for name in BUFFERS)
        if data is None or scales is None:
            return None
        biases = [layer._parameters["bias"] for layer in layers]
        result = linear(x, (data, scales), None if biases[0] is None else torch.cat(biases))
        return result.split_with_sizes([len(layer._buffers["weight"]) for layer in layers], -1)

    def _make_adjacent(self) -> None:
        with torch.no_grad():
            if layers := _fusable_layers(self):
                make_adjacent(layers)


def _project(layer: Any, known: object, result: Tensor, x: Tensor) -> Any:
    return result if x is known else layer(x)
