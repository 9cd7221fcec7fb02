"""`gemmsmith.linear` and `gemmsmith.moe`, also for FP8 weights whose blocks only the GEMM functions take.

Those are blocks of 32x32 and of 1x32, as in MXFP8, and for `linear` those of 1x128. Once the two functions take them,
the layers can call those directly, and this file can go.
"""

from typing import Any

import torch
from torch import Tensor

from gemmsmith._distributed.moe import moe
from gemmsmith._ops.gemm import fp8_gemm_nt
from gemmsmith._ops.linear import linear
from gemmsmith._ops.quantize import TOKEN_BLOCK, quantize
from gemmsmith.nn._formats import BYTES, Pair, block_of, values_of
from gemmsmith.nn._grouped import Projection, routed_experts


def any_linear(x: Tensor, weight: Pair, bias: Tensor | None) -> Tensor:
    data, scales = weight
    (rows, columns), (row_blocks, column_blocks) = data.shape, scales.shape
    is_in_blocks = row_blocks == (rows + 127) // 128 and column_blocks == (columns + 127) // 128
    if is_in_blocks or column_blocks == 1 or data.dtype == BYTES:
        return linear(x, weight, bias)
    if x.dim() == 0 or x.shape[-1] != columns:
        raise RuntimeError(
            f"nn.Linear: input has shape {list(x.shape)}, but weight is {list(data.shape)}. Pass [..., {columns}]."
        )
    result: Tensor = _Linear.apply(x, data, scales, bias)
    return result


def any_moe(x: Tensor, gate_up: Pair, down: Pair, index: Tensor, weights: Tensor, **across_ranks: Any) -> Tensor:
    if any(option is not None for option in across_ranks.values()) or moe_takes(gate_up, down):
        return moe(x, gate_up, down, index, weights, **across_ranks)
    return routed_experts(x, index, weights, Projection(gate_up), _swiglu, Projection(down))


def moe_takes(*weights: Pair) -> bool:
    return all(data.dtype == BYTES or scales.shape[-1] <= (data.shape[-1] + 127) // 128 for data, scales in weights)


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, data: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(data, scales)
        result = x.new_empty((*x.shape[:-1], data.shape[0]))
        rows, into = (tensor.unsqueeze(0).flatten(0, -2) for tensor in (x, result))
        recipes: dict[str, Any] = {"recipe_a": TOKEN_BLOCK, "recipe_b": block_of((data, scales))}
        fp8_gemm_nt(quantize(rows, aligned=True), (data, scales), into, bias=bias, **recipes)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        of_x = gradient @ values_of(ctx.saved_tensors).to(gradient.dtype) if ctx.needs_input_grad[0] else None
        of_bias = gradient.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        return of_x, None, None, of_bias
