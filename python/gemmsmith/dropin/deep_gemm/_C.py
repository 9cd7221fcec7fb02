"""What DeepGEMM's native module holds. A function that DeepGEMM spells as gemmsmith does is gemmsmith's own object."""

import os

import gemmsmith
from deep_gemm import _batch_invariance, _gemms, _mega_buffer
from deep_gemm._batch_invariance import get_deterministic_algorithms as get_deterministic_algorithms
from deep_gemm._gemms import fp8_einsum as fp8_einsum, tf32_hc_prenorm_gemm_dual as tf32_hc_prenorm_gemm_dual
from deep_gemm._layouts import (
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor as get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_theoretical_mk_alignment_for_contiguous_layout as get_theoretical_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout as transform_sf_into_required_layout,
)
from deep_gemm._logits import (
    fp8_fp4_mqa_logits as fp8_fp4_mqa_logits,
    fp8_fp4_mqa_logits_legacy as fp8_fp4_mqa_logits_legacy,
    fp8_fp4_paged_mqa_logits as fp8_fp4_paged_mqa_logits,
    get_mqa_logits_metadata as get_mqa_logits_metadata,
)
from gemmsmith import (
    cublaslt_gemm_nn as cublaslt_gemm_nn,
    cublaslt_gemm_nt as cublaslt_gemm_nt,
    cublaslt_gemm_tn as cublaslt_gemm_tn,
    cublaslt_gemm_tt as cublaslt_gemm_tt,
    cublaslt_nvfp4_gemm_nt as cublaslt_nvfp4_gemm_nt,
    fp8_fp4_paged_sparse_mqa_logits as fp8_fp4_paged_sparse_mqa_logits,
    fp8_fp4_sparse_mqa_logits as fp8_fp4_sparse_mqa_logits,
    fp8_mqa_logits as fp8_mqa_logits,
    fp8_paged_mqa_logits as fp8_paged_mqa_logits,
    get_k_alignment_for_contiguous_layout as get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout as get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout as get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_packed_ue8m0_tensor as get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor as get_mn_major_tma_aligned_tensor,
    get_num_sms as get_num_sms,
    get_paged_mqa_logits_metadata as get_paged_mqa_logits_metadata,
    get_paged_sparse_mqa_logits_metadata as get_paged_sparse_mqa_logits_metadata,
    get_pdl as get_pdl,
    get_sparse_mqa_logits_metadata as get_sparse_mqa_logits_metadata,
    get_tc_util as get_tc_util,
    get_tma_aligned_size as get_tma_aligned_size,
    set_block_size_multiple_of as set_block_size_multiple_of,
    set_ignore_compile_dims as set_ignore_compile_dims,
    set_mk_alignment_for_contiguous_layout as set_mk_alignment_for_contiguous_layout,
    set_num_sms as set_num_sms,
    set_pdl as set_pdl,
    set_tc_util as set_tc_util,
    use_deterministic_algorithms as use_deterministic_algorithms,
)
from gemmsmith._ffi import native

fp8_gemm_nt = _gemms.with_epilogue(gemmsmith.fp8_gemm_nt)
fp8_gemm_nn = _gemms.with_epilogue(gemmsmith.fp8_gemm_nn)
fp8_gemm_tn = _gemms.with_epilogue(gemmsmith.fp8_gemm_tn)
fp8_gemm_tt = _gemms.with_epilogue(gemmsmith.fp8_gemm_tt)
bf16_gemm_nt = _gemms.with_epilogue(gemmsmith.bf16_gemm_nt)
bf16_gemm_nn = _gemms.with_epilogue(gemmsmith.bf16_gemm_nn)
bf16_gemm_tn = _gemms.with_epilogue(gemmsmith.bf16_gemm_tn)
bf16_gemm_tt = _gemms.with_epilogue(gemmsmith.bf16_gemm_tt)
m_grouped_fp8_gemm_nt_contiguous = _gemms.with_epilogue(gemmsmith.m_grouped_fp8_gemm_nt_contiguous)
m_grouped_fp8_gemm_nn_contiguous = _gemms.with_epilogue(gemmsmith.m_grouped_fp8_gemm_nn_contiguous)
m_grouped_bf16_gemm_nt_contiguous = _gemms.with_epilogue(gemmsmith.m_grouped_bf16_gemm_nt_contiguous)
m_grouped_bf16_gemm_nn_contiguous = _gemms.with_epilogue(gemmsmith.m_grouped_bf16_gemm_nn_contiguous)
m_grouped_fp8_gemm_nt_masked = _gemms.without_overlap(_gemms.with_epilogue(gemmsmith.m_grouped_fp8_gemm_nt_masked))
m_grouped_bf16_gemm_nt_masked = _gemms.with_epilogue(gemmsmith.m_grouped_bf16_gemm_nt_masked)
k_grouped_fp8_gemm_nt_contiguous = _gemms.with_epilogue(gemmsmith.k_grouped_fp8_gemm_nt_contiguous)
k_grouped_fp8_gemm_tn_contiguous = _gemms.with_epilogue(gemmsmith.k_grouped_fp8_gemm_tn_contiguous)
k_grouped_bf16_gemm_tn_contiguous = _gemms.with_epilogue(gemmsmith.k_grouped_bf16_gemm_tn_contiguous)
einsum = _gemms.with_epilogue(gemmsmith.einsum)
batched_symm = _gemms.served(gemmsmith.batched_symm)
batched_syrk = _gemms.served(gemmsmith.batched_syrk)
fp8_gemm_nt_skip_head_mid = _gemms.served(gemmsmith.fp8_gemm_nt_skip_head_mid)
tf32_hc_prenorm_gemm = _gemms.served(gemmsmith.tf32_hc_prenorm_gemm)

fp8_fp4_gemm_nt = fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata


def shutdown() -> None:
    """Does nothing: the library needs no clean-up before the process ends, and later calls work."""


# The functions above are also in `deep_gemm` itself. Those below are only here, as in DeepGEMM.
__all__ = [name for name, value in dict(globals()).items() if callable(value)]

get_block_m_for_mega_moe = _mega_buffer.get_block_m_for_mega_moe
get_symm_buffer_size_for_mega_moe = _mega_buffer.get_symm_buffer_size_for_mega_moe
get_token_alignment_for_mega_moe = _mega_buffer.get_token_alignment_for_mega_moe


def init(library_root: object, cuda_home: object = None) -> None:
    """Applies the DG_* variables, without starting CUDA. Neither path is needed: the kernels use no headers."""
    native.add_deep_gemm_cache_folder()
    _batch_invariance.follow_variables()
    if any(os.environ.get(name, "") not in ("", "0") for name in ("DG_JIT_DEBUG", "DG_PRINT_CONFIGS")):
        os.environ.setdefault("GEMMSMITH_LOG", "1")
