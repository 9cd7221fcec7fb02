"""vLLM's own DeepGEMM wrappers and Mega MoE layers, on the drop-in."""

import importlib
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import vllm_support  # noqa: F401
from vllm.model_executor.layers.fused_moe import deep_gemm_mega_moe as mega
from vllm.model_executor.warmup import deep_gemm_warmup
from vllm.utils import deep_gemm as wrappers

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support.data import A_BLOCK, B_BLOCK, BF16, FP8, ExactData, RandomData
from support.dropin import deep_gemm
from support.dropin_cases import GROUPS, PAGE, Contiguous, Dense, Einsum, Indexer, K, Masked, N, Prenorm, int32
from support.dropin_experts import ExpertLayer
from support.indexer import PagedIndexer, UnpagedIndexer
from support.ranks import only_rank
from support.sparse_indexer import SparseIndexer

EXPERTS = 4
TOP_K = 3
HIDDEN = 256
INTERMEDIATE = 256
CLAMP = 3.0


def test_it_finds_the_drop_in_and_its_sparse_logits():
    assert wrappers._import_deep_gemm() is deep_gemm
    assert wrappers.has_deep_gemm_sparse_mqa()


@pytest.mark.parametrize("m", [1, 37, 300])
def test_linear(device, m):
    case = Dense(device, m=m)
    scales = wrappers.transform_sf_into_required_layout(
        sf=case.b[1][None], mn=N, k=K, recipe=(1, 128, 128), num_groups=1, is_sfa=False
    )
    wrappers.fp8_gemm_nt(case.a, (case.b[0], scales[0]), case.d, is_deep_gemm_e8m0_used=True)
    case.verify()


def test_experts(device):
    assert wrappers.get_theoretical_mk_alignment_for_contiguous_layout(91, GROUPS) > 0
    case = Contiguous(device, alignment=64)
    with wrappers.mk_alignment_scope(64):
        wrappers.m_grouped_fp8_gemm_nt_contiguous(case.a, case.b, case.d, case.ends, use_psum_layout=True)
        case.verify()
        wrappers.m_grouped_fp8_fp4_gemm_nt_contiguous(
            case.a, case.b, case.d, case.layout, recipe_a=A_BLOCK, recipe_b=B_BLOCK
        )
        case.verify()
    case = Masked(device)
    wrappers.set_num_sms(max(wrappers.get_num_sms() - 20, 1))
    wrappers.fp8_m_grouped_gemm_nt_masked(case.a, case.b, case.d, case.counts, 12)
    case.verify()


def test_packing_scales_along_k(device):
    scales = ExactData(device).quantized((12, 1024), A_BLOCK)[1]
    lengths = [512, 512]
    packed = wrappers.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
        scales.T.contiguous(), int32(lengths, device), lengths, 128
    )
    assert torch.equal(packed.T, deep_gemm.pack_ue8m0_to_int(scales))


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_the_indexers_prefill(device, dtype):
    case = Indexer(device)
    logits = wrappers.fp8_fp4_mqa_logits((case.q, None), case.kv, case.weights, *case.windows(), case.WIDTH, dtype)
    case.verify_compressed(logits, dtype)
    first_keys = wrappers.fp8_fp4_mqa_logits((case.q, None), case.kv, case.weights, case.starts, case.starts + 1, 1)
    RandomData(device).judge(first_keys, case.expected[:, :1])


@pytest.mark.parametrize("next_n", [1, 2, 4])
def test_the_indexers_decode(device, next_n):
    case = Indexer(device)
    q, lengths = case.q.unflatten(0, (-1, next_n)), case.ends.view(-1, next_n)
    table = case.table[:1].repeat(len(q), 1)
    indices = int32([0] * 4, device) if next_n == 1 else None
    metadata = wrappers.get_paged_mqa_logits_metadata(lengths, PAGE, 132, indices)
    assert metadata.shape == (67 if next_n == 4 else 133, 2)  # vLLM copies it into a buffer of this shape
    keys = lengths, table, metadata, case.LENGTH
    case.verify(wrappers.fp8_fp4_paged_mqa_logits((q, None), case.cache, case.weights, *keys, indices=indices))


