"""What compiling costs a server that meets every M from 1 to 16384 on the seven dense layers.

    python bench/compile_time.py

It makes all those calls in a process with an empty cache, and again in one whose cache `gemmsmith warmup` has filled.
The calls are captured in CUDA graphs that are never run: that plans, compiles and loads as a launch does, and spares
a minute of arithmetic. Exits with 1 if anything is compiled after the warm-up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from gemmsmith._harness.shapes import DENSE_LAYERS

CALLS_IN_A_GRAPH = 1024
WORTH_A_LOOK_SECONDS = 0.005  # no compile is as quick, so the counters are read only after a slower call


def sweep(max_m: int) -> dict[str, Any]:
    """This process's counters after the calls, and the seconds of each call that compiled."""
    import torch

    import gemmsmith

    if not torch.cuda.is_available():
        sys.exit("This needs a GPU.")
    compiled = gemmsmith.stats()["compiled"]  # also loads the library, which is no part of a kernel's first call
    stalls = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for n, k in DENSE_LAYERS:
            a = torch.empty(max_m, k, device="cuda", dtype=torch.float8_e4m3fn)
            a_scales = torch.empty(max_m, k // 128, device="cuda")
            b = (a.new_empty(n, k), a_scales.new_empty(-(-n // 128), k // 128))
            d = a.new_empty(max_m, n, dtype=torch.bfloat16)
            for first in range(1, max_m + 1, CALLS_IN_A_GRAPH):
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin()
                for m in range(first, min(first + CALLS_IN_A_GRAPH, max_m + 1)):
                    began = time.perf_counter()
                    gemmsmith.fp8_gemm_nt((a[:m], a_scales[:m]), b, d[:m])
                    seconds = time.perf_counter() - began
                    if seconds > WORTH_A_LOOK_SECONDS and gemmsmith.stats()["compiled"] > compiled:
                        compiled = gemmsmith.stats()["compiled"]
                        stalls.append(seconds)
                graph.capture_end()
                del graph  # now, since destroying a graph during the next capture would spoil that one
    return {"card": torch.cuda.get_device_name(), "stalls": stalls, **gemmsmith.stats()}


def run_python(arguments: list[str], cache: str) -> str:
    # The second variable turns off the cache that NVRTC keeps for itself.
    environment = {**os.environ, "GEMMSMITH_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    done = subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        sys.exit(done.returncode)
    return done.stdout


def sweep_in_new_process(max_m: int, cache: str) -> Any:
    return json.loads(run_python([__file__, "--max-m", str(max_m), "--sweep"], cache).splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--max-m", type=int, default=16384)
    parser.add_argument("--sweep", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.max_m < 1:
        parser.error("--max-m must be at least 1")
    if arguments.sweep:
        print(json.dumps(sweep(arguments.max_m)))
        return

    with tempfile.TemporaryDirectory() as cache:
        cold = sweep_in_new_process(arguments.max_m, cache)
    stalls = cold["stalls"]
    print(f"{cold['card']}: every M from 1 to {arguments.max_m} on {len(DENSE_LAYERS)} layers")
    print(f"cold cache:     {cold['compiled']} kernels compiled, in {cold['compile_us'] / 1e6:.1f} s")
    print(f"first calls:    median {statistics.median(stalls):.2f} s, longest {max(stalls):.2f} s")
    print(f"scratch memory: {cold['scratch_bytes']} bytes over {cold['launches']} launches", flush=True)

    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        run_python(["-m", "gemmsmith", "warmup"], cache)
        print(f"warmup:         {time.perf_counter() - began:.1f} s on {len(os.sched_getaffinity(0))} cores")
        warm = sweep_in_new_process(arguments.max_m, cache)
    print(f"after warmup:   {warm['compiled']} kernels compiled, {warm['cache_hits']} read from the cache")
    sys.exit(1 if warm["compiled"] else 0)


if __name__ == "__main__":
    main()
