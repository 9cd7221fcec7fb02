"""Which modules `convert` may replace, and why it must leave the others alone."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ops.quantize import WEIGHT_BLOCK
from gemmsmith.nn._experts import EXPERT_WEIGHTS, are_swiglu_shapes
from gemmsmith.nn._tensor_parallel import is_sharded_linear
from gemmsmith.nn._weight import FP8

_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, FP8)
_GATE_NAMES = ("gate", "shared_expert_gate")  # of routers, if they stand beside experts
# The flags of transformers' experts, as they are for plain SwiGLU.
_PLAIN_EXPERTS = {"is_transposed": False, "is_concatenated": True, "has_bias": False, "has_post_expert_norm": False}


def is_linear(module: Module) -> bool:
    """Whether it is `torch.nn.Linear` itself or transformers' `FP8Linear`. Other subclasses may compute anything."""
    kind = type(module)
    is_fp8_linear = kind.__name__ == "FP8Linear" and kind.__module__.startswith("transformers.")
    return kind is torch.nn.Linear or (is_fp8_linear and isinstance(module, torch.nn.Linear))


def is_experts(module: Module) -> bool:
    return all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in EXPERT_WEIGHTS)


def weights_of(module: Module) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in (EXPERT_WEIGHTS if is_experts(module) else ("weight",))}


def obstacle(model: Module, name: str, trainable: bool) -> str | None:
    """Why the model's module of that name cannot be replaced. None if it can."""
    module = model.get_submodule(name)
    attributes = name.split(".")
    path = [(model.get_submodule(".".join(attributes[:depth])), child) for depth, child in enumerate(attributes)]
    if any(child == "router" or (child in _GATE_NAMES and hasattr(holder, "experts")) for holder, child in path):
        return "it is a router, where rounding would change the choice of experts"
    if any(child in getattr(type(holder), "adapter_layer_names", ()) for holder, child in path):
        return "it is part of a PEFT adapter"
    if isinstance(module, torch.nn.Embedding):
        return "it is a lookup table"
    if not is_linear(module) and not is_experts(module):
        return f"it is a {type(module).__name__}, and not a plain linear layer or stack of experts"
    if getattr(module, "activation_scheme", None) == "static":
        return "its activations have calibrated static scales, which a new layer would lose"
    if is_sharded_linear(module) and module.weight.dtype in _WEIGHT_DTYPES[:3]:
        return None if trainable else "it is sharded, and a frozen layer cannot be: pass trainable=True"
    if addition := _addition_to(module):
        return f"it has {addition}, which a new layer would lose"
    for weight in weights_of(module).values():
        if reason := _weight_obstacle(module, weight, trainable):
            return reason
    return _experts_obstacle(module) if is_experts(module) else None


def _addition_to(module: Module) -> str | None:
    """What this instance has beyond its class."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return "hooks"
    # accelerate wraps every layer of a model that spans devices, only to move inputs that its parent has moved.
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return "a forward method of its own"
    if is_linear(module):
        tensors = [*module.named_parameters(), *module.named_buffers()]
        others = [name for name, _ in tensors if name not in ("weight", "bias", "weight_scale_inv")]
        return f"the tensor {others[0]}" if others else None
    return None


def _weight_obstacle(module: Module, weight: Tensor, trainable: bool) -> str | None:
    if type(weight) not in (Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}: convert before sharding or quantising"
    if weight.dtype not in _WEIGHT_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.is_meta and not trainable:
        return "its weight is on the meta device: load it first"
    if weight.dtype != FP8:
        return None
    block = getattr(module, "block_size", WEIGHT_BLOCK)
    if block is None or tuple(block) != WEIGHT_BLOCK:
        return "its FP8 scales are not for blocks of 128x128"
    return None


def _experts_obstacle(module: Any) -> str | None:
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are spread over ranks"
    is_plain = all(getattr(module, flag, plain) == plain for flag, plain in _PLAIN_EXPERTS.items())
    others = [name for name, _ in module.named_parameters() if name.removesuffix("_scale_inv") not in EXPERT_WEIGHTS]
    if not is_plain or others or not are_swiglu_shapes(module.gate_up_proj.shape, module.down_proj.shape):
        return "its weights are not just [E, 2I, H] and [E, H, I], with the gate's rows first"
    if not computes_swiglu(module):
        return "its activation is not plain SwiGLU"
    if module.gate_up_proj.dtype == FP8 and module.down_proj.shape[2] % WEIGHT_BLOCK[0]:
        return "its gate ends inside a block of 128 rows, so the stored scales are ambiguous"
    return None


def computes_swiglu(module: Any) -> bool:
    """Runs the experts' activation on samples, since models configure it in many ways. 1000 reveals a clamp."""
    if not hasattr(module, "_apply_gate"):
        return False
    gate = torch.tensor([[-3.0, -1.0, 0.5, 2.0, 1000.0]], dtype=torch.float32, device="cpu")
    up = gate.flip(1)
    return torch.allclose(module._apply_gate(torch.cat([gate, up], dim=1)), torch.nn.functional.silu(gate) * up)
