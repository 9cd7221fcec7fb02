"""The calls that each framework makes to `deep_gemm`, spelled as it spells them, with their results checked.

`python -m support.frameworks DEVICE` makes those of the servers, which need only the kernels that `warmup` compiles.
"""

import json
import math
import sys

import pytest
import torch

import gemmsmith
from support.data import A_BLOCK, B_BLOCK, BF16, FP8, ExactData, RandomData, each_part, real_values, transposed
from support.dropin import deep_gemm

GROUPS = 3
N = 256
K = 384
HEADS = 64
HEAD_SIZE = 128
PAGE = 64


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


class Product:
    """Exact operands, an output full of NaN, and what it should become."""

    def __init__(self, device, a_shape, b_shape, fp8, dtype):
        self.data = ExactData(device)
        self.a = self.data.quantized(a_shape, A_BLOCK) if fp8 else self.data.values(a_shape, BF16)
        self.b = self.data.quantized(b_shape, B_BLOCK) if fp8 else self.data.values(b_shape, BF16)
        self.d = torch.full((*a_shape[:-1], N), math.nan, dtype=dtype, device=device)
        self.expected = real_values(self.a, A_BLOCK) @ real_values(self.b, B_BLOCK).mT

    def spoil(self, rows):
        """Puts NaN in rows of `a` that the call must not use. In FP8, their scales get it."""
        (self.a if isinstance(self.a, torch.Tensor) else self.a[1])[rows] = math.nan

    def verify(self):
        self.data.judge(self.d, self.expected)
        self.d.fill_(math.nan)


class Dense(Product):
    def __init__(self, device, fp8=True, m=37, dtype=BF16):
        super().__init__(device, (m, K), (N, K), fp8, dtype)


class Contiguous(Product):
    """M is no multiple of the alignment, and the padding holds NaN."""

    def __init__(self, device, fp8=True, dtype=BF16, alignment=128):
        self.layout = int32([0] * 50 + [-1] * (alignment - 50) + [2] * 41, device)
        self.ends = int32([50, alignment, alignment + 41], device)
        m = len(self.layout)
        super().__init__(device, (m, K), (GROUPS, N, K), fp8, dtype)
        self.expected = self.expected[self.layout.clamp_min(0).long(), torch.arange(m, device=device)]
        self.expected[self.layout < 0] = 0
        self.spoil(self.layout < 0)


class Masked(Product):
    def __init__(self, device, fp8=True):
        super().__init__(device, (GROUPS, 32, K), (GROUPS, N, K), fp8, BF16)
        self.counts = int32([5, 0, 32], device)
        self.in_use = torch.arange(32, device=device) < self.counts[:, None]
        self.spoil(~self.in_use)

    def verify(self):
        self.data.judge(self.d[self.in_use], self.expected[self.in_use])
        self.d.fill_(math.nan)


class Indexer:
    """Two requests of two tokens each. The unpaged calls see the keys in order, as those of one request."""

    LENGTH = 3 * PAGE

    def __init__(self, device):
        data = ExactData(device)
        self.q = data.values((4, HEADS, HEAD_SIZE), FP8)
        self.weights = data.values((4, HEADS), torch.float32)
        keys, scales = data.quantized((self.LENGTH, HEAD_SIZE), A_BLOCK)
        self.kv = keys, scales.flatten()
        self.paged_q = self.q.view(2, 2, HEADS, HEAD_SIZE)
        pages = [tensor.view(torch.uint8).reshape(3, -1) for tensor in self.kv]
        self.cache = torch.cat(pages, dim=1).flip(0).view(3, PAGE, 1, HEAD_SIZE + 4)
        self.table = int32([[2, 1, 0]] * 2, device)
        self.starts = int32([0, 0, 0, 0], device)
        self.ends = int32([69, 70, 149, 150], device)
        scores = (self.q.float().double() @ real_values((keys, scales), A_BLOCK).T).relu()
        self.expected = (self.weights.double()[:, :, None] * scores).sum(dim=1)
        self.is_seen = torch.arange(self.LENGTH, device=device) < self.ends[:, None]

    def verify(self, logits, is_clean):
        assert (logits.shape, logits.dtype) == (self.expected.shape, torch.float32)
        RandomData(logits.device).judge(logits[self.is_seen], self.expected[self.is_seen])
        assert not is_clean or logits[~self.is_seen].isneginf().all()


