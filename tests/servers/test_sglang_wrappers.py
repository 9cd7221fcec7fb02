"""SGLang's own DeepGEMM wrappers, batch-invariant GEMM and Mega MoE glue, on the drop-in."""

# SGLang looks for `deep_gemm` and for the GPU as it is imported.
import sglang_support  # noqa: F401

from support.dropin import deep_gemm

# isort: split

from types import SimpleNamespace

import pytest
import torch
from sglang.kernels.ops.attention.dsv4 import index_logits
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa import utils as indexer_utils
from sglang.srt.layers.deep_gemm_wrapper import compile_utils, entrypoint
from sglang.srt.layers.moe import mega_moe, mega_moe_sm90

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support.data import A_BLOCK, B_BLOCK, BF16, MX_BLOCK, ExactData, RandomData, paired, real_values
from support.dropin_cases import GROUPS, Contiguous, Dense, Indexer, K, Masked, N, Prenorm, int32
from support.dropin_experts import ExpertLayer
from support.ranks import only_rank


@pytest.fixture(autouse=True)
def no_warm_up(device, monkeypatch):
    monkeypatch.setattr(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)
    if device.type == "cpu":
        monkeypatch.setattr(entrypoint, "_ensure_cuda", lambda pair: pair)


def test_it_finds_the_drop_in():
    assert entrypoint.ENABLE_JIT_DEEPGEMM
    assert entrypoint.deep_gemm is deep_gemm


def test_linears(device):
    case = Dense(device)
    entrypoint.gemm_nt_f8f8bf16((case.a[0], entrypoint.get_mn_major_tma_aligned_tensor(case.a[1])), case.b, case.d)
    case.verify()
    case = Dense(device, fp8=False, dtype=torch.float32)
    entrypoint.gemm_nt_bf16bf16f32(case.a, case.b, case.d)
    case.verify()


def test_linears_in_blocks_of_32(device):
    data = ExactData(device)
    a, blocks, rows = (
        data.quantized((9, K), MX_BLOCK),
        data.quantized((N, K), (32, 32)),
        data.quantized((N, K), MX_BLOCK),
    )
    d = torch.empty(9, N, dtype=BF16, device=device)
    entrypoint.gemm_nt_f8f8bf16(a, blocks, d, recipe=(1, 32, 32))
    data.judge(d, real_values(a, MX_BLOCK) @ real_values(blocks, (32, 32)).T)
    pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
    entrypoint.gemm_nt_mxfp8_f8f8bf16((a[0], pack(a[1])), (rows[0], pack(rows[1])), d)
    data.judge(d, real_values(a, MX_BLOCK) @ real_values(rows, MX_BLOCK).T)


def test_experts(device):
    alignment = entrypoint.get_contiguous_layout_alignment(91, GROUPS)
    with entrypoint.contiguous_layout_alignment_scope(alignment):
        case = Contiguous(device, alignment=alignment)
        entrypoint.grouped_gemm_nt_f8f8bf16_contig(case.a, case.b, case.d, case.layout, A_BLOCK, B_BLOCK)
        case.verify()
        case = Contiguous(device, fp8=False, alignment=alignment)
        entrypoint.grouped_gemm_nt_bf16_contig(case.a, case.b, case.d, case.layout)
        case.verify()
    case = Masked(device, fp8=False)
    entrypoint.grouped_gemm_nt_bf16_masked(case.a, case.b, case.d, case.counts, 12)
    case.verify()
    case = Masked(device)
    overlap = SimpleNamespace(num_sms=None, signal=case.counts)
    with pytest.raises(RuntimeError, match="without --enable-single-batch-overlap"):
        entrypoint.grouped_gemm_nt_f8f8bf16_masked(case.a, case.b, case.d, case.counts, 12, overlap)
    entrypoint.grouped_gemm_nt_f8f8bf16_masked(case.a, case.b, case.d, case.counts, 12)
    case.verify()


def test_prenorm(device):
    case = Prenorm(device)
    entrypoint.tf32_hc_prenorm_gemm(case.a, case.b, case.d, case.squares, 2)
    case.verify()
    d, d2 = case.d.clone(), torch.empty_like(case.d)
    entrypoint.tf32_hc_prenorm_gemm_dual(case.a, -case.b, case.b, case.d, d2, case.squares, 2)
    assert torch.equal(case.d, -d)
    assert torch.equal(d2, d)


