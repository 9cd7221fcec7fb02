"""The training recipe in FP64, on operands that plain PyTorch has rounded to FP8."""

import torch

import gemmsmith
from gemmsmith._ops.quantize import quantize_in_pytorch


def rounded(x, block):
    return gemmsmith.dequantize(quantize_in_pytorch(x.detach().cpu(), block, False), block).double()


def product_by_the_recipe(x, weight):
    return rounded(x, (1, 128)) @ rounded(weight, (128, 128)).T


def gradients_by_the_recipe(x, weight, gradient):
    x_columns, columns = (rounded(tensor.flatten(0, -2), (128, 1)) for tensor in (x, gradient))
    return product_by_the_recipe(gradient, weight.T), columns.T @ x_columns


def assert_matches(result, expected):
    """Allows for BF16 and for the tensor cores' short sums. Other blocks would miss by ten times as much."""
    assert result.shape == expected.shape
    expected = expected.cpu()
    scale = expected.square().mean().sqrt().nan_to_num().item()
    torch.testing.assert_close(result.detach().cpu().double(), expected, rtol=2**-8, atol=2e-3 * scale)
