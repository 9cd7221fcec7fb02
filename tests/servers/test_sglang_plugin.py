"""SGLang's own layers, built and loaded as in a server, with the plug-in found by SGLang's own loader."""

import contextlib
import dataclasses
import logging
import pkgutil
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from sglang_support import server

# isort: split
from sglang.srt import batch_invariant_ops, plugins
from sglang.srt.arg_groups import model_override_base, overrides
from sglang.srt.layers import deep_gemm_wrapper, linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import MoeRunnerBackend
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import CompressedTensorsConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import hook_registry

import gemmsmith
from gemmsmith.plugins import sglang as plugin
from support.published import WHOLE, as_bytes, quantized

HIDDEN, EXPERTS, TOP_K = 256, 4, 2
# As norms of the error. The references round nothing after the input. Rounding to BF16 gives 0.0017, and rounding
# the experts' activations to FP8 gives 0.027. Weights requantised to powers of two would add 0.027 for each product.
LINEAR_ERROR, EXPERT_ERROR = 0.004, 0.035


class LeftToSglangError(Exception):
    pass


def sglangs_kernel(*arguments, **keywords):
    raise LeftToSglangError


@contextlib.contextmanager
def plugins_loaded(switch="1"):
    """SGLang has no way to take a hook off again."""
    registry = hook_registry.HookRegistry
    registry.reset()
    with mock.patch.dict("os.environ", GEMMSMITH_PLUGIN=switch), mock.patch.object(plugins, "_plugins_loaded", False):
        plugins.load_plugins()
    try:
        yield
    finally:
        for target in registry._patched:
            path, name = target.rsplit(".", 1)
            owner = pkgutil.resolve_name(path)
            hooked = getattr(owner, name)
            setattr(owner, name, hooked.__wrapped__)
            hook_registry._propagate_patch(hooked, hooked.__wrapped__, owner)
        registry.reset()


@pytest.fixture(autouse=True)
def without_sglangs_kernels(monkeypatch, device):
    """So any result is ours. DeepGEMM's warm-up over M starts from the first of its calls, and cannot run either."""
    for name in ("per_token_group_quant_fp8", "sglang_per_token_group_quant_fp8", "scaled_fp8_quant"):
        monkeypatch.setattr(fp8_utils, name, sglangs_kernel)
    for name in ("w8a8_block_fp8_matmul_triton", "w8a8_block_fp8_matmul_deepgemm"):
        monkeypatch.setattr(fp8_utils, name, sglangs_kernel)
    monkeypatch.setattr(fused_moe, "fused_experts", sglangs_kernel)
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="class")
def plugged_in():
    with plugins_loaded():
        yield


def fp8(block=128, **options):
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[block, block], **options)


def compressed_tensors(weights=None, inputs=None):
    number = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": number | {"dynamic": False} | (weights or {"strategy": "block", "block_structure": [128, 128]}),
        "input_activations": number | {"dynamic": True} | (inputs or {"strategy": "group", "group_size": 128}),
    }
    return CompressedTensorsConfig.from_config({"format": "float-quantized", "config_groups": {"all": group}})


def stored(*shape):
    """A checkpoint's tensors. Neighbouring blocks' scales differ, and none is a power of two."""
    data, scales = gemmsmith.quantize(torch.randn(shape) / shape[-1] ** 0.5, (128, 128))
    return data, scales * (0.5 + torch.rand_like(scales))


def exact(pair, rows=128):
    data, scales = (tensor.cpu() for tensor in pair)
    scales = scales.double().repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return data.double() * scales[..., : data.shape[-2], : data.shape[-1]]


def as_quantised(x, **options):
    return exact(gemmsmith.quantize(x.cpu(), **options), rows=1)


def error(result, expected):
    assert result.shape == expected.shape
    return (result.cpu().double() - expected).norm() / expected.norm()


