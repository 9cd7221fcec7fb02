"""Tensors that offer DLPack and nothing else, as another framework's do."""

import ctypes

import torch

DEVICE_TYPES = {"cuda": 2, "opencl": 4}
DEVICE_TYPE_OFFSET = 8  # in a DLTensor, after the data pointer
# PyTorch 2.8 cannot share FP8, so it is shared as bytes and then given DLPack's code for its type.
FP8_CODES = {torch.float8_e4m3fn: 10, torch.float8_e5m2: 12}
TYPE_CODE_OFFSET = 20

capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class ForeignTensor:
    def __init__(self, tensor, claimed_device=None):
        self._tensor = tensor
        self._claimed_device = claimed_device

    def __dlpack__(self, **options):
        code = FP8_CODES.get(self._tensor.dtype)
        capsule = torch.utils.dlpack.to_dlpack(self._tensor if code is None else self._tensor.view(torch.uint8))
        address = capsule_pointer(capsule, b"dltensor")
        if code is not None:
            ctypes.c_uint8.from_address(address + TYPE_CODE_OFFSET).value = code
        if self._claimed_device is not None:
            ctypes.c_int32.from_address(address + DEVICE_TYPE_OFFSET).value = DEVICE_TYPES[self._claimed_device]
        return capsule


def on_device(tensor, device):
    """A CPU tensor that says it is elsewhere, for testing refusals on a machine without such a device."""
    return ForeignTensor(tensor, claimed_device=device)
