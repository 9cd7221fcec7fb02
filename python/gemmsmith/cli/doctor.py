"""`gemmsmith doctor`: what was found and what is missing, with the fix."""

import importlib.metadata
import importlib.util
import os
import platform
import runpy
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rich.text import Text

import gemmsmith
from gemmsmith._ffi import native, tools
from gemmsmith.cli import certify, kernel_cache
from gemmsmith.cli.terminal import console, printable
from gemmsmith.plugins import SERVERS, SWITCH

_STYLES = {"ok": "green", "note": "yellow", "missing": "bold red"}
_MARGIN = 20


@dataclass(frozen=True)
class Finding:
    status: str  # a key of _STYLES
    subject: str
    text: str
    fix: str = ""


def run() -> bool:
    """Returns whether GPU calls can work."""
    findings = list(examine())
    output = console()
    for finding in findings:
        paragraphs = [finding.text, f"Fix: {finding.fix}"] if finding.fix else [finding.text]
        lines = [line for paragraph in paragraphs for line in _wrap(paragraph, min(output.width, 100) - _MARGIN)]
        lead = Text.assemble((f"{finding.status:9}", _STYLES[finding.status]), (f"{finding.subject:11}", "bold"))
        output.print(lead + ("\n" + " " * _MARGIN).join(lines))
    missing = list(dict.fromkeys(finding.subject for finding in findings if finding.status == "missing"))
    if not missing:
        output.print("\nReady to run on the GPU.", style="bold green")
    elif "gemmsmith" not in missing:
        output.print(f"\nCalls on the CPU work. For the GPU, see to: {', '.join(missing)}.", style="bold")
    return not missing


def _wrap(text: str, width: int) -> list[str]:
    lines = (printable(line) for line in text.split("\n"))
    wrapper = textwrap.TextWrapper(max(width, 30), break_long_words=False, break_on_hyphens=False)
    return [piece for line in lines for piece in wrapper.wrap(line)]


def examine() -> Iterator[Finding]:
    """Versions, GPUs, cache folders, servers and the variables that are set."""
    try:
        tools.load_without_torch()
        driver = tools.driver_report()
    except (ImportError, OSError, RuntimeError) as error:
        yield Finding("missing", "gemmsmith", str(error), "Install it again with pip.")
        return
    versions = f"Python {platform.python_version()}, tvm-ffi {importlib.metadata.version('apache-tvm-ffi')}"
    yield Finding("ok", "gemmsmith", f"{gemmsmith.__version__} ({versions})")
    yield _pytorch(driver)
    yield _library("driver", driver, f"for CUDA {driver.version}")
    try:
        yield from _gpus()
    except RuntimeError as error:
        yield Finding("missing", "GPU", str(error))
    nvrtc = tools.nvrtc_report()
    yield _library("NVRTC", nvrtc, nvrtc.version)
    yield _cublaslt()
    yield from _cache()
    yield from _servers()
    for name in sorted(os.environ):
        if name.startswith("GEMMSMITH_") or name == "CUDA_VISIBLE_DEVICES":
            yield Finding("note", "setting", f"{name}={os.environ[name]}")


def _library(subject: str, report: tools.LibraryReport, version: str) -> Finding:
    if report.problem:
        return Finding("missing", subject, report.problem, report.fix)
    return Finding("ok", subject, f"{version}, {report.path}")


def _cublaslt() -> Finding:
    path, version, problem, fix = map(os.fsdecode, native.cublaslt_report())
    if problem:
        return Finding("note", "cuBLASLt", f"{problem}. Only the calls that ask for cuBLASLt need it.", fix)
    return Finding("ok", "cuBLASLt", f"{version}, {path}")


def _pytorch(driver: tools.LibraryReport) -> Finding:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return Finding("note", "PyTorch", "Not installed, and `bench` and `quantize` need it.", "pip install torch")
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))  # importing all of it takes seconds
    version, cuda = build["__version__"], build["cuda"]
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < (2, 10) and importlib.util.find_spec("torch_c_dlpack_ext") is None:
        text = f"{version} lacks DLPack's C exchange table, without which FP8 tensors may not reach gemmsmith."
        return Finding("missing", "PyTorch", text, "pip install torch-c-dlpack-ext")
    if cuda is None:
        return Finding("missing", "PyTorch", f"{version} is built without CUDA.", "Install a CUDA build of PyTorch.")
    if driver.path and int(cuda.partition(".")[0]) > int(driver.version.partition(".")[0]):
        text = f"{version} is built for CUDA {cuda}, which is newer than the driver's {driver.version}."
        return Finding("missing", "PyTorch", text, f"Update the driver, or install PyTorch for CUDA {driver.version}.")
    return Finding("ok", "PyTorch", f"{version}, for CUDA {cuda}")


def _gpus() -> Iterator[Finding]:
    override = tools.target_override()
    origin = " (from GEMMSMITH_ARCH)" if override else ""
    gpus = tools.gpus()
    for ordinal, gpu in enumerate(gpus):
        text = f"{gpu.name}: capability {gpu.capability}, {gpu.sms} SMs, target {gpu.target}{origin}"
        text += f", backend {gpu.backend}"
        try:
            tools.kernel_sources(gpu.target, serving_only=True)
        except RuntimeError as error:
            fix = "If the card is not what it reports, set GEMMSMITH_ARCH to its true target, such as sm_90a."
            yield Finding("missing", f"GPU {ordinal}", f"{text}\n{error}", fix)
        else:
            yield Finding("ok", f"GPU {ordinal}", text)
    for candidate in certify.candidates():
        if candidate.obstacle:
            yield Finding("note", f"GPU {candidate.device}", f"The portable kernels serve, since {candidate.obstacle}.")
    if not gpus:
        target = override or kernel_cache.DEFAULT_TARGET
        yield Finding("missing", "GPU", f"None. `gemmsmith warmup` would use the target {target}{origin}.")


def _cache() -> Iterator[Finding]:
    folders = tools.list_cache()
    for folder in folders:
        yield Finding("ok", "cache", kernel_cache.describe(folder))
    if not any(folder.writable for folder in folders):
        text = "No folder can be written, so each process compiles what it does not find."
        yield Finding("note", "cache", text, kernel_cache.CHOOSE_A_FOLDER)


def _servers() -> Iterator[Finding]:
    for package, server in SERVERS.items():
        try:
            version = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
        if obstacle := _plugin_obstacle(package):
            yield Finding("note", server, f"{version} keeps its own kernels: {obstacle}.")
        else:
            text = f"{version} fits the plug-in. `gemmsmith dropin -- COMMAND` or {SWITCH}=1 turns it on."
            yield Finding("ok", server, text)


def _plugin_obstacle(package: str) -> str:
    """Asks in another process, since importing a server prints, takes seconds and may crash."""
    command = [sys.executable, "-m", "gemmsmith.plugins", package]
    answer = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if answer.returncode != 0:
        last_line = answer.stderr.strip().rpartition("\n")[2]
        return f"it cannot be imported ({last_line or answer.returncode})"
    return answer.stdout.splitlines()[-1]