class Prenorm:
    def __init__(self, device, splits=2):
        self.data = ExactData(device)
        self.a = self.data.values((13, 512), BF16)
        self.b = self.data.values((24, 512), torch.float32)
        self.d = torch.full((splits, 13, 24), math.nan, device=device)
        self.squares = torch.full((splits, 13), math.nan, device=device)

    def verify(self):
        self.data.judge(self.d.sum(dim=0), self.a.double() @ self.b.double().T)
        self.data.judge(self.squares.sum(dim=0), self.a.double().square().sum(dim=1))


def look_up(*names):
    """As vLLM does, which takes a missing name for a missing feature."""
    functions = [getattr(deep_gemm, name, None) for name in names]
    assert all(map(callable, functions)), names
    return functions


def vllm_2025(device):
    gemm, grouped, masked = look_up("fp8_gemm_nt", "m_grouped_fp8_gemm_nt_contiguous", "fp8_m_grouped_gemm_nt_masked")
    mn_major, get_alignment = look_up("get_mn_major_tma_aligned_tensor", "get_mk_alignment_for_contiguous_layout")
    for m in (1, 37, 300):
        case = Dense(device, m=m)
        gemm((case.a[0], mn_major(case.a[1])), case.b, case.d, disable_ue8m0_cast=False)
        case.verify()
    case = Contiguous(device, alignment=get_alignment())
    grouped(case.a, case.b, case.d, case.layout, disable_ue8m0_cast=True)
    case.verify()
    case = Masked(device)
    masked(case.a, case.b, case.d, case.counts, 12, disable_ue8m0_cast=False)
    case.verify()

    logits, paged_logits = look_up("fp8_mqa_logits", "fp8_paged_mqa_logits")
    get_metadata, get_num_sms = look_up("get_paged_mqa_logits_metadata", "get_num_sms")
    case = Indexer(device)
    case.verify(logits(case.q, case.kv, case.weights, case.starts, case.ends), is_clean=True)
    lengths = int32([70, 150], device)
    metadata = torch.empty(get_num_sms() + 1, 2, dtype=torch.int32, device=device)
    metadata[:] = get_metadata(lengths, PAGE, get_num_sms())
    result = paged_logits(
        case.paged_q, case.cache, case.weights, lengths, case.table, metadata, case.LENGTH, clean_logits=True
    )
    case.verify(result, is_clean=True)


def vllm_2026(device):
    deep_gemm.set_pdl(True)
    case = Dense(device, fp8=False, dtype=torch.float32)
    deep_gemm.cublaslt_gemm_nt(case.a, case.b, case.d)
    case.verify()

    # It changes the alignment and the SM limit around a call, and prepares the weights' scales once.
    usual = deep_gemm.get_mk_alignment_for_contiguous_layout()
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(91, GROUPS) == 128
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    deep_gemm.set_num_sms(max(deep_gemm.get_num_sms() - 20, 1))
    case = Contiguous(device, alignment=64)
    scales = deep_gemm.transform_sf_into_required_layout(
        sf=case.b[1], mn=N, k=K, recipe=(1, 128, 128), num_groups=GROUPS, is_sfa=False, disable_ue8m0_cast=True
    )
    deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(
        case.a, (case.b[0], scales), case.d, case.layout, recipe_a=A_BLOCK, recipe_b=B_BLOCK, disable_ue8m0_cast=False
    )
    deep_gemm.set_mk_alignment_for_contiguous_layout(usual)
    deep_gemm.set_num_sms(0)
    case.verify()

    case = Product(device, (GROUPS, 5, K), (GROUPS, N, K), True, BF16)
    tokens_first = each_part(case.a, lambda tensor: tensor.transpose(0, 1).contiguous())
    d = case.d.view(5, GROUPS, N)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", tokens_first, case.b, d, recipe=(1, 128, 128))
    case.data.judge(d.transpose(0, 1), case.expected)

    case = Prenorm(device)
    deep_gemm.tf32_hc_prenorm_gemm(case.a, case.b, case.d, case.squares, 2)
    case.verify()

    case = Indexer(device)
    result = deep_gemm.fp8_fp4_mqa_logits(
        (case.q, None), case.kv, case.weights, case.starts, case.ends, clean_logits=False
    )
    case.verify(result, is_clean=False)
    lengths = case.ends.view(2, 2)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE, deep_gemm.get_num_sms())
    result = deep_gemm.fp8_fp4_paged_mqa_logits(
        (case.paged_q, None), case.cache, case.weights, lengths, case.table, metadata, case.LENGTH, clean_logits=False
    )
    case.verify(result, is_clean=False)

    scales = ExactData(device).quantized((12, 1024), A_BLOCK)[1]
    packed = deep_gemm.pack_ue8m0_to_int(scales)
    assert torch.equal(deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales), packed)
    by_group = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
        scales.T.contiguous(), int32([512, 512], device), [512, 512], 128
    )
    assert torch.equal(by_group, packed.T)


