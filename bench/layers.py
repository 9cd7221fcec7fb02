"""Times quantising, dequantising, linear, nn.Linear and grouped_mm in CUDA graphs, with operands out of the cache."""

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import gemmsmith
from gemmsmith._harness import measure, timing
from gemmsmith._harness.shapes import DENSE_LAYERS

TOKENS = 4096
N, K = 7168, 4096
EXPERTS = 8
MX_BLOCK = (1, 32)
to_mxfp4 = partial(gemmsmith.quantize, block=MX_BLOCK, ue8m0=True, fp4=True, packed_scales=True)


class Case(NamedTuple):
    """Calls that are compared with their floors, or else with the one named BF16."""

    name: str
    calls: dict[str, timing.Call]
    operands: timing.Operands
    floors_us: dict[str, float] | None = None

    def copies(self) -> int:
        """Enough that even a call which reads only the FP8 weight overflows L2 several times."""
        least_bytes = self.operands["data" if "data" in self.operands else "x"].nbytes
        return max(2, math.ceil(5 * torch.cuda.get_device_properties().L2_cache_size / least_bytes))


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def quantizers() -> Iterator[Case]:
    """The floor is the time to read and write the same bytes at the GPU's streaming bandwidth."""
    bytes_per_us = measure.Ceilings(torch.device("cuda")).bytes_per_us
    print(f"Streaming bandwidth: {bytes_per_us / 1e6:.2f} TB/s")
    functions: dict[str, Callable[[Tensor], object]] = {
        "torch.neg": torch.neg,
        "1x128": gemmsmith.quantize,
        "1x128 aligned": partial(gemmsmith.quantize, aligned=True),
        "1x32 packed": partial(gemmsmith.quantize, block=MX_BLOCK, ue8m0=True, packed_scales=True),
        "MXFP4": to_mxfp4,
        "128x1": partial(gemmsmith.quantize, block=(128, 1)),
        "128x128": partial(gemmsmith.quantize, block=(128, 128)),
        "1x128 with transpose": partial(gemmsmith.quantize_with_transpose, aligned=True),
        "128x128 with transpose": partial(gemmsmith.quantize_with_transpose, block=(128, 128)),
        "128x128 of a transpose": lambda x: gemmsmith.quantize(x.mT, (128, 128)),
        "SwiGLU": partial(gemmsmith.swiglu_quantize, aligned=True),
    }
    for shape in ((32768, 7168), (TOKENS, 7168)):
        x = random(*shape)
        moved = {name: x.nbytes + sum(t.nbytes for t in tree_leaves(call(x))) for name, call in functions.items()}
        floors_us = {name: count / bytes_per_us for name, count in moved.items()}
        calls = {name: partial(keep_result, call, []) for name, call in functions.items()}
        yield Case(f"quantise {shape[0]}x{shape[1]}", {**calls}, {"x": x}, floors_us)

    data, scales = to_mxfp4(x)
    results: list[Tensor] = []
    yield Case(
        f"dequantise {x.shape[0]}x{x.shape[1]}",
        {"from MXFP4": lambda o: results.append(gemmsmith.dequantize((o["data"], o["scales"]), MX_BLOCK))},
        {"data": data, "scales": scales},
        {"from MXFP4": (data.nbytes + scales.nbytes + 4 * x.numel()) / bytes_per_us},
    )


def keep_result(function: Callable[[Tensor], object], results: list[object], operands: timing.Operands) -> None:
    """A freed result's memory would be written again by the next call, while it is still in L2."""
    results.append(function(operands["x"]))


def linear(m: int) -> Iterator[Case]:
    for n, k in DENSE_LAYERS:
        weight = random(n, k)
        data, scales = gemmsmith.quantize(weight, (128, 128))
        calls: dict[str, timing.Call] = {
            "BF16": lambda o: torch.nn.functional.linear(o["x"], o["weight"]),
            "linear": lambda o: gemmsmith.linear(o["x"], (o["data"], o["scales"])),
            "constant_weights": lambda o: gemmsmith.linear(o["x"], (o["data"], o["scales"]), constant_weights=True),
        }
        yield Case(f"linear {m}x{n}x{k}", calls, {"x": random(m, k), "weight": weight, "data": data, "scales": scales})


def step(forward: Callable[[Tensor, Tensor], Tensor], operands: timing.Operands) -> None:
    inputs = [operands[name].detach().requires_grad_() for name in ("x", "weight")]
    torch.autograd.grad(forward(*inputs), inputs, operands["gradient"])


def training() -> Iterator[Case]:
    """Forward and backward."""
    for n, k in ((N, K), (K, N)):
        layer = gemmsmith.nn.Linear(k, n, bias=False, device="meta")
        forward = partial(lambda layer, x, weight: torch.func.functional_call(layer, {"weight": weight}, x), layer)
        yield Case(
            f"nn.Linear {TOKENS}x{n}x{k}",
            {"BF16": partial(step, torch.nn.functional.linear), "nn.Linear": partial(step, forward)},
            {"x": random(TOKENS, k), "weight": random(n, k), "gradient": random(TOKENS, n)},
        )


def grouped() -> Iterator[Case]:
    """Forward and backward."""
    rows = EXPERTS * TOKENS
    offs = torch.arange(TOKENS, rows + 1, TOKENS, dtype=torch.int32, device="cuda")
    for n, k in ((N, K), (K, N)):
        yield Case(
            f"grouped_mm {EXPERTS}x{TOKENS}x{n}x{k}",
            {
                "BF16": partial(step, lambda x, weight: torch._grouped_mm(x, weight.mT, offs)),
                "grouped_mm": partial(step, lambda x, weight: gemmsmith.grouped_mm(x, weight.mT, offs)),
            },
            {"x": random(rows, k), "weight": random(EXPERTS, n, k), "gradient": random(rows, n)},
        )


PARTS: dict[str, Callable[[], Iterator[Case]]] = {
    "quantizers": quantizers,
    "decode": partial(linear, 1),
    "prefill": partial(linear, TOKENS),
    "training": training,
    "grouped": grouped,
}


def report(cases: Iterator[Case]) -> None:
    ratios: dict[str, list[float]] = {}
    for case in cases:
        copies = timing.rotating_copies(case.operands, case.copies())
        times = timing.median_times({name: timing.record(call, copies) for name, call in case.calls.items()})
        for name, time_us in times.items():
            ratio = (case.floors_us[name] if case.floors_us else times["BF16"]) / time_us
            ratios.setdefault(name, []).append(ratio)
            print(f"{case.name:32} {name:24} {time_us:9.1f} us {ratio:5.2f}")
    for name, values in ratios.items():
        print(f"{'geometric mean':32} {name:24} {'':12} {statistics.geometric_mean(values):5.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="may be repeated; all by default")
    parts = parser.parse_args().part or PARTS
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(torch.cuda.get_device_name())
    for part in parts:
        report(PARTS[part]())


if __name__ == "__main__":
    main()
