"""Fits the cost model for packed MXFP4 weights to sweeps from `bench/sweep.py --packed`. It needs no GPU.

    python bench/fit_packed.py bench/sweeps/packed/*.json.xz [--write]

It fits the constants to each half of the GEMMs, and reports on the other half. With --write it then fits to all of
them, and rewrites a header in src/backends/sm90/packed, for `make format install`.
"""

import numpy as np
from fit_constants import Constants, halves, load_and_report, report, write_header
from fit_samples import Batch, regrets

from gemmsmith._ffi import native

LEAST_TO_WRITE = 300  # GEMMs


def main() -> None:
    gemms, writes = load_and_report(__doc__, packed=True, least_to_write=LEAST_TO_WRITE)
    model = Constants(native.packed_cost_constants(), native.estimate_packed_cost_samples, gemms)

    first, second = halves(gemms)
    losses = [
        regrets(model.estimates(model.fit(Batch(seen))), held_out)
        for held_out, seen in ((first, second), (second, first))
    ]
    report("Held out", first + second, np.concatenate(losses))

    if writes:
        logs = model.fit(Batch(gemms))
        report("Fitted to all", gemms, regrets(model.estimates(logs), gemms))
        fields = model.initialiser(logs)
        write_header("sm90/packed", "cost_constants.h", "cost_model.h", "CostConstants kFittedConstants", fields)


if __name__ == "__main__":
    main()
