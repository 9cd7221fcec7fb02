"""An expert layer in steps, each a grouped GEMM or plain PyTorch, for the layers that `gemmsmith.moe` does not run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gemmsmith._ffi.arguments import check_torch_tensor
from gemmsmith._ops.formats import holds_fp4
from gemmsmith._ops.grouped_mm import _grouped_mm, grouped_mm, multiply_row_groups
from gemmsmith._ops.m_grouped import m_grouped_fp8_gemm_nt_contiguous
from gemmsmith._ops.quantize import MX_BLOCK, TOKEN_BLOCK, WEIGHT_BLOCK, quantize
from gemmsmith._ops.weight_formats import takes_mxfp8_tokens
from gemmsmith.nn._formats import Pair, block_of, values_of

_CALL = "nn.Experts"


class Projection(NamedTuple):
    weight: Tensor | Pair  # [E, N, K]
    bias: Tensor | None = None  # [E, N]

    @property
    def experts(self) -> int:
        return (self.weight[0] if isinstance(self.weight, tuple) else self.weight).shape[0]


def routed_experts(
    x: Tensor, index: Tensor, weights: Tensor, up: Projection, activation: Callable[[Tensor], Tensor], down: Projection
) -> Tensor:
    """[T, H], from each token's [T, k] experts and their weights. A slot that names no expert adds nothing."""
    check_torch_tensor(_CALL, "top_k_index", index)
    check_torch_tensor(_CALL, "top_k_weights", weights)
    if x.dim() != 2 or index.dim() != 2 or index.shape != weights.shape or index.shape[0] != x.shape[0]:
        raise RuntimeError(
            f"{_CALL}: hidden_states is {list(x.shape)}, top_k_index {list(index.shape)} and top_k_weights "
            f"{list(weights.shape)}. Pass [T, H], [T, k] and [T, k]."
        )
    is_used = (index >= 0) & (index < up.experts)
    groups, order = torch.where(is_used, index, up.experts).flatten().sort(stable=True)
    rows = _sorted_experts(x[order // index.shape[1]], groups, up, activation, down)
    slots = rows[order.argsort()].unflatten(0, index.shape)
    total: Tensor = (slots * torch.where(is_used, weights, 0).float()[..., None]).sum(1)
    return total.to(x.dtype)


def _sorted_experts(
    rows: Tensor, groups: Tensor, up: Projection, activation: Callable[[Tensor], Tensor], down: Projection
) -> Tensor:
    """Each row through its expert. `groups` ascends, and is the number of experts for a row that has none."""
    experts = torch.arange(up.experts, device=rows.device, dtype=groups.dtype)
    ends = torch.searchsorted(groups, experts, right=True, out_int32=True)

    def project(x: Tensor, projection: Projection) -> Tensor:
        weight, bias = projection
        result: Tensor
        if isinstance(weight, tuple):
            result = _FrozenProduct.apply(x, *weight, groups, ends)
        else:
            result = grouped_mm(x, weight.mT, ends)
        return result if bias is None else result + bias[groups.clamp_max(up.experts - 1)].to(result.dtype)

    return project(activation(project(rows, up)), down)


class _FrozenProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, scales: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(data, scales, ends)
        b, block = (data, scales), block_of((data, scales))
        a_block = MX_BLOCK if takes_mxfp8_tokens(b) else TOKEN_BLOCK
        a = quantize(x, a_block, ue8m0=a_block == MX_BLOCK, aligned=True)
        result = x.new_empty((x.shape[0], data.shape[1]))
        if block == WEIGHT_BLOCK or holds_fp4(data):  # the formats that need no recipe
            multiply_row_groups(a, b, result, ends)
        else:
            layout = torch.where(groups < data.shape[0], groups, -1).int()
            m_grouped_fp8_gemm_nt_contiguous(a, b, result, layout, recipe_a=a_block, recipe_b=block)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        data, scales, ends = ctx.saved_tensors
        return _grouped_mm(gradient, values_of((data, scales)), ends), None, None, None, None
