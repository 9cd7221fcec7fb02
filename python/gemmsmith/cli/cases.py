"""The work that `bench` measures. Each operation has a function here that describes it as a `Case`."""

# Parts of PyTorch have no types.
# mypy: allow-untyped-calls

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

import gemmsmith
from gemmsmith.cli.shapes import Shape
from gemmsmith.cli.timing import Call, Operands

Pair = tuple[Tensor, Tensor]  # FP8 data and its scales

BLOCK = 128
WEIGHT_BLOCK = (BLOCK, BLOCK)
_TOLERANCE_16_BIT = 4e-3
_PIECE_ELEMENTS = 1 << 26  # of the reference, at a time


@dataclass(frozen=True)
class Baseline:
    """Another library's way to do a case."""

    library: str
    form: str
    call: Call
    same_result: bool = True  # False when it does less work than the case asks, and so cannot be checked

    @property
    def name(self) -> str:
        return f"{self.library} {self.form}"


@dataclass(frozen=True)
class Case:
    operation: str
    operands: Operands  # with the outputs full of NaN
    call: Call
    error: Callable[[Operands], float]  # of operands that a call has been run on
    tolerance: float
    flops: int
    bytes: int  # the least that must cross the memory bus
    arithmetic: str  # a key of PEAK_CASES
    baselines: tuple[Baseline, ...]


def fp8_dense(a: Pair, b: Pair) -> Case:
    """`fp8_gemm_nt` into BF16, with `a` in 1x128 blocks and `b` in 128x128 blocks."""
    (m, k), n = a[0].shape, b[0].shape[0]
    device = a[0].device
    operands = {
        "a": a[0],
        "a_scales": _with_padded_rows(a[1].T).T,
        "b": b[0],
        "b_scales": _with_padded_rows(b[1]),
        "d": torch.full((m, n), math.nan, dtype=torch.bfloat16, device=device),
    }
    return Case(
        operation="fp8_gemm_nt",
        operands=operands,
        call=lambda o: gemmsmith.fp8_gemm_nt((o["a"], o["a_scales"]), (o["b"], o["b_scales"]), o["d"]),
        error=lambda o: product_error(o["d"], gemmsmith.dequantize(a), gemmsmith.dequantize(b, WEIGHT_BLOCK)),
        tolerance=_TOLERANCE_16_BIT,
        flops=2 * m * n * k,
        bytes=m * k + n * k + 2 * m * n,
        arithmetic="FP8",
        baselines=_cublas_fp8(device) if device.type == "cuda" else _pytorch_fp32(a, b),
    )


def random_fp8_dense(shape: Shape, device: torch.device, weight: Pair | None = None) -> Case:
    """Bell-shaped activations against `weight`, or against bell-shaped weights."""
    generator = torch.Generator(device).manual_seed(0)

    def random_pair(rows: int, block: tuple[int, int]) -> Pair:
        values = torch.randn(rows, shape.k, generator=generator, device=device, dtype=torch.bfloat16)
        return gemmsmith.quantize(values, block)

    return fp8_dense(random_pair(shape.m, (1, BLOCK)), weight or random_pair(shape.n, WEIGHT_BLOCK))


def fp8_dense_footprint(shape: Shape) -> int:
    """About the most memory that building, checking and timing the case holds at once, in bytes."""
    return 16 * (shape.m + shape.n) * shape.k + 6 * shape.m * shape.n


def _fp8_peak(device: torch.device) -> Case:
    # 8448 is 33 tiles of 256, which makes whole waves on 132 SMs.
    return random_fp8_dense(Shape(4096, 8448, 8192) if device.type == "cuda" else Shape(1024, 1024, 1024), device)


# For each kind of arithmetic, a case on which the baselines reach their best rate.
PEAK_CASES: dict[str, Callable[[torch.device], Case]] = {"FP8": _fp8_peak}


def product_error(result: Tensor, a: Tensor, b: Tensor) -> float:
    """The relative Frobenius error of `result` against a @ b.T. It is infinite if `result` holds NaN."""
    rows = max(1, _PIECE_ELEMENTS // result.shape[1])
    wrong = whole = 0.0
    for result_piece, a_piece in zip(result.split(rows), a.split(rows), strict=True):
        expected = a_piece @ b.T
        wrong = math.hypot(wrong, torch.linalg.vector_norm(result_piece - expected, dtype=torch.float64).item())
        whole = math.hypot(whole, torch.linalg.vector_norm(expected, dtype=torch.float64).item())
    if wrong == 0:
        return 0.0
    return wrong / whole if whole > 0 and math.isfinite(wrong) else math.inf


def _with_padded_rows(scales: Tensor) -> Tensor:
    """Row-major, each row starting on a multiple of four elements. cuBLAS reads its scales no other way."""
    rows, columns = scales.shape
    return scales.new_zeros(rows, math.ceil(columns / 4) * 4)[:, :columns].copy_(scales)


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


def _pytorch_fp32(a: Pair, b: Pair) -> tuple[Baseline, ...]:
    left, right = gemmsmith.dequantize(a), gemmsmith.dequantize(b, WEIGHT_BLOCK)
    return (Baseline("PyTorch", "FP32", lambda o: o["d"].copy_(left @ right.T)),)
