"""Finds the linear layers of a checkpoint by the names and shapes of its tensors, and loads them as FP8."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

import gemmsmith
from gemmsmith.cli.cases import WEIGHT_BLOCK, Pair
from gemmsmith.cli.checkpoint import Checkpoint, damaged, in_layer_order
from gemmsmith.cli.operations import BLOCK
from gemmsmith.cli.terminal import CommandError, printable

_DTYPES = {"BF16", "F16", "F32", "F8_E4M3"}
_SCALE_SUFFIXES = (".weight_scale_inv", ".weight_scale", ".scale")  # each multiplies the weight, whatever its name
_TOKEN_TABLES = {"embed_tokens", "wte", "tok_embeddings"}
_LOOKUP_TABLE = re.compile(r"embed(?!_out$)|^(wte|wpe|shared|relative_attention_bias)$")
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt")  # their Conv1D layers are [K, N]


@dataclass(frozen=True)
class Layer:
    """The first layer of its size in the model."""

    name: str
    n: int
    k: int
    transposed: bool
    others: tuple[str, ...]  # the other roles that have this size

    @property
    def title(self) -> str:
        title = f"{self.name} (as the output layer)" if _role(self.name) in _TOKEN_TABLES else self.name
        if not self.others:
            return title
        listed = f"{title}, and {', '.join(self.others)}"
        return listed if len(listed) <= 80 else f"{title}, and {len(self.others)} more"


def distinct_layers(checkpoint: Checkpoint) -> list[Layer]:
    matrices = {
        name.removesuffix(".weight"): stored.shape
        for name, stored in checkpoint.tensors.items()
        if name.endswith(".weight") and len(stored.shape) == 2 and min(stored.shape) > 0 and stored.dtype in _DTYPES
    }
    names = sorted((name for name in matrices if not _LOOKUP_TABLE.search(_role(name))), key=in_layer_order)
    if not names:
        raise CommandError(
            f"{printable(checkpoint.name)} has no linear layer that can be read: no matrix named *.weight in BF16, "
            "FP16, FP32 or FP8 E4M3."
        )
    stored_transposed = set()
    if checkpoint.config.get("model_type") in _STORED_TRANSPOSED:
        stored_transposed = {name for name in names if _role(name).startswith("c_")}
    if checkpoint.config.get("tie_word_embeddings", True):
        names += [name for name in matrices if _role(name) in _TOKEN_TABLES]

    by_size: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        by_size.setdefault(matrices[name][::-1] if name in stored_transposed else matrices[name], []).append(name)
    return [
        Layer(first, n, k, first in stored_transposed, tuple(sorted(set(map(_role, rest)) - {_role(first)})))
        for (n, k), (first, *rest) in by_size.items()
    ]


def load_weight(checkpoint: Checkpoint, layer: Layer, device: torch.device) -> Pair:
    """The weight in 128x128 blocks. One that is stored that way keeps its bits."""
    name = f"{layer.name}.weight"
    weight = checkpoint.load(name).to(device)
    if weight.dtype == torch.float8_e4m3fn:
        data, scales = _with_scales(checkpoint, layer, weight)
    else:
        data, scales = gemmsmith.quantize(weight, WEIGHT_BLOCK)
    if not scales.isfinite().all() or data.bfloat16().isnan().any():
        raise damaged(checkpoint.tensors[name].file, f"{name} holds NaN or infinity")
    return (data.T.contiguous(), scales.T.contiguous()) if layer.transposed else (data, scales)


def _role(name: str) -> str:
    return name.rpartition(".")[2]


def _with_scales(checkpoint: Checkpoint, layer: Layer, weight: Tensor) -> Pair:
    name = next((layer.name + s for s in _SCALE_SUFFIXES if layer.name + s in checkpoint.tensors), None)
    if name is None:
        file = checkpoint.tensors[f"{layer.name}.weight"].file
        raise CommandError(f"{printable(file)}: {printable(layer.name)} is FP8, but has no weight_scale_inv.")
    file = checkpoint.tensors[name].file
    stored = checkpoint.load(name)
    blocks = [math.ceil(size / BLOCK) for size in weight.shape]
    by_row = stored.numel() == 1 or stored.shape in ((len(weight),), (len(weight), 1))
    if not stored.is_floating_point() or not (by_row or list(stored.shape) == blocks):
        raise CommandError(
            f"{printable(file)}: {printable(name)} is {list(stored.shape)} in {checkpoint.tensors[name].dtype}, but a "
            f"weight of {list(weight.shape)} in 128x128 blocks needs {blocks} in floating point."
        )
    scales = stored.float().to(weight.device)
    if not scales.isfinite().all():
        raise damaged(file, f"{name} holds NaN or infinity")
    if list(scales.shape) == blocks:
        return weight, scales
    return gemmsmith.quantize(weight.float() * scales.reshape(-1, 1), WEIGHT_BLOCK)
