"""Tensors that offer DLPack and nothing else, as another framework's do."""

import ctypes

import torch

DEVICE_TYPES = {"cuda": 2, "opencl": 4}
DEVICE_TYPE_OFFSET = 8  # in a DLTensor, after the data pointer

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ForeignTensor:
    def __init__(self, tensor, claimed_device=None):
        self._tensor = tensor
        self._claimed_device = claimed_device

    def __dlpack__(self, **options):
        capsule = torch.utils.dlpack.to_dlpack(self._tensor)
        if self._claimed_device is not None:
            address = capsule_pointer(capsule, b"dltensor") + DEVICE_TYPE_OFFSET
            ctypes.c_int32.from_address(address).value = DEVICE_TYPES[self._claimed_device]
        return capsule


def on_device(tensor, device):
    """A CPU tensor that says it is elsewhere, for testing refusals on a machine without such a device."""
    return ForeignTensor(tensor, claimed_device=device)
