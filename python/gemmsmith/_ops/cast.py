"""GEMMs and einsums whose result is cast: to FP8 with scales, or by one of DeepGEMM's epilogue classes.

They all run as one operator. So the usual operators keep a plain tensor as `d`, and their calls cost no more host time.
"""

import re
from collections.abc import Sequence
from typing import Any

from gemmsmith._ffi import native
from gemmsmith._ffi.arguments import Pair, Tensor, check_compiled_dims, split_pair, to_flag, wrong_type
from gemmsmith._ops.binding import plain, scaled
from gemmsmith._ops.k_grouped import _PER_ROW
from gemmsmith._torch import compiler
from gemmsmith._torch.declaration import DECLARED
from gemmsmith._torch.decorator import operator

# The functions whose result can be cast, each with the place of `d` among its arguments.
OUTPUT_PLACES = {
    name: declaration.names.index("d")
    for name, declaration in DECLARED.items()
    if re.fullmatch(r"(\w_grouped_)?(fp8|bf16)_gemm_[nt]{2}(_contiguous|_masked)?|(fp8_)?einsum", name)
}
_RENAMED = {"masked_m": "grouped_layout", "expected_m_for_psum_layout": "expected_m"}
_FLAGS = ("constant_weights", "use_cublaslt", "use_psum_layout", "use_padded_sf_layout")
_FLAGS_WITHOUT_EFFECT = ("disable_ue8m0_cast", "ensure_zero_padding")


def call_with_cast(call: str, arguments: dict[str, Any], **cast: Any) -> None:
    """Runs a function of `OUTPUT_PLACES` on its arguments by name. `d` may be a pair. The compiler traces this."""
    keywords: dict[str, Any] = {}
    for name, value in arguments.items():
        if name == "compiled_dims":
            check_compiled_dims(call, value)
        elif name in _FLAGS_WITHOUT_EFFECT:
            to_flag(call, name, value)
        elif name in _FLAGS and value is not None:
            keywords[name] = to_flag(call, name, value)
        elif name != "recipe" or compiler.is_compiling() or value is not _PER_ROW:  # which stands for no recipe
            keywords[_RENAMED.get(name, name)] = value
    if isinstance(keywords["d"], (tuple, list)):
        keywords["d"], keywords["d_scales"] = split_pair(call, "d", keywords["d"])
        if keywords["d_scales"] is None:
            raise wrong_type(call, "d's scales", None, "a tensor")
    gemm_with_cast(call, **keywords, **cast)


@operator(writes="d d_scales clamped_count")
def gemm_with_cast(
    call: str,
    a: Tensor | Pair,
    b: Tensor | Pair,
    d: Tensor,
    d_scales: Tensor | None = None,
    c: Tensor | None = None,
    bias: Tensor | None = None,
    alpha: float | None = None,
    recipe: Sequence[int] | None = None,
    recipe_a: Sequence[int] | None = None,
    recipe_b: Sequence[int] | None = None,
    constant_weights: bool = False,
    expr: str = "",
    use_cublaslt: bool = False,
    grouped_layout: Tensor | None = None,
    use_psum_layout: bool = False,
    expected_m: int | None = None,
    ks_cpu: Sequence[int] | None = None,
    use_padded_sf_layout: bool | None = None,
    block: int = 0,
    stochastic: bool = False,
    tiled_scales: bool = False,
    clamp_value: float | None = None,
    least_magnitude: float = 0.0,
    clamped_count: Tensor | None = None,
) -> None:
    """The function named `call`. The arguments from `block` on are those of `CastArguments` (src/ops/gemm/cast.h)."""
    operands = scaled(call, a, b, recipe, recipe_a, recipe_b, False) if "fp8" in call else plain(a, b)
    groups = grouped_layout, use_psum_layout, expected_m, ks_cpu, use_padded_sf_layout
    cast = d_scales, block, stochastic, tiled_scales, clamp_value, least_magnitude, clamped_count
    native.gemm_with_cast(call, *operands, d, alpha, c, bias, constant_weights, expr, use_cublaslt, *groups, *cast)
