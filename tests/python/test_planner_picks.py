"""The planner's picks against recorded times, so that a cost model cannot drift from its fit unnoticed."""

import json
import lzma
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gemmsmith._ffi import native

SWEEPS = Path(__file__).parents[2] / "bench/sweeps"


def estimate_packed(times):
    native.estimate_packed_cost_samples([value for _, value in native.packed_cost_constants()], times)


def losses(path, gpu, packed):
    """For each GEMM, how much slower the pick is than the best plan."""
    add_sample = native.add_packed_cost_sample if packed else native.add_cost_sample
    rows = json.loads(lzma.decompress(path.read_bytes()))["rows"]
    gemms = [[us for plan, us in row["times"].items() if add_sample(gpu, row["request"], plan)] for row in rows]
    estimates = np.empty(sum(map(len, gemms)))
    (estimate_packed if packed else native.planned_cost_samples)(estimates)
    parts = np.split(estimates, np.cumsum([len(times) for times in gemms[:-1]]))
    return [times[part.argmin()] / min(times) - 1 for times, part in zip(gemms, parts, strict=True) if times]


@pytest.mark.parametrize(
    ("name", "gpu", "packed", "most"),
    [
        ("h100", "h100", False, 0.012),
        ("unseen/h200", "h200", False, 0.018),
        ("packed/unseen/h100", "h100", True, 0.022),
    ],
)
def test_picks_are_near_the_best(name, gpu, packed, most):
    with ThreadPoolExecutor(1) as pool:  # each thread has its own list of samples
        found = pool.submit(losses, SWEEPS / f"{name}.json.xz", gpu, packed).result()
    assert len(found) > 100
    assert np.mean(found) < most
