"""What `selftest` checks: each operation against plain PyTorch in FP64, at sizes that leave partial tiles.

Every check ends by reading its error, so a kernel's fault is raised in the check that launched it.
"""

# Parts of PyTorch have no types.
# mypy: allow-untyped-calls

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._quantize import quantize_in_pytorch
from gemmsmith.cli import cases, grouped_cases
from gemmsmith.cli.cases import ROW_BLOCK, TOLERANCE_16_BIT, TOLERANCE_32_BIT, WEIGHT_BLOCK, Operand, RandomData
from gemmsmith.cli.operations import BLOCK, OPERATIONS, Product
from gemmsmith.cli.shapes import Shape
from gemmsmith.cli.timing import rotating_copies
from gemmsmith.utils.math import align, cast_back_from_fp4, pack_ue8m0_to_int, per_token_cast_to_fp4

Result = tuple[float, float]  # a relative error, and the most that it may be

_FEW_ROWS = Shape(5, 328, 1168)  # for the skinny family, with K split
_MANY_ROWS = Shape(333, 520, 400)  # for the wide family
_UNALIGNED = Shape(37, 131, 203)  # rows that start at any address
_ALIGNED = Shape(72, 200, 528)  # in every layout
_GROUPS = 3
_GROUP_SHAPES = (Shape(5, 328, 400), Shape(333, 776, 272))  # of the average group
_FP4_SHAPES = (Shape(5, 328, 1184), Shape(333, 520, 416))  # with rows that a GPU reads in place
_GRADIENT = Shape(136, 200, 384)
_LAYOUTS = ("nt", "nn", "tn", "tt")
_LETTERS = {"h": 3, "r": 272, "d": 136, "m": 40, "n": 72, "k": 144}  # their sizes in an einsum
_HEAD_SIZE = 128  # of the indexer
_KEYS = 700


class NotApplicableError(Exception):
    """The device cannot have what a check is about."""


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[torch.device], Result]


def every_check() -> list[Check]:
    """The checks, in the order in which they run."""
    checks = []

    def add(name: str, function: Callable[..., Result], *arguments: object) -> None:
        checks.append(Check(name, partial(function, *arguments)))

    for shape in (_FEW_ROWS, _MANY_ROWS, _UNALIGNED):
        add(f"fp8_gemm_nt {shape}", _bench_case, partial(cases.random_fp8_dense, shape))
        add(f"bf16_gemm_nt {shape}", _bench_case, partial(cases.bf16_dense, shape))
    for kind, layout in itertools.product(("fp8", "bf16"), _LAYOUTS[1:]):
        add(f"{kind}_gemm_{layout} {_ALIGNED}, with c", _dense, kind, layout)
    for shape in (_FEW_ROWS, _MANY_ROWS):
        add(f"fp8_gemm_nt {shape}, weight gradient", _bench_case, partial(cases.weight_gradient, shape))
        add(f"fp8_gemm_nt {shape}, packed scales", _packed_scales, shape)
        add(f"fp8_gemm_nt_skip_head_mid {shape}", _skip_head_mid, shape)
    for shape in _FP4_SHAPES:
        add(f"fp8_fp4_gemm_nt {shape}, MXFP4 weights", _bench_case, partial(cases.mxfp4_dense, shape))
    add(f"fp8_fp4_gemm_nt {_ALIGNED}, both MXFP4, scale bytes", _mx, True)
    add(f"fp8_gemm_nt {_ALIGNED}, both MXFP8, scale bytes", _mx, False)
    for operation in OPERATIONS.values():
        if operation.grouped:
            build = grouped_cases.k_grouped if operation.gradient else grouped_cases.m_grouped
            for shape in (_GRADIENT,) if operation.gradient else _FP4_SHAPES if operation.fp4 else _GROUP_SHAPES:
                add(f"{operation.function} {shape}", _bench_case, partial(build, Product(operation, shape, _GROUPS)))
    for kind in ("fp8", "bf16"):
        add(f"m_grouped_{kind}_gemm_nn_contiguous, end offsets", _end_offsets, kind)
    add("k_grouped_fp8_gemm_tn_contiguous", _k_grouped_tn)
    for expression, batch in (("bhr,hdr->bhd", 5), ("bhd,hdr->bhr", 150), ("bmk,bnk->mn", 5)):
        add(f"einsum {expression}, b = {batch}", _einsum, expression, batch)
    for batch in (5, 150):
        add(f"fp8_einsum bhr,hdr->bhd, b = {batch}", _fp8_einsum, batch)
    add("batched_syrk", _syrk)
    add("batched_symm", _symm)
    add("fp8_mqa_logits, 32 heads", _logits, 32, torch.float32)
    add("fp8_fp4_mqa_logits, 64 heads, to BF16", _logits, 64, torch.bfloat16)
    add("fp8_paged_mqa_logits, next_n = 1", _paged_logits, 1, torch.float32)
    add("fp8_fp4_paged_mqa_logits, next_n = 3, to BF16", _paged_logits, 3, torch.bfloat16)
    add("fp8_fp4_mqa_logits, FP4", _fp4_logits, False)
    add("fp8_fp4_paged_mqa_logits, FP4", _fp4_logits, True)
    for shape in (Shape(5, 24, 1168), Shape(333, 24, 400)):
        add(f"tf32_hc_prenorm_gemm {shape}", _prenorm, shape)
    for kind, tokens in (("fp8", "few"), ("fp8", "many"), ("bf16", "few")):
        add(f"moe, {kind} weights, {tokens} tokens", _moe, kind, tokens)
    for block in (ROW_BLOCK, WEIGHT_BLOCK):
        add(f"quantize_with_transpose in blocks of {block[0]}x{block[1]}", _quantized_pairs, block)
    add("swiglu_quantize", _swiglu)
    add(f"linear {_FEW_ROWS}", _linear)
    add("grouped_mm and its gradients", _grouped_mm)
    add("get_mn_major_tma_aligned_tensor", _transposed_layout)
    add("get_mn_major_tma_aligned_packed_ue8m0_tensor", _packed_layout)
    add("get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", _k_grouped_layout)
    add("transform_sf_into_required_layout", _required_layout)
    for layout in _LAYOUTS:
        add(f"cublaslt_gemm_{layout} {_ALIGNED}, with c", _dense, "cublaslt", layout)
    add("cublaslt_nvfp4_gemm_nt", _nvfp4)
    add(f"fp8_gemm_nt {_FEW_ROWS}, CUDA graph replay", _graph_replay)  # last, as a failed capture may not end
    return checks


