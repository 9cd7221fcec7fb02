"""FP4 operands and scale blocks of 32, in every GEMM that takes them."""

from functools import partial

import pytest
import torch

import gemmsmith
from support import streams
from support.data import (
    A_BLOCK,
    B_BLOCK,
    BF16,
    E5M2,
    FP4,
    FP4_VALUES,
    FP4_WEIGHTS,
    FP8,
    MX_BLOCK,
    ExactData,
    RandomData,
    paired,
    real_values,
)
from support.dense import DenseGemm
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.limits import each_sm_limit
from support.memory import ALIGNED_COLUMNS, COLUMN_MAJOR, MISALIGNED, ODD_PITCH, PADDED, ROW_MAJOR, SPREAD, bits
from support.picked_weights import PickedWeights, any_bytes, assert_same_values, every_byte, rows_of_one_byte, spread_by
from support.refusals import assert_refused
from support.ue8m0 import SCALE_FORMS, as_floats, packed, packed_by_group

CPU = torch.device("cpu")
MX = (1, 1, 32)
# Each takes (device, n=, k=).
CALLS = {
    "few rows": partial(DenseGemm, m=6),
    "many rows": partial(DenseGemm, m=330),
    "contiguous": partial(ContiguousGemm, sizes=[70, 0, 9]),
    "psum": partial(ContiguousGemm, sizes=[7, 0, 21], psum=True, alignment=15, m=50),
    "masked": partial(MaskedGemm, counts=[20, 0, 3], capacity=24),
}
each_call = pytest.mark.parametrize("call", CALLS)


def with_fp4_weights(call, device, n=72, k=416, **options):
    return CALLS[call](device, n=n, k=k, **FP4_WEIGHTS | options)


@each_call
@pytest.mark.parametrize("form", SCALE_FORMS)
def test_fp4_weights_with_each_form_of_scales(device, call, form):
    for k, layout in [(512, ROW_MAJOR), (416, ROW_MAJOR), (416, ALIGNED_COLUMNS), (384, MISALIGNED), (256, SPREAD)]:
        with_fp4_weights(call, device, k=k, scales=("floats", form), layouts={"b_scales": layout}).verify()


@each_call
def test_tails_of_k(device, call):
    """With padded rows, the bytes after a row's last value are codes of -6, and FP8's are NaN."""
    for k in (2, 30, 32, 34, 126, 130, 288):
        for layout in (ROW_MAJOR, PADDED):
            with_fp4_weights(call, device, n=9, k=k, layouts={"a": layout, "b": layout}).verify()


@each_call
def test_a_checkpoint_with_90_bytes_to_a_row(device, call):
    gemm = with_fp4_weights(call, device, n=40, k=2880, scales=("floats", "bytes"))
    by_dtype = {"recipe_a": None, "recipe_b": None}
    for dtype in (torch.uint8, torch.float4_e2m1fn_x2):
        gemm.verify(b=(gemm.b[0].view(dtype), gemm.b[1]), constant_weights=True, **by_dtype)


@each_call
def test_scales_that_are_no_powers_of_two(device, call):
    with_fp4_weights(call, device, scales="floats", data=RandomData).verify()
    with_fp4_weights(call, device, scales="floats", data=RandomData, dtype=torch.float32).verify()


@each_call
def test_sanitized_layouts_of_either_operand(device, call):
    for a, b in [(ROW_MAJOR, ODD_PITCH), (MISALIGNED, MISALIGNED), (PADDED, COLUMN_MAJOR)]:
        with_fp4_weights(call, device, k=298, operands=FP4, layouts={"a": a, "b": b}).verify()


@pytest.mark.parametrize("form", ["nt", "nn", "tn", "tt"])
def test_forms_and_major_orders(device, form):
    for a, b in [(ROW_MAJOR, ROW_MAJOR), (COLUMN_MAJOR, ALIGNED_COLUMNS), (ALIGNED_COLUMNS, PADDED)]:
        options = {"form": form, "layouts": {"a": a, "b": b}, "recipe": MX, "scales": "words"}
        DenseGemm(device, 22, 70, 288, operands=FP4, **options).verify()
    ContiguousGemm(device, [3, 130], 70, 288, form="nn", **FP4_WEIGHTS).verify()


@pytest.mark.parametrize("operands", [FP8, (FP8, FP4), (FP4, FP8), (E5M2, FP4)], ids=str)
def test_every_recipe(device, operands):
    for a_block in (A_BLOCK, MX_BLOCK):
        for b_block in (B_BLOCK, A_BLOCK, MX_BLOCK, (32, 32), (32, 128), (128, 32)):
            for scales in ("floats", ("words", "bytes"), ("e8m0", "words")):
                DenseGemm(device, 5, 136, 416, operands=operands, blocks=(a_block, b_block), scales=scales).verify()


