"""Times the planner's candidates on many GEMMs. Needs a Hopper GPU.

python bench/sweep.py sweep.json.xz --seconds 120            # for bench/fit.py
python bench/sweep.py sweep.json.xz --seconds 60 --packed    # for bench/fit_packed.py
"""

import argparse
import functools
import json
import lzma
import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from fit_samples import known_gpu
from sweep_cases import PACKED_OPERATIONS, SHARES, Gemm, gemms, group_sizes, packed_gemms
from torch import Tensor

import gemmsmith
from gemmsmith._ffi import tuning
from gemmsmith._harness.timing import record_graph

BEST_CANDIDATES = 30  # by the cost model
OTHER_CANDIDATES = 8  # drawn from the next best, so that the fit also sees what the model underrates
ROUNDS = 3
DISTINCT_BYTES = 256e6  # that a graph walks over, which defeats L2
MOST_CALLS = 48


class Pool:
    """Hands out pieces of one random tensor in turn, which is much quicker than making each operand."""

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self._used = 0

    def take(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if self._used + count > len(self._values):
            self._used = 0
        piece = self._values[self._used : self._used + count]
        self._used += math.ceil(count / 1024) * 1024
        return piece.view(shape)


@functools.cache
def pool(kind: str) -> Pool:
    if kind == "scales":
        return Pool((torch.rand(1 << 27, device="cuda") + 0.5) / 150)
    if kind == "exponents":
        return Pool(torch.randint(118, 122, (1 << 29,), device="cuda", dtype=torch.uint8).view(torch.int32))
    if kind == "output":
        return Pool(torch.zeros(1 << 32, device="cuda", dtype=torch.bfloat16))
    values = torch.randn(1 << 28, device="cuda", dtype=torch.bfloat16)
    if kind == "fp8":
        values = (values * 150).clamp(-448, 448).to(torch.float8_e4m3fn)
    return Pool(values.view(torch.uint8).repeat(24).view(values.dtype))


@functools.cache
def packed_slab_scales(k: int) -> Tensor:
    """Those of 16 rows. Only `pack_weight` knows their layout, and any codes go with them."""
    codes = pool("fp8").take(16, k // 2).view(torch.int8)
    return gemmsmith.pack_weight((codes, pool("exponents").take(16, math.ceil(k / 128))))[1]


def operand(gemm: Gemm, *shape: int, block_rows: int = 1) -> Any:
    *groups, rows, k = shape
    if gemm.bf16:
        return pool("bf16").take(*shape)
    blocks = math.ceil(k / 128)
    if block_rows > 1 and gemm.packed:
        codes = pool("fp8").take(*groups, rows, k // 2).view(torch.int32)
        return codes, packed_slab_scales(k).repeat(*groups, rows // 16, 1)
    if block_rows > 1 and gemm.fp4:
        codes = pool("fp8").take(*groups, rows, k // 2).view(torch.int8)
        return codes, pool("exponents").take(*groups, blocks, rows).mT
    if block_rows > 1:
        return pool("fp8").take(*shape), pool("scales").take(*groups, math.ceil(rows / block_rows), blocks)
    return pool("fp8").take(*shape), pool("exponents" if gemm.mx_input else "scales").take(*groups, blocks, rows).mT


def accumulator(*shape: int) -> Tensor:
    return pool("output").take(*shape, 2).view(torch.float32).squeeze(-1)


def call_maker(gemm: Gemm) -> Callable[[], functools.partial[None]]:
    """Each call that it makes has operands of its own."""
    operation, m, n, k, groups = gemm[:5]
    kind = "bf16" if gemm.bf16 else "fp8"
    recipes = {"recipe_a": (1, 32 if gemm.mx_input else 128), "recipe_b": (1, 32)} if gemm.fp4 else {}
    sizes = group_sizes(gemm)
    padded = [math.ceil(size / 128) * 128 for size in sizes]
    values = padded if operation == "k_grouped" else sizes
    if operation == "contiguous":
        values = [entry for group, size in enumerate(sizes) for entry in [group] * size + [-1] * (-size % 128)]
    layout = torch.tensor(values, device="cuda", dtype=torch.int32)

    def make() -> functools.partial[None]:
        if operation == "wgrad":
            d = accumulator(m, n)
            a, b = operand(gemm, m, k), operand(gemm, n, k)
            return functools.partial(gemmsmith.fp8_gemm_nt, a, b, d, d, (1, 1, 128))
        if operation == "batch":
            a, b = operand(gemm, m, groups, k), operand(gemm, groups, n, k)
            return functools.partial(gemmsmith.einsum, "mgk,gnk->mgn", a, b, pool("output").take(m, groups, n))
        if operation == "k_grouped":
            d = accumulator(groups, m, n)
            a, b = ((data.flatten(), scales) for data, scales in (operand(gemm, rows, sum(padded)) for rows in (m, n)))
            return functools.partial(gemmsmith.k_grouped_fp8_gemm_nt_contiguous, a, b, d, padded, layout, d)
        rows, name, rest = {
            "dense": ((m,), f"{kind}_gemm_nt", ()),
            "contiguous": ((len(layout),), f"m_grouped_{kind}_gemm_nt_contiguous", (layout,)),
            "masked": ((groups, max(256, *padded)), f"m_grouped_{kind}_gemm_nt_masked", (layout, m)),
        }[operation]
        b = operand(gemm, *([] if operation == "dense" else [groups]), n, k, block_rows=128)
        return functools.partial(
            getattr(gemmsmith, name), operand(gemm, *rows, k), b, pool("output").take(*rows, n), *rest, **recipes
        )

    return make


def rotating_calls(gemm: Gemm) -> list[functools.partial[None]]:
    rows = gemm.groups * gemm.m
    a_bytes = 2 if gemm.bf16 else 1
    b_bytes = 0.5 if gemm.fp4 else a_bytes
    touched = (rows * a_bytes + gemm.groups * gemm.n * b_bytes) * gemm.k + 2 * rows * gemm.n
    make = call_maker(gemm)
    return [make() for _ in range(min(MOST_CALLS, max(2, math.ceil(DISTINCT_BYTES / touched))))]


def measure(calls: Sequence[Callable[[], None]], plans: list[str]) -> dict[str, float]:
    """Microseconds for each plan."""
    stopwatches = {}
    for fields in plans:
        with tuning.forced(fields):
            stopwatches[fields] = record_graph(calls, torch.device("cuda", torch.cuda.current_device()))
    rounds = [{fields: stopwatch() for fields, stopwatch in stopwatches.items()} for _ in range(ROUNDS)]
    return {fields: round(statistics.median(times[fields] for times in rounds), 2) for fields in plans}


def sweep(gemm: Gemm) -> dict[str, Any]:
    calls = rotating_calls(gemm)
    ranked = tuning.candidates(calls[0])
    ranked = [plan for plan in ranked if plan.estimated_us < 1.6 * ranked[0].estimated_us]
    others = ranked[BEST_CANDIDATES:]
    chosen = ranked[:BEST_CANDIDATES] + random.sample(others, min(OTHER_CANDIDATES, len(others)))
    tuning.compile_all(chosen)
    times = measure(calls, [plan.fields for plan in chosen])
    return {"product": gemm._asdict(), "request": ranked[0].request, "times": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--operations", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--random-only", action="store_true", help="leave out DeepSeek-V3's layers")
    parser.add_argument("--packed", action="store_true", help="random GEMMs with packed MXFP4 weights")
    arguments = parser.parse_args()
    if arguments.packed and not set(arguments.operations) & set(PACKED_OPERATIONS):
        parser.error(f"packed weights are only for these operations: {', '.join(PACKED_OPERATIONS)}.")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists, and a run that is cut short would replace it. Name another file.")
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    if known_gpu(gpu_name) is None:
        parser.error(f"PyTorch finds {gpu_name}. Run this on an H100 or an H200.")

    deadline = time.monotonic() + arguments.seconds
    seed, operations = arguments.seed, arguments.operations
    rows = []
    try:
        for gemm in (
            packed_gemms(seed, operations) if arguments.packed else gemms(seed, operations, arguments.random_only)
        ):
            if time.monotonic() > deadline:
                break
            rows.append(sweep(gemm))
            torch.cuda.empty_cache()  # which alone frees the workspace of graphs that are gone
    finally:
        text = json.dumps({"card": gpu_name, "rows": rows})
        arguments.output.write_bytes(lzma.compress(text.encode()))
        print(f"{len(rows)} GEMMs, {sum(len(row['times']) for row in rows)} plans")


if __name__ == "__main__":
    main()
