"""fp8_gemm_nt_skip_head_mid."""

from functools import partial

import pytest
import torch

from support.batched import SkipHeadMid, verify_eagerly_and_in_a_graph, verify_every_candidate
from support.data import PER_ROW
from support.limits import verify_at_sm_limits
from support.memory import PADDED
from support.refusals import assert_refused

CPU = torch.device("cpu")
USUAL = (128, 64, 128)
FEW_ROWS = partial(SkipHeadMid, m=5, heads=3, splits=USUAL, k=400)
MANY_ROWS = partial(FEW_ROWS, m=600, heads=5)

both_families = pytest.mark.parametrize("make", [FEW_ROWS, MANY_ROWS], ids=["few rows", "many rows"])


@both_families
@pytest.mark.parametrize("splits", [USUAL, (37, 3, 50)], ids=str)
def test_sanitized_skip_head_mid(device, make, splits):
    make(device, splits=splits).verify()


@both_families
def test_is_exact(device, make):
    verify_eagerly_and_in_a_graph(make(device))


@pytest.mark.parametrize(
    "splits", [(64, 8, 32), (24, 16, 40), (128, 3, 128), (0, 8, 64), (64, 8, 0), (64, 0, 64), (1, 1, 1)], ids=str
)
def test_any_splits(device, splits):
    verify_eagerly_and_in_a_graph(FEW_ROWS(device, m=21, splits=splits))


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.float32, "recipe": PER_ROW}, {"layouts": {"d": PADDED}}, {"m": 1}, {"k": 0}],
    ids=["fp32 per row", "padded", "one row", "no k"],
)
def test_other_forms(device, options):
    verify_eagerly_and_in_a_graph(MANY_ROWS(device, **options))


@pytest.mark.parametrize("options", [{"m": 0}, {"heads": 0}], ids=str)
def test_empty_output(options):
    FEW_ROWS(CPU, **options).verify()


def test_at_any_sm_limit(device):
    verify_at_sm_limits(device, MANY_ROWS(device))


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [USUAL, (37, 3, 50)], ids=str)
def test_every_candidate(splits):
    verify_every_candidate(SkipHeadMid(torch.device("cuda"), 300, 33, splits, 1168))


def scales_in_the_last_columns_of_d(gemm):
    return {"a": (gemm.a[0], gemm.d.view(torch.float32)[:, -4:])}


# For each: the error, the arguments that replace the call's own, and what the message must say.
REFUSALS = {
    "negative": (RuntimeError, lambda _: {"head_splits": (257, 64, -1)}, ["head_splits is (257, 64, -1)"]),
    "only mid": (RuntimeError, lambda _: {"head_splits": (0, 64, 0)}, ["left + right must be positive"]),
    "huge": (RuntimeError, lambda _: {"head_splits": (2**62, 0, 2**62)}, ["each must be from 0"]),
    "part of a head": (RuntimeError, lambda _: {"head_splits": (128, 64, 100)}, ["[768, 400]", "228"]),
    "no room for mid": (RuntimeError, lambda g: {"d": g.d[:, :768]}, ["[5, 768]", "needs [5, 960]"]),
    "k": (RuntimeError, lambda g: {"a": (g.a[0][:, :256], g.a[1])}, ["[5, 256]", "same K"]),
    "rows overlap": (RuntimeError, lambda g: {"d": g.d.as_strided((5, 960), (768, 1))}, ["overlaps itself"]),
    "input in d": (RuntimeError, scales_in_the_last_columns_of_d, ["overlaps a's scale tensor"]),
    "two splits": (TypeError, lambda _: {"head_splits": (128, 128)}, ["head_splits", "3 integers"]),
    "no splits": (TypeError, lambda _: {"head_splits": None}, ["head_splits", "None"]),
}


@pytest.mark.parametrize(("error", "change", "fragments"), REFUSALS.values(), ids=REFUSALS)
def test_refuses(error, change, fragments):
    gemm = FEW_ROWS(CPU)
    assert_refused(gemm, error, fragments, change(gemm))
