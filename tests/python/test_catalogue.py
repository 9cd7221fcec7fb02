"""Forces every plan that the planner could pick, so that no kernel is first run by a user."""

import re
from functools import partial

import pytest
import torch

from gemmsmith._ffi import tuning
from support.data import BF16, FP4_WEIGHTS, PER_ROW
from support.dense import DenseGemm
from support.far_scales import FORMATS_OF_32, FarScales
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.limits import each_sm_limit
from support.memory import ALIGNED_COLUMNS, ODD_PITCH
from support.operations import every_operation
from support.picked_weights import PickedWeights, any_bytes

pytestmark = pytest.mark.gpu

# Few enough tiles for K to be split, with warpgroups that have no rows and a pair whose second block has no tile.
SPLIT = partial(DenseGemm, m=140, n=328, k=1168, alpha=2.0, bias=BF16)
ONE_ROW = partial(DenseGemm, m=1, n=200, k=1040)
# Several tiles for each block, which fills the rings and defers stores.
PERSISTENT = partial(DenseGemm, m=1100, n=7432, k=400)
CONTIGUOUS = partial(ContiguousGemm, sizes=[300, 0, 9, 128, 70, 33], n=4488, k=400, alignment=48)
MASKED = partial(MaskedGemm, counts=[260, 0, 3, 17, 64, 129] * 3, capacity=260, n=1608, k=400)
K_GROUPED = partial(KGroupedGemm, lengths=[400, 0, 77, 128], m=520, n=1608)
GRADIENT = {"recipe": PER_ROW, "dtype": torch.float32, "c": "in-place"}
UNALIGNED = {"layouts": {"d": ODD_PITCH}}

CALLS = {
    **{
        f"{kind} {name}": partial(make, **operands, **options)
        for kind, operands in {"fp8": {}, "bf16": {"operands": BF16}}.items()
        for name, make, options in [
            ("split", SPLIT, {}),
            ("split with c", SPLIT, {"c": "separate"}),
            ("one row", ONE_ROW, {}),
            ("persistent", PERSISTENT, {}),
            ("persistent unaligned", PERSISTENT, UNALIGNED),
            ("rows", CONTIGUOUS, {}),
            ("rows unaligned", CONTIGUOUS, UNALIGNED),
            ("psum", CONTIGUOUS, {"psum": True}),
            ("masked", MASKED, {}),
            ("k-grouped", K_GROUPED, {}),
        ]
    },
    **{
        f"fp4 {name} with {scales}": partial(make, k=k, **FP4_WEIGHTS | {"scales": ("floats", scales)})
        for scales in ("words", "floats")
        for name, make, k in [
            ("split", SPLIT, 1184),
            ("one row", ONE_ROW, 1056),
            ("persistent", PERSISTENT, 416),
            ("rows", CONTIGUOUS, 416),
            ("masked", MASKED, 416),
        ]
    },
    **{
        f"{kind} {name}": partial(make, k=k, **operands, **options)
        for kind, operands in FORMATS_OF_32.items()
        for name, make, k, options in [
            ("split with c", SPLIT, 1184, {"c": "separate"}),
            ("one row", ONE_ROW, 1056, {}),
            ("persistent", PERSISTENT, 416, {"layouts": {"a_scales": ALIGNED_COLUMNS}}),
            ("with far scales", PERSISTENT, 544, {"data": FarScales}),
            ("rows", CONTIGUOUS, 416, {}),
            ("masked", MASKED, 416, {}),
        ]
    },
    # A deferred store is spread over the next tile's first two blocks of K, which may not both exist.
    **{
        f"{kind} persistent with k of {k}": partial(PERSISTENT, k=k, alpha=2.0, bias=BF16, **operands)
        for kind, operands in {"fp8": {}, "bf16": {"operands": BF16}}.items()
        for k in (64, 144, 272)
    },
    **{f"fp8 rows with k of {k}": partial(CONTIGUOUS, n=17000, k=k) for k in (64, 144)},
    "fp8 persistent into fp32": partial(PERSISTENT, dtype=torch.float32, bias=BF16),
    "fp4 with any scales": partial(PERSISTENT, k=416, data=partial(PickedWeights, bytes_for=any_bytes), **FP4_WEIGHTS),
    "fp8 into fp32": partial(SPLIT, dtype=torch.float32, c="in-place"),
    "bf16 transposed": partial(SPLIT, m=328, operands=BF16, form="tn"),
    "weight gradient split": partial(SPLIT, **GRADIENT),
    "weight gradient persistent": partial(PERSISTENT, **GRADIENT),
}


def verify_each(gemm, plans):
    tuning.compile_all(plans)
    for plan in plans:
        with tuning.forced(plan.fields):
            try:
                gemm.verify()
            except AssertionError as failure:
                raise AssertionError(f"{plan.kernel_name} with {plan.fields}") from failure


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_every_candidate(make):
    gemm = make(torch.device("cuda"))
    plans = tuning.candidates(gemm.run)
    assert len(plans) > 1
    verify_each(gemm, plans)


TAIL_SPLITS = {
    "dense": partial(DenseGemm, m=600, n=1416, k=1040, alpha=2.0, bias=BF16),
    "one short column": partial(DenseGemm, m=1300, n=200, k=1040),
    "into fp32": partial(DenseGemm, m=600, n=1416, k=1040, dtype=torch.float32, c="in-place"),
    "weight gradient": partial(DenseGemm, m=600, n=1416, k=1040, **GRADIENT),
    "rows": partial(CONTIGUOUS, n=1160, k=1040),
    "psum": partial(CONTIGUOUS, n=1160, k=1040, psum=True),
    "masked": partial(MASKED, counts=[260, 0, 3, 129], n=1160, k=1040),
}


@pytest.mark.hopper
@pytest.mark.parametrize("make", TAIL_SPLITS.values(), ids=TAIL_SPLITS)
def test_halved_last_rounds(make):
    """The number of SMs decides whether the tail wave is split, and which tiles are in it.

    A kernel that cannot halve refuses the field.
    """
    gemm = make(torch.device("cuda"))
    for _ in each_sm_limit(torch.device("cuda"), (4, 6, 8, 10, 14, 18, 22, 26)):
        plans = [
            plan
            for plan in tuning.candidates(gemm.run)
            if re.search("(rotated=1|left_parts=2).*streams_k=0", plan.fields)
        ]
        assert plans
        verify_each(gemm, [plan._replace(fields=f"{plan.fields} splits_tail=1") for plan in plans])


@every_operation
def test_best_candidates_of_every_operation(make):
    """Small enough to run under compute-sanitizer."""
    gemm = make(torch.device("cuda"))
    for plan in tuning.candidates(gemm.run)[:2]:
        with tuning.forced(plan.fields):
            gemm.verify()
