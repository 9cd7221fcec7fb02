"""Finds the linear layers of a checkpoint by the names and shapes of its tensors, and loads them as FP8."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.cases import WEIGHT_BLOCK, Pair
from gemmsmith._harness.operations import BLOCK
from gemmsmith.cli.checkpoint import Checkpoint, Stored, damaged, in_layer_order
from gemmsmith.cli.terminal import CommandError, printable
from gemmsmith.nn._summary import lines_by_kind

_DTYPES = {"BF16", "F16", "F32", "F8_E4M3"}
_STACKED_EXPERTS = re.compile(r"(experts|moe)\.(\w+_proj|\w+_linear|w[123])(\.weight)?$")
_TOKEN_TABLES = {"embed_tokens", "wte", "tok_embeddings"}
_LOOKUP_TABLE = re.compile(r"embed(?!_out$)|^(wte|wpe|shared|relative_attention_bias)$")
# Tensors that belong to a weight: its scales, zero points and the like.
_COMPANION = re.compile(r"scale|zero|bias|absmax|amax|quant_(map|state)|g_idx|weight_shape")
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt")  # their Conv1D layers are [K, N]


@dataclass(frozen=True)
class Layer:
    """The first layer of its size in the model."""

    name: str
    tensor: str
    experts: int  # 0, or how many the tensor stacks
    n: int
    k: int
    transposed: bool
    others: tuple[str, ...]  # the other roles that have this size

    @property
    def title(self) -> str:
        title = f"{self.name} (as the output layer)" if _role(self.name) in _TOKEN_TABLES else self.name
        if self.experts:
            title += f" (1 of {self.experts} experts)"
        if not self.others:
            return title
        listed = f"{title}, and {', '.join(self.others)}"
        return listed if len(listed) <= 80 else f"{title}, and {len(self.others)} more"


def distinct_layers(checkpoint: Checkpoint) -> list[Layer]:
    tensors = {
        name.removesuffix(".weight"): name for name, stored in checkpoint.tensors.items() if _is_weight(name, stored)
    }
    shapes = {name: checkpoint.tensors[tensor].shape for name, tensor in tensors.items()}
    matrices = {name: shape[-2:] for name, shape in shapes.items()}
    names = sorted((name for name in matrices if not _LOOKUP_TABLE.search(_role(name))), key=in_layer_order)
    if not names:
        message = (
            f"{printable(checkpoint.name)} has no linear layer that can be read: no matrix named *.weight in BF16, "
            "FP16, FP32 or FP8 E4M3."
        )
        raise CommandError("\n".join([message, *describe_left_out(left_out(checkpoint))]))
    stored_transposed = _transposed_experts(shapes)
    if checkpoint.config.get("model_type") in _STORED_TRANSPOSED:
        stored_transposed |= {name for name in names if _role(name).startswith("c_")}
    names += [name for name in matrices if _is_output_table(checkpoint, name)]

    by_size: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        by_size.setdefault(matrices[name][::-1] if name in stored_transposed else matrices[name], []).append(name)
    layers = []
    for (n, k), (first, *rest) in by_size.items():
        experts = shapes[first][0] if len(shapes[first]) == 3 else 0
        others = tuple(sorted(set(map(_role, rest)) - {_role(first)}))
        layers.append(Layer(first, tensors[first], experts, n, k, first in stored_transposed, others))
    return layers


def left_out(checkpoint: Checkpoint) -> dict[str, str]:
    """The reason for each tensor of two or more dimensions that no row of the benchmark stands for, by its name."""
    reasons = {}
    for tensor in sorted(checkpoint.tensors, key=in_layer_order):
        stored, name = checkpoint.tensors[tensor], tensor.removesuffix(".weight")
        if len(stored.shape) < 2 or _COMPANION.search(_role(tensor)):
            continue
        if stored.dtype not in _DTYPES:
            reasons[tensor] = f"stored as {stored.dtype}, which bench does not read"
        elif _LOOKUP_TABLE.search(_role(name)):
            if not (_is_weight(tensor, stored) and _is_output_table(checkpoint, name)):
                reasons[tensor] = "a lookup table"
        elif not _is_weight(tensor, stored):
            reasons[tensor] = "not a linear layer's weight, by its name and shape"
    return reasons


def describe_left_out(reasons: dict[str, str]) -> list[str]:
    return ["These tensors are left out:", *map(printable, lines_by_kind(reasons))] if reasons else []


def load_weight(checkpoint: Checkpoint, layer: Layer, device: torch.device) -> Pair:
    """The weight in 128x128 blocks, or the first expert's. One that is stored that way keeps its bits."""
    name = layer.tensor
    weight = checkpoint.load(name, 0 if layer.experts else None).to(device)
    if weight.dtype == torch.float8_e4m3fn:
        data, scales = _with_scales(checkpoint, layer, weight)
    else:
        data, scales = gemmsmith.quantize(weight, WEIGHT_BLOCK)
    if not scales.isfinite().all() or data.bfloat16().isnan().any():
        raise damaged(checkpoint.tensors[name].file, f"{name} holds NaN or infinity")
    return (data.T.contiguous(), scales.T.contiguous()) if layer.transposed else (data, scales)


