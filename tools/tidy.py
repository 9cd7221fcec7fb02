"""Runs clang-tidy on all C, C++ and CUDA code, on all cores. `make lint` calls it.

    python tools/tidy.py BUILD_FOLDER... --toolkit FOLDER [--only TEXT]

Host code takes its flags from the build folders. Kernels and examples are in no build, so their flags are here.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gemmsmith import _tools

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
HOST_FOLDERS = ("src", "tests")
TARGET = "sm_90a"


def cuda_flags(toolkit: Path) -> list[str]:
    language = ["-x", "cuda", "-std=c++20", "--cuda-device-only", f"--cuda-gpu-arch={TARGET}"]
    headers = [f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", f"-I{ROOT}", f"-I{ROOT}/include"]
    # Device code indexes its tiles in 32 bits on purpose, and clang-tidy takes any two `asm` statements for equal.
    checks = "--checks=-bugprone-implicit-widening-of-multiplication-result,-bugprone-branch-clone"
    version = ["-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0"]  # which NVRTC defines and clang does not
    return [checks, "--", *language, *version, *headers, "-Wno-unknown-cuda-version"]


def write_kernel_files(folder: Path) -> list[Path]:
    """One file with every device header, and a real kernel of each family, so that the templates are instantiated."""
    _tools.load_without_torch()
    families: dict[tuple[str, ...], str] = {}
    for source in _tools.kernel_sources(TARGET, serving_only=False):
        families.setdefault(tuple(re.findall(r"#include .*", source.text)), source.text)
    headers = sorted(file for file in ROOT.glob("kernels/**/*") if file.suffix in (".cuh", ".h"))
    everything = "".join(f'#include "{file.relative_to(ROOT)}"\n' for file in headers)
    folder.mkdir(parents=True, exist_ok=True)
    files = []
    for number, text in enumerate([everything, *families.values()]):
        files.append(folder / f"kernel_{number}.cu")
        # The pragma stands for NVRTC's -default-device.
        files[-1].write_text(f"#define __CUDACC_RTC__\n#pragma clang force_cuda_host_device begin\n{text}\n")
    return files


def commands(build_folders: list[Path], toolkit: Path) -> dict[Path, list[str]]:
    """clang-tidy's arguments for each file."""
    found: dict[Path, list[str]] = {}
    for folder in build_folders:
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            file = Path(entry["file"]).resolve()
            if any(file.is_relative_to(ROOT / name) for name in HOST_FOLDERS):
                found.setdefault(file, ["-p", str(folder)])
    for file in [*write_kernel_files(ROOT / "build" / "tidy"), *ROOT.glob("examples/*/*.cu")]:
        found[file] = cuda_flags(toolkit)
    for file in ROOT.glob("examples/*/*.c"):
        found[file] = ["--", "-std=c99", f"-I{ROOT}/include"]
    return found


def tidy(file: Path, arguments: list[str]) -> str:
    """The findings, or "" for a clean file."""
    done = subprocess.run([CLANG_TIDY, "--quiet", file, *arguments], capture_output=True, text=True)
    return "" if done.returncode == 0 else f"{file}:\n{done.stdout}{done.stderr}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("build_folders", nargs="+", type=Path)
    parser.add_argument("--toolkit", type=Path, required=True, help="a CUDA toolkit, for its headers")
    parser.add_argument("--only", default="", metavar="TEXT", help="check only the files with this in their path")
    arguments = parser.parse_args()
    everything = commands(arguments.build_folders, arguments.toolkit)
    files = {file: flags for file, flags in everything.items() if arguments.only in os.path.relpath(file, ROOT)}
    if not files:
        sys.exit("No file was chosen.")
    began = time.monotonic()
    failed = 0
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in filter(None, pool.map(tidy, files, files.values())):
            failed += 1
            print(findings, flush=True)
    print(f"clang-tidy: {len(files) - failed} of {len(files)} files are clean, in {time.monotonic() - began:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