def _bench_case(build: Callable[[torch.device], cases.Case], device: torch.device) -> Result:
    case = build(device)
    (operands,) = rotating_copies(case.operands, 1)
    case.call(operands)
    return case.error(operands), case.tolerance


def _graph_replay(device: torch.device) -> Result:
    if device.type != "cuda":
        raise NotApplicableError("needs a GPU")
    case = cases.random_fp8_dense(_FEW_ROWS, device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.call(case.operands)
    case.operands["d"].fill_(math.nan)  # in case the call ran at once, outside the graph
    graph.replay()
    return case.error(case.operands), case.tolerance


def _dense(kind: str, layout: str, device: torch.device) -> Result:
    m, n, k = _ALIGNED
    data = RandomData(device, fp8=kind == "fp8")
    a = data.operand((m, k))
    b = data.operand((n, k), WEIGHT_BLOCK)
    c = data.addend((m, n)).bfloat16()
    d = _output(device, m, n)
    function = getattr(gemmsmith, f"{kind}_gemm_{layout}")
    function(_argument(a, transposed=layout[0] == "t"), _argument(b, transposed=layout[1] == "n"), d, c)
    return _compare(d, c + _exact(a) @ _exact(b).T)


def _packed_scales(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    data = RandomData(device, fp8=True)
    a, b = (data.operand((rows, k)).data for rows in (m, n))
    scales = _powers_of_two(device, m + n, align(math.ceil(k / BLOCK), 4))
    words = pack_ue8m0_to_int(scales)
    d = _output(device, m, n)
    gemmsmith.fp8_gemm_nt((a, words[:m]), (b, words[m:]), d)
    factors = scales.double().repeat_interleave(BLOCK, 1)[:, :k]
    return _compare(d, (a.double() * factors[:m]) @ (b.double() * factors[m:]).T)


def _mx(fp4: bool, device: torch.device) -> Result:
    m, n, k = _ALIGNED
    block = cases.MX_ROW_BLOCK
    data = gemmsmith.quantize(RandomData(device, fp8=False).addend((m + n, k)), block, fp4=fp4)[0]
    scales = _powers_of_two(device, m + n, math.ceil(k / block[1]))
    exponents = (scales.log2().round() + 127).to(torch.uint8)
    d = _output(device, m, n)
    function = gemmsmith.fp8_fp4_gemm_nt if fp4 else gemmsmith.fp8_gemm_nt
    function((data[:m], exponents[:m]), (data[m:], exponents[m:]), d)
    values = gemmsmith.dequantize((data, scales), block).double()
    return _compare(d, values[:m] @ values[m:].T)


def _skip_head_mid(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    heads, left, mid = 2, 64, 24
    data = RandomData(device, fp8=True)
    a = data.operand((m, k))
    b = data.operand((n, k), WEIGHT_BLOCK)
    d = data.addend((m, n + heads * mid)).bfloat16()
    gaps = d.view(m, heads, -1)[..., left : left + mid].double()
    gemmsmith.fp8_gemm_nt_skip_head_mid(a.pair(), b.pair(), d, (left, mid, n // heads - left))
    product = (_exact(a) @ _exact(b).T).view(m, heads, -1)
    return _compare(d, torch.cat([product[..., :left], gaps, product[..., left:]], -1).flatten(1))


def _end_offsets(kind: str, device: torch.device) -> Result:
    _, n, k = _ALIGNED
    spans = [(0, 5), (128, 128), (128, 300)]  # the second group is empty
    data = RandomData(device, fp8=kind == "fp8")
    a = data.operand((384, k))
    b = data.operand((len(spans), n, k), WEIGHT_BLOCK)
    d = _output(device, 384, n)
    ends = _integers(device, [end for _, end in spans])
    function = getattr(gemmsmith, f"m_grouped_{kind}_gemm_nn_contiguous")
    function(_argument(a), _argument(b, transposed=True), d, ends, use_psum_layout=True)
    expected = torch.zeros_like(d, dtype=torch.float64)
    for (start, end), weights in zip(spans, _exact(b), strict=True):
        expected[start:end] = _exact(a)[start:end] @ weights.T
    return _compare(d, expected)


def _k_grouped_tn(device: torch.device) -> Result:
    m, n, _ = _GRADIENT
    lengths = [256, 0, 200]  # only the last ends within a block, so the groups can be quantised together
    data = RandomData(device, fp8=True)
    a, b = (data.operand((sum(lengths), columns), (BLOCK, 1)) for columns in (m, n))
    d = _output(device, len(lengths), m, n, dtype=torch.float32)
    gemmsmith.k_grouped_fp8_gemm_tn_contiguous(a.pair(), b.pair(), d, lengths, _integers(device, lengths))
    factors = zip(_exact(a).split(lengths), _exact(b).split(lengths), strict=True)
    return _compare(d, torch.stack([left.T @ right for left, right in factors]))


def _einsum(expression: str, batch: int, device: torch.device) -> Result:
    sizes = _LETTERS | {"b": batch}
    data = RandomData(device, fp8=False)
    inputs = expression.partition("->")[0].split(",")
    a, b = (data.operand(tuple(sizes[letter] for letter in letters)) for letters in inputs)
    expected = torch.einsum(expression, _exact(a), _exact(b))
    d = _output(device, *expected.shape, dtype=torch.float32 if expected.dim() == 2 else torch.bfloat16)
    gemmsmith.einsum(expression, a.data, b.data, d)
    return _compare(d, expected)


def _fp8_einsum(batch: int, device: torch.device) -> Result:
    heads, rank, size = (_LETTERS[letter] for letter in "hrd")
    data = RandomData(device, fp8=True)
    a = data.operand((batch, heads, rank))
    b = data.operand((heads, size, rank), WEIGHT_BLOCK)
    d = _output(device, batch, heads, size)
    gemmsmith.fp8_einsum("bhr,hdr->bhd", a.pair(), b.pair(), d)
    return _compare(d, torch.einsum("bhr,hdr->bhd", _exact(a), _exact(b)))


def _syrk(device: torch.device) -> Result:
    a = RandomData(device, fp8=False).operand((2, 328, 200))
    d = _output(device, 2, 328, 328)
    gemmsmith.batched_syrk(a.data, d)
    return _compare(d, _exact(a) @ _exact(a).mT)


def _symm(device: torch.device) -> Result:
    data = RandomData(device, fp8=False)
    square = data.operand((2, 200, 200)).data
    a = square + square.mT
    b = data.operand((2, 200, 328)).data
    d = _output(device, *b.shape)
    gemmsmith.batched_symm(a, b, d, b, alpha=0.5, beta=3.0)
    return _compare(d, 3 * b.double() + 0.5 * a.double() @ b.double())


def _logits(heads: int, dtype: torch.dtype, device: torch.device) -> Result:
    queries = 37
    q, keys, weights = _indexer_inputs(queries, heads, _KEYS, device)
    starts = _integers(device, [3 * query for query in range(queries)])
    ends = _integers(device, [19 * query for query in range(queries)])
    arguments = ((keys.data, keys.pair()[1].flatten()), weights, starts, ends)
    if dtype == torch.float32:
        logits = gemmsmith.fp8_mqa_logits(q, *arguments)
    else:
        logits = gemmsmith.fp8_fp4_mqa_logits((q, None), *arguments, logits_dtype=dtype)
    return _compare_logits(logits, q, _exact(keys).expand(queries, -1, -1), weights, starts, ends)


def _paged_logits(next_n: int, dtype: torch.dtype, device: torch.device) -> Result:
    lengths = [_KEYS, 3, 129]
    batch, heads, page_size = len(lengths), 64, 64
    pages = batch * math.ceil(_KEYS / page_size)
    q, keys, weights = _indexer_inputs(batch * next_n, heads, pages * page_size, device)
    cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in keys.pair()], 1).view(pages, page_size, 1, -1)
    table = _integers(device, list(reversed(range(pages)))).view(batch, -1)
    ends = _integers(device, [length - later for length in lengths for later in reversed(range(next_n))])
    context_lens = ends.view(batch, next_n)
    schedule = gemmsmith.get_paged_mqa_logits_metadata(context_lens, page_size, 1)
    by_request = q.view(batch, next_n, heads, _HEAD_SIZE)
    arguments = (cache, weights, context_lens, table, schedule, _KEYS, True)
    if dtype == torch.float32:
        logits = gemmsmith.fp8_paged_mqa_logits(by_request, *arguments)
    else:
        logits = gemmsmith.fp8_fp4_paged_mqa_logits((by_request, None), *arguments, logits_dtype=dtype)
    seen = _exact(keys).view(pages, page_size, _HEAD_SIZE)[table.long()].flatten(1, 2)[:, :_KEYS]
    return _compare_logits(logits, q, seen.repeat_interleave(next_n, 0), weights, torch.zeros_like(ends), ends)


def _fp4_logits(paged: bool, device: torch.device) -> Result:
    queries, heads, page_size = 5, 40, 20
    data = RandomData(device, fp8=False)
    q, q_scales, real_q = _fp4_rows(data.addend((queries, heads, _HEAD_SIZE)))
    keys, key_scales, real_keys = _fp4_rows(data.addend((_KEYS, _HEAD_SIZE)))
    weights = data.addend((queries, heads))
    ends = _integers(device, [_KEYS - 151 * query for query in range(queries)])
    starts = torch.zeros_like(ends)
    if paged:
        pages = _KEYS // page_size
        cache = torch.cat([part.view(torch.uint8).view(pages, -1) for part in (keys, key_scales)], 1)
        cache = cache.view(pages, page_size, 1, -1).flip(0)
        table = _integers(device, list(reversed(range(pages))))[None]
        request = (q[None], q_scales[None])
        logits = gemmsmith.fp8_fp4_paged_mqa_logits(request, cache, weights, ends[None], table, None, _KEYS, True)
    else:
        logits = gemmsmith.fp8_fp4_mqa_logits((q, q_scales), (keys, key_scales), weights, starts, ends)
    return _compare_logits(logits, real_q, real_keys.expand(queries, -1, -1), weights, starts, ends)


def _fp4_rows(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Heads or keys in FP4, a word of scales for each, and what they stand for."""
    rows = values.shape[:-1]
    data, words = per_token_cast_to_fp4(values.flatten(0, -2), True, gran_k=32, use_packed_ue8m0=True)
    real = cast_back_from_fp4(data, words, gran_k=32, use_packed_ue8m0=True)
    return data.view(*rows, -1), words.reshape(rows), real.double().view(values.shape)


def _indexer_inputs(queries: int, heads: int, keys: int, device: torch.device) -> tuple[Tensor, Operand, Tensor]:
    data = RandomData(device, fp8=True)
    q = data.operand((queries, heads, _HEAD_SIZE)).data
    return q, data.operand((keys, _HEAD_SIZE)), data.addend((queries, heads))


def _compare_logits(logits: Tensor, q: Tensor, keys: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Result:
    """`keys` has a matrix for each query. Logits outside a query's window must be -inf."""
    expected = ((q.double() @ keys.mT).relu() * weights[..., None]).sum(1)
    columns = torch.arange(_KEYS, device=logits.device)
    inside = (starts[:, None] <= columns) & (columns < ends[:, None])
    error, limit = _compare(logits[inside], expected[inside])
    return error if logits[~inside].isneginf().all() else math.inf, limit


def _prenorm(shape: Shape, device: torch.device) -> Result:
    m, n, k = shape
    data = RandomData(device, fp8=False)
    a = data.operand((m, k))
    b = data.addend((n, k))
    d = _output(device, m, n, dtype=torch.float32)
    squares = _output(device, m, dtype=torch.float32)
    gemmsmith.tf32_hc_prenorm_gemm(a.data, b, d, squares)
    return max(_compare(d, _exact(a) @ b.double().T), _compare(squares, _exact(a).square().sum(1)))


def _moe(kind: str, tokens: str, device: torch.device) -> Result:
    """Small integers make gate and up exact, so that the layer and this function quantise the same h."""
    hidden, intermediate, top_k = 256, 256, 2
    count = 5 if tokens == "few" else 150 if device.type == "cpu" else 8000  # enough for SwiGLU as an epilogue
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=generator).to(device)

    def weights(n: int, k: int) -> Operand:
        values = integers(-2, 2, _GROUPS, n, k) / 8
        if kind == "bf16":
            return Operand(values.bfloat16(), None, WEIGHT_BLOCK)
        scales = _powers_of_two(device, _GROUPS, n // BLOCK, k // BLOCK)
        return Operand(values.to(torch.float8_e4m3fn), scales, WEIGHT_BLOCK)

    x = integers(-7, 7, count, hidden).bfloat16() / 8
    x[:, ::BLOCK] = 7 / 8
    gate_up, down = weights(2 * intermediate, hidden), weights(hidden, intermediate)
    indices, shares = integers(-1, _GROUPS - 1, count, top_k), integers(1, 4, count, top_k) / 4
    result = gemmsmith.moe(x, _argument(gate_up), _argument(down), indices, shares)

    slots = torch.zeros(count, top_k, hidden, dtype=torch.float64, device=device)
    for expert, (first, second) in enumerate(zip(_exact(gate_up), _exact(down), strict=True)):
        chosen = indices == expert
        gate, up = (x[chosen.nonzero()[:, 0]].double() @ first.T).bfloat16().float().chunk(2, 1)
        h = torch.nn.functional.silu(gate) * up * shares[chosen][:, None]
        h = h.bfloat16() if kind == "bf16" else gemmsmith.dequantize(gemmsmith.quantize(h))
        slots[chosen] = h.double() @ second.T
    return _compare(result, slots.sum(1))


def _rounded(x: Tensor, block: tuple[int, int]) -> Tensor:
    """The values that PyTorch's own arithmetic quantises `x` to."""
    return gemmsmith.dequantize(quantize_in_pytorch(x, block, False), block).double()


def _quantized_pairs(block: tuple[int, int], device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((333, 400)).bfloat16()
    results = [gemmsmith.dequantize(pair, block) for pair in gemmsmith.quantize_with_transpose(x, block)]
    return cases.relative_error(list(zip(results, (_rounded(x, block), _rounded(x.T, block)), strict=True))), 0.0


def _swiglu(device: torch.device) -> Result:
    x = RandomData(device, fp8=False).addend((37, 400)).bfloat16()
    gate, up = x.double().chunk(2, 1)
    expected = _rounded(torch.nn.functional.silu(gate) * up, ROW_BLOCK)
    return _compare(gemmsmith.dequantize(gemmsmith.swiglu_quantize(x)).bfloat16(), expected)


def _linear(device: torch.device) -> Result:
    m, n, k = _FEW_ROWS
    data = RandomData(device, fp8=False)
    x, weight = data.addend((m, k)).bfloat16(), data.addend((n, k))
    result = gemmsmith.linear(x, gemmsmith.quantize(weight, WEIGHT_BLOCK))
    return _compare(result, _rounded(x, ROW_BLOCK) @ _rounded(weight, WEIGHT_BLOCK).T)


def _grouped_mm(device: torch.device) -> Result:
    lengths, n, k = [131, 0, 70], 136, 200
    data = RandomData(device, fp8=False)
    a, gradient = (data.addend((sum(lengths), columns)).bfloat16() for columns in (k, n))
    b_t = data.addend((len(lengths), k, n)).bfloat16()
    offs = torch.tensor(lengths, device=device).cumsum(0, dtype=torch.int32)
    result = gemmsmith.grouped_mm(a.requires_grad_(), b_t.requires_grad_(), offs)
    results = (result.detach(), *torch.autograd.grad(result, (a, b_t), gradient))

    groups = list(zip(a.split(lengths), _rounded(b_t, WEIGHT_BLOCK), gradient.split(lengths), strict=True))
    expected = (
        torch.cat([_rounded(x, ROW_BLOCK) @ weight for x, weight, _ in groups]),
        torch.cat([_rounded(dy, ROW_BLOCK) @ weight.T for _, weight, dy in groups]),
        torch.stack([_rounded(x.T, ROW_BLOCK) @ _rounded(dy.T, ROW_BLOCK).T for x, _, dy in groups]),
    )
    return max(map(_compare, results, expected))


def _transposed_layout(device: torch.device) -> Result:
    scales = RandomData(device, fp8=False).addend((2, 333, 7))
    return _compare_layout(gemmsmith.get_mn_major_tma_aligned_tensor(scales), scales, (336 * 7, 1, 336))


def _packed_layout(device: torch.device) -> Result:
    scales = _powers_of_two(device, 333, 7)
    return _compare_layout(gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales), _words(scales), (1, 336))


def _k_grouped_layout(device: torch.device) -> Result:
    blocks = [5, 1, 2]
    lengths = [count * BLOCK for count in blocks]
    scales = _powers_of_two(device, sum(blocks), 136)
    pack = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    packed = pack(scales, _integers(device, lengths), lengths, BLOCK, BLOCK)
    return _compare_layout(packed, torch.cat([_words(group.T).T for group in scales.split(blocks)]), (136, 1))


def _required_layout(device: torch.device) -> Result:
    scales = RandomData(device, fp8=False).addend((5, 7))
    return _compare_layout(gemmsmith.transform_sf_into_required_layout(scales, 5, 7 * BLOCK, ROW_BLOCK), scales, (1, 8))


def _compare_layout(result: Tensor, expected: Tensor, strides: tuple[int, ...]) -> Result:
    if result.stride() != strides:
        raise RuntimeError(f"the result has strides {result.stride()}, and not {strides}")
    return cases.relative_error([(result.double(), expected.double())]), 0.0


def _nvfp4(device: torch.device) -> Result:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (10, 0):
        raise NotApplicableError("needs a Blackwell GPU")
    rows, k, block = 128, 256, (1, 16)
    codes = gemmsmith.quantize(RandomData(device, fp8=False).addend((2, rows, k)), block, fp4=True)[0]
    scales = _powers_of_two(device, 2, rows, k // 16).to(torch.float8_e4m3fn)
    tiles = scales.view(torch.uint8).view(2, 4, 32, -1, 4).permute(0, 3, 2, 1, 4).contiguous()
    d = _output(device, rows, rows)
    gemmsmith.cublaslt_nvfp4_gemm_nt((codes[0], tiles[:1]), (codes[1], tiles[1:]), d)
    values = gemmsmith.dequantize((codes, scales), block).double()
    return _compare(d, values[0] @ values[1].T)


def _compare(result: Tensor, expected: Tensor) -> Result:
    limit = TOLERANCE_32_BIT if result.dtype == torch.float32 else TOLERANCE_16_BIT
    return cases.relative_error([(result, expected)]), limit


def _exact(operand: Operand) -> Tensor:
    return operand.values().double()


def _argument(operand: Operand, *, transposed: bool = False) -> Tensor | cases.Pair:
    """The operand as a call takes it. A transposed one is also stored that way."""
    data = operand.data.mT.contiguous() if transposed else operand.data
    if operand.scales is None:
        return data
    return data, operand.scales.mT.contiguous() if transposed else operand.scales


def _output(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.full(shape, math.nan, dtype=dtype, device=device)


def _integers(device: torch.device, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _powers_of_two(device: torch.device, *shape: int) -> Tensor:
    """Unlike the scales of bell-shaped data, they differ enough to show one that is taken for another."""
    exponents = torch.randint(5, shape, generator=torch.Generator().manual_seed(0))
    return ((1 << exponents) / 4).to(device)


def _words(scales: Tensor) -> Tensor:
    """Packed scales, with 0 in unused bytes."""
    return pack_ue8m0_to_int(torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4)))
