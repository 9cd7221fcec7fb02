"""The work that `bench` measures. Each dense operation has a function here that describes it as a `Case`."""

# Parts of PyTorch have no types.
# mypy: allow-untyped-calls

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness.operations import BLOCK, MX_BLOCK, Product
from gemmsmith._harness.shapes import Shape
from gemmsmith._harness.timing import Call, Operands
from gemmsmith._ops.quantize import with_aligned_columns

Pair = tuple[Tensor, Tensor]  # FP8 data and its scales

ROW_BLOCK = (1, BLOCK)
WEIGHT_BLOCK = (BLOCK, BLOCK)
MX_ROW_BLOCK = (1, MX_BLOCK)
MXFP4_RECIPES: dict[str, Any] = {"recipe_a": ROW_BLOCK, "recipe_b": MX_ROW_BLOCK}
TOLERANCE_16_BIT = 4e-3
TOLERANCE_32_BIT = 1e-3
_PIECE_ELEMENTS = 1 << 26  # of the reference, at a time
_LARGEST_FP64_PRODUCT = 1 << 31  # M * N * K. Most cards are slow in FP64


@dataclass(frozen=True)
class Baseline:
    """Another way to do a case, as a rule another library's."""

    library: str
    form: str
    call: Call
    same_result: bool = True  # False when it does less work than the case asks, and so cannot be checked
    operands: Operands | None = None  # if it does not use those of the case

    @property
    def name(self) -> str:
        return f"{self.library} {self.form}"


@dataclass(frozen=True)
class Case:
    operation: str
    operands: Operands  # with the output full of NaN, unless the product is added to it
    call: Call
    error: Callable[[Operands], float]  # of operands that a call has been run on
    tolerance: float
    flops: int
    bytes: int  # the least that must cross the memory bus
    arithmetic: str  # a key of PEAK_CASES
    baselines: tuple[Baseline, ...]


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
    """Bell-shaped values, the same in every run."""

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


def fp8_dense(a: Pair, b: Pair) -> Case:
    """`fp8_gemm_nt` into BF16, with `a` in 1x128 blocks and `b` in 128x128 blocks."""
    (m, k), n = a[0].shape, b[0].shape[0]
    device = a[0].device
    operands = {  # cuBLAS reads scales in no other layout
        "a": a[0],
        "a_scales": with_aligned_columns(a[1]),
        "b": b[0],
        "b_scales": with_aligned_columns(b[1].T).T,
        "d": torch.full((m, n), math.nan, dtype=torch.bfloat16, device=device),
    }
    return Case(
        operation="fp8_gemm_nt",
        operands=operands,
        call=lambda o: gemmsmith.fp8_gemm_nt((o["a"], o["a_scales"]), (o["b"], o["b_scales"]), o["d"]),
        error=lambda o: product_error(o["d"], gemmsmith.dequantize(a), gemmsmith.dequantize(b, WEIGHT_BLOCK)),
        tolerance=TOLERANCE_16_BIT,
        flops=2 * m * n * k,
        bytes=m * k + n * k + 2 * m * n,
        arithmetic="FP8",
        baselines=_cublas_fp8(device)
        if device.type == "cuda"
        else _pytorch_fp32(Operand(*a, ROW_BLOCK), Operand(*b, WEIGHT_BLOCK)),
    )


def random_fp8_dense(shape: Shape, device: torch.device, weight: Pair | None = None) -> Case:
    """Bell-shaped activations against `weight`, or against bell-shaped weights."""
    data = RandomData(device, fp8=True)
    a = data.operand((shape.m, shape.k))
    return fp8_dense(a.pair(), weight or data.operand((shape.n, shape.k), WEIGHT_BLOCK).pair())


def mxfp4_dense(shape: Shape, device: torch.device) -> Case:
    """FP8 activations against MXFP4 weights with packed scales."""
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b = data.operand((m, k)), data.mxfp4((n, k))
    d = torch.full((m, n), math.nan, dtype=torch.bfloat16, device=device)
    return Case(
        operation="fp8_fp4_gemm_nt",
        operands={**a.named("a"), **b.named("b"), "d": d},
        call=lambda o: gemmsmith.fp8_fp4_gemm_nt(
            (o["a"], o["a_scales"]), (o["b"], o["b_scales"]), o["d"], **MXFP4_RECIPES
        ),
        error=lambda o: product_error(o["d"], a.values(), b.values()),
        tolerance=TOLERANCE_16_BIT,
        flops=2 * m * n * k,
        bytes=m * k + b.nbytes() + d.nbytes,
        arithmetic="FP8",
        baselines=(with_fp8_weights(random_fp8_dense(shape, device)),)
        if device.type == "cuda"
        else _pytorch_fp32(a, b),
    )


def with_fp8_weights(case: Case) -> Baseline:
    """Our own FP8 product of the same sizes, as the baseline of one with MXFP4 weights."""
    return Baseline("gemmsmith", "FP8", case.call, same_result=False, operands=case.operands)


