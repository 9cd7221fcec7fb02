"""The checks of `legacy`'s arguments, which must come before the gather."""

from collections.abc import Sequence

import torch
from torch import Tensor

_INPUTS = (torch.bfloat16, torch.float16)
_OUTPUTS = (torch.bfloat16, torch.float16, torch.float32)
_INDICES = (torch.int32,)


class Check:
    """Checks the tensors of one call. A shape is written as names, such as "M K", and a name has one size."""

    def __init__(self, call: str) -> None:
        self._call = call
        self._sizes: dict[str, int] = {}
        self._device: torch.device | None = None

    def m_grouped(self, a: Tensor, a_shape: str, b: Tensor, b_shape: str, d: Tensor, m_indices: Tensor) -> None:
        self._operands(a, a_shape, b, b_shape, d, "M N")
        self._tensor("m_indices", m_indices, "M", _INDICES)

    def fused_m_grouped(self, a: Tensor, b: Tensor, b_shape: str, d: Tensor, mappings: Sequence[Tensor]) -> None:
        self._operands(a, "rows K", b, b_shape, d, "M N")
        self._indices("mappings", mappings, m_indices="M", m_row_indices="M")

    def k_grouped(self, a: Tensor, a_shape: str, b: Tensor, b_shape: str, d: Tensor, handle: Sequence[Tensor]) -> None:
        self._operands(a, a_shape, b, b_shape, d, "G M N")
        self._indices("handle", handle, k_indices="K", k_start="G", k_end="G")

    def _operands(self, a: Tensor, a_shape: str, b: Tensor, b_shape: str, d: Tensor, d_shape: str) -> None:
        self._tensor("a", a, a_shape, _INPUTS)
        self._tensor("b", b, b_shape, (a.dtype,))
        self._tensor("d", d, d_shape, _OUTPUTS)

    def _indices(self, name: str, tensors: Sequence[Tensor], **shapes: str) -> None:
        if not isinstance(tensors, tuple | list) or len(tensors) != len(shapes):
            raise AssertionError(f"{self._call}: {name} must be the tuple ({', '.join(shapes)}).")
        for (part, shape), tensor in zip(shapes.items(), tensors, strict=True):
            self._tensor(part, tensor, shape, _INDICES)

    def _tensor(self, name: str, tensor: Tensor, shape: str, dtypes: Sequence[torch.dtype]) -> None:
        subject = f"{self._call}: {name}"
        if not isinstance(tensor, Tensor):
            raise AssertionError(f"{subject} must be a PyTorch tensor, not a {type(tensor).__name__}.")
        if tensor.dtype not in dtypes:
            raise AssertionError(f"{subject} has dtype {tensor.dtype}. Convert it to {dtypes[0]}.")
        self._device = self._device or tensor.device
        if tensor.device != self._device:
            raise AssertionError(f"{subject} is on {tensor.device}, but a is on {self._device}. Move one of them.")
        dims = shape.split()
        sizes = dict(zip(dims, tensor.shape, strict=False)) | self._sizes
        if list(tensor.shape) != [sizes.get(dim) for dim in dims]:
            needed = ", ".join(f"{dim} = {self._sizes[dim]}" if dim in self._sizes else dim for dim in dims)
            raise AssertionError(f"{subject} has shape {list(tensor.shape)}, but must be [{needed}].")
        self._sizes = sizes
