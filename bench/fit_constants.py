"""What the fits of both cost models share: fitting constants, reporting the picks, and writing a header."""

import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from fit_samples import DOUBT, Batch, Gemm, Vector
from scipy.optimize import least_squares

SOURCES = Path(__file__).parent.parent / "src"
PULL_TO_START = 0.1  # keeps a constant that the data says little about near its present value
REGRET_WEIGHT = 3  # of a slow pick, beside the errors of a GEMM's estimates


class Constants:
    """A cost model's constants. They are given as logarithms, which keeps them positive."""

    def __init__(self, present: list[tuple[str, float]], estimate: Callable[..., None], gemms: list[Gemm]) -> None:
        self._names = [str(name) for name, _ in present]
        self.start = np.log([value for _, value in present])
        self._estimate = estimate
        self.sample_count = gemms[-1].samples.stop

    def estimates(self, logs: Vector) -> Vector:
        times = np.empty(self.sample_count)
        self._estimate(np.exp(logs).tolist(), times)
        return times

    def fit(self, batch: Batch) -> Vector:
        def residuals(logs: Vector) -> Vector:
            estimates = self.estimates(logs)[batch.samples]
            errors = np.log(estimates / batch.times)
            offsets = batch.means(errors, batch.rivalry)
            odds = (batch.least(estimates) / estimates) ** (1 / DOUBT)
            return np.concatenate(
                [
                    PULL_TO_START * (logs - self.start),
                    batch.rivalry * (errors - offsets[batch.owners]),
                    0.5 * offsets,
                    REGRET_WEIGHT * batch.means(batch.slowness - 1, odds),
                ]
            )

        logs: Vector = least_squares(residuals, self.start, loss="soft_l1", f_scale=0.02, ftol=1e-5, max_nfev=60).x
        return logs

    def initialiser(self, logs: Vector) -> str:
        return "".join(f"    .{name} = {value:.4g},\n" for name, value in zip(self._names, np.exp(logs), strict=True))


def require(gemms: list[Gemm], least: int) -> None:
    if (count := len({str(gemm.description) for gemm in gemms})) < least:
        sys.exit(f"The sweeps hold {count} different GEMMs, and this needs {least}. Give more or longer ones.")


def halves(gemms: list[Gemm]) -> list[list[Gemm]]:
    """A GEMM that was timed twice, as on two GPUs, stays in one half."""
    descriptions = sorted({str(gemm.description) for gemm in gemms})
    first = set(random.Random(0).sample(descriptions, len(descriptions) // 2))
    return [[gemm for gemm in gemms if (str(gemm.description) in first) == side] for side in (True, False)]


def report(title: str, gemms: list[Gemm], losses: Vector) -> None:
    known = np.array([gemm.description["operation"] not in ("masked", "contiguous") for gemm in gemms])
    print(f"{title}: the pick is slower than the best plan")
    for name, part in (("in all", losses), ("with known sizes", losses[known]), ("in groups of rows", losses[~known])):
        if part.size:
            print(
                f"  {name:18}{part.size:5} GEMMs: by {part.mean():.1%} on average, "
                f"{np.percentile(part, 99):.1%} at the 99th percentile, and {part.max():.1%} at worst"
            )


def write_header(folder: str, name: str, included: str, declaration: str, fields: str) -> None:
    """`folder` is within src/backends, and names the namespace too."""
    namespace = f"gemmsmith::{folder.replace('/', '::')}"
    (SOURCES / "backends" / folder / name).write_text(
        f"// Written by bench/{Path(sys.argv[0]).name}.\n#pragma once\n\n"
        f'#include "backends/{folder}/{included}"\n\nnamespace {namespace} {{\n\n'
        f"constexpr {declaration}{{\n{fields}}};\n\n}}  // namespace {namespace}\n"
    )
