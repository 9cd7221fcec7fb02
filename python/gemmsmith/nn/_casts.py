"""Keeps a module's casts away from its quantised tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_INTEGERS = {1: torch.uint8, 4: torch.int32}


def sparing(held: Sequence[Tensor], change: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """`change`, for `Module._apply`, but the `held` tensors only move: a cast would part data from its scales."""

    def apply(tensor: Tensor) -> Tensor:
        if not any(tensor is spared for spared in held):
            return change(tensor)
        bits = tensor.view(_INTEGERS[tensor.itemsize])  # which `.to(dtype)` passes over
        changed = change(bits)
        if changed is bits:
            return tensor
        if changed.dtype != bits.dtype:  # `.type(dtype)` does not
            changed = bits.to(changed.device)
        return changed.view(tensor.dtype)

    return apply
