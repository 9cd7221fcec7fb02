"""PEFT's adapters on a converted model, judged by the same model with the dequantised weights in ordinary layers."""

import copy

import pytest
import torch

from gemmsmith import nn

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TARGETS = ["q_proj", "v_proj", "up_proj", "down_proj"]


@pytest.fixture
def models(device):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    plain = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()
    converted = nn.convert(copy.deepcopy(plain))
    for name in converted.conversion_report.converted:
        plain.get_submodule(name).weight.data.copy_(converted.get_submodule(name).weight)
    return converted, plain


def adapted(model, use_dora):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules=TARGETS, init_lora_weights=False, use_dora=use_dora)
    return peft.get_peft_model(model, config)


def run(model):
    tokens = torch.arange(3, 15, device=model.device)[None]
    return model(tokens, labels=tokens)


def error(result, expected):
    return ((result.float() - expected.float()).norm() / expected.float().norm()).item()


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("use_dora", [False, True])
def test_adapters_train(models, use_dora):
    converted, plain = (adapted(model, use_dora) for model in models)
    for model in (converted, plain):
        run(model).loss.backward()
    for ours, theirs in zip(trained(converted), trained(plain), strict=True):
        torch.testing.assert_close(ours, theirs)
        assert error(ours.grad, theirs.grad) < 0.15
    before = run(converted).loss
    torch.optim.Adam(trained(converted), 1e-3).step()
    assert run(converted).loss < before


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("use_dora", [False, True])
def test_merging_and_unmerging(models, use_dora, safe_merge):
    base = run(models[1]).logits
    converted, plain = (adapted(model, use_dora) for model in models)
    expected = run(plain).logits
    assert error(base, expected) > 0.4
    converted.merge_adapter(safe_merge=safe_merge)
    assert error(run(converted).logits, expected) < 0.12
    with converted.disable_adapter():
        assert error(run(converted).logits, base) < 0.12
    merged = converted.merge_and_unload(safe_merge=safe_merge)
    assert error(run(merged).logits, expected) < 0.12
    assert merged.model.layers[0].mlp.up_proj.frozen


def test_modules_to_save_are_trained_and_loaded(models, tmp_path):
    other = copy.deepcopy(models[0])
    model = peft.get_peft_model(models[0], peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["mlp"]))
    copied = models[0].model.layers[0].mlp.modules_to_save["default"].up_proj
    before = copied.weight.clone()
    run(model).loss.backward()
    torch.optim.Adam(trained(model), 1e-2).step()
    assert error(copied.weight, before) > 0.1
    model.save_pretrained(tmp_path)
    assert error(run(peft.PeftModel.from_pretrained(other, tmp_path)).logits, run(model).logits) < 0.02


@pytest.mark.parametrize("loader", ["from_pretrained", "peft", "transformers"])
@pytest.mark.parametrize("use_dora", [False, True])
def test_loading_an_adapter(models, tmp_path, use_dora, loader):
    converted, plain = models[0], adapted(models[1], use_dora)
    plain.save_pretrained(tmp_path)
    weight = converted.model.layers[0].mlp.up_proj.weight
    before = weight.clone()
    if loader == "from_pretrained":
        converted = peft.PeftModel.from_pretrained(converted, tmp_path)
    elif loader == "peft":
        converted = peft.get_peft_model(converted, peft.LoraConfig(target_modules=["k_proj"]))
        converted.load_adapter(tmp_path, "loaded")
        converted.set_adapter("loaded")
    else:
        plain = plain.unload()  # transformers draws DoRA's magnitudes anew, on any model
        for model in (converted, plain):
            torch.manual_seed(2)
            model.load_adapter(str(tmp_path))
    assert torch.equal(weight, before)
    assert error(run(converted).logits, run(plain).logits) < 0.1
