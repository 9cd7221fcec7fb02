"""Compares gemmsmith with DeepGEMM, suite by suite. Needs a Hopper GPU.

    python bench/deepgemm.py                                  # against the times in deepgemm_times.json
    python bench/deepgemm.py --suites decode masked
    python bench/deepgemm.py --record --times mine.json       # times the installed deep_gemm on this GPU
    python bench/deepgemm.py --times mine.json

deepgemm_times.json holds the microseconds of DeepGEMM 2.6.1, by GPU and case. Either library is checked before it is
timed, and keeps its better time with and without dependent launch.
"""

import argparse
import functools
import importlib
import json
import random
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import indexer
import torch
from torch import Tensor

import gemmsmith
from gemmsmith._harness import cases, grouped_cases
from gemmsmith._harness.cases import Case
from gemmsmith._harness.measure import OURS, Ceilings, measure
from gemmsmith._harness.operations import OPERATIONS, Gemm, aligned
from gemmsmith._harness.shapes import DENSE_LAYERS, EXPERT_LAYERS, Shape
from gemmsmith.testing import calc_diff

RECORDED_TIMES = Path(__file__).with_name("deepgemm_times.json")
GPU = torch.device("cuda")
BF16_LAYERS = ((6144, 5120), (2112, 7168), (32768, 512), (7168, 2048))
EXPERT_SLICES = ((512, 7168), (7168, 256))


@dataclass(frozen=True)
class Routed(Gemm):
    """A grouped GEMM whose sizes are given."""

    sizes: tuple[int, ...] = ()
    tensors: Shape = Shape(0, 0, 0)  # noqa: RUF009 (it is immutable)

    def group_sizes(self) -> list[int]:
        return list(self.sizes)

    def extents(self) -> Shape:
        return self.tensors


class Result(NamedTuple):
    time_us: float
    floor_us: float
    cublas_us: float | None


def routing(groups: int, mean: int, *rest: object) -> tuple[int, ...]:
    """The size of each group. The case's arguments are the seed, and recorded times hold only for these very sizes."""
    generator = random.Random(str((groups, mean, *rest)))
    if "skewed" not in rest:
        return tuple(max(1, round(mean * generator.uniform(0.7, 1.3))) for _ in range(groups))
    shares = generator.sample([1 / rank for rank in range(1, groups + 1)], groups)
    picks = generator.choices(range(groups), shares, k=groups * mean)
    return tuple(map(picks.count, range(groups)))


def fp8(*shape: int) -> Case:
    return replace(cases.random_fp8_dense(Shape(*shape), GPU), baselines=())


def bf16(*shape: int) -> Case:
    return cases.bf16_dense(Shape(*shape), GPU)


def wgrad(*shape: int) -> Case:
    return replace(cases.weight_gradient(Shape(*shape), GPU), baselines=())


def groups_of_rows(operation: str, sizes: tuple[int, ...], expected_rows: int, tensors: Shape) -> Case:
    gemm = Routed(OPERATIONS[operation], tensors._replace(m=expected_rows), len(sizes), sizes, tensors)
    case = grouped_cases.m_grouped(gemm, GPU)
    return replace(case, baselines=(), bytes=case.bytes - sizes.count(0) * tensors.n * tensors.k)


def contiguous(groups: int, mean: int, n: int, k: int, *skew: str) -> Case:
    sizes = routing(groups, mean, n, k, *skew)
    return groups_of_rows("contiguous", sizes, mean, Shape(sum(map(aligned, sizes)), n, k))


def masked(groups: int, mean: int, n: int, k: int, *skew: str) -> Case:
    capacity = 1024 if skew else max(256, 2 * mean)
    return groups_of_rows("masked", routing(groups, mean, n, k, *skew), int(1.2 * mean), Shape(capacity, n, k))


def k_grouped(groups: int, mean: int, m: int, n: int) -> Case:
    sizes = tuple(map(aligned, routing(groups, mean, m, n)))
    gemm = Routed(OPERATIONS["k-grouped"], Shape(m, n, mean), groups, sizes, Shape(m, n, sum(sizes)))
    return replace(grouped_cases.k_grouped(gemm, GPU), baselines=())


def logits(build: Callable[[], indexer.Case]) -> Case:
    with GPU:
        case = build()

    def error(operands: cases.Operands) -> float:
        return float(calc_diff(case.call(operands)[-1, : len(case.last_row)], case.last_row))

    return Case("", case.operands, case.call, error, indexer.LARGEST_DIFF, case.flops, case.bytes, "FP8", ())


def unpaged(queries: int, keys: int) -> Case:
    return logits(lambda: indexer.flat(queries, keys))


def paged(requests: int, mean: int) -> Case:
    return logits(lambda: indexer.paged(requests, mean, seed=str((requests, mean))))


def every(build: Callable[..., Case], heads: list[tuple], tails: tuple[tuple, ...] = ((),), *skew: str) -> dict:
    """A case for each head with each tail, by name."""
    calls = [(*head, *tail, *skew) for head in heads for tail in tails]
    return {" ".join(map(str, (build.__name__, *call))): functools.partial(build, *call) for call in calls}


