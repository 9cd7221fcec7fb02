"""Dense matrix products."""

from collections.abc import Sequence

from gemmsmith import _arguments, _native
from gemmsmith._arguments import Pair, Tensor, split_pair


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
    """Writes `c + alpha * a @ b.T + bias` into `d`, from block-scaled FP8 operands, summing in FP32.

    The product runs on the tensors' device. On a GPU it is queued on the current stream with no synchronisation, and
    may be captured in a CUDA graph. Any DLPack tensors are taken. Autograd does not see the call.

    Args:
        a: `(data, scales)`: float8_e4m3fn [M, K] and float32 [M, ceil(K / 128)]. The scales may have any strides.
        b: `(data, scales)`: float8_e4m3fn [N, K] and float32 [ceil(N / 128), ceil(K / 128)].
        d: The output, [M, N] in bfloat16, float16 or float32, with column stride 1 and any row stride.
        c: Added to the product. It has `d`'s shape and dtype, and may be `d` itself.
        recipe: The rows of `a`, rows of `b` and columns of both that share a scale. The default is (1, 128, 128).
        recipe_a: `a`'s block, (1, 128). With `recipe_b`, another way to spell `recipe`.
        recipe_b: `b`'s block, (128, 128).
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
    call = "fp8_gemm_nt"
    a_data, a_scales = split_pair(call, "a", a)
    b_data, b_scales = split_pair(call, "b", b)
    if compiled_dims != "nk":
        _arguments.check_compiled_dims(call, compiled_dims)
    if disable_ue8m0_cast is not False and disable_ue8m0_cast is not True:
        _arguments.check_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    if constant_weights is not False and constant_weights is not True:
        _arguments.check_flag(call, "constant_weights", constant_weights)
        constant_weights = bool(constant_weights)

    native = _native.fp8_gemm_nt
    try:
        native(a_data, a_scales, b_data, b_scales, d, c, bias, recipe, recipe_a, recipe_b, alpha, constant_weights)
        return
    except Exception as error:
        failure = error

    # tvm-ffi does not name an argument that it cannot convert. Finding it only now keeps a good call fast.
    try:
        for name, tensor in (
            ("a", a_data),
            ("a's scales", a_scales),
            ("b", b_data),
            ("b's scales", b_scales),
            ("d", d),
        ):
            _arguments.check_tensor(call, name, tensor)
        for name, tensor in (("c", c), ("bias", bias)):
            if tensor is not None:
                _arguments.check_tensor(call, name, tensor)
        for name, sizes, length in (("recipe", recipe, 3), ("recipe_a", recipe_a, 2), ("recipe_b", recipe_b, 2)):
            if sizes is not None:
                _arguments.check_integers(call, name, sizes, length)
        if alpha is not None:
            _arguments.check_number(call, "alpha", alpha)
        raise failure
    finally:
        del failure  # its traceback holds this frame, and the cycle would keep the tensors alive
