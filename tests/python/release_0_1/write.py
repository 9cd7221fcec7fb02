"""Wrote the files beside it, when run with release 0.1. Later releases must open them, so never write them again."""

from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import gemmsmith
from gemmsmith import nn

FOLDER = Path(__file__).parent
BLOCK = (128, 128)


def loaded(scale_name, to_stored, **options):
    data, scales = gemmsmith.quantize(torch.randn(8, 136) * torch.linspace(0.1, 2, 136), BLOCK, **options)
    layer = nn.Linear(136, 8)
    layer.load_state_dict({"weight": data, scale_name: to_stored(scales), "bias": torch.randn(8)})
    return layer


def main():
    assert gemmsmith.__version__.startswith("0.1.")
    torch.manual_seed(0)
    layers = torch.nn.ModuleDict(
        {
            "fp32": nn.Linear(136, 8).freeze(),
            "bf16": loaded("weight_scale_inv", torch.Tensor.bfloat16),
            "ue8m0": loaded("scale", lambda scales: scales.to(torch.float8_e8m0fnu), ue8m0=True),
            "trainable": nn.Linear(136, 8),
            "unfrozen": nn.Linear(136, 8).freeze().unfreeze(),
            "experts": nn.Experts(*(gemmsmith.quantize(torch.randn(2, *s) / 8, BLOCK) for s in ((32, 136), (136, 16)))),
        }
    )
    save_file(layers.state_dict(), FOLDER / "layers.safetensors")
    torch.save(layers.state_dict(), FOLDER / "layers.pt")
    torch.save(layers, FOLDER / "module.pt")

    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    model = nn.convert(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())
    model.save_pretrained(FOLDER / "llama")

    x, tokens = torch.randn(4, 136), torch.arange(3, 15)[None]
    routing = {"index": torch.tensor([[0], [1], [1], [0]]), "weights": torch.rand(4, 1)}
    with torch.no_grad():
        results = {
            name: layer(x, *routing.values()) if name == "experts" else layer(x) for name, layer in layers.items()
        }
        results["logits"] = model(tokens).logits
    save_file({"x": x, "tokens": tokens, **routing, **results}, FOLDER / "results.safetensors")


if __name__ == "__main__":
    main()
