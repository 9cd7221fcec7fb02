"""Files that release 0.1 wrote open whole, and give the results that it gave."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import gemmsmith
from gemmsmith import nn
from support.data import B_BLOCK, BF16
from support.memory import bits

FOLDER = Path(__file__).parent / "release_0_1"
FROZEN = ("fp32", "bf16", "ue8m0")


def error(result, expected):
    return ((result.cpu().float() - expected.float()).norm() / expected.float().norm()).item()


def assert_same_tensors(found, stored):
    assert found.keys() == stored.keys()
    for name, tensor in stored.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(bits(found[name].cpu()), bits(tensor)), name


def assert_as_written(layers, device):
    results, stored = load_file(FOLDER / "results.safetensors"), load_file(FOLDER / "layers.safetensors")
    x, *routing = (results[name].to(device) for name in ("x", "index", "weights"))
    assert_same_tensors(layers.to(device).state_dict(), stored)
    for name, layer in layers.items():
        if name == "experts":
            assert error(layer(x, *routing), results[name]) < 0.02
        else:
            assert layer.frozen == (name in FROZEN)
            assert error(layer(x), results[name]) < 1e-3
            assert error(x @ layer.weight.T + layer.bias, results[name]) < 0.05
    down = gemmsmith.dequantize((stored["experts.down_proj"], stored["experts.down_proj_scale_inv"]), B_BLOCK)
    assert torch.equal(layers["experts"].down_proj.float().cpu(), down)


@pytest.mark.parametrize(("file", "read"), [("layers.safetensors", load_file), ("layers.pt", torch.load)])
def test_a_state_dict(device, file, read):
    layers = torch.nn.ModuleDict({name: nn.Linear(136, 8) for name in (*FROZEN, "trainable", "unfrozen")})
    shapes = (2, 32, 136), (2, 136, 16)
    layers["experts"] = nn.Experts(*(gemmsmith.quantize(torch.zeros(shape), B_BLOCK) for shape in shapes))
    nn.load_checkpoint(layers, read(FOLDER / file))
    assert_as_written(layers, device)


def test_a_pickled_module(device):
    layers = torch.load(FOLDER / "module.pt", weights_only=False)
    assert_as_written(layers, device)
    assert layers["unfrozen"].freeze().state_dict()["weight_scale_inv"].dtype == torch.float32


def test_a_folder_from_save_pretrained(device):
    transformers = pytest.importorskip("transformers")
    results, stored = load_file(FOLDER / "results.safetensors"), load_file(FOLDER / "llama/model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER / "llama", dtype=BF16, device_map=device)
    assert error(nn.convert(model)(results["tokens"].to(device)).logits, results["logits"]) < 0.06

    config = transformers.AutoConfig.from_pretrained(FOLDER / "llama")
    del config.quantization_config
    model = nn.convert(transformers.AutoModelForCausalLM.from_config(config, dtype=BF16))
    nn.load_checkpoint(model, stored)
    assert_same_tensors(model.state_dict(), stored)
    assert error(model.to(device)(results["tokens"].to(device)).logits, results["logits"]) < 0.03
