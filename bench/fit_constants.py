"""What the fits of both cost models share: the command line, fitting constants, reports, and writing a header."""

import argparse
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from fit_samples import DOUBT, Batch, Gemm, Vector, load, present_estimates, regrets
from scipy.optimize import least_squares

SOURCES = Path(__file__).parent.parent / "src"
LEAST_TO_REPORT = 2  # GEMMs: one for each half
PULL_TO_START = 0.1  # keeps a constant that the data says little about near its present value
REGRET_WEIGHT = 3  # of a slow pick, beside the errors of a GEMM's estimates


class Constants:
    """A cost model's constants. They are given as logarithms, which keeps them positive."""

    def __init__(self, present: list[tuple[str, float]], estimate: Callable[..., None], gemms: list[Gemm]) -> None:
        self._names = [str(name) for name, _ in present]
        self._start = np.log([value for _, value in present])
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
                    PULL_TO_START * (logs - self._start),
                    batch.rivalry * (errors - offsets[batch.owners]),
                    0.5 * offsets,
                    REGRET_WEIGHT * batch.means(batch.slowness - 1, odds),
                ]
            )

        logs: Vector = least_squares(residuals, self._start, loss="soft_l1", f_scale=0.02, ftol=1e-5, max_nfev=60).x
        return logs

    def initialiser(self, logs: Vector) -> str:
        return "".join(f"    .{name} = {value:.4g},\n" for name, value in zip(self._names, np.exp(logs), strict=True))


def load_and_report(description: str, *, packed: bool, least_to_write: int) -> tuple[list[Gemm], bool]:
    """Reports on this build's picks for the command line's sweeps. Returns their GEMMs, and whether to write a fit."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()

    gemms = load(arguments.sweeps, packed=packed)
    least = least_to_write if arguments.write else LEAST_TO_REPORT
    if (count := len({str(gemm.description) for gemm in gemms})) < least:
        parser.error(f"the sweeps hold {count} different GEMMs, and this needs {least}. Give more or longer ones.")
    report("This build", gemms, regrets(present_estimates(gemms, packed=packed), gemms))
    return gemms, arguments.write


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
