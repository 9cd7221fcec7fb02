"""A differentiable FP8 GEMM for groups of rows with no alignment. PyTorch is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, check_torch_tensor
from gemmsmith._ops.quantize import TOKEN_BLOCK, WEIGHT_BLOCK, quantize, quantizes_weight
from gemmsmith._ops.quantize_kernels import empty_pair
from gemmsmith._torch.decorator import operator

if TYPE_CHECKING:
    import torch

_CALL = "grouped_mm"
_MAX_GROUPS = 65536


def grouped_mm(a: torch.Tensor, b_t: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """`a[start:end] @ b_t[g]` for each group g, in FP8: the counterpart of `torch._grouped_mm`.

    It is differentiable in `a` and `b_t`, by the recipe of `nn.Linear`. Only the device reads `offs`.

    Args:
        a: BF16, FP16 or FP32, [M, K].
        b_t: BF16, FP16 or FP32, [G, K, N], with any strides.
        offs: int32 [G], on the same device: the row at which each group ends and the next starts. They need no
            alignment. Rows past the last end give zeros and get no gradient.

    Returns:
        A contiguous [M, N] in `a`'s dtype.
    """
    _check_arguments(a, b_t, offs)
    return _grouped_mm(a, b_t, offs)


def _check_arguments(a: torch.Tensor, b_t: torch.Tensor, offs: torch.Tensor) -> None:
    import torch

    floats = (torch.bfloat16, torch.float16, torch.float32)
    for name, tensor, form, dtypes in (
        ("a", a, "[M, K]", floats),
        ("b_t", b_t, "[G, K, N]", floats),
        ("offs", offs, "[G]", (torch.int32,)),
    ):
        check_torch_tensor(_CALL, name, tensor)
        if tensor.dim() != form.count(",") + 1:
            raise RuntimeError(f"{_CALL}: {name} has shape {list(tensor.shape)}, but must be {form}. Reshape it.")
        if tensor.dtype not in dtypes:
            raise RuntimeError(f"{_CALL}: {name} has dtype {tensor.dtype}. Convert it to {dtypes[0]}.")
        if tensor.device != a.device:
            raise RuntimeError(
                f"{_CALL}: {name} is on {tensor.device}, but a is on {a.device}. Move every tensor to one device."
            )
    if a.is_meta:
        raise RuntimeError(f"{_CALL}: the device of a is meta, which holds no data. Use the CPU or a CUDA GPU.")
    if a.shape[1] != b_t.shape[1]:
        fix = "b_t looks transposed: pass b_t.mT." if a.shape[1] == b_t.shape[2] else "Pass operands with the same K."
        raise RuntimeError(
            f"{_CALL}: a is {list(a.shape)} and b_t is {list(b_t.shape)}, but they must be [M, K] and [G, K, N]. {fix}"
        )
    if offs.shape[0] != b_t.shape[0] or not 0 < b_t.shape[0] <= _MAX_GROUPS:
        raise RuntimeError(
            f"{_CALL}: offs has shape {list(offs.shape)} and b_t is {list(b_t.shape)}. "
            f"Pass one end for each of 1 to {_MAX_GROUPS} groups."
        )


def _empty_result(a: torch.Tensor, b_t: torch.Tensor, **_: object) -> torch.Tensor:
    return a.new_empty((a.shape[0], b_t.shape[2]))


@operator(fake=_empty_result)
def _grouped_mm(a: torch.Tensor, b_t: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    result = _empty_result(a, b_t)
    weights = quantize(b_t.mT, WEIGHT_BLOCK, aligned=True)
    multiply_row_groups(quantize(a, aligned=True), weights, result, offs.contiguous())
    return result


def empty_groups(x: torch.Tensor, offs: torch.Tensor) -> tuple[Any, Any, Any, Any, Any]:
    import torch

    rows, columns = x.shape
    # Each group, and the rows after the last, may end in a partial block. None has a block without a row.
    blocks: Any = torch.sym_min(rows, rows // TOKEN_BLOCK[1] + offs.shape[0] + 1)
    plain = empty_pair(x, (rows, columns), TOKEN_BLOCK, aligned=True)
    transposed = empty_pair(x, (columns, blocks * TOKEN_BLOCK[1]), TOKEN_BLOCK, aligned=True)
    return (*plain, *transposed, offs.new_empty(offs.shape))


@operator(fake=empty_groups, is_constant=quantizes_weight)
def quantize_groups(
    x: torch.Tensor, offs: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The pair of `x`; that of its transpose, with each group padded to whole blocks; and the padded lengths."""
    results = empty_groups(x, offs)
    if x.numel() == 0:
        results[-1].zero_()
    else:
        native.quantize_groups(x, offs, *results)
    return results


@operator(writes="d")
def multiply_row_groups(a: Pair, b: Pair, d: torch.Tensor, offs: torch.Tensor) -> None:
    """`a` is [M, K], `b` is [G, N, K] and `d` is [M, N]."""
    native.multiply_row_groups(*a, *b, d, offs)


@operator(writes="d")
def multiply_padded_groups(a: Pair, b: Pair, d: torch.Tensor, padded_lengths: torch.Tensor) -> None:
    """`a` is [K, M], `b` is [K, N] and `d` is [G, M, N], in the groups of `quantize_groups`."""
    native.multiply_padded_groups(*a, *b, d, padded_lengths)
