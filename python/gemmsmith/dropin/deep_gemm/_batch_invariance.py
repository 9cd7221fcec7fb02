"""Turns deterministic mode on for a server that promises batch invariance.

In DeepGEMM's FP8 GEMMs a row's bits never depend on M, so vLLM and SGLang assume that without asking for it.
"""

import os
import sys

import gemmsmith
from gemmsmith._ffi import native
from gemmsmith._torch import compiler

_VLLM_VARIABLE = b"VLLM_BATCH_INVARIANT"
_SGLANG_VARIABLE = b"SGLANG_ENABLE_DETERMINISTIC_INFERENCE"  # set by --enable-deterministic-inference
_SGLANG_MODULE = "sglang.srt.batch_invariant_ops"
_OFF = (b"", b"0", b"false", b"no", b"n", b"off")
# The dict behind `os.environ`, whose own `get` takes a microsecond to miss.
_VARIABLES: dict[bytes, bytes] = vars(os.environb)["_data"]


def follow_variables() -> None:
    """Runs on import, perhaps before the server is imported, and so reads only the environment."""
    if _is_on(_VLLM_VARIABLE) or _is_on(_SGLANG_VARIABLE):
        native.use_deterministic_algorithms(True)


def follow_servers() -> None:
    """Runs before each GEMM, since a server may be configured after the import. It only turns the mode on."""
    if compiler.is_compiling():
        return
    modules = sys.modules
    if ("vllm" in modules and _is_on(_VLLM_VARIABLE)) or ("sglang" in modules and _sglang_asks()):
        native.use_deterministic_algorithms(True)


def get_deterministic_algorithms() -> bool:
    """Whether deterministic mode is on. SGLang turns it off after its BF16 GEMMs unless this says that it was on."""
    follow_servers()
    return gemmsmith.are_deterministic_algorithms_enabled()


def _sglang_asks() -> bool:
    is_enabled = getattr(sys.modules.get(_SGLANG_MODULE), "is_batch_invariant_mode_enabled", None)
    return (is_enabled is not None and is_enabled()) or _is_on(_SGLANG_VARIABLE)


def _is_on(variable: bytes) -> bool:
    return variable in _VARIABLES and _VARIABLES[variable].strip().lower() not in _OFF