def test_the_indexers_sparse_logits(device):
    flat = SparseIndexer(UnpagedIndexer(device, [0, 37], [90, 200], 200, 32, mxfp8=True, weights=BF16), 8, 16)
    pages = SparseIndexer(PagedIndexer(device, [90, 200], 200, 32, fp4=True, weights=BF16), 8, 16)
    *windows, _ = flat.metadata_arguments().values()  # the wrapper sets use_unaligned_ks itself
    flat.metadata = wrappers.get_sparse_mqa_logits_metadata(*windows)
    flat.logits = wrappers.fp8_fp4_sparse_mqa_logits(**flat.arguments())
    flat.check()
    contexts = pages.metadata_arguments() | {"indices": int32([0, 1], device)}
    pages.metadata = wrappers.get_paged_sparse_mqa_logits_metadata(**contexts)
    pages.logits = wrappers.fp8_fp4_paged_sparse_mqa_logits(**pages.arguments())
    pages.check()


@pytest.mark.parametrize("m", [1, 130])
def test_einsum(device, m):
    case = Einsum(device, m)
    wrappers.fp8_einsum("bhr,hdr->bhd", case.a, case.b, case.d, recipe=(1, 128, 128), use_128x4_sfd_layout=False)
    case.verify()


def test_the_einsums_warm_up_reaches_the_library(device):
    def calls():
        return gemmsmith.stats()["launches" if device.type == "cuda" else "cpu_calls"]

    before = calls()
    deep_gemm_warmup._deepgemm_fp8_einsum_warmup(*Einsum(device).b, (1, 128, 128), False, False, max_tokens=8)
    assert calls() > before


def test_prenorm(device):
    case = Prenorm(device)
    wrappers.tf32_hc_prenorm_gemm(case.a, case.b, case.d, case.squares, 2)
    case.verify()


def test_a_rows_bits_do_not_depend_on_its_batch(device, monkeypatch):
    """One row of this shape is split along K by default."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    data = RandomData(device)
    a, b = data.quantized((130, 4096), A_BLOCK), data.quantized((256, 4096), B_BLOCK)
    batch, alone = (torch.empty(m, 256, device=device) for m in (130, 1))
    wrappers.fp8_gemm_nt((a[0][7:8], a[1][7:8]), b, alone)
    wrappers.fp8_gemm_nt(a, b, batch)
    assert gemmsmith.are_deterministic_algorithms_enabled()
    assert_bitwise_equal(alone, batch[7:8])


def stage_on_the_cpu(tokens, weights, ids, x, x_sf, ids_out, weights_out, *, hidden_quant, **_):
    """In place of vLLM's Triton kernel, which needs a GPU."""
    assert hidden_quant == mega.MEGA_MOE_MXFP4_SM90.hidden_quant
    data, scales = deep_gemm.per_token_cast_to_fp8(tokens, False)
    for view, values in [(x, data), (x_sf, scales.view(x_sf.dtype)), (ids_out, ids), (weights_out, weights)]:
        view.copy_(values)


@pytest.fixture
def mega_arguments(device, monkeypatch):
    """The arguments of a Mega MoE layer, in an expert-parallel group of one rank."""
    with only_rank(device) as group:
        ep_group = SimpleNamespace(device_group=group, cpu_group=group, world_size=1)
        monkeypatch.setattr(mega, "get_ep_group", lambda: ep_group)
        monkeypatch.setattr(mega.DeepGemmMegaMoEExperts, "_symm_buffers", {})
        if device.type == "cpu":
            monkeypatch.setattr(mega, "prepare_megamoe_inputs", stage_on_the_cpu)
            monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
            monkeypatch.setattr(torch.accelerator, "synchronize", lambda: None)
        yield {
            "vllm_config": SimpleNamespace(compilation_config=SimpleNamespace(static_forward_context={})),
            "num_experts": EXPERTS,
            "num_local_experts": EXPERTS,
            "experts_start_idx": 0,
            "top_k": TOP_K,
            "hidden_size": HIDDEN,
            "intermediate_size": INTERMEDIATE,
            "activation": mega.MegaMoEActivation(clamp=CLAMP),
            "max_num_tokens": 16,
        }


