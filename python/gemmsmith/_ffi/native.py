"""The functions that src/api/python exports: `native.NAME(...)` calls the one exported as NAME.

The library is loaded on first use, because importing tvm-ffi imports PyTorch.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LIBRARY = Path(__file__).parents[1] / "libgemmsmith_python.so"
# Where NVIDIA's pip packages keep their libraries, for CUDA 13 and for CUDA 12.
_NVRTC_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")
_CUBLASLT_FOLDERS = ("nvidia/cu13/lib", "nvidia/cublas/lib")


@contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """Has `torch.cuda.is_available()` ask NVML. Asking CUDA would leave forked children unable to use the GPU."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    if name in os.environ:
        yield
        return
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name, None)


def _installed(folders: tuple[str, ...]) -> list[Path]:
    candidates = (Path(root, folder).absolute() for root in sys.path for folder in folders)
    return [folder for folder in candidates if os.access(folder, os.R_OK)]


@functools.cache
def library() -> Any:
    """The loaded tvm-ffi module."""
    if not _LIBRARY.exists():
        raise ImportError(
            f"gemmsmith: {_LIBRARY} is missing. Install the package with pip, or build it in place with "
            "`cmake -B build/python -DGEMMSMITH_PYTHON=ON && cmake --build build/python`."
        )
    with _without_starting_cuda():
        import tvm_ffi

    torch = sys.modules.get("torch")  # which the command line may have kept tvm-ffi from importing
    tvm_ffi.register_error("gemmsmith.OutOfMemoryError", RuntimeError if torch is None else torch.OutOfMemoryError)
    module = tvm_ffi.load_module(_LIBRARY)
    for folder in _installed(_NVRTC_FOLDERS):
        module.add_nvrtc_folder(os.fsencode(folder))
    for folder in _installed(_CUBLASLT_FOLDERS):
        module.add_cublaslt_folder(os.fsencode(folder))
    return module


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)
    function: Callable[..., Any] = library().get_function(name)
    globals()[name] = function  # later look-ups do not come here
    return function
