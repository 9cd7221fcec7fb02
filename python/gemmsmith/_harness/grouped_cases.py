"""The grouped operations as `Case`s. Each is checked group by group, and timed against one call for each group."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import ROW_BLOCK, WEIGHT_BLOCK, Baseline, Case, Operand, RandomData, argument
from gemmsmith._harness.operations import BLOCK, Gemm, aligned
from gemmsmith._harness.timing import Operands

Views = Callable[[Operands], Sequence[tuple[Tensor, Tensor, Tensor]]]  # each group's a [M, K], b [N, K] and d [M, N]
Factors = Sequence[tuple[Operand, Operand]]  # each group's a and b, with their scales


def m_grouped(gemm: Gemm, device: torch.device) -> Case:
    """The contiguous layout with a group number for each row, or the masked layout."""
    operation, groups, sizes = gemm.operation, gemm.groups, gemm.group_sizes()
    m, n, k = gemm.extents()
    masked = operation.family == "masked"
    places: list[tuple[int | slice, ...]]  # of each group's rows, in a and in d
    if masked:
        places = [(group, slice(size)) for group, size in enumerate(sizes)]
        layout = torch.tensor(sizes, dtype=torch.int32)
    else:
        starts = itertools.accumulate(map(aligned, sizes[:-1]), initial=0)
        places = [(slice(start, start + size),) for start, size in zip(starts, sizes, strict=True)]
        layout = torch.full((m,), -1, dtype=torch.int32)
        for group, place in enumerate(places):
            layout[place] = group

    rows = (groups, m) if masked else (m,)
    data = RandomData(device, operation.fp8)
    a = data.operand((*rows, k), ROW_BLOCK)
    b = data.mxfp4((groups, n, k)) if operation.fp4 else data.operand((groups, n, k), WEIGHT_BLOCK)
    d = cases.nan_output(device, *rows, n)
    factors = [(a.part(place, place), b.part(group, group)) for group, place in enumerate(places)]
    function = getattr(gemmsmith, operation.function)
    hint = (gemm.shape.m,) if masked else ()
    recipes = cases.MXFP4_RECIPES if operation.fp4 else {}

    def views(o: Operands) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [(o["a"][place], o["b"][group], o["d"][place]) for group, place in enumerate(places)]

    if operation.fp4 and device.type == "cuda":
        baseline = cases.with_fp8_weights(m_grouped(replace(gemm, operation=replace(operation, fp4=False)), device))
    else:
        baseline = _call_for_each_group(views, factors, device, adds=False)
    return Case(
        operation=operation.function,
        operands={**a.named("a"), **b.named("b"), "d": d, "layout": layout.to(device)},
        call=lambda o: function(argument(o, "a"), argument(o, "b"), o["d"], o["layout"], *hint, **recipes),
        error=lambda o: _worst_error([o["d"][place] for place in places], factors),
        tolerance=cases.TOLERANCE_16_BIT,
        flops=2 * sum(sizes) * n * k,
        bytes=sum(sizes) * k * a.data.element_size() + b.nbytes() + 2 * sum(sizes) * n,
        arithmetic="FP8" if operation.fp8 else "BF16",
        baselines=(baseline,),
    )


def k_grouped(gemm: Gemm, device: torch.device) -> Case:
    """Adds to an FP32 output. FP8 operands are packed group after group, and BF16 ones are [K, M] and [K, N]."""
    operation, groups, sizes = gemm.operation, gemm.groups, gemm.group_sizes()
    m, n, k = gemm.extents()
    spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    data = RandomData(device, operation.fp8)
    a, b = data.operand((m, k), ROW_BLOCK), data.operand((n, k), ROW_BLOCK)
    c = data.addend((groups, m, n))
    function = getattr(gemmsmith, operation.function)

    def k_range(operand: Operand, start: int, end: int) -> Operand:
        return operand.part((..., slice(start, end)), (..., slice(start // BLOCK, end // BLOCK)))

    def laid_out(values: Tensor) -> Tensor:
        if not operation.fp8:
            return values.T.contiguous()
        return torch.cat([part.flatten() for part in values.view(torch.uint8).split(sizes, 1)]).view(values.dtype)

    def view(values: Tensor, rows: int, start: int, end: int) -> Tensor:
        return values[start * rows : end * rows].view(rows, end - start) if operation.fp8 else values[start:end].T

    def views(o: Operands) -> list[tuple[Tensor, Tensor, Tensor]]:
        return [(view(o["a"], m, *span), view(o["b"], n, *span), d) for span, d in zip(spans, o["d"], strict=True)]

    factors = [(k_range(a, *span), k_range(b, *span)) for span in spans]
    operands = {**a.named("a"), **b.named("b"), "a": laid_out(a.data), "b": laid_out(b.data), "d": c}
    return Case(
        operation=operation.function,
        operands={**operands, "layout": torch.tensor(sizes, dtype=torch.int32, device=device)},
        call=lambda o: function(argument(o, "a"), argument(o, "b"), o["d"], sizes, o["layout"], o["d"]),
        error=lambda o: _worst_error((o["d"] - c).unbind(), factors),
        tolerance=cases.TOLERANCE_32_BIT,
        flops=2 * m * n * k,
        bytes=(m + n) * k * a.data.element_size() + 2 * c.nbytes,
        arithmetic="FP8" if operation.fp8 else "BF16",
        baselines=(_call_for_each_group(views, factors, device, adds=True),),
    )


def _worst_error(results: Sequence[Tensor], factors: Factors) -> float:
    return max(cases.gemm_error(d, a.values(), b.values()) for d, (a, b) in zip(results, factors, strict=True))


def _call_for_each_group(views: Views, factors: Factors, device: torch.device, *, adds: bool) -> Baseline:
    """The baseline of one GEMM for each group. Unlike our call, it needs the groups' sizes on the host."""
    if device.type != "cuda":
        values = [(a.values(), b.values()) for a, b in factors]

        def in_fp32(o: Operands) -> None:
            for (_, _, d), (a, b) in zip(views(o), values, strict=True):
                (d.add_ if adds else d.copy_)(a @ b.T)

        return Baseline("PyTorch", "FP32 loop", in_fp32)

    unit = torch.ones((), device=device)

    def per_tensor(o: Operands) -> None:
        for a, b, d in views(o):
            torch._scaled_mm(a, b.T, unit, unit, out_dtype=d.dtype, use_fast_accum=True, out=d)

    def in_bf16(o: Operands) -> None:
        for a, b, d in views(o):
            if adds:
                torch.addmm(d, a, b.T, out_dtype=d.dtype, out=d)
            else:
                torch.mm(a, b.T, out=d)

    if factors[0][0].scales is None:
        return Baseline("cuBLAS", "BF16 loop", in_bf16)
    return Baseline("cuBLAS", "FP8 loop", per_tensor, same_result=False)