def tokens(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def build(cls, *sizes, device, quant_config=None, params_dtype=torch.bfloat16, **options):
    with device:
        return cls(*sizes, quant_config=quant_config or fp8(), params_dtype=params_dtype, prefix="layer", **options)


def scales_of(layer, name="weight"):
    return getattr(layer, f"{name}_scale_inv" if hasattr(layer, f"{name}_scale_inv") else f"{name}_scale")


def load_linear(layer, pair, *shard):
    for parameter, tensor in zip((layer.weight, scales_of(layer)), pair, strict=True):
        parameter.weight_loader(parameter, tensor, *shard)


def ready(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def replicated(pair, device, **options):
    layer = build(linear.ReplicatedLinear, *reversed(pair[0].shape), device=device, **{"bias": False} | options)
    load_linear(layer, pair)
    return ready(layer)


class Experts:
    """A checkpoint's experts."""

    def __init__(self, intermediate=128, count=EXPERTS):
        self.intermediate, self.count = intermediate, count
        self.gate, self.up = stored(count, intermediate, HIDDEN), stored(count, intermediate, HIDDEN)
        self.down = stored(count, HIDDEN, intermediate)

    def layer(self, device, top_k=TOP_K, **options):
        layer = build(FusedMoE, self.count, HIDDEN, self.intermediate, 0, top_k, device=device, **options)
        self.load_into(layer)
        return ready(layer)

    def load_into(self, layer):
        for shard, name, pair in (("w1", "w13", self.gate), ("w3", "w13", self.up), ("w2", "w2", self.down)):
            parameters = getattr(layer, f"{name}_weight"), scales_of(layer, f"{name}_weight")
            for parameter, tensor, kind in zip(parameters, pair, ("weight", "weight_scale_inv"), strict=True):
                for expert in range(self.count):
                    parameter.weight_loader(parameter, tensor[expert], f"experts.{name}_{kind}", shard, expert)

    def expected(self, x, routing, limit=torch.inf):
        gate, up = (torch.einsum("eih,th->tei", exact(pair), as_quantised(x)) for pair in (self.gate, self.up))
        h = torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        chosen = routing.topk_ids.cpu()[:, :, None] == torch.arange(self.count)
        shares = (chosen * routing.topk_weights.cpu().double()[:, :, None]).sum(1)
        return torch.einsum("te,ehi,tei->th", shares, exact(self.down), h)


def gated(gate_function, up_function=lambda up: up):
    return lambda x: gate_function(x.chunk(2, -1)[0]) * up_function(x.chunk(2, -1)[1])


def soft_gate(gate, bound):
    return bound * torch.tanh(gate / bound) * torch.sigmoid(gate)


GPT_OSS = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.5}
OTHER_ACTIVATIONS = {
    "gelu": ({"activation": "gelu"}, gated(torch.nn.GELU())),
    "gelu_tanh": ({"activation": "gelu_tanh"}, gated(torch.nn.GELU("tanh"))),
    "gpt-oss": (GPT_OSS, lambda x: fused_moe.swiglu_gpt_oss_sigmoid_alpha.__wrapped__(x, *GPT_OSS.values())),
    "gpt-oss in halves": (
        GPT_OSS | {"gate_up_interleaved": False},
        lambda x: fused_moe.swiglu_no_interleaved_with_alpha_and_limit.__wrapped__(x, *GPT_OSS.values()),
    ),
    "situ": (
        {"activation": "situ", "gemm1_alpha": 0.5, "gemm1_clamp_limit": 2.0},
        gated(lambda gate: soft_gate(gate, 0.5), lambda up: 2 * torch.tanh(up / 2)),
    ),
    "half situ": ({"activation": "situ"}, gated(lambda gate: soft_gate(gate, 4))),
    "relu2": ({"activation": "relu2", "is_gated": False}, lambda x: x.relu() ** 2),
}


def route(count, device):
    logits = torch.randn(count, EXPERTS).to(device)
    weights, ids = logits.softmax(-1).topk(TOP_K)
    return StandardTopKOutput(weights, ids.int(), logits)


def start_up_line(caplog, *layers):
    caplog.clear()
    # Compiling every kernel would take longer than all these tests.
    with caplog.at_level(logging.INFO, "gemmsmith"), mock.patch("gemmsmith.plugins._compiling._start"):
        ModelRunner.maybe_enable_batch_invariant_mode(types.SimpleNamespace(model=torch.nn.ModuleList(layers)))
    (line,) = (record.getMessage() for record in caplog.records if record.name.startswith("gemmsmith"))
    return line


@pytest.mark.usefixtures("plugged_in")
class TestLinear:
    @pytest.mark.parametrize("choice", ["deepgemm", "triton", "flashinfer_deepgemm"])
    def test_whichever_function_sglang_chooses(self, device, monkeypatch, choice):
        monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", choice != "triton")
        monkeypatch.setattr(fp8_utils, "_HAS_FLASHINFER_SM90_SWAPAB", True)
        monkeypatch.setattr(fp8_utils, "_is_h20", lambda: choice == "flashinfer_deepgemm")
        pair, x = stored(384, HIDDEN), tokens(2, 5, HIDDEN, device=device)
        with server():
            layer = replicated(pair, device)
            assert error(layer(x)[0], as_quantised(x) @ exact(pair).T) < LINEAR_ERROR
            assert layer(x[0, :0])[0].shape == (0, 384)
        # Models make this comparison before they fuse a quantiser into the kernel before.
        function = layer.quant_method.w8a8_block_fp8_linear
        assert function is getattr(fp8_utils, function.__name__)
        assert function.__name__.startswith(choice)
        assert torch.equal(layer.weight_scale_inv.cpu(), pair[1])

    @pytest.mark.parametrize(
        ("n", "k", "dtype"), [(576, 256, torch.bfloat16), (200, 336, torch.bfloat16), (72, 200, torch.float16)]
    )
    def test_partial_blocks_and_a_bias(self, device, n, k, dtype):
        pair, x, bias = stored(n, k), tokens(7, k, device=device, dtype=dtype), torch.randn(n).to(dtype)
        with server():
            layer = replicated(pair, device, bias=True, params_dtype=dtype)
            layer.bias.weight_loader(layer.bias, bias)
            y = layer(x)[0]
        assert y.dtype == dtype
        assert error(y, as_quantised(x) @ exact(pair).T + bias) < LINEAR_ERROR

    @pytest.mark.parametrize("config", [fp8, compressed_tensors])
    @pytest.mark.parametrize("rank", [0, 1])
    def test_shards(self, device, rank, config):
        q, k, v = stored(512, HIDDEN), stored(256, HIDDEN), stored(256, HIDDEN)
        x = tokens(5, HIDDEN, device=device)
        q_part, k_part, v_part = (as_quantised(x) @ exact(pair).chunk(2)[rank].T for pair in (q, k, v))
        options = {"device": device, "bias": False, "quant_config": config()}
        with server(tp=2, rank=rank):
            column = build(linear.ColumnParallelLinear, HIDDEN, 512, **options)
            load_linear(column, q)
            assert error(ready(column)(x)[0], q_part) < LINEAR_ERROR

            merged = build(linear.MergedColumnParallelLinear, HIDDEN, [512, 256], **options)
            for shard, pair in enumerate((q, k)):
                load_linear(merged, pair, shard)
            assert error(ready(merged)(x)[0], torch.cat([q_part, k_part], 1)) < LINEAR_ERROR

            qkv = build(linear.QKVParallelLinear, HIDDEN, 128, 4, 2, **options)
            for shard, pair in zip("qkv", (q, k, v), strict=True):
                load_linear(qkv, pair, shard)
            assert error(ready(qkv)(x)[0], torch.cat([q_part, k_part, v_part], 1)) < LINEAR_ERROR

            row = build(linear.RowParallelLinear, HIDDEN, 512, reduce_results=False, **options)
            load_linear(row, q)
            half = x.chunk(2, 1)[rank]
            assert error(ready(row)(half)[0], as_quantised(half) @ exact(q).chunk(2, 1)[rank].T) < LINEAR_ERROR

    @pytest.mark.parametrize("by_columns", [False, True])
    def test_an_input_that_is_already_quantised(self, device, by_columns):
        pair, x = stored(384, 512), gemmsmith.quantize(tokens(6, 512, device=device), aligned=by_columns)
        with server():
            y = replicated(pair, device)(x)[0]
        assert y.dtype == torch.bfloat16
        assert error(y, exact(x, rows=1) @ exact(pair).T) < LINEAR_ERROR

    def test_a_checkpoint_that_wants_powers_of_two_for_activations(self, device):
        pair, x = stored(384, HIDDEN), tokens(2, 3, HIDDEN, device=device)
        with server():
            y = replicated(pair, device, quant_config=fp8(scale_fmt="ue8m0"))(x)[0]
        assert error(y, as_quantised(x, ue8m0=True) @ exact(pair).T) < LINEAR_ERROR

    def test_into_the_callers_tensor(self, device):
        pair, x = stored(384, HIDDEN), tokens(5, HIDDEN, device=device)
        y = x.new_zeros(5, 384)
        with server():
            layer = build(
                linear.RowParallelLinear, HIDDEN, 384, device=device, bias=False, quant_config=compressed_tensors()
            )
            load_linear(layer, pair)
            ready(layer)(x, output_tensor=y)
        assert error(y, as_quantised(x) @ exact(pair).T) < LINEAR_ERROR

    @pytest.mark.parametrize("backend", ["triton", "deep_gemm"])
    def test_a_named_backend_wins(self, device, caplog, backend):
        with server(fp8_gemm_runner_backend=backend):
            layer = replicated(stored(128, HIDDEN), device)
            assert f"1 linear layer (--fp8-gemm-backend is {backend})" in start_up_line(caplog, layer)
            with pytest.raises(LeftToSglangError):
                layer(tokens(5, HIDDEN, device=device))

    def test_other_blocks_stay(self, device, caplog):
        with server():
            layer = ready(build(linear.ReplicatedLinear, HIDDEN, 128, device=device, bias=False, quant_config=fp8(64)))
            assert "1 linear layer (blocks of 64x64)" in start_up_line(caplog, layer)
            with pytest.raises(LeftToSglangError):
                layer(tokens(5, HIDDEN, device=device))


@pytest.mark.usefixtures("plugged_in")
class TestExperts:
    @pytest.mark.parametrize("config", [fp8, compressed_tensors])
    @pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 1), (2, 2), (4, 2)])
    def test_the_ranks_add_up(self, device, tp, ep, config):
        experts, x, routing = Experts(256), tokens(9, HIDDEN, device=device), route(9, device)
        total = 0
        for rank in range(tp):
            with server(tp=tp, ep=ep, rank=rank):
                total += experts.layer(device, quant_config=config())(x.clone(), routing).float()
        assert error(total, experts.expected(x, routing)) < EXPERT_ERROR

    @pytest.mark.parametrize("inplace", [False, True])
    def test_routed_scaling_factor(self, device, inplace):
        experts, x, routing = Experts(), tokens(9, HIDDEN, device=device), route(9, device)
        expected = 2.5 * experts.expected(x, routing)
        with server():
            y = experts.layer(device, routed_scaling_factor=2.5, inplace=inplace)(x, routing)
        assert error(y, expected) < EXPERT_ERROR

    def test_swiglu_limit(self, device):
        experts, x, routing = Experts(), 10 * tokens(9, HIDDEN, device=device), route(9, device)
        with server():
            y = experts.layer(device, swiglu_limit=10)(x.clone(), routing)
        assert error(y, experts.expected(x, routing, limit=10)) < EXPERT_ERROR < error(y, experts.expected(x, routing))

    @pytest.mark.parametrize("name", OTHER_ACTIVATIONS)
    def test_biases_and_other_activations(self, device, name):
        options, activate = OTHER_ACTIVATIONS[name]
        x, routing = tokens(9, HIDDEN, device=device), route(9, device)
        with server():
            layer = build(FusedMoE, EXPERTS, HIDDEN, 128, 0, TOP_K, device=device, with_bias=True, **options)
            weights = [stored(*layer.w13_weight.shape), stored(*layer.w2_weight.shape)]
            for key, (data, scales) in zip(("w13_weight", "w2_weight"), weights, strict=True):
                getattr(layer, key).copy_(data)
                scales_of(layer, key).copy_(scales)
            biases = [bias.normal_().cpu().double() for bias in (layer.w13_weight_bias, layer.w2_weight_bias)]
            y = ready(layer)(x.clone(), routing)
        assert error(y, routed(as_quantised(x), routing, *map(exact, weights), activate, biases)) < EXPERT_ERROR

    @pytest.mark.parametrize("ep", [1, 2])
    def test_a_fused_shared_expert(self, device, ep):
        experts, x, routed = Experts(count=EXPERTS + 1), tokens(9, HIDDEN, device=device), route(9, device)

        def with_shared(weight):
            weights = torch.nn.functional.pad(routed.topk_weights, (0, 1), value=weight)
            return StandardTopKOutput(weights, torch.nn.functional.pad(routed.topk_ids, (0, 1), value=EXPERTS), None)

        total = 0
        for rank in range(ep):  # each holds the shared expert
            with server(tp=ep, ep=ep, rank=rank):
                layer = experts.layer(device, TOP_K + 1, num_fused_shared_experts=1)
                total += layer(x.clone(), with_shared(1 / ep)).float()
        assert error(total, experts.expected(x, with_shared(1))) < EXPERT_ERROR

    def test_padding_and_no_tokens(self, device):
        experts, x, routing = Experts(), tokens(9, HIDDEN, device=device), route(9, device)
        expected = experts.expected(x, routing)
        x[6:], routing.topk_ids[6:], routing.topk_weights[6:] = torch.nan, -1, torch.nan
        with server():
            layer = experts.layer(device)
            y = layer(x, routing)
            assert layer(x[:0], route(0, device)).shape == (0, HIDDEN)
        assert error(y[:6], expected[:6]) < EXPERT_ERROR
        assert not y[6:].any()

    def test_tokens_that_are_already_quantised(self, device):
        experts, padded, routing = Experts(), tokens(12, HIDDEN, device=device), route(9, device)
        unwritten = torch.full_like(padded[:9], torch.nan)
        with server():
            y = experts.layer(device)(unwritten, routing, pre_quant_input=gemmsmith.quantize(padded, aligned=True))
        assert error(y, experts.expected(padded[:9], routing)) < EXPERT_ERROR

    def test_a_width_that_ends_within_a_block(self, device):
        """Gate and up then share one grid of scales, and a block holds rows of both."""
        experts, merged = Experts(192), stored(EXPERTS, 384, HIDDEN)
        x, routing = tokens(9, HIDDEN, device=device), route(9, device)
        with server():
            layer = build(FusedMoE, EXPERTS, HIDDEN, 192, 0, TOP_K, device=device, allow_fp8_blockwise_tail=True)
            for name, (data, scales) in (("w13_weight", merged), ("w2_weight", experts.down)):
                getattr(layer, name).copy_(data)
                scales_of(layer, name).copy_(scales)
            y = ready(layer)(x.clone(), routing)
        experts.gate, experts.up = ((half, torch.ones_like(merged[1])) for half in exact(merged).chunk(2, 1))
        assert error(y, experts.expected(x, routing)) < EXPERT_ERROR

    @pytest.mark.parametrize(
        ("options", "settings", "reason"),
        [
            ({"activation": "relu2"}, {}, "its activation is relu2"),
            ({"is_gated": False}, {}, "its activation is ungated silu"),
            ({"apply_router_weight_on_input": True}, {}, "apply_router_weight_on_input is True"),
            ({"no_combine": True, "inplace": False}, {}, "no_combine is True"),
            ({"gemm1_clamp_limit": 7.0}, {}, "its activation is silu, and gemm1_clamp_limit is 7.0"),
            ({"params_dtype": torch.float16}, {}, "the model is not BF16"),
            ({}, {"moe_runner_backend": "triton"}, "--moe-runner-backend is triton"),
            ({}, {"tp": 4}, "blocks of 64x128"),
        ],
    )
    def test_what_stays(self, device, caplog, options, settings, reason):
        with server(**settings):
            layer = ready(build(FusedMoE, EXPERTS, HIDDEN, 256, 0, TOP_K, device=device, **options))
            assert f"1 expert layer ({reason})" in start_up_line(caplog, layer)
            with pytest.raises(LeftToSglangError):
                layer(tokens(3, HIDDEN, device=device, dtype=layer.params_dtype), route(3, device))

    def test_adapters_stay(self, device, monkeypatch, caplog):
        with server():
            layer = Experts().layer(device)
            adapted = FusedMoEWithLoRA(layer, types.SimpleNamespace(name="triton"))
            assert "1 expert layer (LoRA)" in start_up_line(caplog, adapted)
            runner = adapted._lora_runner
            monkeypatch.setattr(fused_moe, "_prepare_fused_moe_run", sglangs_kernel)
            dispatched = layer.dispatcher.dispatch(tokens(3, HIDDEN, device=device), route(3, device))
            with pytest.raises(LeftToSglangError):
                runner.run(dispatched, layer.quant_method.get_triton_quant_info(layer))

    def test_an_all_to_all_stays(self):
        with server(moe_a2a_backend="deepep"):
            runner = MoeRunner(MoeRunnerBackend.TRITON, MoeRunnerConfig())
        assert runner.gemmsmith_refusal == "--moe-a2a-backend is deepep"


