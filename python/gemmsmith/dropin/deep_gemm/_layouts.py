"""The layout functions that vLLM calls with other arguments than gemmsmith's."""

import functools
from typing import Any

import gemmsmith
from gemmsmith._ffi.arguments import check_integer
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
