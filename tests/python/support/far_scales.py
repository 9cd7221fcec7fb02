"""GEMMs in blocks of 32 whose scales reach both ends of UE8M0, and whose results are still exact."""

from functools import partial

import torch

from support.data import FP4, FP8, MX_BLOCK, ExactData
from support.dense import DenseGemm
from support.picked_weights import assert_same_values
from support.ue8m0 import as_floats

BLOCKS_32X32 = {"blocks": (MX_BLOCK, (32, 32))}
MXFP8 = {"blocks": (MX_BLOCK, MX_BLOCK), "scales": "words"}
MXFP8_BY_MXFP4 = MXFP8 | {"operands": (FP8, FP4)}
FORMATS_OF_32 = {"32x32": BLOCKS_32X32, "mxfp8": MXFP8, "mxfp8 by mxfp4": MXFP8_BY_MXFP4}

# The bytes of b, for each 128 of K. Those of a are 254 less these. One scale alone can make a partial sum overflow.
BYTES = [(0, 1, 87, 127), (191, 167, 65, 127), (232, 254, 127, 0), (190, 150, 127, 87)]
BYTES_WITHIN_BF16 = [(11, 243, 87, 127)]


class FarScales(ExactData):
    """The scales of `a` and `b` nearly cancel. Every other row of FP8 is subnormal, and one scale of each is NaN."""

    def __init__(self, device, seed, bytes_of_b=BYTES):
        super().__init__(device, seed)
        self._bytes_of_b = bytes_of_b
        self._makes_a = True

    def quantized(self, shape, block, dtype=FP8):
        data, scales = super().quantized(shape, block, dtype)
        if dtype != FP4:
            values = data.float()
            values[..., ::2, :] /= 512
            data = values.to(dtype)
        cycle = torch.tensor(self._bytes_of_b, device=data.device).flatten()
        of_b = cycle[torch.arange(scales.shape[-1], device=data.device) % len(cycle)]
        exponents = ((254 - of_b if self._makes_a else of_b) - self._integers(0, 1, scales.shape)).clamp(min=0)
        exponents[..., 1, -1] = 255
        self._makes_a = False
        return data, as_floats(exponents.to(torch.uint8)).float()

    def judge(self, result, expected, inputs=FP8):
        assert expected.isnan().any()
        assert expected.nan_to_num().count_nonzero() > 0
        assert_same_values(result, expected)


def with_one_tiny_row(device, name, **options):
    """Only the last row of that operand is too small for BF16. The other's scales are large, so that this shows."""
    gemm = DenseGemm(device, dtype=torch.float32, **options | {"scales": "bytes"})
    data, scales = gemm.a if name == "a" else gemm.b
    if data.dtype == FP8:
        data[-1] = (data[-1].float() / 512).to(FP8)
    scales[-1] = 0
    (gemm.b if name == "a" else gemm.a)[1].add_(60)
    gemm.inputs_changed()
    return gemm


# For Hopper's plans that widen the operands to BF16, which must leave all but the first to another kernel.
WIDENED = {
    "within bf16": partial(DenseGemm, data=partial(FarScales, bytes_of_b=BYTES_WITHIN_BF16), c="in-place"),
    "beyond bf16": partial(DenseGemm, data=FarScales, c="in-place"),
    "a tiny row of a": partial(with_one_tiny_row, name="a"),
    "a tiny row of b": partial(with_one_tiny_row, name="b"),
}
