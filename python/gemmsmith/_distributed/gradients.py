"""The derivative of an expert layer whose experts are spread over the ranks of a process group.

The forward pass is that of inference, and keeps only its arguments. In the backward pass each token travels again,
beside its result's gradient. The ranks that hold its experts compute the first GEMM anew, keep their weights'
gradients, and send back those of the token and of its routing weights.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor

from gemmsmith._distributed.expert_parallel import Experts, check_group, moe_across_ranks
from gemmsmith._distributed.token_rows import RowFormat, Tokens
from gemmsmith._distributed.transfers import Transfers, group_named, ranks_needed, returned_places
from gemmsmith._ffi.arguments import Pair, stored_pair
from gemmsmith._ops.gradients import RULES
from gemmsmith._ops.moe import LEARNS, combine, empty_result
from gemmsmith._ops.moe_gradients import (
    MoeFunction,
    input_gradients,
    inputs_of,
    layer_of,
    save_inputs,
    unknown_option,
    weights_of,
)
from gemmsmith._ops.moe_training import Layer, Needs, gate_option, layer_gradients
from gemmsmith._torch import compiler
from gemmsmith._torch.decorator import operator


def wants_gradients(x: Any, topk_weights: Any, experts: Experts) -> bool:
    """Whether autograd follows a call that has a derivative. `moe_across_ranks` refuses one for any other."""
    weights = experts.w_gate_up, experts.w_down
    quantized = [part for operand in weights if isinstance(operand, (tuple, list)) for part in operand]
    if not torch.is_grad_enabled() or not _any_requires_grad([x, topk_weights, *weights]):
        return False
    options = experts.keywords()
    return isinstance(x, Tensor) and not (
        _any_requires_grad(quantized) or unknown_option(options) or gate_option(options)
    )


def _any_requires_grad(items: Sequence[Any]) -> bool:
    return any(isinstance(item, Tensor) and item.requires_grad for item in items)


def differentiable_moe(
    x: Any, topk_idx: Any, topk_weights: Any, experts: Experts, group: Any, capacity: Any, *, quantizes: bool = False
) -> Tensor:
    """`moe_across_ranks` into a new tensor. With `quantizes`, weights that are not quantised are multiplied in FP8."""
    check_group("moe", group)
    # An eager call skips the operator's checks, which would keep a rank with bad arguments out of the collectives.
    run: Any = _differentiable_moe_in_group if compiler.is_compiling() else _rule
    weights = stored_pair(experts.w_gate_up, True), stored_pair(experts.w_down, True)
    options = experts.activation_clamp, quantizes, group.group_name, capacity
    result: Tensor = run(x, *weights, topk_idx, topk_weights, *options)
    return result


@operator(fake=lambda x, **_: empty_result("moe", x), learns=LEARNS, public_name="moe")
def _differentiable_moe_in_group(
    x: Tensor,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    activation_clamp: float | None,
    quantizes: bool,
    group_name: str,
    capacity: int | None,
) -> Tensor:
    """`differentiable_moe` for traced code."""
    layer = _layer(x, w_gate_up, w_down, topk_idx, topk_weights, activation_clamp, quantizes)
    return _MoeInGroup.forward(*inputs_of(layer), group_name, capacity)


def _layer(x: Any, w_gate_up: Any, w_down: Any, topk_idx: Any, topk_weights: Any, clamp: Any, quantizes: bool) -> Layer:
    return Layer(x, weights_of(w_gate_up), weights_of(w_down), topk_idx, topk_weights, clamp, quantizes=quantizes)


def _rule(*values: Any) -> Any:
    return _MoeInGroup.apply(*inputs_of(_layer(*values[:-2])), *values[-2:])


RULES["differentiable_moe_in_group"] = _rule


class _MoeInGroup(MoeFunction):
    """Its last two inputs are the group's name, and the rows that each rank pads to."""

    @staticmethod
    def forward(*inputs: Any) -> Tensor:
        layer, (group_name, capacity) = layer_of(inputs), inputs[-2:]
        weights = layer.w_gate_up.operand(layer.quantizes), layer.w_down.operand(layer.quantizes)
        experts, routing = Experts(*weights, layer.activation_clamp), (layer.topk_idx, layer.topk_weights)
        return moe_across_ranks("moe", None, layer.x, *routing, experts, group_named(group_name), capacity=capacity)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        save_inputs(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def compute(layer: Layer, needs: Needs, _: object) -> Sequence[Tensor | None]:
            weights = layer.w_gate_up.operand(layer.quantizes), layer.w_down.operand(layer.quantizes)
            options: Any = layer.activation_clamp, needs.w_gate_up, needs.w_down, *ctx.options[-2:]
            results = _moe_in_group_backward(gradient, layer.x, *weights, layer.topk_idx, layer.topk_weights, *options)
            return [result.to(dtype) if dtype else None for result, dtype in zip(results, needs, strict=True)]

        return input_gradients(ctx, gradient, compute)


def _empty_gradients(
    x: Tensor, w_gate_up: Any, w_down: Any, topk_weights: Tensor, gate_up_dtype: Any, down_dtype: Any, **_: object
) -> tuple[Tensor, ...]:
    weights = [
        x.new_empty(weights_of(operand).data.shape if dtype else (0,), dtype=dtype)
        for operand, dtype in ((w_gate_up, gate_up_dtype), (w_down, down_dtype))
    ]
    return x.new_empty(x.shape), *weights, x.new_empty(topk_weights.shape, dtype=torch.float32)


@operator(fake=_empty_gradients, public_name="moe")
def _moe_in_group_backward(
    gradient: Tensor,
    x: Tensor,
    w_gate_up: Tensor | Pair,
    w_down: Tensor | Pair,
    topk_idx: Tensor,
    topk_weights: Tensor,
    activation_clamp: float | None,
    gate_up_dtype: torch.dtype | None,
    down_dtype: torch.dtype | None,
    group_name: str,
    capacity: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `layer_gradients`. A weight's is empty unless it has a dtype. Other ranks may need the rest in any case."""
    transfers = Transfers("moe", group_named(group_name))
    local_experts = len(weights_of(w_down).data)
    row_format = RowFormat(2 * x.shape[1], topk_idx.shape[1], scale_columns=0, packed_scales=False)
    rows = row_format.empty(len(x) if capacity is None else capacity, x.device)
    row_format.pack(Tokens(torch.cat([x, gradient], 1), None, topk_idx, topk_weights), rows[: len(x)])
    if capacity is None:
        is_needed = ranks_needed(topk_idx, local_experts, transfers.ranks)
        counts = is_needed.sum(1, keepdim=True)
        sent, received = torch.cat([counts, transfers.all_to_all(counts)], 1).T.tolist()  # the one wait for the GPU
        order = is_needed.nonzero_static(size=sum(sent))[:, 1]
        arrived = transfers.all_to_all(rows.index_select(0, order), sent, received)
        places = returned_places(is_needed)
    else:
        row_format.unpack(rows[len(x) :]).topk_idx.fill_(-1)
        arrived, sent, received = row_format.empty(transfers.ranks * capacity, x.device), None, None
        transfers.run(distributed.all_gather_into_tensor, arrived, rows)
        places = torch.arange(len(arrived), dtype=torch.int32, device=x.device)
        places = places.view(transfers.ranks, capacity)[:, : len(x)].T

    tokens = row_format.unpack(arrived)
    their_x, their_gradient = tokens.data.chunk(2, 1)
    own_idx = tokens.topk_idx - transfers.group.rank() * local_experts  # other ranks' experts then name none
    layer = _layer(their_x, w_gate_up, w_down, own_idx, tokens.topk_weights, activation_clamp, False)
    found: Any = layer_gradients(their_gradient, layer, Needs(x.dtype, gate_up_dtype, down_dtype, torch.float32), None)

    x_gradient, topk_weights_gradient = x.new_empty(x.shape), x.new_empty(topk_weights.shape, dtype=torch.float32)
    combine(x_gradient, transfers.all_to_all(found[0], received, sent), places)
    combine(topk_weights_gradient, transfers.all_to_all(found[3], received, sent), places)
    gate_up_gradient, down_gradient = (x.new_empty(0) if each is None else each for each in found[1:3])
    return x_gradient, gate_up_gradient, down_gradient, topk_weights_gradient
