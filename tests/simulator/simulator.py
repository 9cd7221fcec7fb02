"""Runs gemmsmith's GPU kernels on the CPU. Import it before anything starts CUDA.

    with simulator.gpu("sm_90a", seed=1):
        gemmsmith.fp8_gemm_nt(a, b, d)  # CPU tensors

Inside the block, the library takes every CPU tensor for one on that GPU. A fault is a RuntimeError from the call.
"""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

from gemmsmith._ffi import native

ROOT = Path(native.__file__).parents[3]
BUILD = Path(os.environ.get("SIMULATOR_BUILD", ROOT / "build" / "simulator"))
SMS = int(os.environ.get("SIMULATOR_SMS", "8"))
SEED = int(os.environ.get("SIMULATOR_SEED", "0"))
CHECKS_RACES = os.environ.get("SIMULATOR_RACES") != "0"
# The simulated machine has one GPU for each target, with this much shared memory for a CTA.
TARGETS = {"sm_90a": 232448, "sm_80": 166912, "sm_89": 101376, "sm_100a": 232448, "sm_103a": 232448, "sm_120a": 101376}


def _find_nvrtc():
    """The real one: in the folder that GEMMSMITH_NVRTC names, or else from pip."""
    chosen = os.environ.get("GEMMSMITH_NVRTC")
    folders = [Path(chosen)] if chosen else native._installed(native._NVRTC_FOLDERS)
    found = [path for folder in folders for path in folder.glob("libnvrtc.so.*")]
    if not found:
        raise ImportError(f"The simulator found no libnvrtc.so in {folders}. Set GEMMSMITH_NVRTC to its folder.")
    return found[0]


NVRTC = _find_nvrtc()

_Editor = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_DL_CUDA = 2
_selected = []  # the arguments of simulator_select for each block that is open

# The loader gives the library this one when it asks for the driver by name.
driver = ctypes.CDLL(BUILD / "libcuda.so.1")
driver.simulator_select.argtypes = [ctypes.c_int, ctypes.c_uint64, ctypes.c_bool, _Editor]
driver.simulator_add_memory.argtypes = [ctypes.c_void_p, ctypes.c_uint64]
driver.simulator_remove_memory.argtypes = [ctypes.c_void_p]


@contextlib.contextmanager
def gpu(
    target: str = "sm_90a",
    *,
    seed: int = SEED,
    checks_races: bool = CHECKS_RACES,
    edit: Callable[[str], str] | None = None,
) -> Iterator[None]:
    """`edit` changes each kernel's PTX as it is launched."""
    edited = []  # keeps the text alive

    def edit_bytes(ptx):
        edited[:] = [ctypes.create_string_buffer(edit(ptx.decode()).encode())]
        return ctypes.addressof(edited[0])

    _selected.append((list(TARGETS).index(target), seed, checks_races, _Editor(edit_bytes) if edit else _Editor()))
    driver.simulator_select(*_selected[-1])
    try:
        yield
    finally:
        _selected.pop()
        if _selected:
            driver.simulator_select(*_selected[-1])


@contextlib.contextmanager
def in_device_memory(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Lets kernels touch each tensor from its first element to its last, and nothing else but workspaces."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for tensor in tensors:
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        driver.simulator_add_memory(tensor.data_ptr(), (last + 1) * tensor.itemsize)
    try:
        yield
    finally:
        for tensor in tensors:
            driver.simulator_remove_memory(tensor.data_ptr())


def tolerate_racy_reads(file: str, text: str) -> None:
    """For a line of a kernel that reads on purpose what it will not use. `text` must be in that line alone."""
    lines = (ROOT / file).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if text in line)
    driver.simulator_tolerate_racy_reads(f"{file}:{number}".encode())


def files_run() -> set[str]:
    """The source files of all instructions that have run so far."""
    files = set()
    driver.simulator_list_files(ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda path: files.add(path.decode())))
    return files


def _on_gpu(tensor):
    """The same memory, described as the selected GPU's. In a DLTensor the device follows the address."""
    import tvm_ffi

    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    open_capsule = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = open_capsule(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int * 2).from_address(address + 8)[:] = _DL_CUDA, _selected[-1][0]
    return tvm_ffi.from_dlpack(capsule)


def _export(name):
    """Takes the place of `native.__getattr__`."""
    if name.startswith("_"):
        raise AttributeError(name)
    function = native.library().get_function(name)

    def call(*arguments):
        if not _selected:
            return function(*arguments)
        with in_device_memory(each for each in arguments if isinstance(each, torch.Tensor)):
            return function(*(_on_gpu(each) if isinstance(each, torch.Tensor) else each for each in arguments))

    setattr(native, name, call)
    return call


def _start():
    for target, shared_bytes in TARGETS.items():
        driver.simulator_add_gpu(int(target[3:].rstrip("a")), SMS, shared_bytes)
    compiler = BUILD / "libnvrtc_to_ptx.so"
    for builtins in NVRTC.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(builtins)
    ctypes.CDLL(compiler).simulator_use_nvrtc(ctypes.c_void_p(ctypes.CDLL(NVRTC)._handle))
    # PTX must never be found where a real GPU looks for cubins.
    os.environ.update(GEMMSMITH_NVRTC=str(compiler), GEMMSMITH_CACHE_DIR=str(BUILD / "kernels"))
    native.__getattr__ = _export
    with warnings.catch_warnings():  # PyTorch finds this driver too, and rightly sees no GPU that it can use
        warnings.filterwarnings("ignore", "CUDA initialization")
        native.library()


_start()
# With a tile of 8 or 24 rows, it also copies the first rows of the next stage.
tolerate_racy_reads("kernels/sm90/gemm/fp4_folding_loop.cuh", "ptx::load_matrices(words[round]")
