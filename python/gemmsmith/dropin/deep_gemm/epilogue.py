"""What a GEMM or an einsum takes as `epilogue=`. The GEMM checks the values."""

from dataclasses import dataclass

from torch import Tensor

__all__ = ["Alpha", "BF16StochasticRounding", "Epilogue", "FP8CastWithClamp", "Identity"]


class Epilogue:
    """The base of the classes below."""


class Identity(Epilogue):
    """The same as no epilogue."""


@dataclass(eq=False)
class Alpha(Epilogue):
    """Multiplies the product, but not `c`."""

    alpha: float


class BF16StochasticRounding(Epilogue):
    """Rounds each FP32 sum up or down at random, so that its mean is the sum. A call repeats exactly."""


@dataclass(eq=False)
class FP8CastWithClamp(Epilogue):
    """Makes `d` MXFP8: the BF16 result, clamped, and then cast as by `per_token_cast_to_fp8(d, True, 32, True)`.

    Attributes:
        sfd: Gets the packed scales: int32 [M, ceil(N / 128)], with any strides.
        clamp_value: A positive limit on both sides, which is rounded to BF16.
        clamped_count: One uint32 on the device, which is set to the number of values beyond the limit.
    """

    sfd: Tensor
    clamp_value: float | None = None
    clamped_count: Tensor | None = None
