"""Whole layers as cases for `bench`: `linear`, `mlp` and `moe`, on BF16 tokens and FP8 weights in 128x128 blocks."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import WEIGHT_BLOCK, Baseline, Case, Pair, RandomData
from gemmsmith._harness.messages import CommandError
from gemmsmith._harness.shapes import Shape
from gemmsmith._harness.timing import MAX_COPIES, Operands, rotating_copies
from gemmsmith._ops.gate_slopes import Gate

TOLERANCE_GATED = 5e-2  # the reference does not round the activation's result to FP8, which moves it by 2.7%
_MAX_EXPERTS = 8192
_BIASES = ("gate_up_bias", "down_bias")


@dataclass(frozen=True)
class WholeLayer:
    """One call. With an activation, N is the intermediate size and K the hidden size."""

    function: str
    shape: Shape
    experts: int = 1
    top_k: int = 1
    gate: Gate = field(default_factory=Gate)
    has_biases: bool = False

    def __post_init__(self) -> None:
        if self.experts > _MAX_EXPERTS:
            raise CommandError(f"moe takes at most {_MAX_EXPERTS} experts, and not {self.experts}. Choose fewer.")
        if not 1 <= self.top_k <= self.experts:
            raise CommandError(f"Top-k is {self.top_k}. It must be from 1 to the number of experts, {self.experts}.")

    def weight_shapes(self) -> dict[str, tuple[int, int]]:
        _, n, k = self.shape
        if self.function == "linear":
            return {"weight": (n, k)}
        return {"w_gate_up": (n if self.gate.activation == "relu2" else 2 * n, k), "w_down": (k, n)}

    def weight_count(self) -> int:
        """Of one expert."""
        return sum(rows * columns for rows, columns in self.weight_shapes().values())

    def footprint(self) -> int:
        """About the most memory that building, checking and timing the case holds at once, in bytes."""
        m, n, k = self.shape
        return (4 * self.experts + 24) * self.weight_count() + 40 * m * (self.top_k * (n + k) + self.experts)

    def case(self, device: torch.device) -> Case:
        return {"linear": _linear, "mlp": _mlp, "moe": _moe}[self.function](self, RandomData(device, fp8=True))


def _operands(layer: WholeLayer, data: RandomData) -> Operands:
    """The tokens, and a stack of each weight and bias. Weights keep a row's variance, so that a clamp rarely acts."""
    operands = {"x": data.addend((layer.shape.m, layer.shape.k)).bfloat16()}
    for name, shape in layer.weight_shapes().items():
        pairs = [data.operand(shape, WEIGHT_BLOCK).pair() for _ in range(layer.experts)]
        operands[name], scales = (torch.stack(parts) for parts in zip(*pairs, strict=True))
        operands[f"{name}_scales"] = scales / shape[1] ** 0.5
        if layer.has_biases:
            operands[f"{name.removeprefix('w_')}_bias"] = data.addend((layer.experts, shape[0])).bfloat16()
    return operands


def _pair(o: Operands, name: str, expert: Any = 0) -> Pair:
    return o[name][expert], o[f"{name}_scales"][expert]


def _values(o: Operands, name: str, expert: int = 0) -> Tensor:
    return gemmsmith.dequantize(_pair(o, name, expert), WEIGHT_BLOCK)


def _rounded(x: Tensor) -> Tensor:
    return gemmsmith.dequantize(gemmsmith.quantize(x))


def _expected(layer: WholeLayer, o: Operands, x: Tensor, expert: int = 0) -> Tensor:
    gate_up_bias, down_bias = (o[name][expert] if name in o else 0 for name in _BIASES)
    h = layer.gate.value_and_slopes(_rounded(x) @ _values(o, "w_gate_up", expert).T + gate_up_bias)[0]
    return h @ _values(o, "w_down", expert).T + down_bias


