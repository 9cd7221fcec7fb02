"""Finds the linear layers of a checkpoint by the names and shapes of its tensors, and loads them as FP8."""

import re
from dataclasses import dataclass

import torch

import gemmsmith
from gemmsmith._harness.cases import WEIGHT_BLOCK, Pair
from gemmsmith.cli.checkpoint import Checkpoint, faults_reported
from gemmsmith.cli.terminal import CommandError, printable
from gemmsmith.nn._files import damaged, in_layer_order
from gemmsmith.nn._formats import block_of, format_name, values_of
from gemmsmith.nn._published import StoredWeight
from gemmsmith.nn._summary import lines_by_kind

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_STACKED_EXPERTS = re.compile(r"(experts|moe)\.(\w+_proj|\w+_linear|w[123])(\.weight)?$")
_TOKEN_TABLES = {"embed_tokens", "wte", "tok_embeddings"}
_LOOKUP_TABLE = re.compile(r"embed(?!_out$)|^(wte|wpe|shared|relative_attention_bias)$")
_STORED_TRANSPOSED = ("gpt2", "openai-gpt", "imagegpt")  # their Conv1D layers are [K, N]


@dataclass(frozen=True)
class Layer:
    """The first layer of its size in the model."""

    name: str
    weight: StoredWeight
    experts: int  # 0, or how many the tensor stacks
    n: int
    k: int
    transposed: bool
    others: tuple[str, ...]  # the other roles that have this size
    stored_as: str = ""  # its format, if that is quantised and not the one that runs

    @property
    def title(self) -> str:
        title = f"{self.name} (as the output layer)" if _role(self.name) in _TOKEN_TABLES else self.name
        if self.experts:
            title += f" (1 of {self.experts} experts)"
        if self.stored_as:
            title += f" ({self.stored_as}, quantised again)"
        if not self.others:
            return title
        listed = f"{title}, and {', '.join(self.others)}"
        return listed if len(listed) <= 80 else f"{title}, and {len(self.others)} more"


def distinct_layers(checkpoint: Checkpoint) -> list[Layer]:
    published = checkpoint.published
    weights = {
        name.removesuffix(".weight"): weight
        for name, weight in published.weights.items()
        if _is_weight(checkpoint, weight)
    }
    shapes = {name: tuple(published.shape(weight)) for name, weight in weights.items()}
    matrices = {name: shape[-2:] for name, shape in shapes.items()}
    names = sorted((name for name in matrices if not _LOOKUP_TABLE.search(_role(name))), key=in_layer_order)
    if not names:
        message = (
            f"{printable(checkpoint.name)} has no linear layer that can be read: no matrix named *.weight in BF16, "
            "FP16, FP32, FP8 E4M3 or MXFP4."
        )
        raise CommandError("\n".join([message, *describe_left_out(left_out(checkpoint))]))
    stored_transposed = _transposed_experts(shapes)
    if checkpoint.config.get("model_type") in _STORED_TRANSPOSED:
        stored_transposed |= {name for name in names if _role(name).startswith("c_")}
    names += [name for name in matrices if _is_output_table(checkpoint, name)]

    by_size: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        by_size.setdefault(matrices[name][::-1] if name in stored_transposed else matrices[name], []).append(name)
    with faults_reported():  # only one weight of each size is read, but all the headers are at hand
        pairs = {
            name: published.pair(weights[name], published.tensors, is_transposed=name in stored_transposed)
            for name in names
            if weights[name].is_quantized
        }
    layers = []
    for (n, k), (first, *rest) in by_size.items():
        experts = shapes[first][0] if len(shapes[first]) == 3 else 0
        others = tuple(sorted(set(map(_role, rest)) - {_role(first)}))
        stored_as = format_name(pairs[first]) if first in pairs and block_of(pairs[first]) != WEIGHT_BLOCK else ""
        layers.append(Layer(first, weights[first], experts, n, k, first in stored_transposed, others, stored_as))
    return layers


def left_out(checkpoint: Checkpoint) -> dict[str, str]:
    """The reason for each tensor of two or more dimensions that no row of the benchmark stands for, by its name."""
    reasons = {}
    for tensor in sorted(checkpoint.published.weights, key=in_layer_order):
        weight, name = checkpoint.published.weights[tensor], tensor.removesuffix(".weight")
        if checkpoint.shards.tensors[weight.data].dim() < 2 or re.search("bias|scale", _role(tensor)):
            continue
        if _LOOKUP_TABLE.search(_role(name)):
            if not (_is_weight(checkpoint, weight) and _is_output_table(checkpoint, name)):
                reasons[weight.data] = "a lookup table"
        elif not _is_weight(checkpoint, weight):
            reasons[weight.data] = "not a linear layer's weight, by its name, shape and dtype"
    return reasons


def describe_left_out(reasons: dict[str, str]) -> list[str]:
    return ["These tensors are left out:", *map(printable, lines_by_kind(reasons))] if reasons else []


def load_weight(checkpoint: Checkpoint, layer: Layer, device: torch.device) -> Pair:
    """The weight in 128x128 blocks, or the first expert's. One that is stored that way keeps its bits."""
    stored, shards = layer.weight, checkpoint.shards
    with faults_reported():
        # Scales that all the experts share have no dimension for them.
        stacked = [key for key in stored.keys if shards.tensors[key].shape[:1] == (layer.experts,)]
        tensors = shards.load(stacked, device, slice(1)) | shards.load(set(stored.keys).difference(stacked), device)
        if stored.is_quantized:
            pair = checkpoint.published.pair(stored, tensors, is_transposed=layer.transposed)
            data, scales = pair if block_of(pair) == WEIGHT_BLOCK else gemmsmith.quantize(values_of(pair), WEIGHT_BLOCK)
        else:
            values = tensors[stored.data]
            data, scales = gemmsmith.quantize(values.mT if layer.transposed else values, WEIGHT_BLOCK)
        if not scales.isfinite().all() or data.bfloat16().isnan().any():
            raise damaged(shards.files[stored.data], f"{stored.data} holds NaN or infinity")
    return (data[0], scales[0]) if layer.experts else (data, scales)


def _role(name: str) -> str:
    return name.rpartition(".")[2]


def _is_output_table(checkpoint: Checkpoint, name: str) -> bool:
    return _role(name) in _TOKEN_TABLES and bool(checkpoint.config.get("tie_word_embeddings", True))


def _is_weight(checkpoint: Checkpoint, weight: StoredWeight) -> bool:
    shape = checkpoint.published.shape(weight)
    is_matrix = len(shape) == 2 and weight.name.endswith(".weight")
    is_stack = len(shape) == 3 and _STACKED_EXPERTS.search(weight.name) is not None
    is_read = weight.is_quantized or checkpoint.shards.tensors[weight.data].dtype in _DTYPES
    return (is_matrix or is_stack) and min(shape) > 0 and is_read


def _transposed_experts(shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """Stacks that are [E, K, N]. That shows in a gate_up_proj of [E, H, 2I] beside a down_proj of [E, I, H]."""
    found = set()
    for name, shape in shapes.items():
        if len(shape) == 3 and _role(name) == "gate_up_proj":
            down = name.removesuffix("gate_up_proj") + "down_proj"
            if shapes.get(down) == (shape[0], shape[2] // 2, shape[1]):
                found |= {name, down}
    return found
