"""Frozen layers hold MXFP4 packed where that pays, which only their speed and their buffers may show."""

import copy
import io

import pytest
import torch

import gemmsmith
from gemmsmith import nn
from gemmsmith.nn import _packing
from support.published import LAYOUTS, as_bytes, publish, quantized, tensors_in

N, K = 64, 192


@pytest.fixture(autouse=True)
def packs_everywhere(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(_packing, "packing_pays", lambda device: device.type != "meta")


def mxfp4(*shape):
    data, scales, values = quantized(shape, (1, 32), fp4=True)
    return (data, as_bytes(scales)), values


def is_packed(layer, name="weight"):
    return layer._buffers[name].dtype == torch.int32


def assert_saves(layer, pair, name="weight"):
    saved = layer.state_dict()
    assert torch.equal(saved[name].cpu(), pair[0])
    assert torch.equal(saved[f"{name}_scale_inv"].cpu(), pair[1])


def assert_computes(layer, values):
    x = torch.randn(5, K, device=layer.weight.device)
    exact = gemmsmith.dequantize(gemmsmith.quantize(x)).cpu() @ values.T
    assert (layer(x).cpu() - exact).norm() < 1e-3 * exact.norm()


def test_a_linear_layer(device):
    pair, values = mxfp4(N, K)
    layer = nn.Linear.from_pair(pair).to(device)
    assert is_packed(layer)
    assert_saves(layer, pair)
    assert_computes(layer, values)
    assert torch.equal(layer.weight[3:9].clone().cpu(), values[3:9])
    x = torch.randn(5, K, device=device, requires_grad=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0].cpu(), values.sum(0), rtol=1e-2, atol=1e-2)
    assert_saves(nn.Linear.from_pair(gemmsmith.pack_weight(pair)), pair)


def test_sizes_that_cannot_be_packed_stay_shared():
    pair, _ = mxfp4(N + 1, K)
    assert nn.Linear.from_pair(pair)._buffers["weight"].data_ptr() == pair[0].data_ptr()


def test_loads_and_writes_keep_the_buffers(device):
    (pair, values), (other, other_values) = mxfp4(N, K), mxfp4(N, K)
    layer = nn.Linear.from_pair(pair).to(device)
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    layer.load_state_dict({"weight": other[0], "weight_scale_inv": other[1]})
    assert_computes(layer, other_values)
    nn.load_checkpoint(layer, {"weight_packed": pair[0], "weight_scale": pair[1]})
    assert_saves(layer, pair)
    layer.weight[:16] = other_values[:16]
    assert_computes(layer, torch.cat([other_values[:16], values[16:]]))
    layer.weight.copy_(nn.QuantizedWeight(*other, torch.float32))
    assert_saves(layer, other)
    assert [buffer.data_ptr() for buffer in layer.buffers()] == addresses


@pytest.mark.parametrize("order", [1, -1])
def test_plain_tensors_may_be_put_in_one_at_a_time(order):
    layer, (pair, values) = nn.Linear.from_pair(mxfp4(N, K)[0]), mxfp4(N, K)
    entries, x = dict(zip(("weight", "weight_scale_inv"), pair, strict=True)), torch.randn(3, K)
    assert torch.equal(torch.func.functional_call(layer, entries, x), gemmsmith.linear(x, pair))
    for name, tensor in list(entries.items())[::order]:
        setattr(layer, name, tensor)
    assert_computes(layer, values)


def test_a_layer_takes_the_packed_tensors_of_another():
    pair, values = mxfp4(N, K)
    source, first, second = (nn.Linear.from_pair(each) for each in (pair, mxfp4(N, K)[0], mxfp4(N, K)[0]))
    first.weight, first.weight_scale_inv = source.weight.pair
    second.weight_scale_inv, second.weight = source.weight_scale_inv.clone(), source.weight.pair[0]
    for layer in (first, second):
        assert_computes(layer, values)
        assert_saves(layer, pair)


def test_packed_bytes_are_not_taken_for_plain_ones():
    weight = nn.Linear.from_pair(mxfp4(N, 256)[0]).weight
    with pytest.raises(RuntimeError, match=r"is packed.*unpack_weight"):
        weight.view(torch.uint8)
    data, scales = weight.pair
    for read in (gemmsmith.dequantize, gemmsmith.unpack_weight, nn.Linear.from_pair):
        with pytest.raises(RuntimeError, match="sliced along K"):
            read((data[:, :16], scales[:, :128]))


def test_files_and_other_devices_get_the_plain_layout(monkeypatch):
    pair, _ = mxfp4(N, K)
    layer, file = nn.Linear.from_pair(pair), io.BytesIO()
    torch.save([layer, layer.weight], file)
    assert is_packed(copy.deepcopy(layer))
    monkeypatch.setattr(_packing, "packing_pays", lambda device: False)
    monkeypatch.setattr(_packing, "unpack_weight", None)  # so the file must not need it
    loaded, weight = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(loaded._buffers["weight"], pair[0])
    assert torch.equal(weight.pair[0], pair[0])
    monkeypatch.setattr(_packing, "unpack_weight", gemmsmith.unpack_weight)
    assert not is_packed(layer.cpu())


def test_experts(device):
    (gate_up, _), (down, down_values) = mxfp4(3, 2 * N, K), mxfp4(3, K, N)
    experts = nn.Experts(gate_up, down, dtype=torch.float32).to(device)
    assert is_packed(experts, "down_proj")
    assert_saves(experts, gate_up, "gate_up_proj")
    assert torch.equal(experts.down_proj[1].clone().cpu(), down_values[1])
    x, routing = torch.randn(4, K).bfloat16(), torch.rand(4, 3).topk(2)[::-1]
    exact_x, given_x = x.clone().requires_grad_(), x.to(device, copy=True).requires_grad_()
    exact, result = gemmsmith.moe(exact_x, gate_up, down, *routing), experts(given_x, *(t.to(device) for t in routing))
    exact.backward(x)
    result.backward(x.to(device))
    for ours, theirs in ((result, exact), (given_x.grad, exact_x.grad)):
        assert (ours.cpu() - theirs).float().norm() < 0.01 * theirs.float().norm()


def test_a_published_model_is_packed_and_saved_as_it_came(device, tmp_path):
    pytest.importorskip("transformers", minversion="5.17")
    from support.families import tiny

    layout = LAYOUTS["compressed MXFP4"]
    model = tiny("qwen3_moe", num_hidden_layers=1)
    folder = publish(model, tmp_path, lambda key: layout if "_proj" in key else None, layout.settings)
    loaded = nn.from_pretrained(folder, device_map=str(device))
    assert is_packed(loaded.model.layers[0].mlp.experts, "down_proj")
    assert is_packed(loaded.model.layers[0].self_attn.q_proj)
    loaded(torch.arange(4, device=device)[None])
    loaded.save_pretrained(tmp_path / "again")
    saved = tensors_in(tmp_path / "again")
    assert all(torch.equal(saved[key], tensor) for key, tensor in tensors_in(folder).items())
