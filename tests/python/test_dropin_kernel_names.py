"""DeepGEMM's tests find a call's kernel in a profile by a part of its name, and divide by its time."""

from functools import partial

import pytest
import torch

from support.data import A_BLOCK, BF16, ExactData
from support.dropin import deep_gemm
from support.dropin_cases import GROUPS, PAGE, Contiguous, Dense, Gemm, Indexer, K, Masked, N, Prenorm, int32

FP8_NAMES = ("gemm_", "fp8_gemm")
BF16_NAMES = ("bf16_gemm",)
CUBLASLT_NAMES = ("nvjet", "reduce", "gemv", "gemm")


def gemms(device):
    for fp8, kind, names in [(True, "fp8", FP8_NAMES), (False, "bf16", BF16_NAMES)]:
        case = Dense(device, fp8)
        yield f"{kind}_gemm_nt", (case.a, case.b, case.d), names
        case = Contiguous(device, fp8)
        yield f"m_grouped_{kind}_gemm_nt_contiguous", (case.a, case.b, case.d, case.layout), names
        case = Masked(device, fp8)
        yield f"m_grouped_{kind}_gemm_nt_masked", (case.a, case.b, case.d, case.counts, 12), names
    case = Dense(device)
    with_gaps = case.d.new_empty(len(case.d), N + 64)
    yield "fp8_gemm_nt_skip_head_mid", (case.a, case.b, with_gaps, (128, 64, 128)), FP8_NAMES
    case = Prenorm(device)
    yield "tf32_hc_prenorm_gemm", (case.a, case.b, case.d, case.squares, 2), ("tf32_hc_prenorm_gemm",)


def groups_along_k(device):
    data = ExactData(device)
    d = torch.zeros(1, N, N, device=device)
    lengths = ([K], int32([K], device))
    values, scales = data.quantized((N, K), A_BLOCK)
    pair = (values.flatten(), scales)
    yield "k_grouped_fp8_gemm_nt_contiguous", (pair, pair, d, *lengths, d), FP8_NAMES
    x = data.values((K, N), BF16)
    yield "k_grouped_bf16_gemm_tn_contiguous", (x, x, d, *lengths, d), BF16_NAMES


def einsums(device):
    data = ExactData(device)
    x = data.values((8, 128, 64), BF16)
    sums = torch.zeros(128, 128, device=device)
    yield "einsum", ("bmk,bnk->mn", x, x, sums, sums), ("bmn_bnk_mn_gemm_impl",)
    weights = data.values((GROUPS, N, K), BF16)
    inputs, outputs = (data.values((4, GROUPS, size), BF16) for size in (K, N))
    yield "einsum", ("bhr,hdr->bhd", inputs, weights, outputs), ("gemm",)
    yield "einsum", ("bhd,hdr->bhr", outputs.clone(), weights, inputs.clone()), ("gemm",)
    case = Gemm(device, (GROUPS, 4, K), (GROUPS, N, K), True, BF16)
    yield "fp8_einsum", ("bhr,hdr->bhd", data.quantized(inputs.shape, A_BLOCK), case.b, outputs), FP8_NAMES


def cublaslt(device):
    """The first name must match. The others need only be unambiguous."""
    x = ExactData(device).values((1024, 1024), BF16)
    yield "cublaslt_gemm_nt", (x, x, torch.empty_like(x)), CUBLASLT_NAMES
    d = x.new_empty(256, 4, 256)
    yield "einsum", ("bhr,hdr->bhd", x.view(256, 4, 1024), x.view(4, 256, 1024), d, None, True), CUBLASLT_NAMES


def indexer(device):
    case = Indexer(device)
    yield "fp8_mqa_logits", (case.q, case.kv, case.weights, case.starts, case.ends), ("mqa_logits",)
    lengths = case.ends.view(2, 2)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    arguments = (case.paged_q, case.cache, case.weights, lengths, case.table, metadata, case.LENGTH)
    yield "fp8_paged_mqa_logits", arguments, ("paged_mqa_logits",)


def scale_layouts(device):
    scales = torch.ones(8, 256, device=device)
    yield "get_mn_major_tma_aligned_tensor", (scales,), ("transpose",)
    yield "get_mn_major_tma_aligned_packed_ue8m0_tensor", (scales,), ("pack_fp32_into_ue8m0",)
    arguments = (scales, int32([1024], device), [1024], 128, 128)
    yield "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor", arguments, ("pack_fp32_into_ue8m0",)


def legacy(device):
    case = Contiguous(device, fp8=False)
    arguments = (case.a, case.b, case.d, case.layout)
    yield "m_grouped_bf16_gemm_nt_contiguous_tl", arguments, ("m_grouped_bf16_gemm_contiguous_tl_impl",)
    x = case.b[0]
    handle = (torch.arange(N, dtype=torch.int32, device=device), int32([0], device), int32([N], device))
    arguments = (x, x, torch.zeros(1, K, K, device=device), handle, True)
    names = ("b_fused_k_grouped_bf16_gemm_contiguous_tl_impl",)
    yield "b_fused_k_grouped_bf16_gemm_tn_contiguous_tl", arguments, names


def calls(device):
    for family in (legacy, gemms, groups_along_k, einsums, cublaslt, indexer, scale_layouts):
        for name, arguments, kernels in family(device):
            label = f"{name} {arguments[0]}" if isinstance(arguments[0], str) else name
            yield (
                label,
                partial(getattr(deep_gemm.legacy if family is legacy else deep_gemm, name), *arguments),
                kernels,
            )


@pytest.mark.gpu
def test_exactly_one_kernel_carries_each_name():
    faults = []
    for label, call, names in calls(torch.device("cuda")):
        try:
            times = deep_gemm.testing.bench_kineto(call, names, num_tests=3, flush_l2=False)
        except (AssertionError, RuntimeError) as error:
            faults.append(f"{label}: {error}")
            continue
        if not all(times[:1] if names is CUBLASLT_NAMES else times):
            faults.append(f"{label}: {names} took {times}")
    assert not faults, "\n".join(faults)
