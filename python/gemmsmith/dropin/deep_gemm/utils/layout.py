"""Scale layouts, and the alignment of groups: gemmsmith's, but for the two that take other arguments here."""

from deep_gemm import _layouts
from gemmsmith.utils.layout import *  # noqa: F403
from gemmsmith.utils.layout import __all__ as __all__

get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor = _layouts.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
get_theoretical_mk_alignment_for_contiguous_layout = _layouts.get_theoretical_mk_alignment_for_contiguous_layout
