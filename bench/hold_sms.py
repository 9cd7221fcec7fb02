"""Keeps some SMs busy, as a communication kernel would, for bench/robustness.py."""

import contextlib
import time
from collections.abc import Iterator

import torch
import triton
import triton.language as tl

NANOSECONDS = 60_000_000


@triton.jit
def _spin(nanoseconds):
    end = tl.extra.cuda.globaltimer() + nanoseconds
    while tl.extra.cuda.globaltimer() < end:
        pass


@contextlib.contextmanager
def holding_sms(count: int) -> Iterator[None]:
    """A CTA of 32 warps leaves too few registers for a large GEMM's. Raises if they end before the body does."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        _spin[(count,)](NANOSECONDS, num_warps=32)
    time.sleep(0.002)  # so that they have started
    yield
    if stream.query():
        raise RuntimeError("the SMs were free before the timing had ended")
    stream.synchronize()
