"""Which modules `convert` may replace, and why it must leave the others alone."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from gemmsmith._ops.gate_slopes import Gate
from gemmsmith.nn._experts import are_swiglu_shapes
from gemmsmith.nn._families import expert_weights, gate_of, runs_every_expert, stores_transposed
from gemmsmith.nn._formats import FP8, blocks_for, shape_of
from gemmsmith.nn._tensor_parallel import is_sharded_linear

_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, FP8)
_GATE_NAMES = ("gate", "shared_expert_gate")  # of routers, if they stand beside experts
# transformers' classes that compute nothing but a linear layer.
_LINEAR_CLASSES = ("FP8Linear", "FalconLinear", "Conv1D")


def is_linear(module: Module) -> bool:
    """Whether it is `torch.nn.Linear` itself or is known to do the same. Other subclasses may compute anything."""
    kind = type(module)
    is_known = kind.__name__ in _LINEAR_CLASSES and kind.__module__.startswith("transformers.")
    return kind is torch.nn.Linear or (is_known and (isinstance(module, torch.nn.Linear) or stores_transposed(module)))


def is_experts(module: Module) -> bool:
    return all(getattr(getattr(module, name, None), "ndim", 0) == 3 for name in expert_weights(module))


def weights_of(module: Module) -> dict[str, Tensor]:
    return {name: getattr(module, name) for name in (expert_weights(module) if is_experts(module) else ("weight",))}


def is_plain_swiglu(module: Any) -> bool:
    """Whether they are experts that `nn.Experts` computes."""
    return (
        getattr(module, "has_gate", True)
        and not stores_transposed(module)
        and not any(getattr(module, f"{name}_bias", None) is not None for name in expert_weights(module))
        and are_swiglu_shapes(shape_of(module.gate_up_proj), shape_of(module.down_proj))
        and computes_swiglu(module)
    )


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
        if reason := _weight_obstacle(module, weight):
            return reason
    return _experts_obstacle(module, trainable) if is_experts(module) else None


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


def _weight_obstacle(module: Module, weight: Tensor) -> str | None:
    if type(weight) not in (Tensor, torch.nn.Parameter):
        return f"its weight is a {type(weight).__name__}: convert before sharding or quantising"
    is_mxfp4 = weight.dtype == torch.int8 and type(module).__name__ == "FP8Experts"
    if weight.dtype not in _WEIGHT_DTYPES and not is_mxfp4:
        return f"its weight is {weight.dtype}"
    block = getattr(module, "block_size", None)
    if weight.dtype == FP8 and block is not None and tuple(block) not in blocks_for(weight):
        return f"its FP8 scales are for blocks of {block[0]}x{block[1]}"
    return None


def _experts_obstacle(module: Any, trainable: bool) -> str | None:
    if getattr(module, "_is_expert_parallel", False):
        return "its experts are spread over ranks"
    if not hasattr(module, "_apply_gate") and not runs_every_expert(module):
        return "it does not follow transformers' interface for experts"
    if getattr(module, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    known = [f"{name}{end}" for name in expert_weights(module) for end in ("", "_bias", "_scale_inv")]
    if others := [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in known]:
        return f"it has the tensor {others[0]}, which a new layer would lose"
    if trainable and module.down_proj.itemsize > 1 and not is_plain_swiglu(module):
        return "nn.Experts trains only plain SwiGLU, without biases"
    block = getattr(module, "block_size", None) or (1,)
    if getattr(module, "has_gate", True) and module.down_proj.dtype == FP8 and module.down_proj.shape[2] % block[0]:
        return f"its gate ends inside a block of {block[0]} rows, so the stored scales are ambiguous"
    return None


def computes_swiglu(module: Any) -> bool:
    return hasattr(module, "_apply_gate") and gate_of(module) == Gate()