@each_call
def test_mxfp8_and_mx_activations(device, call):
    for operands, recipe in [(FP8, (1, 32, 32)), ((FP8, FP4), MX)]:
        CALLS[call](device, n=72, k=416, operands=operands, recipe=recipe, scales="words").verify()


@pytest.mark.parametrize("call", ["few rows", "many rows"])
def test_epilogues(device, call):
    with_fp4_weights(call, device, c="in-place", alpha=0.5, bias=BF16).verify()
    with_fp4_weights(call, device, c="separate", dtype=torch.float32, layouts={"d": ODD_PITCH}).verify()
    with_fp4_weights(call, device, n=1, dtype=torch.float16).verify()


def test_skipped_head_columns(device):
    gemm = DenseGemm(device, 6, 32, 256, operands=(FP8, FP4), recipe=MX)
    d = torch.zeros(6, 2, 24, dtype=BF16, device=device)
    gemmsmith.fp8_gemm_nt_skip_head_mid(gemm.a, gemm.b, d.flatten(1), (8, 8, 8), MX)
    gemm.data.judge(torch.cat([d[..., :8], d[..., 16:]], dim=-1).flatten(1), gemm.expected())
    assert not d[..., 8:16].any()


def test_sizes_that_leave_the_pairing_open(device):
    """Two rows in one byte, or a K of one byte, have both strides 1."""
    codes = torch.arange(16, dtype=FP4, device=device).view(2, 8)
    values = torch.tensor(FP4_VALUES, device=device).view(2, 8)
    ones = torch.ones(8, 1, device=device)
    for data, expected in [(paired(codes.T).contiguous().T, values), (paired(codes.T).contiguous(), values.T)]:
        rows = len(expected)
        d = torch.empty(rows, rows, device=device)
        gemmsmith.fp8_fp4_gemm_nt((data, ones[:rows]), (data, ones[:rows]), d, recipe=MX)
        assert torch.equal(d, expected @ expected.T)


