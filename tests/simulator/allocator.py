"""A framework's allocator for the simulated GPU. Without one, a GEMM does without its optional workspace."""

import contextlib
import ctypes

import simulator
import torch
import tvm_ffi

_ALIGNMENT = 256
_Address = ctypes.c_uint64
_live = {}  # by the address of each DLManagedTensorVersioned: that, and its memory


@ctypes.CFUNCTYPE(None, _Address)
def _release(address):
    simulator.driver.simulator_remove_memory(_live.pop(address)[1].data_ptr())


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Address), ctypes.POINTER(_Address), ctypes.c_void_p, ctypes.c_void_p)
def _allocate(prototype, result, _error_context, _set_error):
    """A DLTensor's fourth word points to its shape. In the result, the library reads only the deleter and the data."""
    size = ctypes.c_int64.from_address(prototype[3]).value
    poison = torch.full((size + _ALIGNMENT,), 0xFF, dtype=torch.uint8)
    memory = poison[-poison.data_ptr() % _ALIGNMENT :][:size]
    simulator.driver.simulator_add_memory(memory.data_ptr(), size)
    managed = (_Address * 10)(0, 0, ctypes.cast(_release, ctypes.c_void_p).value, 0, memory.data_ptr())
    result[0] = ctypes.addressof(managed)
    _live[result[0]] = managed, memory
    return 0


@contextlib.contextmanager
def framework_allocator():
    set_allocator = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi()).TVMFFIEnvSetDLPackManagedTensorAllocator
    set_allocator(_allocate, 0, None)
    try:
        yield
    finally:
        set_allocator(None, 0, None)
