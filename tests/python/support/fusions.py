"""Checks of Hopper's fused kernels, small enough for the simulator. A fusion must never change a bit of the result.

Each returns the plans that it ran.
"""

import random
import re
from functools import partial

import torch

import gemmsmith
from gemmsmith._ffi import tuning
from support.data import BF16, PER_ROW
from support.dense import DenseGemm
from support.gates import GATES
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.moe import Layer

FUSIONS = ("quantising a", "gating a", "gating d", "gathering a", "by slot")


def only(*fusions, fields=None):
    return tuning.steered(fusions={name: name in fusions for name in FUSIONS}, fields=fields)


def kernels_of(call):
    return " ".join({plan.kernel_name for plan in tuning.candidates(call)})


def assert_same_bits(call, fusions, kernel, fields=None):
    """`kernel` is part of the name of one that only the fused call has."""
    with only():
        assert kernel not in kernels_of(call)
        expected = call()
    with only(*fusions, fields=fields):
        assert kernel in kernels_of(call)
        torch.testing.assert_close(call(), expected, rtol=0, atol=0, equal_nan=True)
        chosen = {plan.request: plan for plan in reversed(tuning.candidates(call))}
    assert expected.nan_to_num().any()
    return list(chosen.values())


def some_of(plans, most):
    assert plans
    return plans if most is None else random.Random(0).sample(plans, min(most, len(plans)))


