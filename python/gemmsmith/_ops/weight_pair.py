"""The FP8 form of a weight that is being trained."""

from torch import Tensor

from gemmsmith._ops.quantize import WEIGHT_BLOCK, quantize


def weight_pair(weight: Tensor) -> tuple[Tensor, Tensor]:
    """`(data, scales)` in blocks of 128 x 128, only to be read: a master weight of `gemmsmith.nn` lends its own."""
    return getattr(weight, "cached_pair", None) or quantize(weight, WEIGHT_BLOCK, aligned=True)
