"""GEMMs in blocks of 32 whose scales reach both ends of UE8M0, and whose results are still exact."""

import torch

from support.data import FP4, FP8, MX_BLOCK, ExactData
from support.picked_weights import assert_same_values
from support.ue8m0 import as_floats

BLOCKS_32X32 = {"blocks": (MX_BLOCK, (32, 32))}
MXFP8 = {"blocks": (MX_BLOCK, MX_BLOCK), "scales": "words"}
MXFP8_BY_MXFP4 = MXFP8 | {"operands": (FP8, FP4)}
FORMATS_OF_32 = {"32x32": BLOCKS_32X32, "mxfp8": MXFP8, "mxfp8 by mxfp4": MXFP8_BY_MXFP4}

# The bytes of b, for each 128 of K. Those of a are 254 less these. From 232 on, one scale alone can overflow a sum.
BYTES = [(0, 1, 87, 127), (231, 167, 23, 127), (232, 254, 127, 0), (254, 214, 127, 22)]


class FarScales(ExactData):
    """The scales of `a` and `b` nearly cancel. Every other row of FP8 is subnormal, and one scale of each is NaN."""

    def __init__(self, device, seed):
        super().__init__(device, seed)
        self._makes_a = True

    def quantized(self, shape, block, dtype=FP8):
        data, scales = super().quantized(shape, block, dtype)
        if dtype != FP4:
            values = data.float()
            values[..., ::2, :] /= 512
            data = values.to(dtype)
        cycle = torch.tensor(BYTES, device=data.device).flatten()
        of_b = cycle[torch.arange(scales.shape[-1], device=data.device) % len(cycle)]
        exponents = ((254 - of_b if self._makes_a else of_b) - self._integers(0, 1, scales.shape)).clamp(min=0)
        exponents[..., 1, -1] = 255
        self._makes_a = False
        return data, as_floats(exponents.to(torch.uint8)).float()

    def judge(self, result, expected, inputs=FP8):
        assert expected.isnan().any()
        assert expected.nan_to_num().count_nonzero() > 0
        assert_same_values(result, expected)
