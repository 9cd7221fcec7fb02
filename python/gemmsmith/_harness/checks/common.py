"""What the checks share: their sizes, their data and the comparison."""

import torch
from torch import Tensor

from gemmsmith._harness import cases
from gemmsmith._harness.cases import TOLERANCE_16_BIT, TOLERANCE_32_BIT, Operand
from gemmsmith._harness.shapes import Shape

Result = tuple[float, float]  # a relative error, and the most that it may be
FEW_ROWS = Shape(5, 328, 1168)  # for the swap-AB kernels, with cluster split-K
MANY_ROWS = Shape(1100, 1480, 400)  # for the kernels with large tiles
UNALIGNED = Shape(37, 131, 203)  # rows that start at any address
ALIGNED = Shape(72, 200, 528)  # in every layout
GROUPS = 3
GROUP_SHAPES = (Shape(5, 328, 400), Shape(333, 776, 272))  # of the average group
FP4_SHAPES = (Shape(5, 328, 1184), Shape(333, 520, 416))  # with rows that a GPU reads in place
GRADIENT = Shape(136, 200, 384)


class NotApplicableError(Exception):
    """The device lacks the feature that a check tests."""


def compare(result: Tensor, expected: Tensor) -> Result:
    limit = TOLERANCE_32_BIT if result.dtype == torch.float32 else TOLERANCE_16_BIT
    return cases.relative_error([(result, expected)]), limit


def exact_values(operand: Operand) -> Tensor:
    return operand.values().double()


def as_argument(operand: Operand, *, transposed: bool = False) -> Tensor | cases.Pair:
    """The operand as a call takes it. A transposed one is also stored that way."""
    data = operand.data.mT.contiguous() if transposed else operand.data
    if operand.scales is None:
        return data
    return data, operand.scales.mT.contiguous() if transposed else operand.scales


def int32_vector(device: torch.device, values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def powers_of_two(device: torch.device, *shape: int) -> Tensor:
    """Scales that differ enough to reveal a misindexed one, which those of normally distributed data do not."""
    exponents = torch.randint(5, shape, generator=torch.Generator().manual_seed(0))
    return ((1 << exponents) / 4).to(device)
