"""Compiles the kernels with no GPU, and fails on what would make one slow without making it wrong.

    python tools/check_kernels.py                 # the serving catalogue, and a seeded sample of the other variants
    python tools/check_kernels.py --others 99999  # every variant: there are thousands
    python tools/check_kernels.py --arch sm_80 --others 99999  # all of the portable backend

A kernel fails when it spills registers, or when ptxas leaves a C75xx note: that it serialised `wgmma`, added a wait or
a fence, or dropped `setmaxnreg`. Three faults that ptxas does not report are read from the cubin: a config that is
loaded at run time, descriptors of `wgmma` outside uniform registers, and accumulators in the same register bank as
the partial sums promoted into them. GEMMSMITH_NVRTC chooses the compiler.
"""

import argparse
import itertools
import os
import random
import re
import struct
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from gemmsmith._ffi import tools

SPILLS = re.compile(r"(\d+) bytes spill stores, (\d+) bytes spill loads")
PTXAS_NOTE = re.compile(r"\bC75\d\d\b")
# On Hopper an instruction has 16 bytes, and its first nine bits name the operation.
WGMMA_OPERATIONS = (0x1F0, 0x1F3)  # HGMMA and QGMMA
TO_UNIFORM_REGISTER = 0x0CA  # R2UR
MOST_BETWEEN_WGMMAS = 12  # of one run
MOST_STRAY_MOVES = 1  # ptxas may keep one value in an ordinary register, which costs little
MULTIPLY_ADD = 0x7223  # the first 16 bits of an FFMA of three registers
LOAD_CONSTANT = (0xB82, 0xAB9)  # the first 12 bits of LDC and ULDC
BANK_OF_ADDRESSES = 4  # the constant bank that holds the addresses of global variables
TEMPLATE_ARGUMENT_IN_MEMORY = b"_ZTA"  # how the symbol of a struct that is a template argument begins
MOST_CONFLICTS = 0.1  # as a share of the multiply-adds that update a sum
# Wide FP8 tiles whose mainloop has no scale for each row of b. In the others an FFMA reads three registers in any case.
BOUND_BY_BANKS = re.compile(r"kWide.*\.b = \{\.element = DType::kE[45]M[^}]*\.block_(rows = 128|k = 0)", re.DOTALL)


def unpack_instructions(layout: str, cubin: bytes) -> Iterator[tuple[int, ...]]:
    return struct.iter_unpack(layout, cubin[: len(cubin) // 16 * 16])


def bank_faults(cubin: bytes) -> list[str]:
    """Even and odd registers are the two banks. Reading a sum and its partial sum from one costs up to 8%."""
    conflicts = [
        partial % 2 == addend % 2
        for operation, target, partial, addend in unpack_instructions("<HBB4xB7x", cubin)
        if operation == MULTIPLY_ADD and target == addend
    ]
    if not conflicts:
        return ["the cubin shows no sum being updated, so it proves nothing"]
    if sum(conflicts) > MOST_CONFLICTS * len(conflicts):
        return [f"{sum(conflicts)} of {len(conflicts)} sums share a bank with their partial sum. Are registers short?"]
    return []


def descriptor_faults(cubin: bytes) -> list[str]:
    """Moving descriptors between the wgmmas of a run costs a large GEMM up to 17%."""
    operations = [word % 512 for (word,) in unpack_instructions("<H14x", cubin)]
    wgmmas = [place for place, operation in enumerate(operations) if operation in WGMMA_OPERATIONS]
    if not wgmmas:
        return ["the cubin shows no wgmma, so it proves nothing"]
    gaps = [operations[start:end] for start, end in itertools.pairwise(wgmmas) if end - start <= MOST_BETWEEN_WGMMAS]
    moves = sum(gap.count(TO_UNIFORM_REGISTER) for gap in gaps)
    if moves > MOST_STRAY_MOVES:
        return [f"{moves} R2UR stand between wgmmas. Is a branch before them not uniform()?"]
    return []


def constant_faults(cubin: bytes, target: str) -> list[str]:
    """Loading a config, and dividing by its fields at run time, costs the indexer 6%."""
    words = unpack_instructions("<Q8x", cubin) if target == "sm_90a" else ()
    takes_address = any(word % 4096 in LOAD_CONSTANT and word >> 54 & 31 == BANK_OF_ADDRESSES for (word,) in words)
    if takes_address or TEMPLATE_ARGUMENT_IN_MEMORY in cubin:
        return ["it loads a constant from global memory. Pass its config as a `const Config&` template argument."]
    return []


def faults_in(log: str) -> list[str]:
    if not SPILLS.search(log):
        return ["the log has no account of spills, so it proves nothing"]
    return [
        line.strip()
        for line in log.splitlines()
        if PTXAS_NOTE.search(line) or any(sizes != ("0", "0") for sizes in SPILLS.findall(line))
    ]


def faults_of(source: tools.KernelSource, target: str, *, may_be_slow: bool = False) -> list[str]:
    try:
        compilation = tools.compile_kernel(source, target)
    except RuntimeError as error:
        return [str(error)]
    if may_be_slow:
        return []
    moves = descriptor_faults(compilation.cubin) if "wgmma.mma_async" in source.text else []
    conflicts = bank_faults(compilation.cubin) if BOUND_BY_BANKS.search(source.text) else []
    return faults_in(compilation.log) + constant_faults(compilation.cubin, target) + moves + conflicts


def choose(
    target: str, pattern: str, serving_count: int | None, other_count: int, seed: int
) -> list[tools.KernelSource]:
    serving, every = (
        [source for source in tools.kernel_sources(target, serving_only=only) if re.search(pattern, source.name)]
        for only in (True, False)
    )
    served = {source.text for source in serving}
    others = [source for source in every if source.text not in served]
    sample = random.Random(seed).sample
    if serving_count is not None:
        serving = sample(serving, min(serving_count, len(serving)))
    return serving + sample(others, min(other_count, len(others)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", nargs="+", default=["sm_90a"], help="each target gets its own sample")
    parser.add_argument("--only", default="", metavar="PATTERN", help="what a kernel's name must contain")
    parser.add_argument("--serving", type=int, metavar="COUNT", help="sample the serving catalogue too")
    parser.add_argument("--others", type=int, default=24, metavar="COUNT", help="how many other variants to sample")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nvrtc", metavar="VERSION", help="fail unless this is the NVRTC that is found")
    parser.add_argument("--may-be-slow", action="store_true", help="allow spills and notes, as for an old NVRTC")
    arguments = parser.parse_args()

    tools.load_without_torch()
    nvrtc = tools.nvrtc_report()
    if nvrtc.problem:
        sys.exit(f"{nvrtc.problem} {nvrtc.fix}")
    if arguments.nvrtc not in (None, nvrtc.version):
        sys.exit(f"NVRTC {arguments.nvrtc} was asked for, but {nvrtc.path} is {nvrtc.version}.")
    sources = [
        (source, target)
        for seed, target in enumerate(arguments.arch, arguments.seed)
        for source in choose(target, arguments.only, arguments.serving, arguments.others, seed)
    ]
    if not sources:
        sys.exit("No kernel was chosen.")

    began = time.monotonic()
    failed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = pool.map(lambda chosen: faults_of(*chosen, may_be_slow=arguments.may_be_slow), sources)
        for (source, target), faults in zip(sources, outcomes, strict=True):
            if faults:
                failed += 1
                print(f"{source.name} for {target}", *faults, sep="\n    ", flush=True)
    print(f"NVRTC {nvrtc.version} for {', '.join(arguments.arch)}, in {time.monotonic() - began:.0f} s")
    print(f"kernels: {len(sources) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
