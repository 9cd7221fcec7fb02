"""Block-scaled FP8, in plain PyTorch, which is imported on first use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gemmsmith._arguments import check_flag, check_integers, split_pair, wrong_type

if TYPE_CHECKING:
    import torch

E4M3_MAX = 448.0
MANTISSA_BITS = 23
_LEAST_MAGNITUDE = 1e-4  # keeps the scale of an all-zero block usable


def quantize(
    x: torch.Tensor, block: Sequence[int] = (1, 128), *, ue8m0: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantises the last two dimensions of `x` to FP8, with one scale for each block.

    A block's scale is `max(max|x|, 1e-4) / 448`, and its data is `x * (1 / scale)` in FP32, rounded to nearest even.
    A NaN or an infinity spoils its own block and no other. The results are not differentiable.

    Args:
        x: A floating-point tensor, [..., rows, columns], on any device.
        block: The rows and columns that share a scale: (1, 128) for activations and (128, 128) for weights. The last
            block in either direction may be partial.
        ue8m0: Rounds each scale up to a power of two.

    Returns:
        `(data, scales)`: float8_e4m3fn in `x`'s shape, and float32 [..., row blocks, column blocks]. Both are
        contiguous.
    """
    import torch

    call = "quantize"
    _check_matrices(call, "x", x)
    _check_block(call, block)
    check_flag(call, "ue8m0", ue8m0)

    return cast_blocks(x, block, E4M3_MAX, ue8m0, lambda values: values.to(torch.float8_e4m3fn))


def dequantize(pair: Sequence[torch.Tensor], block: Sequence[int] = (1, 128)) -> torch.Tensor:
    """The values that a quantised pair stands for: each element times its block's scale.

    Args:
        pair: `(data, scales)`, as `quantize` returns them. The scales may be of any floating-point type.
        block: The block that the pair was quantised with.

    Returns:
        A contiguous float32 tensor in the data's shape.
    """
    call = "dequantize"
    data, scales = split_pair(call, "pair", pair)
    _check_matrices(call, "the data", data)
    _check_matrices(call, "the scale tensor", scales)
    _check_block(call, block)
    needed = [*data.shape[:-2], *_block_counts(data.shape, block)]
    if list(scales.shape) != needed:
        raise RuntimeError(
            f"{call}: the scales have shape {list(scales.shape)}, but the data is {list(data.shape)} in "
            f"{block[0]}x{block[1]} blocks, which needs {needed}. Pass the block that it was quantised with."
        )
    if scales.device != data.device:
        raise RuntimeError(f"{call}: the scales are on {scales.device}, but the data is on {data.device}. Move one.")
    return _join(_split(data.float(), block) * scales.float()[..., :, None, :, None], data.shape)


def cast_blocks(
    x: torch.Tensor, block: Sequence[int], largest: float, ue8m0: bool, encode: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize` without its checks, for any format. `encode` rounds FP32 values of up to `largest` to that format."""
    values, scales = normalize(_split(x.detach().float(), block), (-3, -1), largest, ue8m0)
    return _join(encode(values), x.shape), scales.squeeze((-3, -1)).contiguous()


def normalize(x: torch.Tensor, dims: Sequence[int], largest: float, ue8m0: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """FP32 `x` brought within `largest`, and its scales, each of which is shared along `dims`."""
    magnitudes = x.abs().amax(dim=tuple(dims), keepdim=True).clamp_min(_LEAST_MAGNITUDE)
    # On a GPU, PyTorch divides by a plain number through its reciprocal, which would round unlike the CPU.
    scales = magnitudes / magnitudes.new_full((), largest)
    if ue8m0:
        scales = round_up_to_power_of_two(scales)
    return x * scales.reciprocal(), scales


def round_up_to_power_of_two(scales: torch.Tensor) -> torch.Tensor:
    """Works on the bits, since `log2` is not exact. A scale that is not finite stays so."""
    import torch

    mantissa = (1 << MANTISSA_BITS) - 1
    rounded = (scales.view(torch.int32) + mantissa) & ~mantissa
    return torch.where(scales.isfinite(), rounded.view(torch.float32), scales)


def _check_matrices(call: str, name: str, tensor: object) -> None:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise wrong_type(call, name, tensor, "a PyTorch tensor")
    if tensor.layout != torch.strided:
        raise RuntimeError(f"{call}: the layout of {name} is {tensor.layout}. Make it dense with .to_dense().")
    if not tensor.is_floating_point():
        raise RuntimeError(f"{call}: {name} has dtype {tensor.dtype}. Convert it to a floating-point type.")
    if tensor.dim() < 2:
        raise RuntimeError(
            f"{call}: {name} has shape {list(tensor.shape)}, but blocks span two dimensions. Use .reshape(1, -1)."
        )


def _check_block(call: str, block: Sequence[int]) -> None:
    check_integers(call, "block", block, 2)
    if min(block) < 1:
        raise RuntimeError(f"{call}: block is {tuple(block)}. Use positive sizes, such as (1, 128) or (128, 128).")


def _block_counts(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def _split(x: torch.Tensor, block: Sequence[int]) -> torch.Tensor:
    """`x` padded with zeros, as [..., row blocks, rows of a block, column blocks, columns of a block]."""
    import torch

    *leading, rows, columns = x.shape
    row_blocks, column_blocks = _block_counts(x.shape, block)
    # A block larger than the tensor needs no padding.
    height = min(block[0], max(rows, 1))
    width = min(block[1], max(columns, 1))
    padding = (0, column_blocks * width - columns, 0, row_blocks * height - rows)
    if any(padding):
        x = torch.nn.functional.pad(x, padding)
    return x.reshape(*leading, row_blocks, height, column_blocks, width)


def _join(blocks: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return blocks.flatten(-4, -3).flatten(-2, -1)[..., : shape[-2], : shape[-1]].contiguous()
