"""Decides whether a Blackwell GPU may run its own kernels, which have only been simulated.

`trial.py` runs twice, each time in a process of its own: on the portable kernels, and then on the sm100 ones. The
verdict goes into the kernel cache as a certificate (src/launch/certificate.h).
"""

import fcntl
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from gemmsmith._ffi import native, tools
from gemmsmith.cli.terminal import console, printable

# `python -c` searches the current folder for modules first, where a user's own `random.py` may lie.
_WITHOUT_CURRENT_FOLDER = "import sys; sys.path[:] = filter(None, sys.path); "
TRIAL = [
    sys.executable,
    "-c",
    _WITHOUT_CURRENT_FOLDER + "import runpy; runpy.run_module('gemmsmith.cli.trial', run_name='__main__')",
]
PROBE_SECONDS = 20  # for the driver to list its GPUs
_MISSING = 3  # the probe's exit status where a GPU has no verdict
TIME_LIMIT_SECONDS = 600  # for each trial, which may have to compile its kernels on one core
_LONGEST_FINDING = 300

Report = Callable[[str], None]


@dataclass(frozen=True)
class Candidate:
    """A GPU that could run the sm100 kernels."""

    device: int
    name: str  # of its certificate
    exists: bool  # that certificate
    obstacle: str  # why it runs the portable kernels, or ""


@dataclass
class _Outcome:
    """What a trial printed: each of its lines is a JSON object that sets some of these fields."""

    step: str = "start-up"
    problem: str = ""
    out_of_memory: bool = False
    times: dict[str, float] = field(default_factory=dict)  # in microseconds. They come last


def candidates() -> list[Candidate]:
    return [Candidate(**{str(key): value for key, value in record.items()}) for record in native.certificates()]


def afresh(report: Report) -> bool:
    """For `selftest`. Returns False if the sm100 kernels gave a wrong result, faulted or hung."""
    verdicts = [_certify(gpu.device, report) for gpu in _one_of_each_kind()]
    return all(verdicts)


def where_missing() -> None:
    """For `warmup` and `dropin`. Standard output may be a pipe to another program, so this prints on standard error."""
    if not _missing():
        return
    # With nowhere to keep the verdict, it would be of no use.
    if folder := next((Path(folder.path) for folder in tools.list_cache() if folder.writable), None):
        with _alone_in(folder):
            for gpu in _missing():
                _certify(gpu.device, console(stderr=True).print)


def where_missing_in_new_process() -> None:
    """For a process that is about to become another program, and so must not start CUDA."""

    def run(*, probes: bool) -> int:
        code = f"{_WITHOUT_CURRENT_FOLDER}import {__name__}; {__name__}._main(probes={probes})"
        timeout = PROBE_SECONDS if probes else None
        return subprocess.run(
            [sys.executable, "-c", code], stdin=subprocess.DEVNULL, timeout=timeout, check=False
        ).returncode

    with suppress(subprocess.TimeoutExpired):
        if run(probes=True) == _MISSING:
            run(probes=False)


def _main(*, probes: bool) -> None:
    with suppress(ImportError, OSError, RuntimeError, KeyboardInterrupt):  # the program will meet the same, and say so
        tools.load_without_torch()
        if not probes:
            where_missing()
        elif _missing():
            sys.exit(_MISSING)


def _missing() -> list[Candidate]:
    return [gpu for gpu in _one_of_each_kind() if gpu.obstacle and not gpu.exists]


def _one_of_each_kind() -> list[Candidate]:
    """The first of the GPUs that share each certificate."""
    return list({gpu.name: gpu for gpu in reversed(candidates())}.values())


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Ranks that start together would otherwise each run a trial, and disturb one another's times."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _certify(device: int, report: Report) -> bool:
    report(f"Checking Blackwell's own kernels on GPU {device}. That may take a few minutes.")
    portable = _run_trial(device, "portable")
    own = portable if portable.problem else _run_trial(device, "sm100")
    # Neither of these says anything about the sm100 kernels.
    if portable.problem or own.out_of_memory:
        report(f"The check could not be made, so nothing changes: {own.problem}.")
        return True

    if own.problem:
        passed, finding = False, f"the sm100 kernels fail here: {own.problem}"
    else:
        report(f"  {'microseconds':36}{'sm100':>10}{'portable':>10}")
        for name, time in own.times.items():
            report(f"  {name:36}{time:10.1f}{portable.times[name]:10.1f}")
        speed = statistics.geometric_mean(portable.times[name] / time for name, time in own.times.items())
        passed, finding = speed > 1, f"the sm100 kernels are right, at {speed:.2f} times the portable ones' speed"
    if native.write_certificate(device, passed, finding):
        report(f"The {'sm100' if passed else 'portable'} kernels serve this GPU from now on: {finding}.")
    else:
        report(f"Nothing changes, since no cache folder can be written, though {finding}.")
    return not own.problem


def _run_trial(device: int, backend: str) -> _Outcome:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    variables = {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[device] if visible else str(device),
        "GEMMSMITH_BACKEND": backend,
        "GEMMSMITH_WATCHDOG": "1",  # a kernel that hangs then traps, which frees the GPU
    }
    try:
        result = subprocess.run(
            TRIAL,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TIME_LIMIT_SECONDS,
            check=False,
        )
        output, complaint = result.stdout, result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"the process ended with status {result.returncode}. {complaint}" if result.returncode else ""
    except subprocess.TimeoutExpired as expired:
        output, ending = expired.stdout or b"", f"no answer in {TIME_LIMIT_SECONDS} s"

    outcome = _Outcome()
    for line in output.splitlines():
        with suppress(ValueError, TypeError):  # a library may print too
            vars(outcome).update(json.loads(line))
    if problem := outcome.problem or ending or ("" if outcome.times else "the process ended early"):
        outcome.problem = printable(f"in {outcome.step}, {problem}")[:_LONGEST_FINDING].rstrip(". ")
    return outcome
