"""`mlp`, the residual of `linear`, and the activations that `mlp` shares with `moe`."""

import functools

import pytest
import torch
from torch.autograd import forward_ad

import gemmsmith
from gemmsmith.testing import assert_bitwise_equal
from support import memory
from support.data import B_BLOCK, BF16, FP8, MX_BLOCK, OUTPUT_DTYPES, ExactData, RandomData, each_part, real_values
from support.gates import GATES, GPT_OSS, activated
from support.moe import Layer
from support.moe_training import BF16_ERROR, FP8_ERROR, assert_near, random_layer, result_and_gradients
from support.refusals import assert_call_refused
from support.streams import capture

F32 = torch.float32


def relative_error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


def quantized(weight, form):
    """A weight in one of the formats of `linear`, and the values that it stands for."""
    if form in ("blocks", "mxfp4"):
        block = B_BLOCK if form == "blocks" else MX_BLOCK
        pair = gemmsmith.quantize(weight, block, ue8m0=form == "mxfp4", fp4=form == "mxfp4")
        return pair, real_values(pair, block)
    scales = (weight.abs().amax(1) if form == "channels" else weight.abs().max()).to(BF16) / 256
    data = (weight / scales[..., None]).to(FP8)
    return (data, scales), data.double() * scales.double()[..., None]


class Mlp:
    def __init__(self, device, gate=None, rows=(5,), hidden=256, inner=128, form="blocks", dtype=BF16, biased=False):
        data = RandomData(device)
        self.gate = gate or {}
        width = inner if self.gate.get("activation") == "relu2" else 2 * inner
        self.w_gate_up, self.gate_up_values = quantized(2 * data.values((width, hidden), F32) / hidden**0.5, form)
        self.w_down, self.down_values = quantized(data.values((hidden, inner), F32) / inner**0.5, form)
        self.inputs = {"x": data.values((*rows, hidden), dtype), "residual": data.values((*rows, hidden), dtype)}
        if biased:
            self.inputs |= {"gate_up_bias": data.values((width,), dtype), "down_bias": data.values((hidden,), F32)}

    def run(self, **changes):
        return gemmsmith.mlp(**{"w_gate_up": self.w_gate_up, "w_down": self.w_down} | self.inputs | self.gate | changes)

    def in_parts(self):
        """From `linear` and PyTorch, with the roundings that `mlp` promises."""
        x, residual = self.inputs["x"].float(), self.inputs["residual"].float()
        gate_up = gemmsmith.linear(x, self.w_gate_up, self.inputs.get("gate_up_bias")).to(BF16).float()
        h = activated(gate_up, **self.gate)
        return gemmsmith.linear(h, self.w_down, self.inputs.get("down_bias")) + residual

    def unquantized(self, x, residual, gate_up_bias, down_bias):
        """In FP64, but for the value of gate and up: the slopes jump at a clamp, so they are taken where `mlp` is."""
        gate_up = x.double() @ self.gate_up_values.T + gate_up_bias
        with torch.no_grad():
            found = gemmsmith.linear(self.inputs["x"].float(), self.w_gate_up, self.inputs["gate_up_bias"]).to(BF16)
        gate_up = found.double() + (gate_up - gate_up.detach())
        return activated(gate_up, **self.gate) @ self.down_values.T + down_bias + residual

    def check(self, result):
        """An exponential's last bit may turn a code of h, which moves its row by up to a hundredth."""
        assert (result.shape, result.dtype) == (self.inputs["x"].shape, self.inputs["x"].dtype)
        assert relative_error(result, self.in_parts()) < 4e-3


