"""Lists and forces the planner's candidates, for the sweeps in bench/ and the catalogue's tests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

from gemmsmith._ffi import native, tools


class Candidate(NamedTuple):
    """One way to run a call. `request` describes the call and `fields` the plan, both as `name=value` pairs."""

    request: str
    fields: str
    kernel: tools.KernelSource
    estimated_us: float

    @property
    def kernel_name(self) -> str:
        return self.kernel.name


@contextmanager
def forced(fields: str, *, lists: bool = False) -> Iterator[None]:
    """Runs this thread's GPU GEMMs by the given plan. With `lists`, they record their candidates and launch nothing."""
    native.set_tuning(fields, lists)
    try:
        yield
    finally:
        native.set_tuning("", False)


@contextmanager
def steered(*, fields: Mapping[str, str] | None = None, fusions: Mapping[str, bool] | None = None) -> Iterator[None]:
    """Steers some of a layer's GEMMs: those whose request, as `GEMMSMITH_LOG` prints it, contains a key.

    Args:
        fields: Override those of the planner's choice, as in `{"summed": "split_k=2"}`.
        fusions: Whether to fuse wherever a kernel can, or nowhere. The fusions are "quantising a", "gating a",
            "gating d", "gathering a" and "by slot".
    """
    native.set_steering(dict(fields or {}), dict(fusions or {}))
    try:
        yield
    finally:
        native.set_steering({}, {})


def candidates(call: Callable[[], object], fields: str = "") -> list[Candidate]:
    """The plans for the GPU GEMM that `call` makes, the planner's choice first; or the one that `fields` names."""
    with forced(fields, lists=True):
        call()
        listed = native.listed_candidates()
    return [Candidate(request, plan, tools.KernelSource.of(kernel), us) for request, plan, kernel, us in listed]


def compile_all(plans: Iterable[Candidate]) -> None:
    """Puts the plans' kernels in the cache, on all cores."""
    kernels = {plan.kernel.text: plan.kernel for plan in plans}
    target = tools.gpus()[0].target
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda kernel: kernel.cache(target), kernels.values()))