# For each kind of checkpoint: SGLang's configuration, the block, and how the scales are stored.
FORMATS = {
    "32x32": (lambda: fp8(32, scale_fmt="ue8m0"), (32, 32), torch.clone),
    "channel": (lambda: compressed_tensors({"strategy": "channel"}, {"strategy": "token"}), (1, WHOLE), torch.clone),
    "tensor": (lambda: Fp8Config(True), (WHOLE, WHOLE), torch.squeeze),
    "static tensor": (lambda: Fp8Config(True, "static"), (WHOLE, WHOLE), torch.squeeze),
    "MXFP8": (lambda: Fp8Config(True, weight_block_size=[1, 32], use_mxfp8=True), (1, 32), as_bytes),
    "MXFP4": (lambda: fp8(is_fp4_experts=True), (1, 32), torch.clone),
}
QUANTIZED_ERROR = 0.06  # where the reference does not round the input either


def stored_in(name, *shape):
    data, scales, values = quantized(shape, FORMATS[name][1], fp4=name == "MXFP4")
    return (data.view(torch.int8) if name == "MXFP4" else data, FORMATS[name][2](scales)), values.double()


def with_static_scales(layer):
    for name, parameter in layer.named_parameters():
        if "input_scale" in name:
            parameter.fill_(0.02)
    return layer


