"""Checks of the dense, grouped and batched GEMMs."""

import math
from collections.abc import Callable

import torch

import gemmsmith
from gemmsmith._harness import cases
from gemmsmith._harness.cases import WEIGHT_BLOCK, RandomData, nan_output
from gemmsmith._harness.checks.common import (
    ALIGNED,
    FEW_ROWS,
    GRADIENT,
    NotApplicableError,
    Result,
    as_argument,
    compare,
    exact_values,
    int32_vector,
    powers_of_two,
)
from gemmsmith._harness.operations import BLOCK
from gemmsmith._harness.shapes import Shape
from gemmsmith._harness.timing import rotating_copies
from gemmsmith.utils.math import align, pack_ue8m0_to_int

_LETTERS = {"h": 3, "r": 272, "d": 136, "m": 40, "n": 72, "k": 144}  # their sizes in an einsum


def bench_case(build: Callable[[torch.device], cases.Case], device: torch.device) -> Result:
    case = build(device)
    (operands,) = rotating_copies(case.operands, 1)
    case.call(operands)
    return case.error(operands), case.tolerance


def graph_replay(device: torch.device) -> Result:
    if device.type != "cuda":
        raise NotApplicableError("needs a GPU")
    case = cases.random_fp8_dense(FEW_ROWS, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.call(case.operands)
    case.operands["d"].fill_(math.nan)  # in case the call ran at once, outside the graph
    graph.replay()
    return case.error(case.operands), case.tolerance


def dense(kind: str, layout: str, device: torch.device) -> Result:
    m, n, k = ALIGNED
    data = RandomData(device, fp8=kind == "fp8")
    a = data.operand((m, k))
    b = data.operand((n, k), WEIGHT_BLOCK)
    c = data.addend((m, n)).bfloat16()
    d = nan_output(device, m, n)
    function = getattr(gemmsmith, f"{kind}_gemm_{layout}")
    function(as_argument(a, transposed=layout[0] == "t"), as_argument(b, transposed=layout[1] == "n"), d, c)
    return compare(d, c + exact_values(a) @ exact_values(b).T)


def packed_scales(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b = (data.operand((rows, k)).data for rows in (m, n))
    scales = powers_of_two(device, m + n, align(math.ceil(k / BLOCK), 4))
    words = pack_ue8m0_to_int(scales)
    d = nan_output(device, m, n)
    gemmsmith.fp8_gemm_nt((a, words[:m]), (b, words[m:]), d)
    factors = scales.double().repeat_interleave(BLOCK, 1)[:, :k]
    return compare(d, (a.double() * factors[:m]) @ (b.double() * factors[m:]).T)


def mx(fp4: bool, device: torch.device) -> Result:
    m, n, k = ALIGNED
    block = cases.MX_ROW_BLOCK
    data = gemmsmith.quantize(RandomData(device, fp8=False).addend((m + n, k)), block, fp4=fp4)[0]
    scales = powers_of_two(device, m + n, math.ceil(k / block[1]))
    exponents = (scales.log2().round() + 127).to(torch.uint8)
    d = nan_output(device, m, n)
    function = gemmsmith.fp8_fp4_gemm_nt if fp4 else gemmsmith.fp8_gemm_nt
    function((data[:m], exponents[:m]), (data[m:], exponents[m:]), d)
    values = gemmsmith.dequantize((data, scales), block).double()
    return compare(d, values[:m] @ values[m:].T)


def packed_weight(rows: int, device: torch.device) -> Result:
    n, k, block = 336, 1088, cases.MX_ROW_BLOCK
    data = RandomData(device, fp8=False)
    a = gemmsmith.quantize(data.addend((rows, k)))
    b = gemmsmith.quantize(data.addend((n, k)), block, ue8m0=True, fp4=True)
    d = nan_output(device, rows, n)
    gemmsmith.fp8_fp4_gemm_nt(a, gemmsmith.pack_weight(b), d)
    return compare(d, gemmsmith.dequantize(a).double() @ gemmsmith.dequantize(b, block).double().T)


def skip_head_mid(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    heads, left, mid = 2, 64, 24
    data = RandomData(device, fp8=True)
    a = data.operand((m, k))
    b = data.operand((n, k), WEIGHT_BLOCK)
    d = data.addend((m, n + heads * mid)).bfloat16()
    gaps = d.view(m, heads, -1)[..., left : left + mid].double()
    gemmsmith.fp8_gemm_nt_skip_head_mid(a.pair(), b.pair(), d, (left, mid, n // heads - left))
    result = (exact_values(a) @ exact_values(b).T).view(m, heads, -1)
    return compare(d, torch.cat([result[..., :left], gaps, result[..., left:]], -1).flatten(1))


def end_offsets(kind: str, device: torch.device) -> Result:
    _, n, k = ALIGNED
    spans = [(0, 5), (128, 128), (128, 300)]  # the second group is empty
    data = RandomData(device, fp8=kind == "fp8")
    a = data.operand((384, k))
    b = data.operand((len(spans), n, k), WEIGHT_BLOCK)
    d = nan_output(device, 384, n)
    ends = int32_vector(device, [end for _, end in spans])
    function = getattr(gemmsmith, f"m_grouped_{kind}_gemm_nn_contiguous")
    function(as_argument(a), as_argument(b, transposed=True), d, ends, use_psum_layout=True)
    expected = torch.zeros_like(d, dtype=torch.float64)
    for (start, end), weights in zip(spans, exact_values(b), strict=True):
        expected[start:end] = exact_values(a)[start:end] @ weights.T
    return compare(d, expected)


def k_grouped_tn(device: torch.device) -> Result:
    m, n, _ = GRADIENT
    lengths = [256, 0, 200]  # only the last ends within a block, so the groups can be quantised together
    data = RandomData(device, fp8=True)
    a, b = (data.operand((sum(lengths), columns), (BLOCK, 1)) for columns in (m, n))
    d = nan_output(device, len(lengths), m, n, dtype=torch.float32)
    gemmsmith.k_grouped_fp8_gemm_tn_contiguous(a.pair(), b.pair(), d, lengths, int32_vector(device, lengths))
    factors = zip(exact_values(a).split(lengths), exact_values(b).split(lengths), strict=True)
    return compare(d, torch.stack([left.T @ right for left, right in factors]))


def einsum(expression: str, batch: int, device: torch.device) -> Result:
    sizes = _LETTERS | {"b": batch}
    data = RandomData(device, fp8=False)
    inputs = expression.partition("->")[0].split(",")
    a, b = (data.operand(tuple(sizes[letter] for letter in letters)) for letters in inputs)
    expected = torch.einsum(expression, exact_values(a), exact_values(b))
    d = nan_output(device, *expected.shape, dtype=torch.float32 if expected.dim() == 2 else torch.bfloat16)
    gemmsmith.einsum(expression, a.data, b.data, d)
    return compare(d, expected)


def fp8_einsum(batch: int, device: torch.device) -> Result:
    heads, rank, size = (_LETTERS[letter] for letter in "hrd")
    data = RandomData(device, fp8=True)
    a = data.operand((batch, heads, rank))
    b = data.operand((heads, size, rank), WEIGHT_BLOCK)
    d = nan_output(device, batch, heads, size)
    gemmsmith.fp8_einsum("bhr,hdr->bhd", a.pair(), b.pair(), d)
    return compare(d, torch.einsum("bhr,hdr->bhd", exact_values(a), exact_values(b)))


def syrk(device: torch.device) -> Result:
    a = RandomData(device, fp8=False).operand((2, 328, 200))
    d = nan_output(device, 2, 328, 328)
    gemmsmith.batched_syrk(a.data, d)
    return compare(d, exact_values(a) @ exact_values(a).mT)


def symm(device: torch.device) -> Result:
    data = RandomData(device, fp8=False)
    square = data.operand((2, 200, 200)).data
    a = square + square.mT
    b = data.operand((2, 200, 328)).data
    d = nan_output(device, *b.shape)
    gemmsmith.batched_symm(a, b, d, b, alpha=0.5, beta=3.0)
    return compare(d, 3 * b.double() + 0.5 * a.double() @ b.double())


def prenorm(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    data = RandomData(device, fp8=False)
    a = data.operand((m, k))
    b = data.addend((n, k))
    d = nan_output(device, m, n, dtype=torch.float32)
    squares = nan_output(device, m, dtype=torch.float32)
    gemmsmith.tf32_hc_prenorm_gemm(a.data, b, d, squares)
    return max(compare(d, exact_values(a) @ b.double().T), compare(squares, exact_values(a).square().sum(1)))


def nvfp4(device: torch.device) -> Result:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (10, 0):
        raise NotApplicableError("needs a Blackwell GPU")
    rows, k, block = 128, 256, (1, 16)
    codes = gemmsmith.quantize(RandomData(device, fp8=False).addend((2, rows, k)), block, fp4=True)[0]
    scales = powers_of_two(device, 2, rows, k // 16).to(torch.float8_e4m3fn)
    tiles = scales.view(torch.uint8).view(2, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous()
    d = nan_output(device, rows, rows)
    gemmsmith.cublaslt_nvfp4_gemm_nt((codes[0], tiles[:1]), (codes[1], tiles[1:]), d)
    values = gemmsmith.dequantize((codes, scales), block).double()
    return compare(d, values[0] @ values[1].T)
