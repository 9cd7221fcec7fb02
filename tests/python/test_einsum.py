"""einsum and fp8_einsum."""

import random
from functools import partial

import pytest
import torch

import gemmsmith
from gemmsmith.testing import calc_diff
from support.batched import Einsum, Order, verify_eagerly_and_in_a_graph, verify_every_candidate
from support.data import BF16, FP8, PER_ROW, RandomData
from support.limits import verify_at_sm_limits
from support.memory import COLUMN_MAJOR, ODD_PITCH, PADDED, SPREAD
from support.refusals import assert_refused

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
FP32 = torch.float32


def case(expr, sizes, **options):
    """`sizes` has one for each letter, in the order in which they first appear."""
    letters = dict.fromkeys(filter(str.isalpha, expr))
    return partial(Einsum, expr=expr, sizes=dict(zip(letters, sizes, strict=True)), **options)


HEADS = case("bhr,hdr->bhd", (5, 3, 200, 72), layouts={"b": PADDED})
FP8_HEADS = case("bhr,hdr->bhd", (5, 3, 400, 136), operands=FP8)
SUMMED = case("bmk,bnk->mn", (7, 72, 104, 136), dtype=FP32, c="in-place")

SMALL = {"bf16 heads": HEADS, "fp8 heads": FP8_HEADS, "summed": SUMMED}
CASES = {
    "many rows": case("bhr,hdr->bhd", (300, 3, 200, 136)),
    "one head": case("bhr,hdr->bhd", (5, 1, 200, 72)),
    "transposed b": case("bhd,hdr->bhr", (5, 3, 72, 200), layouts={"b": PADDED}),
    "both transposed": case("bhd,bhr->hdr", (77, 3, 72, 200), dtype=FP32, c="in-place"),
    "odd sizes": case("bhr,hdr->bhd", (5, 3, 37, 19), c="separate"),
    "swapped": case("gmk,gnk->gnm", (3, 72, 200, 5)),
    "shared b": case("gmk,nk->gmn", (3, 5, 200, 72), layouts={"a": Order((0, 1, 2), padding=8)}),
    "host loop": case("ghmk,hgnk->ghmn", (2, 3, 5, 200, 72)),
    "no k": case("bhr,hdr->bhd", (5, 3, 0, 72), c="separate"),
    "fp8 many rows": case("bhr,hdr->bhd", (300, 3, 400, 200), operands=FP8),
    "fp8 transposed b": case("bhd,hdr->bhr", (5, 3, 400, 136), operands=FP8),
    "fp8 gradient": case("bhd,bhr->hdr", (200, 3, 72, 136), operands=FP8, recipe=PER_ROW, dtype=FP32, c="in-place"),
    "129 summed": case("bmk,bnk->mn", (129, 128, 64, 192)),
    "one summed": case("bmk,bnk->mn", (1, 64, 64, 64)),
    "summed odd sizes": case("bmk,bnk->mn", (7, 9, 37, 19), dtype=FP32, c="separate"),
    "summed transposed": case("bkm,bkn->mn", (7, 104, 72, 136), layouts={"a": Order((0, 1, 2), padding=8)}),
}
# These differ from the cases above only in how the string is read.
READINGS = {
    "dense": case("mk,kn->mn", (5, 40, 7), operands=torch.float16, dtype=torch.float16),
    "merged": case("xyij,uvij->xyuv", (2, 3, 4, 5, 6, 7)),
    "outer product": case("m,n->mn", (5, 7)),
    "dot product": case("k,k->", (40,)),
    "batch of dot products": case("bk,bk->b", (5, 40)),
    "matrix and vector": case("mk,k->m", (5, 40), layouts={"d": SPREAD}),
    "vector and matrix": case("k,nk->n", (40, 5), layouts={"d": SPREAD}),
    "batch of sums": case("gbmk,gbnk->gmn", (2, 3, 5, 40, 7), c="in-place"),
    "no products": case("bmk,bnk->mn", (0, 5, 40, 7)),
    "no output": case("bhr,hdr->bhd", (0, 3, 40, 7)),
    "batch beyond one problem": case("gmk,gnk->gmn", (2**16 + 3, 1, 2, 2), c="in-place"),
    "fp8 swapped": case("gmk,gnk->gnm", (2, 5, 200, 7), operands=FP8, recipe=PER_ROW),
    "fp8 merged rows": case("xyk,nk->xyn", (2, 3, 200, 130), operands=FP8),
    "fp8 scales that do not merge": case(
        "xyk,nk->xyn", (2, 3, 200, 130), operands=FP8, layouts={"a_scales": COLUMN_MAJOR}
    ),
    "fp8 host loop": case("ghmk,hgnk->ghmn", (2, 3, 5, 200, 130), operands=FP8, c="separate"),
    "fp8 swapped host loop": case("ghmk,hgnk->ghnm", (2, 3, 5, 200, 7), operands=FP8, recipe=PER_ROW),
}
LARGE = {
    "padded weights": case("bhr,hdr->bhd", (4, 128, 512, 128), layouts={"b": PADDED}),
    "fp8 weights": case("bhr,hdr->bhd", (128, 8, 4096, 1024), operands=FP8),
    "4096 summed": case("bmk,bnk->mn", (4096, 128, 128, 384), dtype=FP32, c="in-place"),
    "bf16 to fp32": case("mk,nk->mn", (4, 7168, 64), dtype=FP32),
}
MODERATE = {
    "bf16": case("bhr,hdr->bhd", (140, 45, 200, 328)),
    "fp8": case("bhr,hdr->bhd", (140, 45, 400, 328), operands=FP8),
    "summed": case("bmk,bnk->mn", (37, 140, 104, 328), dtype=FP32, c="in-place"),
}


