"""Times the attention indexer. Needs a GPU.

    python bench/indexer.py
    python bench/indexer.py --only "flat 2048" --tilings "warpgroups=3 lanes=2"

A tiling replaces fields of the planner's choice (src/backends/sm90/indexer.cpp), and is timed beside it.
"""

import argparse
import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._ffi import native, tuning
from gemmsmith._harness.timing import Operands, median_times, record, rotating_copies
from gemmsmith.testing import calc_diff
from gemmsmith.utils import cast_back_from_fp4

HEAD_SIZE = 128
LARGEST_DIFF = 5e-6


class Case(NamedTuple):
    """`last_row` is what the last query's logits should be."""

    operands: Operands
    call: Callable[[Operands], Tensor]
    last_row: Tensor
    flops: float
    bytes: float


class Rows(NamedTuple):
    """Heads or keys. The scales of FP8 queries are 1, and are not passed."""

    values: Tensor
    scales: Tensor

    def real(self, index: Any) -> Tensor:
        """What some of them stand for, as a matrix."""
        values, scales = self.values[index].flatten(0, -2), self.scales[index].reshape(-1, 1)
        if values.dtype == torch.int8:
            return cast_back_from_fp4(values, scales, gran_k=32, use_packed_ue8m0=True)
        return values.float() * scales


def random_rows(*shape: int, fp4: bool, scaled: bool) -> Rows:
    if fp4:
        scales = torch.randint(124, 128, (*shape, 4), dtype=torch.uint8).view(torch.int32)[..., 0]
        return Rows(torch.randint(-128, 128, (*shape, HEAD_SIZE // 2), dtype=torch.int8), scales)
    values = torch.randn(*shape, HEAD_SIZE, dtype=torch.bfloat16).to(torch.float8_e4m3fn)
    return Rows(values, torch.rand(shape) + 0.5 if scaled else torch.ones(shape))


def flat(queries: int, keys: int, heads: int = 64, fp4: bool = False) -> Case:
    """The last queries of one causal sequence, with the rest of each row cleaned."""
    ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32)
    starts = torch.zeros_like(ends)
    q, weights = random_rows(queries, heads, fp4=fp4, scaled=False), torch.randn(queries, heads)
    kv = random_rows(keys, fp4=fp4, scaled=True)
    function = gemmsmith.fp8_fp4_mqa_logits if fp4 else gemmsmith.fp8_mqa_logits
    return Case(
        {"q": q.values, "values": kv.values, "scales": kv.scales, "weights": weights},
        lambda o: function(
            (o["q"], q.scales) if fp4 else o["q"], (o["values"], o["scales"]), o["weights"], starts, ends
        ),
        weights[-1] @ (q.real(-1) @ kv.real(...).T).relu(),
        2 * int(ends.sum()) * heads * HEAD_SIZE,
        4 * queries * keys + q.values.nbytes + kv.values.nbytes,
    )


def paged(requests: int, mean: int, tokens: int = 1, page: int = 64, seed: int | str = 0, fp4: bool = False) -> Case:
    """Contexts that vary by 30% around their mean, in shuffled pages."""
    heads = 64
    generator = random.Random(seed)
    lengths = [round(mean * generator.uniform(0.7, 1.3)) for _ in range(requests)]
    width = math.ceil(max(lengths) / page)
    q, weights = random_rows(requests, tokens, heads, fp4=fp4, scaled=False), torch.randn(requests * tokens, heads)
    kv = random_rows(requests * width, page, fp4=fp4, scaled=True)
    cache = torch.cat([part.view(torch.uint8).flatten(1) for part in kv], dim=1).view(requests * width, page, 1, -1)
    table = torch.randperm(requests * width, dtype=torch.int32).view(requests, width)
    context_lens = torch.tensor(lengths, dtype=torch.int32)
    function = gemmsmith.fp8_fp4_paged_mqa_logits if fp4 else gemmsmith.fp8_paged_mqa_logits
    return Case(
        {"q": q.values, "cache": cache, "weights": weights},
        lambda o: function(
            (o["q"], q.scales) if fp4 else o["q"], o["cache"], o["weights"], context_lens, table, None, width * page
        ),
        weights[-1] @ (q.real((-1, -1)) @ kv.real(table[-1])[: lengths[-1]].T).relu(),
        2 * sum(lengths) * tokens * heads * HEAD_SIZE,
        sum(lengths) * (cache.shape[-1] + 4 * tokens),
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
    "FP4 flat 2048 x 8192": partial(flat, 2048, 8192, fp4=True),
    "FP4 paged 8 x 32768": partial(paged, 8, 32768, fp4=True),
    "FP4 paged 256 x 8192": partial(paged, 256, 8192, fp4=True),
}


def compile_all(case: Case, tilings: list[str]) -> None:
    def load(tiling: str) -> None:
        with tuning.forced(tiling):
            case.call(case.operands)

    native.set_compiles_only(True)
    try:
        with ThreadPoolExecutor() as pool:
            list(pool.map(load, tilings))
    finally:
        native.set_compiles_only(False)


def report(name: str, tilings: list[str]) -> bool:
    """Prints a line for the planner's choice and for each tiling. Returns whether all results were right."""
    with torch.device("cuda"):
        case = CASES[name]()
    compile_all(case, ["", *tilings])
    copies = rotating_copies(case.operands)[:16]
    stopwatches = {}
    for tiling in ["", *tilings]:
        with tuning.forced(tiling):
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
