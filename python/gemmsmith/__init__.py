"""Fast FP8, FP4 and BF16 GEMMs for language models.

Importing the package touches neither the GPU nor the disk cache, and does not import PyTorch.
"""

import functools
import importlib
from typing import TYPE_CHECKING

from gemmsmith import testing as testing, utils as utils
from gemmsmith._distributed.moe import moe as moe
from gemmsmith._ops.batched import (
    batched_symm as batched_symm,
    batched_syrk as batched_syrk,
    einsum as einsum,
    fp8_einsum as fp8_einsum,
    fp8_gemm_nt_skip_head_mid as fp8_gemm_nt_skip_head_mid,
)
from gemmsmith._ops.cublaslt import (
    cublaslt_gemm_nn as cublaslt_gemm_nn,
    cublaslt_gemm_nt as cublaslt_gemm_nt,
    cublaslt_gemm_tn as cublaslt_gemm_tn,
    cublaslt_gemm_tt as cublaslt_gemm_tt,
    cublaslt_nvfp4_gemm_nt as cublaslt_nvfp4_gemm_nt,
)
from gemmsmith._ops.gemm import (
    bf16_gemm_nn as bf16_gemm_nn,
    bf16_gemm_nt as bf16_gemm_nt,
    bf16_gemm_tn as bf16_gemm_tn,
    bf16_gemm_tt as bf16_gemm_tt,
    fp4_gemm_nt as fp4_gemm_nt,
    fp8_fp4_gemm_nn as fp8_fp4_gemm_nn,
    fp8_fp4_gemm_nt as fp8_fp4_gemm_nt,
    fp8_fp4_gemm_tn as fp8_fp4_gemm_tn,
    fp8_fp4_gemm_tt as fp8_fp4_gemm_tt,
    fp8_gemm_nn as fp8_gemm_nn,
    fp8_gemm_nt as fp8_gemm_nt,
    fp8_gemm_tn as fp8_gemm_tn,
    fp8_gemm_tt as fp8_gemm_tt,
)
from gemmsmith._ops.grouped_mm import grouped_mm as grouped_mm
from gemmsmith._ops.indexer import (
    fp8_fp4_mqa_logits as fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits as fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits as fp8_mqa_logits,
    fp8_paged_mqa_logits as fp8_paged_mqa_logits,
    get_paged_mqa_logits_metadata as get_paged_mqa_logits_metadata,
)
from gemmsmith._ops.k_grouped import (
    k_grouped_bf16_gemm_tn_contiguous as k_grouped_bf16_gemm_tn_contiguous,
    k_grouped_fp8_gemm_nt_contiguous as k_grouped_fp8_gemm_nt_contiguous,
    k_grouped_fp8_gemm_tn_contiguous as k_grouped_fp8_gemm_tn_contiguous,
)
from gemmsmith._ops.linear import linear as linear
from gemmsmith._ops.m_grouped import (
    bf16_m_grouped_gemm_nt_masked as bf16_m_grouped_gemm_nt_masked,
    fp8_m_grouped_gemm_nt_masked as fp8_m_grouped_gemm_nt_masked,
    m_grouped_bf16_gemm_nn_contiguous as m_grouped_bf16_gemm_nn_contiguous,
    m_grouped_bf16_gemm_nt_contiguous as m_grouped_bf16_gemm_nt_contiguous,
    m_grouped_bf16_gemm_nt_masked as m_grouped_bf16_gemm_nt_masked,
    m_grouped_fp4_gemm_nt_contiguous as m_grouped_fp4_gemm_nt_contiguous,
    m_grouped_fp4_gemm_nt_masked as m_grouped_fp4_gemm_nt_masked,
    m_grouped_fp8_fp4_gemm_nn_contiguous as m_grouped_fp8_fp4_gemm_nn_contiguous,
    m_grouped_fp8_fp4_gemm_nt_contiguous as m_grouped_fp8_fp4_gemm_nt_contiguous,
    m_grouped_fp8_fp4_gemm_nt_masked as m_grouped_fp8_fp4_gemm_nt_masked,
    m_grouped_fp8_gemm_nn_contiguous as m_grouped_fp8_gemm_nn_contiguous,
    m_grouped_fp8_gemm_nt_contiguous as m_grouped_fp8_gemm_nt_contiguous,
    m_grouped_fp8_gemm_nt_masked as m_grouped_fp8_gemm_nt_masked,
)
from gemmsmith._ops.mlp import mlp as mlp
from gemmsmith._ops.pack_weight import pack_weight as pack_weight, unpack_weight as unpack_weight
from gemmsmith._ops.prenorm import tf32_hc_prenorm_gemm as tf32_hc_prenorm_gemm
from gemmsmith._ops.quantize import (
    dequantize as dequantize,
    quantize as quantize,
    quantize_with_transpose as quantize_with_transpose,
    swiglu_quantize as swiglu_quantize,
)
from gemmsmith._ops.scale_layouts import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor as get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_packed_ue8m0_tensor as get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor as get_mn_major_tma_aligned_tensor,
    get_tma_aligned_size as get_tma_aligned_size,
    transform_sf_into_required_layout as transform_sf_into_required_layout,
)
from gemmsmith._ops.settings import (
    are_deterministic_algorithms_enabled as are_deterministic_algorithms_enabled,
    get_k_alignment_for_contiguous_layout as get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout as get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout as get_mk_alignment_for_contiguous_layout,
    get_num_sms as get_num_sms,
    get_pdl as get_pdl,
    get_tc_util as get_tc_util,
    get_theoretical_mk_alignment_for_contiguous_layout as get_theoretical_mk_alignment_for_contiguous_layout,
    set_block_size_multiple_of as set_block_size_multiple_of,
    set_ignore_compile_dims as set_ignore_compile_dims,
    set_mk_alignment_for_contiguous_layout as set_mk_alignment_for_contiguous_layout,
    set_num_sms as set_num_sms,
    set_pdl as set_pdl,
    set_tc_util as set_tc_util,
    stats as stats,
    use_deterministic_algorithms as use_deterministic_algorithms,
)
from gemmsmith._ops.sparse_indexer import (
    fp8_fp4_paged_sparse_mqa_logits as fp8_fp4_paged_sparse_mqa_logits,
    fp8_fp4_sparse_mqa_logits as fp8_fp4_sparse_mqa_logits,
    get_paged_sparse_mqa_logits_metadata as get_paged_sparse_mqa_logits_metadata,
    get_sparse_mqa_logits_metadata as get_sparse_mqa_logits_metadata,
)
from gemmsmith._torch import compiler as _compiler

__version__ = "0.1.0"

# Everything that is imported above under its own name is public.
__all__ = ["testing", "utils"] + [name for name, value in dict(globals()).items() if callable(value)]

_compiler.load_operators = functools.partial(importlib.import_module, "gemmsmith.operators")

if TYPE_CHECKING:
    from gemmsmith import nn as nn
else:

    def __getattr__(name: str) -> object:
        if name == "nn":  # which imports PyTorch
            return importlib.import_module("gemmsmith.nn")
        raise AttributeError(f"module 'gemmsmith' has no attribute {name!r}")
