"""Runs kernels that are not the library's, through the driver's own functions. Call it inside `simulator.gpu`."""

import ctypes
import functools

import simulator
import torch

from gemmsmith._ffi import native, tools

_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION, _MAX_DYNAMIC_SHARED_BYTES = 4, 6, 8


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


def call(name, *arguments):
    address = ctypes.c_void_p()
    simulator.driver.cuGetProcAddress_v2(name.encode(), ctypes.byref(address), 12000, ctypes.c_uint64(0), None)
    if result := ctypes.CFUNCTYPE(ctypes.c_int)(address.value)(*arguments):
        text = ctypes.c_char_p()
        call("cuGetErrorString", result, ctypes.byref(text))
        raise RuntimeError(f"{name}: {text.value.decode()}")


def tensor_map(tensor, data_type, shape, box, swizzle):
    """Over a tensor whose last axis is contiguous. `shape` and `box` start with that one, as the driver has them."""
    memory = ctypes.create_string_buffer(256)
    encoded = (ctypes.c_char * 128).from_buffer(memory, -ctypes.addressof(memory) % 128)
    rank = len(shape)
    strides = [stride * tensor.itemsize for stride in reversed(tensor.stride()[:-1])]
    wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    layout = (wide(*shape), wide(*strides), narrow(*box), narrow(*[1] * rank))
    call(
        "cuTensorMapEncodeTiled",
        encoded,
        data_type,
        rank,
        ctypes.c_void_p(tensor.data_ptr()),
        *layout,
        0,
        swizzle,
        0,
        0,
    )
    return encoded


def launch(ptx, name, arguments, *, grid=(1, 1, 1), threads=32, cluster=1, shared_bytes=0, dependent=False):
    """An argument is a tensor, an integer or a tensor map."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    call("cuModuleLoadData", ctypes.byref(module), ptx.encode())
    call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
    call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    attributes = (_Attribute * 2)((_CLUSTER_DIMENSION, (cluster, 1, 1)), (_PROGRAMMATIC_SERIALIZATION, (dependent,)))
    config = _Config(grid, (threads, 1, 1), shared_bytes, None, attributes, 2)
    values = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
    values = [ctypes.c_int64(each) if isinstance(each, int) else each for each in values]
    addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    with simulator.in_device_memory(each for each in arguments if isinstance(each, torch.Tensor)):
        call("cuLaunchKernelEx", ctypes.byref(config), function, addresses, None)


@functools.cache
def compile_cuda(source):
    """The kernel must be called `test`. It may include the library's headers."""
    image = tools.compile_kernel(tools.KernelSource.of(native.kernel_source("test", source)), "sm_90a").cubin
    return image.strip(b"\0").decode()
