"""Fits the cost model's constants to sweeps from bench/sweep.py, and says how far its picks are from the best plans.

    python bench/fit.py h100.json h200.json [--write]

It fits on half of the products and reports on the other half. With --write it then fits on all of them, and rewrites
src/plan/cost_constants.h. It needs no GPU, and evaluates the planner's own C++ model.
"""

import argparse
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from gemmsmith import _native, _tools

Vector = NDArray[np.float64]

HEADER = Path(__file__).parent.parent / "src/plan/cost_constants.h"
PULL_TO_START = 0.1  # keeps a constant that the data says little about near its present value
REGRET_WEIGHT = 7  # of a slow pick, beside the errors of a product's estimates
BEARABLE = 0.03  # a pick that is slower by more than this counts by the square
DOUBT = 0.02  # plans whose estimates are this near the least count as picked in part, which makes the regret smooth


@dataclass
class Product:
    description: dict[str, Any]
    plans: list[str]
    times: Vector
    samples: slice  # its place among the model's samples


def load(paths: list[Path]) -> list[Product]:
    """Also hands the plans to the model. Plans that the planner no longer offers are left out."""
    products = []
    count = 0
    for path in paths:
        sweep = json.loads(path.read_text())
        gpu = "h200" if "H200" in sweep["card"] else "h100"
        for row in sweep["rows"]:
            times = {
                plan: us for plan, us in row["times"].items() if _native.add_cost_sample(gpu, row["request"], plan)
            }
            if times:
                samples = slice(count, count + len(times))
                products.append(
                    Product(row["product"] | {"gpu": gpu}, list(times), np.array([*times.values()]), samples)
                )
                count = samples.stop
    return products


class Model:
    def __init__(self, products: list[Product]) -> None:
        constants = _native.cost_constants()
        self.names = [str(name) for name, _ in constants]
        self.start = np.log([value for _, value in constants])
        self._sample_count = products[-1].samples.stop

    def estimates(self, logs: Vector) -> Vector:
        times = np.empty(self._sample_count)
        _native.estimate_cost_samples(np.exp(logs).tolist(), times)
        return times

    def fit(self, products: list[Product]) -> Vector:
        """What matters is the order of one product's plans, and most of all among its fastest."""

        def residuals(logs: Vector) -> Vector:
            estimates = self.estimates(logs)
            parts = [PULL_TO_START * (logs - self.start)]
            for product in products:
                errors = np.log(estimates[product.samples] / product.times)
                rivals = np.maximum(product.times.min() / product.times, 0.8) ** 6
                offset = np.average(errors, weights=rivals)
                odds = (estimates[product.samples].min() / estimates[product.samples]) ** (1 / DOUBT)
                regret = np.average(product.times / product.times.min() - 1, weights=odds)
                parts += [
                    rivals * (errors - offset),
                    np.array([0.5 * offset, REGRET_WEIGHT * regret * (1 + regret / BEARABLE)]),
                ]
            return np.concatenate(parts)

        return np.asarray(least_squares(residuals, self.start, loss="soft_l1", f_scale=0.02, max_nfev=80).x)

    def regrets(self, logs: Vector, products: list[Product]) -> Vector:
        """How much slower each product's pick is than its best plan."""
        estimates = self.estimates(logs)
        return np.array([p.times[estimates[p.samples].argmin()] / p.times.min() - 1 for p in products])


def report(title: str, regrets: Vector) -> None:
    print(
        f"{title}: {len(regrets)} products, the pick is {regrets.mean():.1%} slower than the best on average, and "
        f"{regrets.max():.1%} at worst"
    )


def write_header(names: list[str], values: Vector) -> None:
    lines = "".join(f"    .{name} = {value:.4g},\n" for name, value in zip(names, values, strict=True))
    HEADER.write_text(
        '// Written by bench/fit.py.\n#pragma once\n\n#include "plan/cost_model.h"\n\nnamespace gemmsmith::plan {\n\n'
        f"constexpr CostConstants kFittedConstants{{\n{lines}}};\n\n}}  // namespace gemmsmith::plan\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()

    _tools.load_without_torch()
    products = load(arguments.sweeps)
    model = Model(products)
    report("present constants", model.regrets(model.start, products))
    shuffled = random.Random(0).sample(products, len(products))
    report("held-out half", model.regrets(model.fit(shuffled[::2]), shuffled[1::2]))
    if arguments.write:
        logs = model.fit(products)
        report("fitted to all", model.regrets(logs, products))
        write_header(model.names, np.exp(logs))


if __name__ == "__main__":
    main()
