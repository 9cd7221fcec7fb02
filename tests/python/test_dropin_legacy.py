"""`deep_gemm.legacy`, against its definitions applied one row at a time."""

import math

import pytest
import torch

from support.data import BF16, ExactData
from support.dropin import deep_gemm
from support.dropin_cases import GROUPS, Contiguous, K, N, int32
from support.streams import capture

legacy = deep_gemm.legacy
either_side = pytest.mark.parametrize("side", ["a", "b"])


@pytest.mark.parametrize("suffix", ["nt", "nn"])
def test_groups_of_rows(device, suffix):
    case = Contiguous(device, fp8=False)
    b = case.b if suffix == "nt" else case.b.mT.contiguous()
    getattr(legacy, f"m_grouped_bf16_gemm_{suffix}_contiguous_tl")(case.a, b, case.d, case.layout)
    case.verify()

    # The rows are stored backwards, between two of NaN that a clamped index would reach.
    spoiled = torch.full((1, K), math.nan, dtype=BF16, device=device)
    stored = torch.cat([spoiled, case.a.flip(0), spoiled])
    rows = torch.arange(len(case.a), 0, -1, dtype=torch.int32, device=device)
    rows[3:5] = int32([-1, len(stored)], device)
    case.expected[3:5] = 0
    fused = getattr(legacy, f"a_fused_m_grouped_bf16_gemm_{suffix}_contiguous_tl")
    capture(device, lambda: fused(stored, b, case.d, (case.layout, rows)))()
    case.verify()


class KGroups:
    """Every seventh index is negative, and the rows that nothing should read hold NaN."""

    LENGTH = 300

    def __init__(self, device, side):
        self.data = ExactData(device)
        self.side = side
        self.indices = [-1 if k % 7 == 0 else 1 + k * 13 % 40 for k in range(self.LENGTH)]
        self.indexed = self.data.values((41, 64), BF16)
        self.direct = self.data.values((self.LENGTH, 128), BF16)
        self.indexed[0] = math.nan
        self.direct[::7] = math.nan
        self.handle = int32(self.indices, device), int32([0] * GROUPS, device), int32([0] * GROUPS, device)
        self.d = torch.full((GROUPS, 64, 128) if side == "a" else (GROUPS, 128, 64), math.nan, device=device)

    def choose(self, ranges):
        """Sets the ranges, and returns their products."""
        for tensor, values in zip(self.handle[1:], zip(*ranges, strict=True), strict=True):
            tensor.copy_(int32(values, "cpu"))
        products = torch.zeros(GROUPS, 64, 128, dtype=torch.float64, device=self.d.device)
        for product, (start, end) in zip(products, ranges, strict=True):
            used = [k for k in range(self.LENGTH) if start <= k < end and self.indices[k] >= 0]
            product += self.indexed[[self.indices[k] for k in used]].double().T @ self.direct[used].double()
        return products if self.side == "a" else products.mT

    def run(self, acc):
        a, b = (self.indexed, self.direct) if self.side == "a" else (self.direct, self.indexed)
        getattr(legacy, f"{self.side}_fused_k_grouped_bf16_gemm_tn_contiguous_tl")(a, b, self.d, self.handle, acc)


@either_side
def test_groups_along_k_follow_any_ranges_in_a_graph(device, side):
    case = KGroups(device, side)
    case.run(acc=False)
    assert not case.d.any()
    replace = capture(device, lambda: case.run(acc=False))
    for ranges in [
        [(0, 128), (128, 128), (128, 300)],
        [(200, 277), (3, 10), (50, 199)],
        [(10, 100), (50, 150), (60, 70)],
        [(290, 1000), (20, 5), (-9, 30)],
    ]:
        expected = case.choose(ranges)
        replace()
        case.data.judge(case.d, expected)
        case.run(acc=True)
        case.data.judge(case.d, 2 * expected)


def test_overlaps_beyond_k_are_right_on_the_cpu():
    case = KGroups("cpu", "a")
    expected = case.choose([(0, 300)] * GROUPS)
    case.run(acc=False)
    case.data.judge(case.d, expected)


def test_a_group_that_finds_no_room_gets_nan(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(legacy, "_room_for", lambda lengths, k: k)
    case = KGroups(device, "b")
    expected = case.choose([(0, 200), (0, 200), (5, 5)])
    case.run(acc=False)
    case.data.judge(case.d[::2], expected[::2])
    assert case.d[1].isnan().all()


def test_nothing_to_gather_gives_zeros():
    case = Contiguous("cpu", fp8=False)
    legacy.a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(case.a[:0], case.b, case.d, (case.layout, case.layout))
    assert not case.d.any()
    case = KGroups("cpu", "a")
    case.direct = case.direct[:0]
    case.handle = case.handle[0][:0], *case.handle[1:]
    case.run(acc=False)
    assert not case.d.any()


def test_bad_input_is_an_assertion_error():
    case = Contiguous("cpu", fp8=False)
    good = {"a": case.a, "b": case.b, "d": case.d, "mappings": (case.layout, case.layout)}
    for change, message in [
        ({"a": case.a.float()}, "a has dtype torch.float32"),
        ({"b": case.b.mT}, rf"b has shape .* must be \[G, N, K = {K}\]"),
        ({"d": case.d[None]}, rf"d has shape .* must be \[M, N = {N}\]"),
        ({"d": case.d.to("meta")}, "d is on meta"),
        ({"mappings": case.layout}, "mappings must be the tuple"),
        ({"mappings": (case.layout, case.layout[1:])}, "m_row_indices has shape"),
    ]:
        with pytest.raises(AssertionError, match=f"^a_fused_m_grouped_bf16_gemm_nt_contiguous_tl: {message}"):
            legacy.a_fused_m_grouped_bf16_gemm_nt_contiguous_tl(**good | change)
    assert case.d.isnan().all()
