"""The functions that move scales between layouts are exact, and stay inside their tensors."""

import inspect
import random
import re
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import native
from support import streams
from support.grouped import end_offsets, round_up, spans_to_ends
from support.limits import each_sm_limit
from support.memory import ALIGNED_COLUMNS, COLUMN_MAJOR, MISALIGNED, ROW_MAJOR, SCALE_LAYOUTS, SPREAD, Arena, bits
from support.ue8m0 import packed, packed_by_group

transpose = gemmsmith.get_mn_major_tma_aligned_tensor
pack = gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor
pack_groups = gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
transform = gemmsmith.transform_sf_into_required_layout

# Every width of tile, whole and partial, and every dimension at sizes 0 and 1.
SHAPES = [(1, 1), (1, 57), (1030, 1), (2051, 3), (515, 7), (257, 16), (130, 17), (64, 64), (67, 131)]
SHAPES += [(1, 5, 6), (3, 1, 1), (3, 133, 57), (0, 5), (5, 0), (0, 5, 6), (2, 0, 6)]
EXTREMES = [-(2**31), -1, 0, 1, 127, 129, 300, 2**31 - 1]


def any_floats(shape, device, layout=ROW_MAJOR):
    """Powers of two and random bits, so that signs, mantissas and NaNs all occur, between guard bytes."""
    words = torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    words = torch.where(words % 5 == 0, words, words & 0x7F800000)
    return Arena(device).input("sf", words.to(device).view(torch.float32), layout)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_mn_major(result, expected):
    pitch = round_up(expected.shape[-2], 4)
    assert (result.dtype, result.device) == (expected.dtype, expected.device)
    assert result.stride() == (pitch * expected.shape[-1], 1, pitch)[-expected.dim() :]
    assert torch.equal(bits(result), bits(expected))