def routed(x, routing, gate_up, down, activate, biases=(0, 0)):
    h = activate(torch.einsum("enh,th->ten", gate_up, x.cpu().double()) + biases[0])
    results = torch.einsum("ehi,tei->teh", down, h) + biases[1]
    chosen = results[torch.arange(len(x))[:, None], routing.topk_ids.cpu().long()]
    return (chosen * routing.topk_weights.cpu()[..., None]).sum(1)


@pytest.mark.usefixtures("plugged_in")
class TestOtherFormats:
    @pytest.mark.parametrize("name", [name for name in FORMATS if name != "MXFP4"])
    def test_linear(self, device, caplog, monkeypatch, name):
        monkeypatch.setattr("sglang.srt.layers.quantization.fp8.cutlass_fp8_supported", lambda: True)
        pair, values = stored_in(name, 192, HIDDEN)
        with server():
            layer = build(linear.ColumnParallelLinear, HIDDEN, 192, device=device, quant_config=FORMATS[name][0]())
            load_linear(layer, pair)
            bias = layer.bias.normal_(std=0.3).cpu()
            ready(with_static_scales(layer))
            assert start_up_line(caplog, layer) == "gemmsmith runs 1 linear layer."
            torch.compiler.reset()
            compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")
            for x in (tokens(5, HIDDEN, device=device), tokens(7, HIDDEN, device=device)):
                assert error(layer(x)[0], x.cpu().double() @ values.T + bias) < EXPERT_ERROR
                assert torch.equal(compiled(x)[0], layer(x)[0])
            block = 1, min(FORMATS[name][1][1], HIDDEN)
            rows = gemmsmith.quantize(x, block)
            expected = gemmsmith.dequantize(rows, block).cpu().double() @ values.T + bias
            assert error(layer(rows)[0], expected) < LINEAR_ERROR

    @pytest.mark.parametrize("name", [name for name in FORMATS if name != "MXFP8"])
    def test_experts(self, device, caplog, monkeypatch, name):
        # It rounds a gate or an up weight to their common scale, which here is its own.
        monkeypatch.setattr(
            "sglang.srt.layers.quantization.fp8.scaled_fp8_quant",
            lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale),
        )
        experts, x, routing, total = Experts(256), tokens(9, HIDDEN, device=device), route(9, device), 0
        (experts.gate, gate), (experts.up, up), (experts.down, down) = (stored_in(name, 4, 256, 256) for _ in range(3))
        for rank in range(2):
            with server(tp=2, rank=rank):
                layer = build(FusedMoE, EXPERTS, HIDDEN, 256, 0, TOP_K, device=device, quant_config=FORMATS[name][0]())
                experts.load_into(layer)
                total += ready(with_static_scales(layer))(x.clone(), routing).float()
                assert rank or start_up_line(caplog, layer) == "gemmsmith runs 1 expert layer."
        expected = routed(x, routing, torch.cat([gate, up], 1), down, gated(torch.nn.SiLU()))
        assert error(total, expected) < QUANTIZED_ERROR

    @pytest.mark.parametrize(
        ("settings", "reason"),
        [
            ({}, None),
            ({"moe_runner_backend": "triton"}, "--moe-runner-backend is triton"),
            ({"enable_lora": True}, "LoRA"),
        ],
    )
    def test_the_experts_of_gpt_oss(self, device, caplog, settings, reason):
        x, routing = 4 * tokens(9, 192, device=device), route(9, device)
        weights = [quantized((EXPERTS, rows, 192), (1, 32), fp4=True) for rows in (384, 192)]
        options = {"quant_config": Mxfp4Config(is_checkpoint_mxfp4_serialized=True), "with_bias": True, **GPT_OSS}
        with server(**settings):
            layer = build(FusedMoE, EXPERTS, 192, 192, 0, TOP_K, device=device, **options)
            for key, (data, scales, _) in zip(("w13_weight", "w2_weight"), weights, strict=True):
                getattr(layer, key).copy_(data)
                scales_of(layer, key).copy_(as_bytes(scales))
            biases = [bias.normal_().cpu().double() for bias in (layer.w13_weight_bias, layer.w2_weight_bias)]
            line = start_up_line(caplog, ready(layer))
            if reason:
                assert f"1 expert layer ({reason})" in line
                with pytest.raises(LeftToSglangError):
                    layer(x, routing)
                return
            y = layer(x.clone(), routing)
        assert line == "gemmsmith runs 1 expert layer."
        assert "cannot be updated" in layer._derived_weight_cache_error
        values = (weight[2].double() for weight in weights)
        assert error(y, routed(x, routing, *values, OTHER_ACTIVATIONS["gpt-oss"][1], biases)) < QUANTIZED_ERROR

    @pytest.mark.parametrize(
        ("architecture", "settings", "is_ours"),
        [
            ("GptOssForCausalLM", {}, True),
            ("GptOssForCausalLM", {"lora_paths": ["adapter"]}, False),
            ("DeepseekV4ForCausalLM", {"moe_a2a_backend": "deepep"}, False),
            ("NemotronHForCausalLM", {}, False),
        ],
    )
    def test_sglangs_own_choice_of_marlin_is_undone_for_our_layers(self, monkeypatch, architecture, settings, is_ours):
        defaults = {"dtype": "bfloat16", "moe_runner_backend": "marlin"}
        monkeypatch.setitem(model_override_base._MODEL_OVERRIDE_FNS, architecture, [lambda *_: defaults])
        with server(**settings) as arguments:
            declared = overrides.collect_model_override_declarations(architecture, arguments, None)
        assert declared[-1][1] == ({"dtype": "bfloat16"} if is_ours else defaults)


