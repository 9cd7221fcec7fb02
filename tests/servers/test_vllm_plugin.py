"""vLLM's own layer classes, built through its plug-in loader and filled by its weight loaders."""

import vllm_support  # isort: skip

import contextlib
import json
import logging
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.config import KernelConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import activation as activations
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation, get_input_quant_key
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config, Mxfp4Config
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import PlatformEnum, current_platform
from vllm.plugins import load_general_plugins
from vllm.preload import model_share
from vllm.preload.utils import build_weight_cache_key
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

import gemmsmith
from gemmsmith.plugins import vllm as plugin
from support.published import WHOLE, as_bytes, quantized

OURS = "Gemmsmith"
BLOCK = (128, 128)


@pytest.fixture(scope="module")
def server(device, tmp_path_factory):
    """A process as vLLM's worker sets it up, with the plug-in on."""
    folder = tmp_path_factory.mktemp("model")
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(BLOCK)}
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 256}
    model = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "quantization_config": quantization}
    (folder / "config.json").write_text(json.dumps(model | sizes))
    before = SimpleNamespace(kernels=list(linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]))
    before.factors = envs.compile_factors()
    with mock.patch.dict(os.environ, GEMMSMITH_PLUGIN="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"):
        with mock.patch("vllm.plugins.plugins_loaded", False):
            load_general_plugins()
        vllm_support.register_qwen3()
        config = VllmConfig(model_config=ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16"))
        config.compilation_config.custom_ops = ["none"]
        with set_current_vllm_config(config):
            backend = current_platform.dist_backend
            parallel_state.init_distributed_environment(1, 0, f"file://{folder}/store", 0, backend)
            parallel_state.initialize_model_parallel(backend=backend)
        init_workspace_manager(device)
        yield SimpleNamespace(config=config, before=before)


@pytest.fixture
def config(server, device):
    server.config.kernel_config = KernelConfig()
    server.config.parallel_config.enable_expert_parallel = False
    torch.manual_seed(0)
    with set_current_vllm_config(server.config), set_default_torch_dtype(torch.bfloat16), device, torch.no_grad():
        yield server.config


@contextlib.contextmanager
def as_rank(rank, size):
    """Layers built here hold one rank's shard. They must not communicate."""
    with mock.patch.multiple(parallel_state.get_tp_group(), rank_in_group=rank, world_size=size):
        yield


def stored(*shape):
    """A checkpoint's tensors, whose scales are far from powers of two and from each other, and their values."""
    data = (torch.randn(shape, dtype=torch.float32) * 60).to(torch.float8_e4m3fn)
    blocks = (*shape[:-2], -(-shape[-2] // 128), -(-shape[-1] // 128))
    scales = torch.exp2(torch.rand(blocks, dtype=torch.float32) * 3 - 2) / 60 / shape[-1] ** 0.5
    spread = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., : shape[-2], : shape[-1]]
    return data, scales, data.double() * spread


def finish_loading(config, *layers):
    process_weights_after_loading(torch.nn.ModuleList(layers), config.model_config, torch.get_default_device())


def load(layer, data, scales, *shard):
    for parameter, tensor in ((layer.weight, data), (layer.weight_scale_inv, scales)):
        parameter.weight_loader(parameter, tensor, *shard)


def linear_layer(config, n, k, kind=ReplicatedLinear, **options):
    layer = kind(k, n, **{"bias": False, **options}, quant_config=config.quant_config, return_bias=False)
    data, scales, values = stored(n, k)
    load(layer, data, scales)
    return layer, data, scales, values


def kernel_of(layer):
    return type(layer.quant_method.fp8_linear).__name__


def error(result, exact):
    return float((result.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize(("n", "k"), [(256, 384), (576, 256), (200, 328)])
@pytest.mark.parametrize("leading", [(1,), (2, 37), (0,)])
def test_linear_has_the_bits_of_linear_on_the_checkpoints_tensors(config, n, k, leading):
    layer, data, scales, _ = linear_layer(config, n, k, bias=True)
    layer.bias.copy_(torch.randn(n))
    finish_loading(config, layer)
    x = torch.randn(*leading, k)
    assert kernel_of(layer).startswith(OURS)
    assert torch.equal(layer.weight_scale_inv, scales)
    assert torch.equal(layer(x), gemmsmith.linear(x, (data, scales), layer.bias))


def test_tensor_parallel_linears_add_up_to_the_whole(config):
    gate, up, down, x = stored(512, 256), stored(512, 256), stored(256, 512), torch.randn(5, 256)
    options = {"bias": False, "quant_config": config.quant_config, "return_bias": False}
    total = 0
    for rank in range(2):
        with as_rank(rank, 2):
            first = MergedColumnParallelLinear(256, [512, 512], **options)
            second = RowParallelLinear(512, 256, reduce_results=False, **options)
            load(first, *gate[:2], 0)
            load(first, *up[:2], 1)
            load(second, *down[:2])
            finish_loading(config, first, second)
        assert kernel_of(first).startswith(OURS)
        total += second(torch.mul(*first(x).chunk(2, -1))).double()
    assert error(total, (x.double() @ gate[2].T) * (x.double() @ up[2].T) @ down[2].T) < 0.06


def test_linear_takes_an_input_that_its_producer_quantised(config):
    layer, *_ = linear_layer(config, 256, 384)
    finish_loading(config, layer)
    x = torch.randn(7, 384)
    quantized = QuantizedActivation(*gemmsmith.quantize(x, aligned=True), x.dtype, x.shape, get_input_quant_key(layer))
    assert torch.equal(layer.quant_method.apply(layer, quantized), layer(x))


def test_exponent_scales_are_read_exactly(config):
    with mock.patch.object(config.quant_config, "is_scale_e8m0", True, create=True):
        layer = ReplicatedLinear(256, 256, bias=False, quant_config=config.quant_config, return_bias=False)
    data, scales = gemmsmith.quantize(torch.randn(256, 256), BLOCK, ue8m0=True)
    load(layer, data, scales.to(torch.float8_e8m0fnu))
    finish_loading(config, layer)
    x = torch.randn(3, 256)
    assert torch.equal(layer(x), gemmsmith.linear(x, (data, scales)))


def test_einsum_weights_get_a_matrix_for_each_group(config, monkeypatch):
    monkeypatch.setattr("vllm.utils.deep_gemm._lazy_init", lambda: None)
    transform = "vllm.utils.deep_gemm._transform_sf_into_required_layout_impl"
    monkeypatch.setattr(transform, gemmsmith.transform_sf_into_required_layout)
    layer, data, scales, _ = linear_layer(config, 512, 256, ColumnParallelLinear)
    layer.is_bmm, layer.bmm_batch_size = True, 2
    finish_loading(config, layer)
    assert torch.equal(layer.weight.view(torch.uint8), data.view(torch.uint8).view(2, 256, 256))
    assert torch.equal(layer.weight_scale_inv, scales.view(2, 2, 2))


@pytest.mark.parametrize("has_deep_gemm", [False, True])
def test_mla_reads_a_linears_weights_back(config, has_deep_gemm):
    layer, *_, values = linear_layer(config, 384, 256, ColumnParallelLinear)
    layer.quant_method.use_deep_gemm = has_deep_gemm  # it then multiplies by the identity
    finish_loading(config, layer)
    assert error(get_and_maybe_dequant_weights(layer, torch.bfloat16), values) < 2**-8


def test_linear_compiles_to_one_operator(config):
    layer, *_ = linear_layer(config, 256, 384)
    finish_loading(config, layer)
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 70):
        x = torch.randn(rows, 384)
        assert torch.equal(compiled(x), layer(x))
    assert len([target for target in targets if target.startswith("gemmsmith.")]) == 1


class Experts:
    """A checkpoint's experts, and tokens for them."""

    def __init__(self, intermediate=256, experts=4, top_k=2, tokens=9):
        self.gate, self.up = stored(experts, intermediate, 256), stored(experts, intermediate, 256)
        self.down = stored(experts, 256, intermediate)
        self.x = torch.randn(tokens, 256) * 2
        self.weights, ids = torch.randn(tokens, experts, dtype=torch.float32).softmax(-1).topk(top_k)
        self.ids = ids.int()

    def build(self, config, **options):
        experts, hidden, intermediate = self.down[2].shape
        config.compilation_config.static_forward_context.clear()
        if options.get("activation", "").endswith("_no_mul"):
            options["ckpt_names"] = "up_proj", "down_proj", None
        sizes = experts, self.ids.shape[1], hidden, intermediate
        return FusedMoEFactory(*sizes, quant_config=config.quant_config, prefix="experts", **options).routed_experts

    def load(self, config, **options):
        layer = self.build(config, **options)
        reload.record_metadata_for_reloading(layer)
        self.fill(layer)
        finish_loading(config, layer)
        assert type(layer.quant_method.moe_kernel.fused_experts).__name__.startswith(OURS)
        return layer

    def fill(self, layer):
        for name, shard, (data, scales, _) in (
            ("w13", "w1", self.gate),
            ("w13", "w3", self.up),
            ("w2", "w2", self.down),
        ):
            if shard == "w3" and not layer.moe_config.is_act_and_mul:
                continue
            for key, tensors in ((f"{name}_weight", data), (f"{name}_weight_scale_inv", scales)):
                for expert, tensor in enumerate(tensors):
                    parameter = getattr(layer, key)
                    parameter.weight_loader(parameter, tensor, key, shard, expert)

    def run(self, layer, tokens=slice(None)):
        return layer.forward_modular(self.x[tokens], self.weights[tokens], self.ids[tokens])

    def exact(self, limit=float("inf"), weighted_input=False):
        total = 0
        for expert, (gate, up, down) in enumerate(zip(self.gate[2], self.up[2], self.down[2], strict=True)):
            weight = (self.weights * (self.ids == expert)).sum(-1, keepdim=True).double()
            x = self.x.double() * (weight if weighted_input else 1)
            hidden = torch.nn.functional.silu((x @ gate.T).clamp(max=limit)) * (x @ up.T).clamp(-limit, limit)
            total += hidden @ down.T * (1 if weighted_input else weight)
        return total


def test_experts_have_the_bits_of_moe_on_the_checkpoints_tensors(config):
    case = Experts()
    gate_up = [torch.cat(parts, 1) for parts in zip(case.gate[:2], case.up[:2], strict=True)]
    result = case.run(case.load(config))
    assert torch.equal(result, gemmsmith.moe(case.x, gate_up, case.down[:2], case.ids, case.weights))
    assert error(result, case.exact()) < 0.06


def test_experts_clamp(config):
    case = Experts()
    assert error(case.exact(), case.exact(limit=1.5)) > 0.3
    assert error(case.run(case.load(config, swiglu_limit=1.5)), case.exact(limit=1.5)) < 0.06


def native_form(layer_class, **fields):
    """One of vLLM's activation layers in plain PyTorch. Building the layer itself needs its compiled kernels."""
    return lambda x: layer_class.forward_native(SimpleNamespace(**fields), x)


SITU = {"activation": "situ", "activation_situ_beta": 1.5}
OTHER_ACTIVATIONS = {
    "gelu": ({"activation": "gelu"}, native_form(activations.GeluAndMul, approximate="none")),
    "gelu_tanh": ({"activation": "gelu_tanh"}, native_form(activations.GeluAndMul, approximate="tanh")),
    "gpt-oss": ({"activation": "swigluoai"}, native_form(activations.SwigluOAIAndMul, alpha=1.702, limit=7.0)),
    "gpt-oss in halves": (
        {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0, "swiglu_alpha": 3.0, "swiglu_beta": 0.5},
        native_form(activations.SiluAndMulWithClamp, alpha=3.0, beta=0.5, swiglu_limit=2.0),
    ),
    "situ": (
        SITU | {"activation_situ_linear_beta": 2.0},
        native_form(activations.SituAndMul, beta=1.5, linear_beta=2.0),
    ),
    "half situ": (SITU, native_form(activations.SituAndMul, beta=1.5, linear_beta=None)),
    "relu2": ({"activation": "relu2_no_mul"}, native_form(activations.ReLUSquaredActivation)),
}


@pytest.mark.parametrize("name", OTHER_ACTIVATIONS)
def test_experts_with_biases_and_vllms_other_activations(config, name):
    options, activate = OTHER_ACTIVATIONS[name]
    case = Experts()
    layer = case.load(config, has_bias=True, **options)
    gate_up = case.gate[2] if name == "relu2" else torch.cat([case.gate[2], case.up[2]], 1)
    sums = torch.einsum("enh,th->ten", gate_up, case.x.double()) + layer.w13_bias.normal_()
    results = torch.einsum("ehi,tei->teh", case.down[2], activate(sums)) + layer.w2_bias.normal_()
    chosen = results[torch.arange(len(case.x))[:, None], case.ids.long()]
    assert error(case.run(layer), (chosen * case.weights[..., None]).sum(1)) < 0.06


@pytest.mark.parametrize("options", [{"has_bias": True}, {"activation": "swigluoai"}, {"activation": "relu2_no_mul"}])
def test_a_shard_that_we_cannot_reorder_stays_with_vllm(config, options):
    with as_rank(1, 2):
        layer = Experts(384).build(config, **options)
    assert "its shard cuts a block" in summary_of(layer)


def test_experts_weight_their_input_if_the_model_does(config):
    case = Experts(top_k=1)
    layer = case.load(config, apply_router_weight_on_input=True)
    assert error(case.run(layer), case.exact(weighted_input=True)) < 0.06


@pytest.mark.parametrize(("intermediate", "ranks"), [(512, 2), (384, 2), (640, 2), (384, 4), (640, 4)])
def test_tensor_parallel_experts_add_up_to_the_whole(config, intermediate, ranks):
    case, total = Experts(intermediate), 0
    for rank in range(ranks):
        with as_rank(rank, ranks):
            layer = case.load(config)
        total += case.run(layer).double()
        if intermediate // ranks % 64 == 0:
            assert layer.w2_weight.shape[2] == intermediate // ranks, "a shard with one partial block needs no padding"
    assert error(total, case.exact()) < 0.06


@pytest.mark.parametrize(("intermediate", "ranks"), [(512, 2), (384, 2), (640, 4)])
def test_a_reload_writes_where_captured_graphs_read(config, intermediate, ranks):
    old, new = Experts(intermediate), Experts(intermediate)
    with as_rank(1, ranks):
        expected, layer = new.run(new.load(config)), old.load(config)
        captured = [parameter.data for parameter in layer.parameters()]
        reload.initialize_layerwise_reload(layer)
        new.fill(layer)
        reload.finalize_layerwise_reload(layer, config.model_config)
    assert [tensor.data_ptr() for tensor in layer.parameters()] == [tensor.data_ptr() for tensor in captured]
    assert torch.equal(new.run(layer), expected)


def assert_experts_can_be_reversed(case, layer):
    expected = case.run(layer)
    for tensor in layer.get_expert_weights():
        tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).flip(0))
    case.ids = 3 - case.ids
    assert torch.equal(case.run(layer), expected)


@pytest.mark.parametrize(("intermediate", "ranks"), [(512, 2), (384, 2)])
def test_load_balancing_moves_whole_experts(config, intermediate, ranks):
    case = Experts(intermediate)
    with as_rank(1, ranks):
        layer = case.load(config)
    assert_experts_can_be_reversed(case, layer)


def test_expert_parallel_ranks_add_up_to_the_whole(config):
    case, total = Experts(experts=6), 0
    config.parallel_config.enable_expert_parallel = True
    for rank in range(2):
        with as_rank(rank, 2):
            layer = case.load(config)
        assert len(layer.w2_weight) == 3
        total += case.run(layer).double()
    assert error(total, case.exact()) < 0.06


def test_experts_take_tokens_that_were_quantised_to_travel(config):
    case = Experts()
    layer = case.load(config)
    expected = case.run(layer)
    quantize = "vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep.moe_kernel_quantize_input"
    with (
        mock.patch.object(layer.moe_config.moe_parallel_config, "dp_size", 2),
        mock.patch(quantize, side_effect=lambda x, *_, **__: gemmsmith.quantize(x)) as quantizer,
    ):
        assert torch.equal(case.run(layer), expected)
    quantizer.assert_called_once()


def test_a_hook_on_each_experts_result_is_refused(config):
    experts = Experts().load(config).quant_method.moe_kernel.fused_experts
    with pytest.raises(NotImplementedError, match="--moe-backend triton"):
        experts.post_gemm2_hook = print


@pytest.mark.gpu
def test_layers_replay_in_a_cuda_graph(config):
    case, (dense, *_) = Experts(), linear_layer(config, 256, 256)
    finish_loading(config, dense)
    experts, graph = case.load(config), torch.cuda.CUDAGraph()
    case.run(experts)  # vLLM sizes its workspace
    with torch.cuda.graph(graph):
        result = dense(case.run(experts))
    case.x.normal_()
    case.ids.copy_(case.ids.flip(0))
    graph.replay()
    assert torch.equal(result, dense(case.run(experts)))


def test_batch_invariance(config, monkeypatch):
    from gemmsmith.plugins.vllm._install import follow_batch_invariance

    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    follow_batch_invariance()
    assert gemmsmith.are_deterministic_algorithms_enabled()
    case, (dense, *_) = Experts(tokens=300), linear_layer(config, 256, 4096)
    finish_loading(config, dense)
    experts, x = case.load(config), torch.randn(300, 4096)
    assert torch.equal(case.run(experts, slice(7, 8)), case.run(experts)[7:8])
    assert torch.equal(dense(x[7:8]), dense(x)[7:8])


def summary_of(*layers):
    from gemmsmith.plugins.vllm._summary import summarize

    return summarize(torch.nn.ModuleList(layers)).line("vLLM")


def test_named_back_ends_win(config):
    config.kernel_config = KernelConfig(linear_backend="triton", moe_backend="triton")
    dense, experts = linear_layer(config, 256, 256)[0], Experts().build(config)
    assert kernel_of(dense).startswith("Triton")
    assert experts.quant_method.experts_cls.__name__.startswith("Triton")
    assert summary_of(dense, experts) == (
        "gemmsmith runs no layer. vLLM keeps 1 linear layer (--linear-backend is triton); "
        "1 expert layer (--moe-backend is triton)."
    )


def test_we_can_be_named(config):
    config.kernel_config = KernelConfig(moe_backend="gemmsmith")
    assert summary_of(Experts().build(config)) == "gemmsmith runs 1 expert layer."


@pytest.mark.parametrize("activation", ["swiglustep", "silu_no_mul"])
def test_experts_that_we_cannot_run_stay_with_vllm(config, activation):
    layer = Experts().build(config, activation=activation)
    assert layer.quant_method.experts_cls.__name__.startswith("Triton")
    assert f"{activation.upper()} activation" in summary_of(layer)


def test_models_that_reach_into_vllms_experts_keep_them(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm.models.ergo", SimpleNamespace())
    assert Experts().build(config).quant_method.experts_cls.__name__.startswith("Triton")


def test_other_blocks_stay_with_vllm(config, monkeypatch):
    monkeypatch.setattr(config.quant_config, "weight_block_size", [64, 64])
    dense = ReplicatedLinear(256, 256, quant_config=config.quant_config)
    assert summary_of(dense, Experts(192).build(config)) == (
        "gemmsmith runs no layer. vLLM keeps 1 linear layer (not in a format that the plug-in takes); "
        "1 expert layer (not in a format that the plug-in takes)."
    )


def compressed(weights, inputs, kind="float-quantized"):
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    inputs = inputs and fp8 | {"dynamic": True} | inputs
    group = {"targets": ["Linear"], "weights": fp8 | {"dynamic": False} | weights, "input_activations": inputs}
    return CompressedTensorsConfig.from_config({"format": kind, "config_groups": {"group_0": group}})


def compressed_blocks(block):
    weights = {"strategy": "block", "block_structure": [block, block]}
    return compressed(weights, {"strategy": "group", "group_size": block})


@pytest.mark.parametrize("block", [128, 64, 32])
def test_compressed_tensors_experts_are_judged_by_their_real_blocks(config, monkeypatch, block):
    monkeypatch.setattr(config, "quant_config", compressed_blocks(block))
    assert Experts().build(config).quant_method.experts_cls.__name__.startswith(OURS) == (block != 64)


MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# For each kind of checkpoint: vLLM's configuration, the block, and how the scales are stored.
FORMATS = {
    "32x32": (lambda: Fp8Config(True, weight_block_size=[32, 32]), (32, 32), torch.clone),
    "compressed 32x32": (lambda: compressed_blocks(32), (32, 32), torch.clone),
    "channel": (lambda: compressed({"strategy": "channel"}, {"strategy": "token"}), (1, WHOLE), torch.clone),
    "tensor": (lambda: Fp8Config(True), (WHOLE, WHOLE), torch.squeeze),
    "static tensor": (
        lambda: Fp8Config(True, "static"),
        (WHOLE, WHOLE),
        torch.squeeze,
    ),
    "MXFP8": (lambda: compressed(MX, MX, "mxfp8-quantized"), (1, 32), as_bytes),
    "MXFP4": (Mxfp4Config, (1, 32), as_bytes),
    "compressed MXFP4": (lambda: compressed(MX | {"num_bits": 4}, None, "mxfp4-pack-quantized"), (1, 32), as_bytes),
}


@pytest.fixture(autouse=True)
def without_vllms_static_quantiser(monkeypatch):
    """While it loads, it rounds the parts of a weight to their greatest scale, by a compiled kernel."""

    def quantize(x, scale):
        return (x.float() / scale).to(torch.float8_e4m3fn), scale

    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", quantize)


def stored_in(name, *shape, block=None):
    _, usual_block, spell = FORMATS[name]
    with set_default_torch_dtype(torch.float32):
        data, scales, values = quantized(shape, block or usual_block, fp4="MXFP4" in name)
    if "tensor" in name:  # vLLM would round a gate and an up weight whose scales differ
        scales = 0.011 + 0.003 * torch.arange(scales.numel(), dtype=torch.float32).view_as(scales)
        values = data.float() * scales
    return data, spell(scales), values.double()


def fill_with(layer, name, pair, *place):
    """By vLLM's loaders, whichever names the format gives the tensors. A static scale is that of 12 over 448."""
    for key, parameter in list(layer.named_parameters()):
        if key.startswith(name) and "bias" not in key:
            tensor = torch.tensor(12 / 448) if "input_scale" in key else pair["scale" in key]
            parameter.weight_loader(parameter, tensor, *((key, *place) if place else ()))


@pytest.mark.parametrize(
    ("name", "block"), [*((name, None) for name in FORMATS if name != "MXFP4"), ("MXFP8", (32, 32))]
)
def test_linears_in_other_formats(config, monkeypatch, name, block):
    monkeypatch.setattr(config, "quant_config", FORMATS[name][0]())
    layer = ColumnParallelLinear(256, 160, quant_config=config.quant_config, return_bias=False)
    data, scales, values = stored_in(name, 160, 256, block=block)
    fill_with(layer, "", (data, scales.repeat_interleave(32, 0) if block else scales))  # as vLLM loads DeepSeek-V4.1
    layer.bias.normal_(std=0.3)
    finish_loading(config, layer)
    assert summary_of(layer) == "gemmsmith runs 1 linear layer."
    assert not block or layer.weight_scale.shape == scales.shape
    for key, parameter in list(layer.named_parameters()):  # outside an engine, Dynamo does not trace vLLM's subclass
        setattr(layer, key, torch.nn.Parameter(parameter.data, requires_grad=False))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
    for x in (torch.randn(2, 5, 256), torch.randn(3, 7, 256)):
        assert error(layer(x), x.double() @ values.T + layer.bias) < 0.035
        assert torch.equal(compiled(x), layer(x))
    torch.compiler.reset()


class ExpertsIn(Experts):
    def __init__(self, name):
        super().__init__()
        self.gate, self.up, self.down = (stored_in(name, 4, 256, 256) for _ in range(3))

    def fill(self, layer):
        for name, shard, parts in (("w13", "w1", self.gate), ("w13", "w3", self.up), ("w2", "w2", self.down)):
            for expert, pair in enumerate(zip(*parts[:2], strict=True)):
                fill_with(layer, name, pair, shard, expert)


@pytest.mark.parametrize("name", FORMATS)
def test_experts_in_other_formats_add_up_over_ranks_and_reload(config, monkeypatch, name):
    monkeypatch.setattr(config, "quant_config", FORMATS[name][0]())
    case, new, total = ExpertsIn(name), ExpertsIn(name), 0
    for rank in range(2):
        with as_rank(rank, 2):
            layer = case.load(config, swiglu_limit=0.75)
        total += case.run(layer).double()
    assert summary_of(layer) == "gemmsmith runs 1 expert layer."
    assert error(total, case.exact(limit=0.75)) < 0.06 < error(total, case.exact())

    if name == "static tensor":  # vLLM counts the gate's and the up input scale as two, and so finishes too early
        return
    with as_rank(1, 2):
        expected = new.run(new.load(config, swiglu_limit=0.75))
        addresses = [parameter.data_ptr() for parameter in layer.parameters()]
        reload.initialize_layerwise_reload(layer)
        new.fill(layer)
        reload.finalize_layerwise_reload(layer, config.model_config)
    assert [parameter.data_ptr() for parameter in layer.parameters()] == addresses
    assert torch.equal(new.run(layer), expected)


@pytest.mark.parametrize("name", ["channel", "MXFP8", "MXFP4"])
def test_load_balancing_moves_whole_experts_in_other_formats(config, monkeypatch, name):
    monkeypatch.setattr(config, "quant_config", FORMATS[name][0]())
    case = ExpertsIn(name)
    layer = case.load(config)
    assert_experts_can_be_reversed(case, layer)


def test_the_experts_of_gpt_oss(config, monkeypatch):
    """Its loader copies whole stacks, whose rows alternate. Like its 2880, this size is no multiple of 128."""
    monkeypatch.setattr(config, "quant_config", GptOssMxfp4Config())
    case = Experts()
    case.x, gate_up, case.down = torch.randn(9, 192) * 8, *(stored_in("MXFP4", 4, n, 192) for n in (384, 192))
    config.compilation_config.static_forward_context.clear()
    options = {"quant_config": config.quant_config, "activation": "swigluoai", "has_bias": True, "prefix": "experts"}
    layer = FusedMoEFactory(4, 2, 192, 192, **options).routed_experts
    for name, (data, scales, _) in (("w13_weight", gate_up), ("w2_weight", case.down)):
        getattr(layer, name).copy_(data)
        getattr(layer, f"{name}_scale").copy_(scales)
    sums = torch.einsum("enh,th->ten", gate_up[2], case.x.double()) + layer.w13_bias.normal_()
    results = (
        torch.einsum("ehi,tei->teh", case.down[2], OTHER_ACTIVATIONS["gpt-oss"][1](sums)) + layer.w2_bias.normal_()
    )
    finish_loading(config, layer)
    assert summary_of(layer) == "gemmsmith runs 1 expert layer."
    chosen = results[torch.arange(9)[:, None], case.ids.long()]
    assert error(case.run(layer), (chosen * case.weights[..., None]).sum(1)) < 0.06


def test_experts_take_tokens_that_travelled_with_a_scale_each(config, monkeypatch):
    monkeypatch.setattr(config, "quant_config", FORMATS["channel"][0]())
    case = ExpertsIn("channel")
    layer = case.load(config)
    quantize = "vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep.moe_kernel_quantize_input"
    with (
        mock.patch.object(layer.moe_config.moe_parallel_config, "dp_size", 2),
        mock.patch(quantize, side_effect=lambda x, *_, **__: gemmsmith.quantize(x, (1, 256))) as quantizer,
    ):
        assert error(case.run(layer), case.exact()) < 0.06
    quantizer.assert_called_once()


@pytest.mark.parametrize("name", ["MXFP8", "MXFP4"])
def test_named_back_ends_win_for_the_mx_formats(config, monkeypatch, name):
    monkeypatch.setattr(config, "quant_config", FORMATS[name][0]())
    config.kernel_config = KernelConfig(moe_backend="marlin")
    assert "1 expert layer (--moe-backend is marlin)" in summary_of(Experts().build(config))
    config.kernel_config = KernelConfig(moe_backend="gemmsmith")
    assert summary_of(Experts().build(config)) == "gemmsmith runs 1 expert layer."


@pytest.mark.parametrize("name", ["channel", "MXFP4"])
def test_experts_whose_activations_we_would_quantise_otherwise_stay_if_vllm_is_strict(config, monkeypatch, name):
    monkeypatch.setattr(config, "quant_config", FORMATS[name][0]())
    monkeypatch.setenv("VLLM_STRICT_QUANT_SCHEME", "1")
    assert "VLLM_STRICT_QUANT_SCHEME" in summary_of(Experts().build(config))


def test_preloaded_weights_stay_with_the_kernels_that_they_were_laid_out_for(config, monkeypatch):
    monkeypatch.setattr(config.load_config, "load_format", "ipc_cache")
    reason = "(vllm preload lays the weights out for vLLM's kernels)"
    assert summary_of(linear_layer(config, 256, 256)[0], Experts().build(config)) == (
        f"gemmsmith runs no layer. vLLM keeps 1 linear layer {reason}; 1 expert layer {reason}."
    )


@pytest.mark.parametrize(("load_format", "differences"), [("model_share", ["moe_backend"]), ("ipc_cache", [])])
def test_a_peer_shares_weights_only_with_the_same_kernels(config, monkeypatch, load_format, differences):
    monkeypatch.setattr(config.load_config, "load_format", load_format)
    ours, theirs = (
        build(config, config.model_config, is_draft=False)
        for build in (model_share.build_weight_cache_key, build_weight_cache_key)
    )
    assert ours.mismatched_fields(theirs) == differences


@pytest.fixture
def log(caplog):
    logger = logging.getLogger(plugin.VLLM_LOGGER)
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.INFO, logger.name)
    with mock.patch.object(logger, "propagate", False):
        yield caplog
    logger.removeHandler(caplog.handler)


def test_loading_logs_one_line(config, log):
    dense = [linear_layer(config, 256, 256)[0] for _ in range(3)]
    finish_loading(config, *dense, ReplicatedLinear(256, 8))
    assert log.messages == ["gemmsmith runs 3 linear layers. vLLM keeps 1 linear layer (not quantised)."]


def test_compiled_graphs_are_not_shared_with_a_vllm_without_us(server):
    assert envs.compile_factors().keys() - server.before.factors.keys() == {"GEMMSMITH_PLUGIN"}


def test_compiled_graphs_are_not_shared_with_a_run_that_left_the_linear_layers(config, monkeypatch):
    monkeypatch.setattr("gemmsmith.plugins.vllm._linear.GemmsmithFp8BlockLinearKernel.is_in_use", False)
    with mock.patch.dict(os.environ, VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER="1"):  # which is also its default
        assert not kernel_of(linear_layer(config, 256, 256)[0]).startswith(OURS)
        left = envs.compile_factors()
    linear_layer(config, 256, 256)
    assert envs.compile_factors() != left


@pytest.fixture
def register_again(server, monkeypatch):
    """Runs the entry point as in a new process, and tells whether it changed vLLM's choice of kernels."""
    kernels = list(server.before.kernels)
    monkeypatch.setitem(linear_kernels._POSSIBLE_FP8_BLOCK_KERNELS, PlatformEnum.CUDA, kernels)

    def register():
        plugin._register.cache_clear()
        plugin.register()
        return kernels != server.before.kernels

    return register


@pytest.mark.parametrize("switch", ["", "0"])
def test_it_is_off_unless_asked_for(register_again, monkeypatch, log, switch):
    monkeypatch.setenv("GEMMSMITH_PLUGIN", switch)
    assert not register_again()
    assert not log.messages


def test_moved_hooks_leave_all_to_vllm(register_again, monkeypatch, log):
    monkeypatch.delattr("vllm.platforms.interface.Platform.get_moe_backends")
    assert not register_again()
    (message,) = log.messages
    assert "Platform.get_moe_backends cannot be found" in message


@pytest.mark.parametrize(("capability", "has_own_deep_gemm"), [((8, 0), False), ((10, 0), True)])
def test_other_gpus_keep_vllms_kernels(register_again, monkeypatch, log, capability, has_own_deep_gemm):
    from gemmsmith.plugins import DROPIN_FOLDER

    monkeypatch.setattr(sys, "path", [str(DROPIN_FOLDER), *sys.path])
    monkeypatch.setattr(type(current_platform), "get_device_capability", staticmethod(lambda: capability))
    monkeypatch.setattr(type(current_platform), "support_deep_gemm", staticmethod(lambda: has_own_deep_gemm))
    assert not register_again()
    assert (str(DROPIN_FOLDER) in sys.path) != has_own_deep_gemm
    assert "no tuned kernels" in log.text


def test_the_dropin_needs_no_nvcc(server, monkeypatch, tmp_path):
    from vllm.utils import deep_gemm

    from gemmsmith.plugins.vllm._install import lift_nvcc_requirement

    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "absent"))
    with mock.patch.dict(vars(deep_gemm), has_deep_gemm=lambda: True):
        deep_gemm.is_deep_gemm_supported.cache_clear()
        assert not deep_gemm.is_deep_gemm_supported()
        lift_nvcc_requirement()
        assert deep_gemm.is_deep_gemm_supported()
    deep_gemm.is_deep_gemm_supported.cache_clear()