def blocks_of(lengths, gran_k):
    return [-(-length // gran_k) for length in lengths]


@pytest.mark.parametrize("layout", SCALE_LAYOUTS, ids=repr)
def test_any_shape_and_strides(device, layout):
    for shape in SHAPES:
        sf = any_floats(shape, device, layout)
        assert_mn_major(transpose(sf), sf)
        assert_mn_major(pack(sf), packed(sf))


def test_broadcast_scales(device):
    for shape in [(1, 9), (70, 1), (1, 70, 9)]:
        sf = any_floats(shape, device).expand(3, 70, 9)
        assert_mn_major(transpose(sf), sf)
        assert_mn_major(pack(sf), packed(sf))


def test_scales_already_in_the_layout_are_not_copied(device):
    for shape in [(133, 7), (1, 1), (3, 133, 7)]:
        once = transpose(any_floats(shape, device))
        assert transpose(once) is once


@pytest.mark.parametrize("alignment", [1, 48, 128])
def test_rows_outside_every_group_pack_to_zero(device, alignment):
    gemmsmith.set_mk_alignment_for_contiguous_layout(alignment)
    sf = any_floats((1300, 9), device)
    for ends in [[], [0], [1300], [100, 100, 300], end_offsets([0, 1, 128, 0, 0, 200, 47, 500, 0], alignment)]:
        expected = torch.zeros_like(packed(sf))
        for span in spans_to_ends(ends, alignment, len(sf)):
            expected[span] = packed(sf[span])
        assert_mn_major(pack(sf, int32(ends, device)), expected)
        assert_mn_major(pack(sf[None, :, :3], int32(ends, device)), expected[None, :, :1] & 0xFFFFFF)


@pytest.mark.parametrize("psum", [False, True])
@pytest.mark.parametrize(
    ("groups", "mn", "gran_k", "alignment"), [(1, 1, 128, 128), (7, 261, 32, 224), (300, 6, 128, 32)]
)
def test_groups_along_k(device, groups, mn, gran_k, alignment, psum):
    lengths = [513, *random.Random(0).choices([0, 0, 1, 128, 500, 512, 1100], k=groups - 1)]
    blocks = blocks_of(lengths, gran_k)
    layout = int32(end_offsets(lengths, alignment) if psum else lengths, device)
    rounded = [round_up(length, alignment if psum else 1) for length in lengths]
    for memory, ks_cpu in [(ROW_MAJOR, rounded), (COLUMN_MAJOR, None), (SPREAD, [])]:
        sf = any_floats((sum(blocks), mn), device, memory)
        rows = sum(blocks_of(ks_cpu, 4 * gran_k)) if ks_cpu else (len(sf) + 3 * groups) // 4
        result = pack_groups(sf, layout, ks_cpu, gran_k, alignment, psum)
        assert result.dtype == torch.int32
        assert result.is_contiguous()
        assert torch.equal(result, packed_by_group(sf.T, blocks, rows).T)


def test_groups_with_nothing_to_pack(device):
    sf = torch.ones(0, 8, device=device)
    assert pack_groups(sf, int32([0, 0], device), [0, 0], 128, 128).shape == (0, 8)
    assert pack_groups(sf, int32([], device), None, 128, 128).shape == (0, 8)
    assert pack_groups(sf, int32([5, 0], device), None, 128, 128).tolist() == [[0] * 8]


def test_sanitized_outputs_keep_their_padding(device):
    """The native calls take the caller's output, as the C functions do, so its surroundings can be watched."""
    sf = any_floats((2, 133, 9), device, MISALIGNED)
    for layout in (ALIGNED_COLUMNS, SPREAD):
        arena = Arena(device)
        floats = arena.output("floats", sf.shape, torch.float32, layout)
        words = arena.output("words", (2, 133, 3), torch.int32, layout)
        group_words = arena.output("group words", (34, 9), torch.int32, layout)
        native.transpose_scales("transpose", sf, floats)
        native.pack_scales("pack", sf, None, words)
        native.pack_k_grouped_scales(sf[0], int32([130, 3], device), [130, 3], 1, 1, False, None, group_words)
        assert torch.equal(bits(floats), bits(sf))
        assert torch.equal(words, packed(sf))
        assert torch.equal(group_words, packed_by_group(sf[0].T, [130, 3], 34).T)
        arena.check()


def test_sanitized_bad_layouts_stay_inside_the_scales(device):
    sf = Arena(device).input("sf", torch.ones(40, 133, device=device))  # its guard bytes would pack to 255
    choose = random.Random(0).choices
    for count in (1, 2, 5, 5, 5, 40, 70):
        layout = int32(choose(EXTREMES, k=count), device)
        results = [pack(sf, layout).contiguous(), *(pack_groups(sf, layout, None, 32, 96, psum) for psum in (0, 1))]
        for result in results:
            assert set(result.cpu().view(torch.uint8).unique().tolist()) <= {0, 127}


def test_sm_limits_and_many_tiles(device):
    sf = any_floats((2, 5000, 57), device)
    lengths = [3000, 0, 1999, 1]
    expected = packed(sf), packed_by_group(sf[0].T, lengths, 1251).T
    for _ in each_sm_limit(device, (1, 3)):
        assert_mn_major(transpose(sf), sf)
        assert_mn_major(pack(sf), expected[0])
        assert torch.equal(pack_groups(sf[0], int32(lengths, device), lengths, 1, 1), expected[1])


def test_a_graph_follows_new_values(device):
    sf = torch.ones(9, 40, device=device)
    layout = int32([0, 0], device)
    results = {}
    replay = streams.capture(
        device,
        lambda: results.update(t=transpose(sf), p=pack(sf, layout), k=pack_groups(sf, layout, None, 1, 1)),
    )
    bits(sf).copy_(bits(any_floats(sf.shape, device)))
    layout.copy_(int32([5, 9], device))  # as lengths, the second is cut off at the last row
    replay()
    assert_mn_major(results["t"], sf)
    assert torch.equal(results["p"][:5], packed(sf[:5]))
    assert torch.equal(results["k"], packed_by_group(sf.T, [5, 4], 3).T)


def test_transform(device):
    rows, blocks, fine = (any_floats(shape, device) for shape in [(300, 5), (2, 3, 5), (300, 19)])
    fine = (fine.view(torch.int32) & 0x7F800000).view(torch.float32)  # powers of two
    for no_cast in (False, True):
        assert_mn_major(transform(rows, 300, 600, (1, 128, 128), None, True, no_cast), rows)
        assert_mn_major(transform(rows[None], 300, 600, [1, 1, 128], 1, False, no_cast), rows[None])
        assert transform(blocks, 300, 600, (1, 128, 128), 2, False, no_cast) is blocks
    assert transform(blocks, 300, 600, (128, 128), num_groups=2) is blocks
    assert_mn_major(transform(fine, 300, 600, (1, 32)), packed(fine))
    ends = int32([100, 200], device)
    assert_mn_major(transform(fine, 300, 600, (1, 32), psum_layout=ends), pack(fine, ends))
    for scales, recipe in [(rows, (1, 128)), (fine, (1, 32)), (blocks[0], (128, 128))]:
        words = packed(scales)
        assert transform(words, 300, 600, recipe) is words


def test_aligned_size():
    sizes = [
        gemmsmith.get_tma_aligned_size(*pair) for pair in [(0, 4), (1, 1), (9, 2), (8, 4), (3, 16), (2**40 + 1, 8)]
    ]
    assert sizes == [0, 16, 16, 8, 3, 2**40 + 2]


SF = torch.ones(6, 8)
TWO = torch.tensor([512, 200], dtype=torch.int32)
REFUSALS = [
    (RuntimeError, gemmsmith.get_tma_aligned_size, (5, 3), "element_size is 3"),
    (RuntimeError, gemmsmith.get_tma_aligned_size, (5, 0), "element_size is 0"),
    (RuntimeError, gemmsmith.get_tma_aligned_size, (-1, 4), "x is -1"),
    (TypeError, gemmsmith.get_tma_aligned_size, (5.0, 4), "x must be a 64-bit integer"),
    (RuntimeError, transpose, (SF[0],), "sf has shape [8]"),
    (RuntimeError, transpose, (SF[None, None],), "sf has shape [1, 1, 6, 8]"),
    (RuntimeError, transpose, (SF.T.half(),), "float16"),
    (RuntimeError, transpose, (SF.to("meta"),), "meta"),
    (TypeError, transpose, (SF.numpy(),), "sf must be a PyTorch tensor"),
    (TypeError, pack, (None,), "sf must be a PyTorch tensor"),
    (RuntimeError, pack, (SF.int(),), "int32"),
    (RuntimeError, pack, (SF, TWO.float()), "psum_layout has dtype float32"),
    (RuntimeError, pack, (SF, TWO.repeat(2)[::2]), "psum_layout has strides [2]"),
    (RuntimeError, pack, (SF.view(2, 3, 8), TWO), "one matrix"),
    (TypeError, pack, (SF, [1, 2]), "psum_layout must be a PyTorch tensor"),
    (RuntimeError, pack_groups, (SF[None], TWO, None, 128, 128), "[S, mn]"),
    (RuntimeError, pack_groups, (SF, TWO[None], None, 128, 128), "grouped_layout has shape [1, 2]"),
    (RuntimeError, pack_groups, (SF, TWO, [512], 128, 128), "ks_cpu has 1 lengths"),
    (RuntimeError, pack_groups, (SF, TWO, [512, -1], 128, 128), "ks_cpu[1] is -1"),
    (RuntimeError, pack_groups, (SF, TWO, [512, 200], 32, 128), "need 23 rows"),
    (RuntimeError, pack_groups, (SF, TWO, [512, 200], 128, 128, True), "multiple of k_alignment, 128"),
    (RuntimeError, pack_groups, (SF, TWO, None, 0, 128), "gran_k is 0"),
    (RuntimeError, pack_groups, (SF, TWO, None, 128, -1), "k_alignment is -1"),
    (TypeError, pack_groups, (SF, TWO, TWO, 128, 128), "ks_cpu must be a list of integers"),
    (TypeError, pack_groups, (SF, TWO, None, None, 128), "gran_k must be"),
    (TypeError, pack_groups, (SF, TWO, None, 128, 128, "yes"), "use_psum_layout must be"),
    (RuntimeError, transform, (SF, 6, 1025, (1, 128)), "needs [6, 9]"),
    (RuntimeError, transform, (SF.int(), 6, 1024, (1, 128)), "needs [6, 2]"),
    (RuntimeError, transform, (SF, 6, 1024, (1, 128), 1), "with num_groups"),
    (RuntimeError, transform, (SF[None], 6, 1024, (1, 128)), "without num_groups"),
    (RuntimeError, transform, (SF[None], 6, 1024, (1, 128), 2), "needs [2, 6, 8]"),
    (RuntimeError, transform, (SF, 6, 1024, (1, 1, 128)), "is_sfa is None"),
    (RuntimeError, transform, (SF, 6, 1024, (1, 128), None, True), "is_sfa is given"),
    (RuntimeError, transform, (SF, 384, 256, (64, 32)), "blocks of (64, 32)"),
    (RuntimeError, transform, (SF, -6, 1024, (1, 128)), "mn is -6"),
    (TypeError, transform, (SF, 6, 1024, (128,)), "recipe must be a tuple of 2 or 3 integers"),
    (TypeError, transform, (SF, 6, 1024, (1.0, 128.0)), "recipe must be a tuple of 2 integers"),
    (TypeError, transform, (SF, 6, 1024, (1, 128), None, None, False, 3), "psum_layout must be a PyTorch tensor"),
]


@pytest.mark.parametrize(("error", "function", "arguments", "text"), REFUSALS, ids=[case[-1] for case in REFUSALS])
def test_refusal(error, function, arguments, text):
    with pytest.raises(error, match=f"^{function.__name__}: .*{re.escape(text)}"):
        function(*arguments)


@pytest.mark.gpu
def test_layout_left_on_the_cpu():
    with pytest.raises(RuntimeError, match="psum_layout is on cpu, but sf is on cuda:0"):
        pack(SF.cuda(), TWO)
    with pytest.raises(RuntimeError, match="grouped_layout is on cpu, but sf is on cuda:0"):
        pack_groups(SF.cuda(), TWO, None, 128, 128)


def test_the_manual_has_the_signatures():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "scales.md").read_text()
    for function in (gemmsmith.get_tma_aligned_size, transpose, pack, pack_groups, transform):
        parameters = inspect.signature(function).parameters.values()
        listed = ", ".join(str(parameter.replace(annotation=parameter.empty)) for parameter in parameters)
        assert f"{function.__name__}({listed})" in " ".join(page.split())


@pytest.mark.parametrize("block", [(128, 128), (32, 32), (128, 32), (1, 128)])
@pytest.mark.parametrize("mn", [0, 1, 261])
def test_expanded_rows_each_have_the_scales_of_their_block(device, block, mn):
    k = 5 * block[1]
    shape = (2, -(-mn // block[0]), 5)
    exponents = torch.randint(1, 255, shape, generator=torch.Generator().manual_seed(0)).to(device, torch.uint8)
    floats = (exponents.int() << 23).view(torch.float32)
    expected = floats.repeat_interleave(block[0], 1)[:, :mn]
    for sf in (floats, exponents, exponents.view(torch.float8_e8m0fnu), pack(floats)):
        words = transform(sf, mn, k, (1, *block), 2, False, expand_rows=True)
        assert torch.equal(words, pack(expected))
        assert words.stride() == pack(expected).stride()
    plain = transform(floats[0], mn, k, block, disable_ue8m0_cast=True, expand_rows=True)
    assert torch.equal(plain, expected[0])
    assert plain.stride() == transpose(expected[0]).stride()
