"""Checks a weight's scales, and converts them between the forms that checkpoints have and those that layers hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith._ops.formats import decode_ue8m0, encode_ue8m0, holds_fp4, is_prepacked, with_full_rank
from gemmsmith._ops.pack_weight import unpack_weight
from gemmsmith._ops.quantize import MX_BLOCK
from gemmsmith.nn._formats import BYTES, FP8, Pair, blocks_for, grid_of, shape_of, spread

# As most checkpoints name a weight's scales, and as DeepSeek-V4 does. Despite the first name, they multiply.
SCALE_NAMES = ("weight_scale_inv", "scale")

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def checked_pair(
    name: str, data: Tensor, scale_name: str, scales: Tensor, call: str, block: Sequence[int] | None = None
) -> Pair:
    """A weight [..., N, K] as a layer holds it, with the same values. A refusal names the tensor.

    The scales may be for any block of `blocks_for`, unless `block` is given.
    """
    check_torch_tensor(call, name, data)
    check_torch_tensor(call, scale_name, scales)
    if is_prepacked(data) and scales.dtype == BYTES:
        data, scales = unpack_weight((data, scales))  # a state dict shares a layer's memory, and must be plain
    is_fp4 = holds_fp4(data) and not is_prepacked(data)
    if not (is_fp4 or data.dtype == FP8) or data.dim() < 2:
        raise RuntimeError(
            f"{call}: {name} is {data.dtype} {list(data.shape)}, but {scale_name} is for a matrix in float8_e4m3fn or "
            "MXFP4. Pass the quantised weight, or leave the scales out."
        )
    if scales.dtype not in _FLOATS + _EXPONENTS:
        raise RuntimeError(
            f"{call}: {scale_name} has dtype {scales.dtype}. Pass float32, bfloat16, float16 or UE8M0 scales."
        )
    if scales.is_meta and not data.is_meta:
        raise RuntimeError(f"{call}: {scale_name} is on the meta device, but {name} holds data. Load both.")

    shape, blocks = shape_of(data), [tuple(block)] if block else blocks_for(data)
    held = scales.detach() if block or is_fp4 else _as_grid(name, data, scales.detach())
    found = next((each for each in blocks if grid_of(shape, each) == list(held.shape)), None)
    if found is None:
        (rows, columns), needed = blocks[0], grid_of(shape, blocks[0])
        is_transposed = scales.dim() == data.dim() and list(scales.mT.shape) == needed
        fix = "It looks transposed." if is_transposed else "Pass one scale for each block, partial ones too."
        others = ", and it fits no other format" if len(blocks) > 1 else ""
        raise RuntimeError(
            f"{call}: {scale_name} has shape {list(scales.shape)}, but {name} is {'FP4 ' * is_fp4}{list(shape)} in "
            f"{rows}x{columns} blocks, which needs {needed}{others}. {fix}"
        )
    if found == MX_BLOCK and held.dtype in _EXPONENTS:
        return data.detach().view(BYTES if is_fp4 else FP8), held.view(BYTES)
    if not is_fp4:
        return data.detach(), in_fp32(held)
    if (exponents := stored_scales(held.float(), BYTES)).dtype != BYTES:
        raise RuntimeError(f"{call}: {scale_name} holds scales that are no powers of two, so {name} is not MXFP4.")
    return data.detach().view(BYTES), exponents


def refuse_damaged_scales(call: str, name: str, scales: Tensor) -> None:
    """No quantiser writes a scale that is negative or not finite. Some give a block of zeros the scale 0."""
    if scales.is_meta:
        return
    if not (sound := scales != 255 if scales.dtype == BYTES else scales.isfinite() & (scales >= 0)).all():
        raise RuntimeError(
            f"{call}: {name} holds {in_fp32(scales[~sound][:1]).item()}, which would spoil the layer's results. "
            "Load an undamaged checkpoint."
        )


def stored_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """A layer's scales in the dtype that they came in. Those that it cannot hold stay as they are."""
    if dtype == scales.dtype:
        return scales
    if scales.dtype == BYTES:
        return scales.view(dtype) if dtype in _EXPONENTS else scales
    stored = scales.to(dtype) if dtype in _FLOATS else encode_ue8m0(scales).view(dtype)
    is_exact = scales.is_meta or torch.allclose(in_fp32(stored), scales, rtol=0, atol=0, equal_nan=True)
    return stored if is_exact else scales


def in_fp32(scales: Tensor) -> Tensor:
    return scales.float() if scales.dtype in _FLOATS else decode_ue8m0(scales)


def _as_grid(name: str, data: Tensor, scales: Tensor) -> Tensor:
    """Scales of FP8 with the data's dimensions, from the other shapes that checkpoints give them."""
    if scales.dim() == data.dim() + 2 and scales.shape[-3] == scales.shape[-1] == 1:  # ModelOpt's blocks
        return scales.squeeze((-3, -1))
    halves = (len(data), 2), (len(data), 2, 1)
    fits_a_block = any(grid_of(data.shape, block) == list(scales.shape) for block in blocks_for(data))
    if data.dim() == 3 and "gate_up" in name and scales.shape in halves and not fits_a_block:
        return spread(in_fp32(scales).reshape(-1, 2, 1), (data.shape[1] // 2, 1), (data.shape[1], 1))
    return with_full_rank(data, scales)
