"""The host's time for a warm `fp8_gemm_nt` from PyTorch, directly and through `deep_gemm`, beside that of `torch.mm`.

    python bench/host_time.py [MxNxK ...]

Calls are timed in short bursts with the GPU drained in between, so that none waits for room in the launch queue.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from types import ModuleType

import torch

import gemmsmith
from gemmsmith._harness.messages import CommandError
from gemmsmith._harness.shapes import Shape, parse_shape
from gemmsmith.plugins import DROPIN_FOLDER

SHAPES = ("1x4096x7168", "16x2112x7168", "128x7168x2048", "1024x576x7168", "4096x7168x2048")
BURST = 100  # the driver's queue holds about a thousand launches
BURSTS = 30


def host_us(call: Callable[[], object]) -> float:
    """The median over bursts of the mean time of a call."""
    call()
    samples = []
    for _ in range(BURSTS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(BURST):
            call()
        samples.append((time.perf_counter() - began) * 1e6 / BURST)
    return statistics.median(samples)


def measure(shape: Shape, device: torch.device, deep_gemm: ModuleType) -> list[float]:
    x = torch.randn(shape.m, shape.k, device=device, dtype=torch.bfloat16)
    weight = torch.randn(shape.n, shape.k, device=device, dtype=torch.bfloat16)
    a, b, weight_t = gemmsmith.quantize(x), gemmsmith.quantize(weight, (128, 128)), weight.T
    d = x.new_empty(shape.m, shape.n)
    return [
        host_us(lambda: gemmsmith.fp8_gemm_nt(a, b, d)),
        host_us(lambda: deep_gemm.fp8_gemm_nt(a, b, d, disable_ue8m0_cast=False)),  # as vLLM calls it
        host_us(lambda: torch.mm(x, weight_t, out=d)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=SHAPES, metavar="MxNxK")
    try:
        shapes = [parse_shape(text) for text in parser.parse_args().shapes]
    except CommandError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        sys.exit("This needs a GPU: on the CPU, a call returns only when its work is done.")
    sys.path.insert(0, str(DROPIN_FOLDER))
    deep_gemm = importlib.import_module("deep_gemm")
    print(f"{torch.cuda.get_device_name()}: microseconds on the host for each call")
    print(f"{'MxNxK':20}{'gemmsmith':>12}{'deep_gemm':>12}{'torch.mm':>12}")
    for shape in shapes:
        times = measure(shape, torch.device("cuda"), deep_gemm)
        print(f"{shape!s:20}" + "".join(f"{time_us:12.2f}" for time_us in times), flush=True)


if __name__ == "__main__":
    main()
