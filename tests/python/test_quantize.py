"""quantize and dequantize, against the rule applied to one block at a time."""

import itertools
import math

import pytest
import torch

import gemmsmith
from support.data import FP8, ExactData, RandomData, real_values
from support.memory import bits

every_block = pytest.mark.parametrize("block", [(1, 128), (128, 128), (128, 1), (3, 32), (1000, 2**40)], ids=str)


def quantize_by_the_rule(x, block, ue8m0):
    x = x.cpu().float()
    *leading, rows, columns = x.shape
    data = torch.empty_like(x)
    scales = torch.empty(*leading, math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    for *outer, row, column in itertools.product(*map(range, scales.shape)):
        part = (*outer, slice(row * block[0], (row + 1) * block[0]), slice(column * block[1], (column + 1) * block[1]))
        scale = x[part].abs().max().clamp_min(1e-4) / 448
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
    assert scales[:2, 0].tolist() == [2, pytest.approx(1e-4 / 448)]
    assert gemmsmith.quantize(x, ue8m0=True)[1][:, 0].tolist() == [2, 2**-22, 2]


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
    ],
)
def test_bad_input(call, arguments, error, pattern):
    with pytest.raises(error, match=f"^{call}: .*{pattern}"):
        getattr(gemmsmith, call)(*arguments)
