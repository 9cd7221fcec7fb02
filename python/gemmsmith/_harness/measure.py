"""Checks a case, times it and its baselines, and finds the least time that the device allows."""

from dataclasses import dataclass

import torch

from gemmsmith._harness.cases import PEAK_CASES, Baseline, Case
from gemmsmith._harness.timing import Call, Operands, Stopwatch, median_times, record, rotating_copies

OURS = "gemmsmith"


@dataclass
class Outcome:
    """What became of one contender. Only a right result has a time."""

    status: str  # "ok", "wrong" or "refused"
    time_us: float | None = None
    error: float | None = None
    reason: str | None = None  # for a refusal


def measure(case: Case) -> dict[str, Outcome]:
    """The outcome of `OURS`, and of each baseline under its name."""
    ours = _check(case, case.call)
    if ours.status != "ok":
        return {OURS: ours}
    copies = case.copies(case.operands)
    outcomes, stopwatches = _record_baselines(case, copies)
    outcomes = {OURS: ours, **outcomes}
    for name, time_us in median_times({OURS: record(case.call, copies), **stopwatches}).items():
        outcomes[name].time_us = time_us
    return outcomes


class Ceilings:
    """What the device reaches on its vendor's code, measured when first asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.bytes_per_us = _bandwidth(device)
        self.flops_per_us: dict[str, float | None] = {}

    def peak(self, arithmetic: str) -> float | None:
        """Operations a microsecond, or None when no baseline can do this arithmetic here."""
        if arithmetic not in self.flops_per_us:
            case = PEAK_CASES[arithmetic](self._device)
            copies = rotating_copies(case.operands)
            times = median_times(_record_baselines(case, copies)[1])
            self.flops_per_us[arithmetic] = case.flops / min(times.values()) if times else None
        return self.flops_per_us[arithmetic]

    def floor_us(self, case: Case) -> float:
        peak = self.peak(case.arithmetic)
        return max(case.bytes / self.bytes_per_us, case.flops / peak if peak else 0.0)


def _check(case: Case, call: Call) -> Outcome:
    (trial,) = rotating_copies(case.operands, 1)
    call(trial)
    error = case.error(trial)
    return Outcome("ok" if error < case.tolerance else "wrong", error=error)


def _try_baseline(case: Case, baseline: Baseline, copies: list[Operands]) -> tuple[Outcome, Stopwatch | None]:
    try:
        outcome = _check(case, baseline.call) if baseline.same_result else Outcome("ok")
        if baseline.operands is not None:
            copies = rotating_copies(baseline.operands)
        return outcome, record(baseline.call, copies) if outcome.status == "ok" else None
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as refusal:  # an older PyTorch lacks some arguments
        return Outcome("refused", reason=str(refusal).strip().partition("\n")[0]), None


def _record_baselines(case: Case, copies: list[Operands]) -> tuple[dict[str, Outcome], dict[str, Stopwatch]]:
    tried = {baseline.name: _try_baseline(case, baseline, copies) for baseline in case.baselines}
    outcomes = {name: outcome for name, (outcome, _) in tried.items()}
    return outcomes, {name: stopwatch for name, (_, stopwatch) in tried.items() if stopwatch}


def _bandwidth(device: torch.device) -> float:
    """Bytes a microsecond: the better of reading a buffer far larger than any cache, and of reading and writing."""
    size = min(1 << 31, torch.cuda.mem_get_info(device)[0] // 8) if device.type == "cuda" else 1 << 27
    source = torch.rand(size // 4, device=device)
    buffers = [{"source": source, "target": torch.empty_like(source)}]
    times = median_times(
        {
            "read": record(lambda o: o["source"].sum(), buffers),
            "both": record(lambda o: torch.abs(o["source"], out=o["target"]), buffers),
        }
    )
    return source.nbytes / min(times["read"], times["both"] / 2)
