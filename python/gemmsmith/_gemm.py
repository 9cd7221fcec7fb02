"""Dense matrix products."""

from collections.abc import Sequence

from gemmsmith import _binding
from gemmsmith._arguments import Pair, Tensor
from gemmsmith._tracing import operator


@operator(writes="d", direct=True)
def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """Writes `c + alpha * a @ b.T + bias` into `d`, from block-scaled FP8 or FP4 operands, summing in FP32.

    The product runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and
    may be captured in a CUDA graph. Any DLPack tensors are taken. A backward pass through `d` raises.

    Args:
        a: `(data, scales)`: float8_e4m3fn or float8_e5m2 [M, K], and float32 [M, ceil(K / 128)]. Any strides.
        b: `(data, scales)`: either FP8 type [N, K], and float32 [ceil(N / 128), ceil(K / 128)]. Any strides.
            The data of either operand may instead be FP4: int8, uint8 or float4_e2m1fn_x2, with two values in a byte
            along the dimension whose stride is 1, the first in the low half. Its scales may instead be UE8M0: bytes
            (uint8 or float8_e8m0fnu), or int32 words that each hold four blocks along K.
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1 and any row stride.
        c: Added to the product. It has `d`'s shape and dtype, and may be `d` itself.
        recipe: The rows of `a`, rows of `b` and columns of both that share a scale. The default is (1, 128, 128).
            With (1, 1, 128), as for weight gradients, `b`'s scales are [N, ceil(K / 128)]. That is the default when
            they are packed. The MX formats have (1, 1, 32), and an operand whose scales are bytes defaults to it.
        recipe_a: `a`'s block, (1, 128) or (1, 32). With `recipe_b`, it stands in for `recipe`.
        recipe_b: `b`'s block: 1, 32 or 128 rows, and 32 or 128 columns. (1, 32) for MXFP4 weights.
        compiled_dims: Letters from "mnk". It has no effect, since no kernel is specialised on sizes.
        disable_ue8m0_cast: Has no effect, since scales are always used exactly as given.
        alpha: Multiplies the product, but neither `c` nor `bias`. None means 1.
        bias: [N] in bfloat16, float16 or float32, added to every row.
        constant_weights: Promises that no earlier kernel still writes `b` or its scales, so that loading them may
            overlap the end of the kernel before.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong, or `d` overlaps an input. `d` is left untouched.
        TypeError: An argument is not of the type shown.
    """
    _binding.scaled_dense(
        "fp8_gemm_nt",
        a,
        b,
        d,
        c,
        recipe,
        recipe_a,
        recipe_b,
        compiled_dims,
        disable_ue8m0_cast,
        alpha,
        bias,
        constant_weights,
    )


@operator(writes="d", direct=True)
def fp8_gemm_nn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`fp8_gemm_nt` with `b` given as [K, N]. Scales are transposed with their data."""
    _binding.scaled_dense(
        "fp8_gemm_nn",
        a,
        b,
        d,
        c,
        recipe,
        recipe_a,
        recipe_b,
        compiled_dims,
        disable_ue8m0_cast,
        alpha,
        bias,
        constant_weights,
    )


@operator(writes="d", direct=True)
def fp8_gemm_tn(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`fp8_gemm_nt` with `a` given as [K, M] and `b` as [K, N]. Scales are transposed with their data."""
    _binding.scaled_dense(
        "fp8_gemm_tn",
        a,
        b,
        d,
        c,
        recipe,
        recipe_a,
        recipe_b,
        compiled_dims,
        disable_ue8m0_cast,
        alpha,
        bias,
        constant_weights,
    )


@operator(writes="d", direct=True)
def fp8_gemm_tt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "mn",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`fp8_gemm_nt` with `a` given as [K, M]. Scales are transposed with their data."""
    _binding.scaled_dense(
        "fp8_gemm_tt",
        a,
        b,
        d,
        c,
        recipe,
        recipe_a,
        recipe_b,
        compiled_dims,
        disable_ue8m0_cast,
        alpha,
        bias,
        constant_weights,
    )


@operator(writes="d", direct=True)
def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """Writes `c + alpha * a @ b.T + bias` into `d`, from 16-bit operands, summing in FP32.

    Args:
        a: [M, K] in bfloat16 or float16, with any strides.
        b: [N, K] in `a`'s dtype, with any strides.

    The other arguments, the device, the stream and the errors are as for `fp8_gemm_nt`.
    """
    _binding.plain_dense("bf16_gemm_nt", a, b, d, c, compiled_dims, alpha, bias, constant_weights)


@operator(writes="d", direct=True)
def bf16_gemm_nn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`bf16_gemm_nt` with `b` given as [K, N]."""
    _binding.plain_dense("bf16_gemm_nn", a, b, d, c, compiled_dims, alpha, bias, constant_weights)


@operator(writes="d", direct=True)
def bf16_gemm_tn(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`bf16_gemm_nt` with `a` given as [K, M] and `b` as [K, N]."""
    _binding.plain_dense("bf16_gemm_tn", a, b, d, c, compiled_dims, alpha, bias, constant_weights)


@operator(writes="d", direct=True)
def bf16_gemm_tt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    alpha: float | None = None,
    *,
    bias: Tensor | None = None,
    constant_weights: bool = False,
) -> None:
    """`bf16_gemm_nt` with `a` given as [K, M]."""
    _binding.plain_dense("bf16_gemm_tt", a, b, d, c, compiled_dims, alpha, bias, constant_weights)
