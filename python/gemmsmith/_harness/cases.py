"""The work that `bench` measures. Each dense operation has a function here that describes it as a `Case`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.operations import BLOCK, MX_BLOCK, Gemm
from gemmsmith._harness.shapes import Shape
from gemmsmith._harness.timing import Call, Operands, rotating_copies
from gemmsmith._ops.quantize import with_aligned_columns

Pair = tuple[Tensor, Tensor]  # FP8 data and its scales

ROW_BLOCK = (1, BLOCK)
WEIGHT_BLOCK = (BLOCK, BLOCK)
MX_ROW_BLOCK = (1, MX_BLOCK)
MXFP4_RECIPES: dict[str, Any] = {"recipe_a": ROW_BLOCK, "recipe_b": MX_ROW_BLOCK}
TOLERANCE_16_BIT = 4e-3
TOLERANCE_32_BIT = 1e-3
_CHUNK_ELEMENTS = 1 << 26  # of the reference result that are computed at a time
_LARGEST_FP64_GEMM = 1 << 31  # M * N * K. Most GPUs are slow in FP64


@dataclass(frozen=True)
class Baseline:
    """Another way to compute a case, usually with another library."""

    library: str
    form: str
    call: Call
    same_result: bool = True  # False when it does less work than the case asks, and so cannot be checked
    operands: Operands | None = None  # if it does not use those of the case

    @property
    def name(self) -> str:
        return f"{self.library} {self.form}"


Baselines = tuple[Baseline, ...]


@dataclass(frozen=True)
class Case:
    operation: str
    operands: Operands  # with the output full of NaN, unless the GEMM is added to it
    call: Call
    error: Callable[[Operands], float]  # the relative error, given operands that `call` has run on
    tolerance: float
    flops: int
    bytes: int  # the least that must cross the memory bus
    arithmetic: str  # a key of PEAK_CASES
    baselines: Baselines
    copies: Callable[[Operands], list[Operands]] = rotating_copies  # the operands of the calls that are timed


@dataclass(frozen=True)
class Operand:
    """BF16 data, or FP8 or FP4 data with a scale for each block."""

    data: Tensor
    scales: Tensor | None
    block: tuple[int, int]

    def pair(self) -> Pair:
        assert self.scales is not None
        return self.data, self.scales

    def values(self) -> Tensor:
        return self.data.float() if self.scales is None else gemmsmith.dequantize(self.pair(), self.block)

    def nbytes(self) -> int:
        """Scales count only in the MX formats, where they are a noticeable share."""
        return self.data.nbytes + (self.pair()[1].nbytes if self.block == MX_ROW_BLOCK else 0)

    def part(self, data_index: Any, scales_index: Any) -> "Operand":
        return Operand(self.data[data_index], None if self.scales is None else self.scales[scales_index], self.block)

    def named(self, name: str) -> Operands:
        """Scales for each row are stored column by column, as the kernels that quantise activations write them."""
        if self.scales is None:
            return {name: self.data}
        scales = self.scales.mT.contiguous().mT if self.block == ROW_BLOCK else self.scales
        return {name: self.data, f"{name}_scales": scales}


class RandomData:
    """Normally distributed values, the same in every run."""

    def __init__(self, device: torch.device, fp8: bool) -> None:
        self._device = device
        self._fp8 = fp8
        self._generator = torch.Generator(device).manual_seed(0)

    def operand(self, shape: tuple[int, ...], block: tuple[int, int] = ROW_BLOCK) -> Operand:
        values = torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.bfloat16)
        return Operand(*gemmsmith.quantize(values, block), block) if self._fp8 else Operand(values, None, block)

    def mxfp4(self, shape: tuple[int, ...]) -> Operand:
        values = torch.randn(shape, generator=self._generator, device=self._device, dtype=torch.bfloat16)
        pair = gemmsmith.quantize(values, MX_ROW_BLOCK, ue8m0=True, fp4=True, packed_scales=True)
        return Operand(*pair, MX_ROW_BLOCK)

    def addend(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)


def nan_output(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def argument(operands: Operands, name: str) -> Tensor | Pair:
    """The named operand as a GEMM takes it: with its scales, if it has any."""
    scales = operands.get(f"{name}_scales")
    return operands[name] if scales is None else (operands[name], scales)


def _dense(
    function: str, a: Operand, b: Operand, inputs: Operands, on_gpu: Callable[[], Baselines], c: Tensor | None = None
) -> Case:
    """A dense GEMM into BF16, or added to `c`. `inputs` has `a` and `b` as stored, and `on_gpu` makes the baselines."""
    (m, k), n, device = a.data.shape, b.data.shape[0], a.data.device
    d = nan_output(device, m, n) if c is None else c
    recipes = MXFP4_RECIPES if b.block == MX_ROW_BLOCK else {}

    def call(o: Operands) -> None:
        addend_and_recipe = () if c is None else (o["d"], (1, 1, BLOCK))
        getattr(gemmsmith, function)(argument(o, "a"), argument(o, "b"), o["d"], *addend_and_recipe, **recipes)

    return Case(
        operation=function,
        operands={**inputs, "d": d},
        call=call,
        error=lambda o: gemm_error(o["d"] if c is None else o["d"] - c, a.values(), b.values()),
        tolerance=TOLERANCE_16_BIT if c is None else TOLERANCE_32_BIT,
        flops=2 * m * n * k,
        bytes=a.nbytes() + b.nbytes() + d.nbytes * (1 if c is None else 2),
        arithmetic="BF16" if a.scales is None else "FP8",
        baselines=on_gpu() if device.type == "cuda" else _pytorch_fp32(a, b, adds=c is not None),
    )


def fp8_dense(a: Pair, b: Pair) -> Case:
    """`fp8_gemm_nt` into BF16, with `a` in 1x128 blocks and `b` in 128x128 blocks."""
    # cuBLAS reads scales in no other layout.
    inputs = {"a": a[0], "a_scales": with_aligned_columns(a[1]), "b": b[0], "b_scales": with_aligned_columns(b[1].T).T}
    left, right = Operand(*a, ROW_BLOCK), Operand(*b, WEIGHT_BLOCK)
    return _dense("fp8_gemm_nt", left, right, inputs, lambda: _cublas_fp8(a[0].device))


def random_fp8_dense(shape: Shape, device: torch.device, weight: Pair | None = None) -> Case:
    """Normally distributed activations against `weight`, or against normally distributed weights."""
    data = RandomData(device, fp8=True)
    a = data.operand((shape.m, shape.k))
    return fp8_dense(a.pair(), weight or data.operand((shape.n, shape.k), WEIGHT_BLOCK).pair())


def mxfp4_dense(shape: Shape, device: torch.device) -> Case:
    """FP8 activations against MXFP4 weights with packed scales."""
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b = data.operand((m, k)), data.mxfp4((n, k))
    inputs = a.named("a") | b.named("b")
    return _dense("fp8_fp4_gemm_nt", a, b, inputs, lambda: (with_fp8_weights(random_fp8_dense(shape, device)),))


def with_fp8_weights(case: Case) -> Baseline:
    """Our own FP8 GEMM of the same sizes, as the baseline of one with MXFP4 weights."""
    return Baseline("gemmsmith", "FP8", case.call, same_result=False, operands=case.operands)


def bf16_dense(shape: Shape, device: torch.device) -> Case:
    m, n, k = shape
    data = RandomData(device, fp8=False)
    a, b = data.operand((m, k)), data.operand((n, k))
    cublas = Baseline("cuBLAS", "BF16", lambda o: torch.mm(o["a"], o["b"].T, out=o["d"]))
    return _dense("bf16_gemm_nt", a, b, {"a": a.data, "b": b.data}, lambda: (cublas,))


def weight_gradient(shape: Shape, device: torch.device) -> Case:
    """`fp8_gemm_nt` added to an FP32 output, with both operands in 1x128 blocks."""
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b, c = data.operand((m, k)), data.operand((n, k)), data.addend((m, n))
    a_scales, b_scales = (with_aligned_columns(operand.pair()[1]) for operand in (a, b))
    inputs = {"a": a.data, "a_scales": a_scales, "b": b.data, "b_scales": b_scales}
    # PyTorch cannot have cuBLAS add an FP8 GEMM to its output.
    return _dense(
        "fp8_gemm_nt", a, b, inputs, lambda: tuple(replace(each, same_result=False) for each in _cublas_fp8(device)), c
    )


def footprint(gemm: Gemm) -> int:
    """About the most memory that building, checking and timing the case holds at once, in bytes."""
    m, n, k = gemm.extents()
    if gemm.operation.gradient:
        return 16 * (m + n) * k + 20 * gemm.groups * m * n
    rows = gemm.groups * m if gemm.operation.family == "masked" else m
    return (32 if gemm.operation.fp4 else 16) * (rows + gemm.groups * n) * k + 6 * rows * n


def _peak_shape(device: torch.device) -> Shape:
    # 8448 is 33 tiles of 256, which makes whole waves on 132 SMs.
    return Shape(4096, 8448, 8192) if device.type == "cuda" else Shape(1024, 1024, 1024)


# For each kind of arithmetic, a case on which the baselines reach their best rate.
PEAK_CASES: dict[str, Callable[[torch.device], Case]] = {
    "FP8": lambda device: random_fp8_dense(_peak_shape(device), device),
    "BF16": lambda device: bf16_dense(_peak_shape(device), device),
}


def gemm_error(result: Tensor, a: Tensor, b: Tensor) -> float:
    """The relative error of `result` against a @ b.T, which is made in FP64 unless it is large."""
    if result.numel() * a.shape[1] <= _LARGEST_FP64_GEMM:
        return relative_error([(result, a.double() @ b.double().T)])
    rows = max(1, _CHUNK_ELEMENTS // result.shape[1])
    chunks = zip(result.split(rows), a.split(rows), strict=True)
    return relative_error((result_chunk, a_chunk @ b.T) for result_chunk, a_chunk in chunks)


def relative_error(chunks: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The relative Frobenius error over pairs of a result and its reference. It is infinite if one holds NaN."""
    wrong = whole = 0.0
    for result, expected in chunks:
        wrong = math.hypot(wrong, torch.linalg.vector_norm(result - expected, dtype=torch.float64).item())
        whole = math.hypot(whole, torch.linalg.vector_norm(expected, dtype=torch.float64).item())
    if wrong == 0:
        return 0.0
    return wrong / whole if whole > 0 and math.isfinite(wrong) else math.inf


def _cublas_fp8(device: torch.device) -> Baselines:
    unit = torch.ones((), device=device)

    def block_scaled(o: Operands) -> Tensor:
        return torch._scaled_mm(o["a"], o["b"].T, o["a_scales"], o["b_scales"].T, out_dtype=o["d"].dtype, out=o["d"])

    def per_tensor(o: Operands) -> Tensor:
        return torch._scaled_mm(o["a"], o["b"].T, unit, unit, out_dtype=o["d"].dtype, use_fast_accum=True, out=o["d"])

    return (
        Baseline("cuBLAS", "block-scaled", block_scaled),
        Baseline("cuBLAS", "per-tensor", per_tensor, same_result=False),
    )


def _pytorch_fp32(a: Operand, b: Operand, *, adds: bool) -> Baselines:
    left, right = a.values(), b.values()
    return (Baseline("PyTorch", "FP32", lambda o: (o["d"].add_ if adds else o["d"].copy_)(left @ right.T)),)
