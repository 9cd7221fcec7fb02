"""Tiny checkpoints in the layouts that are published, with the values that they stand for, made without gemmsmith."""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
WHOLE = 2**20  # a block's size along a dimension that it covers


def quantized(shape, block, fp4=False):
    """Random data, scales that are powers of two and differ from block to block, and the values."""
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    scales = torch.exp2(torch.randint(-8, -5, grid).float())
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    factors = scales[..., rows, :][..., columns]
    if not fp4:
        data = (torch.randn(shape) * 2).to(FP8)
        return data, scales, data.float() * factors
    codes = torch.randint(16, shape)
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes % 8] * (1 - 2 * (codes // 8))
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), scales, values * factors


def as_bytes(scales):
    return scales.to(E8M0).view(torch.uint8)


@dataclass(frozen=True)
class Layout:
    block: tuple
    spell: object  # a layer's tensors by their names, from the data and the FP32 scales
    settings: dict
    fp4: bool = False

    def tensors(self, shape, prefix=""):
        data, scales, values = quantized(shape, self.block, self.fp4)
        return {prefix + name: tensor for name, tensor in self.spell(data, scales).items()}, values


def _fp8(block, **others):
    return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block, **others}


def _compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "float", **weights}}}}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


LAYOUTS = {
    "Qwen": Layout((128, 128), lambda d, s: {"weight": d, "weight_scale_inv": s.bfloat16()}, _fp8([128, 128])),
    "32x32": Layout((32, 32), lambda d, s: {"weight": d, "scale": s.to(E8M0)}, _fp8([32, 32], scale_fmt="ue8m0")),
    "Ministral": Layout(
        (WHOLE, WHOLE),
        lambda d, s: {"weight": d, "weight_scale_inv": s.reshape(()), "activation_scale": torch.ones(())},
        _fp8(None, activation_scheme="static"),
    ),
    "compressed blocks": Layout(
        (128, 128), lambda d, s: {"weight": d, "weight_scale": s}, _compressed(num_bits=8, block_structure=[128, 128])
    ),
    "compressed channels": Layout(
        (1, WHOLE),
        lambda d, s: {"weight": d, "weight_scale": s.bfloat16(), "weight_zero_point": (s * 0).to(FP8)},
        _compressed(num_bits=8),
    ),
    "compressed MXFP4": Layout(
        (1, 32),
        lambda d, s: {"weight_packed": d, "weight_scale": as_bytes(s)},
        _compressed(num_bits=4, group_size=32),
        fp4=True,
    ),
    "ModelOpt blocks": Layout(
        (128, 128), lambda d, s: {"weight": d, "weight_scale": s[:, None, :, None]}, _modelopt("FP8_PB_WO")
    ),
    "ModelOpt channels": Layout(
        (1, WHOLE),
        lambda d, s: {"weight": d, "weight_scale": s.flatten(), "input_scale": torch.ones(1)},
        _modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    ),
    "MXFP8": Layout((1, 32), lambda d, s: {"weight": d, "weight_scale": as_bytes(s)}, _modelopt("MXFP8")),
    "DeepSeek FP4": Layout(
        (1, 32),
        lambda d, s: {"weight": d.view(torch.int8), "scale": s.to(E8M0)},
        _fp8([128, 128], expert_dtype="fp4"),
        fp4=True,
    ),
}


def tensors_in(folder):
    return {key: t.clone() for file in sorted(folder.glob("*.safetensors")) for key, t in load_file(file).items()}


def write(folder, tensors, config, settings=None):
    folder.mkdir(exist_ok=True)
    save_file({key: t.contiguous() for key, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return folder


def publish(model, folder, layout_for, settings):
    """Writes the model to `folder / "quantized"`, and the same values to `folder / "plain"`.

    `layout_for` gets each matrix's key in the checkpoint, and gives None for one that is to stay as it is.
    """
    model.save_pretrained(folder / "plain")
    config = json.loads((folder / "plain" / "config.json").read_text())
    plain, tensors = tensors_in(folder / "plain"), {}
    for key, tensor in plain.items():
        if tensor.dim() == 2 and key.endswith(".weight") and (layout := layout_for(key)):
            stored, values = layout.tensors(tensor.shape, key.removesuffix("weight"))
            tensors |= stored
            plain[key] = values.bfloat16()
        else:
            tensors[key] = tensor
    write(folder / "plain", plain, config)
    return write(folder / "quantized", tensors, config, settings)
