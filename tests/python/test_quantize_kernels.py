"""The native quantisers, against the casts in plain PyTorch."""

import math

import pytest
import torch
from hypothesis import given, strategies as st

import gemmsmith
from gemmsmith._ffi import native
from gemmsmith._ops import quantize
from gemmsmith._ops.quantize import quantize_in_pytorch
from gemmsmith._ops.quantize_kernels import quantize_into
from support.data import FP8, RandomData
from support.memory import bits
from support.sampling import seeded
from support.ue8m0 import packed

BLOCKS = [(1, 128), (1, 32), (128, 1), (32, 1), (128, 128)]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def assert_follows_the_rule(pair, x, block, ue8m0=False):
    data, scales = quantize_in_pytorch(x.cpu(), block, ue8m0)
    torch.testing.assert_close(pair[1].cpu(), scales, rtol=0, atol=0, equal_nan=True)
    numbers = ~data.float().isnan()  # a NaN's sign means nothing
    assert torch.equal(pair[0].cpu().float().isnan(), ~numbers)
    assert torch.equal(bits(pair[0].cpu())[numbers], bits(data)[numbers])


def varied(device, shape, dtype):
    """Values whose magnitudes differ enough to reach E4M3's subnormals."""
    data = RandomData(device)
    return (data.values(shape, torch.float32) * 2 ** (3 * data.values(shape, torch.float32)).clamp(max=9)).to(dtype)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_both_pairs_follow_the_rule(device, dtype, block):
    x = varied(device, (2, 150, 264), dtype)
    x[1, 3, 5], x[0, 140, 260], x[1, 130:] = math.nan, -math.inf, 0
    for options in ({}, {"ue8m0": True, "aligned": True}):
        plain, transposed = gemmsmith.quantize_with_transpose(x, block, **options)
        assert_follows_the_rule(plain, x, block, bool(options))
        assert_follows_the_rule(transposed, x.mT, block, bool(options))


@seeded(25)
@given(data=st.data())
def check_any_view(device, data):
    leading = data.draw(st.lists(st.integers(1, 2), max_size=2))
    rows, columns = (data.draw(st.sampled_from([1, 7, 8, 33, 128, 136, 259])) for _ in range(2))
    offset, step = data.draw(st.sampled_from([(0, 1), (0, 1), (1, 1), (8, 1), (0, 2)]))
    x = varied(device, (*leading, rows, offset + step * columns), torch.bfloat16)[..., offset::step]
    x = data.draw(st.sampled_from([x, x.mT, x[..., :1, :].expand_as(x)]))
    block, aligned = data.draw(st.sampled_from([(1, 128), (128, 1), (128, 128)])), data.draw(st.booleans())
    gemmsmith.set_num_sms(data.draw(st.sampled_from([0, 2])))
    assert_follows_the_rule(gemmsmith.quantize(x, block, aligned=aligned), x, block)
    assert_follows_the_rule(gemmsmith.quantize_with_transpose(x, block, aligned=aligned)[1], x.mT, block)


def test_any_shape_and_strides(device):
    check_any_view(device)


def test_every_16_bit_value_is_rounded_to_nearest_even(device):
    for dtype, sms in zip(DTYPES[:2], (0, 1), strict=True):
        gemmsmith.set_num_sms(sms)
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype).view(-1, 16)
        x = torch.cat([values, torch.full_like(values, 448)], 1)
        assert_follows_the_rule(gemmsmith.quantize(x, (1, 32)), x, (1, 32))


@pytest.mark.parametrize("block", [(1, 128), (128, 128)], ids=str)
@pytest.mark.parametrize("columns", [133, 136])
def test_nothing_is_written_outside_the_results(device, block, columns):
    x = varied(device, (37, columns), torch.bfloat16)
    wanted = [tensor for pair in gemmsmith.quantize_with_transpose(x, block) for tensor in pair]
    for count in (2, 4):
        frames = [torch.ones(400, 400, device=device).to(tensor.dtype) for tensor in wanted[:count]]
        views = [frame[8:, 8:][: like.shape[0], : like.shape[1]] for frame, like in zip(frames, wanted, strict=False)]
        quantize_into("quantize", x, views, block, False)
        for frame, view, like in zip(frames, views, wanted, strict=False):
            assert torch.equal(bits(view), bits(like))
            view.copy_(torch.ones_like(view, dtype=torch.float32))
            assert (frame.float() == 1).all()


