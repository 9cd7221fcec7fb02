"""The tensors of block-scaled FP8 checkpoints."""

import torch
from torch import Tensor

from gemmsmith._arguments import check_torch_tensor
from gemmsmith._formats import MANTISSA_BITS
from gemmsmith._quantize import WEIGHT_BLOCK

# As most checkpoints name a weight's scales, and as DeepSeek-V4 does. Despite the first name, they multiply.
SCALE_NAMES = ("weight_scale_inv", "scale")

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENTS = (torch.uint8, getattr(torch, "float8_e8m0fnu", torch.uint8))


def checked_scales(name: str, data: Tensor, scale_name: str, scales: Tensor, call: str = "nn.Linear") -> Tensor:
    """The scales of E4M3 `data` [..., N, K] as FP32, which holds each of them exactly. A refusal names the tensor."""
    check_torch_tensor(call, name, data)
    check_torch_tensor(call, scale_name, scales)
    if data.dtype != torch.float8_e4m3fn or data.dim() < 2:
        raise RuntimeError(
            f"{call}: {name} is {data.dtype} {list(data.shape)}, but {scale_name} is for a float8_e4m3fn matrix. "
            "Pass the quantised weight, or leave the scales out."
        )
    if scales.dtype not in _FLOATS + _EXPONENTS:
        raise RuntimeError(
            f"{call}: {scale_name} has dtype {scales.dtype}. Pass float32, bfloat16, float16 or UE8M0 scales."
        )
    *leading, rows, columns = data.shape
    needed = [*leading, -(-rows // WEIGHT_BLOCK[0]), -(-columns // WEIGHT_BLOCK[1])]
    if list(scales.shape) != needed:
        is_transposed = scales.dim() == data.dim() and list(scales.mT.shape) == needed
        fix = "It looks transposed." if is_transposed else "Pass one scale for each block, partial ones too."
        raise RuntimeError(
            f"{call}: {scale_name} has shape {list(scales.shape)}, but {name} is {list(data.shape)} in 128x128 blocks, "
            f"which needs {needed}. {fix}"
        )
    scales = scales.detach()
    if scales.dtype in _FLOATS:
        return scales.float()
    exponents = scales.view(torch.uint8).int()
    # 0 stands for 2^-127 and 255 for NaN, both of which set the top bit of the mantissa.
    is_special = ((exponents == 0) | (exponents == 255)).int()
    return (exponents << MANTISSA_BITS | is_special << (MANTISSA_BITS - 1)).view(torch.float32)


def stored_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `checked_scales`."""
    if dtype in _FLOATS:
        return scales.to(dtype)
    return (scales.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8).view(dtype)
