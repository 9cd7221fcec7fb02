"""`bench_kineto` with the arguments that it had in version 1."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith import testing


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    barrier_comm_profiling: bool = False,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
) -> Any:
    """`testing.bench_kineto`. With `barrier_comm_profiling`, all ranks meet on their GPUs before each call."""
    barrier = _meet_on_gpus if barrier_comm_profiling else None
    return testing.bench_kineto(
        fn, kernel_names, num_tests, suppress_kineto_output, trace_path, flush_l2, with_multiple_kernels, barrier
    )


def _meet_on_gpus() -> None:
    torch.distributed.all_reduce(torch.zeros(1, device="cuda"))