def test_empty_gemms(device):
    for form in ("nt", "tn"):
        for m, n, k in [(0, 8, 64), (4, 0, 64), (0, 0, 64), (4, 8, 0)]:
            a, b = (
                (
                    torch.zeros((rows, k // 2) if form == "nt" else (k, rows // 2), dtype=FP4, device=device),
                    torch.ones(0),
                )
                for rows in (m, n)
            )
            d = torch.ones(m, n, device=device)
            getattr(gemmsmith, f"fp8_fp4_gemm_{form}")(a, b, d, recipe=MX)
            assert not d.any()


def test_weights_shared_by_all_groups_or_rows(device):
    gemm = with_fp4_weights("masked", device, scales=("floats", "bytes"))
    for shared in (slice(1), (slice(None), slice(1))):
        for tensor in gemm.b:
            tensor.copy_(tensor[shared].clone().expand_as(tensor))
        gemm.inputs_changed()
        gemm.verify(b=tuple(tensor[shared].expand_as(tensor) for tensor in gemm.b))


def test_sanitized_conversions_at_sm_limits(device):
    gemm = with_fp4_weights("masked", device, n=300, operands=FP4, scales="bytes")
    for _ in each_sm_limit(device, (1,)):
        gemm.verify()


@pytest.mark.parametrize("operands", [(FP8, FP4), FP4], ids=str)
def test_a_graph_follows_new_weights_and_groups(device, operands):
    gemm = with_fp4_weights("masked", device, operands=operands, scales=("floats", "bytes"))
    replay = streams.capture(device, gemm.run)
    for counts in ([1, 24, 0], [24, 2, 9]):
        gemm.b[0].bitwise_xor_(0x19)
        gemm.b[1].add_(1)
        gemm.regroup(counts)
        gemm.reset()
        replay()
        gemm.check()


def every_code(dtype, device, column, k=128):
    """An operand with a row for each code, which stands in `column` among zeros."""
    count = 16 if dtype == FP4 else 256
    codes = torch.zeros(count, k, dtype=torch.uint8, device=device)
    codes[:, column] = torch.arange(count, device=device)
    data = paired(codes.view(FP4)) if dtype == FP4 else codes.view(dtype)
    return data, torch.ones(count, k // 32, device=device)


@pytest.mark.parametrize("b_type", [FP4, FP8, E5M2], ids=str)
@pytest.mark.parametrize("a_type", [FP4, FP8, E5M2], ids=str)
def test_every_pair_of_codes(device, a_type, b_type):
    for column, a_block in [(0, A_BLOCK), (77, A_BLOCK), (127, MX_BLOCK)]:
        data, scales = every_code(a_type, device, column)
        a = data, scales[:, : 128 // a_block[1]]
        b = every_code(b_type, device, column)
        expected = real_values(a, a_block)[:, column, None] * real_values(b, MX_BLOCK)[:, column]
        for rows in (8, 256):
            d = torch.empty_like(expected, dtype=torch.float32)
            for *part, d_part in zip(a[0].split(rows), a[1].split(rows), d.split(rows), strict=True):
                gemmsmith.fp8_fp4_gemm_nt(part, (b[0], packed(b[1])), d_part, recipe_a=a_block, recipe_b=MX_BLOCK)
            assert_same_values(d, expected)


@each_call
@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_no_weight_changes_whatever_its_scale(device, call, dtype):
    widths = (1, 6, 8, 9, 12, 14, 15, 16, 27, 28, 29, 31, 40) if device.type == "cuda" else (14,)
    for bytes_for in (every_byte, rows_of_one_byte, any_bytes, *map(spread_by, widths)):
        for form in ("words", "floats"):
            data = partial(PickedWeights, bytes_for=bytes_for)
            with_fp4_weights(call, device, n=256, k=160, scales=("floats", form), dtype=dtype, data=data).verify()


@pytest.mark.parametrize("form", ["words", "bytes", "e8m0"])
@pytest.mark.parametrize("k", [128, 160])
def test_every_scale_byte_of_either_operand(device, form, k):
    gemm = DenseGemm(device, 256, 8, k, recipe=MX, scales=form, dtype=torch.float32)
    for data, scales in (gemm.a, gemm.b):
        bits(data).fill_(0)
        bits(data)[:, 40] = 0x38  # 1.0, in the second block
        scales.view(torch.uint8).fill_(127)
    gemm.a[1].view(torch.uint8)[:, 1] = torch.arange(256, device=device)
    expected = as_floats(torch.arange(256, dtype=torch.uint8, device=device))[:, None].expand(-1, 8)
    gemm.run()
    assert_same_values(gemm.d, expected)
    swapped = torch.empty(8, 256, device=device)
    gemmsmith.fp8_gemm_nt(gemm.b, gemm.a, swapped, recipe=MX)
    assert_same_values(swapped, expected.T)


K_GROUPED = partial(KGroupedGemm, lengths=[200, 0, 32, 77, 160], m=40, n=72, recipe=MX)


@pytest.mark.parametrize(
    "options",
    [{}, {"form": "nt"}, {"psum": True, "alignment": 96}, {"ks_cpu": False, "spare_k": 70}, {"recipe": (1, 32, 32)}],
    ids=str,
)
def test_groups_along_k(device, options):
    K_GROUPED(device, scales=("bytes", "floats"), **options).verify()
    gemm = K_GROUPED(device, c="in-place", **options)
    gemm.verify()
    blocks = [-(-(span.stop - span.start) // 32) for span in gemm.spans()]
    words = (gemm.scale_blocks + 3 * len(blocks)) // 4

    def with_words(data, scales):
        if gemm.form == "nt":
            return data, packed_by_group(scales, blocks, words, 255)
        return data, packed_by_group(scales.T, blocks, words, 255).T

    gemm.verify(a=with_words(*gemm.a), b=with_words(*gemm.b))


def test_fp4_in_groups_along_k(device):
    data = ExactData(device)
    (a, a_scales), (b, b_scales) = (data.quantized((rows, 96), MX_BLOCK, FP4) for rows in (6, 20))
    operands = [(paired(codes.T.contiguous()), scales.T) for codes, scales in [(a, a_scales), (b, b_scales)]]
    d = torch.empty(2, 6, 20, device=device)
    layout = torch.tensor([32, 64], dtype=torch.int32, device=device)
    gemmsmith.k_grouped_fp8_gemm_tn_contiguous(*operands, d, [32, 64], layout, recipe=MX)
    a, b = (real_values((data.T, scales.T), MX_BLOCK) for data, scales in operands)
    data.judge(d, torch.stack([a[:, :32] @ b[:, :32].T, a[:, 32:] @ b[:, 32:].T]))


@pytest.mark.parametrize(("output", "b_block"), [("bhd", (32, 32)), ("bhd", MX_BLOCK), ("dhb", MX_BLOCK)])
def test_einsum_in_blocks_of_32(device, output, b_block):
    data = ExactData(device)
    a = data.quantized((3, 20, 160), MX_BLOCK)
    b = data.quantized((3, 40, 160), b_block)
    expected = torch.einsum(f"hbr,hdr->{output}", real_values(a, MX_BLOCK), real_values(b, b_block))
    for convert in SCALE_FORMS.values():
        d = torch.full(expected.shape, torch.nan, dtype=BF16, device=device)
        gemmsmith.fp8_einsum(
            f"hbr,hdr->{output}", (a[0], convert(a[1])), (b[0], convert(b[1])), d, recipe=(1, *b_block)
        )
        data.judge(d, expected)


@pytest.mark.parametrize("form", ["floats", "bytes", "e8m0"])
def test_scales_transformed_once(device, form):
    gemm = with_fp4_weights("masked", device, n=301, k=1056, scales=("floats", form))
    words = gemmsmith.transform_sf_into_required_layout(gemm.b[1], 301, 1056, MX_BLOCK, num_groups=3)
    assert words.stride() == (9 * 304, 1, 304)
    assert torch.equal(words, packed(as_floats(gemm.b[1]).float()))
    gemm.verify(b=(gemm.b[0], words))


def test_transform_rounds_no_scale(device):
    scales = torch.tensor([[2.0**-127, 0, 2.0**127, 1, 1.5, -2, 2.0**-128, 1 + 2.0**-23, torch.inf, torch.nan]])
    scales = scales.to(device)
    words = gemmsmith.transform_sf_into_required_layout(scales, 1, 320, MX_BLOCK)
    assert [word >> shift & 255 for word in words[0].tolist() for shift in (0, 8, 16, 24)] == [
        0,
        0,
        254,
        127,
        *[255] * 6,
        0,
        0,
    ]
    floats = gemmsmith.transform_sf_into_required_layout(scales, 1, 320, MX_BLOCK, disable_ue8m0_cast=True)
    assert torch.equal(bits(floats), bits(scales))


def test_packed_bytes_leave_out_the_rows_between_groups(device):
    scales = ExactData(device).quantized((300, 160), MX_BLOCK)[1]
    ends = torch.tensor([100, 200], dtype=torch.int32, device=device)
    pack = gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor
    assert torch.equal(pack(SCALE_FORMS["bytes"](scales), ends), pack(scales, ends))


def empty(*shape, dtype):
    return torch.zeros(shape, dtype=dtype)


# b is [72, 208] bytes, with [72, 4] words.
BAD_INPUT = {
    "unpaired codes": (
        lambda g: {"b": (empty(72, 416, dtype=FP4), g.b[1])},
        ["[72, 416]", "[72, 832]", "FP4", "same K"],
    ),
    "no stride of 1": (
        lambda g: {"b": (empty(72, 416, dtype=FP4)[:, ::2], g.b[1])},
        ["b", "[416, 2]", "paired", "contiguous"],
    ),
    "paired along n": (lambda g: {"b": (g.b[0].T.contiguous().T, g.b[1])}, ["[144, 208]", "stride of 1"]),
    "words of values": (lambda g: {"b": (g.b[0].view(torch.int32), g.b[1])}, ["b", "int32", "int8", "FP4"]),
    "scales as values": (lambda g: {"b": (g.b[0].view(torch.float8_e8m0fnu), g.b[1])}, ["b", "float8_e8m0fnu"]),
    "too long a row": (
        lambda g: {"b": (empty(0, 2**30, dtype=FP4), g.b[1])},
        ["b", "largest size"],
    ),
    "no recipe": (
        lambda g: {"recipe_a": None, "recipe_b": None},
        ["[72, 4]", "[72, 1]", "recipe_a=(1, 128) and recipe_b=(1, 32)"],
    ),
    "one recipe for both": (
        lambda g: {"recipe": MX, "recipe_a": None, "recipe_b": None},
        ["a's scales", "[6, 13]", "recipe_a=(1, 128) and recipe_b=(1, 32)"],
    ),
    "blocks of 16": (lambda g: {"recipe_b": (1, 16)}, ["recipe_b", "(1, 16)", "(1, 32)"]),
    "rows of a in blocks": (lambda g: {"recipe_a": (32, 32)}, ["recipe_a", "(32, 32)", "(1, 32)"]),
    "bytes padded to words": (
        lambda g: {"b": (g.b[0], g.b[1].view(torch.uint8))},
        ["b's scales", "[72, 16]", "[72, 13]"],
    ),
    "transposed bytes": (lambda g: {"b": (g.b[0], empty(13, 72, dtype=torch.uint8))}, ["[72, 13]", "scales.t()"]),
    "e4m3 scales": (lambda g: {"b": (g.b[0], empty(72, 13, dtype=FP8))}, ["float8_e4m3fn", "float8_e8m0fnu"]),
    "weights in the output": (lambda g: {"b": (g.d.view(FP4).as_strided((72, 208), (1, 1)), g.b[1])}, ["overlaps"]),
}


@pytest.mark.parametrize(("change", "fragments"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input(change, fragments):
    gemm = with_fp4_weights("few rows", CPU)
    assert_refused(gemm, RuntimeError, fragments, change(gemm))


def test_fp4_is_refused_in_groups_that_lie_one_after_another():
    gemm = K_GROUPED(CPU, form="nt")
    halved = gemm.a[0].view(FP4)[: gemm.a[0].numel() // 2]
    assert_refused(gemm, RuntimeError, ["a", "int8", "FP4", "tn"], {"a": (halved, gemm.a[1])})
