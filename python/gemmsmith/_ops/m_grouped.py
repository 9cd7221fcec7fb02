"""GEMMs whose rows are in groups, each with its own weights: the forward pass of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Output, Pair, Tensor, check_compiled_dims, to_flag
from gemmsmith._ops.binding import USUAL_DIMS, Operands, gemm_operator, plain, scaled


@gemm_operator
def m_grouped_fp8_gemm_nt_contiguous(
    call: str,
    a: Pair,
    b: Pair,
    d: Output,
    grouped_layout: Tensor,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """Multiplies each row of `a` by its group's weights: `d[i] = alpha * a[i] @ b[g].T`.

    The layout is read on the device, so a captured graph follows its new values. Padding rows of `a` and its scales may
    hold anything, and those of `d` get zeros.

    Args:
        a: `(data, scales)`: FP8 [M, K] and float32 [M, ceil(K / 128)].
        b: `(data, scales)`: FP8 [G, N, K] and float32 [G, ceil(N / 128), ceil(K / 128)].
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1, or a pair for FP8.
        grouped_layout: Contiguous int32 on the tensors' device. By default it is [M], and holds each row's group, or -1
            for padding. It is fastest when groups start at multiples of `get_mk_alignment_for_contiguous_layout()`.
        use_psum_layout: Takes `grouped_layout` as [G] end offsets. A group starts at the end of the one before, rounded
            up to the alignment. Rows past the last aligned end are left alone.
        ensure_zero_padding: Has no effect, since padding always gets zeros.
        expected_m_for_psum_layout: The usual rows of a group, as a hint. Only with `use_psum_layout`.

    FP4 data, other scales, the other arguments, the device, the stream and the errors are as for `fp8_gemm_nt`.
    """
    operands = scaled(call, a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _run_contiguous(call, operands, d, layout, compiled_dims, alpha, constant_weights)


@gemm_operator
def m_grouped_fp8_gemm_nn_contiguous(
    call: str,
    a: Pair,
    b: Pair,
    d: Output,
    grouped_layout: Tensor,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` with `b` given as [G, K, N], and its scales transposed likewise."""
    operands = scaled(call, a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, None
    _run_contiguous(call, operands, d, layout, compiled_dims, alpha, constant_weights)


@gemm_operator
def m_grouped_bf16_gemm_nt_contiguous(
    call: str,
    a: Tensor,
    b: Tensor,
    d: Output,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """`m_grouped_fp8_gemm_nt_contiguous` for plain tensors: `a` [M, K] and `b` [G, N, K], in bfloat16 or float16."""
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, expected_m_for_psum_layout
    _run_contiguous(call, plain(a, b), d, layout, compiled_dims, alpha, constant_weights)


@gemm_operator
def m_grouped_bf16_gemm_nn_contiguous(
    call: str,
    a: Tensor,
    b: Tensor,
    d: Output,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """`m_grouped_bf16_gemm_nt_contiguous` with `b` given as [G, K, N]."""
    layout = grouped_layout, use_psum_layout, ensure_zero_padding, None
    _run_contiguous(call, plain(a, b), d, layout, compiled_dims, alpha, constant_weights)


@gemm_operator
def m_grouped_fp8_gemm_nt_masked(
    call: str,
    a: Pair,
    b: Pair,
    d: Output,
    masked_m: Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """Multiplies the rows in use of each group: `d[g, :masked_m[g]] = alpha * a[g, :masked_m[g]] @ b[g].T`.

    The counts are read on the device, so a captured graph follows their new values. Later rows of `a` and its scales
    may hold anything, and later rows of `d` are left alone.

    Args:
        a: `(data, scales)`: FP8 [G, M, K] and float32 [G, M, ceil(K / 128)]. M is a group's capacity.
        b: `(data, scales)`: FP8 [G, N, K] and float32 [G, ceil(N / 128), ceil(K / 128)].
        d: The output, [G, M, N] in bfloat16, float16 or float32, with column stride 1, or a pair for FP8.
        masked_m: Contiguous int32 [G] on the tensors' device: each group's rows, from 0 to M.
        expected_m: The usual count, as a hint. True counts may be below or above it.

    FP4 data, other scales, the other arguments, the device, the stream and the errors are as for `fp8_gemm_nt`.
    """
    operands = scaled(call, a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)
    _run_masked(call, operands, d, masked_m, expected_m, compiled_dims, alpha, constant_weights)


@gemm_operator
def m_grouped_bf16_gemm_nt_masked(
    call: str,
    a: Tensor,
    b: Tensor,
    d: Output,
    masked_m: Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    *,
    alpha: float | None = None,
    constant_weights: bool = False,
) -> None:
    """`m_grouped_fp8_gemm_nt_masked` for plain tensors: `a` [G, M, K] and `b` [G, N, K], in bfloat16 or float16."""
    _run_masked(call, plain(a, b), d, masked_m, expected_m, compiled_dims, alpha, constant_weights)


def _run_contiguous(
    call: str, operands: Operands, d: Any, layout: Any, compiled_dims: Any, alpha: Any, constant_weights: Any
) -> None:
    grouped_layout, use_psum_layout, ensure_zero_padding, expected_m = layout
    if compiled_dims not in USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if use_psum_layout is not False:
        use_psum_layout = to_flag(call, "use_psum_layout", use_psum_layout)
    if ensure_zero_padding is not True:
        to_flag(call, "ensure_zero_padding", ensure_zero_padding)
    if constant_weights is not False:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(native, call)(*operands, d, alpha, grouped_layout, use_psum_layout, expected_m, constant_weights)


def _run_masked(
    call: str, operands: Operands, d: Any, masked_m: Any, expected_m: Any, dims: Any, alpha: Any, constant_weights: Any
) -> None:
    if dims not in USUAL_DIMS:
        check_compiled_dims(call, dims)
    if constant_weights is not False:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(native, call)(*operands, d, alpha, masked_m, expected_m, constant_weights)


# Other names of the same functions. An operand is FP8 or FP4 by its dtype.
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