def test_aligned_results_and_packed_scales(device):
    x = varied(device, (3, 5, 168), torch.bfloat16)
    data, scales = gemmsmith.quantize(x, aligned=True)
    assert (data.stride(), scales.stride()) == ((5 * 256, 256, 1), (16, 1, 8))
    words = gemmsmith.quantize(x, (1, 32), ue8m0=True, packed_scales=True)[1]
    assert torch.equal(words.cpu(), packed(quantize_in_pytorch(x.cpu(), (1, 32), True)[1], 127))


def assert_same_floats(values, expected):
    """Bit for bit, but for which NaN."""
    assert values.shape == expected.shape
    assert torch.equal(values.isnan().cpu(), expected.isnan())
    assert torch.equal(*(bits(torch.where(side.isnan(), 0, side)).cpu() for side in (values, expected)))


def assert_fp4_follows_the_rule(x, block, ue8m0=False, **layout):
    """Both ways."""
    data, scales = quantize_in_pytorch(x.cpu(), block, ue8m0, fp4=True)
    pair = gemmsmith.quantize(x, block, ue8m0=ue8m0, fp4=True, **layout)
    assert torch.equal(pair[0].cpu(), data)
    if layout.get("packed_scales"):
        assert torch.equal(pair[1].cpu(), packed(scales.nan_to_num(math.inf, math.inf), 127))
    else:
        assert_same_floats(pair[1], scales)
    assert_same_floats(gemmsmith.dequantize(pair, block), quantize._dequantize_at_once(data, pair[1].cpu(), block))


@pytest.mark.parametrize("block", BLOCKS[:2], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fp4_follows_the_rule(device, dtype, block):
    x = RandomData(device).values((2, 37, 264), dtype)
    x[1, 3, 5], x[0, 20, 260], x[1, 30:], x[0, 1, :3] = math.nan, -math.inf, 0, torch.finfo(dtype).max
    x[0, 2] *= torch.finfo(dtype).tiny
    assert_fp4_follows_the_rule(x, block)
    assert_fp4_follows_the_rule(x, block, True, packed_scales=True, aligned=True)


def test_every_16_bit_value_is_rounded_to_the_nearest_even_fp4_code(device):
    gemmsmith.set_num_sms(1)  # few SMs get taller tiles
    for dtype in DTYPES[:2]:
        values = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype).view(-1, 16)
        assert_fp4_follows_the_rule(torch.cat([values, torch.full_like(values, 6)], 1), (1, 32))


@pytest.mark.parametrize("columns", [2, 6, 130, 136])
def test_fp4_of_any_view(device, columns):
    x = RandomData(device).values((2, 2, 9, 1 + 2 * columns), torch.bfloat16)
    for view in (x[..., 1::2], x[0, 0, :, 1:], x[0, :, :8].mT, x[..., :1, :columns].expand(-1, -1, 3, -1)):
        assert_fp4_follows_the_rule(view, (1, 32), True, packed_scales=view.dim() == 3)


@pytest.mark.parametrize("columns", [130, 136])
def test_nothing_is_written_outside_fp4_results(device, columns):
    x = RandomData(device).values((11, columns), torch.bfloat16)
    data, scales = gemmsmith.quantize(x, (1, 32), fp4=True)
    wanted = data, scales, gemmsmith.dequantize((data, scales), (1, 32))
    frames = [torch.ones(40, 160, dtype=tensor.dtype, device=device) for tensor in wanted]
    views = [frame[8:, 8:][: like.shape[0], : like.shape[1]] for frame, like in zip(frames, wanted, strict=True)]
    quantize_into("quantize", x, views[:2], (1, 32), False)
    native.dequantize(*views[:2], 32, views[2])
    for frame, view, like in zip(frames, views, wanted, strict=True):
        assert torch.equal(view, like)
        view.fill_(1)
        assert (frame == 1).all()