class Block(torch.nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.linear = replicated(stored(HIDDEN, HIDDEN), device, **options)
        self.experts = Experts().layer(device, routed_scaling_factor=2.0)

    def forward(self, x, routing):
        return self.experts(self.linear(x)[0], routing)


@pytest.mark.usefixtures("plugged_in")
class TestModel:
    def test_the_line_at_start_up(self, device, caplog):
        with server():
            router = linear.ReplicatedLinear(HIDDEN, EXPERTS)
            other = Experts().layer(device, quant_config=compressed_tensors())
            another = replicated(stored(128, HIDDEN), device, quant_config=compressed_tensors())
            line = start_up_line(caplog, Block(device), router, other, another)
        assert (
            line == "gemmsmith runs 2 linear layers and 2 expert layers. SGLang keeps 1 linear layer "
            "(not in a format that the plug-in takes)."
        )

    @pytest.mark.parametrize("scale_format", [None, "ue8m0"])
    def test_compiled_in_one_graph(self, device, scale_format):
        torch.compiler.reset()
        with server(tp=2, ep=2):
            block = Block(device, quant_config=fp8(scale_fmt=scale_format))
            backend = "inductor" if device.type == "cuda" else "aot_eager"
            compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
            for count in (5, 18):
                x, routing = tokens(count, HIDDEN, device=device), route(count, device)
                expected = block(x, routing)
                assert expected.any()
                assert torch.equal(compiled(x, routing), expected)

    def test_weights_updated_in_place(self, device):
        pair, experts, x, routing = (
            stored(HIDDEN, HIDDEN),
            Experts(),
            tokens(9, HIDDEN, device=device),
            route(9, device),
        )
        with server():
            block = Block(device)
            block(x, routing)
            load_linear(block.linear, pair)
            experts.load_into(block.experts)
            assert error(block.linear(x)[0], as_quantised(x) @ exact(pair).T) < LINEAR_ERROR
            assert error(block.experts(x.clone(), routing), 2 * experts.expected(x, routing)) < EXPERT_ERROR

    @pytest.mark.gpu
    def test_a_cuda_graph_follows_tokens_routing_and_weights(self, device):
        x, routing = tokens(16, HIDDEN, device=device), route(16, device)
        with server(tp=2, ep=2):
            block, graph = Block(device), torch.cuda.CUDAGraph()
            first = block(x, routing)
            with torch.cuda.graph(graph):
                y = block(x, routing)
            for old, new in zip((x, *routing), (tokens(16, HIDDEN, device=device), *route(16, device)), strict=True):
                old.copy_(new)
            load_linear(block.linear, stored(HIDDEN, HIDDEN))
            Experts().load_into(block.experts)
            graph.replay()
            assert torch.equal(y, block(x, routing))
            assert not torch.equal(y, first)

    def test_deterministic_inference(self, device, caplog, request):
        request.addfinalizer(batch_invariant_ops.disable_batch_invariant_mode)
        # On a GPU, this K is long enough to be split for few rows.
        count, k = (300, 8192) if device.type == "cuda" else (20, 512)
        x, routing = tokens(count, k, device=device), route(count, device)
        with server(enable_deterministic_inference=True):
            block = Block(device)
            block.linear = replicated(stored(HIDDEN, k), device)
            assert not gemmsmith.are_deterministic_algorithms_enabled()
            start_up_line(caplog, block)
            assert gemmsmith.are_deterministic_algorithms_enabled()
            whole = block(x, routing)
            for rows in (slice(7, 8), slice(2, 18)):
                assert torch.equal(block(x[rows], StandardTopKOutput(*(part[rows] for part in routing))), whole[rows])


def assert_sglang_runs_all(device):
    with server():
        block, x = Block(device), tokens(3, HIDDEN, device=device)
        with pytest.raises(LeftToSglangError):
            block.linear(x)
        with pytest.raises(LeftToSglangError):
            block.experts(x, route(3, device))


@pytest.mark.parametrize("switch", ["", "0"])
def test_switched_off(device, switch):
    with plugins_loaded(switch):
        assert not hook_registry.HookRegistry._patched
        assert_sglang_runs_all(device)


@pytest.mark.parametrize("sm", [80, 89, 100, 120])
def test_a_gpu_with_only_portable_kernels(device, monkeypatch, caplog, sm):
    monkeypatch.setattr("sglang.srt.utils.get_device_sm", lambda: sm)
    monkeypatch.setattr(plugin._common, "hide_dropin", hide := mock.Mock())
    with plugins_loaded():
        assert_sglang_runs_all(device)
    assert f"no tuned kernels for compute capability {sm // 10}.{sm % 10}" in caplog.text
    assert hide.called == (sm >= 100)


def with_an_option(self, dispatch_output, quant_info, lora_info=None, negate=False):
    raise LeftToSglangError


def reordered(input, weight, weight_scale, block_size, input_scale=None, bias=None):
    raise LeftToSglangError


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (fp8_utils, "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback", None),
        (fp8_utils, "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback", reordered),
        (MoeRunner, "run", with_an_option),
    ],
)
def test_a_hook_has_moved(device, monkeypatch, caplog, owner, name, replacement):
    if replacement:
        monkeypatch.setattr(owner, name, replacement)
    else:
        monkeypatch.delattr(owner, name)
    with plugins_loaded():
        assert_sglang_runs_all(device)
    (line,) = (message for message in caplog.messages if message.startswith("gemmsmith"))
    assert line.startswith("gemmsmith runs no layer")
    assert name in line


def test_an_option_of_a_later_version_is_not_ignored(device, monkeypatch):
    later = dataclasses.make_dataclass("MoeRunnerConfig", [("negate", bool, False)], bases=(MoeRunnerConfig,))
    for module in ("moe_runner.base", "fused_moe_triton.layer"):
        monkeypatch.setattr(f"sglang.srt.layers.moe.{module}.MoeRunnerConfig", later)
    for name in ("_experts", "_start_up"):
        monkeypatch.delattr(plugin, name, raising=False)
        monkeypatch.delitem(sys.modules, f"{plugin.__name__}.{name}", raising=False)
    with plugins_loaded(), server():
        layer, x, routing = Experts().layer(device), tokens(3, HIDDEN, device=device), route(3, device)
        assert layer(x, routing).any()
        layer.moe_runner_config.negate = True
        with pytest.raises(LeftToSglangError):
            layer(x, routing)


@pytest.mark.process
def test_installing_imports_nothing_heavy(monkeypatch):
    monkeypatch.delenv("GEMMSMITH_PLUGIN", raising=False)
    program = """if True:
        import sys
        from gemmsmith.plugins.sglang import register
        register()
        assert not {"torch", "sglang"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)
