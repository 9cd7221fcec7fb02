"""Seeded inputs, and the two standards that results are held to."""

import torch

import gemmsmith

FP8 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
BF16 = torch.bfloat16
OUTPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
A_BLOCK = (1, 128)
B_BLOCK = (128, 128)
PER_ROW = (1, 1, 128)  # the recipe of weight gradients


class ExactData:
    """Small integers with power-of-two scales. For K up to 16384 every sum is exact in FP32, in any order."""

    def __init__(self, device, seed=0):
        self.generator = torch.Generator(device).manual_seed(seed)

    def values(self, shape, dtype):
        return self._integers(-3, 3, shape).to(dtype)

    def quantized(self, shape, block, dtype=FP8):
        *leading, rows, columns = shape
        return self.values(shape, dtype), self._scales([*leading, -(-rows // block[0]), -(-columns // block[1])])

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
        values, scales = gemmsmith.quantize(self.values(shape, torch.float32), block)
        return values if dtype == FP8 else values.float().to(dtype), scales

    def judge(self, result, expected, inputs=FP8):
        """The relative Frobenius error against the float64 `expected` must be small for the types."""
        assert result.shape == expected.shape
        into_fp32 = 1e-3 if inputs.itemsize == 1 else 1e-4
        tolerance = into_fp32 if result.dtype == torch.float32 else 4e-3
        error = ((result.double() - expected).norm() / expected.norm()).item()
        assert error < tolerance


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
    rows = torch.arange(data.shape[-2], device=data.device) // block[0]
    columns = torch.arange(data.shape[-1], device=data.device) // block[1]
    return data.float().double().mul_(scales.double()[..., rows, :][..., columns])
