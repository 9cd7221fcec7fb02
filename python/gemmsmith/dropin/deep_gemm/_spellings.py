"""Translates the keywords and argument orders of DeepGEMM 2.0 to 2.5, and of its forks, into those of 2.6.1.

Each old form is an error in 2.6.1, so no current call changes its meaning.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gemmsmith
from gemmsmith._arguments import check_integer

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

ROW_KEYWORDS = {"m_indices": "grouped_layout"}
K_KEYWORDS = {"ks": "ks_cpu", "ks_tensor": "grouped_layout"}
OVERLAP_KEYWORDS = dict.fromkeys(("enable_overlap", "max_block_n", "signal"))  # SGLang's, which have no successor

_ADDED_LATER = ("recipe_a", "ensure_zero_padding")  # in the middle of a signature


def with_old_spellings(
    function: Callable[..., None], old_keywords: Mapping[str, str | None] | None = None
) -> Callable[..., None]:
    """`function`, taking its old argument orders too, and the keys of `old_keywords` in place of their values."""
    name = function.__name__
    parameters = list(inspect.signature(function).parameters)
    unmoved = min((parameters.index(added) for added in _ADDED_LATER if added in parameters), default=len(parameters))
    renames = old_keywords or {}
    old_names = set(renames)  # PyTorch 2.8 cannot compile with a frozenset here

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> None:
        if len(arguments) > unmoved:
            arguments = _in_current_order(parameters, arguments)
        if keywords and not old_names.isdisjoint(keywords):
            _refuse_overlap(name, keywords)
            _rename(name, keywords, renames)
        function(*arguments, **keywords)

    call.__module__ = "deep_gemm"  # where pickle will find it
    return call


def transform_sf_into_required_layout(sf: Any, mn: int, k: int, *arguments: Any, **keywords: Any) -> Any:
    """As in gemmsmith. As up to 2.3, a triple without `is_sfa` describes `b`, and a pair may come as `recipe_ab`."""
    call = "transform_sf_into_required_layout"
    if _has_order_of_2_3(sf, arguments):
        names = ("recipe", "recipe_ab", "num_groups", "is_sfa", "disable_ue8m0_cast")
    else:
        names = ("recipe", "num_groups", "is_sfa", "disable_ue8m0_cast", "psum_layout")
    if len(arguments) > len(names):
        raise TypeError(f"{call}: {3 + len(arguments)} arguments were given, but it takes {3 + len(names)}.")
    options = dict(zip(names[: len(arguments)], arguments, strict=True))
    if twice := options.keys() & keywords.keys():
        raise TypeError(f"{call}: {min(twice)} was given both by position and by name. Give it once.")
    options |= keywords

    pair = options.pop("recipe_ab", None)
    recipe = options.get("recipe")
    if pair is not None:
        if recipe is not None:
            raise RuntimeError(f"{call}: recipe was given together with recipe_ab. Give one of them.")
        options.update(recipe=pair, is_sfa=None)
    elif _is_triple(recipe) and options.get("is_sfa") is None:
        options["is_sfa"] = False
    return gemmsmith.transform_sf_into_required_layout(sf, mn, k, **options)


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(*arguments: Any, **keywords: Any) -> Any:
    """As in gemmsmith. As up to 2.5, `gran_k` may be left out for 128, and `k_alignment` for the alignment setting."""
    _rename("get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", keywords, K_KEYWORDS)
    if len(arguments) < 4:
        keywords.setdefault("gran_k", 128)
    if len(arguments) < 5:
        keywords.setdefault("k_alignment", gemmsmith.get_mk_alignment_for_contiguous_layout())
    return gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(*arguments, **keywords)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """As in gemmsmith. With `num_groups`, as on the nv_dev branch, `expected_m` counts the rows of all groups."""
    call = "get_theoretical_mk_alignment_for_contiguous_layout"
    if num_groups is not None:
        check_integer(call, "num_groups", num_groups)
        if num_groups < 1:
            raise RuntimeError(f"{call}: num_groups is {num_groups}. Pass a positive count, or leave it out.")
        if expected_m is not None:
            check_integer(call, "expected_m", expected_m)
            expected_m = gemmsmith.utils.ceil_div(expected_m, num_groups)
    return gemmsmith.get_theoretical_mk_alignment_for_contiguous_layout(expected_m)


def _in_current_order(parameters: Sequence[str], arguments: Arguments) -> Arguments:
    for place, value in enumerate(arguments[: len(parameters)]):
        name = parameters[place]
        if name == "recipe_a" and isinstance(value, str):  # up to 2.2, compiled_dims stood here
            return *arguments[:place], None, None, *arguments[place:]
        # Up to 2.5, expected_m_for_psum_layout stood here, and was the last.
        is_hint = value is None or (isinstance(value, int) and value > 1)
        if name == "ensure_zero_padding" and is_hint and place == len(arguments) - 1:
            return *arguments[:place], True, value
    return arguments


def _refuse_overlap(call: str, keywords: Keywords) -> None:
    if keywords.get("enable_overlap"):
        raise RuntimeError(
            f"{call}: enable_overlap is True, but gemmsmith does not signal finished tiles. "
            "Start SGLang without --enable-single-batch-overlap."
        )


def _rename(call: str, keywords: Keywords, renames: Mapping[str, str | None]) -> None:
    """Gives each old keyword its current name, or drops it if it has none."""
    for old, current in renames.items():
        if old in keywords:
            value = keywords.pop(old)
            if current in keywords:
                raise TypeError(f"{call}: {old} is an old name of {current}, and both were given. Give one of them.")
            if current is not None:
                keywords[current] = value


def _has_order_of_2_3(sf: Any, arguments: Arguments) -> bool:
    """Whether the arguments from `recipe` on have `recipe_ab` in the place of `num_groups`."""
    if len(arguments) < 2:
        return False
    if arguments[1] is not None:
        return isinstance(arguments[1], (tuple, list))
    # In 2.6.1, scales in groups need `num_groups` before the next argument, and a triple needs that one as `is_sfa`.
    return len(arguments) > 2 and (getattr(sf, "ndim", 2) == 3 or (_is_triple(arguments[0]) and arguments[2] is None))


def _is_triple(recipe: object) -> bool:
    return isinstance(recipe, (tuple, list)) and len(recipe) == 3
