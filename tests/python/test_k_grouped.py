"""Groups along K: the weight gradients of experts. Gaps and spare room always hold NaN."""

import random

import pytest
import torch

from support import memory
from support.data import BF16, E5M2, FP8, RandomData
from support.grouped import KGroupedGemm
from support.limits import verify_at_sm_limits
from support.memory import bits
from support.streams import capture

M, N = 200, 328
LARGEST = 2**31 - 1
CALLS = {"fp8 nt": {"form": "nt"}, "fp8 tn": {}, "bf16 tn": {"operands": BF16}}
LENGTHS = {
    "whole blocks": [256, 0, 128, 384],
    "multiples of 16": [16, 144, 0, 320],
    "any": [1, 0, 200, 129, 7, 0],
    "all empty": [0, 0],
    "one group": [333],
}

every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
both_kinds = pytest.mark.parametrize("operands", [FP8, BF16], ids=str)


@every_call
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize("ks_cpu", [True, False], ids=["host copy", "device only"])
def test_lengths(device, call, lengths, ks_cpu):
    KGroupedGemm(device, lengths, M, N, **call, ks_cpu=ks_cpu).verify()
    KGroupedGemm(device, lengths, M, N, **call, ks_cpu=ks_cpu, c="in-place").verify()


@every_call
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("c", [None, "in-place", "separate"])
def test_outputs(device, call, dtype, c):
    KGroupedGemm(device, [130, 0, 64], M, N, **call, dtype=dtype, c=c).verify()
    KGroupedGemm(device, [130, 0, 64], M, N, **call, dtype=dtype, c=c, data=RandomData).verify()


@every_call
@pytest.mark.parametrize(("m", "n"), [(1, 1), (3, 257), (129, 5)])
def test_awkward_sizes(device, call, m, n):
    KGroupedGemm(device, [130, 0, 64], m, n, **call, c="separate").verify()


@both_kinds
@pytest.mark.parametrize("alignment", [1, 24, 32, 128, 256])
@pytest.mark.parametrize("ks_cpu", [True, False], ids=["host copy", "device only"])
def test_psum_layout(device, operands, alignment, ks_cpu):
    options = {"operands": operands, "alignment": alignment, "ks_cpu": ks_cpu}
    KGroupedGemm(device, LENGTHS["any"], M, N, psum=True, c="in-place", **options).verify()


def test_empty_list_means_no_host_copy(device):
    KGroupedGemm(device, LENGTHS["any"], M, N, psum=True).verify(ks_cpu=[])


@every_call
def test_lengths_ignore_the_alignment(device, call):
    KGroupedGemm(device, LENGTHS["any"], M, N, **call, alignment=96).verify()


@every_call
def test_hundreds_of_groups(device, call):
    KGroupedGemm(device, random.Random(0).choices([0, 1, 16, 130], k=300), 24, 40, **call).verify()


@pytest.mark.parametrize("form", ["nt", "tn"])
def test_e5m2_gradients(device, form):
    KGroupedGemm(device, [130, 0, 64], M, N, operands=(E5M2, FP8), form=form).verify()


@pytest.mark.parametrize("recipe", [[1, 1, 128], [1, 128, 128]], ids=str)
def test_recipes(device, recipe):
    KGroupedGemm(device, [130, 0, 64], M, N, recipe=recipe).verify()


@pytest.mark.parametrize("form", ["nt", "tn"])
@pytest.mark.parametrize("layout", memory.SCALE_LAYOUTS[1:], ids=repr)
def test_scales_in_any_strides(device, form, layout):
    layouts = {"a_scales": layout, "b_scales": layout}
    KGroupedGemm(device, [256, 0, 128], 130, 136, form=form, layouts=layouts).verify()


