"""Checks that the speed holds away from the benchmark's own conditions. Needs a Hopper GPU.

    edges    the time at one row past a tile's edge, over the time at the edge
    others   speed over DeepGEMM's when a PyTorch kernel runs before each call. That kernel's own time is taken off
    sms      speed over DeepGEMM's at set_num_sms(112)
    held     the time while another kernel holds 20 SMs, over the time with set_num_sms lowered by 20. Needs Triton

DeepGEMM's recorded times are for its own kernels back to back, on all the SMs.
"""

import argparse
import json
import statistics
from collections.abc import Callable

import deepgemm
import torch

import gemmsmith
from gemmsmith._harness.cases import Case
from gemmsmith._harness.timing import Operands, record, rotating_copies, time_calls

EDGES = (8, 16, 32, 48, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096)
EDGE_LAYERS = ((4096, 7168), (7168, 2048), (6144, 4096))
SM_LIMIT = 112
HELD_SMS = 20
HELD_SHAPES = ((4096, 4096, 7168), (4096, 7168, 2048), (4096, 24576, 1536), (8192, 5120, 5120), (1024, 7168, 16384))


def time_alone(case: Case) -> float:
    return time_calls({"ours": case.call}, case.operands)["ours"]


def time_after_other_kernel(case: Case) -> float:
    counter = torch.zeros(1024, device="cuda")

    def both(operands: Operands) -> None:
        counter.add_(1)
        case.call(operands)

    times = time_calls({"both": both, "other": lambda _: counter.add_(1)}, case.operands)
    return times["both"] - times["other"]


def compare(time_of: Callable[[Case], float]) -> None:
    recorded = json.loads(deepgemm.RECORDED_TIMES.read_text())[torch.cuda.get_device_name()]
    for suite in ("decode", "mid", "prefill", "bf16"):
        speeds = [recorded[name] / time_of(build()) for name, build in deepgemm.SUITES[suite].items()]
        print(f"{suite:8} {statistics.geometric_mean(speeds):.2f} (worst {min(speeds):.2f})")


def edges() -> None:
    print(f"{'M':20}", *(f"{edge:5}" for edge in EDGES))
    for build in (deepgemm.fp8, deepgemm.bf16):
        for n, k in EDGE_LAYERS:
            jumps = [time_alone(build(edge + 1, n, k)) / time_alone(build(edge, n, k)) for edge in EDGES]
            print(f"{build.__name__:5}{n:6} x {k:<6}", *(f"{jump:5.2f}" for jump in jumps))


def others() -> None:
    compare(time_after_other_kernel)


def sms() -> None:
    gemmsmith.set_num_sms(SM_LIMIT)
    compare(time_alone)
    gemmsmith.set_num_sms(0)


def time_beside_other_kernel(case: Case) -> float:
    from hold_sms import holding_sms

    stopwatch = record(case.call, rotating_copies(case.operands))
    times = []
    for _ in range(5):
        with holding_sms(HELD_SMS):
            times.append(stopwatch())
    return statistics.median(times)


def held() -> None:
    sms = torch.cuda.get_device_properties().multi_processor_count
    for shape in HELD_SHAPES:
        case = deepgemm.fp8(*shape)
        beside = time_beside_other_kernel(case)
        gemmsmith.set_num_sms(sms - HELD_SMS)
        limited = time_beside_other_kernel(case)
        gemmsmith.set_num_sms(0)
        print(f"{shape!s:22} {beside:7.1f} us, over {limited:7.1f}: {beside / limited:.2f}")


def main() -> None:
    parts = {part.__name__: part for part in (edges, others, sms, held)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    for name in arguments.parts:
        print(f"{name}, on an {torch.cuda.get_device_name()}")
        parts[name]()


if __name__ == "__main__":
    main()
