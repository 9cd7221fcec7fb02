"""What the host can see of a bad grouped, transposed or 16-bit call is refused by name, as in test_errors.py."""

from functools import partial

import pytest
import torch

from support.data import BF16, FP8, PER_ROW, each_part, transposed
from support.dense import DenseGemm
from support.foreign import on_device
from support.grouped import ContiguousGemm, KGroupedGemm, MaskedGemm
from support.refusals import assert_refused

N, K = 264, 512
CALLS = {
    "bf16": partial(DenseGemm, m=8, n=N, k=K, operands=BF16),
    "nn": partial(DenseGemm, m=8, n=N, k=K, form="nn"),
    "gradient": partial(DenseGemm, m=8, n=N, k=K, recipe=PER_ROW, dtype=torch.float32),
    "rows": partial(ContiguousGemm, sizes=[5, 0, 7], n=N, k=K),
    "psum": partial(ContiguousGemm, sizes=[5, 0, 7], n=N, k=K, psum=True),
    "masked": partial(MaskedGemm, counts=[5, 0, 7], capacity=8, n=N, k=K),
    "tn": partial(KGroupedGemm, lengths=[200, 0, 77], m=24, n=N),
    "nt": partial(KGroupedGemm, lengths=[200, 0, 77], m=24, n=N, form="nt"),
}


def first(operand, count):
    return each_part(operand, lambda tensor: tensor[:count])


def inside_d(g):
    return g.d.view(-1).view(torch.int32)[: len(g.layout)]


# For each: the arguments to replace, and what the message must say. A name starts with its call.
BAD_VALUES = {
    "bf16 with a float16 b": (lambda g: {"b": g.b.half()}, ["b", "float16", "bfloat16"]),
    "bf16 with float32": (lambda g: {"a": g.a.float(), "b": g.b.float()}, ["a", "float32", "bfloat16"]),
    "bf16 with FP8": (lambda g: {"a": g.a.to(FP8)}, ["a", "float8_e4m3fn", "bfloat16"]),
    "bf16 with unequal k": (lambda g: {"a": g.a[:, :500]}, ["[8, 500]", "[264, 512]"]),
    "nn with the b of nt": (lambda g: {"b": transposed(g.b)}, ["b", "[264, 512]"]),
    "nn with the scales of nt": (lambda g: {"b": (g.b[0], g.b[1].T)}, ["b's scales", "[3, 4]", "[4, 3]"]),
    "gradient without its recipe": (lambda g: {"recipe": None}, ["b's scales", "[264, 4]", "[3, 4]"]),
    "rows with a short layout": (lambda g: {"grouped_layout": g.layout[:100]}, ["grouped_layout", "[100]", "256"]),
    "rows with an int64 layout": (lambda g: {"grouped_layout": g.layout.long()}, ["grouped_layout", "int64", "int32"]),
    "rows with a float layout": (lambda g: {"grouped_layout": g.layout.float()}, ["grouped_layout", "int32"]),
    "rows with a 2-D layout": (lambda g: {"grouped_layout": g.layout[None]}, ["grouped_layout", "[1, 256]"]),
    "rows with a strided layout": (lambda g: {"grouped_layout": g.layout.repeat(2)[::2]}, ["grouped_layout"]),
    "rows with one b": (lambda g: {"b": (g.b[0][0], g.b[1][0])}, ["b", "[264, 512]"]),
    "rows with too few scales": (lambda g: {"b": (g.b[0], g.b[1][:2])}, ["b's scales", "[2, 3, 4]", "[3, 3, 4]"]),
    "rows with a short d": (lambda g: {"d": g.d[:200]}, ["d", "[200, 264]", "[256, 264]"]),
    "rows with the hint of psum": (lambda g: {"expected_m_for_psum_layout": 4}, ["expected_m_for_psum_layout"]),
    "rows with the layout in d": (lambda g: {"grouped_layout": inside_d(g)}, ["d", "overlaps grouped_layout"]),
    "psum not asked for": (lambda g: {"use_psum_layout": False}, ["grouped_layout", "[3]", "use_psum_layout"]),
    "psum with too few ends": (lambda g: {"grouped_layout": g.layout[:2]}, ["grouped_layout", "[2]", "3"]),
    "psum with a negative hint": (lambda g: {"expected_m_for_psum_layout": -4}, ["expected_m_for_psum_layout", "-4"]),
    "masked with too few counts": (lambda g: {"masked_m": g.layout[:2]}, ["masked_m", "[2]", "3"]),
    "masked with int64 counts": (lambda g: {"masked_m": g.layout.long()}, ["masked_m", "int64", "int32"]),
    "masked with a negative hint": (lambda g: {"expected_m": -1}, ["expected_m", "-1"]),
    "masked with fewer groups in b": (lambda g: {"b": first(g.b, 2)}, ["b", "[2, 264, 512]"]),
    "masked with a 2-D d": (lambda g: {"d": g.d.flatten(0, 1)}, ["d", "[24, 264]"]),
    "masked with one d for all": (lambda g: {"d": g.d[:1].expand_as(g.d)}, ["d", "overlaps itself"]),
    "masked with the counts in d": (lambda g: {"masked_m": inside_d(g)}, ["d", "overlaps masked_m"]),
    "tn with too few lengths": (lambda g: {"ks_cpu": [200, 77]}, ["ks_cpu", "2", "3"]),
    "tn with a negative length": (lambda g: {"ks_cpu": [200, -3, 80]}, ["ks_cpu", "-3"]),
    "tn with lengths past the data": (lambda g: {"ks_cpu": [200, 0, 100]}, ["ks_cpu", "300", "277"]),
    "tn with lengths that overflow": (lambda g: {"ks_cpu": [2**63 - 1, 2**63 - 1, 279]}, ["ks_cpu"]),
    "tn with too few scales": (lambda g: {"a": (g.a[0], g.a[1][:2])}, ["a's scales", "[2, 24]"]),
    "tn with an unknown recipe": (lambda g: {"recipe": (1, 1, 64)}, ["recipe", "(1, 1, 64)", "(1, 1, 128)"]),
    "tn with one c for all": (lambda g: {"c": g.d.new_zeros(24, N)}, ["c", "[24, 264]"]),
    "tn with a short layout": (lambda g: {"grouped_layout": g.layout[:2]}, ["grouped_layout", "[2]", "3"]),
    "nt with short data": (lambda g: {"a": (g.a[0][:-1], g.a[1])}, ["a", "6647"]),
    "nt with transposed scales": (lambda g: {"b": (g.b[0], g.b[1].T)}, ["b's scales", "[3, 264]"]),
}

