"""GEMMSMITH_CHECK names bad values on the device, and passes right results.

The variable is read once, so each level gets one new process.
"""

import pytest
import torch

import gemmsmith
from support.data import A_BLOCK, BF16, E5M2, FP4, FP8, MX_BLOCK, RandomData
from support.dense import BOTH_FAMILIES, DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.memory import is_poisoned
from support.operations import OPERATIONS
from support.processes import in_new_process
from support.streams import capture

pytestmark = pytest.mark.process

LARGEST = 2**31 - 1

# For each: the operation, and the index and the value of a bad entry.
BAD_ENTRIES = [
    ("fp8 contiguous nt", 5, 3),
    ("fp8 contiguous nt", 255, -2),
    ("bf16 contiguous nn", 0, LARGEST),
    ("fp8 psum", 0, -1),
    ("fp8 psum", 2, 60),
    ("bf16 psum", 2, 257),
    ("fp8 masked", 1, -1),
    ("fp8 masked", 2, 25),
    ("bf16 masked", 0, LARGEST),
    ("fp8 k-grouped nt", 1, -1),
    ("fp8 k-grouped tn", 2, 78),
    ("bf16 k-grouped", 0, 199),  # it would fit, but ks_cpu says 200
    ("bf16 k-grouped psum", 2, 100),
    ("bf16 k-grouped psum", 2, LARGEST),
]


def refuse_bad_entries(device):
    for operation, index, value in BAD_ENTRIES:
        gemm = OPERATIONS[operation](device)
        name = "masked_m" if isinstance(gemm, MaskedGemm) else "grouped_layout"
        gemm.layout[index] = value
        with pytest.raises(RuntimeError, match=rf"^{gemm.name}: {name}\[{index}\] is {value}, "):
            gemm.run()
        assert is_poisoned(gemm.d)
        gemm.set_layout(gemm.layout_values)
        gemm.verify()

    gemm = KGroupedGemm(device, [64, 64], 8, 8, recipe=(1, 1, 32), ks_cpu=False)
    gemm.layout[0] = 63
    gemm.layout[1] = 65
    with pytest.raises(RuntimeError, match="need 5 blocks of scales, and there are 4"):
        gemm.run()
    scales = torch.tensor([[1, 2], [4, 0.75]], device=device)
    with pytest.raises(RuntimeError, match=r"sf holds 0\.75 in row 1 .* disable_ue8m0_cast=True"):
        gemmsmith.transform_sf_into_required_layout(scales, 2, 64, MX_BLOCK)


def pass_right_results(device):
    for make in OPERATIONS.values():
        make(device, data=RandomData).verify()
    for shape in BOTH_FAMILIES:
        DenseGemm(device, *shape, c="in-place", alpha=0.3, bias=BF16, data=RandomData).verify()
    DenseGemm(device, 8, 136, 7168, operands=E5M2, data=RandomData).verify()
    DenseGemm(device, 8, 136, 7168, operands=BF16, dtype=torch.float32, data=RandomData).verify()
    ContiguousGemm(device, [0, 130, 0], 136, 400, psum=True, m=600, data=RandomData).verify()
    KGroupedGemm(device, [130, 0, 64], 72, 136, c="in-place", data=RandomData).verify()
    KGroupedGemm(device, [130, 0, 64], 72, 136, recipe=(1, 1, 32), data=RandomData).verify()
    for operands, scales in [((FP8, FP4), "words"), ((FP8, FP4), "floats"), (FP4, "bytes")]:
        options = {"operands": operands, "scales": scales, "blocks": (A_BLOCK, MX_BLOCK), "data": RandomData}
        MaskedGemm(device, [3, 9], 16, 72, 416, **options).verify()

    gemm = OPERATIONS["fp8 masked"](device)
    capture(device, gemm.run)()  # nothing can be read back during a capture, which must still succeed
    gemm.check()


def survive(work, device):
    """pytest's own failures cannot be sent between processes."""
    try:
        work(device)
    except pytest.fail.Exception as failure:
        raise AssertionError(str(failure)) from None


def test_first_level_names_the_bad_value_before_anything_is_written(device):
    in_new_process(survive, refuse_bad_entries, device, environment={"GEMMSMITH_CHECK": 1})


def test_second_level_passes_right_results(device):
    in_new_process(pass_right_results, device, environment={"GEMMSMITH_CHECK": 2})