def test_the_fp8_indexer(device):
    case = Indexer(device)
    operands = case.q, case.kv, case.weights, case.starts, case.ends
    case.verify(indexer_utils.resolve_fp8_mqa_logits_fn()(*operands, clean_logits=False))
    case.verify(indexer_utils.fp8_mqa_logits_bf16(*operands), dtype=BF16)
    keys = case.ends.view(2, 2), case.table, None, case.LENGTH
    paged = indexer_utils.resolve_fp8_paged_mqa_logits_fn()
    case.verify(paged(case.paged_q, case.cache, case.weights, *keys, clean_logits=False))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_fp4_indexer_in_both_of_its_orders(device, monkeypatch, dtype):
    """The weights' dtype chooses the order of the arguments."""
    monkeypatch.setattr(index_logits, "flat_index_logits_widen_to_fp8", lambda: False)
    monkeypatch.setattr(index_logits, "index_weights_dtype", lambda: dtype)
    monkeypatch.setattr(index_logits, "index_logits_dtype", lambda: dtype)
    data = ExactData(device)
    q, keys = (data.quantized((rows, 128), MX_BLOCK, torch.int8) for rows in (2 * 32, 64))
    q, keys = (paired(q[0]), q[1]), (paired(keys[0]), keys[1])
    weights = data.values((2, 32), torch.float32)
    scores = (real_values(q, MX_BLOCK) @ real_values(keys, MX_BLOCK).T).relu().view(2, 32, 64)
    expected = (weights[:, :, None] * scores).sum(1)
    q = q[0].view(2, 32, 64), deep_gemm.pack_ue8m0_to_int(q[1]).view(2, 32)
    keys = keys[0], deep_gemm.pack_ue8m0_to_int(keys[1]).view(64)

    lengths = int32([40, 40], device)
    windows = {"starts": int32([20, 20], device), "lengths": lengths, "context_lengths": [40]}
    ((_, logits),) = index_logits.flat_index_logits_tiles(q=q, kv=keys, weights=weights, **windows, budget_bytes=2**30)
    assert logits.dtype == dtype
    RandomData(device).judge(logits[:, :40], expected[:, 20:60])

    cache = torch.cat([part.view(torch.uint8).flatten() for part in keys]).view(1, 64, 1, 68)
    pages = lengths, int32([[0], [0]], device), None, 64, int32([0, 0], device) if dtype == BF16 else None
    logits = index_logits.deep_gemm_fp4_paged_mqa_logits((q[0][:, None], q[1][:, None]), cache, weights, *pages)
    assert logits.dtype == dtype
    RandomData(device).judge(logits[:, :40], expected[:, :40])


def test_the_batch_invariant_bf16_gemm_turns_the_mode_on_for_its_call(device, monkeypatch):
    gemm, modes = deep_gemm.bf16_gemm_nn, []
    monkeypatch.setattr(
        deep_gemm,
        "bf16_gemm_nn",
        lambda *operands: (modes.append(deep_gemm.get_deterministic_algorithms()), gemm(*operands)),
    )
    data = RandomData(device)
    a, b = data.values((130, 4096), BF16), data.values((256, 4096), BF16)
    batch, alone = (batch_invariant_ops._matmul_persistent_deepgemm(x, b.T, torch.float32) for x in (a, a[7:8]))
    assert (modes, gemmsmith.are_deterministic_algorithms_enabled()) == ([True, True], False)
    assert_bitwise_equal(alone, batch[7:8])
    data.judge(batch, a.double() @ b.double().T, BF16)


@pytest.mark.parametrize(
    "ask",
    [lambda: envs.SGLANG_ENABLE_DETERMINISTIC_INFERENCE.override(True), batch_invariant_ops.set_batch_invariant_mode],
    ids=["the launcher", "the model runner"],
)
def test_fp8_gemms_are_batch_invariant_when_it_asks(device, ask):
    data = RandomData(device)
    a, b = data.quantized((130, 4096), A_BLOCK), data.quantized((256, 4096), B_BLOCK)
    plain = Dense(device, fp8=False)
    batch, alone = (torch.empty(m, 256, device=device) for m in (130, 1))
    with ask():
        entrypoint.gemm_nt_f8f8bf16((a[0][7:8], a[1][7:8]), b, alone)
        assert gemmsmith.are_deterministic_algorithms_enabled()
        batch_invariant_ops._matmul_persistent_deepgemm(plain.a, plain.b.T, BF16)  # which restores the mode it found
        assert gemmsmith.are_deterministic_algorithms_enabled()
        entrypoint.gemm_nt_f8f8bf16(a, b, batch)
    assert_bitwise_equal(alone, batch[7:8])


@pytest.mark.parametrize("tokens", [9, 0])
def test_mega_moe(device, monkeypatch, tokens):
    monkeypatch.setattr(mega_moe, "_MEGA_MOE_SYMM_BUFFER", {})
    with only_rank(device) as group:
        layer = ExpertLayer(device, "fp8", None, 0, tokens, 4, 256, 256)
        names = "w13_weight", "w13_weight_scale_inv", "w2_weight", "w2_weight_scale_inv"
        tensors = {name: tensor.clone() for name, tensor in zip(names, (*layer.w_gate_up, *layer.w_down), strict=True)}
        experts = SimpleNamespace(**tensors, num_experts=4, _mega_moe_nvfp4=False, _mega_moe_w4a4=False)
        mega_moe_sm90.build_sm90_mega_moe_experts_weights(experts)
        assert mega_moe.is_mega_moe_experts_ready(experts)
        mma_type = mega_moe._mega_moe_mma_type(experts)
        y = mega_moe.run_mega_routed_experts(
            experts,
            layer.x,
            layer.topk_idx,
            layer.topk_weights / 4,
            hidden_size=256,
            intermediate_size=256,
            top_k=3,
            num_tokens=tokens,
            activation_clamp=3.0,
            routed_scaling_factor=4.0,
            buf=mega_moe._get_mega_moe_symm_buffer(group, 4, 16, 3, 256, 256, mma_type=mma_type),
        )
        layer.check(y, clamp=3.0)
