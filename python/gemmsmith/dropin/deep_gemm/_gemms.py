"""What DeepGEMM's GEMMs take beyond gemmsmith's.

These options are accepted, but the signatures that callers inspect stay gemmsmith's.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

import gemmsmith
from deep_gemm._batch_invariance import follow_servers
from deep_gemm._epilogues import cast_to_mxfp8, run_with_epilogue
from deep_gemm.epilogue import FP8CastWithClamp
from gemmsmith._ffi.arguments import Output, Pair, Tensor, check_torch_tensor, split_pair, to_flag
from gemmsmith._torch.decorator import operator
from gemmsmith.utils import ceil_div

Gemm = Callable[..., None]


def served(function: Gemm) -> Gemm:
    """Wraps `function` so that it first turns deterministic mode on if the server needs batch invariance."""

    def call(*arguments: Any, **keywords: Any) -> None:
        follow_servers()
        function(*arguments, **keywords)

    return _in_place_of(function, call)


def with_epilogue(function: Gemm) -> Gemm:
    """`served(function)`, which also takes `epilogue`, by name or as the last of all arguments."""
    name = function.__name__
    signature = inspect.signature(function)
    parameters = signature.parameters
    # DeepGEMM 2.8 has `epilogue` where other releases have these flags.
    flags = ("use_cublaslt", "use_padded_sf_layout")
    place = sum(value.kind is not value.KEYWORD_ONLY and key not in flags for key, value in parameters.items())

    def call(*arguments: Any, epilogue: object = None, **keywords: Any) -> None:
        if len(arguments) > place and not isinstance(arguments[-1], int):
            if epilogue is not None:
                raise TypeError(f"{name}: epilogue was given both by name and as the last argument. Pass it once.")
            arguments, epilogue = arguments[:-1], arguments[-1]
        follow_servers()
        if epilogue is None:
            function(*arguments, **keywords)
        else:
            run_with_epilogue(name, dict(signature.bind(*arguments, **keywords).arguments), epilogue)

    return _in_place_of(function, call)


def without_overlap(function: Gemm) -> Gemm:
    """A masked GEMM that takes the keywords of SGLang's single-batch overlap, to say why that cannot work."""
    name = function.__name__

    def call(
        *arguments: Any, enable_overlap: bool = False, max_block_n: int = 0, signal: object = None, **keywords: Any
    ) -> None:
        if enable_overlap:
            raise RuntimeError(
                f"{name}: enable_overlap is True, but gemmsmith does not signal finished tiles. "
                "Start SGLang without --enable-single-batch-overlap."
            )
        function(*arguments, **keywords)

    return _in_place_of(function, call)


def _fp8_einsum(
    expr: str,
    a: Pair,
    b: Pair,
    d: Output,
    c: Tensor | None = None,
    recipe: Sequence[int] | None = (1, 128, 128),
    epilogue: object = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    call = "fp8_einsum"
    if expr == "bhr,hdr->bhd" and recipe in ((1, 1, 128), (1, 1, 32), [1, 1, 128], [1, 1, 32]):
        recipe = _recipe_of_weights(b, recipe[2])
    follow_servers()
    is_pair = isinstance(d, (tuple, list))
    if epilogue is None and not is_pair and not use_128x4_sfd_layout:
        gemmsmith.fp8_einsum(expr, a, b, d, c, recipe)
        return
    arguments = {"expr": expr, "a": a, "b": b, "d": d, "c": c, "recipe": recipe}
    tiled = to_flag(call, "use_128x4_sfd_layout", use_128x4_sfd_layout)
    if tiled and not is_pair:
        raise RuntimeError(f"{call}: use_128x4_sfd_layout is True, but d is no (data, scales) pair. Turn it off.")
    if epilogue is not None:
        run_with_epilogue(call, arguments, epilogue)
    else:
        data, sfd = split_pair(call, "d", d)
        cast_to_mxfp8(call, {**arguments, "d": data}, FP8CastWithClamp(sfd), tiled=tiled)


def _recipe_of_weights(b: Any, block: int) -> tuple[int, int, int]:
    """On Blackwell the servers expect the scale transform to give each row its own scales. Ours keeps the blocks."""
    is_pair = isinstance(b, (tuple, list)) and [getattr(part, "ndim", 0) for part in b] == [3, 3]
    in_blocks = is_pair and b[1].dtype == torch.float32 and b[1].shape[1] == ceil_div(b[0].shape[1], block)
    return 1, block if in_blocks else 1, block


def tf32_hc_prenorm_gemm_dual(
    a: Tensor, b: Tensor, b2: Tensor, d: Tensor, d2: Tensor, sqr_sum: Tensor, num_splits: int | None = None
) -> None:
    """`tf32_hc_prenorm_gemm` of one `a` with `b` into `d`, and with `b2` into `d2`. It reads `a` twice."""
    follow_servers()
    _tf32_hc_prenorm_gemm_dual(a, b, b2, d, d2, sqr_sum, num_splits)


@operator(writes="d d2 sqr_sum")
def _tf32_hc_prenorm_gemm_dual(
    a: Tensor, b: Tensor, b2: Tensor, d: Tensor, d2: Tensor, sqr_sum: Tensor, num_splits: int | None
) -> None:
    call = "tf32_hc_prenorm_gemm_dual"
    _check_second_gemm(call, b, b2, d, d2)
    gemmsmith.tf32_hc_prenorm_gemm(a, b, d, sqr_sum, num_splits)
    gemmsmith.tf32_hc_prenorm_gemm(a, b2, d2, sqr_sum, num_splits)


def _check_second_gemm(call: str, b: Any, b2: Any, d: Any, d2: Any) -> None:
    """Checks that it differs from the first only in N, so that it cannot be refused once `d` has been written."""
    for name, tensor in (("b", b), ("b2", b2), ("d", d), ("d2", d2)):
        check_torch_tensor(call, name, tensor)
    rows = list(b2.shape[:1])
    for name, tensor, like, shape in (("b2", b2, b, [*rows, *b.shape[1:]]), ("d2", d2, d, [*d.shape[:-1], *rows])):
        if (tensor.dtype, tensor.device, list(tensor.shape)) != (like.dtype, like.device, shape):
            raise RuntimeError(
                f"{call}: {name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}. To match {name[0]}, make "
                f"it {like.dtype} {shape} on {like.device}."
            )


def _in_place_of(function: Gemm, call: Any) -> Gemm:
    """Gives `call` the name, signature and documentation of `function`."""
    wrapper: Any = functools.update_wrapper(call, function)
    wrapper.__module__ = "deep_gemm"  # where pickle will find it
    # torch.compile keeps only a few graphs for each code object, so each function needs its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return cast(Gemm, wrapper)


fp8_einsum = _in_place_of(gemmsmith.fp8_einsum, _fp8_einsum)
