"""The planner's picks against recorded times, so that a cost model cannot drift from its fit unnoticed."""

import importlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


def losses(name, packed):
    samples = importlib.import_module("fit_samples")
    gemms = samples.load([BENCH / f"sweeps/{name}.json.xz"], packed=packed)
    return samples.regrets(samples.present_estimates(gemms, packed=packed), gemms)


@pytest.mark.parametrize(
    ("name", "packed", "most"),
    [
        ("h100", False, 0.012),
        ("unseen/h200", False, 0.018),
        ("packed/h200", True, 0.022),
        ("packed/unseen/h100", True, 0.022),
    ],
)
def test_picks_are_near_the_best(monkeypatch, name, packed, most):
    monkeypatch.syspath_prepend(BENCH)
    with ThreadPoolExecutor(1) as pool:  # each thread has its own list of samples
        found = pool.submit(losses, name, packed).result()
    assert len(found) > 100
    assert found.mean() < most
