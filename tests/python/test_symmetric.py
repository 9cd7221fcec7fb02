"""batched_syrk and batched_symm."""

from functools import partial

import pytest
import torch

import gemmsmith
from support.batched import Symm, Syrk, verify_eagerly_and_in_a_graph, verify_every_candidate
from support.data import RandomData
from support.limits import verify_at_sm_limits
from support.memory import ALIGNED_COLUMNS, COLUMN_MAJOR, ODD_PITCH, poison
from support.refusals import assert_refused

CPU = torch.device("cpu")
CUDA = torch.device("cuda")
ALL_FP32 = {"operands": torch.float32, "dtype": torch.float32}
BLEND = {"alpha": 0.5, "beta": -2.0}

SYRK = partial(Syrk, batch=3, m=328, k=200)
SYMM = partial(Symm, batch=3, m=136, k=200)

SMALL = {
    "syrk": SYRK,
    "syrk with c": partial(SYRK, c="separate", **BLEND),
    "syrk fp32 odd strides": partial(SYRK, m=137, k=75, layouts={"a": ODD_PITCH, "d": ODD_PITCH}, **ALL_FP32),
    "symm": SYMM,
}
CASES = {
    "syrk 2-d": partial(SYRK, batch=None),
    "syrk in place": partial(SYRK, c="in-place", **BLEND),
    "syrk alpha": partial(SYRK, **BLEND),
    "syrk odd sizes": partial(SYRK, m=137, k=75),
    "syrk one row": partial(SYRK, m=1),
    "syrk no k": partial(SYRK, k=0, c="separate", **BLEND),
    "syrk transposed": partial(SYRK, layouts={"a": COLUMN_MAJOR}),
    "syrk into fp32": partial(SYRK, dtype=torch.float32),
    "syrk fp16": partial(SYRK, operands=torch.float16, dtype=torch.float16),
    "syrk fp32": partial(SYRK, **ALL_FP32),
    "syrk fp32 transposed": partial(SYRK, layouts={"a": ALIGNED_COLUMNS}, **ALL_FP32),
    "symm 2-d with c": partial(SYMM, batch=None, c="separate", **BLEND),
    "symm in place": partial(SYMM, c="in-place", **BLEND),
    "symm transposed": partial(SYMM, layouts={"a": COLUMN_MAJOR, "b": COLUMN_MAJOR}),
    "symm fp32 odd strides": partial(SYMM, m=137, k=75, layouts=dict.fromkeys("abd", ODD_PITCH), **ALL_FP32),
    "symm fp32 2-d": partial(SYMM, batch=None, **ALL_FP32),
}


def each(cases):
    return pytest.mark.parametrize("make", cases.values(), ids=cases)


@each(SMALL)
def test_sanitized_symmetric(device, make):
    make(device).verify()


@each(SMALL | CASES)
def test_is_exact(device, make):
    verify_eagerly_and_in_a_graph(make(device))


@pytest.mark.gpu
@pytest.mark.parametrize("make", [Syrk, Symm])
def test_is_exact_at_the_optimisers_size(make):
    verify_eagerly_and_in_a_graph(make(CUDA, 16, 576, 5120))


@pytest.mark.parametrize("make", [SYRK, SYMM], ids=["syrk", "symm"])
def test_at_any_sm_limit(device, make):
    verify_at_sm_limits(device, make(device))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"c": "separate", **BLEND}, {"layouts": {"a": COLUMN_MAJOR}}, ALL_FP32],
    ids=["plain", "with c", "transposed", "fp32"],
)
def test_every_candidate(options):
    verify_every_candidate(Syrk(CUDA, 19, 584, 200, **options))


def test_syrk_of_random_data_is_accurate_and_symmetric(device):
    gemm = SYRK(device, data=RandomData)
    gemm.verify()
    assert torch.equal(gemm.d, gemm.d.mT)


@pytest.mark.parametrize("make", [SYRK, SYMM], ids=["syrk", "symm"])
def test_beta_of_zero_ignores_c(device, make):
    gemm = make(device, c="separate", beta=0.0)
    poison(gemm.c)
    gemm.inputs_changed()
    gemm.verify()


@pytest.mark.parametrize("sizes", [(0, 8, 8), (3, 0, 8)])
@pytest.mark.parametrize("make", [Syrk, Symm])
def test_empty_output(make, sizes):
    make(CPU, *sizes).verify()


def assert_rounds(device, values, rounded, k):
    """`values` and `rounded` count TF32's last places above 1."""
    a = torch.zeros(len(values), k, device=device)
    a[:, 0] = 1 + torch.tensor(values, device=device) / 1024
    d = torch.empty(len(values), len(values), device=device)
    gemmsmith.batched_syrk(a, d)
    column = 1 + torch.tensor(rounded, device=device) / 1024
    assert d.tolist() == column.outer(column).tolist()


@pytest.mark.parametrize("k", [4, 3], ids=["aligned", "odd stride"])
def test_fp32_is_rounded_to_the_nearest_tf32(device, k):
    assert_rounds(device, [0.49, 0.51, 1.75, 1023.9], [0, 1, 2, 1024], k)


def test_ties_go_to_even_on_the_cpu():
    assert_rounds(CPU, [0.5, 1.5, 2.5], [0, 2, 2], 1)


# For each: the call, the error, the arguments that replace its own, and what the message must say.
REFUSALS = {
    "rank": (SYRK, RuntimeError, lambda g: {"a": g.a[None]}, ["[1, 3, 328, 200]", "[batch, M, K]"]),
    "two ranks": (SYRK, RuntimeError, lambda g: {"a": g.a[0]}, ["d has shape [3, 328, 328]", "[M, M]"]),
    "output shape": (SYRK, RuntimeError, lambda g: {"a": g.a.mT}, ["needs [3, 200, 200]"]),
    "dtype": (SYRK, RuntimeError, lambda g: {"a": g.a.int()}, ["a has dtype int32"]),
    "transposed d": (SYRK, RuntimeError, lambda g: {"d": g.d.mT}, ["last stride must be 1"]),
    "d overlaps a": (SYRK, RuntimeError, lambda g: {"a": g.d}, ["overlaps a"]),
    "c is d transposed": (SYRK, RuntimeError, lambda g: {"c": g.d.mT}, ["c has strides"]),
    "batch": (SYRK, RuntimeError, lambda g: {"a": g.a[:1].expand(2**16 + 1, -1, -1)}, ["largest batch is 65536"]),
    "beta": (SYRK, RuntimeError, lambda _: {"beta": float("inf")}, ["beta is inf"]),
    "beta's type": (SYRK, TypeError, lambda _: {"beta": "1"}, ["beta must be a float"]),
    "not square": (SYMM, RuntimeError, lambda g: {"a": g.b}, ["a has shape [3, 136, 200]", "square"]),
    "b's shape": (SYMM, RuntimeError, lambda g: {"b": g.b[:2]}, ["needs [3, 136, 200]"]),
    "b's dtype": (SYMM, RuntimeError, lambda g: {"b": g.b.float()}, ["b has dtype float32", "bfloat16"]),
    "d is b": (SYMM, RuntimeError, lambda g: {"d": g.b}, ["overlaps b"]),
    "b's type": (SYMM, TypeError, lambda _: {"b": None}, ["b must be a tensor"]),
}


@pytest.mark.parametrize(("make", "error", "change", "fragments"), REFUSALS.values(), ids=REFUSALS)
def test_refuses(make, error, change, fragments):
    gemm = make(CPU)
    assert_refused(gemm, error, fragments, change(gemm))
