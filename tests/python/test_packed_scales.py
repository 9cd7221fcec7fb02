"""Every FP8 GEMM takes packed UE8M0 scales."""

from functools import partial

import pytest
import torch

import gemmsmith
from support import streams
from support.data import A_BLOCK, B_BLOCK, FP8, PER_ROW, ExactData, real_values
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm, scale_blocks
from support.limits import each_sm_limit
from support.memory import ALIGNED_COLUMNS, ROW_MAJOR, SPREAD
from support.refusals import assert_refused
from support.ue8m0 import packed, packed_by_group

CPU = torch.device("cpu")
BLOCKS = (1, 128, 128)
NAN_BYTE = 255
DENSE = partial(DenseGemm, m=136, n=264, k=784, recipe=BLOCKS)  # seven blocks, so the last word is partial
K_GROUPED = partial(KGroupedGemm, lengths=[200, 0, 640, 512, 77], m=136, n=72)
CALLS = {
    "nt": DENSE,
    "tn": partial(DENSE, form="tn"),
    "per row": partial(DENSE, recipe=PER_ROW),
    "contiguous": partial(ContiguousGemm, sizes=[70, 0, 9], n=136, k=784, recipe=BLOCKS),
    "psum nn": partial(ContiguousGemm, sizes=[70, 0, 9], n=136, k=784, recipe=BLOCKS, psum=True, form="nn"),
    "masked": partial(MaskedGemm, counts=[20, 0, 3], capacity=24, n=136, k=784, recipe=PER_ROW),
    "k-grouped tn": K_GROUPED,
    "k-grouped nt": partial(K_GROUPED, form="nt"),
    "k-grouped psum": partial(K_GROUPED, psum=True, alignment=224),
    "k-grouped with room to spare": partial(K_GROUPED, ks_cpu=False, spare_k=300),
    "many k groups": partial(K_GROUPED, lengths=[1, 0, 513] * 23, m=8, n=8, ks_cpu=False),
}


