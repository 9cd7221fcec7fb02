"""Frozen layers in each format that checkpoints are published in, and the experts of families that are not plain."""

import copy
import io
from unittest import mock

import pytest
import torch

import gemmsmith
from gemmsmith import nn
from support.published import LAYOUTS, WHOLE, as_bytes, quantized

N, K = 160, 288
FORMATS = {
    "32x32": ((32, 32), False),
    "1x128": ((1, 128), False),
    "per channel": ((1, WHOLE), False),
    "per tensor": ((WHOLE, WHOLE), False),
    "MXFP8": ((1, 32), False),
    "MXFP4": ((1, 32), True),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(got, want):
    return ((got.cpu().float() - want.float()).norm() / want.float().norm()).item()


def pair_in(name, *shape):
    data, scales, values = quantized(shape, *FORMATS[name])
    return (data, as_bytes(scales) if name.startswith("MX") else scales), values


def bytes_of(layer):
    return {
        key: tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for key, tensor in layer.state_dict().items()
    }


@pytest.mark.parametrize("name", FORMATS)
def test_a_linear_layer_computes_its_values_and_their_gradients(device, name):
    pair, values = pair_in(name, N, K)
    bias = torch.randn(N) / 8
    layer = nn.Linear.from_pair(pair, torch.nn.Parameter(bias)).to(device)
    assert (layer.out_features, layer.in_features) == (N, K)
    assert torch.equal(layer.weight.dequantize().cpu(), values)
    assert torch.equal(layer.weight.T[3:40, 7].clone().cpu(), values.T[3:40, 7])

    x, upstream = torch.randn(2, 3, K), torch.randn(2, 3, N)
    given = x.to(device, copy=True).requires_grad_()
    result = layer(given)
    result.backward(upstream.to(device))
    assert error(result, x @ values.T + bias) < 0.04
    assert error(given.grad, upstream @ values) < 0.04
    assert error(layer.bias.grad, upstream.sum((0, 1))) < 1e-5
    with pytest.raises(RuntimeError, match=rf"\[2, 5\].*{N}"):
        layer(torch.ones(2, 5, device=device))


@pytest.mark.parametrize("name", FORMATS)
def test_a_linear_layer_keeps_its_bits(name):
    layer = nn.Linear.from_pair(pair_in(name, N, K)[0])
    before, file = bytes_of(layer), io.BytesIO()
    torch.save(layer, file)
    loaded, assigned = nn.Linear(K, N, bias=False).freeze(), nn.Linear(K, N, bias=False, device="meta")
    loaded.load_state_dict(layer.state_dict())
    nn.load_checkpoint(assigned, layer.state_dict(), assign=True)
    for other in (layer.half(), loaded, assigned, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert bytes_of(other) == before


@pytest.mark.parametrize("name", FORMATS)
def test_a_small_change_is_kept_on_average_in_the_same_format(name):
    pair, values = pair_in(name, N, K)
    layer = nn.Linear.from_pair(pair)
    forms = [(tensor.shape, tensor.dtype) for tensor in layer.weight.pair]
    change = torch.randn(N, K) * values.std() * 0.02
    layer.weight.add_(change)
    kept = ((layer.weight - values) * change).sum() / change.square().sum()
    assert 0.8 < kept < 1.2
    layer.weight = values * 3
    assert error(layer.weight.dequantize(), values * 3) < (0.15 if name == "MXFP4" else 0.04)
    assert [(tensor.shape, tensor.dtype) for tensor in layer.weight.pair] == forms


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_checkpoint_reads_each_published_layer(layout):
    tensors, values = LAYOUTS[layout].tensors((256, 384), "0.")
    model = torch.nn.Sequential(nn.Linear(384, 256, bias=False))
    nn.load_checkpoint(model, tensors)
    assert torch.equal(model[0].weight.dequantize(), values)
    assert torch.equal(model[0].weight.pair[0].view(torch.uint8), next(iter(tensors.values())).view(torch.uint8))


def test_a_failed_load_leaves_the_format_as_it_was():
    model = torch.nn.Sequential(nn.Linear.from_pair(pair_in("MXFP4", N, K)[0]))
    before = bytes_of(model)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        nn.load_checkpoint(model, LAYOUTS["32x32"].tensors((N, K), "0.")[0] | {"other": torch.ones(1)})
    assert bytes_of(model) == before


def test_fp4_scales_must_be_powers_of_two():
    data, scales, values = quantized((N, K), (1, 32), fp4=True)
    assert torch.equal(nn.Linear.from_pair((data, scales)).weight.dequantize(), values)
    with pytest.raises(RuntimeError, match="no powers of two, so weight is not MXFP4"):
        nn.Linear.from_pair((data, scales * 1.5))


@pytest.mark.parametrize(("shape", "block"), [((), (WHOLE, WHOLE)), ((1, 1), (WHOLE, WHOLE)), ((N,), (1, WHOLE))])
def test_dequantize_takes_a_scale_for_each_channel_or_tensor(shape, block):
    data, scales, values = quantized((N, K), block)
    assert torch.equal(gemmsmith.dequantize((data, scales.reshape(shape))), values)


@pytest.mark.parametrize(("first", "second"), [*((name, name) for name in FORMATS), ("MXFP4", "per channel")])
def test_experts_compute_their_values_and_their_gradients(device, first, second):
    (gate_up, gate_up_values), (down, down_values) = pair_in(first, 3, 320, 192), pair_in(second, 3, 192, 160)
    experts = nn.Experts(gate_up, down, dtype=torch.float32).to(device)
    assert torch.equal(experts.down_proj[1].clone().cpu(), down_values[1])
    x, index, weights = torch.randn(4, 192), torch.tensor([[0, 2], [2, -1], [1, 0], [3, 2]]), torch.rand(4, 2)

    exact_x, given_x = x.clone().requires_grad_(), x.to(device, copy=True).requires_grad_()
    gate, up = (exact_x @ gate_up_values.mT).chunk(2, -1)
    shares = ((index == torch.arange(3)[:, None, None]) * weights).sum(-1, keepdim=True)
    exact = (shares * ((torch.nn.functional.silu(gate) * up) @ down_values.mT)).sum(0)
    result = experts(given_x, index.to(device), weights.to(device))
    assert error(result, exact) < 0.07
    upstream = torch.randn(4, 192)
    exact.backward(upstream)
    result.backward(upstream.to(device))
    assert error(given_x.grad, exact_x.grad) < 0.1

    other = nn.Experts(*(gemmsmith.quantize(torch.zeros(v.shape), (128, 128)) for v in (gate_up_values, down_values)))
    nn.load_checkpoint(other, experts.state_dict())
    assert bytes_of(other) == bytes_of(experts)


def test_layers_in_small_blocks_compile_whole():
    layer = nn.Linear.from_pair(pair_in("MXFP8", N, K)[0])
    experts = nn.Experts(pair_in("32x32", 2, 128, N)[0], pair_in("32x32", 2, N, 64)[0])

    def both(x):
        return experts(layer(x), torch.tensor([[0], [1]]), torch.ones(2, 1))

    x = torch.randn(2, K, requires_grad=True)
    assert torch.equal(torch.compile(both, backend="eager", fullgraph=True)(x), both(x))


def family_experts(family):
    pytest.importorskip("transformers", minversion="5")
    from support.families import tiny

    changes = {"nemotron_h": {"layers_block_type": ["moe"]}, "gemma4_text": {"enable_moe_block": True}}
    model = tiny(family, **changes.get(family, {}))
    model.config._experts_implementation = "eager"
    name, experts = next((name, module) for name, module in model.named_modules() if name.endswith(".experts"))
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=1 / 16)
    return model, name


@pytest.mark.parametrize(
    "family", ["gpt_oss", "llama4_text", "deepseek_v4", "gemma4_text", "minimax_m3_vl_text", "nemotron_h"]
)
def test_the_experts_of_other_families_convert(device, family):
    model, name = family_experts(family)
    original = copy.deepcopy(model.get_submodule(name))
    assert name in nn.convert(model.to(device)).conversion_report.converted
    experts = copy.deepcopy(model.get_submodule(name))
    assert not [parameter for parameter in experts.parameters() if parameter.dim() == 3]

    x = (torch.randn(8, 128) * 8).bfloat16()  # large enough to reach any clamp
    routing = () if family == "llama4_text" else (torch.rand(8, 2).argsort(), torch.rand(8, 2).bfloat16())
    exact_x, given_x = x.clone().requires_grad_(), x.to(device, copy=True).requires_grad_()
    exact, result = original(exact_x, *routing), experts(given_x, *(each.to(device) for each in routing))
    assert error(result, exact) < 0.09
    exact.backward(x)
    result.backward(x.to(device))
    assert error(given_x.grad, exact_x.grad) < 0.25  # rounding moves some elements across a clamp

    with torch.no_grad(), mock.patch("gemmsmith.nn._families.moe", wraps=gemmsmith.moe) as moe:
        assert error(experts(given_x, *(each.to(device) for each in routing)), exact) < 0.09
    assert moe.call_count == 1

    before = bytes_of(experts)
    assert all(experts.state_dict()[key].shape == tensor.shape for key, tensor in original.state_dict().items())
    experts.load_state_dict(original.state_dict())
    assert bytes_of(experts) == before


def test_experts_with_an_activation_that_moe_lacks_convert_and_compile():
    model, name = family_experts("qwen3_moe")
    original = model.get_submodule(name)
    original.act_fn = torch.nn.Tanh()
    experts = nn.convert(model).get_submodule(name)
    inputs = torch.randn(8, 128).bfloat16(), torch.rand(8, 2).argsort(), torch.rand(8, 2).bfloat16()
    assert error(experts(*inputs), original(*inputs)) < 0.09
    assert torch.equal(torch.compile(experts, backend="eager", fullgraph=True)(*inputs), experts(*inputs))


@torch.no_grad()
def test_the_experts_of_gpt_oss_compile_whole():
    model, name = family_experts("gpt_oss")
    experts = nn.convert(model).get_submodule(name)
    inputs = torch.randn(8, 128).bfloat16(), torch.rand(8, 2).argsort(), torch.rand(8, 2).bfloat16()
    assert torch.equal(torch.compile(experts, backend="eager", fullgraph=True)(*inputs), experts(*inputs))


def test_transformers_runs_unquantised_experts_through_the_registry():
    model, name = family_experts("gpt_oss")
    import gemmsmith.nn._quantizer  # noqa: F401

    experts, x = model.get_submodule(name), torch.randn(8, 128).bfloat16()
    results = []
    for implementation in ("eager", "gemmsmith"):
        model.set_experts_implementation(implementation)
        result = experts(x, torch.arange(16).view(8, 2) % 2, torch.ones(8, 2).bfloat16())
        results.append((result, *torch.autograd.grad(result, list(experts.parameters()), x)))
    assert not torch.equal(results[0][0], results[1][0])
    assert all(error(ours, exact) < 0.09 for exact, ours in zip(*results, strict=True))


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "falcon"])
def test_the_linear_layers_of_gpt2_and_falcon_convert(device, family, trainable):
    pytest.importorskip("transformers", minversion="5")
    from support.families import tiny

    original, tokens = tiny(family), torch.arange(8)[None]
    model = copy.deepcopy(original).to(device)
    parameters = set(map(id, model.parameters()))
    nn.convert(model, trainable=trainable)
    assert len(model.conversion_report.converted) == 8
    assert all(isinstance(model.get_submodule(name), nn.Linear) for name in model.conversion_report.converted)
    assert not trainable or set(map(id, model.parameters())) == parameters
    logits = model(tokens.to(device)).logits
    assert 0 < error(logits, original(tokens).logits) < 0.08

    for entries in (model.state_dict(), original.state_dict()):  # square weights would load either way round
        nn.load_checkpoint(model, entries)
        assert torch.equal(model(tokens.to(device)).logits, logits)


def test_experts_take_mxfp4_in_blocks():
    pairs = [gemmsmith.quantize(torch.randn(2, n, 64), (1, 32), ue8m0=True, fp4=True) for n in (128, 64)]
    layer = nn.Experts(*((data.unflatten(-1, (-1, 16)), scales) for data, scales in pairs))
    torch.testing.assert_close(layer.state_dict(), nn.Experts(*pairs).state_dict(), rtol=0, atol=0)


def test_int8_weights_are_refused_with_the_formats():
    x, weight = torch.randn(2, 256).bfloat16(), (torch.ones(1, 512, 256, dtype=torch.int8), torch.ones(1, 512, 1))
    with pytest.raises(RuntimeError, match=r"^linear: .*no INT8 format.*MXFP8"):
        gemmsmith.linear(x, (weight[0][0], weight[1][0]))
    with pytest.raises(RuntimeError, match=r"^moe: .*no INT8 format.*MXFP8"):
        gemmsmith.moe(x, weight, weight, torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1))
