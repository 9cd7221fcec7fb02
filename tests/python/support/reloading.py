"""Both of transformers' ways to load an FP8 checkpoint, on any machine."""

import contextlib
from unittest import mock

import torch
import transformers
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

TOKENS = torch.arange(3, 11)[None]


def load(folder, kind=transformers.AutoModelForCausalLM, *, as_on_gpu):
    """On the CPU. As on an FP8 GPU, it has transformers' FP8 layers, which `logits` can run."""

    def choose(quantizer, *_, **__):
        quantizer.quantization_config.dequantize = not as_on_gpu

    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment", choose):
        return kind.from_pretrained(folder, dtype=torch.bfloat16).eval()


def values_of(model):
    """The state dict, with each FP8 weight multiplied by its scales."""
    entries = model.state_dict()
    for key in [key for key in entries if key.endswith("_scale_inv")]:
        weight = key.removesuffix("_scale_inv")
        entries[weight] = _dequantized(entries[weight], entries.pop(key))
    return {key: value.cpu().bfloat16() for key, value in entries.items()}


def misread(loaded, model):
    """The tensors of `model` that `loaded` does not have with the very same values."""
    got = values_of(loaded)
    return [key for key, value in values_of(model).items() if key not in got or not torch.equal(got[key], value)]


@torch.no_grad()
def logits(model):
    def product(x, data, scales, bias=None):
        return torch.nn.functional.linear(x, _dequantized(data, scales).to(x.dtype), bias)

    def forward(layer, x):
        return product(x, layer.weight, layer.weight_scale_inv, layer.bias)

    def expert_product(_, x, data, scales, **__):
        return product(x, data, scales)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(finegrained_fp8.FP8Linear, "forward", forward))
        stack.enter_context(mock.patch.object(finegrained_fp8.FP8Experts, "linear", expert_product))
        model.config._experts_implementation = "eager"
        return model(TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def _dequantized(data, scales):
    spread = scales.float().repeat_interleave(128, -2).repeat_interleave(128, -1)
    return data.float() * spread[..., : data.shape[-2], : data.shape[-1]]
