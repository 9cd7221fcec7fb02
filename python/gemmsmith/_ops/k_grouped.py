"""GEMMs whose summed dimension is in groups, each with its own output: the weight gradients of experts."""

from collections.abc import Sequence
from typing import Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Output, Pair, Tensor, check_compiled_dims, to_flag
from gemmsmith._ops.binding import Operands, gemm_operator, in_layout, plain, scaled

_PER_ROW = (1, 1, 128)  # also the library's default, so it need not be converted on each call


@gemm_operator
def k_grouped_fp8_gemm_tn_contiguous(
    call: str,
    a: Pair,
    b: Pair,
    d: Output,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    recipe: Sequence[int] = _PER_ROW,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    use_padded_sf_layout: bool | None = None,
    *,
    alpha: float | None = None,
) -> None:
    """Writes `c[g] + alpha * a_g.T @ b_g` into `d[g]`, where `a_g` and `b_g` are group g's rows of `a` and `b`.

    A length may be any number from 0. Each group has its own ceil(length / 128) blocks of scales, which follow those of
    the group before. Below, K counts the rows of all groups, and S their blocks.

    Args:
        a: `(data, scales)`: FP8 [K, M] and float32 [S, M].
        b: `(data, scales)`: FP8 [K, N] and float32 [S, N]. The scales of either operand may instead be the int32
            result of `get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor`.
        d: The output, [G, M, N] in float32, bfloat16 or float16, with column stride 1.
        ks_cpu: The lengths as a list, rounded up to the alignment with `use_psum_layout`. With None or [] they are
            read only on the device, and a captured graph may be replayed with any others that fit.
        grouped_layout: Contiguous int32 [G] on the tensors' device: the lengths.
        c: Added to the results. It has `d`'s shape and dtype, and may be `d` itself.
        recipe: With (1, 128, 128), `b`'s scales are [S, ceil(N / 128)]. With (1, 1, 32), blocks are 32 long.
        use_psum_layout: Takes `grouped_layout` as end offsets. A group starts at the end of the one before, rounded up
            to `get_mk_alignment_for_contiguous_layout()`.
        use_padded_sf_layout: Whether those gaps have scales too, so that row r of the data has row r // 128 of them.
            By default they have if the alignment is a multiple of 128, and S is exactly K / 128.

    The other arguments, the device, the stream and the errors are as for `fp8_gemm_nt`.
    """
    operands = scaled(call, a, b, None if recipe is _PER_ROW else recipe, None, None, False)
    layout = ks_cpu, grouped_layout, use_psum_layout, use_padded_sf_layout
    _run(call, operands, d, c, layout, compiled_dims, alpha)


k_grouped_fp8_gemm_nt_contiguous = in_layout(
    k_grouped_fp8_gemm_tn_contiguous,
    "k_grouped_fp8_gemm_nt_contiguous",
    """`k_grouped_fp8_gemm_tn_contiguous` for operands in which K is contiguous.

    Args:
        a: `(data, scales)`: FP8 [K * M], each group's row-major [M, length] matrix in turn, and float32 [M, S].
        b: `(data, scales)`: FP8 [K * N], laid out likewise, and float32 [N, S].
    """,
)


@gemm_operator
def k_grouped_bf16_gemm_tn_contiguous(
    call: str,
    a: Tensor,
    b: Tensor,
    d: Output,
    ks_cpu: Sequence[int] | None,
    grouped_layout: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "mn",
    use_psum_layout: bool = False,
    *,
    alpha: float | None = None,
) -> None:
    """`k_grouped_fp8_gemm_tn_contiguous` for plain tensors: `a` [K, M] and `b` [K, N], in bfloat16 or float16."""
    _run(call, plain(a, b), d, c, (ks_cpu, grouped_layout, use_psum_layout, None), compiled_dims, alpha)


def _run(call: str, operands: Operands, d: Any, c: Any, layout: Any, compiled_dims: Any, alpha: Any) -> None:
    ks_cpu, grouped_layout, use_psum_layout, use_padded_sf_layout = layout
    if compiled_dims != "mn":
        check_compiled_dims(call, compiled_dims)
    if use_psum_layout is not False:
        use_psum_layout = to_flag(call, "use_psum_layout", use_psum_layout)
    if use_padded_sf_layout is not None:
        use_padded_sf_layout = to_flag(call, "use_padded_sf_layout", use_padded_sf_layout)
    getattr(native, call)(*operands, d, alpha, c, ks_cpu, grouped_layout, use_psum_layout, use_padded_sf_layout)