@pytest.mark.parametrize("width", [16, 32, 128])
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.float8_e8m0fnu, FP8, torch.bfloat16], ids=str)
def test_every_fp4_code_with_every_scale_byte(device, dtype, width):
    data = torch.arange(256, dtype=torch.uint8).repeat(256, 1)
    stored = (torch.arange(256)[:, None] + torch.arange(512 // width)).to(torch.uint8)
    scales = stored.view(torch.float8_e8m0fnu).to(dtype) if dtype == torch.bfloat16 else stored.view(dtype)
    expected = quantize._dequantize_at_once(data, scales, (1, width))
    column_major = [tensor.to(device).T.contiguous().T for tensor in (data, scales)]
    for pair in ((data.to(device).view(torch.float4_e2m1fn_x2), scales.to(device)), column_major):
        assert_same_floats(gemmsmith.dequantize(pair, (1, width)), expected)


def test_the_scales_of_fp4_keep_their_gradient(device):
    data = torch.full((3, 32), 0x21, dtype=torch.uint8, device=device)  # 0.5 and 1
    scales = torch.ones(3, 2, device=device, requires_grad=True)
    gemmsmith.dequantize((data, scales), (1, 32)).sum().backward()
    assert (scales.grad == 24).all()


@pytest.mark.parametrize(
    ("columns", "block", "pattern"), [(33, (1, 32), "two columns"), (256, (128, 128), "FP4 is for blocks of one row")]
)
def test_the_library_refuses_fp4_that_it_cannot_write(columns, block, pattern):
    pair = torch.empty(4, columns // 2, dtype=torch.int8), torch.empty(4, 2)
    with pytest.raises(RuntimeError, match=f"^quantize: .*{pattern}"):
        quantize_into("quantize", torch.ones(4, columns), pair, block, False)


def test_tensors_without_native_code_still_work():
    x = varied("cpu", (2, 4, 130), torch.float32)
    assert_follows_the_rule(torch.vmap(gemmsmith.quantize)(x), x, (1, 128))
    assert_follows_the_rule(gemmsmith.quantize(x._neg_view()), -x, (1, 128))
    assert_follows_the_rule(gemmsmith.quantize_with_transpose(x.double(), (3, 5), aligned=True)[1], x.mT, (3, 5))
    assert gemmsmith.quantize(x.to("meta"))[1].shape == (2, 4, 2)


@pytest.mark.parametrize(("columns", "block", "clamp"), [(264, (1, 128), None), (75, (1, 32), 1.5)], ids=str)
@pytest.mark.parametrize("sms", [0, 1])  # few SMs get taller tiles
def test_swiglu_is_quantised_from_fp32(device, columns, block, clamp, sms):
    gemmsmith.set_num_sms(sms)
    x = RandomData(device).values((2, 19, 2 * columns), torch.bfloat16) * 3
    x[0, 0, :2] = torch.tensor([-200, 200])
    x[1, 1, 0], x[1, 2, -1] = math.nan, math.nan
    gate, up = x.cpu().double().chunk(2, -1)
    if clamp is not None:
        gate, up = gate.clamp(max=clamp), up.clamp(-clamp, clamp)
    exact = torch.nn.functional.silu(gate) * up
    data, scales = (tensor.cpu() for tensor in gemmsmith.swiglu_quantize(x, block, activation_clamp=clamp))

    torch.testing.assert_close(scales, quantize_in_pytorch(exact, block, False)[1], rtol=1e-5, atol=0, equal_nan=True)
    # The exponential may differ in its last places, which decides only a tie.
    scaled = exact / scales.double().repeat_interleave(block[1], -1)[..., :columns]
    below, above = ((scaled * factor).to(FP8).float() for factor in (1 - 1e-5, 1 + 1e-5))
    assert ((data.float() == below) | (data.float() == above) | (data.float().isnan() & below.isnan())).all()


X = torch.ones(4, 256)


@pytest.mark.parametrize(
    ("call", "options", "error", "pattern"),
    [
        ("swiglu_quantize", {"x": X[:, :33]}, RuntimeError, r"x has shape \[4, 33\].*gate"),
        ("swiglu_quantize", {"x": X.double()}, RuntimeError, "dtype of x is float64"),
        ("swiglu_quantize", {"x": X.to("meta")}, RuntimeError, "meta"),
        ("swiglu_quantize", {"block": (128, 128)}, RuntimeError, r"block is \(128, 128\).*Use \(1, 128\)"),
        ("swiglu_quantize", {"block": (1, 64)}, RuntimeError, r"block is \(1, 64\)"),
        ("swiglu_quantize", {"activation_clamp": -1}, RuntimeError, "activation_clamp is -1"),
        ("swiglu_quantize", {"activation_clamp": "7"}, TypeError, "activation_clamp must be a float"),
        ("quantize_with_transpose", {"x": X[0]}, RuntimeError, r"x has shape \[256\]"),
        ("quantize_with_transpose", {"aligned": 16}, TypeError, "aligned must be True or False"),
    ],
)
def test_bad_input(call, options, error, pattern):
    with pytest.raises(error, match=f"^{call}: .*{pattern}"):
        getattr(gemmsmith, call)(**{"x": X} | options)


@pytest.mark.gpu
def test_more_elements_than_32_bits_count():
    x = varied("cuda", (1, 2**16), torch.bfloat16).expand(2**16 + 3, -1)
    for block in ((1, 128), (128, 128)):
        data, scales = gemmsmith.quantize(x, block)
        assert_follows_the_rule((data[-3:], scales[-math.ceil(3 / block[0]) :]), x[-3:], block)
