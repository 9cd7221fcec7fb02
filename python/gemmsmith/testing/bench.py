"""Timing on the current GPU. PyTorch is imported on first use."""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

__all__ = ["bench", "bench_kineto", "empty_suppress", "suppress_stdout_stderr"]

_FLUSH_BYTES = 256 * 10**6
_LONG_FLUSH_BYTES = 8 * 10**9  # also gives a GPU at its power limit a rest, and the host a lead
_STALL_CYCLES = 2 * 10**7  # about 10 ms
_MATMUL_SIZE = 8192
_NAME_LENGTH = 100
# The profiler drops kernels that seem to lie outside its window, and its clock for the GPU is only near the host's.
_MARGIN_SECONDS = 0.01


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """The mean seconds of a call of `fn`, by CUDA events, after one flush of L2 and the warm-up calls.

    `high_precision` first queues a large GEMM, behind which the host can queue the calls without gaps.
    """
    import torch

    _require_calls("bench", num_tests)
    torch.cuda.synchronize()
    _clear(_FLUSH_BYTES)
    for _ in range(num_warmups):
        fn()
    if high_precision:
        square = torch.zeros(_MATMUL_SIZE, _MATMUL_SIZE, dtype=torch.float32, device="cuda")
        torch.mm(square, square)
    before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    before.record()
    for _ in range(num_tests):
        fn()
    after.record()
    torch.cuda.synchronize()
    return float(before.elapsed_time(after)) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | os.PathLike[str] | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> Any:
    """The mean seconds of a launch of each named kernel of `fn`, by PyTorch's profiler.

    It calls `fn` once, then `num_tests` times to warm the profiler up, then as often to measure. Under
    DG_USE_NVIDIA_TOOLS=1 it calls nothing and gives 1 for each name, since NVIDIA's tools cannot share a GPU with it.

    Args:
        kernel_names: A part of a kernel's name, within its first 100 characters, or a tuple of such parts.
        suppress_kineto_output: Silences all output while the profiler runs.
        trace_path: A file for the measured round's Chrome trace.
        flush_l2: Clears 8 GB of GPU memory before each call.
        with_multiple_kernels: Lets a part match several kernels, whose launches are then averaged together.
        barrier: Is called before each call, behind a stall of about 10 ms, so that all ranks start together.

    Returns:
        A number for a string, or a tuple of them. A part that matches no kernel gets 0.

    Raises:
        AssertionError: A part matches several kernels.
    """
    parts = (kernel_names,) if isinstance(kernel_names, str) else kernel_names
    if not isinstance(parts, tuple | list) or not all(isinstance(part, str) for part in parts):
        raise AssertionError(f"bench_kineto: kernel_names is {kernel_names!r}. Pass a string, or a tuple of them.")
    _require_calls("bench_kineto", num_tests)

    def run_round() -> None:
        import torch

        for _ in range(num_tests):
            if flush_l2:
                _clear(_LONG_FLUSH_BYTES)
            if barrier is not None:
                torch.cuda._sleep(_STALL_CYCLES)
                barrier()
            fn()

    if os.environ.get("DG_USE_NVIDIA_TOOLS", "") not in ("", "0"):
        seconds = [1.0] * len(parts)
    else:
        fn()
        with suppress_stdout_stderr() if suppress_kineto_output else empty_suppress():
            launches = _profile(run_round, trace_path)
        seconds = [_mean_seconds(launches, part, with_multiple_kernels) for part in parts]
    return seconds[0] if isinstance(kernel_names, str) else tuple(seconds)


@contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Silences standard output and standard error, for native code too."""
    sys.stdout.flush()
    sys.stderr.flush()
    with ExitStack() as stack:
        nowhere = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(nowhere.fileno(), descriptor)
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        yield


@contextmanager
def empty_suppress() -> Iterator[None]:
    """Does nothing, in the place of `suppress_stdout_stderr`."""
    yield


def _require_calls(call: str, num_tests: int) -> None:
    if num_tests < 1:
        raise AssertionError(f"{call}: num_tests is {num_tests}. Time at least one call.")


def _clear(byte_count: int) -> None:
    import torch

    torch.zeros(byte_count // 4, dtype=torch.int32, device="cuda")


def _profile(run_round: Callable[[], None], trace_path: str | os.PathLike[str] | None) -> dict[str, list[float]]:
    """The seconds of each launch of each kernel, in the second of two rounds."""
    import torch
    from torch.profiler import ProfilerActivity, profile, schedule

    rounds = schedule(wait=0, warmup=1, active=1, repeat=1)
    with profile(activities=[ProfilerActivity.CUDA], schedule=rounds, acc_events=True) as profiler:
        for _ in range(2):
            time.sleep(_MARGIN_SECONDS)
            run_round()
            torch.cuda.synchronize()
            time.sleep(_MARGIN_SECONDS)
            profiler.step()
    launches: dict[str, list[float]] = {}
    for event in profiler.events():
        if event.device_type.name == "CUDA":
            launches.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e6)
    if trace_path is not None:
        profiler.export_chrome_trace(os.fspath(trace_path))
    return launches


def _mean_seconds(launches: Mapping[str, Sequence[float]], part: str, allows_several: bool) -> float:
    names = [name for name in launches if part in name[:_NAME_LENGTH]]
    if len(names) > 1 and not allows_several:
        raise AssertionError(
            f"bench_kineto: {part!r} matches {len(names)} kernels, {[name[:_NAME_LENGTH] for name in names]}. "
            "Give more of the name, or pass with_multiple_kernels=True."
        )
    return statistics.fmean(seconds for name in names for seconds in launches[name]) if names else 0.0