@pytest.mark.parametrize("dtype", OUTPUT_DTYPES, ids=str)
@pytest.mark.parametrize(("rows", "n"), [((3,), 136), ((2, 150), 256), ((1, 2, 1, 2), 35)], ids=str)
def test_linear_adds_its_residual_after_the_activation_with_one_rounding(device, dtype, rows, n):
    data = ExactData(device)
    x = data.values((*rows, 256), dtype)
    x[..., ::128] = 7  # so that quantising it loses nothing
    weight, bias = data.quantized((n, 256), B_BLOCK), data.values((n,), BF16)
    residual = data.values((*rows, n), dtype) / 8
    sums = x.double() @ real_values(weight, B_BLOCK).T + bias
    for view in (residual, residual.movedim(-1, 0).contiguous().movedim(0, -1)):
        data.judge(gemmsmith.linear(x, weight, bias, residual=view), sums + residual)
        data.judge(gemmsmith.linear(x, weight, bias, activation="relu", residual=view), sums.relu() + residual)


def test_linear_with_no_features_gives_its_residual(device):
    weight, residual = gemmsmith.quantize(torch.ones(8, 0, device=device), B_BLOCK), torch.rand(3, 8, device=device)
    assert torch.equal(gemmsmith.linear(residual[:, :0], weight, residual=residual), residual)


@pytest.mark.parametrize("activation", [None, "gelu"])
def test_linear_is_differentiable_in_its_residual(device, activation):
    data = RandomData(device)
    x, weight = data.values((4, 128), BF16), data.quantized((24, 128), B_BLOCK)
    residual, gradient = data.values((4, 24), BF16).requires_grad_(), data.values((4, 24), BF16)

    def layer(addend):
        return gemmsmith.linear(x, weight, activation=activation, residual=addend)

    layer(residual).backward(gradient)
    assert torch.equal(residual.grad, gradient)
    assert relative_error(layer(residual).detach(), layer(residual.detach())) <= (4e-3 if activation else 0)
    assert torch.equal(torch.func.jvp(layer, (residual.detach(),), (gradient,))[1], gradient)
    for wrong in (residual[:1], residual.float(), residual.view(2, 2, 24)):
        assert_call_refused("linear", RuntimeError, ["residual"], lambda wrong=wrong: layer(wrong))


@pytest.mark.parametrize("clamp", [None, 1.5])
@pytest.mark.parametrize("rows", [1, 40, 1100])
def test_mlp_has_the_bits_of_its_steps(device, rows, clamp):
    gemmsmith.use_deterministic_algorithms(True)  # or the plain first GEMM may split K
    layer = Mlp(device, {"activation_clamp": clamp}, (rows,), inner=256)
    expected = layer.inputs["residual"].clone()
    h = gemmsmith.swiglu_quantize(gemmsmith.linear(layer.inputs["x"], layer.w_gate_up), activation_clamp=clamp)
    gemmsmith.fp8_gemm_nt(h, layer.w_down, expected, c=expected)
    assert_bitwise_equal(layer.run(), expected)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("rows", "inner"), [(9, 203), (300, 256)])
def test_every_activation_of_mlp(device, name, rows, inner):
    layer = Mlp(device, GATES[name], (rows,), inner=inner)
    layer.check(layer.run())


@pytest.mark.parametrize("form", ["blocks", "channels", "tensor", "mxfp4"])
@pytest.mark.parametrize(("dtype", "rows"), [(BF16, (2, 5)), (torch.float16, ()), (F32, (2, 1, 2, 3))], ids=str)
def test_mlp_takes_the_formats_and_shapes_of_linear(device, form, dtype, rows):
    layer = Mlp(device, GPT_OSS | {"alternating_rows": True}, rows, 192, 160, form, dtype, biased=True)
    result = layer.run()
    layer.check(result)
    strided = {name: layer.inputs[name].repeat_interleave(2, -1)[..., ::2] for name in layer.inputs}
    assert_bitwise_equal(layer.run(**strided), result)


def test_mlp_with_no_rows_or_another_width(device):
    layer = Mlp(device, rows=(2, 0))
    assert layer.run().shape == (2, 0, 256)
    layer = Mlp(device)
    narrow = layer.w_down[0][:100], layer.w_down[1][:1]
    assert relative_error(layer.run(w_down=narrow, residual=None), layer.run(residual=None)[:, :100]) < 1e-3


