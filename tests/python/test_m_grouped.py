"""Groups of rows: the row layout, the psum layout and masked groups. Padding always holds NaN."""

import random

import pytest
import torch

import gemmsmith
from support import memory
from support.data import BF16, E5M2, FP8, PER_ROW, RandomData, each_part
from support.grouped import ContiguousGemm, MaskedGemm
from support.limits import verify_at_sm_limits
from support.streams import capture

N, K = 328, 400
FEW = [3, 0, 17, 1, 0, 8]
MANY = [300, 0, 128, 129, 515]
LARGEST = 2**31 - 1

both_kinds = pytest.mark.parametrize("operands", [FP8, BF16], ids=str)
both_layouts = pytest.mark.parametrize("psum", [False, True], ids=["rows", "psum"])
few_and_many = pytest.mark.parametrize("sizes", [FEW, MANY], ids=["few", "many"])


@both_kinds
@both_layouts
@few_and_many
@pytest.mark.parametrize("form", ["nt", "nn"])
def test_contiguous(device, operands, psum, sizes, form):
    options = {"operands": operands, "psum": psum, "form": form}
    ContiguousGemm(device, sizes, N, K, **options).verify()
    ContiguousGemm(device, sizes, N, K, **options, data=RandomData).verify()


@both_kinds
@both_layouts
@pytest.mark.parametrize("alignment", [1, 7, 16, 64, 96, 224, 256])
def test_any_alignment(device, operands, psum, alignment):
    for sizes in (FEW, [130, 0, 257, 64]):
        ContiguousGemm(device, sizes, 136, 272, operands=operands, psum=psum, alignment=alignment).verify()


@both_layouts
@pytest.mark.parametrize("m", [261, 300, 384, 385, 1000])
def test_rows_need_not_end_at_an_aligned_end(device, psum, m):
    """The row layout writes zeros to the end of d. The psum layout stops at row 384."""
    gemm = ContiguousGemm(device, [130, 5], N, K, psum=psum, m=m)
    gemm.verify()
    assert not gemm.d[130:256].any()
    assert not gemm.d[261:384].any()
    assert memory.is_poisoned(gemm.d[384:]) if psum else not gemm.d[384:].any()


@both_kinds
@both_layouts
def test_every_group_empty(device, operands, psum):
    ContiguousGemm(device, [0, 0, 0], N, K, operands=operands, psum=psum, m=200).verify()


def test_without_groups_every_row_is_padding(device):
    ContiguousGemm(device, [], N, K, m=200).verify()


@both_layouts
def test_no_rows_run_nothing(device, psum):
    gemm = ContiguousGemm(device, [0, 0], N, K, psum=psum)
    before = gemmsmith.stats()
    gemm.verify()
    assert gemmsmith.stats() == before


@both_kinds
@pytest.mark.parametrize(("n", "k"), [(1, 128), (130, 1), (257, 200), (40, 0)])
def test_awkward_sizes(device, operands, n, k):
    for psum in (False, True):
        ContiguousGemm(device, [5, 0, 140], n, k, operands=operands, psum=psum, m=500).verify()
    MaskedGemm(device, [5, 0, 33], 33, n, k, operands=operands).verify()


@both_layouts
@pytest.mark.parametrize("alignment", [1, 128])
def test_hundreds_of_groups(device, psum, alignment):
    sizes = random.Random(0).choices([0, 0, 0, 1, 2, 9], k=300)
    ContiguousGemm(device, sizes, 24, 144, psum=psum, alignment=alignment).verify()
    MaskedGemm(device, sizes, 9, 24, 144).verify()


ROW_LAYOUTS = {
    "groups in any order, one of them twice": [2] * 128 + [0] * 100 + [-1] * 156 + [2] * 16,
    "groups that start anywhere": [1] * 37 + [0] * 150 + [-1] * 3 + [3] * 210,
    "padding before a group": [-1] * 100 + [1] * 28 + [-1] * 127 + [0] * 145,
    "holes in a group": [-1 if row % 5 == 0 else 2 for row in range(400)],
    "another group in every row": [row % 4 for row in range(400)],
    "one stranger in a block": [1] * 70 + [3] + [1] * 329,
    "numbers that name no group": [0] * 60 + [4, LARGEST, -2, -LARGEST - 1, 2**16, 256] * 10 + [3] * 152 + [4] * 128,
}


@both_kinds
@pytest.mark.parametrize("case", ROW_LAYOUTS)
def test_row_layout_may_hold_anything(device, operands, case):
    gemm = ContiguousGemm(device, [0] * 4, N, K, operands=operands, m=400)
    gemm.set_layout(ROW_LAYOUTS[case])
    gemm.verify()


@both_kinds
@pytest.mark.parametrize("ends", [[100, LARGEST, LARGEST], [-5, -LARGEST - 1, 300], [100, 401, 402]], ids=str)
def test_ends_out_of_range_are_clamped(device, operands, ends):
    gemm = ContiguousGemm(device, [0] * 3, N, K, operands=operands, psum=True, m=400)
    gemm.set_layout(ends)
    gemm.verify()


@both_kinds
@pytest.mark.parametrize("ends", [[300, 20, 390], [LARGEST, 0, LARGEST], [400, 300, 200], [130, 129, -1]], ids=str)
def test_ends_that_go_backwards_stay_inside_the_tensors(device, operands, ends):
    gemm = ContiguousGemm(device, [0] * 3, N, K, operands=operands, psum=True, m=400)
    gemm.set_layout(ends)
    gemm.run()
    gemm.arena.check()
    gemm.regroup([100, 0, 200])
    gemm.verify()


@both_layouts
@few_and_many
def test_contiguous_at_sm_limits(device, psum, sizes):
    verify_at_sm_limits(device, ContiguousGemm(device, sizes, N, K, psum=psum))


