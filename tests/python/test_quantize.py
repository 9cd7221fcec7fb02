"""quantize and dequantize, against the rule applied to one block at a time."""

import itertools
import math
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith._ops import quantize
from support.data import FP8, ExactData, RandomData, real_values
from support.memory import bits
from support.processes import in_new_process
from support.ue8m0 import packed

every_block = pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1), (3, 32), (1000, 2**40)], ids=str)


def quantize_by_the_rule(x, block, ue8m0):
    x = x.cpu().float()
    *leading, rows, columns = x.shape
    data = torch.empty_like(x)
    scales = torch.empty(*leading, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    for *outer, row, column in itertools.product(*map(range, scales.shape)):
        part = (*outer, slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1]))
        scale = x[part].abs().max().clamp_min(448 * 2.0**-126) / 448
        if ue8m0:
            fraction, exponent = math.frexp(scale.item())
            scale = torch.tensor(2.0 ** (exponent - (fraction == 0.5)))
        scales[(*outer, row, column)] = scale
        data[part] = x[part] * (1 / scale)
    return data.to(FP8), scales


@every_block
@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((128, 128), torch.bfloat16),
        ((130, 200), torch.float32),
        ((2, 3, 5, 33), torch.float16),
        ((1, 1), torch.float64),
    ],
    ids=str,
)
def test_quantize_follows_the_rule_bit_for_bit(device, shape, dtype, block, ue8m0):
    x = RandomData(device).values(shape, dtype) * 37
    data, scales = gemmsmith.quantize(x, block, ue8m0=ue8m0)
    expected_data, expected_scales = quantize_by_the_rule(x, block, ue8m0)

    assert (data.dtype, scales.dtype) == (FP8, torch.float32)
    assert data.device == scales.device == x.device
    assert data.is_contiguous()
    assert scales.is_contiguous()
    assert torch.equal(scales.cpu(), expected_scales)
    assert torch.equal(bits(data).cpu(), bits(expected_data))


def test_known_values(device):
    x = torch.tensor([[896.0, -34.0, 38.0], [0.0, 0.0, 0.0], [449.0, 1.0, 0.0]], device=device)
    data, scales = gemmsmith.quantize(x)
    assert data[:2].float().tolist() == [[448, -16, 20], [0, 0, 0]]  # 17 and 19 are ties, and go to the even side
    assert scales[:2, 0].tolist() == [2, 2.0**-126]
    assert gemmsmith.quantize(x, ue8m0=True)[1][:, 0].tolist() == [2, 2**-126, 2]


@pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1)], ids=str)
def test_transposed_parameter_is_taken_and_left_alone(device, block):
    weight = torch.nn.Parameter(RandomData(device).values((256, 384), torch.float32))
    original = weight.detach().clone()
    data, scales = gemmsmith.quantize(weight.t(), list(block))
    expected_data, expected_scales = gemmsmith.quantize(original.t().contiguous(), block)

    assert torch.equal(weight, original)
    assert not data.requires_grad
    assert not scales.requires_grad
    assert data.is_contiguous()
    assert torch.equal(bits(data), bits(expected_data))
    assert torch.equal(scales, expected_scales)


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_value_that_is_not_finite_spoils_only_its_block(device, value, ue8m0):
    x = torch.ones(3, 256, device=device)
    x[1, 200] = value
    spoiled = ~gemmsmith.dequantize(gemmsmith.quantize(x, ue8m0=ue8m0)).isfinite()
    assert spoiled[1, 128:].all()
    assert spoiled.sum() == 128


@pytest.mark.parametrize(("shape", "scale_shape"), [((0, 200), (0, 2)), ((4, 0), (4, 0)), ((0, 4, 5), (0, 4, 1))])
def test_empty_tensors(device, shape, scale_shape):
    data, scales = gemmsmith.quantize(torch.empty(shape, device=device))
    assert (data.shape, scales.shape) == (shape, scale_shape)
    assert gemmsmith.dequantize((data, scales)).shape == shape


@every_block
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dequantize_multiplies_each_block_by_its_scale(device, block, scale_dtype):
    data, scales = ExactData(device).quantized((2, 130, 200), block)
    values = gemmsmith.dequantize([data, scales.to(scale_dtype)], block)
    assert values.dtype == torch.float32
    assert torch.equal(values.double(), real_values((data, scales), block))


def test_quantised_layer_is_close_to_the_original(device):
    data = RandomData(device)
    x = data.values((33, 576), torch.bfloat16)
    weight = data.values((200, 576), torch.bfloat16)
    d = torch.empty(33, 200, dtype=torch.bfloat16, device=device)
    gemmsmith.fp8_gemm_nt(gemmsmith.quantize(x), gemmsmith.quantize(weight, (128, 128)), d)
    assert gemmsmith.testing.calc_diff(d, x.double() @ weight.double().T) < 1e-3


