"""Comparisons of tensors. PyTorch is imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gemmsmith._ffi.arguments import wrong_type

if TYPE_CHECKING:
    import torch

__all__ = ["assert_bitwise_equal", "calc_diff", "count_bytes"]

_CHUNK_ELEMENTS = 1 << 23  # 64 MiB in FP64


def calc_diff(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """How far apart two tensors are: `1 - 2 * sum(x * y) / sum(x^2 + y^2)`, in FP64.

    It works in chunks, so it needs under 300 MiB however large the tensors are. Their shapes are broadcast.

    Returns:
        A 0-D float64 tensor on their device: 0 for equal tensors, all-zero ones included, and NaN if either has one.
    """
    import torch

    for name, value in (("x", x), ("y", y)):
        if not isinstance(value, torch.Tensor):
            raise wrong_type("calc_diff", name, value, "a PyTorch tensor")
    if x.device != y.device:
        raise RuntimeError(f"calc_diff: x is on {x.device}, but y is on {y.device}. Move one of them.")
    try:
        x, y = torch.broadcast_tensors(x.detach(), y.detach())
    except RuntimeError:
        raise RuntimeError(
            f"calc_diff: x has shape {list(x.shape)}, but y has {list(y.shape)}. Pass tensors of one shape."
        ) from None

    # sum((x - y)^2) / sum(x^2 + y^2) is the same number, without the cancellation.
    distance = torch.zeros((), dtype=torch.float64, device=x.device)
    energy = torch.zeros_like(distance)
    for x_chunk, y_chunk in zip(_chunks(x), _chunks(y), strict=True):
        left = x_chunk.double()
        right = y_chunk.double()
        distance += (left - right).square_().sum()
        energy += left.square().sum() + right.square().sum()
    return torch.where(energy == 0, 0.0, distance / energy)


def count_bytes(*tensors: Any) -> int:
    """The bytes of all the elements. Tuples and lists are searched, and None counts for nothing."""
    total = 0
    for item in tensors:
        if isinstance(item, tuple | list):
            total += count_bytes(*item)
        elif item is not None:
            total += item.numel() * item.element_size()
    return total


def assert_bitwise_equal(x: torch.Tensor, y: torch.Tensor, label: str = "") -> None:
    """Raises AssertionError unless shapes, dtypes and bits agree. Strides may differ. `label` starts the message."""
    import torch

    prefix = f"{label}: " if label else ""
    if x.shape != y.shape:
        raise AssertionError(f"{prefix}the shapes differ: {list(x.shape)} and {list(y.shape)}.")
    if x.dtype != y.dtype:
        raise AssertionError(f"{prefix}the dtypes differ: {x.dtype} and {y.dtype}.")
    # A new last dimension has stride 1, which is all that a view as bytes needs.
    x_bytes, y_bytes = (tensor.detach().to(x.device).unsqueeze(-1).view(torch.uint8) for tensor in (x, y))
    if torch.equal(x_bytes, y_bytes):
        return
    places = (x_bytes != y_bytes).any(dim=-1).nonzero()
    first = tuple(places[0].tolist())
    raise AssertionError(
        f"{prefix}{len(places)} of {x.numel()} elements differ in their bits. The first is {list(first)}: "
        f"{x[first].item()} and {y[first].item()}."
    )


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views that cover the tensor. Flattening it would copy one that is not contiguous."""
    if tensor.numel() <= _CHUNK_ELEMENTS:
        yield tensor
    elif tensor.shape[0] == 1:
        yield from _chunks(tensor[0])
    else:
        step = max(1, _CHUNK_ELEMENTS * tensor.shape[0] // tensor.numel())
        for start in range(0, tensor.shape[0], step):
            yield from _chunks(tensor[start : start + step])