def _role(name: str) -> str:
    return name.rpartition(".")[2]


def _is_output_table(checkpoint: Checkpoint, name: str) -> bool:
    return _role(name) in _TOKEN_TABLES and bool(checkpoint.config.get("tie_word_embeddings", True))


def _is_weight(name: str, stored: Stored) -> bool:
    is_matrix = len(stored.shape) == 2 and name.endswith(".weight")
    is_stack = len(stored.shape) == 3 and _STACKED_EXPERTS.search(name) is not None
    return (is_matrix or is_stack) and min(stored.shape) > 0 and stored.dtype in _DTYPES


def _transposed_experts(shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """Stacks that are [E, K, N]. That shows in a gate_up_proj of [E, H, 2I] beside a down_proj of [E, I, H]."""
    found = set()
    for name, shape in shapes.items():
        if len(shape) == 3 and _role(name) == "gate_up_proj":
            down = name.removesuffix("gate_up_proj") + "down_proj"
            if shapes.get(down) == (shape[0], shape[2] // 2, shape[1]):
                found |= {name, down}
    return found


def _with_scales(checkpoint: Checkpoint, layer: Layer, weight: Tensor) -> Pair:
    # Each multiplies the weight, whatever its name.
    spellings = (f"{layer.tensor}_scale_inv", f"{layer.tensor}_scale", f"{layer.name}.scale")
    name = next((spelling for spelling in spellings if spelling in checkpoint.tensors), None)
    if name is None:
        file = checkpoint.tensors[layer.tensor].file
        missing = printable(_role(spellings[0]))
        raise CommandError(f"{printable(file)}: {printable(layer.name)} is FP8, but has no {missing}.")
    file = checkpoint.tensors[name].file
    whole = checkpoint.load(name)
    stack = [layer.experts] if layer.experts else []
    is_stacked = list(whole.shape[: len(stack)]) == stack
    stored = whole[0] if stack and is_stacked else whole
    blocks = [math.ceil(size / BLOCK) for size in weight.shape]
    by_row = stored.numel() == 1 or stored.shape in ((len(weight),), (len(weight), 1))
    if not is_stacked or not stored.is_floating_point() or not (by_row or list(stored.shape) == blocks):
        raise CommandError(
            f"{printable(file)}: {printable(name)} is {list(whole.shape)} in {checkpoint.tensors[name].dtype}, but a "
            f"weight of {[*stack, *weight.shape]} in 128x128 blocks needs {stack + blocks} in floating point."
        )
    scales = stored.float().to(weight.device)
    if not scales.isfinite().all():
        raise damaged(file, f"{name} holds NaN or infinity")
    if list(scales.shape) == blocks:
        return weight, scales
    return gemmsmith.quantize(weight.float() * scales.reshape(-1, 1), WEIGHT_BLOCK)
