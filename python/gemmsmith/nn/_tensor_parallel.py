"""A linear layer whose weight is a DTensor, as PyTorch's tensor parallelism makes it."""

from typing import Any

import torch
from torch import Tensor

from gemmsmith._ops.linear import trainable_linear


def is_sharded_linear(module: torch.nn.Module) -> bool:
    """Whether it is PyTorch's own layer, with its own forward method, and a DTensor for a weight."""
    is_plain = type(module) is torch.nn.Linear and "forward" not in vars(module)
    return is_plain and hasattr(module._parameters.get("weight"), "device_mesh")


def sharded_linear(x: Any, weight: Any, bias: Tensor | None) -> Tensor:
    """Multiplies each rank's share, which is quantised in blocks of its own."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = weight.device_mesh
    if not isinstance(x, DTensor) or x.device_mesh != mesh:
        raise RuntimeError(
            f"nn.Linear: weight is sharded over {mesh}, but input is not a DTensor on that mesh. Shard the layer with "
            "parallelize_module or fully_shard, and call it through the module that was given to them."
        )
    features = Shard(x.dim() - 1)

    def layouts(of_weight: Any, of_x: Any) -> tuple[Any, Any, Any, Any]:
        """Along one axis of the mesh: the input, its gradient, the weight's gradient and the result."""
        if of_weight == Shard(0):
            return Replicate(), Partial(), of_weight, features
        if of_weight == Shard(1):
            return features, features, of_weight, Partial()
        if not of_weight.is_replicate():
            raise RuntimeError(f"nn.Linear: weight is placed as {of_weight}. Shard its rows or its columns.")
        if type(of_x) is Shard and of_x != features:  # by tokens
            return of_x, of_x, Partial(), of_x
        return (Replicate(),) * 4

    of_x, of_x_gradient, of_gradient, of_result = zip(*map(layouts, weight.placements, x.placements), strict=True)
    local_x = x.redistribute(placements=of_x).to_local(grad_placements=of_x_gradient)
    local = trainable_linear(local_x, weight.to_local(grad_placements=of_gradient))
    whole = local.new_empty((*x.shape[:-1], weight.shape[0]), device="meta")
    result = DTensor.from_local(local, mesh, of_result, shape=whole.shape, stride=whole.stride())
    return result if bias is None else result + bias.to(result.dtype)
