"""Fast FP8 matrix products for language models.

Importing the package touches neither the GPU nor the disk cache, and does not import PyTorch.
"""

from gemmsmith import testing
from gemmsmith._gemm import fp8_gemm_nt
from gemmsmith._quantize import dequantize, quantize
from gemmsmith._settings import (
    get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_num_sms,
    get_pdl,
    get_tc_util,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_block_size_multiple_of,
    set_ignore_compile_dims,
    set_mk_alignment_for_contiguous_layout,
    set_num_sms,
    set_pdl,
    set_tc_util,
    stats,
)

__version__ = "0.1.0"

__all__ = [
    "dequantize",
    "fp8_gemm_nt",
    "get_k_alignment_for_contiguous_layout",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_num_sms",
    "get_pdl",
    "get_tc_util",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "quantize",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "stats",
    "testing",
]
