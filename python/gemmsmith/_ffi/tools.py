"""What the command line and CI ask of the library. None of it needs a GPU, and failures are RuntimeErrors."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gemmsmith._ffi import native


@dataclass(frozen=True)
class KernelSource:
    """A kernel. Its cubin may be patched after NVRTC, so only the library's own two functions can build it."""

    name: str
    text: str
    compile: Callable[[str], Mapping[str, Any]]  # for a target such as "sm_90a"; see `compile_kernel`
    cache: Callable[[str], None]  # compiles it for a target into the disk cache, unless it is there already

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "KernelSource":
        return cls(**_fields(record))


@dataclass(frozen=True)
class Compilation:
    cubin: bytes
    log: str  # what NVRTC and ptxas said


@dataclass(frozen=True)
class WarmUpProgress:
    total: int
    done: int
    compiled: int  # the rest of `done` were in the cache already
    unsaved: int  # compiled, but no folder could be written


@dataclass(frozen=True)
class CacheFolder:
    path: str
    entries: int
    bytes: int
    writable: bool
    trusted: bool = True  # False for a default folder that is not used, since another user can write to it


@dataclass(frozen=True)
class LibraryReport:
    """One of NVIDIA's libraries. `problem` and `fix` are empty when it can be used."""

    path: str
    version: str
    problem: str
    fix: str


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: str
    sms: int
    target: str
    backend: str = "sm90"  # or such as "portable-sm89"


@dataclass(frozen=True)
class EstimatePart:
    name: str
    time_us: float


@dataclass(frozen=True)
class Contender:
    headline: str
    time_us: float
    limit: str  # the name of its longest part


@dataclass(frozen=True)
class Explanation:
    request: str
    gpu: str
    plan: str  # the winner, in several lines
    plans: int  # that were compared
    parts: list[EstimatePart]  # of the winner's estimate. The first is added to the rest, which overlap
    ranking: list[Contender]  # the best plan of each headline, the winner first


def load_without_torch() -> None:
    """Loads the library seconds sooner, in a process that will never pass it a tensor.

    tvm-ffi imports PyTorch wherever that is installed, and does without when the import fails.
    """
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        native.library()
    finally:
        del sys.modules["torch"]


def explain(
    family: str,
    fp8: bool,
    extents: tuple[int, int, int],
    groups: int,
    expected_m: int,
    gpu: str = "",
    *,
    fp4: bool = False,
) -> Explanation:
    """The plan for a call whose tensors have this M, N and K. With no `gpu`, for the current one or else an H100."""
    fields = _fields(native.explain(family, fp8, fp4, *extents, groups, expected_m, gpu))
    fields["parts"] = [EstimatePart(**_fields(record)) for record in fields["parts"]]
    fields["ranking"] = [Contender(**_fields(record)) for record in fields["ranking"]]
    return Explanation(**fields)


def kernel_sources(target: str, *, serving_only: bool) -> list[KernelSource]:
    return [KernelSource.of(record) for record in native.kernel_sources(serving_only, target)]


def compile_kernel(source: KernelSource, target: str) -> Compilation:
    """Bypasses the cache. It releases the GIL, so threads compile in parallel."""
    record = source.compile(target)
    return Compilation(bytes(record["cubin"]), str(record["log"]))


def warm_up(target: str, on_progress: Callable[[WarmUpProgress], bool]) -> WarmUpProgress:
    """Puts the serving catalogue in the cache, on all cores, until `on_progress` returns False."""
    final = native.warm_up(target, lambda record: on_progress(WarmUpProgress(**_fields(record))))
    return WarmUpProgress(**_fields(final))


def list_cache() -> list[CacheFolder]:
    return [CacheFolder(**_fields(record)) for record in native.list_cache()]


def clear_cache() -> list[CacheFolder]:
    """Returns what was removed from each folder."""
    return [CacheFolder(**_fields(record)) for record in native.clear_cache()]


def driver_report() -> LibraryReport:
    return LibraryReport(**_fields(native.driver_report()))


def nvrtc_report() -> LibraryReport:
    return LibraryReport(**_fields(native.nvrtc_report()))


def gpus() -> list[Gpu]:
    return [Gpu(**_fields(record)) for record in native.gpus()]


def target_override() -> str:
    """GEMMSMITH_ARCH once it has been checked, or "" when it is unset."""
    return str(native.target_override())


def _fields(record: Mapping[str, Any]) -> dict[str, Any]:
    return {str(name): os.fsdecode(value) if isinstance(value, bytes) else value for name, value in record.items()}