SUITES: dict[str, dict[str, Callable[[], Case]]] = {
    "decode": every(fp8, [(1,), (16,), (64,), (128,)], DENSE_LAYERS),
    "mid": every(fp8, [(256,), (1024,)], DENSE_LAYERS),
    "prefill": every(fp8, [(4096,)], DENSE_LAYERS),
    "bf16": every(bf16, [(1,), (128,), (4096,)], BF16_LAYERS),
    "wgrad": every(wgrad, list(DENSE_LAYERS), ((4096,),)),
    "contiguous": every(contiguous, [(4, 8192), (8, 4096), (32, 256), (32, 48)], EXPERT_LAYERS),
    "masked": every(masked, [(6, 1024), (32, 192), (32, 20), (6, 20)], EXPERT_LAYERS),
    "skewed": every(masked, [(32, 2), (32, 48)], EXPERT_LAYERS, "skewed")
    | every(contiguous, [(256, 2), (256, 128)], EXPERT_SLICES, "skewed"),
    "k-grouped": every(k_grouped, [(4, 8192), (16, 2048)], EXPERT_LAYERS),
    "indexer": every(unpaged, [(2048, 8192), (4096, 65536)]) | every(paged, [(8, 32768), (256, 8192)]),
}


def send_calls_to(library: ModuleType) -> None:
    """The cases call gemmsmith's functions by name, and DeepGEMM has the same names."""
    gemms = {OPERATIONS[name].function for name in ("fp8", "bf16", "contiguous", "masked", "k-grouped")}
    for name in (*gemms, "fp8_mqa_logits", "set_pdl"):
        setattr(gemmsmith, name, getattr(library, name))

    @functools.cache
    def schedule(lengths: Tensor, page: int) -> Tensor:
        return library.get_paged_mqa_logits_metadata(lengths.view(-1, 1), page, library.get_num_sms())

    def paged_logits(q, cache, weights, lengths, table, _, width):
        metadata = schedule(lengths, cache.shape[1])
        return library.fp8_paged_mqa_logits(q, cache, weights, lengths.view(-1, 1), table, metadata, width, False)

    gemmsmith.fp8_paged_mqa_logits = paged_logits


def result_of(name: str, case: Case, ceilings: Ceilings) -> Result:
    ours, theirs = [], []
    for dependent_launch in (False, True):
        gemmsmith.set_pdl(dependent_launch)
        outcomes = measure(case)
        outcome = outcomes.pop(OURS)
        if outcome.time_us is None:
            sys.exit(f"{name}: the result is wrong, with an error of {outcome.error:.1e}.")
        ours.append(outcome.time_us)
        theirs += [baseline.time_us for baseline in outcomes.values() if baseline.time_us]
    return Result(min(ours), ceilings.floor_us(case), min(theirs, default=None))


def summary(suite: str, results: dict[str, Result], recorded: dict[str, float]) -> str:
    def mean_and_worst(speeds: list[float]) -> str:
        return f"{statistics.geometric_mean(speeds):.2f} (worst {min(speeds):.2f})"

    over_deepgemm = mean_and_worst([recorded[name] / result.time_us for name, result in results.items()])
    share = statistics.geometric_mean(result.floor_us / result.time_us for result in results.values())
    over_cublas = [result.cublas_us / result.time_us for result in results.values() if result.cublas_us]
    line = f"{suite:11}{len(results):3} cases: {over_deepgemm} of DeepGEMM's speed, {share:.0%} of the floor's"
    return line + (f", {mean_and_worst(over_cublas)} of cuBLAS's" if over_cublas else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--suites", nargs="+", default=list(SUITES), choices=list(SUITES))
    parser.add_argument("--times", type=Path, default=RECORDED_TIMES, metavar="FILE")
    parser.add_argument("--record", action="store_true", help="time the installed deep_gemm, and add it to --times")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    gpu_name = torch.cuda.get_device_name()
    times = json.loads(arguments.times.read_text()) if arguments.times.exists() else {}
    recorded = times.setdefault(gpu_name, {})
    if arguments.record:
        library = importlib.import_module("deep_gemm")
        print(f"Recording {library.__file__}")
        send_calls_to(library)
    elif missing := [suite for suite in arguments.suites if not SUITES[suite].keys() <= recorded.keys()]:
        parser.error(
            f"{arguments.times} has no times on an {gpu_name} for {', '.join(missing)}. Make them with --record"
        )

    print(f"{gpu_name}\n{'microseconds':40}{'now':>10}{'recorded':>10}{'floor':>10}")
    ceilings = Ceilings(GPU)
    lines = []
    for suite in arguments.suites:
        results = {}
        for name, build in SUITES[suite].items():
            results[name] = result = result_of(name, build(), ceilings)
            torch.cuda.empty_cache()
            if arguments.record:
                recorded[name] = round(result.time_us, 2)
                arguments.times.write_text(json.dumps(times, indent=1) + "\n")
            print(f"{name:40}{result.time_us:10.2f}{recorded[name]:10.2f}{result.floor_us:10.2f}", flush=True)
        lines.append(summary(suite, results, recorded))
    if not arguments.record:
        print("\nOur speed, as a geometric mean", *lines, sep="\n")


if __name__ == "__main__":
    main()
