"""Fits the cost model to sweeps from bench/sweep.py, and says how far its picks are from the best plans.

    python bench/fit.py bench/sweeps/*.json.xz [--write]

It fits the constants and then their correction to each half of the GEMMs, and reports on the other half. With
--write it then fits to all of them, and rewrites two headers in src/backends/sm90, for `make format install`.
It needs no GPU, and evaluates the planner's own C++ model.
"""

import fit_correction
import numpy as np
from fit_constants import Constants, halves, load_and_report, report, write_header
from fit_samples import Batch, Gemm, Vector, regrets

from gemmsmith._ffi import native

LEAST_TO_WRITE = 800  # the correction has over two thousand weights, and would learn fewer by heart


class Model(Constants):
    def features(self, logs: Vector) -> Vector:
        features = np.empty(self.sample_count * native.correction_shape()[0])
        native.describe_cost_samples(np.exp(logs).tolist(), features)
        return features.reshape(self.sample_count, -1)

    def fit_with_correction(self, gemms: list[Gemm]) -> tuple[Vector, fit_correction.Correction]:
        batch = Batch(gemms)
        logs = self.fit(batch)
        return logs, fit_correction.train(batch, self.estimates(logs), self.features(logs))


def main() -> None:
    gemms, writes = load_and_report(__doc__, packed=False, least_to_write=LEAST_TO_WRITE)
    model = Model(native.cost_constants(), native.estimate_cost_samples, gemms)

    first, second = halves(gemms)
    uncorrected, corrected = [], []
    for held_out, seen in ((first, second), (second, first)):
        logs, correction = model.fit_with_correction(seen)
        estimates = model.estimates(logs)
        uncorrected.append(regrets(estimates, held_out))
        corrected.append(regrets(estimates * correction.factors(model.features(logs)), held_out))
    report("Held out, with no correction", first + second, np.concatenate(uncorrected))
    report("Held out", first + second, np.concatenate(corrected))

    if writes:
        logs, correction = model.fit_with_correction(gemms)
        estimates = model.estimates(logs) * correction.factors(model.features(logs))
        report("Fitted to all", gemms, regrets(estimates, gemms))
        fields = model.initialiser(logs)
        write_header("sm90", "cost_constants.h", "cost_model.h", "CostConstants kFittedConstants", fields)
        fields = correction.initialiser()
        write_header("sm90", "correction_weights.h", "correction.h", "CorrectionWeights kFittedWeights", fields)


if __name__ == "__main__":
    main()