def normal(device, *shape, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def weight(device, n, k, block=(128, 128)):
    """Quantised on the CPU. Neighbouring blocks have very different scales."""
    values = normal("cpu", n, k) * 2.0 ** (torch.arange(k) // 128 % 3 + torch.arange(n)[:, None] // 128 % 2) / k**0.5
    return tuple(part.to(device) for part in gemmsmith.quantize(values, block))


def check_linear(device, m, n, k, *, dtype=BF16, channels=False, adds=False, **options):
    x = normal(device, m, k + 8, dtype=dtype)[:, :k]
    x[m // 2, :128] = 0
    if m > 2:
        x[1, -1] = torch.nan
    pair = weight(device, n, k, (1, k) if channels else (128, 128))
    if adds:
        options |= {"bias": normal(device, n), "residual": normal(device, m, n, dtype=dtype), "activation": "silu"}
    return assert_same_bits(partial(gemmsmith.linear, x, pair, **options), ["quantising a"], "quantizing")


def check_mlp(device, m, hidden, intermediate, gate="swiglu", *, fusions=("quantising a", "gating a"), fields=None):
    width = intermediate * (1 if gate == "relu2" else 2)
    operands = normal(device, m, hidden), weight(device, width, hidden), weight(device, hidden, intermediate)
    call = partial(gemmsmith.mlp, *operands, residual=normal(device, m, hidden) / 4, **GATES[gate])
    return assert_same_bits(call, fusions, "gating" if "gating a" in fusions else "swiglu", fields)


def check_slots(device, tokens, top_k, split, gate="swiglu", *, scales=None, dtype=BF16, maps=False, sizes=(272, 144)):
    layer = Layer.make(device, tokens=tokens, top_k=top_k, experts=5, hidden=sizes[0], intermediate=sizes[1])
    layer = layer.but(x=normal(device, tokens, sizes[0]))
    layer.topk_idx[0, 0] = 4
    if tokens > 2:
        layer.topk_idx[1] = torch.tensor([-1, 5, 2**32, -(2**63)] * 8)[:top_k]
        layer.x[2, 0] = torch.nan
    options = dict(GATES[gate])
    if gate == "relu2":
        options["w_gate_up"] = layer.w_gate_up[0][:, : sizes[1]], layer.w_gate_up[1][:, : -(-sizes[1] // 128)]
    if scales:
        for name in ("w_gate_up", "w_down"):
            data = getattr(layer, name)[0]
            options[name] = (
                data,
                normal(device, *data.shape[: 2 if scales == "channel" else 1], dtype=torch.float32) / 8,
            )
    if maps:
        layer = layer.but(topk_idx=layer.topk_idx.int().T.contiguous().T, topk_weights=layer.topk_weights.half())
        options |= {"expert_map": torch.tensor([3, -1, 7, 0, 1], device=device), "ue8m0": True}
    fields = {"summed": f"split_k={split}"}
    return assert_same_bits(partial(layer.run_local, dtype, **options), ["by slot"], "summed_slot", fields)


def check_gather(device, most=None, *, channels=False, gated=False):
    """Every plan that gathers, with an expert that has two tiles, one that has few rows, and one that has none."""
    layer = Layer.make(device, tokens=90, top_k=3, experts=4, hidden=640, intermediate=256)
    layer = layer.but(x=normal(device, 90, 640))
    layer.topk_idx[layer.topk_idx == 1] = 0
    layer.topk_idx[5:][layer.topk_idx[5:] == 2] = 0
    if channels:
        layer = layer.but(w_gate_up=(layer.w_gate_up[0], normal(device, 4, 512, dtype=torch.float32) / 8))
    fusions = ["gathering a", "gating d"] if gated else ["gathering a"]
    with only(*fusions):
        plans = [plan for plan in tuning.candidates(layer.run) if "gathering" in plan.kernel_name]
    plans = some_of(plans, most)
    for plan in plans:
        assert_same_bits(layer.run, fusions, plan.kernel_name, {"gathering a": plan.fields})
    return plans


def can_force(call, fields):
    try:
        tuning.candidates(call, fields)
    except RuntimeError as error:
        if "cannot run" not in str(error):
            raise
        return False
    return True


def check_plans(device, most=None, *, make, kernel="", fields="", sms=0):
    """The first plan of each kernel, multicast and kind of split whose name contains `kernel`."""
    gemm = make(device)
    gemmsmith.set_num_sms(sms)
    try:
        kinds = {}
        for plan in tuning.candidates(gemm.run):
            if kernel in plan.kernel_name and can_force(gemm.run, f"{plan.fields} {fields}"):
                kinds.setdefault(
                    (plan.kernel.text, "split_k=1 " in plan.fields, re.search(r"multicast=\d", plan.fields)[0]), plan
                )
        plans = some_of(list(kinds.values()), most)
        for plan in plans:
            with tuning.forced(f"{plan.fields} {fields}"):
                try:
                    gemm.verify()
                except AssertionError as failure:
                    raise AssertionError(f"{plan.kernel_name} with {plan.fields}") from failure
    finally:
        gemmsmith.set_num_sms(0)
    return plans


def check_counter(device, most=None, *, make, lead_blocks=2):
    before = gemmsmith.stats()["scratch_bytes"]
    plans = check_plans(device, most, make=make, kernel="wide", fields=f"lead_blocks={lead_blocks}", sms=4)
    assert gemmsmith.stats()["scratch_bytes"] > before
    return plans


WITH_C = partial(DenseGemm, m=330, n=600, k=400, c="separate")
STREAMED = partial(DenseGemm, m=290, n=600, k=656)

CHECKS = {
    **{f"linear of {m} rows": partial(check_linear, m=m, n=200, k=1168) for m in (1, 2, 7, 8)},
    "linear with several tiles for a CTA": partial(check_linear, m=3, n=17000, k=272),
    "linear with constant weights": partial(check_linear, m=5, n=328, k=4112, constant_weights=True),
    "linear in fp16 with everything": partial(check_linear, m=6, n=203, k=400, dtype=torch.float16, adds=True),
    "linear per channel": partial(check_linear, m=4, n=200, k=400, channels=True, adds=True),
    **{f"mlp with {gate}": partial(check_mlp, m=3, hidden=144, intermediate=272, gate=gate) for gate in GATES},
    "mlp of 8 rows": partial(check_mlp, m=8, hidden=256, intermediate=1168),
    **{
        f"mlp of many rows with {gate}": partial(
            check_mlp,
            m=300,
            hidden=272,
            intermediate=384,
            gate=gate,
            fusions=["gating d"],
            fields={"gating d": f"multicast={multicast}"},
        )
        for multicast, gate in [(0, "swiglu"), (1, "gpt-oss"), (2, "geglu"), (0, "situ")]
    },
    **{f"slots split {split} ways": partial(check_slots, tokens=4, top_k=8, split=split) for split in (1, 2, 3, 8)},
    "one slot": partial(check_slots, tokens=1, top_k=1, split=1, sizes=(4240, 2064)),
    "32 slots": partial(check_slots, tokens=1, top_k=32, split=2),
    "slots through a map": partial(check_slots, tokens=3, top_k=4, split=2, maps=True, dtype=torch.float32),
    **{f"slots per {s}": partial(check_slots, tokens=2, top_k=3, split=2, scales=s) for s in ("channel", "expert")},
    **{f"slots with {g}": partial(check_slots, tokens=2, top_k=3, split=1, gate=g) for g in ("gpt-oss", "relu2")},
}

# Each of these tries many plans, or at most as many as its second argument says.
PLAN_CHECKS = {
    "gather": check_gather,
    "gather with a gate": partial(check_gather, gated=True),
    "gather per channel": partial(check_gather, channels=True),
    "c": partial(check_plans, make=partial(WITH_C, alpha=2.0, bias=BF16), kernel="with_c", sms=6),
    "c with split K": partial(check_plans, make=partial(WITH_C, m=70, n=88, k=528, c="in-place"), kernel="with_c"),
    "c in fp16": partial(
        check_plans, make=partial(WITH_C, k=144, operands=torch.float16, dtype=torch.float16), kernel="with_c", sms=4
    ),
    "c with row scales": partial(check_plans, make=partial(WITH_C, recipe=PER_ROW), kernel="with_c", sms=4),
    "stream-K": partial(check_plans, make=partial(STREAMED, alpha=2.0, bias=BF16), kernel="stream_k", sms=4),
    "stream-K in bf16": partial(check_plans, make=partial(STREAMED, operands=BF16), kernel="stream_k", sms=4),
    "stream-K of two blocks": partial(check_plans, make=partial(STREAMED, m=700, k=144), kernel="stream_k", sms=4),
    "stream-K with a counter": partial(check_plans, make=STREAMED, kernel="stream_k", fields="lead_blocks=2", sms=4),
    "counter": partial(check_counter, make=partial(DenseGemm, m=520, n=840, k=400)),
    "counter with c and one block": partial(check_counter, make=partial(WITH_C, k=64), lead_blocks=1),
    "counter with rows": partial(check_counter, make=partial(ContiguousGemm, sizes=[300, 0, 9, 70], n=584, k=272)),
    "counter with masks": partial(
        check_counter, make=partial(MaskedGemm, counts=[260, 0, 3], capacity=260, n=584, k=272)
    ),
    "counter with no rows": partial(
        check_counter, make=partial(MaskedGemm, counts=[0, 1, 0], capacity=260, n=264, k=272)
    ),
    "counter along K": partial(check_counter, make=partial(KGroupedGemm, lengths=[400, 0, 77], m=264, n=328)),
}
