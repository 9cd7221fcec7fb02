"""What the plug-ins share: when they act, and how they report it."""

import collections
import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from gemmsmith.plugins import DROPIN_FOLDER, SWITCH

_TUNED_CAPABILITY = (9, 0)
VLLM_LOGGER = "vllm.gemmsmith"  # below vLLM's own logger, whose handler and level it then has
OTHER_FORMAT = "not in a format that the plug-in takes"


def is_enabled() -> bool:
    return os.environ.get(SWITCH, "") not in ("", "0")


def gpu_refusal(capability: Sequence[int] | None) -> str | None:
    """Why a GPU of this compute capability is better served by the server's own kernels. None if it is not."""
    if capability is None:
        return "there is no CUDA GPU"
    if tuple(capability) != _TUNED_CAPABILITY:
        return f"gemmsmith has no tuned kernels for compute capability {capability[0]}.{capability[1]}"
    if os.environ.get("GEMMSMITH_BACKEND"):
        return "GEMMSMITH_BACKEND names the portable kernels"
    return None


def is_dropin_first() -> bool:
    """Whether `import deep_gemm` gives ours."""
    spec = importlib.util.find_spec("deep_gemm")
    return spec is not None and spec.origin is not None and Path(spec.origin).is_relative_to(DROPIN_FOLDER)


def hide_dropin() -> None:
    """Has this process and its children find the `deep_gemm` that it would find without `gemmsmith dropin`, if any.

    It is for GPUs on which the server's own DeepGEMM has native kernels and ours are portable.
    """
    sys.path[:] = _without_dropin(sys.path)
    if "PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.pathsep.join(_without_dropin(os.environ["PYTHONPATH"].split(os.pathsep)))
    sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "__name__", "") != "DropinFinder"]


def _without_dropin(folders: Sequence[str]) -> list[str]:
    return [folder for folder in folders if Path(folder).absolute() != DROPIN_FOLDER]


def moved_hooks(hooks: Mapping[str, Sequence[str]]) -> str | None:
    """Says which of a server's names are not as the plug-in expects. None if all are.

    Args:
        hooks: For each name, as "package.module:Class.member", parameters that it must have if it is a callable.
    """
    for name, parameters in hooks.items():
        try:
            found = pkgutil.resolve_name(name)
        except Exception as error:  # importing a part of a server can raise anything
            return f"{name} cannot be found ({type(error).__name__}: {error})"
        if parameters and (missing := [key for key in parameters if key not in inspect.signature(found).parameters]):
            return f"{name} has no parameter {missing[0]}"
    return None


class Summary:
    """Counts the layers that a plug-in took, and those that it left, for the line that it logs at start-up."""

    def __init__(self) -> None:
        self._counts: collections.Counter[tuple[str, str | None]] = collections.Counter()

    def add(self, kind: str, refusal: str | None) -> None:
        """`kind` is "linear" or "expert". `refusal` says why the server keeps the layer, or is None."""
        self._counts[kind, refusal] += 1

    def line(self, server: str) -> str:
        taken = [_layers(count, kind) for (kind, refusal), count in self._counts.items() if refusal is None]
        left = [f"{_layers(count, kind)} ({refusal})" for (kind, refusal), count in self._counts.items() if refusal]
        line = f"gemmsmith runs {' and '.join(taken) or 'no layer'}."
        return f"{line} {server} keeps {'; '.join(left)}." if left else line


def _layers(count: int, kind: str) -> str:
    return f"{count} {kind} layer{'' if count == 1 else 's'}"