@pytest.mark.parametrize("constant_weights", [False, True])
def test_a_chain_of_mlps_in_a_graph(device, constant_weights):
    layer = Mlp(device, {"constant_weights": constant_weights}, (3,), 512, 384)
    x, out = layer.inputs["x"], torch.empty_like(layer.inputs["x"])

    def chain():
        y = x
        for _ in range(3):
            y = layer.run(x=y, residual=y)
        out.copy_(y)

    chain()
    replay = capture(device, chain)
    x.mul_(-0.5)
    replay()
    replayed = out.clone()
    gemmsmith.set_pdl(False)
    chain()
    assert_bitwise_equal(replayed, out)


@pytest.mark.parametrize("gate", [*GATES.values(), GPT_OSS | {"alternating_rows": True}], ids=[*GATES, "alternating"])
def test_the_derivatives_of_mlp(device, gate):
    layer = Mlp(device, gate, (2, 8), biased=True)
    data = RandomData(device, 1)
    inputs = {name: tensor.clone().requires_grad_() for name, tensor in layer.inputs.items()}
    result, gradient = layer.run(**inputs), data.values((2, 8, 256), BF16)
    assert_bitwise_equal(result.detach(), layer.run())
    found = torch.autograd.grad(result, inputs.values(), gradient)
    expected = torch.autograd.grad(layer.unquantized(**inputs), inputs.values(), gradient.double())
    for name, ours, theirs in zip(inputs, found, expected, strict=True):
        assert relative_error(ours, theirs) < (0.045 if name in ("x", "gate_up_bias") else 4e-3), name  # FP8 twice

    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(x, data.values(x.shape, x.dtype)) for name, x in layer.inputs.items()}
        ours, theirs = (forward_ad.unpack_dual(run(**duals)).tangent for run in (layer.run, layer.unquantized))
    assert relative_error(ours, theirs) < 0.045


def test_mlp_trains_when_compiled_and_refuses_a_gradient_of_its_weights(device):
    layer = Mlp(device, GATES["geglu"], form="mxfp4")
    x = layer.inputs["x"].requires_grad_()
    compiled = torch.compile(lambda x: layer.run(x=x, residual=x), fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(result.sum(), x)[0] for result in (compiled(x), layer.run(residual=x))]
    assert_bitwise_equal(*gradients)
    result = layer.run(w_down=(layer.w_down[0], layer.w_down[1].clone().requires_grad_()))
    with pytest.raises(RuntimeError, match=r"^mlp: the call has no derivative"):
        result.sum().backward()


BAD_GATES = [
    ({"activation": "silu"}, RuntimeError, ["activation", "'silu'", "'swiglu'"]),
    ({"activation": None}, TypeError, ["activation"]),
    ({"activation": "relu2"}, RuntimeError, ["w_down", "'relu2'"]),
    ({"activation": "relu2", "alternating_rows": True}, RuntimeError, ["alternating_rows"]),
    ({"activation": "geglu", "activation_beta": 1.0}, RuntimeError, ["activation_beta", "'geglu'"]),
    ({"activation": "situ", "activation_alpha": 0.0}, RuntimeError, ["activation_alpha", "0"]),
    ({"activation": "situ", "activation_beta": 1e-60}, RuntimeError, ["activation_beta"]),
    ({"activation_alpha": torch.nan}, RuntimeError, ["activation_alpha"]),
    ({"activation_clamp": -1.0}, RuntimeError, ["activation_clamp", "-1"]),
    ({"alternating_rows": "yes"}, TypeError, ["alternating_rows"]),
    ({"gate_up_bias": torch.ones(3)}, RuntimeError, ["gate_up_bias", "[3]"]),
    ({"down_bias": torch.ones(4, 255)}, RuntimeError, ["down_bias", "[4, 255]"]),
]