def checkpoint(layer, scale_name, stored_scales, shared_shards):
    """The layer's tensors, under the names of a checkpoint."""
    experts = [
        (f"{expert}", ("w1", "w3", "w2"), [[part[expert] for part in pair] for pair in (layer.w_gate_up, layer.w_down)])
        for expert in range(EXPERTS)
    ]
    if layer.shared:
        experts.append(("shared_experts", shared_shards, layer.shared))
    for prefix, shards, (gate_up, down) in experts:
        gate, up = zip(*(part.chunk(2) for part in gate_up), strict=True)
        for shard, (data, scales) in zip(shards, (gate, up, down), strict=True):
            yield f"{prefix}.{shard}.weight", data
            yield f"{prefix}.{shard}.{scale_name}", stored_scales(scales)


def as_bytes(scales):
    return (scales.view(torch.int32) >> 23).to(torch.uint8)


@pytest.mark.parametrize("shared", [0, 2])
def test_mega_moe_with_mxfp4_experts(device, mega_arguments, shared):
    layer = ExpertLayer(device, "fp4", "mxfp8", shared, 9, EXPERTS, HIDDEN, INTERMEDIATE)
    shared_mlp = None
    if shared:
        gate_up, down = (SimpleNamespace(weight=data, weight_scale=as_bytes(scales)) for data, scales in layer.shared)
        shared_mlp = SimpleNamespace(gate_up_proj=gate_up, down_proj=down)
    with device:
        experts = mega.DeepGemmMegaMoEExperts(
            **mega_arguments, weight_format=mega.MEGA_MOE_MXFP4, shared_experts=shared_mlp
        )
    assert (experts.weight_format.sm90, experts.num_shared_experts) == (True, shared)
    list(experts.load_weights(checkpoint(layer, "weight_scale", as_bytes, ("w1", "w3", "w2"))))
    experts.process_weights_after_loading()
    assert not experts.localize_weights()
    layer.check(experts(layer.x, layer.topk_weights, layer.topk_idx), clamp=CLAMP)
    assert experts(layer.x[:0], layer.topk_weights[:0], layer.topk_idx[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("shared", [0, 1])
def test_mega_moe_with_glms_block_fp8_experts(device, mega_arguments, shared, monkeypatch):
    package = ModuleType("vllm.models.glm5next")  # whose own __init__ imports the whole model, and so torchvision
    package.__path__ = [str(Path(wrappers.__file__).parents[1] / "models/glm5next")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    glm = importlib.import_module("vllm.models.glm5next.nvidia.mega_moe")
    layer = ExpertLayer(device, "fp8", "fp8", shared, 9, EXPERTS, HIDDEN, INTERMEDIATE)
    with device:
        experts = glm.Glm5NextMegaMoEExperts(**mega_arguments, weight_block_size=(128, 128), num_shared_experts=shared)
    shards = "gate_proj", "up_proj", "down_proj"
    list(experts.load_weights(checkpoint(layer, "weight_scale_inv", torch.clone, shards)))
    experts.finalize_block_fp8_weights()
    assert experts.w13_weight.dtype == FP8
    layer.check(experts(layer.x, layer.topk_weights, layer.topk_idx), clamp=CLAMP)


def test_on_blackwell_mega_moe_gets_no_hint_that_would_select_the_hopper_form():
    experts = SimpleNamespace(weight_format=mega.MEGA_MOE_MXFP4)
    assert not mega.DeepGemmMegaMoEExperts._kernel_takes_block_m_hint(experts)
