"""`mlp` for a model that keeps its gate's weight and its up weight as two tensors."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gemmsmith._ops.gemm import fp8_gemm_nt
from gemmsmith._ops.linear import empty_result
from gemmsmith._ops.mlp import mlp
from gemmsmith._ops.quantize import quantize, swiglu_quantize
from gemmsmith._torch.decorator import operator

# The tensor that `adjacent_copies` cut in two, by its first half's storage. So it lives no longer than that half.
_WHOLES: "weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]" = weakref.WeakKeyDictionary()


def adjacent_copies(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of two matrices of one shape, which are the halves of one allocation.

    They are no views. Each has a storage of its own, since safetensors refuses a tensor that covers only a part of one,
    and `torch.save` would write all of it.
    """
    whole = first.new_empty((2 * len(first), first.shape[1]))
    whole[: len(first)], whole[len(first) :] = first, second
    memory, size = whole.untyped_storage(), first.nbytes
    halves = [first.new_empty(0).set_(memory[at : at + size], 0, first.shape, whole.stride()) for at in (0, size)]
    _WHOLES[halves[0].untyped_storage()] = whole
    return halves[0], halves[1]


def joined(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor that they are the halves of, if `adjacent_copies` made them."""
    whole = _WHOLES.get(first.untyped_storage())
    if whole is None or first.shape != second.shape or not (first.is_contiguous() and second.is_contiguous()):
        return None
    has_form = (2 * len(first), *first.shape[1:]) == whole.shape and first.dtype == second.dtype == whole.dtype
    start = whole.data_ptr()
    return whole if has_form and (first.data_ptr(), second.data_ptr()) == (start, start + first.nbytes) else None


@operator(fake=lambda x, w_down, **_: empty_result(x, w_down), public_name="mlp")
def split_mlp(
    x: Tensor,
    w_gate: Sequence[Tensor],
    w_up: Sequence[Tensor],
    w_down: Sequence[Tensor],
    down_bias: Tensor | None,
    activation: str,
) -> Tensor:
    """For BF16 tokens, weights in 128x128 blocks, and SwiGLU or GeGLU. Weights that lie apart take two GEMMs."""
    data, scales = joined(w_gate[0], w_up[0]), joined(w_gate[1], w_up[1])
    if data is not None and scales is not None:
        return mlp(x, (data, scales), w_down, activation=activation, down_bias=down_bias)

    tokens = quantize(x.unsqueeze(0).flatten(0, -2), aligned=True)
    gate_up = x.new_empty((len(tokens[0]), 2 * len(w_gate[0])))
    gate, up = gate_up.tensor_split(2, 1)
    fp8_gemm_nt(tokens, w_gate, gate)
    fp8_gemm_nt(tokens, w_up, up)
    if activation == "swiglu":
        h = swiglu_quantize(gate_up, aligned=True)
    else:
        approximate = "tanh" if activation == "geglu_tanh" else "none"
        h = quantize(torch.nn.functional.gelu(gate.float(), approximate=approximate) * up, aligned=True)
    result = empty_result(x, list(w_down))
    fp8_gemm_nt(h, w_down, result.unsqueeze(0).flatten(0, -2), bias=down_bias)
    return result
