"""Tensors in chosen layouts, with guard bytes around and between their elements."""

from dataclasses import dataclass

import torch

POISON = 0xFF  # a NaN in every floating-point type, so reading a guard spoils the result
GUARD_BYTES = 1024
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Layout:
    """How the last two dimensions lie in memory. A line is a row, or a column when `transposed`."""

    name: str
    transposed: bool = False
    pitch_multiple: int = 1  # in bytes; the pitch of the lines is rounded up to it
    extra_pitch: int = 0  # in elements, added after the rounding
    offset: int = 0  # in elements, from an aligned address
    step: int = 1  # between the elements of a line

    def __repr__(self):
        return self.name

    def strides(self, shape, itemsize):
        axes = list(reversed(range(len(shape))))
        if self.transposed and len(shape) > 1:
            axes[0], axes[1] = axes[1], axes[0]
        strides = [0] * len(shape)
        stride = self.step
        for axis in axes:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
            if axis == axes[0]:
                stride += -stride % max(self.pitch_multiple // itemsize, 1) + self.extra_pitch
        return strides


ROW_MAJOR = Layout("row-major")
PADDED = Layout("padded", pitch_multiple=16, extra_pitch=48)
ODD_PITCH = Layout("odd-pitch", pitch_multiple=16, extra_pitch=1)
MISALIGNED = Layout("misaligned", offset=1)
COLUMN_MAJOR = Layout("column-major", transposed=True)
ALIGNED_COLUMNS = Layout("aligned-columns", transposed=True, pitch_multiple=16)
SPREAD = Layout("spread", step=3, extra_pitch=2)

OUTPUT_LAYOUTS = [ROW_MAJOR, PADDED, ODD_PITCH, MISALIGNED]
OPERAND_LAYOUTS = [*OUTPUT_LAYOUTS, COLUMN_MAJOR, ALIGNED_COLUMNS]
SCALE_LAYOUTS = [*OPERAND_LAYOUTS, SPREAD]


def bits(tensor):
    """The same memory as integers, which compare equal even where it holds NaN."""
    return tensor.view(INTEGERS[tensor.itemsize])


def poison(tensor):
    bits(tensor).fill_(-1)


def is_poisoned(tensor):
    return bool((bits(tensor) == -1).all())


class Arena:
    """Hands out guarded tensors, and later checks that only the outputs' own elements have changed."""

    def __init__(self, device):
        self.device = device
        self._inputs = []
        self._outputs = []

    def input(self, name, values, layout=ROW_MAJOR):
        buffer, tensor = self._allocate(values.shape, values.dtype, layout)
        bits(tensor).copy_(bits(values))
        self._inputs.append((name, buffer, buffer.clone()))
        return tensor

    def output(self, name, shape, dtype, layout=ROW_MAJOR):
        """Starts as NaN."""
        buffer, tensor = self._allocate(shape, dtype, layout)
        self._outputs.append((name, buffer, tensor))
        return tensor

    def accept_inputs(self):
        """To be called after the test itself has changed an input."""
        for _, buffer, snapshot in self._inputs:
            snapshot.copy_(buffer)

    def check(self):
        for name, buffer, snapshot in self._inputs:
            assert torch.equal(buffer, snapshot), f"{name} or its guard bytes were written"
        for name, buffer, tensor in self._outputs:
            rest = buffer.clone()
            poison(rest.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
            assert is_poisoned(rest), f"the guard bytes of {name} were written"

    def _allocate(self, shape, dtype, layout):
        strides = layout.strides(shape, dtype.itemsize)
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        start = GUARD_BYTES // dtype.itemsize + layout.offset
        size = (start + span) * dtype.itemsize + GUARD_BYTES
        buffer = torch.full((size,), POISON, dtype=torch.uint8, device=self.device)
        return buffer, buffer.view(dtype).as_strided(shape, strides, start)
