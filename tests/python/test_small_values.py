"""Scales go down to 2^-126, so small values keep their precision, and blocks of zeros do no harm."""

import pytest
import torch

import gemmsmith
from gemmsmith._ops import quantize
from support.data import BF16
from support.memory import bits
from support.moe import Layer

LEAST_SCALE = 2.0**-126


def normal(device, *shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def error(result, exact):
    return ((result.double() - exact.double()).norm() / exact.double().norm()).item()


def assert_same_bits(pair, expected):
    assert all(torch.equal(bits(ours).cpu(), bits(theirs).cpu()) for ours, theirs in zip(pair, expected, strict=True))


@pytest.mark.parametrize("block", [(1, 128), (1, 32), (128, 1), (32, 1), (128, 128)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("ue8m0", [False, True])
def test_every_path_gives_the_same_bits_around_the_floor(device, block, dtype, ue8m0):
    sizes = torch.tensor([0, 2.0**-140, 2.0**-127, 2.0**-119, 2.0**-118, 1e-30, 1e-10]).repeat_interleave(128)
    x = (normal("cpu", 128, len(sizes)) * sizes).to(dtype)
    expected = quantize.quantize_in_pytorch(x, block, ue8m0)
    assert expected[1].min() == LEAST_SCALE
    assert not gemmsmith.dequantize(expected, block).isnan().any()
    assert_same_bits(gemmsmith.quantize(x.to(device), block, ue8m0=ue8m0), expected)
    assert_same_bits(quantize.quantize_in_pytorch(x.to(device), block, ue8m0), expected)
    plain, transposed = gemmsmith.quantize_with_transpose(x.to(device), block, ue8m0=ue8m0)
    assert_same_bits(plain, expected)
    assert_same_bits(transposed, quantize.quantize_in_pytorch(x.T, block, ue8m0))


@pytest.mark.parametrize("size", [1e-10, 1e-20, 1e-35])
def test_quantisers_keep_their_precision(device, size):
    x = normal(device, 8, 256) * size
    assert error(gemmsmith.dequantize(gemmsmith.quantize(x)), x) < 0.03
    mxfp4 = gemmsmith.quantize(x, (1, 32), ue8m0=True, fp4=True, packed_scales=True)
    assert error(gemmsmith.dequantize(mxfp4, (1, 32)), x) < 0.15
    gate = normal(device, 8, 256, seed=1)
    activations = gemmsmith.dequantize(gemmsmith.swiglu_quantize(torch.cat([gate, x], 1)))
    assert error(activations, torch.nn.functional.silu(gate) * x) < 0.03


@pytest.mark.parametrize("rows", [4, 48, 256])
@pytest.mark.parametrize(
    ("block", "options"),
    [((128, 128), {}), ((1, 128), {}), ((1, 32), {"ue8m0": True, "fp4": True, "packed_scales": True})],
    ids=["blocks", "rows", "mxfp4"],
)
@pytest.mark.parametrize(("a_size", "b_size"), [(1e-34, 1), (1, 1e-34), (1e-17, 1e-17), (1e-30, 1e20)])
def test_gemms_of_small_operands_with_blocks_of_zeros(device, rows, block, options, a_size, b_size):
    """In all but the last, the product of two scales is subnormal."""
    x, weight = normal(device, rows, 512) * a_size, normal(device, 256, 512, seed=1) * b_size
    x[0], x[1, :128], weight[:128, :128], weight[200, 160:192] = 0, 0, 0, 0
    a, b = gemmsmith.quantize(x), gemmsmith.quantize(weight, block, **options)
    d = torch.empty(rows, 256, device=device)
    gemmsmith.fp8_gemm_nt(a, b, d, recipe_a=(1, 128), recipe_b=block)
    assert not d[0].any()
    assert error(d, gemmsmith.dequantize(a).double() @ gemmsmith.dequantize(b, block).double().T) < 2e-3


@pytest.mark.parametrize("size", [1e-11, 1e-30])
def test_small_gradients(device, size):
    layer = gemmsmith.nn.Linear(256, 256, bias=False, device=device)
    x, upstream = normal(device, 256, 256).requires_grad_(), normal(device, 256, 256, seed=1) * size
    upstream[:128, :128] = 0
    layer(x).backward(upstream)
    assert error(layer.weight.grad, upstream.double().T @ x.detach().double()) < 0.06
    assert error(x.grad, upstream.double() @ layer.weight.detach().double()) < 0.06


@pytest.mark.parametrize(("kind", "tokens"), [("fp8", 9), ("fp8", 700), ("fp4", 9)])
def test_moe_requantises_small_activations(device, kind, tokens):
    """A power of two in the routing weights changes only the scales of h."""
    layer = Layer.make(device, kind, tokens, hidden=256, intermediate=256)
    layer.x[1] = 0
    small = layer.run(topk_weights=layer.topk_weights * 2.0**-70)
    assert not small[1].any()
    assert torch.equal(small * 2.0**70, layer.run())
