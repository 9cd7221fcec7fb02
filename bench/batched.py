"""Times the symmetric GEMMs and the BF16 einsums against PyTorch. Needs a Hopper GPU.

python bench/batched.py --json batched.json --candidates 4
"""

import argparse
import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gemmsmith
from gemmsmith._ffi import tuning
from gemmsmith._harness.timing import Call, Operands, median_times, record, rotating_copies
from gemmsmith.testing import calc_diff

LARGEST_DIFF = 1e-5  # from the FP32 result. Rounding to BF16 alone gives about 1.4e-6


class Case(NamedTuple):
    name: str
    operands: Operands
    ours: Call  # writes operands["d"]
    theirs: Call  # returns its result


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def symmetric_cases(*shape: int) -> Iterator[Case]:
    *batch, m, _ = shape
    sizes = "x".join(map(str, shape))
    multiply = torch.bmm if batch else torch.mm
    yield Case(
        f"syrk {sizes}",
        {"a": normal(*shape), "d": normal(*batch, m, m)},
        lambda o: gemmsmith.batched_syrk(o["a"], o["d"]),
        lambda o: multiply(o["a"], o["a"].mT, out=o["d"]),
    )
    square = normal(*batch, m, m)
    yield Case(
        f"symm {sizes}",
        {"a": (square + square.mT).contiguous(), "b": normal(*shape), "d": normal(*shape)},
        lambda o: gemmsmith.batched_symm(o["a"], o["b"], o["d"]),
        lambda o: multiply(o["a"], o["b"], out=o["d"]),
    )


def einsum_case(expr: str, **sizes: int) -> Case:
    terms = zip("abd", expr.replace("->", ",").split(","), strict=True)

    def theirs(operands: Operands) -> Tensor:
        # Kept, or every call of a graph would write the same memory, which would stay in L2 as our outputs do not.
        operands["result"] = torch.einsum(expr, operands["a"], operands["b"])
        return operands["result"]

    return Case(
        " ".join([expr, *(f"{letter}={size}" for letter, size in sizes.items())]),
        {name: normal(*(sizes[letter] for letter in term)) for name, term in terms},
        lambda o: gemmsmith.einsum(expr, o["a"], o["b"], o["d"]),
        theirs,
    )


def cases() -> Iterator[Case]:
    yield from symmetric_cases(16, 576, 5120)
    yield from symmetric_cases(4096, 4096)
    for expr in ("bhr,hdr->bhd", "bhd,hdr->bhr"):
        for h, r, d in ((128, 512, 128), (8, 4096, 1024)):
            for b in (4, 128, 4096):
                yield einsum_case(expr, b=b, h=h, r=r, d=d)
    yield einsum_case("bmk,bnk->mn", b=4096, m=128, n=384, k=128)


def measure(case: Case, candidates: int) -> dict[str, Any]:
    """Times in microseconds, and each result's distance from PyTorch's in FP32. The planner's choice is first."""
    call = functools.partial(case.ours, case.operands)
    plans = tuning.candidates(call)[: max(candidates, 1)]
    tuning.compile_all(plans)
    expected = torch.as_tensor(case.theirs({name: tensor.float() for name, tensor in case.operands.items()}))
    copies = rotating_copies(case.operands)
    stopwatches = {"torch": record(case.theirs, copies)}
    diffs = {}
    for plan in plans:
        with tuning.forced(plan.fields):
            case.operands["d"].fill_(torch.nan)
            call()
            diffs[plan.fields] = calc_diff(case.operands["d"], expected).item()
            stopwatches[plan.fields] = record(case.ours, copies)
    times = median_times(stopwatches)
    return {
        "case": case.name,
        "request": plans[0].request,
        "torch_us": times["torch"],
        "plans": [
            {
                "fields": plan.fields,
                "kernel": plan.kernel_name,
                "estimated_us": plan.estimated_us,
                "us": times[plan.fields],
                "diff": diffs[plan.fields],
                "right": diffs[plan.fields] < LARGEST_DIFF,
            }
            for plan in plans
        ],
    }


def print_row(row: dict[str, Any], lists_plans: bool) -> None:
    def columns(plan: dict[str, Any]) -> str:
        ratio = f"{row['torch_us'] / plan['us']:.2f}" if plan["right"] else "WRONG"
        return f"{plan['us']:10.1f}{row['torch_us']:10.1f}{ratio:>8}{plan['diff']:10.1e}"

    print(f"{row['case']:44}{columns(row['plans'][0])}", flush=True)
    if lists_plans:
        for plan in row["plans"]:
            estimate = f"  estimated {plan['estimated_us']:.1f} us"
            print(f"{estimate:44}{columns(plan)}  {plan['fields']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the times")
    parser.add_argument("--candidates", type=int, default=0, metavar="N", help="time the planner's N best plans")
    parser.add_argument("--only", default="", metavar="TEXT", help="run the cases whose name has this text")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    torch.manual_seed(0)
    gpu_name = torch.cuda.get_device_name()
    print(f"{gpu_name:44}{'ours us':>10}{'torch us':>10}{'ratio':>8}{'diff':>10}")
    rows = []
    try:
        for case in cases():
            if arguments.only in case.name:
                rows.append(measure(case, arguments.candidates))
                print_row(rows[-1], arguments.candidates > 0)
    finally:
        if arguments.json:
            arguments.json.write_text(json.dumps({"card": gpu_name, "rows": rows}, indent=1))
    if not all(plan["right"] for row in rows for plan in row["plans"]):
        sys.exit("Some results differ from PyTorch's.")


if __name__ == "__main__":
    main()
