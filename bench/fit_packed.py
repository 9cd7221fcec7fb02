"""Fits the cost model for packed MXFP4 weights to sweeps from `bench/sweep.py --packed`. It needs no GPU.

    python bench/fit_packed.py bench/sweeps/packed/*.json.xz [--write]

It fits the constants to each half of the GEMMs, and reports on the other half. With --write it then fits to all of
them, and rewrites a header in src/backends/sm90/packed, for `make format install`.
"""

import argparse
from pathlib import Path

import numpy as np
from fit_constants import Constants, halves, report, require, write_header
from fit_samples import Batch, load, regrets

from gemmsmith._ffi import native

LEAST_TO_REPORT = 2  # GEMMs: one for each half
LEAST_TO_WRITE = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()

    gemms = load(arguments.sweeps, packed=True)
    require(gemms, LEAST_TO_WRITE if arguments.write else LEAST_TO_REPORT)
    model = Constants(native.packed_cost_constants(), native.estimate_packed_cost_samples, gemms)
    report("This build", gemms, regrets(model.estimates(model.start), gemms))

    first, second = halves(gemms)
    losses = [
        regrets(model.estimates(model.fit(Batch(seen))), held_out)
        for held_out, seen in ((first, second), (second, first))
    ]
    report("Held out", first + second, np.concatenate(losses))

    if arguments.write:
        logs = model.fit(Batch(gemms))
        report("Fitted to all", gemms, regrets(model.estimates(logs), gemms))
        fields = model.initialiser(logs)
        write_header("sm90/packed", "cost_constants.h", "cost_model.h", "CostConstants kFittedConstants", fields)


if __name__ == "__main__":
    main()