MX = (1, 32)
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def e4m3(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    if (exponent, mantissa) == (15, 7):
        return math.nan
    magnitude = mantissa / 8 * 2**-6 if exponent == 0 else (1 + mantissa / 8) * 2.0 ** (exponent - 7)
    return -magnitude if code & 128 else magnitude


def fp4_codes(data):
    return [code for byte in data.flatten().tolist() for code in (byte & 15, byte >> 4 & 15)]


def assert_same(values, expected):
    torch.testing.assert_close(values.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("packed_scales", [False, True])
def test_every_fp4_code_in_both_halves_of_a_byte(device, packed_scales):
    data = torch.arange(256, dtype=torch.uint8, device=device).view(16, 16)
    scales = torch.full((16, 1), 0.25, device=device)
    scales = packed(scales) if packed_scales else scales
    values = torch.tensor([E2M1[code] / 4 for code in fp4_codes(data)]).view(16, 32)
    for dtype in (torch.int8, torch.uint8):
        assert torch.equal(bits(gemmsmith.dequantize((data.view(dtype), scales), MX)).cpu(), bits(values))

    again, scales_again = gemmsmith.quantize(values.to(device), MX, ue8m0=True, fp4=True)
    assert fp4_codes(again) == [0 if code == 8 else code for code in fp4_codes(data)]
    assert (scales_again == 0.25).all()


@pytest.mark.parametrize("packed_scales", [False, True])
def test_every_fp8_code(device, packed_scales):
    data = torch.tensor([[code, 126] for code in range(256)], dtype=torch.uint8, device=device)  # 126 fixes the scale
    scales = torch.full((256, 1), 8.0, device=device)
    scales = packed(scales, 127) if packed_scales else scales
    values = torch.tensor([[8 * e4m3(code), 8 * 448] for code in range(256)])
    assert_same(gemmsmith.dequantize((data.view(FP8), scales), MX), values)

    numbers = ~values[:, 0].isnan().to(device)
    again = gemmsmith.quantize(values.to(device)[numbers], MX, ue8m0=True, packed_scales=packed_scales)
    assert torch.equal(again[0].view(torch.uint8), data[numbers])
    assert torch.equal(again[1], scales[numbers])


def test_every_ue8m0_byte(device):
    words = torch.arange(256, dtype=torch.uint8, device=device).view(1, 256).view(torch.int32)
    values = gemmsmith.dequantize((torch.ones(1, 256, device=device).to(FP8), words), (1, 1))
    assert_same(values, torch.tensor([[*(2.0 ** (byte - 127) for byte in range(255)), math.nan]]))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fp4", [False, True])
def test_ties_go_to_the_even_code(device, fp4, sign):
    grid = torch.tensor(E2M1[:8] if fp4 else [e4m3(code) for code in range(127)])
    lower, upper = grid[:-1], grid[1:]
    ties = (lower + upper) / 2
    x = torch.stack([ties.nextafter(lower), ties, ties.nextafter(upper), grid[-1].expand_as(ties)], 1)
    winners = torch.where(torch.arange(len(ties)) % 2 == 0, lower, upper)
    pair = gemmsmith.quantize(sign * x.to(device), MX, ue8m0=True, fp4=fp4)
    assert_same(gemmsmith.dequantize(pair, MX), sign * torch.stack([lower, winners, upper, x[:, 3]], 1))
    assert not fp4 or 8 not in fp4_codes(pair[0])


@pytest.mark.parametrize("shape", [(1, 2), (5, 70), (3, 7, 162), (2, 3, 4, 128), (0, 64), (4, 0), (0, 4, 6)], ids=str)
@pytest.mark.parametrize("fp4", [False, True])
def test_mx_formats_with_partial_blocks_and_leading_dimensions(device, fp4, shape):
    *leading, rows, columns = shape
    x = RandomData(device).values((*leading, columns, rows), torch.float32).mT * 1.1 ** torch.arange(columns).to(device)
    data, scales = gemmsmith.quantize(x, MX, ue8m0=True, fp4=fp4)
    expected_scales = torch.empty(*leading, rows, math.ceil(columns / 32))
    for *row, block in itertools.product(*map(range, expected_scales.shape)):
        largest = x[tuple(row)][32 * block : 32 * block + 32].abs().max().item()
        expected_scales[(*row, block)] = 2.0 ** math.ceil(math.log2(largest / (6 if fp4 else 448)))
    factors = expected_scales.repeat_interleave(32, -1)[..., :columns]
    if fp4:
        codes = (x.cpu()[..., None] / factors[..., None] - torch.tensor(E2M1)).abs().argmin(-1)
        assert (data.dtype, data.shape) == (torch.int8, (*leading, rows, columns // 2))
        assert fp4_codes(data) == codes.flatten().tolist()
        expected = torch.tensor(E2M1)[codes] * factors
    else:
        expected = (x.cpu() / factors).to(FP8).float() * factors
    assert data.is_contiguous()
    assert_same(scales, expected_scales)
    assert_same(gemmsmith.dequantize((data, scales), MX), expected)

    same_data, words = gemmsmith.quantize(x, MX, ue8m0=True, fp4=fp4, packed_scales=True)
    assert_same(words, packed(expected_scales, 127))
    assert not words.numel() or words.stride()[-2:] == (1, rows + -rows % 4)
    assert_same(gemmsmith.dequantize((same_data, words), MX), expected)


@pytest.mark.parametrize("packed_scales", [False, True])
@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_value_that_is_not_finite_spoils_only_its_mx_block(device, value, fp4, packed_scales):
    x = torch.ones(3, 96, device=device)
    x[1, 40] = value
    expected = torch.ones(3, 96)
    expected[1, 32:64] = math.nan
    pair = gemmsmith.quantize(x, MX, ue8m0=True, fp4=fp4, packed_scales=packed_scales)
    assert_same(gemmsmith.dequantize(pair, MX), expected)


X = torch.ones(4, 256)
DATA = X.to(FP8)


@pytest.mark.parametrize(
    ("call", "arguments", "error", "pattern"),
    [
        ("quantize", [[1.0]], TypeError, "x must be a PyTorch tensor"),
        ("quantize", [X[0]], RuntimeError, r"x has shape \[256\]"),
        ("quantize", [X.int()], RuntimeError, "x has dtype torch.int32"),
        ("quantize", [X.to_sparse()], RuntimeError, "sparse"),
        ("quantize", [X, 128], TypeError, "block must be a tuple of 2 integers, not the int 128"),
        ("quantize", [X, (0, 128)], RuntimeError, r"block is \(0, 128\)"),
        ("dequantize", [DATA[:2]], TypeError, r"\(data, scales\)"),
        ("dequantize", [(DATA, None)], TypeError, "not None"),
        ("dequantize", [(DATA, X[:1, :2])], RuntimeError, r"\[1, 2\].*1x128.*\[4, 2\]"),
        ("dequantize", [(DATA, X[:, :2].to("meta"))], RuntimeError, "meta.*cpu"),
        ("dequantize", [(X.int(), X[:, :2])], RuntimeError, "the data is int32.*torch.int8"),
        ("dequantize", [(DATA, X[:, :2].long())], RuntimeError, "scale tensor has dtype torch.int64.*torch.int32"),
        ("dequantize", [(X.char(), X[:, :8]), MX], RuntimeError, r"FP4 \[4, 512\] in 1x32 blocks.*\[4, 16\]"),
        ("dequantize", [(DATA, X[:, :2].int())], RuntimeError, r"packed scales have shape \[4, 2\].*\[4, 1\]"),
    ],
)
def test_bad_input(call, arguments, error, pattern):
    with pytest.raises(error, match=f"^{call}: .*{pattern}"):
        getattr(gemmsmith, call)(*arguments)


@pytest.mark.parametrize(
    ("options", "error", "pattern"),
    [
        ({"x": X[:, :33], "fp4": True}, RuntimeError, r"x has shape \[4, 33\].*two columns"),
        ({"fp4": "yes"}, TypeError, "fp4 must be True or False"),
        ({"packed_scales": None}, TypeError, "packed_scales must be True or False"),
        ({"packed_scales": True}, RuntimeError, "Pass ue8m0=True"),
        ({"block": (32, 32), "ue8m0": True, "packed_scales": True}, RuntimeError, r"\(32, 32\).*Use \(1, 32\)"),
    ],
)
def test_bad_format(options, error, pattern):
    with pytest.raises(error, match=f"^quantize: .*{pattern}"):
        gemmsmith.quantize(**{"x": X} | options)


@pytest.mark.parametrize("shape", [(300, 70), (5, 33, 70), (2, 3, 130, 70), (40, 2, 70)], ids=str)
@pytest.mark.parametrize(("block", "fp4"), [((1, 64), True), ((64, 64), False), ((7, 1), True)], ids=str)
def test_work_in_parts_gives_the_same_bits(device, monkeypatch, shape, block, fp4):
    x = RandomData(device).values(shape, torch.float32)
    pair = gemmsmith.quantize(x, block, fp4=fp4)
    values = gemmsmith.dequantize(pair, block)
    monkeypatch.setattr(quantize, "_MIN_PART_ELEMENTS", 1000)
    data, scales = gemmsmith.quantize(x, block, fp4=fp4)
    assert torch.equal(bits(data), bits(pair[0]))
    assert torch.equal(scales, pair[1])
    assert torch.equal(gemmsmith.dequantize(pair, block), values)


def peaks_of_fp4():
    """What each step adds to the process's peak memory, in sizes of the larger of its input and its result."""

    def peak():
        with Path("/proc/self/status").open() as status:
            return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))

    x = torch.ones(2, 4096, 4096, dtype=torch.bfloat16)
    start = peak()
    pair = gemmsmith.quantize(x, (1, 64), ue8m0=True, fp4=True, packed_scales=True)  # no kernel has this block
    quantised = peak()
    gemmsmith.dequantize(pair, (1, 64))
    return (quantised - start) / x.nbytes, (peak() - start) / (4 * math.prod(x.shape))


@pytest.mark.process
def test_pytorch_paths_take_little_memory():
    assert max(in_new_process(peaks_of_fp4)) < 2
