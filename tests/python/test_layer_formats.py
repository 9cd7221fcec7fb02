"""linear, mlp and moe on weights in each format, as checkpoints store them."""

import pytest
import torch

import gemmsmith
from support.published import E8M0, WHOLE, as_bytes, quantized


def as_words(scales):
    return gemmsmith.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)


# The block, whether the data is FP4, how the scales are stored, and the block along K that the input gets.
FORMATS = {
    "128x128 in UE8M0": ((128, 128), False, lambda scales: scales.to(E8M0), 128),
    "1x128": ((1, 128), False, torch.clone, 128),
    "32x32": ((32, 32), False, torch.clone, 32),
    "32x32 in UE8M0": ((32, 32), False, lambda scales: scales.to(E8M0), 32),
    "32x32 in words": ((32, 32), False, as_words, 32),
    "MXFP8": ((1, 32), False, as_bytes, 32),
    "MXFP8 in words": ((1, 32), False, as_words, 32),
    "MXFP8 in floats": ((1, 32), False, torch.clone, 32),
    "MXFP4": ((1, 32), True, as_bytes, 128),
    "per channel": ((1, WHOLE), False, lambda scales: scales[..., 0].bfloat16(), 128),
    "per tensor": ((WHOLE, WHOLE), False, lambda scales: scales[..., 0, 0], 128),
}
PAIRINGS = [*((name, name) for name in FORMATS), ("32x32", "MXFP4"), ("per channel", "MXFP8")]
HIDDEN, INTERMEDIATE = 288, 160


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weight_in(name, device, *shape):
    block, fp4, spell, _ = FORMATS[name]
    data, scales, values = quantized(shape, block, fp4)
    return (data.to(device), spell(scales).to(device)), values.double()


