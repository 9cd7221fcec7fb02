"""Seeded inputs, and the two standards that results are held to."""

import torch

import gemmsmith
from support.ue8m0 import as_floats

FP8 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP4 = torch.int8  # two values in a byte
BF16 = torch.bfloat16
OUTPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
A_BLOCK = (1, 128)
B_BLOCK = (128, 128)
PER_ROW = (1, 1, 128)  # the recipe of weight gradients
MX_BLOCK = (1, 32)
FP4_VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]
FP4_WEIGHTS = {"operands": (FP8, FP4), "blocks": (A_BLOCK, MX_BLOCK), "scales": ("floats", "words")}


class ExactData:
    """Small integers with power-of-two scales. For K up to 16384 every sum is exact in FP32, in any order."""

    def __init__(self, device, seed=0):
        self.generator = torch.Generator(device).manual_seed(seed)

    def values(self, shape, dtype):
        return self._integers(-3, 3, shape).to(dtype)

    def quantized(self, shape, block, dtype=FP8):
        """For FP4 the data is one code in each byte. With one such operand sums are exact up to a K of 4096."""
        data = self._integers(0, 15, shape).to(FP4) if dtype == FP4 else self.values(shape, dtype)
        return data, self._scales(scale_shape(shape, block))

    def judge(self, result, expected, inputs=FP8):
        """The result must be the float64 `expected`, rounded once."""
        rounded = expected.to(result.dtype)
        assert result.shape == rounded.shape
        wrong = result != rounded
        if wrong.any():
            places = wrong.nonzero()
            first = tuple(places[0].tolist())
            raise AssertionError(
                f"{len(places)} of {wrong.numel()} elements are wrong, between {places.amin(0).tolist()} and "
                f"{places.amax(0).tolist()}; {list(first)} is {result[first].item()}, not {rounded[first].item()}"
            )

    def _scales(self, shape):
        """From 1/4 to 2. Each differs from its neighbours in every direction, so that taking the wrong one shows."""
        exponents = self._integers(0, 3, [])
        for size in shape:
            exponents = exponents[..., None] + self._integers(1, 3, [size]).cumsum(0)
        return (1 << (exponents.long() % 4)) / 4

    def _integers(self, least, most, shape):
        options = {"generator": self.generator, "device": self.generator.device, "dtype": torch.float32}
        return torch.randint(least, most + 1, tuple(shape), **options)


class RandomData:
    """Normal values, whose scales are not powers of two."""

    def __init__(self, device, seed=0):
        self.generator = torch.Generator(device).manual_seed(seed)

    def values(self, shape, dtype):
        return torch.randn(tuple(shape), generator=self.generator, device=self.generator.device).to(dtype)

    def quantized(self, shape, block, dtype=FP8):
        if dtype == FP4 or block not in (A_BLOCK, B_BLOCK):
            scales = self.values(scale_shape(shape, block), torch.float32).exp2()
            data = self.values(shape, torch.float32)
            return (data.mul(100).long() % 16).to(FP4) if dtype == FP4 else data.to(dtype), scales
        values, scales = gemmsmith.quantize(self.values(shape, torch.float32), block)
        return values if dtype == FP8 else values.float().to(dtype), scales

    def judge(self, result, expected, inputs=FP8):
        """The relative Frobenius error against the float64 `expected` must be small for the types."""
        assert result.shape == expected.shape
        into_fp32 = 1e-3 if inputs.itemsize == 1 else 1e-4
        tolerance = into_fp32 if result.dtype == torch.float32 else 4e-3
        error = ((result.double() - expected).norm() / expected.norm()).item()
        assert error < tolerance


def scale_shape(shape, block):
    *leading, rows, columns = shape
    return [*leading, -(-rows // block[0]), -(-columns // block[1])]


def paired(codes):
    """FP4 codes, two to a byte along the last dimension."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def fp4_values(data):
    """Paired along the last dimension if its stride is 1, and otherwise along the one before."""
    if data.stride(-1) != 1 and data.stride(-2) == 1:
        return fp4_values(data.mT).mT
    codes = torch.stack([data & 15, data >> 4 & 15], dim=-1).flatten(-2)
    return torch.tensor(FP4_VALUES, device=data.device)[codes.long()]


def parts(operand):
    """The tensors of an operand, which is a quantised pair or a plain tensor."""
    return (operand,) if isinstance(operand, torch.Tensor) else tuple(operand)


def each_part(operand, change):
    return change(operand) if isinstance(operand, torch.Tensor) else tuple(map(change, operand))


def transposed(operand):
    return each_part(operand, lambda tensor: tensor.mT)


def real_values(operand, block):
    """What an operand stands for, in float64. It shares no code with the library."""
    if isinstance(operand, torch.Tensor):
        return operand.double()
    data, scales = operand
    data = fp4_values(data) if data.dtype == FP4 else data
    scales = as_floats(scales)
    rows = torch.arange(data.shape[-2], device=data.device) // block[0]
    columns = torch.arange(data.shape[-1], device=data.device) // block[1]
    return data.float().double().mul_(scales.double()[..., rows, :][..., columns])