def bf16_dense(shape: Shape, device: torch.device) -> Case:
    m, n, k = shape
    data = RandomData(device, fp8=False)
    a, b = data.operand((m, k)), data.operand((n, k))
    cublas = Baseline("cuBLAS", "BF16", lambda o: torch.mm(o["a"], o["b"].T, out=o["d"]))
    return Case(
        operation="bf16_gemm_nt",
        operands={"a": a.data, "b": b.data, "d": torch.full((m, n), math.nan, dtype=torch.bfloat16, device=device)},
        call=lambda o: gemmsmith.bf16_gemm_nt(o["a"], o["b"], o["d"]),
        error=lambda o: product_error(o["d"], a.values(), b.values()),
        tolerance=TOLERANCE_16_BIT,
        flops=2 * m * n * k,
        bytes=2 * (m * k + n * k + m * n),
        arithmetic="BF16",
        baselines=(cublas,) if device.type == "cuda" else _pytorch_fp32(a, b),
    )


def weight_gradient(shape: Shape, device: torch.device) -> Case:
    """`fp8_gemm_nt` added to an FP32 output, with both operands in 1x128 blocks."""
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b, c = data.operand((m, k)), data.operand((n, k)), data.addend((m, n))
    a_scales, b_scales = (with_aligned_columns(operand.pair()[1]) for operand in (a, b))
    if device.type == "cuda":  # PyTorch cannot have cuBLAS add an FP8 product to its output
        baselines = tuple(replace(baseline, same_result=False) for baseline in _cublas_fp8(device))
    else:
        baselines = _pytorch_fp32(a, b, adds=True)
    return Case(
        operation="fp8_gemm_nt",
        operands={"a": a.data, "a_scales": a_scales, "b": b.data, "b_scales": b_scales, "d": c},
        call=lambda o: gemmsmith.fp8_gemm_nt(
            (o["a"], o["a_scales"]), (o["b"], o["b_scales"]), o["d"], o["d"], (1, 1, BLOCK)
        ),
        error=lambda o: product_error(o["d"] - c, a.values(), b.values()),
        tolerance=TOLERANCE_32_BIT,
        flops=2 * m * n * k,
        bytes=m * k + n * k + 2 * c.nbytes,
        arithmetic="FP8",
        baselines=baselines,
    )


def footprint(product: Product) -> int:
    """About the most memory that building, checking and timing the case holds at once, in bytes."""
    m, n, k = product.extents()
    if product.operation.gradient:
        return 16 * (m + n) * k + 20 * product.groups * m * n
    rows = product.groups * m if product.operation.family == "masked" else m
    return (32 if product.operation.fp4 else 16) * (rows + product.groups * n) * k + 6 * rows * n


def _peak_shape(device: torch.device) -> Shape:
    # 8448 is 33 tiles of 256, which makes whole waves on 132 SMs.
    return Shape(4096, 8448, 8192) if device.type == "cuda" else Shape(1024, 1024, 1024)


# For each kind of arithmetic, a case on which the baselines reach their best rate.
PEAK_CASES: dict[str, Callable[[torch.device], Case]] = {
    "FP8": lambda device: random_fp8_dense(_peak_shape(device), device),
    "BF16": lambda device: bf16_dense(_peak_shape(device), device),
}


def product_error(result: Tensor, a: Tensor, b: Tensor) -> float:
    """The relative error of `result` against a @ b.T, which is made in FP64 unless it is large."""
    if result.numel() * a.shape[1] <= _LARGEST_FP64_PRODUCT:
        return relative_error([(result, a.double() @ b.double().T)])
    rows = max(1, _PIECE_ELEMENTS // result.shape[1])
    pieces = zip(result.split(rows), a.split(rows), strict=True)
    return relative_error((result_piece, a_piece @ b.T) for result_piece, a_piece in pieces)


def relative_error(pieces: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The relative Frobenius error over pairs of a result and its reference. It is infinite if one holds NaN."""
    wrong = whole = 0.0
    for result, expected in pieces:
        wrong = math.hypot(wrong, torch.linalg.vector_norm(result - expected, dtype=torch.float64).item())
        whole = math.hypot(whole, torch.linalg.vector_norm(expected, dtype=torch.float64).item())
    if wrong == 0:
        return 0.0
    return wrong / whole if whole > 0 and math.isfinite(wrong) else math.inf


def _cublas_fp8(device: torch.device) -> tuple[Baseline, ...]:
    unit = torch.ones((), device=device)

    def block_scaled(o: Operands) -> Tensor:
        return torch._scaled_mm(o["a"], o["b"].T, o["a_scales"], o["b_scales"].T, out_dtype=o["d"].dtype, out=o["d"])

    def per_tensor(o: Operands) -> Tensor:
        return torch._scaled_mm(o["a"], o["b"].T, unit, unit, out_dtype=o["d"].dtype, use_fast_accum=True, out=o["d"])

    return (
        Baseline("cuBLAS", "block-scaled", block_scaled),
        Baseline("cuBLAS", "per-tensor", per_tensor, same_result=False),
    )


def _pytorch_fp32(a: Operand, b: Operand, *, adds: bool = False) -> tuple[Baseline, ...]:
    left, right = a.values(), b.values()
    return (Baseline("PyTorch", "FP32", lambda o: (o["d"].add_ if adds else o["d"].copy_)(left @ right.T)),)
