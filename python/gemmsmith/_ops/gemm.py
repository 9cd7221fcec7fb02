"""Dense GEMMs. Their host time matters most, so usual arguments reach the library with no further Python call."""

from collections.abc import Sequence

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Output, Pair, Tensor, check_compiled_dims, split_pair, to_flag
from gemmsmith._ops.binding import USUAL_DIMS, gemm_operator, in_layout, scaled


@gemm_operator
def fp8_gemm_nt(
    call: str,
    a: Pair,
    b: Pair,
    d: Output,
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

    The GEMM runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and
    may be captured in a CUDA graph. Any DLPack tensors are taken. A backward pass through `d` raises.

    Args:
        a: `(data, scales)`: float8_e4m3fn or float8_e5m2 [M, K], and float32 [M, ceil(K / 128)]. Any strides.
        b: `(data, scales)`: either FP8 type [N, K], and float32 [ceil(N / 128), ceil(K / 128)]. Any strides.
            The data of either operand may instead be FP4: int8, uint8 or float4_e2m1fn_x2, with two values in a byte
            along the dimension whose stride is 1, the first in the low half. Its scales may instead be UE8M0: bytes
            (uint8 or float8_e8m0fnu), or int32 words that each hold four blocks along K.
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1 and any row stride.
            Or `(data, scales)` for an FP8 output, with the bits of `quantize` of the bfloat16 result, and no `c`. The
            data is float8_e4m3fn. The scales are float32 or packed int32, whose shape gives blocks of 1x128 or 1x32.
        c: Added to the result. It has `d`'s shape and dtype, and may be `d` itself.
        recipe: The rows of `a`, rows of `b` and columns of both that share a scale. The default is (1, 128, 128).
            With (1, 1, 128), as for weight gradients, `b`'s scales are [N, ceil(K / 128)]. That is the default when
            they are packed. The MX formats have (1, 1, 32), and an operand whose scales are bytes defaults to it.
            For FP8 with float32 scales, a size may also be the call's own M, N or K. (1, 1, K) is a scale for each row
            of both operands, [M, 1] and [N, 1]. (M, N, K) is one for each tensor, [1, 1].
        recipe_a: `a`'s block, such as (1, 128), (1, 32) or (1, K). With `recipe_b`, it stands in for `recipe`.
        recipe_b: `b`'s block: 1, 32, 128 or N rows, and 32, 128 or K columns. (1, 32) for MXFP4 weights.
        compiled_dims: Letters from "mnk". It has no effect, since no kernel is specialised on sizes.
        disable_ue8m0_cast: Has no effect, since scales are always used exactly as given.
        alpha: Multiplies `a @ b.T`, but neither `c` nor `bias`. None means 1.
        bias: [N] in bfloat16, float16 or float32, added to every row.
        constant_weights: Promises that no earlier kernel still writes `b` or its scales, so that loading them may
            overlap the end of the previous kernel.

    Raises:
        RuntimeError: A shape, dtype, stride or device is wrong, or `d` overlaps an input. `d` is left untouched.
        TypeError: An argument is not of the type shown.
    """
    a_data, a_scales = a if type(a) is tuple and len(a) == 2 else split_pair(call, "a", a)
    b_data, b_scales = b if type(b) is tuple and len(b) == 2 else split_pair(call, "b", b)
    if a_scales is None or b_scales is None or type(disable_ue8m0_cast) is not bool:
        scaled(call, a, b, recipe, recipe_a, recipe_b, disable_ue8m0_cast)  # for its checks
    if compiled_dims not in USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if type(constant_weights) is not bool:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    export = getattr(native, call)
    export(a_data, a_scales, b_data, b_scales, recipe, recipe_a, recipe_b, d, alpha, c, bias, constant_weights)


@gemm_operator
def bf16_gemm_nt(
    call: str,
    a: Tensor,
    b: Tensor,
    d: Output,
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
    if compiled_dims not in USUAL_DIMS:
        check_compiled_dims(call, compiled_dims)
    if type(constant_weights) is not bool:
        constant_weights = to_flag(call, "constant_weights", constant_weights)
    getattr(native, call)(a, None, b, None, None, None, None, d, alpha, c, bias, constant_weights)


_NN, _TN, _TT = "with `b` given as [K, N].", "with `a` given as [K, M] and `b` as [K, N].", "with `a` given as [K, M]."
_SCALES = "Scales are transposed with their data."

fp8_gemm_nn = in_layout(fp8_gemm_nt, "fp8_gemm_nn", f"`fp8_gemm_nt` {_NN} {_SCALES}")
fp8_gemm_tn = in_layout(fp8_gemm_nt, "fp8_gemm_tn", f"`fp8_gemm_nt` {_TN} {_SCALES}", compiled_dims="mn")
fp8_gemm_tt = in_layout(fp8_gemm_nt, "fp8_gemm_tt", f"`fp8_gemm_nt` {_TT} {_SCALES}", compiled_dims="mn")
bf16_gemm_nn = in_layout(bf16_gemm_nt, "bf16_gemm_nn", f"`bf16_gemm_nt` {_NN}")
bf16_gemm_tn = in_layout(bf16_gemm_nt, "bf16_gemm_tn", f"`bf16_gemm_nt` {_TN}", compiled_dims="mn")
bf16_gemm_tt = in_layout(bf16_gemm_nt, "bf16_gemm_tt", f"`bf16_gemm_nt` {_TT}", compiled_dims="mn")

# An operand is FP8 or FP4 by its dtype, so these names are the same functions.
fp8_fp4_gemm_nt = fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
