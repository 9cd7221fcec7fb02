"""`linear` with an activation."""

import math
from functools import partial

import pytest
import torch

import gemmsmith
from support.whole_scales import assert_near, check_every_plan, linear_in_fp64, make_floats, make_operand

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEFINITIONS = {
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
    "relu": lambda x: x.clamp_min(0),
    "relu2": lambda x: x.clamp_min(0) ** 2,
}
each_activation = pytest.mark.parametrize("activation", DEFINITIONS)


def make_layer(device, kind, m, n, k, dtype=BF16):
    """x, the weight and the bias, whose sum is about normal, and the weight's values."""
    if kind == "fp4":
        weight = gemmsmith.quantize(make_floats(device, n, k, seed=4) / 3, (1, 32), ue8m0=True, fp4=True)
        values = gemmsmith.dequantize(weight, (1, 32)).cpu().double()
    else:
        weight, values = make_operand(device, (n, k), {"blocks": (128, 128), "channels": (1, k)}[kind])
    x = make_floats(device, m, k, dtype=dtype) * (2 / math.sqrt(k))
    return x, weight, make_floats(device, n, seed=3), values


def checker(activation, sums):
    slope = 2 * sums.abs().max().item() if activation == "relu2" else 1  # by which an error in a sum grows
    return partial(assert_near, expected=DEFINITIONS[activation](sums), magnitude=slope * sums.std().item())


@each_activation
@pytest.mark.parametrize(
    ("kind", "m", "n", "k", "dtype", "has_bias"),
    [
        ("blocks", 1, 200, 1040, BF16, True),
        ("blocks", 7, 33, 77, FP32, True),
        ("blocks", 2100, 136, 272, FP16, False),
        ("channels", 140, 328, 300, BF16, True),
        ("fp4", 9, 72, 416, BF16, True),
    ],
)
def test_values(device, activation, kind, m, n, k, dtype, has_bias):
    x, weight, bias, values = make_layer(device, kind, m, n, k, dtype)
    bias = bias if has_bias else None
    checker(activation, linear_in_fp64(x, values, bias))(gemmsmith.linear(x, weight, bias, activation=activation))


@each_activation
@pytest.mark.parametrize("k", [0, 128])
def test_the_function_itself(device, activation, k):
    """With no sum, the result is that of the bias to FP32's precision. That tells the two forms of GELU apart."""
    bias = torch.cat((torch.linspace(-12, 12, 1021), torch.tensor([-1e4, 1e4, torch.nan]))).to(device)
    weight = torch.zeros(1024, k, device=device).to(torch.float8_e4m3fn), torch.ones((), device=device)
    result = gemmsmith.linear(torch.zeros(3, k, device=device), weight, bias, activation=activation)
    expected = DEFINITIONS[activation](bias.cpu().double()).expand(3, -1)
    torch.testing.assert_close(result.cpu().double(), expected, rtol=2e-6, atol=2e-6, equal_nan=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("activation", "kind", "m", "n", "k", "dtype"),
    [
        ("gelu", "blocks", 1, 200, 1040, BF16),
        ("silu", "channels", 140, 328, 1168, BF16),
        ("gelu_tanh", "blocks", 1100, 7432, 400, BF16),
        ("relu2", "blocks", 300, 201, 144, FP32),
        ("relu", "fp4", 140, 328, 1184, BF16),
    ],
)
def test_every_plan(activation, kind, m, n, k, dtype):
    x, weight, bias, values = make_layer("cuda", kind, m, n, k, dtype)
    run = partial(gemmsmith.linear, x, weight, bias, activation=activation)
    check_every_plan(run, checker(activation, linear_in_fp64(x, values, bias)))


@pytest.mark.parametrize(
    ("activation", "is_compiled"), [*((activation, False) for activation in DEFINITIONS), ("gelu", True)]
)
def test_gradients(device, activation, is_compiled):
    x, weight, bias, values = make_layer(device, "blocks", 40, 136, 272, FP32)
    bias = bias.float()
    sums = linear_in_fp64(x, values, bias)
    gradient = make_floats(device, 40, 136, dtype=FP32, seed=5) * (sums.abs() > 0.02).to(device)  # off ReLU's corner

    def layer(x, bias):
        return gemmsmith.linear(x, weight, bias, activation=activation)

    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if is_compiled else layer
    result = run(x.requires_grad_(), bias.requires_grad_())
    checker(activation, sums)(result)
    result.backward(gradient)
    DEFINITIONS[activation](sums.requires_grad_()).backward(gradient.cpu().double())
    assert_near(bias.grad, sums.grad.sum(0))
    expected = sums.grad @ values
    assert (x.grad.cpu() - expected).norm() < 0.04 * expected.norm()  # rounding the gradient to E4M3 costs 2.7%


def test_compiled_and_exported(device):
    x, weight, bias, _ = make_layer(device, "channels", 5, 72, 272)

    class Layer(torch.nn.Module):
        def forward(self, x, data, scales, bias):
            return gemmsmith.linear(x, (data, scales), bias, activation="silu")

    inputs = x, weight[0], weight[1].flatten().bfloat16(), bias
    expected = Layer()(*inputs)
    assert torch.equal(torch.compile(Layer(), backend="aot_eager", fullgraph=True)(*inputs), expected)
    assert torch.equal(torch.export.export(Layer(), inputs).module()(*inputs), expected)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("activation", "error", "pattern"),
    [
        ("swish", RuntimeError, "activation is 'swish', but must be 'gelu', .* or 'relu2'"),
        ("none", RuntimeError, "activation is 'none'"),
        ("", RuntimeError, "activation is ''"),
        (1, TypeError, "activation must be"),
        (torch.relu, TypeError, "activation must be"),
    ],
)
def test_bad_activation(activation, error, pattern, needs_gradient):
    x, weight, _, _ = make_layer("cpu", "blocks", 2, 8, 128)
    with pytest.raises(error, match=f"^linear: {pattern}"):
        gemmsmith.linear(x.requires_grad_(needs_gradient), weight, activation=activation)
