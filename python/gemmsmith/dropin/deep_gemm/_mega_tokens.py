"""Fills a Mega MoE buffer as SGLang does on Hopper."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deep_gemm._mega_buffer import COLUMNS_PER_WORD
from gemmsmith._ffi.arguments import check_integer, check_number, wrong_type
from gemmsmith._ops.quantize_kernels import quantize_into
from gemmsmith._torch.decorator import operator


@operator(writes="buf_x buf_x_sf buf_topk_idx buf_topk_weights")
def mega_moe_pre_dispatch_sm90(
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    buf_x: Tensor,
    buf_x_sf: Tensor,
    buf_topk_idx: Tensor,
    buf_topk_weights: Tensor,
    num_tokens: int,
    group_size: int = COLUMNS_PER_WORD,
    routed_scaling_factor: float = 1.0,
) -> None:
    """Quantises the first `num_tokens` rows of `x` into a buffer's views, and copies their routing.

    The weights are multiplied by the factor, and the slots of all later rows become -1. `buf_x_sf` gets the bits of
    FP32 scales, as `fp8_mega_moe` takes them.
    """
    call = "mega_moe_pre_dispatch_sm90"
    check_integer(call, "num_tokens", num_tokens)
    check_integer(call, "group_size", group_size)
    check_number(call, "routed_scaling_factor", routed_scaling_factor)
    if num_tokens < 0:
        raise RuntimeError(f"{call}: num_tokens is {num_tokens}. Pass 0 or more.")
    if group_size != COLUMNS_PER_WORD:
        raise RuntimeError(f"{call}: group_size is {group_size}, but fp8_mega_moe needs {COLUMNS_PER_WORD}. Pass that.")
    hidden = check_rows(call, "buf_x", buf_x, [torch.float8_e4m3fn], num_tokens)
    topk = check_rows(call, "buf_topk_idx", buf_topk_idx, [torch.int64], num_tokens, None, buf_x)
    floats = [torch.float32, torch.bfloat16, torch.float16]
    words = -(-hidden // group_size)
    check_rows(call, "buf_x_sf", buf_x_sf, [torch.int32, torch.float32], num_tokens, words, buf_x)
    check_rows(call, "buf_topk_weights", buf_topk_weights, [torch.float32], num_tokens, topk, buf_x)
    check_rows(call, "x", x, floats, num_tokens, hidden, buf_x)
    check_rows(call, "topk_idx", topk_idx, [torch.int64, torch.int32], num_tokens, topk, buf_x)
    check_rows(call, "topk_weights", topk_weights, floats, num_tokens, topk, buf_x)

    quantize_into(
        call, x[:num_tokens], (buf_x[:num_tokens], buf_x_sf[:num_tokens].view(torch.float32)), (1, group_size), False
    )
    buf_topk_idx[:num_tokens] = topk_idx[:num_tokens]
    buf_topk_idx[num_tokens:].fill_(-1)
    torch.mul(topk_weights[:num_tokens].detach().float(), routed_scaling_factor, out=buf_topk_weights[:num_tokens])


def check_rows(
    call: str,
    name: str,
    tensor: object,
    dtypes: Sequence[torch.dtype],
    min_rows: int,
    columns: int | None = None,
    buffer: Tensor | None = None,
) -> int:
    """Checks a matrix's dtype and shape, and that it is on `buffer`'s device. Returns its number of columns."""
    if not isinstance(tensor, Tensor):
        raise wrong_type(call, name, tensor, "a PyTorch tensor")
    if tensor.dtype not in dtypes:
        raise RuntimeError(f"{call}: {name} has dtype {tensor.dtype}. Use {' or '.join(map(str, dtypes))}.")
    if tensor.dim() != 2 or len(tensor) < min_rows or columns not in (None, tensor.shape[1]):
        rows = f"{min_rows} or more" if min_rows else "tokens"
        raise RuntimeError(f"{call}: {name} has shape {list(tensor.shape)}. Make it [{rows}, {columns or 'columns'}].")
    if buffer is not None and tensor.device != buffer.device:
        raise RuntimeError(
            f"{call}: {name} is on {tensor.device}, but the buffer is on {buffer.device}. Move it there."
        )
    return tensor.shape[1]
