"""The compile-only mode of SGLang's fork, in which a server warms up on uninitialised tensors."""

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import check_integer

_mode = 0


def get_compile_mode() -> int:
    """1 while calls only compile, and 0 otherwise."""
    return _mode


def set_compile_mode(mode: int) -> None:
    """In mode 1, a call on the GPU from any thread loads its kernels and launches nothing. Mode 0 is the default."""
    global _mode
    check_integer("set_compile_mode", "mode", mode)
    if mode not in (0, 1):
        raise RuntimeError(f"set_compile_mode: mode is {mode}. Pass 1 to compile only, or 0 to run kernels.")
    native.set_compiles_only(bool(mode))
    _mode = int(mode)