def test_bad_arguments_of_mlp_are_named():
    layer = Mlp("cpu", inner=384)
    residual = layer.inputs["residual"]
    for changes, error, fragments in [
        *BAD_GATES,
        ({"w_gate_up": layer.w_gate_up[0]}, TypeError, ["w_gate_up"]),
        ({"w_down": each_part(layer.w_down, torch.t)}, RuntimeError, ["w_down looks transposed"]),
        ({"w_gate_up": each_part(layer.w_gate_up, torch.t)}, RuntimeError, ["w_gate_up looks transposed"]),
        ({"w_down": (layer.w_down[0], layer.w_gate_up[1])}, RuntimeError, ["w_down's scales"]),
        ({"w_down": (layer.w_down[0].to(BF16), layer.w_down[1])}, RuntimeError, ["w_down", "bfloat16"]),
        ({"residual": residual.float()}, RuntimeError, ["residual", "float32"]),
        ({"residual": residual[:1]}, RuntimeError, ["residual", "[1, 256]"]),
        ({"residual": residual.T}, RuntimeError, ["residual", "[256, 5]"]),
        ({"residual": 1.0}, TypeError, ["residual"]),
    ]:
        assert_call_refused("mlp", error, fragments, lambda changes=changes: layer.run(**changes))
    layer.check(layer.run())


def test_bad_options_of_moe_are_named_and_nothing_is_written():
    layer = Layer.make("cpu")
    out = torch.empty_like(layer.x)
    memory.poison(out)
    for changes, error, fragments in [*BAD_GATES, ({"down_bias": out[:4]}, RuntimeError, ["out", "down_bias"])]:
        assert_call_refused("moe", error, fragments, lambda changes=changes: layer.run(out=out, **changes))
    assert memory.is_poisoned(out)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.parametrize(("kind", "tokens"), [("bf16", 9), ("fp4", 9), ("fp8", 9), ("fp8", 400)])
def test_every_activation_of_moe(device, kind, tokens, name):
    layer = Layer.make(device, kind, tokens, has_up=name != "relu2")
    layer.check(layer.run(**GATES[name]), **GATES[name])


def biases_for(layer, dtype):
    data = RandomData(layer.x.device)
    weights = (weight if layer.kind == "bf16" else weight[0] for weight in (layer.w_gate_up, layer.w_down))
    return {
        name: data.values(w.shape[:2], dtype) for name, w in zip(("gate_up_bias", "down_bias"), weights, strict=True)
    }


@pytest.mark.parametrize("alternating_rows", [False, True])
@pytest.mark.parametrize(
    ("kind", "sizes", "dtype"),
    [
        ("fp4", {"hidden": 576, "intermediate": 544}, BF16),
        ("fp8", {"hidden": 131, "intermediate": 67, "experts": 37, "top_k": 35}, torch.float16),
        ("bf16", {"hidden": 136, "intermediate": 76, "experts": 1}, F32),
    ],
)
def test_the_experts_of_gpt_oss(device, kind, sizes, dtype, alternating_rows):
    layer = Layer.make(device, kind, **sizes)
    options = GPT_OSS | biases_for(layer, dtype) | {"alternating_rows": alternating_rows}
    result = layer.run(**options)
    layer.check(result, **options)
    strided = {name: options[name].T.contiguous().T for name in ("gate_up_bias", "down_bias")}
    assert_bitwise_equal(layer.run(**options | strided), result)


def test_moe_is_the_expert_layer_of_gpt_oss_in_transformers():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssConfig, GptOssExperts

    layer = Layer.make("cpu", "bf16")
    layer = layer.but(topk_idx=layer.topk_idx.clamp_min(0))
    biases = biases_for(layer, BF16)
    theirs = GptOssExperts(GptOssConfig(hidden_size=256, intermediate_size=128, num_local_experts=4))
    state = {"gate_up_proj": layer.w_gate_up.mT, "down_proj": layer.w_down.mT}
    theirs.load_state_dict(state | {"gate_up_proj_bias": biases["gate_up_bias"], "down_proj_bias": biases["down_bias"]})
    expected = theirs(layer.x.float(), layer.topk_idx, layer.topk_weights).detach()
    assert relative_error(layer.run(**GPT_OSS, **biases, alternating_rows=True), expected) < 5e-3


