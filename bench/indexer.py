"""Times the attention indexer. Needs a Hopper GPU.

    python bench/indexer.py
    python bench/indexer.py --only "flat 2048" --tilings "warpgroups=3 lanes=2"

A tiling replaces fields of the planner's choice (kernels/common/indexer_config.h), and is timed beside it.
"""

import argparse
import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import gemmsmith
from gemmsmith import _native, _tuning
from gemmsmith.cli.timing import Operands, median_times, record, rotating_copies
from gemmsmith.testing import calc_diff

HEAD_SIZE = 128
LARGEST_DIFF = 5e-6


class Case(NamedTuple):
    """`last_row` is what the last query's logits should be."""

    operands: Operands
    call: Callable[[Operands], Tensor]
    last_row: Tensor
    flops: float
    bytes: float


def fp8(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16).to(torch.float8_e4m3fn)


def logits_of(query: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    return weights @ (query.float() @ keys.float().T).relu() * scales


def flat(queries: int, keys: int, heads: int = 64) -> Case:
    """The last queries of one causal sequence, with the rest of each row cleaned."""
    ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)
    starts = torch.zeros_like(ends)
    q, weights = fp8(queries, heads, HEAD_SIZE), torch.randn(queries, heads)
    values, scales = fp8(keys, HEAD_SIZE), torch.rand(keys) + 0.5
    return Case(
        {"q": q, "values": values, "scales": scales, "weights": weights},
        lambda o: gemmsmith.fp8_mqa_logits(o["q"], (o["values"], o["scales"]), o["weights"], starts, ends),
        logits_of(q[-1], weights[-1], values, scales),
        2 * int(ends.sum()) * heads * HEAD_SIZE,
        4 * queries * keys + q.nbytes + values.nbytes,
    )


def paged(requests: int, mean: int, tokens: int = 1, page: int = 64, heads: int = 64, seed: int | str = 0) -> Case:
    """Contexts that vary by 30% around their mean, in shuffled pages."""
    generator = random.Random(seed)
    lengths = [round(mean * generator.uniform(0.7, 1.3)) for _ in range(requests)]
    width = math.ceil(max(lengths) / page)
    q, weights = fp8(requests, tokens, heads, HEAD_SIZE), torch.randn(requests * tokens, heads)
    values = fp8(requests * width, page * HEAD_SIZE).view(torch.uint8)
    scales = torch.rand(requests * width, page) + 0.5
    cache = torch.cat([values, scales.view(torch.uint8)], dim=1).view(-1, page, 1, HEAD_SIZE + 4)
    table = torch.randperm(requests * width, dtype=torch.int32).view(requests, width)
    context_lens = torch.tensor(lengths, dtype=torch.int32)
    last_keys = values[table[-1]].view(torch.float8_e4m3fn).view(-1, HEAD_SIZE)
    return Case(
        {"q": q, "cache": cache, "weights": weights},
        lambda o: gemmsmith.fp8_paged_mqa_logits(
            o["q"], o["cache"], o["weights"], context_lens, table, None, width * page
        ),
        logits_of(q[-1, -1], weights[-1], last_keys, scales[table[-1]].flatten())[: lengths[-1]],
        2 * sum(lengths) * tokens * heads * HEAD_SIZE,
        sum(lengths) * (HEAD_SIZE + 4 + 4 * tokens),
    )


CASES = {
    "flat 2048 x 8192": partial(flat, 2048, 8192),
    "flat 4096 x 32768": partial(flat, 4096, 32768),
    "flat 64 x 65536": partial(flat, 64, 65536),
    "flat, 32 heads, 2048 x 8192": partial(flat, 2048, 8192, heads=32),
    "paged 8 x 32768": partial(paged, 8, 32768),
    "paged 256 x 8192": partial(paged, 256, 8192),
    "paged, 2 tokens, 64 x 8192": partial(paged, 64, 8192, tokens=2),
    "paged, 4 tokens, 64 x 8192": partial(paged, 64, 8192, tokens=4),
    "paged, 8 tokens, 64 x 8192": partial(paged, 64, 8192, tokens=8),
    "paged, pages of 16, 64 x 8192": partial(paged, 64, 8192, page=16),
    "paged, pages of 1, 64 x 8192": partial(paged, 64, 8192, page=1),
}


def compile_all(case: Case, tilings: list[str]) -> None:
    def load(tiling: str) -> None:
        with _tuning.forced(tiling):
            case.call(case.operands)

    _native.set_compiles_only(True)
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(load, tilings))
    finally:
        _native.set_compiles_only(False)


def report(name: str, tilings: list[str]) -> bool:
    """Prints a line for the planner's choice and for each tiling. Returns whether all results were right."""
    with torch.device("cuda"):
        case = CASES[name]()
    compile_all(case, ["", *tilings])
    copies = rotating_copies(case.operands)[:16]
    stopwatches = {}
    for tiling in ["", *tilings]:
        with _tuning.forced(tiling):
            row = case.call(case.operands)[-1, : len(case.last_row)]
            if calc_diff(row, case.last_row) < LARGEST_DIFF:
                stopwatches[tiling] = record(case.call, copies)
            else:
                print(f"{name:32} WRONG  {tiling}")
    for tiling, us in median_times(stopwatches).items():
        rates = f"{case.flops / us / 1e6:6.0f} TFLOPS{case.bytes / us / 1e3:6.0f} GB/s"
        print(f"{name:32}{us:9.1f} us{rates}  {tiling}", flush=True)
    return len(stopwatches) == 1 + len(tilings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name has this text")
    parser.add_argument("--tilings", nargs="*", default=[], metavar="FIELDS")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    print(torch.cuda.get_device_name())
    right = [report(name, arguments.tilings) for name in CASES if arguments.only in name]
    return 0 if all(right) else 1


if __name__ == "__main__":
    raise SystemExit(main())