def _case(layer: WholeLayer, operands: Operands, call: Any, error: Any, experts_read: int = 1, **others: Any) -> Case:
    m, n, k = layer.shape
    is_linear = layer.function == "linear"
    return Case(
        operation=layer.function,
        operands=operands,
        call=lambda o: o.update(d=call(o)),
        error=error,
        tolerance=cases.TOLERANCE_16_BIT if is_linear else TOLERANCE_GATED,
        flops=2 * m * layer.top_k * layer.weight_count(),
        bytes=experts_read * layer.weight_count() + 2 * m * (k + (n if is_linear else k)),
        arithmetic="FP8",
        **others,
    )


def _in_bf16(layer: WholeLayer, operands: Operands, call: Any) -> Baseline:
    weights = {name: _values(operands, name).bfloat16() for name in layer.weight_shapes()}
    return Baseline("PyTorch", "BF16", call, same_result=False, operands={"x": operands["x"], **weights})


def _linear(layer: WholeLayer, data: RandomData) -> Case:
    operands = _operands(layer, data)
    return _case(
        layer,
        operands,
        lambda o: gemmsmith.linear(o["x"], _pair(o, "weight")),
        lambda o: cases.gemm_error(o["d"], _rounded(o["x"]), _values(o, "weight")),
        baselines=(_in_bf16(layer, operands, lambda o: o["x"] @ o["weight"].T),),
    )


def _mlp(layer: WholeLayer, data: RandomData) -> Case:
    operands = _operands(layer, data)

    def call(o: Operands) -> Tensor:
        options: Any = layer.gate._asdict() | {name: o[name][0] for name in _BIASES if name in o}
        return gemmsmith.mlp(o["x"], _pair(o, "w_gate_up"), _pair(o, "w_down"), **options)

    def in_pytorch(o: Operands) -> Tensor:
        """With the two kernels of SwiGLU, whatever the activation."""
        parts = layer.gate.parts(o["x"] @ o["w_gate_up"].T)
        return (torch.nn.functional.silu(parts[0]) * parts[-1]) @ o["w_down"].T

    def error(o: Operands) -> float:
        return cases.relative_error([(o["d"], _expected(layer, o, o["x"]))])

    return _case(layer, operands, call, error, baselines=(_in_bf16(layer, operands, in_pytorch),))


def _moe(layer: WholeLayer, data: RandomData) -> Case:
    """Each token picks its experts at random. They are renumbered so that those in use come first."""
    logits, choices = data.addend((layer.shape.m, layer.experts)).topk(layer.top_k)
    used, topk_idx = choices.unique(return_inverse=True)
    operands = _operands(layer, data) | {"topk_idx": topk_idx.int(), "topk_weights": logits.softmax(1)}

    def call(o: Operands) -> Tensor:
        weights = ((o[name], o[f"{name}_scales"]) for name in layer.weight_shapes())
        options: Any = layer.gate._asdict() | {name: o[name] for name in _BIASES if name in o}
        return gemmsmith.moe(o["x"], next(weights), next(weights), o["topk_idx"], o["topk_weights"], **options)

    def error(o: Operands) -> float:
        expected = torch.zeros_like(o["x"], dtype=torch.float32)
        for expert in range(len(used)):
            tokens, slots = (o["topk_idx"] == expert).nonzero(as_tuple=True)
            expected[tokens] += o["topk_weights"][tokens, slots, None] * _expected(layer, o, o["x"][tokens], expert)
        return cases.relative_error([(o["d"], expected)])

    def copies(o: Operands) -> list[Operands]:
        """Few tokens read few experts, which would stay in L2. So successive calls also move on to other experts."""
        stacks = rotating_copies(o)
        turns = min(layer.experts // len(used), MAX_COPIES // len(stacks)) if topk_idx.is_cuda else 1
        return [each | {"topk_idx": each["topk_idx"] + turn * len(used)} for turn in range(turns) for each in stacks]

    return _case(layer, operands, call, error, len(used), baselines=(), copies=copies)