def sglang_warm_up(device):
    """Every M from 1, on uninitialised data. The CPU has nothing to compile, and computes as ever."""
    most = 256 if device.type == "cuda" else 4
    a = torch.empty(most, K, dtype=FP8, device=device), torch.empty(most, K // 128, device=device)
    b = torch.empty(N, K, dtype=FP8, device=device), torch.empty(N // 128, K // 128, device=device)
    d = torch.ones(most, N, dtype=BF16, device=device)
    layout = torch.zeros(most, dtype=torch.int32, device=device)
    launches = gemmsmith.stats()["launches"]

    old_mode = deep_gemm.get_compile_mode()
    deep_gemm.set_compile_mode(1)
    try:
        assert deep_gemm.get_compile_mode() == 1
        for m in range(1, most + 1):
            deep_gemm.fp8_gemm_nt((a[0][:m], a[1][:m]), b, d[:m])
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, (b[0][None], b[1][None]), d, m_indices=layout)
    finally:
        deep_gemm.set_compile_mode(old_mode)
    assert gemmsmith.stats()["launches"] == launches
    assert device.type == "cpu" or (d == 1).all()


def sglang(device):
    from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor

    deep_gemm.set_pdl(True)
    sglang_warm_up(device)
    case = Dense(device)
    for gemm in (deep_gemm.fp8_gemm_nt, deep_gemm.fp8_fp4_gemm_nt):
        gemm((case.a[0], get_mn_major_tma_aligned_tensor(case.a[1])), case.b, case.d)
        case.verify()
    case = Dense(device, fp8=False)
    deep_gemm.bf16_gemm_nt(case.a, case.b, case.d)
    case.verify()

    case = Contiguous(device, alignment=deep_gemm.get_mk_alignment_for_contiguous_layout())
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, m_indices=case.layout)
    case.verify()
    case = Contiguous(device, fp8=False)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(case.a, case.b, case.d, case.layout)
    case.verify()

    case = Masked(device)
    with pytest.raises(RuntimeError, match="enable_overlap is True"):
        deep_gemm.fp8_m_grouped_gemm_nt_masked(
            case.a, case.b, case.d, case.counts, 12, enable_overlap=True, max_block_n=256, signal=case.counts
        )
    assert case.d.isnan().all()
    usual = deep_gemm.get_num_sms()
    deep_gemm.set_num_sms(max(usual - 3, 1))
    a = case.a[0], get_mn_major_tma_aligned_tensor(case.a[1])
    deep_gemm.fp8_m_grouped_gemm_nt_masked(a, case.b, case.d, masked_m=case.counts, expected_m=12)
    deep_gemm.set_num_sms(usual)
    case.verify()
    case = Masked(device, fp8=False)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(case.a, case.b, case.d, case.counts, 12)
    case.verify()

    case = Prenorm(device)
    deep_gemm.tf32_hc_prenorm_gemm(case.a, case.b, case.d, case.squares, num_splits=2)
    case.verify()


def transformers(device):
    """Row-major scales, the row layout with spoiled padding, weights in either order, and at times an FP16 output."""
    case = Dense(device, dtype=torch.float16)
    a = deep_gemm.utils.per_token_cast_to_fp8(real_values(case.a, A_BLOCK).to(BF16), use_ue8m0=True, gran_k=128)
    scales = deep_gemm.transform_sf_into_required_layout(case.b[1], N, K, recipe=(128, 128))
    deep_gemm.fp8_fp4_gemm_nt(a, (case.b[0], scales), case.d)
    case.verify()
    for fp8, kind in [(True, "fp8_fp4"), (False, "bf16")]:
        case = Contiguous(device, fp8, alignment=deep_gemm.get_mk_alignment_for_contiguous_layout())
        by_column = each_part(transposed(case.b), torch.Tensor.contiguous)
        for suffix, b in [("nt", case.b), ("nn", by_column)]:
            gemm = getattr(deep_gemm, f"m_grouped_{kind}_gemm_{suffix}_contiguous")
            gemm(case.a, b, case.d, case.layout, use_psum_layout=False)
            case.verify()


SERVERS = [vllm_2025, vllm_2026, sglang]

if __name__ == "__main__":
    for server in SERVERS:
        server(torch.device(sys.argv[1]))
    print(json.dumps(gemmsmith.stats()))
