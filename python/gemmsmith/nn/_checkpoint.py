"""The tensors of block-scaled FP8 checkpoints."""

import torch
from torch import Tensor

from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith._ops.formats import MANTISSA_BITS, decode_ue8m0
from gemmsmith._ops.quantize import WEIGHT_BLOCK

# As most checkpoints name a weight's scales, and as DeepSeek-V4 does. Despite the first name, they multiply.
SCALE_NAMES = ("weight_scale_inv", "scale")

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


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
    if scales.is_meta and not data.is_meta:
        raise RuntimeError(f"{call}: {scale_name} is on the meta device, but {name} holds data. Load both.")
    return _in_fp32(scales.detach())


def stored_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `checked_scales`. Scales that `dtype` cannot hold stay in FP32."""
    if dtype == scales.dtype:
        return scales
    if dtype in _FLOATS:
        stored = scales.to(dtype)
    else:
        stored = (scales.view(torch.int32) >> MANTISSA_BITS).to(torch.uint8).view(dtype)
    is_exact = scales.is_meta or torch.allclose(_in_fp32(stored), scales, rtol=0, atol=0, equal_nan=True)
    return stored if is_exact else scales


def _in_fp32(scales: Tensor) -> Tensor:
    return scales.float() if scales.dtype in _FLOATS else decode_ue8m0(scales)
