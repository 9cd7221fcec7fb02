"""The backward pass of `moe` and `nn.Experts` on one rank."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gemmsmith
from gemmsmith import nn
from gemmsmith._ops import moe_gradients
from gemmsmith._ops.moe_training import trainable_moe
from support.data import B_BLOCK, BF16
from support.moe_training import (
    BF16_ERROR,
    FP8_ERROR,
    assert_near,
    loss_of,
    plain_moe,
    random_layer,
    result_and_gradients,
)
from support.opcheck import check_operators_of


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def frozen(w_gate_up, w_down, function=gemmsmith.moe, **options):
    return lambda x, topk_idx, topk_weights: function(x, w_gate_up, w_down, topk_idx, topk_weights, **options)


def layer_and_arguments(kind, device, **sizes):
    x, *weights, topk_idx, topk_weights = arguments = random_layer(device, **sizes)
    if kind == "frozen":
        return frozen(*(gemmsmith.quantize(weight, B_BLOCK) for weight in weights)), [x, topk_idx, topk_weights]
    function = trainable_moe if kind == "trainable" else gemmsmith.moe
    return lambda x, gate_up, down, idx, weights: function(x, gate_up, down, idx, weights), arguments


each_kind = pytest.mark.parametrize("kind", ["frozen", "trainable", "bf16"])


@pytest.mark.parametrize(("function", "error"), [(trainable_moe, FP8_ERROR), (gemmsmith.moe, BF16_ERROR)])
@pytest.mark.parametrize("sizes", [{}, {"tokens": 150, "experts": 3, "hidden": 128, "intermediate": 128}], ids=len)
def test_all_four_gradients(device, function, error, sizes):
    arguments = random_layer(device, **sizes)
    got = result_and_gradients(function, arguments)
    assert_near(got, result_and_gradients(plain_moe, arguments), error)
    assert [tensor.dtype for tensor in got] == [BF16] * 4 + [torch.float32]
    assert not got[2][1].any()
    assert not got[3][1].any()
    assert not got[4][(arguments[3] < 0) | (arguments[3] >= len(got[2]))].any()
    assert_near(got[:1], [function(*arguments)], 0.005)


@pytest.mark.parametrize("place", [0, 1, 2, 4])
def test_one_gradient_alone_is_the_same(device, place):
    arguments = random_layer(device)
    wanted = result_and_gradients(trainable_moe, arguments)[min(place + 1, 4)]
    arguments[place] = Parameter(arguments[place])
    loss_of(trainable_moe(*arguments)).backward()
    assert torch.equal(arguments[place].grad, wanted)


def test_tokens_that_are_a_parameter_get_their_gradient(device):
    layer, (x, *routing) = layer_and_arguments("frozen", device)
    tokens = Parameter(x)
    loss_of(layer(tokens, *routing)).backward()
    assert torch.equal(tokens.grad, result_and_gradients(layer, [x, *routing])[1])


def quantized(weight, form):
    """The pair, and the values that it stands for."""
    _, rows, columns = weight.shape
    block, options = {
        "blocks": (B_BLOCK, {}),
        "128 x 32": ((128, 32), {}),
        "rows": ((1, 128), {}),
        "mxfp8": ((1, 32), {"ue8m0": True, "packed_scales": True}),
        "mxfp4": ((1, 32), {"ue8m0": True, "fp4": True}),
        "channels": ((1, columns), {}),
        "experts": ((rows, columns), {}),
        "halves": ((rows // 2 if rows > 200 else rows, columns), {}),
    }[form]
    data, scales = pair = gemmsmith.quantize(
        weight * torch.linspace(0.3, 2, rows).to(weight)[:, None], block, **options
    )
    if form == "mxfp4":
        scales = (scales.view(torch.int32) >> 23).to(torch.uint8)
    if form in ("channels", "halves"):
        scales = scales.flatten(1).squeeze(1)
    return (data, scales), gemmsmith.dequantize(pair, block)


@pytest.mark.parametrize("form", ["blocks", "128 x 32", "rows", "mxfp8", "mxfp4", "channels", "experts", "halves"])
def test_frozen_weights_of_every_format_pass_gradients(device, form):
    x, *weights, topk_idx, topk_weights = random_layer(device, intermediate=160)
    pairs, values = zip(*(quantized(weight, form) for weight in weights), strict=True)
    got, wanted = (
        result_and_gradients(layer, [x, topk_idx, topk_weights])
        for layer in (frozen(*pairs), frozen(*values, plain_moe))
    )
    assert_near(got[1:], wanted[1:], FP8_ERROR if form == "blocks" else BF16_ERROR)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_clamp_and_an_expert_map(device, is_quantized):
    """The first GEMM is exact, so that rounding moves no value across the limit."""
    x, w_gate_up, w_down, topk_idx, topk_weights = random_layer(device)
    weights = w_gate_up.sign() * 7 / 64, w_down
    expert_map = torch.tensor([4, 3, -1, 0, 2], device=device)
    mapped = torch.cat([expert_map, -expert_map.new_ones(1)])[topk_idx]
    operands = [gemmsmith.quantize(weight, B_BLOCK) for weight in weights] if is_quantized else weights
    layer = frozen(*operands, activation_clamp=0.5, expert_map=expert_map)
    got = result_and_gradients(layer, [x.sign() * 7 / 8, topk_idx.int(), topk_weights.half()])
    wanted = result_and_gradients(frozen(*weights, plain_moe, clamp=0.5), [x.sign() * 7 / 8, mapped, topk_weights])
    assert_near(got, wanted, FP8_ERROR if is_quantized else BF16_ERROR)


@each_kind
def test_a_token_with_no_expert_may_hold_anything(device, kind):
    layer, arguments = layer_and_arguments(kind, device)
    arguments[-2][3] = -1
    wanted = result_and_gradients(layer, arguments)
    arguments[0][3] = arguments[-1][3] = torch.nan
    assert all(map(torch.equal, result_and_gradients(layer, arguments), wanted))


@each_kind
@pytest.mark.parametrize("size", ["tokens", "top_k", "experts"])
def test_an_empty_layer_has_zero_gradients(device, kind, size):
    assert not any(tensor.any() for tensor in result_and_gradients(*layer_and_arguments(kind, device, **{size: 0})))


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def tracked(arguments):
    return tuple(item.clone().requires_grad_(item.is_floating_point()) for item in arguments)


TRACERS = {
    "compile": lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True),
    "export": lambda function, arguments: torch.export.export(Holder(function), tuple(arguments)).module(),
    "make_fx": lambda function, arguments: make_fx(Holder(function))(*tracked(arguments)),
    "checkpoint": lambda function, _: functools.partial(checkpoint, function, use_reentrant=False),
}


@each_kind
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_layer_has_the_eager_gradients(device, kind, tracer):
    layer, arguments = layer_and_arguments(kind, device)
    got = result_and_gradients(TRACERS[tracer](layer, arguments), arguments)
    assert all(map(torch.equal, got, result_and_gradients(layer, arguments)))


def test_one_graph_trains_on_any_number_of_tokens(device):
    layer, _ = layer_and_arguments("trainable", device)
    compiled = torch.compile(layer, backend="inductor" if device.type == "cuda" else "aot_eager", dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (21, 50):
            arguments = random_layer(device, tokens)
            assert_near(result_and_gradients(compiled, arguments), result_and_gradients(layer, arguments), 0.03)


def test_its_operators_pass_opcheck(device):
    x, *weights, topk_idx, topk_weights = arguments = random_layer(device, 3, experts=2, hidden=32, intermediate=16)
    by_rows = frozen(*(gemmsmith.quantize(weight) for weight in weights))

    def calls():
        trainable_moe(*arguments)
        trainable_moe(*tracked(arguments))
        result_and_gradients(by_rows, [x, topk_idx, topk_weights])

    assert {"trainable_moe", "moe_keeping_gate_up", "dequantize_experts"} <= set(check_operators_of(calls, device))


@each_kind
def test_torch_func_gives_the_same_gradients(device, kind):
    layer, (x, *others) = layer_and_arguments(kind, device)
    batch = torch.stack([x, x.flip(0)])
    got = func.vmap(func.grad(lambda x: loss_of(layer(x, *others))))(batch)
    assert all(
        torch.equal(one, result_and_gradients(layer, [x, *others])[1]) for one, x in zip(got, batch, strict=True)
    )


@each_kind
def test_second_derivatives_and_forward_mode_are_refused(device, kind):
    layer, arguments = layer_and_arguments(kind, device)
    leaves = tracked(arguments)
    inputs = [leaf for leaf in leaves if leaf.requires_grad]
    for slope in torch.autograd.grad(layer(*leaves).sum(), inputs, create_graph=True):
        with pytest.raises(RuntimeError, match=r"^moe: there is no second derivative"):
            torch.autograd.grad(slope.square().sum() + inputs[0].sum(), inputs[0])
    x, *others = arguments
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"^moe: there is no derivative in forward mode"):
        layer(forward_ad.make_dual(x, x), *others)
    with pytest.raises(RuntimeError, match=r"^moe: there is no derivative in forward mode"):
        func.jvp(lambda x: layer(x, *others), (x,), (x,))


@pytest.mark.parametrize("condition", ["with out", "with a quantised x", "in quantised weights", "with expert_map"])
def test_what_has_no_derivative_is_named(device, monkeypatch, condition):
    x, *weights, topk_idx, topk_weights = random_layer(device)
    gate_up, down = (gemmsmith.quantize(weight, B_BLOCK) for weight in weights)
    arguments = {"x": x, "w_gate_up": gate_up, "w_down": down, "topk_weights": topk_weights.requires_grad_()}
    arguments |= {
        "with out": {"out": torch.empty_like(x)},
        "with a quantised x": {"x": gemmsmith.quantize(x)},
        "in quantised weights": {"w_down": (down[0], Parameter(down[1]))},
        "with expert_map": {"expert_map": torch.arange(5, device=device)},
    }[condition]
    monkeypatch.setitem(moe_gradients._OTHER_OPTIONS, "expert_map", None)  # stands for an option that is added later
    result = gemmsmith.moe(**arguments, topk_idx=topk_idx)
    with pytest.raises(RuntimeError, match=f"^moe: the call has no derivative {condition},"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("place", "change"),
    [(0, lambda x: x[:, :-1]), (0, torch.Tensor.float), (1, lambda idx: idx[:-1]), (2, lambda weights: weights[:, :2])],
)
def test_training_refuses_what_inference_does_in_the_same_words(device, place, change):
    layer, arguments = layer_and_arguments("frozen", device)
    arguments[place] = change(arguments[place])
    with pytest.raises(RuntimeError, match=r"^moe: ") as inference:
        layer(*arguments)
    with pytest.raises(RuntimeError) as training:
        layer(*tracked(arguments))
    assert str(training.value) == str(inference.value)


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_only_the_first_product_and_the_sorted_order_are_kept(device, backend):
    layer, arguments = layer_and_arguments("trainable", device)
    x, *weights, topk_idx, topk_weights = arguments
    leaves, saved = (x.requires_grad_(), *map(Parameter, weights), topk_idx, topk_weights.requires_grad_()), {}
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.setdefault(kept.data_ptr(), kept), lambda t: t):
        (layer if backend is None else torch.compile(layer, backend=backend, fullgraph=True))(*leaves)
    given = {leaf.data_ptr() for leaf in leaves}
    kept = sum(tensor.nbytes for address, tensor in saved.items() if address not in given)
    gate_up = topk_idx.numel() * weights[0].shape[1] * BF16.itemsize
    assert gate_up <= kept <= gate_up + 24 * topk_idx.numel()


def test_frozen_experts_do_not_keep_their_tokens(device):
    layer, arguments = layer_and_arguments("frozen", device)
    x, *routing = tracked(arguments)
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: shapes.append(kept.shape), lambda _: None):
        layer(x, *routing)
    assert shapes
    assert x.shape not in shapes


@each_kind
def test_no_value_is_read_on_the_host(device, kind):
    class NoReading(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags), operator
            return operator(*arguments, **keywords or {})

    layer, arguments = layer_and_arguments(kind, device)
    with NoReading():
        result_and_gradients(layer, arguments)


@pytest.mark.gpu
@each_kind
def test_a_captured_step_follows_new_routing(kind):
    layer, arguments = layer_and_arguments(kind, "cuda")
    result_and_gradients(layer, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = result_and_gradients(layer, arguments)
    arguments[-2].copy_(arguments[-2].flip(0))
    graph.replay()
    assert_near(captured, result_and_gradients(layer, arguments), 1e-3)


def test_experts_train_freeze_and_unfreeze(device):
    x, *weights, topk_idx, topk_weights = random_layer(device)
    experts, arguments = nn.Experts(*(Parameter(weight.float()) for weight in weights)), [x, topk_idx, topk_weights]
    y, of_x, of_routing, *of_weights = result_and_gradients(experts, arguments, experts.parameters())
    wanted = result_and_gradients(plain_moe, [x, *weights, topk_idx, topk_weights])
    assert_near([y, of_x, *of_weights, of_routing], wanted, FP8_ERROR)
    assert [gradient.dtype for gradient in of_weights] == [torch.float32] * 2

    assert list(experts.freeze().parameters()) == []
    assert all(map(torch.equal, result_and_gradients(experts, arguments), [y, of_x, of_routing]))
    in_fp8, values = experts.state_dict(), experts.down_proj.dequantize()
    assert list(experts.unfreeze().state_dict()) == ["gate_up_proj", "down_proj"]
    assert torch.equal(experts.down_proj, values)
    torch.nn.init.zeros_(experts.down_proj)
    nn.load_checkpoint(experts, in_fp8)
    assert (experts.frozen, torch.equal(experts.down_proj, values)) == (False, True)
    with pytest.raises(RuntimeError, match="down_proj_scale_inv is missing"):
        experts.load_state_dict({"down_proj": in_fp8["down_proj"]}, strict=False)
    with pytest.raises(RuntimeError, match=r"^nn.Experts: gate_up_proj has dtype torch.float8_e4m3fn"):
        nn.Experts(Parameter(in_fp8["gate_up_proj"]), experts.down_proj)