def uneven(rows):
    """Runs of 32 differ so much that blocks of 128 would lose some."""
    return (torch.randn(rows, HIDDEN) * 2.0 ** (-20 * (torch.arange(HIDDEN) // 32 % 2))).bfloat16()


def rounded(x, width):
    return gemmsmith.dequantize(gemmsmith.quantize(x.float(), (1, width), ue8m0=width == 32), (1, width)).double()


def swiglu(sums):
    gate, up = sums.bfloat16().float().chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def error(result, exact):
    return ((result.detach().cpu().double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize("name", FORMATS)
def test_linear(device, name, rows):
    (weight, values), x, bias = weight_in(name, device, 200, HIDDEN), torch.randn(rows, HIDDEN), torch.randn(200) / 8
    given, upstream = x.to(device, copy=True).requires_grad_(), torch.randn(rows, 200)
    result = gemmsmith.linear(given, weight, bias.to(device))
    assert error(result, rounded(x, FORMATS[name][3]) @ values.T + bias) < 1e-3
    result.backward(upstream.to(device))
    assert error(given.grad, upstream.double() @ values) < 0.04


@pytest.mark.parametrize("name", ["32x32 in UE8M0", "MXFP8"])
def test_an_input_keeps_its_small_blocks(device, name):
    (data, scales), values = weight_in(name, device, 64, HIDDEN)
    is_large = (torch.arange(HIDDEN) // 32 % 2 == 0).to(device)
    weight, x = (data.view(torch.uint8).masked_fill(is_large, 0).view(data.dtype), scales), uneven(5)
    assert error(gemmsmith.linear(x.to(device), weight), x.double() @ (values * ~is_large.cpu()).T) < 0.04


@pytest.mark.parametrize("rows", [3, 200])
@pytest.mark.parametrize(("first", "second"), PAIRINGS)
def test_mlp(device, first, second, rows):
    gate_up, gate_up_values = weight_in(first, device, 2 * INTERMEDIATE, HIDDEN)
    down, down_values = weight_in(second, device, 96, INTERMEDIATE)
    x = torch.randn(rows, HIDDEN).bfloat16()
    h = swiglu(rounded(x, FORMATS[first][3]) @ gate_up_values.T)
    assert error(gemmsmith.mlp(x.to(device), gate_up, down), rounded(h, FORMATS[second][3]) @ down_values.T) < 0.012


@pytest.mark.parametrize("tokens", [2, 150])
@pytest.mark.parametrize(("first", "second"), PAIRINGS)
def test_moe(device, first, second, tokens):
    gate_up, gate_up_values = weight_in(first, device, 3, 2 * INTERMEDIATE, HIDDEN)
    down, down_values = weight_in(second, device, 3, HIDDEN, INTERMEDIATE)
    x, (weights, index) = torch.randn(tokens, HIDDEN).bfloat16(), torch.rand(tokens, 3).topk(2)
    width, shares = min(FORMATS[first][3], FORMATS[second][3]), torch.zeros(tokens, 3).scatter(1, index, weights)
    h = swiglu(rounded(x, width) @ gate_up_values.mT) * shares.T[..., None]
    result = gemmsmith.moe(x.to(device), gate_up, down, index.to(device), weights.to(device))
    assert error(result, (rounded(h, width) @ down_values.mT).sum(0)) < 0.012


@pytest.mark.parametrize("tokens", [3, 300])
def test_inputs_whose_scales_fill_packed_words(device, tokens):
    shapes = [(2, 256, 256), (2, 256, 128)]
    (gate_up, gate_up_values), (down, down_values) = (weight_in("MXFP8", device, *shape) for shape in shapes)
    sizes = 2.0 ** torch.randint(-3, 3, (tokens, 8)).repeat_interleave(32, 1)
    x, routing = (torch.randn(tokens, 256) * sizes).bfloat16(), (torch.ones(tokens, 1).int(), torch.ones(tokens, 1))
    sums = rounded(x, 32) @ gate_up_values[1].T
    exact = rounded(swiglu(sums), 32) @ down_values[1].T
    x, routing = x.to(device), [part.to(device) for part in routing]
    first, second = ((data[1], scales[1]) for data, scales in (gate_up, down))
    assert error(gemmsmith.linear(x, first), sums) < 3e-3
    assert error(gemmsmith.mlp(x, first, second), exact) < 0.012
    for given in (x, gemmsmith.quantize(x, (1, 32), ue8m0=True, packed_scales=True)):
        assert error(gemmsmith.moe(given, gate_up, down, *routing), exact) < 0.012


def test_moe_takes_the_blocks_of_gpt_oss(device):
    weights = [weight_in("MXFP4", device, 2, *shape)[0] for shape in ((128, 96), (96, 64))]
    x, routing = torch.randn(4, 96).bfloat16().to(device), torch.rand(4, 2).to(device).topk(2)[::-1]
    in_blocks = [(data.unflatten(-1, (-1, 16)), scales) for data, scales in weights]
    assert torch.equal(gemmsmith.moe(x, *in_blocks, *routing), gemmsmith.moe(x, *weights, *routing))


@pytest.mark.parametrize("name", ["32x32 in UE8M0", "MXFP8"])
def test_a_group_of_one_rank_gives_the_same_bits(device, lone_group, name):
    weights = [weight_in(name, device, 2, *shape)[0] for shape in ((128, HIDDEN), (HIDDEN, 64))]
    arguments = uneven(6).to(device), *weights, *torch.rand(6, 2).to(device).topk(2)[::-1]
    assert torch.equal(gemmsmith.moe(*arguments, group=lone_group), gemmsmith.moe(*arguments))


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.float8_e4m3fn, torch.ones(4, 4)),  # blocks of 64x64
        (torch.float8_e4m3fn, torch.ones(8, 8).to(torch.float8_e4m3fn)),
        (torch.float8_e4m3fn, torch.ones(256, 1, dtype=torch.uint8)),
        (torch.uint8, torch.ones(256, 16).to(torch.float8_e4m3fn)),  # NVFP4
        (torch.uint8, torch.ones(8, 8, dtype=torch.uint8)),
    ],
)
def test_any_other_format_is_refused_with_the_list(dtype, scales):
    x, weight = (
        torch.ones(2, 256).bfloat16(),
        (torch.zeros(256, 128 if dtype == torch.uint8 else 256).to(dtype), scales),
    )
    stack, routing = [part[None] for part in weight], (torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1))
    calls = {
        "linear: weight": lambda: gemmsmith.linear(x, weight),
        "mlp: w_gate_up": lambda: gemmsmith.mlp(x, weight, weight, activation="relu2"),
        "moe: w_gate_up": lambda: gemmsmith.moe(x, stack, stack, *routing, activation="relu2"),
    }
    for start, call in calls.items():
        with pytest.raises(RuntimeError, match=f"^{start}'s scale.*128x128, 32x32.*MXFP8.*MXFP4.*per channel"):
            call()
