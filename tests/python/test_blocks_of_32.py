"""Scales for 32 of K, on both operands. test_catalogue.py runs them by each of Hopper's plans."""

from functools import partial

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tuning
from support.data import A_BLOCK, MX_BLOCK, RandomData
from support.dense import DenseGemm
from support.far_scales import FORMATS_OF_32, MXFP8, MXFP8_BY_MXFP4, WIDENED, FarScales
from support.grouped import ContiguousGemm, MaskedGemm
from support.memory import SCALE_LAYOUTS, bits
from support.picked_weights import assert_same_values
from support.prepacked import PackedDense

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


def widened_plans(gemm):
    plans = [plan for plan in tuning.candidates(gemm.run) if "widens=1" in plan.fields]
    assert plans
    return plans


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("options", [MXFP8, MXFP8_BY_MXFP4], ids=["mxfp8", "mxfp4"])
@pytest.mark.parametrize("make", WIDENED.values(), ids=WIDENED)
def test_widening_changes_no_value(make, options):
    gemm = make(torch.device("cuda"), m=1100, n=2312, k=1184, **options)
    with tuning.forced(widened_plans(gemm)[0].fields):
        gemm.verify()


@pytest.mark.gpu
@pytest.mark.hopper
def test_every_code_with_every_scale_is_exact_when_widened():
    """Row i of `a` holds code i, and `b` holds ones. Some products are subnormal in FP32, and some overflow."""
    gemm = DenseGemm(torch.device("cuda"), 256, 256, 128, dtype=torch.float32, **MXFP8 | {"scales": "bytes"})
    bits(gemm.a[0]).fill_(0)
    bits(gemm.b[0]).fill_(0)
    gemm.a[0].view(torch.uint8)[:, 40] = torch.arange(256, device="cuda")
    bits(gemm.b[0])[:, 40] = 0x38
    with tuning.forced(widened_plans(gemm)[0].fields):
        for byte in range(256):
            gemm.a[1][:, 1] = byte
            gemm.b[1][:, 1] = 117 + torch.arange(256, device="cuda") % 11
            gemm.inputs_changed()
            gemm.run()
            assert_same_values(gemm.d, gemm.expected())


@pytest.mark.gpu
@pytest.mark.hopper
def test_packed_weights_are_widened_only_for_many_rows():
    for m, widens in [(300, False), (4000, True)]:
        gemm = PackedDense(torch.device("cuda"), m=m, n=7168, k=2048, **MXFP8)
        assert ("widens=1" in tuning.candidates(gemm.run)[0].fields) == widens
        gemm.verify()
