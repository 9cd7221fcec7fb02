"""What DeepGEMM's native module holds. A function whose spelling has never changed is gemmsmith's own object."""

import os

import gemmsmith
from deep_gemm._mega_buffer import get_ring_limit_for_mega_moe as get_ring_limit_for_mega_moe
from deep_gemm._mega_buffer import get_symm_buffer_size_for_mega_moe as get_symm_buffer_size_for_mega_moe
from deep_gemm._mega_buffer import get_token_alignment_for_mega_moe as get_token_alignment_for_mega_moe
from deep_gemm._spellings import (
    K_KEYWORDS,
    OVERLAP_KEYWORDS,
    ROW_KEYWORDS,
    get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_theoretical_mk_alignment_for_contiguous_layout,
    transform_sf_into_required_layout,
    with_old_spellings,
)
from gemmsmith import (
    _native,
    batched_symm,
    batched_syrk,
    bf16_gemm_nn,
    bf16_gemm_nt,
    bf16_gemm_tn,
    bf16_gemm_tt,
    bf16_m_grouped_gemm_nt_masked,
    cublaslt_gemm_nn,
    cublaslt_gemm_nt,
    cublaslt_gemm_tn,
    cublaslt_gemm_tt,
    cublaslt_nvfp4_gemm_nt,
    einsum,
    fp8_einsum,
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_gemm_nt_skip_head_mid,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_k_alignment_for_contiguous_layout,
    get_m_alignment_for_contiguous_layout,
    get_mk_alignment_for_contiguous_layout,
    get_mn_major_tma_aligned_packed_ue8m0_tensor,
    get_mn_major_tma_aligned_tensor,
    get_num_sms,
    get_paged_mqa_logits_metadata,
    get_pdl,
    get_tc_util,
    get_tma_aligned_size,
    m_grouped_bf16_gemm_nt_masked,
    set_block_size_multiple_of,
    set_ignore_compile_dims,
    set_mk_alignment_for_contiguous_layout,
    set_num_sms,
    set_pdl,
    set_tc_util,
    tf32_hc_prenorm_gemm,
    use_deterministic_algorithms,
)

__all__ = [
    "batched_symm",
    "batched_syrk",
    "bf16_gemm_nn",
    "bf16_gemm_nt",
    "bf16_gemm_tn",
    "bf16_gemm_tt",
    "bf16_m_grouped_gemm_nt_masked",
    "cublaslt_gemm_nn",
    "cublaslt_gemm_nt",
    "cublaslt_gemm_tn",
    "cublaslt_gemm_tt",
    "cublaslt_nvfp4_gemm_nt",
    "einsum",
    "fp4_gemm_nt",
    "fp8_einsum",
    "fp8_fp4_gemm_nn",
    "fp8_fp4_gemm_nt",
    "fp8_fp4_gemm_tn",
    "fp8_fp4_gemm_tt",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_gemm_nn",
    "fp8_gemm_nt",
    "fp8_gemm_nt_skip_head_mid",
    "fp8_gemm_tn",
    "fp8_gemm_tt",
    "fp8_m_grouped_gemm_nt_masked",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "get_pdl",
    "get_tc_util",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "k_grouped_bf16_gemm_tn_contiguous",
    "k_grouped_fp8_gemm_nt_contiguous",
    "k_grouped_fp8_gemm_tn_contiguous",
    "m_grouped_bf16_gemm_nn_contiguous",
    "m_grouped_bf16_gemm_nt_contiguous",
    "m_grouped_bf16_gemm_nt_masked",
    "m_grouped_fp4_gemm_nt_contiguous",
    "m_grouped_fp4_gemm_nt_masked",
    "m_grouped_fp8_fp4_gemm_nn_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_contiguous",
    "m_grouped_fp8_fp4_gemm_nt_masked",
    "m_grouped_fp8_gemm_nn_contiguous",
    "m_grouped_fp8_gemm_nt_contiguous",
    "m_grouped_fp8_gemm_nt_masked",
    "set_block_size_multiple_of",
    "set_ignore_compile_dims",
    "set_mk_alignment_for_contiguous_layout",
    "set_num_sms",
    "set_pdl",
    "set_tc_util",
    "tf32_hc_prenorm_gemm",
    "transform_sf_into_required_layout",
    "use_deterministic_algorithms",
]

fp8_gemm_nt = with_old_spellings(gemmsmith.fp8_gemm_nt)
fp8_gemm_nn = with_old_spellings(gemmsmith.fp8_gemm_nn)
fp8_gemm_tn = with_old_spellings(gemmsmith.fp8_gemm_tn)
fp8_gemm_tt = with_old_spellings(gemmsmith.fp8_gemm_tt)
m_grouped_fp8_gemm_nt_contiguous = with_old_spellings(gemmsmith.m_grouped_fp8_gemm_nt_contiguous, ROW_KEYWORDS)
m_grouped_fp8_gemm_nn_contiguous = with_old_spellings(gemmsmith.m_grouped_fp8_gemm_nn_contiguous, ROW_KEYWORDS)
m_grouped_bf16_gemm_nt_contiguous = with_old_spellings(gemmsmith.m_grouped_bf16_gemm_nt_contiguous, ROW_KEYWORDS)
m_grouped_bf16_gemm_nn_contiguous = with_old_spellings(gemmsmith.m_grouped_bf16_gemm_nn_contiguous, ROW_KEYWORDS)
m_grouped_fp8_gemm_nt_masked = with_old_spellings(gemmsmith.m_grouped_fp8_gemm_nt_masked, OVERLAP_KEYWORDS)
k_grouped_fp8_gemm_nt_contiguous = with_old_spellings(gemmsmith.k_grouped_fp8_gemm_nt_contiguous, K_KEYWORDS)
k_grouped_fp8_gemm_tn_contiguous = with_old_spellings(gemmsmith.k_grouped_fp8_gemm_tn_contiguous, K_KEYWORDS)
k_grouped_bf16_gemm_tn_contiguous = with_old_spellings(gemmsmith.k_grouped_bf16_gemm_tn_contiguous, K_KEYWORDS)

fp8_fp4_gemm_nt = fp8_gemm_nt
fp8_fp4_gemm_nn = fp8_gemm_nn
fp8_fp4_gemm_tn = fp8_gemm_tn
fp8_fp4_gemm_tt = fp8_gemm_tt
m_grouped_fp8_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp8_fp4_gemm_nn_contiguous = m_grouped_fp8_gemm_nn_contiguous
m_grouped_fp8_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp4_gemm_nt = fp8_gemm_nt
m_grouped_fp4_gemm_nt_contiguous = m_grouped_fp8_gemm_nt_contiguous
m_grouped_fp4_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked
fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_gemm_nt_masked


def init(library_root: object, cuda_home: object) -> None:
    """Makes the DG_* variables count, without starting CUDA. Neither path is needed: the kernels use no headers."""
    _native.add_deep_gemm_cache_folder()
    _native.ask_for_portable_notice()
    if any(os.environ.get(name, "") not in ("", "0") for name in ("DG_JIT_DEBUG", "DG_PRINT_CONFIGS")):
        os.environ.setdefault("GEMMSMITH_LOG", "1")
