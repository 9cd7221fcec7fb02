"""`gemmsmith selftest`: runs the checks, and prints a report that can be pasted into a bug tracker."""

import os
import re
import time
from collections import Counter
from pathlib import Path

import torch

from gemmsmith._harness import checks
from gemmsmith._harness.checks.common import NotApplicableError
from gemmsmith.cli import certify, doctor
from gemmsmith.cli.terminal import console, printable


def run() -> bool:
    """Returns whether no check failed."""
    start = time.monotonic()
    for finding in doctor.examine():
        _print(f"{finding.subject:11}{' '.join(finding.text.splitlines())}")
    are_native_kernels_right = not torch.cuda.is_available() or certify.afresh(_print)
    if torch.cuda.is_available():
        device = torch.device("cuda", 0)
        _print("\nChecking GPU 0.\n")
    else:
        device = torch.device("cpu")
        _print("\nNo GPU that PyTorch can use, so the CPU backend is checked. `gemmsmith doctor` says why.\n")

    selection = checks.every_check()
    width = max(len(check.name) for check in selection)
    verdicts: Counter[str] = Counter()
    is_lost = False
    for check in selection:
        verdict, detail = ("not run", "the CUDA context is lost") if is_lost else _judge(check, device)
        _print(f"{verdict:9}{check.name:{width}}  {detail}")
        verdicts[verdict] += 1
        if verdict == "FAILED":
            is_lost = not _still_works(device)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
    _print(f"\n{totals}, in {time.monotonic() - start:.0f} s")
    return are_native_kernels_right and not verdicts["FAILED"]


def _judge(check: checks.Check, device: torch.device) -> tuple[str, str]:
    """The verdict, and the reason for it."""
    try:
        error, limit = check.run(device)
    except NotApplicableError as reason:
        return "skipped", str(reason)
    except Exception as failure:
        first_line = str(failure).strip().partition("\n")[0]  # PyTorch appends advice and a backtrace
        return "FAILED", f"{type(failure).__name__}: {first_line}"
    return "ok" if error <= limit else "FAILED", f"error {error:.1e}, limit {limit:g}"


def _still_works(device: torch.device) -> bool:
    """After a fault in a kernel, every CUDA call of the process fails."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _print(text: str) -> None:
    """Writes the home folder as `~`, since its name is usually the user's."""
    home = Path(os.path.expanduser("~"))  # noqa: PTH111, as Path.home() raises for a user who has none
    for spelling in sorted({str(home), str(home.resolve())} - {"/"}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(spelling)}(?![\w-])", "~", text)
    console().print("\n".join(map(printable, text.split("\n"))))
