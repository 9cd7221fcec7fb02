"""Lists and forces the planner's candidates, for the sweeps in bench/ and the catalogue's tests."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith._ffi import native, tools


class Candidate(NamedTuple):
    """One way to run a call. `request` describes the call and `fields` the plan, both as `name=value` pairs."""

    request: str
    fields: str
    kernel_name: str
    kernel_source: str
    estimated_us: float


@contextmanager
def _steered(fields: str, lists: bool) -> Iterator[None]:
    native.set_tuning(fields, lists)
    try:
        yield
    finally:
        native.set_tuning("", False)


def candidates(call: Callable[[], object], fields: str = "") -> list[Candidate]:
    """The plans for the GPU product that `call` makes, the planner's choice first; or the one that `fields` names."""
    with _steered(fields, lists=True):
        call()
        return [Candidate(*values) for values in native.listed_candidates()]


@contextmanager
def forced(fields: str) -> Iterator[None]:
    """Runs this thread's GPU products by the given plan."""
    with _steered(fields, lists=False):
        yield


def compile_all(plans: Iterable[Candidate]) -> None:
    """Puts the plans' kernels in the cache, on all cores."""
    kernels = {(plan.kernel_name, plan.kernel_source) for plan in plans}
    target = tools.gpus()[0].target
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: native.cache_kernel(*kernel, target), kernels))
