"""Groups along K whose gaps have scales too, as DeepGEMM 2.8 lays them out. The gaps hold NaN."""

import pytest
import torch

import gemmsmith
from support import streams
from support.data import FP8
from support.grouped import end_offsets, round_up
from support.ue8m0 import packed_by_group

LENGTHS = [5, 0, 300, 129, 0, 600, 40]
M, N = 24, 136
multiply = gemmsmith.k_grouped_fp8_gemm_tn_contiguous
pack = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor


@pytest.fixture(autouse=True)
def restored_alignment():
    before = gemmsmith.get_mk_alignment_for_contiguous_layout()
    yield
    gemmsmith.set_mk_alignment_for_contiguous_layout(before)


class Groups:
    """Small integers with powers of two for scales, so that every sum is exact."""

    def __init__(self, device, block, alignment, lengths=LENGTHS):
        gemmsmith.set_mk_alignment_for_contiguous_layout(alignment)
        self.block, self.alignment = block, alignment
        self.ks_cpu = [round_up(length, alignment) for length in lengths]
        self.layout = torch.tensor(end_offsets(lengths, alignment), dtype=torch.int32, device=device)
        generator, k = torch.Generator().manual_seed(0), sum(self.ks_cpu)
        places = torch.cat(
            [torch.arange(rounded) < length for rounded, length in zip(self.ks_cpu, lengths, strict=True)]
        )
        self.padded, self.compact, values = [], [], []
        for width in (M, N):
            data = torch.randint(-2, 3, (k, width), generator=generator).float()
            scales = 2.0 ** torch.randint(-2, 3, (k // block, width), generator=generator)
            values.append((data * scales.repeat_interleave(block, 0) * places[:, None]).split(self.ks_cpu))
            data[~places], scales[~places[::block]] = torch.nan, torch.nan
            self.padded.append((data.to(FP8).to(device), scales.to(device)))
            self.compact.append((data.to(FP8).to(device), scales[places[::block]].to(device)))
        self.expected = torch.stack([a.T @ b for a, b in zip(*values, strict=True)]).to(device)

    def packed(self, pair, ks_cpu, *padded):
        return pair[0], pack(pair[1], self.layout, ks_cpu, self.block, self.alignment, True, *padded)

    def verify(self, a, b, ks_cpu, *padded):
        d = torch.full_like(self.expected, torch.nan)
        multiply(a, b, d, ks_cpu, self.layout, None, (1, 1, self.block), "mn", True, *padded)
        assert torch.equal(d, self.expected)


with_and_without_lengths = pytest.mark.parametrize("on_host", [True, False], ids=["host copy", "device only"])


@with_and_without_lengths
@pytest.mark.parametrize(("block", "alignment"), [(32, 128), (128, 128), (128, 256), (32, 256), (128, 384)])
def test_both_layouts_are_told_by_their_size(device, block, alignment, on_host):
    groups = Groups(device, block, alignment)
    ks_cpu = groups.ks_cpu if on_host else None
    for (a, b), padded in [(groups.padded, True), (groups.compact, False)]:
        a_words, b_words = groups.packed(a, ks_cpu), groups.packed(b, ks_cpu)
        for operands in [(a, b), (a_words, b), (a, b_words)]:
            groups.verify(*operands, ks_cpu)
        groups.verify(a_words, b_words, ks_cpu, padded)
        if 4 * block % alignment == 0:
            groups.verify(a_words, b_words, ks_cpu)
        else:
            with pytest.raises(RuntimeError, match=r"compact or padded\. Pass use_padded_sf_layout"):
                groups.verify(a_words, b_words, ks_cpu)


@with_and_without_lengths
@pytest.mark.parametrize(("block", "alignment"), [(32, 96), (32, 256), (128, 256)])
def test_the_caller_may_say(device, block, alignment, on_host):
    groups = Groups(device, block, alignment)
    ks_cpu = groups.ks_cpu if on_host else None
    # Compact scales with just so many spare rows that they have the shape of padded ones.
    spare = [
        (data, torch.cat([scales, padded[len(scales) :] * torch.nan]))
        for (data, scales), (_, padded) in zip(groups.compact, groups.padded, strict=True)
    ]
    for operands, padded in [(groups.padded, True), (spare, False)]:
        groups.verify(*operands, ks_cpu, padded)
        groups.verify(*(groups.packed(pair, ks_cpu, padded) for pair in operands), ks_cpu, padded)


@with_and_without_lengths
def test_packed_groups_each_start_a_word(device, on_host):
    groups = Groups(device, 32, 256)
    scales = groups.padded[0][1]
    words = groups.packed(groups.padded[0], groups.ks_cpu if on_host else None)[1]
    assert torch.equal(words, packed_by_group(scales.T, [k // 32 for k in groups.ks_cpu], len(words)).T)


@pytest.mark.parametrize("block", [32, 128])
def test_a_graph_follows_new_ends(device, block):
    groups, other = (Groups(device, block, 256, lengths) for lengths in ([300, 10, 0], [1, 0, 400]))
    d = torch.empty_like(groups.expected)
    options = {"recipe": (1, 1, block), "use_psum_layout": True}
    replay = streams.capture(device, lambda: multiply(*groups.padded, d, None, groups.layout, **options))
    groups.layout.copy_(other.layout)
    for pair, new in zip(groups.padded, other.padded, strict=True):
        pair[0].copy_(new[0])
        pair[1].copy_(new[1])
    replay()
    assert torch.equal(d, other.expected)


@with_and_without_lengths
def test_refusals(device, on_host):
    groups = Groups(device, 128, 256)
    ks_cpu = groups.ks_cpu if on_host else None
    with pytest.raises(RuntimeError, match="blocks"):
        groups.verify(*groups.compact, ks_cpu, True)
    gemmsmith.set_mk_alignment_for_contiguous_layout(64)
    with pytest.raises(RuntimeError, match="use_padded_sf_layout is on, but the alignment setting is 64"):
        groups.verify(*groups.padded, ks_cpu, True)
