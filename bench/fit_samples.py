"""The timed plans that the cost models are fitted to, and the planner's C++ model of them."""

import json
import lzma
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith._ffi import native

Vector = NDArray[np.float64]

DOUBT = 0.02  # plans whose estimates are this near the least count as picked in part, which makes the regret smooth


@dataclass
class Gemm:
    description: dict[str, Any]
    times: Vector
    samples: slice  # its plans' places among all that were loaded


def known_gpu(gpu_name: str) -> str | None:
    """The planner's name for a GPU, if the cost model can be fitted to its times."""
    return next((name for name in ("h100", "h200") if name in gpu_name.lower()), None)


def load(paths: list[Path], *, packed: bool) -> list[Gemm]:
    """Also hands the plans to the model. Stream-K and plans that the planner no longer offers are left out."""
    add_sample = native.add_packed_cost_sample if packed else native.add_cost_sample
    gemms = []
    count = 0
    for path in paths:
        if not path.is_file():
            raise SystemExit(f"{path} is no file. Give the .json.xz files that bench/sweep.py writes.")
        sweep = json.loads(lzma.decompress(path.read_bytes()))
        gpu = known_gpu(sweep["card"])
        if gpu is None:
            raise SystemExit(f"{path} is from the card {sweep['card']}. Give sweeps from an H100 or an H200.")
        for row in sweep["rows"]:
            if row["product"].get("packed", False) != packed:
                raise SystemExit(f"{path} is for the other cost model. Run bench/fit{'' if packed else '_packed'}.py.")
            times = [us for plan, us in row["times"].items() if add_sample(gpu, row["request"], plan)]
            if times:
                gemms.append(Gemm(row["product"], np.array(times), slice(count, count + len(times))))
                count += len(times)
    return gemms


def present_estimates(gemms: list[Gemm], *, packed: bool) -> Vector:
    """As the planner in this build estimates the plans that `load` gave."""
    times = np.empty(gemms[-1].samples.stop)
    if packed:
        native.estimate_packed_cost_samples([value for _, value in native.packed_cost_constants()], times)
    else:
        native.planned_cost_samples(times)
    return times


def regrets(estimates: Vector, gemms: list[Gemm]) -> Vector:
    """How much slower each GEMM's pick is than its best plan."""
    return np.array([p.times[estimates[p.samples].argmin()] / p.times.min() - 1 for p in gemms])


class Batch:
    """The plans of some GEMMs, end to end."""

    def __init__(self, gemms: list[Gemm]) -> None:
        self.samples = np.concatenate([np.arange(p.samples.start, p.samples.stop) for p in gemms])
        self.times = np.concatenate([p.times for p in gemms])
        self.owners = np.repeat(np.arange(len(gemms)), [len(p.times) for p in gemms])
        self.firsts = np.flatnonzero(np.diff(self.owners, prepend=-1))
        self.slowness = self.times / self.least(self.times)
        # What matters is the order of one GEMM's plans, and most of all among its fastest.
        self.rivalry = np.minimum(self.slowness, 1.25) ** -6

    def least(self, values: Vector) -> Vector:
        """For each plan, the least value among its GEMM's plans."""
        return np.minimum.reduceat(values, self.firsts)[self.owners]

    def means(self, values: Vector, weights: Vector) -> Vector:
        """One for each GEMM."""
        return np.add.reduceat(values * weights, self.firsts) / np.add.reduceat(weights, self.firsts)