def each(cases):
    return pytest.mark.parametrize("make", cases.values(), ids=cases)


@each(SMALL)
def test_sanitized_einsum(device, make):
    make(device).verify()


@each(SMALL | CASES)
def test_is_exact(device, make):
    verify_eagerly_and_in_a_graph(make(device))


@each(READINGS)
def test_reads_any_gemm(make):
    make(CPU).verify()


@pytest.mark.gpu
@each(LARGE)
def test_is_exact_at_model_sizes(make):
    verify_eagerly_and_in_a_graph(make(CUDA))


@each(SMALL)
def test_at_any_sm_limit(device, make):
    verify_at_sm_limits(device, make(device))


@each(SMALL)
def test_is_accurate_on_random_data(device, make):
    make(device, data=RandomData).verify()


@pytest.mark.parametrize("name", ["bf16 heads", "transposed b", "both transposed", "swapped", "shared b", "no k"])
def test_runs_in_cublaslt(device, name):
    (SMALL | CASES)[name](device).verify(use_cublaslt=True)


@pytest.mark.gpu
@each(MODERATE)
def test_every_candidate(make):
    verify_every_candidate(make(CUDA))


@pytest.mark.gpu
@pytest.mark.parametrize("expr", ["bhr,hdr->bhd", "bhd,hdr->bhr"])
@pytest.mark.parametrize("rows", [4, 128])
@pytest.mark.parametrize(("h", "r", "d"), [(128, 512, 128), (8, 4096, 1024)])
def test_rounds_as_pytorch_does(expr, rows, h, r, d):
    data = RandomData(CUDA)
    a = data.values((rows, h, r if expr.startswith("bhr") else d), BF16)
    b = data.values((h, d, r + 128), BF16)[:, :, :r]
    expected = torch.einsum(expr, a, b)
    result = torch.full(expected.shape, torch.nan, dtype=BF16, device=CUDA)
    gemmsmith.einsum(expr, a, b, result)
    difference = calc_diff(result, expected).item()
    assert difference < 1e-10, f"{(result != expected).sum().item()} of {result.numel()} elements differ"


@pytest.mark.gpu
def test_a_sum_of_millions_of_terms_does_not_drift():
    gemmsmith.use_deterministic_algorithms(True)  # so that one block adds them all
    a, b = torch.randn(2, 8192, 64, 384, device=CUDA, generator=torch.Generator(CUDA).manual_seed(0)).to(BF16)
    d = torch.empty(64, 64, device=CUDA)
    gemmsmith.einsum("bmk,bnk->mn", a, b, d)
    expected = torch.bmm(a.double(), b.double().mT).sum(0)
    assert (d - expected).norm() / expected.norm() < 1e-4


def random_einsum(generator):
    """Up to two letters of each kind, in any order, in tensors whose dimensions lie in memory in any order."""
    while True:
        batch, of_a, of_b, summed = (list(pair[: generator.randint(0, 2)]) for pair in ("gH", "mX", "nY", "kZ"))
        terms = {"a": batch + of_a + summed, "b": batch + of_b + summed, "d": batch + of_a + of_b}
        if max(map(len, terms.values())) <= 4:
            break
    for term in terms.values():
        generator.shuffle(term)
    contiguous = [terms["d"].index(generator.choice(of_a + of_b))] if of_a + of_b else []

    def layout(name, last=()):
        axes = [axis for axis in range(len(terms[name])) if axis not in last]
        if generator.random() < 0.5:
            generator.shuffle(axes)
        return Order((*axes, *last), padding=generator.choice([0, 0, 3]))

    sizes = {letter: generator.choice([1, 2, 3, 5]) for letter in batch + of_a + of_b + summed}
    sizes |= {terms["d"][axis]: 4 for axis in contiguous}
    layouts = {"a": layout("a"), "b": layout("b"), "d": layout("d", contiguous)}
    c = generator.choice([None, "in-place", "separate"])
    if c == "separate":
        layouts["c"] = layout("d", contiguous)
    expr = "{},{}->{}".format(*map("".join, terms.values()))
    return partial(Einsum, CPU, expr, sizes, c=c, dtype=FP32, layouts=layouts)