def packed_scales(gemm, name):
    """In the shape that the call takes. The bytes that mean nothing are NaN, so that using one shows."""
    swapped = gemm.form[0] == "t" if name == "a" else gemm.form[1] == "n"
    scales = getattr(gemm, name)[1].mT if swapped else getattr(gemm, name)[1]
    if isinstance(gemm, KGroupedGemm):
        blocks = [scale_blocks(span.stop - span.start) for span in gemm.spans()]
        words = packed_by_group(scales, blocks, (gemm.scale_blocks + 3 * len(blocks)) // 4, NAN_BYTE)
    else:
        words = packed(scales, NAN_BYTE)
    return words.mT if swapped else words


def with_packed(gemm, names="ab", layout=ROW_MAJOR):
    """The arguments that give these operands packed scales."""
    return {name: (getattr(gemm, name)[0], gemm.arena.input(name, packed_scales(gemm, name), layout)) for name in names}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_either_or_both_operands(device, make):
    gemm = make(device)
    for names, layout in [("a", ALIGNED_COLUMNS), ("b", SPREAD), ("ab", ROW_MAJOR)]:
        gemm.verify(**with_packed(gemm, names, layout))


@pytest.mark.parametrize("call", ["nt", "k-grouped tn"])
def test_sanitized_unpacking_at_sm_limits(device, call):
    gemm = CALLS[call](device)
    arguments = with_packed(gemm)
    for _ in each_sm_limit(device, (1,)):
        gemm.verify(**arguments)


@pytest.mark.parametrize("call", ["per row", "masked"])
def test_packed_scales_of_b_are_per_row_by_default(device, call):
    gemm = CALLS[call](device)
    gemm.verify(**with_packed(gemm, "b"), recipe=None)


def test_packed_scales_of_a_leave_the_default_alone(device):
    gemm = DENSE(device)
    gemm.verify(**with_packed(gemm, "a"), recipe=None)


def test_scales_shared_by_all_groups(device):
    gemm = CALLS["masked"](device)
    gemm.b[1][1:] = gemm.b[1][0].clone()
    gemm.inputs_changed()
    gemm.verify(b=(gemm.b[0], packed_scales(gemm, "b")[:1].expand(3, -1, -1)))


@pytest.mark.parametrize("call", ["k-grouped tn", "k-grouped psum"])
def test_results_of_the_group_packer_are_taken(device, call):
    gemm = CALLS[call](device)
    pack = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
    for ks_cpu in (gemm.ks_cpu, None):
        a, b = ((data, pack(sf, gemm.layout, ks_cpu, 128, gemm.alignment, gemm.psum)) for data, sf in (gemm.a, gemm.b))
        gemm.verify(a=a, b=b)
        gemm.verify(a=a, b=b, ks_cpu=None)


def test_each_matrix_of_a_batch_has_its_own_scales(device):
    data = ExactData(device)
    a, a_scales = data.quantized((3, 20, 640), A_BLOCK)
    b, b_scales = data.quantized((3, 136, 640), B_BLOCK)
    d = torch.empty(20, 3, 136, dtype=torch.bfloat16, device=device)
    by_token = (a.transpose(0, 1), packed(a_scales, NAN_BYTE).transpose(0, 1))
    gemmsmith.fp8_einsum("bhr,hdr->bhd", by_token, (b, packed(b_scales, NAN_BYTE)), d)
    data.judge(d.transpose(0, 1), real_values((a, a_scales), A_BLOCK) @ real_values((b, b_scales), B_BLOCK).mT)


def test_least_and_greatest_bytes(device):
    data = torch.zeros(4, 128, device=device)
    data[:, 0] = 1
    data = data.to(FP8)
    d = torch.empty(4, 4, device=device)
    for b_byte, a_bytes, expected in [
        (227, [0, 1, 127, 255], [-27, -26, 100]),
        (27, [254, 253, 127, 255], [27, 26, -100]),
    ]:
        a_words, b_words = (
            torch.tensor(row, dtype=torch.int32, device=device)[:, None] for row in (a_bytes, [b_byte] * 4)
        )
        gemmsmith.fp8_gemm_nt((data, a_words), (data, b_words), d)
        assert d[:3, 0].tolist() == [2.0**exponent for exponent in expected]
        assert d[3].isnan().all()


def test_sanitized_groups_without_a_word_are_nan(device):
    gemm = K_GROUPED(device, ks_cpu=False)
    gemm.run(a=(gemm.a[0], packed_scales(gemm, "a")[:4]))  # the last group's would be the fifth
    gemm.data.judge(gemm.d[:4], gemm.expected()[:4])
    assert gemm.d[4].isnan().all()
    gemm.arena.check()


def test_a_graph_follows_new_scales(device):
    gemm = DENSE(device)
    arguments = with_packed(gemm)
    replay = streams.capture(device, lambda: gemm.run(**arguments, constant_weights=True))
    for name in "ab":
        getattr(gemm, name)[1].mul_(2)
        arguments[name][1].copy_(packed_scales(gemm, name))
    gemm.inputs_changed()
    replay()
    gemm.check()


def words(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "name", "shape", "others", "fragments"),
    [
        ("nt", "a", (136, 7), {}, ["a's scales", "[136, 7]", "[136, 2]", "four blocks"]),
        ("nt", "a", (2, 136), {}, ["[136, 2]", "scales.t()"]),
        ("nt", "b", (3, 2), {"recipe": None}, ["[264, 2]", "recipe=(1, 128, 128)"]),
        ("nt", "b", (264, 2), {}, ["[3, 2]", "recipe=(1, 1, 128)"]),
        ("k-grouped tn", "a", (4, 136), {}, ["a's scales", "[4, 136]", "from 5 to 6 words", "[5, 136]"]),
        ("k-grouped tn", "b", (12, 72), {}, ["b's scales", "[12, 72]", "[5, 72]"]),
        ("k-grouped tn", "b", (72, 5), {}, ["b's scales", "[5, 72]", "scales.t()"]),
    ],
)
def test_wrong_shape(call, name, shape, others, fragments):
    gemm = CALLS[call](CPU)
    assert_refused(gemm, RuntimeError, fragments, {name: (getattr(gemm, name)[0], words(*shape)), **others})


def test_fp8_fp4_names_are_the_fp8_functions():
    names = [f"fp8_fp4_gemm_{form}" for form in ("nt", "nn", "tn", "tt")]
    names += [f"m_grouped_fp8_fp4_gemm_{form}" for form in ("nt_contiguous", "nn_contiguous", "nt_masked")]
    names += ["fp4_gemm_nt", "m_grouped_fp4_gemm_nt_contiguous", "m_grouped_fp4_gemm_nt_masked"]
    for name in names:
        assert getattr(gemmsmith, name) is getattr(gemmsmith, name.replace("fp8_", "").replace("fp4", "fp8"))
