"""Fits the cost model to sweeps from bench/sweep.py, and says how far its picks are from the best plans.

    python bench/fit.py bench/sweeps/*.json.xz [--write]

It fits the constants and then their correction to each half of the GEMMs, and reports on the other half. With
--write it then fits to all of them, and rewrites two headers in src/backends/sm90, for `make format install`.
It needs no GPU, and evaluates the planner's own C++ model.
"""

import argparse
import random
from pathlib import Path

import fit_correction
import numpy as np
from fit_samples import DOUBT, Batch, Gemm, Vector, load, regrets
from scipy.optimize import least_squares

from gemmsmith._ffi import native

SM90_FOLDER = Path(__file__).parent.parent / "src/backends/sm90"
LEAST_TO_REPORT = 2  # GEMMs: one for each half
LEAST_TO_WRITE = 800  # the correction has over two thousand weights, and would learn fewer by heart
PULL_TO_START = 0.1  # keeps a constant that the data says little about near its present value
REGRET_WEIGHT = 3  # of a slow pick, beside the errors of a GEMM's estimates


class Model:
    """Its constants are given as logarithms, which keeps them positive."""

    def __init__(self, gemms: list[Gemm]) -> None:
        constants = native.cost_constants()
        self.names = [str(name) for name, _ in constants]
        self._start = np.log([value for _, value in constants])
        self._sample_count = gemms[-1].samples.stop

    def present_estimates(self) -> Vector:
        times = np.empty(self._sample_count)
        native.planned_cost_samples(times)
        return times

    def estimates(self, logs: Vector) -> Vector:
        times = np.empty(self._sample_count)
        native.estimate_cost_samples(np.exp(logs).tolist(), times)
        return times

    def features(self, logs: Vector) -> Vector:
        features = np.empty(self._sample_count * native.correction_shape()[0])
        native.describe_cost_samples(np.exp(logs).tolist(), features)
        return features.reshape(self._sample_count, -1)

    def fit(self, gemms: list[Gemm]) -> tuple[Vector, fit_correction.Correction]:
        batch = Batch(gemms)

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

        logs = least_squares(residuals, self._start, loss="soft_l1", f_scale=0.02, ftol=1e-5, max_nfev=60).x
        return logs, fit_correction.train(batch, self.estimates(logs), self.features(logs))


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
                f"  {name:18}{part.size:5} products: by {part.mean():.1%} on average, "
                f"{np.percentile(part, 99):.1%} at the 99th percentile, and {part.max():.1%} at worst"
            )


def write_header(name: str, included: str, declaration: str, fields: str) -> None:
    (SM90_FOLDER / name).write_text(
        f'// Written by bench/fit.py.\n#pragma once\n\n#include "backends/sm90/{included}"\n\n'
        "namespace gemmsmith::sm90 {\n\n"
        f"constexpr {declaration}{{\n{fields}}};\n\n}}  // namespace gemmsmith::sm90\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()

    gemms = load(arguments.sweeps)
    count = len({str(gemm.description) for gemm in gemms})
    least = LEAST_TO_WRITE if arguments.write else LEAST_TO_REPORT
    if count < least:
        parser.error(f"the sweeps hold {count} different products, and this needs {least}. Give more or longer ones.")
    model = Model(gemms)
    report("This build", gemms, regrets(model.present_estimates(), gemms))

    first, second = halves(gemms)
    uncorrected, corrected = [], []
    for held_out, seen in ((first, second), (second, first)):
        logs, correction = model.fit(seen)
        estimates = model.estimates(logs)
        uncorrected.append(regrets(estimates, held_out))
        corrected.append(regrets(estimates * correction.factors(model.features(logs)), held_out))
    report("Held out, with no correction", first + second, np.concatenate(uncorrected))
    report("Held out", first + second, np.concatenate(corrected))

    if arguments.write:
        logs, correction = model.fit(gemms)
        estimates = model.estimates(logs) * correction.factors(model.features(logs))
        report("Fitted to all", gemms, regrets(estimates, gemms))
        constants = zip(model.names, np.exp(logs), strict=True)
        fields = "".join(f"    .{name} = {value:.4g},\n" for name, value in constants)
        write_header("cost_constants.h", "cost_model.h", "CostConstants kFittedConstants", fields)
        write_header(
            "correction_weights.h", "correction.h", "CorrectionWeights kFittedWeights", correction.initialiser()
        )


if __name__ == "__main__":
    main()
