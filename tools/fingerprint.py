"""Prints a hash of each kernel's machine code, and of the plans for the swept GEMMs. It needs no GPU.

    python tools/fingerprint.py > before.txt

A change that only moves or renames code must leave the output as it was.
"""

import argparse
import hashlib
import os
import random
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemmsmith._ffi import tools

sys.path.insert(0, str(Path(__file__).parent.parent / "bench"))
from fit_samples import load, present_estimates

SWEEPS = Path(__file__).parent.parent / "bench/sweeps"
EXECUTABLE = 4  # SHF_EXECINSTR


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def machine_code(cubin: bytes) -> bytes:
    """The ELF file's executable sections. The others hold the names of symbols."""
    table, entry_bytes, count = struct.unpack_from("<40xQ10xHH", cubin)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + index * entry_bytes) for index in range(count))
    return b"".join(cubin[offset : offset + size] for flags, offset, size in sections if flags & EXECUTABLE)


def print_kernels(target: str, others: int) -> None:
    sources = tools.kernel_sources(target, serving_only=True)
    sources += random.Random(0).sample(tools.kernel_sources(target, serving_only=False), others)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        codes = pool.map(lambda source: machine_code(tools.compile_kernel(source, target).cubin), sources)
        for source, code in zip(sources, codes, strict=True):
            print(target, source.name, digest(code), flush=True)


def print_plans() -> None:
    """The planner takes the lowest estimate, so equal estimates mean equal plans."""
    for folder, packed in ((SWEEPS, False), (SWEEPS / "packed", True)):
        gemms = load(sorted(folder.glob("*.json.xz")), packed=packed)
        estimates = present_estimates(gemms, packed=packed)
        print(len(estimates), "packed plans" if packed else "plans", digest(estimates.tobytes()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", nargs="*", default=["sm_90a", "sm_80"])
    parser.add_argument("--others", type=int, default=20, metavar="COUNT", help="sampled beyond the serving catalogue")
    arguments = parser.parse_args()
    tools.load_without_torch()
    print_plans()
    for target in arguments.arch:
        print_kernels(target, arguments.others)


if __name__ == "__main__":
    main()
