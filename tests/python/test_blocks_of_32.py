"""Scales for 32 of K, on both operands. test_catalogue.py runs them by each of Hopper's plans."""

from functools import partial

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tuning
from support.data import A_BLOCK, MX_BLOCK, RandomData
from support.dense import DenseGemm
from support.far_scales import FORMATS_OF_32, FarScales
from support.grouped import ContiguousGemm, MaskedGemm
from support.memory import SCALE_LAYOUTS

CALLS = {
    "few rows": partial(DenseGemm, m=6),
    "many rows": partial(DenseGemm, m=200),
    "psum": partial(ContiguousGemm, sizes=[70, 0, 21], psum=True, alignment=1),
    "masked": partial(MaskedGemm, counts=[20, 0, 3], capacity=24),
}
each_format = pytest.mark.parametrize("options", FORMATS_OF_32.values(), ids=FORMATS_OF_32)


@each_format
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_scales_from_both_ends_of_the_range(device, call, options):
    for scales in ("words", ("floats", "bytes"), ("words", "floats")):
        call(device, n=72, k=544, dtype=torch.float32, data=FarScales, **options | {"scales": scales}).verify()


@each_format
@pytest.mark.parametrize("layout", SCALE_LAYOUTS, ids=str)
def test_scales_in_any_strides(device, layout, options):
    for scales in ("floats", "words"):
        layouts = {"a_scales": layout, "b_scales": layout}
        DenseGemm(device, 70, 104, 160, layouts=layouts, **options | {"scales": scales}).verify()


def test_one_operand_in_longer_blocks(device):
    n, k = 200, 416
    for blocks in [(MX_BLOCK, (1, k)), (MX_BLOCK, (n, k)), ((1, k), MX_BLOCK), (A_BLOCK, (32, 32))]:
        DenseGemm(device, 70, n, k, blocks=blocks).verify()


@pytest.mark.gpu
@pytest.mark.hopper
@each_format
@pytest.mark.parametrize("scales", ["floats", "words"])
def test_every_tiling_gives_the_same_bits(options, scales):
    options = options | {"scales": scales, "data": RandomData, "dtype": torch.float32}
    gemm = DenseGemm(torch.device("cuda"), 140, 328, 1184, **options)
    gemmsmith.use_deterministic_algorithms(True)
    plans = tuning.candidates(gemm.run)
    assert all("x32_" in plan.kernel_name for plan in plans)
    tuning.compile_all(plans)
    gemm.verify()
    first = gemm.d.clone()
    for plan in plans:
        with tuning.forced(plan.fields):
            gemm.verify()
        assert torch.equal(gemm.d, first), plan.fields
