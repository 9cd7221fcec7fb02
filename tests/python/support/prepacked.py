"""Calls whose weights have been through `pack_weight`, small enough for the simulator."""

from functools import partial

import torch

import gemmsmith
from support.data import FP4_WEIGHTS, MX_BLOCK
from support.dense import DenseGemm
from support.fusions import assert_same_bits, normal
from support.gates import GATES
from support.grouped import ContiguousGemm, MaskedGemm
from support.moe import Layer

BY_MXFP8 = {"blocks": (MX_BLOCK, MX_BLOCK), "scales": "bytes"}


class Prepacked:
    """Gives a guarded call its `b` packed. `b` itself stays plain, so the expected result owes nothing to packing."""

    def __init__(self, device, **options):
        super().__init__(device, **FP4_WEIGHTS | options)
        data, scales = gemmsmith.pack_weight(self.b)
        assert data.dtype == torch.int32
        self.packed = self._input("packed", data), self._input("packed_scales", scales)

    def arguments(self):
        return super().arguments() | {"b": self.packed}


class PackedDense(Prepacked, DenseGemm):
    pass


class PackedContiguous(Prepacked, ContiguousGemm):
    pass


class PackedMasked(Prepacked, MaskedGemm):
    pass


def packed_layer(device, **sizes):
    """An expert layer in which some rows of each weight do not fold."""
    layer = Layer.make(device, "fp4", **sizes)
    for _, scales in (layer.w_gate_up, layer.w_down):
        scales[0, -1, 0] = 2.0**-40
    weights = {name: gemmsmith.pack_weight(getattr(layer, name)) for name in ("w_gate_up", "w_down")}
    return layer.but(x=normal(device, *layer.x.shape)), weights


def check_slots(device, tokens, top_k, split, gate="swiglu", *, dtype=torch.bfloat16):
    sizes = {"hidden": 320, "intermediate": 192, "has_up": gate != "relu2"}
    layer, weights = packed_layer(device, tokens=tokens, top_k=top_k, experts=5, **sizes)
    layer.topk_idx[0, 0] = 0
    options = weights | GATES[gate] | {"expert_map": torch.tensor([0, -1, 7, 3, 1], device=device)}
    call = partial(layer.run_local, dtype, **options)
    return assert_same_bits(call, ["by slot"], "summed_slot_fp8_gemm_prepacked", {"summed": f"split_k={split}"})


def check_experts(device, *, tokens, interleaved=False, gate="swiglu"):
    """One expert has several tiles, one has few rows, and one has none."""
    layer, weights = packed_layer(device, tokens=tokens, top_k=2, experts=4, hidden=256, intermediate=256)
    layer.topk_idx[layer.topk_idx == 1] = 0
    layer.topk_idx[5:][layer.topk_idx[5:] == 2] = 0
    if interleaved:
        weights["w_gate_up"] = gemmsmith.pack_weight(layer.interleaved_gate_up())
    call = partial(layer.run_local, interleaved=interleaved, **weights, **GATES[gate])
    return assert_same_bits(call, ["gating d"], "swiglu")


def check_mlp(device):
    _, weights = packed_layer(device, experts=1, hidden=192, intermediate=256)
    pairs = [(data[0], scales[0]) for data, scales in weights.values()]
    call = partial(gemmsmith.mlp, normal(device, 70, 192), *pairs, residual=normal(device, 70, 192), **GATES["situ"])
    gemmsmith.use_deterministic_algorithms(True)  # or the plain GEMM would split K
    try:
        return assert_same_bits(call, ["gating d"], "swiglu")
    finally:
        gemmsmith.use_deterministic_algorithms(False)


# A fusion must never change a bit of the result. Each check returns the plans that it ran.
FUSION_CHECKS = {
    "slots": partial(check_slots, tokens=3, top_k=8, split=3),
    "one slot into fp32": partial(check_slots, tokens=1, top_k=1, split=1, gate="relu2", dtype=torch.float32),
    "gate": partial(check_experts, tokens=20, gate="geglu"),
    "interleaved gate": partial(check_experts, tokens=110, interleaved=True),
    "mlp": check_mlp,
}