BAD_TYPES = {
    "bf16 with a pair": (lambda g: {"a": (g.a, g.a)}, ["a", "tensor", "tuple"]),
    "bf16 with a word for alpha": (lambda g: {"alpha": "2"}, ["alpha", "'2'"]),
    "rows with a list for a layout": (lambda g: {"grouped_layout": g.layout_values}, ["grouped_layout", "list"]),
    "rows without scales": (lambda g: {"b": g.b[0]}, ["b", "(data, scales)"]),
    "rows with a word for psum": (lambda g: {"use_psum_layout": "no"}, ["use_psum_layout", "'no'"]),
    "rows with None for padding": (lambda g: {"ensure_zero_padding": None}, ["ensure_zero_padding", "None"]),
    "psum with a float hint": (lambda g: {"expected_m_for_psum_layout": 2.5}, ["expected_m_for_psum_layout", "2.5"]),
    "masked without counts": (lambda g: {"masked_m": None}, ["masked_m", "None"]),
    "masked with a float hint": (lambda g: {"expected_m": 2.5}, ["expected_m", "2.5"]),
    "masked with a tensor for a hint": (lambda g: {"expected_m": g.layout.max()}, ["expected_m", "tensor"]),
    "tn with a tensor for ks_cpu": (lambda g: {"ks_cpu": g.layout}, ["ks_cpu", "list", "tensor"]),
    "tn with float lengths": (lambda g: {"ks_cpu": [200.0, 0.0, 77.0]}, ["ks_cpu", "integers"]),
}


@pytest.mark.parametrize("case", BAD_VALUES)
def test_bad_value(device, case):
    gemm = CALLS[case.split()[0]](device)
    overrides, fragments = BAD_VALUES[case]
    assert_refused(gemm, RuntimeError, fragments, overrides(gemm))


@pytest.mark.parametrize("case", BAD_TYPES)
def test_bad_type(case):
    gemm = CALLS[case.split()[0]](torch.device("cpu"))
    overrides, fragments = BAD_TYPES[case]
    assert_refused(gemm, TypeError, fragments, overrides(gemm))


@pytest.mark.parametrize("call", ["rows", "psum", "masked", "tn", "nt"])
def test_layout_on_another_device(device, call):
    gemm = CALLS[call](device)
    name = "masked_m" if call == "masked" else "grouped_layout"
    elsewhere = gemm.layout.cpu() if device.type == "cuda" else on_device(gemm.layout, "cuda")
    assert_refused(gemm, RuntimeError, [name, "cpu", "cuda:0"], {name: elsewhere})
