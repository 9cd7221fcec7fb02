"""Runs clang-tidy on all C, C++ and CUDA code, on all cores. `make lint` calls it.

    python tools/tidy.py BUILD_FOLDER... --toolkit FOLDER [--only TEXT]

Host code takes its flags from the build folders. Kernels and examples are in no build, so their flags are here.

Nearly all of a file's time goes on the headers that it includes, so the files of a folder are joined and checked as
one. A file that is blamed for anything there, be it only a name that another file also uses, is checked again without
the others. Only what is found in a file on its own is reported.
"""

import argparse
import bisect
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from gemmsmith._ffi import tools

ROOT = Path(__file__).resolve().parent.parent
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
HOST_FOLDERS = ("src", "tests")
TARGET = "sm_90a"
WORK = ROOT / "build" / "tidy"  # inside the tree, where .clang-tidy applies
# Any #undef makes readability-duplicate-include forget the includes before it.
SEPARATOR = "#undef GEMMSMITH_NEXT_FILE\n"


class Job(NamedTuple):
    files: list[Path]
    arguments: tuple[str, ...]


def cuda_flags(toolkit: Path) -> list[str]:
    language = ["-x", "cuda", "-std=c++20", "--cuda-device-only", f"--cuda-gpu-arch={TARGET}"]
    headers = [f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", f"-I{ROOT}", f"-I{ROOT}/include"]
    # Device code indexes its tiles in 32 bits on purpose, and clang-tidy takes any two `asm` statements for equal.
    checks = "--checks=-bugprone-implicit-widening-of-multiplication-result,-bugprone-branch-clone"
    version = ["-D__CUDACC_VER_MAJOR__=13", "-D__CUDACC_VER_MINOR__=0"]  # which NVRTC defines and clang does not
    return [checks, "--", *language, *version, *headers, "-Wno-unknown-cuda-version"]


def write_kernel_files(folder: Path) -> list[Path]:
    """One file with every device header, and a real kernel of each family, so that the templates are instantiated."""
    tools.load_without_torch()
    families: dict[tuple[str, ...], str] = {}
    for source in tools.kernel_sources(TARGET, serving_only=False):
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


def host_flags(command: str) -> list[str]:
    """A compiler's command without the files that it names. One is a precompiled header, which clang cannot read."""
    flags = []
    words = iter(shlex.split(command)[1:])
    for word in words:
        if word in ("-o", "-c", "-include"):
            next(words)
        else:
            flags.append(word)
    return flags


def commands(build_folders: list[Path], toolkit: Path) -> dict[Path, list[str]]:
    """clang-tidy's arguments for each file."""
    found: dict[Path, list[str]] = {}
    for folder in build_folders:
        for entry in json.loads((folder / "compile_commands.json").read_text()):
            file = Path(entry["file"]).resolve()
            if any(file.is_relative_to(ROOT / name) for name in HOST_FOLDERS):
                found.setdefault(file, ["--", *host_flags(entry["command"]), f"-iquote{file.parent}"])
    for file in [*write_kernel_files(WORK), *ROOT.glob("examples/*/*.cu")]:
        found[file] = cuda_flags(toolkit)
    for file in ROOT.glob("examples/*/*.c"):
        found[file] = ["--", "-std=c99", f"-I{ROOT}/include"]
    return found


def jobs_for(files: dict[Path, list[str]]) -> list[Job]:
    """Host files with the same flags go together. The largest jobs come first, so that the cores finish together."""
    groups: dict[tuple[Path | None, tuple[str, ...]], list[Path]] = {}
    for file, arguments in files.items():
        groups.setdefault((None if file.suffix == ".cpp" else file, tuple(arguments)), []).append(file)
    return sorted((Job(group, arguments) for (_, arguments), group in groups.items()), key=lambda job: -len(job.files))


def tidy(file: Path, arguments: tuple[str, ...]) -> str:
    """The findings, or "" for a clean file."""
    done = subprocess.run([CLANG_TIDY, "--quiet", file, *arguments], capture_output=True, text=True)
    return "" if done.returncode == 0 else f"{file}:\n{done.stdout}{done.stderr}"


def suspects(job: Job) -> list[Path]:
    """The files that are blamed when all are checked as one. A finding in a header could come from any of them."""
    texts = [file.read_text() + "\n" + SEPARATOR for file in job.files]
    last_lines = list(itertools.accumulate(text.count("\n") for text in texts))
    with tempfile.NamedTemporaryFile("w", dir=WORK, suffix=".cpp") as joined:
        joined.write("".join(texts))
        joined.flush()
        findings = tidy(Path(joined.name), (*job.arguments, "-ferror-limit=0"))
    lines = re.findall(rf"^{re.escape(joined.name)}:(\d+):\d+: error", findings, re.MULTILINE)
    blamed = sorted({job.files[bisect.bisect_left(last_lines, int(line))] for line in lines})
    return blamed or (job.files if findings else [])


def findings_of(job: Job) -> list[str]:
    """One text for each file that is not clean."""
    if len(job.files) == 1:
        return list(filter(None, [tidy(job.files[0], job.arguments)]))
    blamed = suspects(job)
    if not blamed:
        return []
    # The rest are checked again too, since code that does not compile can hide their findings.
    rest = [file for file in job.files if file not in blamed]
    parts = [blamed, rest] if rest else [[file] for file in blamed]
    return [text for part in parts for text in findings_of(job._replace(files=part))]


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
        for findings in itertools.chain.from_iterable(pool.map(findings_of, jobs_for(files))):
            failed += 1
            print(findings, flush=True)
    print(f"clang-tidy: {len(files) - failed} of {len(files)} files are clean, in {time.monotonic() - began:.0f} s")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
