"""Builds a release of the last commit, checks it as its users will get it, and only then puts it in dist/.

    make release
    make release ARGS="--oldest /opt/python3.10/bin/python --newest /opt/python3.13/bin/python"

The one wheel is built from the source distribution. It is installed outside the checkout twice, and the CPU tests run
on each: under the oldest Python with the oldest dependencies that pyproject.toml allows, and under the newest of both.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = Path(sys.executable).with_name("uv")
DESCRIBE = """
import platform, sys, gemmsmith, torch, tvm_ffi
assert gemmsmith.__file__.startswith(sys.prefix), gemmsmith.__file__ + " is not the copy that was installed"
print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, tvm-ffi {tvm_ffi.__version__}")
"""


def run(*command: str | Path, folder: Path | None = None) -> None:
    subprocess.run(command, cwd=folder, check=True)


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def build(work: Path) -> tuple[Path, Path]:
    """The source distribution, and the wheel that is built from it."""
    run("git", "-C", ROOT, "archive", "--output", work / "commit.tar", "HEAD")
    run("tar", "--extract", "--file", work / "commit.tar", f"--one-top-level={work / 'commit'}")
    # Precompiled headers, which every other build has, would hide a missing #include.
    plainly = "--config-setting=cmake.define.GEMMSMITH_PRECOMPILE=OFF"
    run(UV, "build", "--python", sys.executable, plainly, "--out-dir", work / "built", work / "commit")
    return only(work / "built", "*.tar.gz"), only(work / "built", "*.whl")


def tagged(wheel: Path, work: Path) -> Path:
    """The wheel with the oldest manylinux tag that its symbols allow. tvm-ffi's library comes with its own package."""
    repair = ["auditwheel", "repair", "--exclude", "libtvm_ffi.so", "--wheel-dir", work / "tagged", wheel]
    run(UV, "tool", "run", "--python", sys.executable, "--with", "patchelf", *repair)
    return only(work / "tagged", "*.whl")


def system_needs(wheel: Path, work: Path) -> str:
    """The newest version of each system library that a symbol of the wheel asks for."""
    with zipfile.ZipFile(wheel) as archive:
        libraries = [archive.extract(name, work / "unpacked") for name in archive.namelist() if name.endswith(".so")]
    symbols = output_of("readelf", "--version-info", "--wide", *libraries)

    def newest(prefix: str) -> str:
        versions = re.findall(rf"\b{prefix}_([\d.]+)", symbols)
        return max(versions, key=lambda version: [int(part) for part in version.split(".")])

    return f"glibc {newest('GLIBC')} and a libstdc++ with GLIBCXX_{newest('GLIBCXX')}"


def check(wheel: Path, sdist: Path, interpreter: str, work: Path, *, oldest: bool) -> tuple[str, bool]:
    """What the wheel was tested with, and whether it passed."""
    tree, python = work / "tree", work / "venv" / "bin" / "python"
    tree.mkdir(parents=True)
    run("tar", "--extract", "--file", sdist, "--directory", tree, "--strip-components=1")
    shutil.rmtree(tree / "python")  # so that the tests can find no other copy
    run(UV, "venv", "--quiet", "--python", interpreter, work / "venv")
    install = [UV, "pip", "install", "--quiet", "--python", python]
    if oldest:
        run(*install, "--resolution", "lowest-direct", "--requirements", tree / "pyproject.toml")
    # The examples' packages would bring newer dependencies with them.
    run(*install, f"{wheel}[test]" if oldest else f"{wheel}[test,examples]")

    setting = output_of(python, "-c", DESCRIBE)
    print(f"==> {setting}", flush=True)
    environment = os.environ | {"GEMMSMITH_CACHE_DIR": str(work / "kernels")}
    tests = subprocess.run([python, "-m", "pytest", "-q", "-m", "not gpu"], cwd=tree, env=environment)
    return setting, tests.returncode == 0


def release(oldest: str, newest: str, work: Path) -> bool:
    for interpreter in (oldest, newest):  # fails now, and not after the build
        run(UV, "venv", "--quiet", "--clear", "--python", interpreter, work / "trial")
    sdist, wheel = build(work)
    wheel = tagged(wheel, work)
    results = [
        check(wheel, sdist, oldest, work / "oldest", oldest=True),
        check(wheel, sdist, newest, work / "newest", oldest=False),
    ]
    print(f"\n{wheel.name} needs {system_needs(wheel, work)}.")
    tag = wheel.stem.split("-", 2)[2]
    if tag not in (ROOT / "docs" / "internals" / "releasing.md").read_text():
        print(f"Before you publish it, state that in docs/internals/releasing.md, which does not list {tag}.")
    for setting, passed in results:
        print(f"{'Passed' if passed else 'FAILED'} under {setting}.")
    if not all(passed for _, passed in results):
        return False
    (ROOT / "dist").mkdir(exist_ok=True)
    for file in (sdist, wheel):
        print(shutil.copy(file, ROOT / "dist"))
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--oldest", default="3.10", metavar="PYTHON", help="an interpreter, or a version for uv to find"
    )
    parser.add_argument("--newest", default="3.13", metavar="PYTHON", help="the same")
    arguments = parser.parse_args()
    if output_of("git", "-C", ROOT, "status", "--porcelain", "--untracked-files=no"):
        sys.exit("A release is made from the last commit. Commit or stash your changes first.")
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory(prefix="gemmsmith-release-") as work:
        try:
            return 0 if release(arguments.oldest, arguments.newest, Path(work)) else 1
        except subprocess.CalledProcessError as error:
            sys.exit(f"This failed: {' '.join(map(str, error.cmd))}")


if __name__ == "__main__":
    sys.exit(main())
