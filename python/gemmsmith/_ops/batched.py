"""Einsums, symmetric GEMMs, and a GEMM that leaves gaps in its output."""

from collections.abc import Sequence

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Output, Pair, Tensor, check_compiled_dims, to_flag, wrong_type
from gemmsmith._ops.binding import scaled
from gemmsmith._torch.decorator import operator


@operator(writes="d")
def einsum(expr: str, a: Tensor, b: Tensor, d: Output, c: Tensor | None = None, use_cublaslt: bool = False) -> None:
    """Writes `c + torch.einsum(expr, a, b)` into `d`, from 16-bit operands, summing in FP32.

    The device and the stream are as for `fp8_gemm_nt`.

    Args:
        expr: Such as "bhr,hdr->bhd" or "bmk,bnk->mn". Each tensor has up to 4 letters, and none twice. Each letter is
            in at least two tensors, with one size.
        a: In bfloat16 or float16, with any strides.
        b: In `a`'s dtype, with any strides.
        d: The output, in bfloat16, float16 or float32. Its stride is 1 along a letter that only one operand has.
            Or a pair, as for `fp8_gemm_nt`. Scales with fewer dimensions than the data join its last ones into a row.
        c: Added to the result. It has `d`'s shape, dtype and letter of stride 1, and may be `d` itself.
        use_cublaslt: Runs the GEMM in cuBLASLt, which cannot sum over a batch of GEMMs as "bmk,bnk->mn" does.

    Raises:
        RuntimeError: `expr`, a shape, dtype, stride or device is wrong, or `d` overlaps an input. Nothing is written.
        TypeError: An argument is not of the type shown.
    """
    call = "einsum"
    _check_expression(call, expr)
    if use_cublaslt is not False:
        use_cublaslt = to_flag(call, "use_cublaslt", use_cublaslt)
    native.einsum(expr, a, None, b, None, d, c, None, use_cublaslt)


@operator(writes="d")
def fp8_einsum(
    expr: str, a: Pair, b: Pair, d: Output, c: Tensor | None = None, recipe: Sequence[int] | None = (1, 128, 128)
) -> None:
    """`einsum` from block-scaled FP8 operands, with one summed letter.

    Args:
        a: `(data, scales)`, with their dimensions in one order. A scale covers `recipe[2]` elements along the summed
            letter.
        b: The same, but a scale also covers `recipe[1]` elements along the letter that `a` lacks.
        recipe: As for `fp8_gemm_nt`. Unless `recipe[1]` is 1, `d` has stride 1 along the letter that `a` lacks.
    """
    call = "fp8_einsum"
    _check_expression(call, expr)
    operands = scaled(call, a, b, None, None, None, False)[:4]
    native.fp8_einsum(expr, *operands, d, c, recipe, False)


@operator(writes="d")
def fp8_gemm_nt_skip_head_mid(
    a: Pair,
    b: Pair,
    d: Tensor,
    head_splits: Sequence[int],
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`fp8_gemm_nt` into a wider `d`, with a gap in each head that is left untouched.

    Args:
        d: The output, [M, N + H * mid], where H is N / (left + right).
        head_splits: `(left, mid, right)`. Each head of `a @ b.T` is `left + right` columns, and `d` has `mid` more
            between those two parts. Any may be 0, as long as `left + right` is positive and divides N.

    The other arguments, the device, the stream and the errors are as for `fp8_gemm_nt`.
    """
    call = "fp8_gemm_nt_skip_head_mid"
    operands = scaled(call, a, b, None, None, None, disable_ue8m0_cast)[:4]
    check_compiled_dims(call, compiled_dims)
    native.fp8_gemm_nt_skip_head_mid(*operands, d, head_splits, recipe)


@operator(writes="d")
def batched_syrk(a: Tensor, d: Tensor, c: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0) -> None:
    """Writes `beta * c + alpha * a @ a.mT` into `d`, summing in FP32. A GPU computes one triangle and mirrors it.

    The device, the stream and the errors are as for `fp8_gemm_nt`.

    Args:
        a: [batch, M, K] or [M, K], with any strides: bfloat16, float16, or float32, which is rounded to TF32.
        d: The output, [batch, M, M] or [M, M], in any of those dtypes and with last stride 1. All of it is written.
        c: It has `d`'s shape and dtype, and may be `d` itself. It need not be symmetric.
        alpha: Multiplies `a @ a.mT`.
        beta: Multiplies `c`. With 0, `c` is not read.
    """
    native.batched_syrk(a, d, c, alpha, beta)


@operator(writes="d")
def batched_symm(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, alpha: float = 1.0, beta: float = 1.0
) -> None:
    """Writes `beta * c + alpha * a @ b` into `d` for a symmetric `a`, summing in FP32.

    Args:
        a: [batch, M, M] or [M, M], stored in full. Its symmetry is not checked, and `a.mT` may be read in its place.
        b: [batch, M, K] or [M, K] in `a`'s dtype, with any strides.
        d: The output, of `b`'s shape.

    The dtypes and the other arguments are as for `batched_syrk`.
    """
    native.batched_symm(a, b, d, c, alpha, beta)


def _check_expression(call: str, expr: object) -> None:
    if not isinstance(expr, str):
        raise wrong_type(call, "expr", expr, "a string such as 'bhr,hdr->bhd'")