def test_random_expressions_and_strides():
    generator = random.Random(0)
    for _ in range(400):
        make = random_einsum(generator)
        try:
            make().verify()
        except (AssertionError, RuntimeError) as failure:
            raise AssertionError(make) from failure


@pytest.mark.parametrize("expr", ["mk,nk", " m k ,\tnk -> mn\n", "Zk,ak", "qA,BA->qB"])
def test_spellings_of_one_gemm(expr):
    case("mk,nk->mn", (5, 40, 7))(CPU).verify(expr=expr)


def test_implied_output_is_in_alphabetical_order():
    case("nk,mk->mn", (5, 40, 7))(CPU).verify(expr="nk,mk")


def test_one_problem_serves_indices_that_merge_or_repeat():
    for make, problems in [(READINGS["merged"], 1), (CASES["shared b"], 1), (CASES["host loop"], 2)]:
        before = gemmsmith.stats()["cpu_calls"]
        make(CPU).verify()
        assert gemmsmith.stats()["cpu_calls"] - before == problems


def test_takes_an_expanded_operand(device):
    gemm = HEADS(device)
    b = gemm.b[:1].expand_as(gemm.b)
    gemm.run(b=b)
    gemm.data.judge(gemm.d, torch.einsum(gemm.expr, gemm.a.double(), b.double()))


def packed(scales):
    """Power-of-two scales as UE8M0 bytes, four to a word along the last dimension."""
    exponents = torch.nn.functional.pad(scales.log2().round() + 127, (0, -scales.shape[-1] % 4))
    return exponents.to(torch.uint8).contiguous().view(torch.int32)


@pytest.mark.parametrize("expr", ["ghmk,hgnk->ghmn", "ghmk,hgnk->ghnm"])
def test_takes_packed_scales(device, expr):
    gemm = case(expr, (2, 3, 8, 656, 40), operands=FP8, recipe=PER_ROW)(device)
    a, b = ((data, packed(scales)) for data, scales in (gemm.a, gemm.b))
    gemm.verify(a=a, b=b)
    gemm.verify(b=b, recipe=None)