def test_a_scale_for_gate_and_one_for_up_follow_alternating_rows(device):
    layer = Layer.make(device)
    data, halves = layer.w_gate_up[0], torch.tensor([[0.25, 0.0625]] * 4, device=device)
    alternating = data.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    result = layer.run(w_gate_up=(alternating, halves), alternating_rows=True)
    assert_bitwise_equal(result, layer.run(w_gate_up=(data, halves)))


def plain_moe(x, w_gate_up, w_down, topk_idx, topk_weights, gate_up_bias=None, down_bias=None, **gate):
    """Every expert runs on every token."""
    gate_up = torch.einsum("th,enh->etn", x.float(), w_gate_up.float())
    h = activated(gate_up if gate_up_bias is None else gate_up + gate_up_bias[:, None], **gate)
    results = torch.einsum("eti,ehi->eth", h, w_down.float()) + (0 if down_bias is None else down_bias[:, None])
    is_chosen = topk_idx == torch.arange(len(w_down), device=x.device)[:, None, None]
    return torch.einsum("eth,et->th", results, (is_chosen * topk_weights).sum(-1))


@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize(
    "gate", [GPT_OSS | {"alternating_rows": True}, GATES["geglu"], GATES["tight situ"], GATES["relu2"]], ids=str
)
def test_the_gradients_of_moe(device, gate, has_biases):
    x, w_gate_up, w_down, *routing = random_layer(device)
    w_gate_up = w_gate_up[:, :136] if gate == GATES["relu2"] else w_gate_up
    options = gate | (biases_for(Layer("bf16", x, w_gate_up, w_down, *routing), BF16) if has_biases else {})
    ours, theirs = (functools.partial(function, **options) for function in (gemmsmith.moe, plain_moe))
    arguments = x, w_gate_up, w_down, *routing
    assert_near(result_and_gradients(ours, arguments), result_and_gradients(theirs, arguments), BF16_ERROR)

    pairs = [gemmsmith.quantize(weight, B_BLOCK) for weight in (w_gate_up, w_down)]
    values = [gemmsmith.dequantize(pair, B_BLOCK) for pair in pairs]
    found = result_and_gradients(lambda x, *routing: ours(x, *pairs, *routing), [x, *routing])
    assert_near(found, result_and_gradients(lambda x, *routing: theirs(x, *values, *routing), [x, *routing]), FP8_ERROR)


def test_such_gradients_compile_and_other_ones_are_refused(device, lone_group):
    layer = Layer.make(device)
    layer = layer.but(w_gate_up=(layer.w_gate_up[0], torch.tensor([[0.25, 0.0625]] * 4, device=device)))
    options = GPT_OSS | biases_for(layer, BF16) | {"alternating_rows": True}

    def run(x, **changes):
        return layer.run(x=x, **options | changes)

    per_row = layer.w_gate_up[0], layer.w_gate_up[1].repeat(1, 128)
    expected = result_and_gradients(functools.partial(run, w_gate_up=per_row), [layer.x])
    assert_near(result_and_gradients(torch.compile(run, fullgraph=True, backend="aot_eager"), [layer.x]), expected, 0)
    for changes, condition in [
        ({"down_bias": options["down_bias"].clone().requires_grad_()}, "in its biases"),
        ({"group": lone_group}, "with group and activation_alpha"),
    ]:
        with pytest.raises(RuntimeError, match=f"^moe: the call has no derivative {condition},"):
            result_and_gradients(functools.partial(run, **changes), [layer.x])


@pytest.mark.parametrize("capacity", [None, 12])
def test_a_group_passes_the_options_on(device, lone_group, capacity):
    layer = Layer.make(device)
    options = {"activation": "situ", "activation_alpha": 2.0, "activation_beta": 3.0, "alternating_rows": True}
    options |= biases_for(layer, BF16)

    def run():
        return layer.run(group=lone_group, max_tokens_per_rank=capacity, **options)

    layer.check(run(), **options)
    assert_bitwise_equal(torch.compile(run, fullgraph=True, backend="eager")(), run())
