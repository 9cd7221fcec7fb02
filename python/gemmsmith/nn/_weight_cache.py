"""Gives a model's trainable layers weights that are quantised when they are written, and not when they are used."""

import collections
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gemmsmith._ffi.arguments import wrong_type
from gemmsmith.nn._experts import Experts
from gemmsmith.nn._linear import Linear
from gemmsmith.nn._master_weight import FLOATS, MasterWeight
from gemmsmith.nn._weight_holder import rearm_hooks

_CALL = "nn.cache_quantized_weights"
_Model = TypeVar("_Model", bound=Module)


def cache_quantized_weights(model: _Model) -> _Model:
    """Has each weight of a trainable `nn.Linear` or `nn.Experts` keep an FP8 copy, which every write to it renews.

    Micro-batches then quantise no weight, and FSDP2 gathers the copies. The parameters stay the same objects, but
    become a tensor subclass that does not share its memory. Tied and parametrised weights are left as they are.

    Args:
        model: Any module, after `convert` and `parallelize_module`, and before `fully_shard` or DDP.

    Returns:
        `model`.

    Raises:
        RuntimeError: The model has no such weight, or FSDP has already sharded it. Nothing was changed.
            Or a view or an autograd graph still holds a weight.
    """
    if not isinstance(model, Module):
        raise wrong_type(_CALL, "model", model, "a torch.nn.Module")
    if any(kind.__name__ == "FSDPModule" for module in model.modules() for kind in type(module).__mro__):
        raise RuntimeError(f"{_CALL}: FSDP has already sharded the model. Call fully_shard afterwards.")
    owners = collections.Counter(id(each) for module in model.modules() for each in module._parameters.values())
    layers = [module for module in model.modules() if isinstance(module, Linear | Experts)]
    found = [layer._parameters.get(name) for layer in layers for name in layer._WEIGHTS]
    weights = [weight for weight in found if weight is not None and owners[id(weight)] == 1 and weight.dtype in FLOATS]
    if not weights:
        raise RuntimeError(
            f"{_CALL}: the model has no trainable nn.Linear or nn.Experts with a weight of its own. "
            "Call nn.convert(model, trainable=True) first."
        )
    for weight in weights:
        master = Parameter(_as_master(weight.detach()), weight.requires_grad)
        master.grad = weight.grad
        for name, mark in vars(weight).items():  # those of other libraries
            vars(master).setdefault(name, mark)
        try:
            torch.utils.swap_tensors(weight, master)
        except RuntimeError as error:
            name = next(name for name, each in model.named_parameters() if each is weight)
            raise RuntimeError(
                f"{_CALL}: {name} is still in use. Delete its views and the results of earlier forward passes, and "
                "call again. The weights before it are cached."
            ) from error
        rearm_hooks(weight)
    return model


def _as_master(weight: Any) -> Tensor:
    if hasattr(weight, "device_mesh"):
        layout = {"shape": weight.shape, "stride": weight.stride(), "run_check": False}
        local = _as_master(weight.to_local())
        sharded: Tensor = type(weight).from_local(local, weight.device_mesh, weight.placements, **layout)
        return sharded
    return MasterWeight.owning(weight.clone(memory_format=torch.contiguous_format))