@every_call
@pytest.mark.parametrize("layout", memory.OUTPUT_LAYOUTS[1:], ids=repr)
def test_padded_and_misaligned_tensors(device, call, layout):
    layouts = dict.fromkeys("abd", layout)
    KGroupedGemm(device, [256, 0, 128], 130, 136, **call, c="in-place", layouts=layouts).verify()


@every_call
def test_sm_limits(device, call):
    verify_at_sm_limits(device, KGroupedGemm(device, [128, 0, 144], 390, N, **call))


def test_odd_number_of_tiles_in_a_group(device):
    KGroupedGemm(device, [384, 256], 1408, 1408, operands=BF16, c="in-place").verify()


def assert_right_and_repeatable(gemm, repeats):
    gemm.verify()
    first = gemm.d.clone()
    for _ in range(repeats):
        gemm.reset()
        gemm.run()
        assert torch.equal(bits(gemm.d), bits(first))


@pytest.mark.gpu
def test_short_groups_repeat_their_bits():
    lengths = [128, 128, 256, 256, 128, 256, 256, 256]
    gemm = KGroupedGemm(torch.device("cuda"), lengths, 768, 2048, form="nt", c="in-place", data=RandomData)
    assert_right_and_repeatable(gemm, 100)


@pytest.mark.gpu
def test_many_long_groups_repeat_their_bits():
    lengths = random.Random(0).choices(range(3072, 5121, 128), k=128)
    assert_right_and_repeatable(KGroupedGemm(torch.device("cuda"), lengths, 2048, 768, form="nt", c="in-place"), 5)


@pytest.mark.parametrize("call", [*CALLS.values(), {"psum": True}], ids=[*CALLS, "fp8 psum"])
def test_graph_follows_changed_lengths(device, call):
    gemm = KGroupedGemm(device, [128, 128, 128], M, N, **call, ks_cpu=False, spare_k=384, c="in-place")
    replay = capture(device, gemm.run)
    for lengths in ([300, 0, 129], [0, 0, 0], [5, 260, 1], [128, 128, 128]):
        gemm.regroup(lengths)
        gemm.reset()
        replay()
        gemm.check()


@every_call
@pytest.mark.parametrize(
    "lengths", [[-1, 128, -LARGEST - 1], [128, LARGEST, LARGEST], [LARGEST] * 3, [256, 129, 1]], ids=str
)
def test_lengths_out_of_range_are_clamped(device, call, lengths):
    gemm = KGroupedGemm(device, [128, 128, 128], M, N, **call, ks_cpu=False)
    gemm.set_layout(lengths)
    gemm.verify()


@pytest.mark.parametrize("ends", [[300, 20, 380], [LARGEST, 0, LARGEST], [-7, 300, 200]], ids=str)
def test_ends_out_of_order_are_each_read_alone(device, ends):
    gemm = KGroupedGemm(device, [128, 128, 128], M, N, operands=BF16, psum=True, ks_cpu=False)
    gemm.set_layout(ends)
    gemm.verify()


@pytest.mark.parametrize(
    ("call", "values"),
    [
        ({"form": "nt"}, [1, 130, 253]),
        ({"form": "nt"}, [LARGEST, -1, 3]),
        ({"form": "tn"}, [1, 130, 253]),
        ({"psum": True}, [LARGEST, 0, LARGEST]),
        ({"operands": BF16}, [1, 130, 253]),
    ],
    ids=str,
)
@pytest.mark.parametrize("ks_cpu", [True, False], ids=["host copy", "device only"])
def test_layout_that_outruns_the_scales_or_belies_the_host_stays_inside_the_tensors(device, call, values, ks_cpu):
    gemm = KGroupedGemm(device, [128, 128, 128], M, N, **call, ks_cpu=ks_cpu)
    gemm.layout.copy_(torch.tensor(values))
    gemm.inputs_changed()
    gemm.d.zero_()
    gemm.run()
    gemm.arena.check()
    assert not gemm.d.isnan().any()  # only a guard byte would bring one
    gemm.regroup([128, 128, 128])
    gemm.verify()
