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

# The tensor that `adjacent_copies` cut up, by its first part's storage. So it lives no longer than that part.
_WHOLES: "weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor]" = weakref.WeakKeyDictionary()


def adjacent_copies(*matrices: Tensor) -> list[Tensor]:
    """Copies of matrices of one width, which follow each other in one allocation.

    They are no views. Each has a storage of its own, since safetensors refuses a tensor that covers only a part of one,
    and `torch.save` would write all of it.
    """
    whole = matrices[0].new_empty((sum(map(len, matrices)), matrices[0].shape[1]))
    memory, parts = whole.untyped_storage(), []
    for matrix, rows in zip(matrices, whole.split_with_sizes(list(map(len, matrices))), strict=True):
        start = rows.copy_(matrix).data_ptr() - whole.data_ptr()
        parts.append(whole.new_empty(0).set_(memory[start : start + rows.nbytes], 0, rows.shape, whole.stride()))
    _WHOLES[parts[0].untyped_storage()] = whole
    return parts


def joined(*parts: Tensor) -> Tensor | None:
    """The tensor that they are all the parts of, if `adjacent_copies` made them."""
    whole = _WHOLES.get(parts[0].untyped_storage())
    if whole is None:
        return None
    address, form = whole.data_ptr(), (whole.dtype, whole.shape[1:], True)
    for part in parts:
        if (part.dtype, part.shape[1:], part.is_contiguous()) != form or part.data_ptr() != address:
            return None
        address += part.nbytes
    return whole if address == whole.data_ptr() + whole.nbytes else None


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
