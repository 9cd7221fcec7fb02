"""Times `linear`, `mlp` and `moe` with and without each of Hopper's fusions, beside the planner's choice.

The thresholds in src/backends/sm90/ come from these times. Where no kernel can do a fusion, its small kernel runs.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._ffi import tuning
from gemmsmith._harness.timing import median_times, record_graph

DEVICE = torch.device("cuda")
DISTINCT_BYTES = 250e6  # of weights in one graph, so that L2 holds none for long
TOP_K = 8

Case = tuple[str, list[Callable[[], object]]]


def tokens(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def weights(*shape: int) -> tuple[Tensor, Tensor]:
    return gemmsmith.quantize(tokens(*shape) / shape[-1] ** 0.5, (128, 128))


def copies(size: float) -> range:
    return range(min(48, max(2, math.ceil(DISTINCT_BYTES / size))))


def linear_cases() -> Iterator[Case]:
    for n, k in ((2048, 7168), (7168, 2048), (8192, 1536), (24576, 4096)):
        layers = [weights(n, k) for _ in copies(n * k)]
        for m in (1, 4, 8, 16):
            yield f"{m} x {n} x {k}", [partial(gemmsmith.linear, tokens(m, k), layer) for layer in layers]


def mlp_cases() -> Iterator[Case]:
    for hidden, inner in ((4096, 12288), (7168, 2304), (2048, 768)):
        layers = [(weights(2 * inner, hidden), weights(hidden, inner)) for _ in copies(3 * hidden * inner)]
        for m in (1, 4, 16, 128, 4096):
            calls = [partial(gemmsmith.mlp, tokens(m, hidden), *layer, residual=tokens(m, hidden)) for layer in layers]
            yield f"{m} x {hidden} x {inner}", calls


def moe_cases() -> Iterator[Case]:
    for experts, hidden, inner in ((256, 7168, 256), (128, 2048, 768), (32, 7168, 2048)):
        layer = weights(experts, 2 * inner, hidden), weights(experts, hidden, inner)
        for count in (1, 4, 16, 128, 1024):
            calls = []
            for _ in copies(min(experts, count * TOP_K) * 3 * hidden * inner):
                gates, choices = torch.randn(count, experts, device=DEVICE).softmax(-1).topk(TOP_K)
                calls.append(partial(gemmsmith.moe, tokens(count, hidden), *layer, choices, gates))
            yield f"{count} x {experts} of {hidden} x {inner}", calls


LAYERS = {
    "linear": (linear_cases, ["quantising a"]),
    "mlp": (mlp_cases, ["quantising a", "gating a", "gating d"]),
    "moe": (moe_cases, ["by slot", "gathering a", "gating d"]),
}


def time_each(calls: Sequence[Callable[[], object]], fusions: Sequence[str]) -> dict[str, float]:
    stopwatches = {"planner": record_graph(calls, DEVICE)}
    for chosen in ("none", *fusions):
        with tuning.steered(fusions={name: name == chosen for name in fusions}):
            stopwatches[chosen] = record_graph(calls, DEVICE)
    return median_times(stopwatches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", nargs="+", default=list(LAYERS), choices=list(LAYERS))
    for name in parser.parse_args().layers:
        cases, fusions = LAYERS[name]
        print(f"\n{name + ', in us':30}", *(f"{column:>12}" for column in ("planner", "none", *fusions)))
        for label, calls in cases():
            print(f"{label:30}", *(f"{us:12.1f}" for us in time_each(calls, fusions).values()), flush=True)


if __name__ == "__main__":
    main()
