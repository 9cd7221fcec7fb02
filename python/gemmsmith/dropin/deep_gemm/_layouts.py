"""The layout functions that the servers call with other arguments than gemmsmith's, or for another result."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

import gemmsmith
from gemmsmith._ffi.arguments import check_integer, to_flag
from gemmsmith.utils import ceil_div


# With its signature, since callers look there for `use_padded_sf_layout`.
@functools.wraps(gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor, assigned=())
def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(*arguments: Any, **keywords: Any) -> Any:
    """As in gemmsmith. `k_alignment` may be left out for the alignment setting."""
    if len(arguments) < 5:
        keywords.setdefault("k_alignment", gemmsmith.get_mk_alignment_for_contiguous_layout())
    return gemmsmith.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(*arguments, **keywords)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """As in gemmsmith. With `num_groups`, `expected_m` counts the rows of all groups."""
    call = "get_theoretical_mk_alignment_for_contiguous_layout"
    if num_groups is not None:
        check_integer(call, "num_groups", num_groups)
        if num_groups < 1:
            raise RuntimeError(f"{call}: num_groups is {num_groups}. Pass a positive count, or leave it out.")
        if expected_m is not None:
            check_integer(call, "expected_m", expected_m)
            expected_m = ceil_div(expected_m, num_groups)
    return gemmsmith.get_theoretical_mk_alignment_for_contiguous_layout(expected_m)


def transform_sf_into_required_layout(
    sf: torch.Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
    psum_layout: torch.Tensor | None = None,
) -> torch.Tensor:
    """As in gemmsmith, with `expand_rows` where the servers expect each row to get packed scales of its own.

    That is on Blackwell, and on any device for blocks of 128x32, which only Mega MoE's shared experts have.
    """
    call = "transform_sf_into_required_layout"
    may_pack = not to_flag(call, "disable_ue8m0_cast", disable_ue8m0_cast)
    expand_rows = may_pack and (_is_on_blackwell(sf) or recipe in ((128, 32), [128, 32]))
    return gemmsmith.transform_sf_into_required_layout(
        sf, mn, k, recipe, num_groups, is_sfa, disable_ue8m0_cast, psum_layout, expand_rows
    )


def _is_on_blackwell(sf: object) -> bool:
    return isinstance(sf, torch.Tensor) and sf.is_cuda and torch.cuda.get_device_properties(sf.device).major >= 10