def empty(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


# For each: the call, the arguments that replace its own, and what the message must say.
REFUSALS = {
    "one operand": (HEADS, lambda _: {"expr": "bhr->bh"}, ["'bhr->bh'", "two operands"]),
    "three operands": (HEADS, lambda _: {"expr": "bhr,hdr,d->bh"}, ["two operands"]),
    "ellipsis": (HEADS, lambda _: {"expr": "...r,hdr->\nbhd"}, ["'.'", "one letter"]),
    "not ascii": (HEADS, lambda _: {"expr": "bhé,hdé->bhd"}, ["'?'"]),
    "two arrows": (HEADS, lambda _: {"expr": "bhr,hdr->bhd->"}, ["d's indices", "'-'"]),
    "diagonal": (HEADS, lambda _: {"expr": "bbr,bdr->bd"}, ["repeat the index b"]),
    "lone sum": (HEADS, lambda _: {"expr": "bhr,hdr->hd"}, ["index b is only in a"]),
    "new index": (HEADS, lambda _: {"expr": "bhr,hdr->bhdx"}, ["index x"]),
    "five indices": (HEADS, lambda _: {"expr": "abc,def"}, ["d may have at most 4"]),
    "rank": (HEADS, lambda g: {"a": g.a[0]}, ["a has shape [3, 200]", "[b, h, r]"]),
    "summed size": (HEADS, lambda g: {"b": g.b[..., :8]}, ["[3, 72, 8]", "index r", "both 8 and 200"]),
    "broadcast": (HEADS, lambda g: {"b": g.b[:1]}, ["index h", "both 1 and 3"]),
    "output size": (HEADS, lambda g: {"d": g.d[..., :8]}, ["d has shape [5, 3, 8]", "index d"]),
    "dtype": (HEADS, lambda g: {"a": g.a.float()}, ["a has dtype float32"]),
    "two dtypes": (HEADS, lambda g: {"b": g.b.half()}, ["float16"]),
    "batch is contiguous": (HEADS, lambda _: {"d": empty(5, 72, 3).mT}, ["d has strides [216, 1, 3]"]),
    "d overlaps itself": (HEADS, lambda g: {"d": g.d[:1].expand_as(g.d)}, ["[5, 3, 72]", "overlaps itself"]),
    "d overlaps a": (HEADS, lambda g: {"d": g.a[..., :72]}, ["overlaps a"]),
    "c shape": (HEADS, lambda _: {"c": empty(3, 5, 72)}, ["c has shape [3, 5, 72]"]),
    "c dtype": (HEADS, lambda g: {"c": g.d.float()}, ["c has dtype float32"]),
    "c order": (HEADS, lambda _: {"c": empty(5, 72, 3).mT}, ["c has strides [216, 1, 3]"]),
    "c overlaps d": (HEADS, lambda g: {"c": g.d[:1].expand_as(g.d)}, ["partly overlaps d"]),
    "three sums": (
        SUMMED,
        lambda _: {"expr": "ijkm,kjin->mn", "a": empty(2, 2, 2, 72), "b": empty(2, 2, 2, 136), "c": None},
        ["cannot be read as two"],
    ),
    "sum in cublaslt": (SUMMED, lambda _: {"use_cublaslt": True}, ["use_cublaslt", "'bmk,bnk->mn'"]),
    "strides in cublaslt": (
        HEADS,
        lambda _: {"a": empty(5, 200, 3).mT, "d": empty(72, 3, 5).permute(2, 1, 0), "use_cublaslt": True},
        ["a has strides [600, 1, 3]", "cuBLASLt"],
    ),
    "too many products": (
        SUMMED,
        lambda g: {"a": g.a[:1].expand(2**16 + 1, -1, -1), "b": g.b[:1].expand(2**16 + 1, -1, -1), "c": None},
        ["65537 products", "65536"],
    ),
    "scale shape": (FP8_HEADS, lambda g: {"a": (g.a[0], g.a[1].transpose(0, 1))}, ["[3, 5, 4]", "needs [5, 3, 4]"]),
    "scale rank": (FP8_HEADS, lambda g: {"b": (g.b[0], g.b[1][0])}, ["b's scale tensor", "[h, d, r]"]),
    "scale dtype": (FP8_HEADS, lambda g: {"b": (g.b[0], g.b[1].half())}, ["b's scale tensor", "float16"]),
    "other recipe": (FP8_HEADS, lambda _: {"recipe": PER_ROW}, ["b's scales", "needs [3, 136, 4]"]),
    "fp4": (FP8_HEADS, lambda g: {"b": (empty(3, 136, 200, dtype=torch.int8), g.b[1])}, ["FP4"]),
    "blocks along rows": (FP8_HEADS, lambda _: {"d": empty(136, 3, 5).permute(2, 1, 0)}, ["128x128"]),
    "two scaled sums": (
        FP8_HEADS,
        lambda _: {"expr": "bhr,hdr->bd", "d": empty(5, 136)},
        ["only one summed index"],
    ),
    "two blocked indices": (
        FP8_HEADS,
        lambda _: {"expr": "bhr,gdr->bhgd", "d": empty(5, 3, 3, 136)},
        ["only one index that a lacks"],
    ),
}
WRONG_TYPES = {
    "expr": (HEADS, lambda _: {"expr": b"bhr,hdr->bhd"}, ["expr", "string"]),
    "operand": (HEADS, lambda _: {"b": None}, ["b must be a tensor"]),
    "c": (HEADS, lambda _: {"c": 1}, ["c must be a tensor"]),
    "flag": (HEADS, lambda _: {"use_cublaslt": "yes"}, ["use_cublaslt"]),
    "pair": (FP8_HEADS, lambda g: {"a": g.a[0]}, ["(data, scales)"]),
    "recipe": (FP8_HEADS, lambda _: {"recipe": (1, 128)}, ["recipe", "3 integers"]),
}


@pytest.mark.parametrize(
    ("error", "make", "change", "fragments"),
    [
        pytest.param(error, *row, id=name)
        for error, rows in [(RuntimeError, REFUSALS), (TypeError, WRONG_TYPES)]
        for name, row in rows.items()
    ],
)
def test_refuses(error, make, change, fragments):
    gemm = make(CPU, c=None, layouts={"d": ODD_PITCH})
    assert_refused(gemm, error, fragments, change(gemm))