@pytest.mark.parametrize("expected_m", [1, 100, 10**6])
@pytest.mark.parametrize("ensure_zero_padding", [False, True])
def test_psum_hints_do_not_change_the_result(device, expected_m, ensure_zero_padding):
    gemm = ContiguousGemm(device, [140, 0, 3], N, K, psum=True)
    gemm.verify(expected_m_for_psum_layout=expected_m, ensure_zero_padding=ensure_zero_padding)


def test_one_row_in_one_group(device):
    n = 24576 if device.type == "cuda" else 1536
    ContiguousGemm(device, [1], n, 1536, m=1).verify()


@both_kinds
@few_and_many
def test_masked(device, operands, sizes):
    for capacity in (max(sizes), max(sizes) + 70):
        MaskedGemm(device, sizes, capacity, N, K, operands=operands).verify()
    MaskedGemm(device, sizes, max(sizes), N, K, operands=operands, data=RandomData).verify()


@both_kinds
@pytest.mark.parametrize("capacity", [1, 2, 7, 8, 16, 33, 64, 127, 129])
def test_masked_with_any_capacity(device, operands, capacity):
    MaskedGemm(device, [capacity, 0, capacity // 2, capacity], capacity, N, K, operands=operands).verify()


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [8, 16, 32])
def test_small_capacity_with_large_experts(capacity):
    MaskedGemm(torch.device("cuda"), [capacity, 1, capacity - 1, capacity], capacity, 4096, 7168).verify()


@both_kinds
@pytest.mark.parametrize("expected_m", [1, 30, 200, 10**6])
def test_expected_m_is_only_a_hint(device, operands, expected_m):
    MaskedGemm(device, [260, 0, 2, 65], 260, 136, K, operands=operands, expected_m=expected_m).verify()


@both_kinds
@pytest.mark.parametrize("capacity", [20, 200])
@pytest.mark.parametrize("counts", [[0, 0, 0], [-1, 5, -LARGEST - 1], [201, 3, LARGEST]], ids=str)
def test_counts_are_clamped_to_the_capacity(device, operands, capacity, counts):
    MaskedGemm(device, counts, capacity, N, K, operands=operands, expected_m=capacity).verify()


@few_and_many
def test_masked_at_sm_limits(device, sizes):
    verify_at_sm_limits(device, MaskedGemm(device, sizes, max(sizes), N, K))


@pytest.mark.parametrize("layout", memory.OPERAND_LAYOUTS[1:], ids=repr)
@pytest.mark.parametrize("names", [("a", "a_scales"), ("b", "b_scales")], ids=["a", "b"])
def test_operand_layouts(device, layout, names):
    layouts = dict.fromkeys(names, layout)
    ContiguousGemm(device, [70, 0, 9], 136, K, layouts=layouts).verify()
    MaskedGemm(device, [70, 0, 9], 75, 136, K, layouts=layouts).verify()


@few_and_many
@pytest.mark.parametrize("layout", memory.OUTPUT_LAYOUTS[1:], ids=repr)
def test_output_layouts(device, sizes, layout):
    ContiguousGemm(device, sizes, 136, 144, layouts={"d": layout}).verify()
    MaskedGemm(device, sizes, max(sizes), 136, 144, layouts={"d": layout}).verify()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_output_types(device, dtype):
    ContiguousGemm(device, [140, 0, 9], N, K, dtype=dtype).verify()
    MaskedGemm(device, FEW, 20, N, K, dtype=dtype).verify()


def test_other_operand_types_and_recipe(device):
    for options in ({"operands": (E5M2, FP8)}, {"operands": torch.float16}, {"recipe": PER_ROW}):
        ContiguousGemm(device, [140, 0, 9], N, K, **options).verify()
        MaskedGemm(device, FEW, 20, N, K, **options).verify()


@both_kinds
@pytest.mark.parametrize("grouping", ["rows", "psum", "masked"])
def test_graph_follows_a_changed_layout(device, operands, grouping):
    if grouping == "masked":
        gemm = MaskedGemm(device, [1, 2, 3], 300, N, K, operands=operands)
    else:
        gemm = ContiguousGemm(device, [1, 2, 3], N, K, operands=operands, psum=grouping == "psum", m=700)
    replay = capture(device, gemm.run)
    for sizes in ([300, 0, 129], [0, 0, 0], [5, 260, 1], [1, 2, 3]):
        gemm.regroup(sizes)
        gemm.reset()
        replay()
        gemm.check()


def test_older_names_of_the_masked_calls():
    assert gemmsmith.fp8_m_grouped_gemm_nt_masked is gemmsmith.m_grouped_fp8_gemm_nt_masked
    assert gemmsmith.bf16_m_grouped_gemm_nt_masked is gemmsmith.m_grouped_bf16_gemm_nt_masked


@pytest.mark.gpu
@both_kinds
@pytest.mark.parametrize("mean", [20, 1000])
def test_experts_of_a_large_model(operands, mean):
    generator = random.Random(mean)
    sizes = [generator.randrange(2 * mean) for _ in range(8)]
    ContiguousGemm(torch.device("cuda"), sizes, 7168, 2048, operands=operands).verify()
    MaskedGemm(torch.device("cuda"), sizes, 2 * mean, 4096, 7168, operands=operands).verify()


@both_kinds
def test_weights_shared_by_all_groups_are_read_in_place(device, operands):
    gemm = MaskedGemm(device, FEW, 24, N, K, operands=operands)
    gemm.b = each_part(gemm.b, lambda tensor: tensor[:1].expand_as(tensor))
    before = gemmsmith.stats()["scratch_bytes"]
    gemm.verify()
    assert gemmsmith.stats()["scratch_bytes"] == before
