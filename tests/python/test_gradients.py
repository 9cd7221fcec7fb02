"""A derivative is right or refused, however it is asked for."""

import io

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import gemmsmith
from support.samples import K, M, N, Samples

NO_DERIVATIVE = "the call has no derivative"


@pytest.fixture(autouse=True)
def seeded_and_with_a_fresh_compiler():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


def assert_near(got, wanted):
    """FP8 operands give about 4% in each GEMM, and a lost term far more."""
    for one, other in zip(*((value,) if torch.is_tensor(value) else value for value in (got, wanted)), strict=True):
        assert (one - other).norm() < 0.12 * other.norm()


def layers(name, device):
    """A layer, the same in PyTorch, and arguments for both."""
    x, weight, bias = (torch.randn(shape, device=device) for shape in [(M, K), (N, K), (N,)])
    weight /= K**0.5
    if name == "frozen":
        pair = gemmsmith.quantize(weight, (128, 128))
        return lambda x, bias: gemmsmith.linear(x, pair, bias), lambda x, bias: x @ weight.T + bias, (x, bias)
    if name == "trainable":
        return gemmsmith._ops.linear.trainable_linear, torch.nn.functional.linear, (x, weight, bias)
    offs = torch.tensor([2, M], dtype=torch.int32, device=device)
    return (
        lambda a, b_t: gemmsmith.grouped_mm(a, b_t, offs),
        lambda a, b_t: torch.cat([a[:2] @ b_t[0], a[2:] @ b_t[1]]),
        (x, torch.stack([weight.T, weight.flip(0).T])),
    )


class Holder(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def tracked(arguments):
    return tuple(argument.clone().requires_grad_() for argument in arguments)


def exported_without_gradients(function, arguments):
    with torch.no_grad():
        return torch.export.export(Holder(function), arguments).module()


TRACERS = {
    "eager": lambda function, _: function,
    "compile": lambda function, _: torch.compile(function, backend="aot_eager", fullgraph=True),
    "export": lambda function, arguments: torch.export.export(Holder(function), tracked(arguments)).module(),
    "export under no_grad": exported_without_gradients,
    "make_fx": lambda function, arguments: make_fx(Holder(function))(*tracked(arguments)),
}
each_layer = pytest.mark.parametrize("name", ["frozen", "trainable", "grouped"])


def loss_of(layer):
    return lambda *arguments: layer(*arguments).square().sum()


def gradients(layer, arguments):
    arguments = tracked(arguments)
    return torch.autograd.grad(loss_of(layer)(*arguments), arguments)


@each_layer
@pytest.mark.parametrize("tracer", list(TRACERS)[1:])
def test_a_traced_layer_has_the_eager_gradients(device, name, tracer):
    layer, plain, arguments = layers(name, device)
    got = gradients(TRACERS[tracer](layer, arguments), arguments)
    assert_near(got, gradients(plain, arguments))
    assert all(map(torch.equal, got, gradients(layer, arguments)))


@each_layer
def test_the_tangent_from_each_argument(device, name):
    layer, plain, arguments = layers(name, device)
    for place, argument in enumerate(arguments):
        with forward_ad.dual_level(), torch.no_grad():
            duals = [*arguments]
            duals[place] = forward_ad.make_dual(argument, torch.randn_like(argument))
            assert_near(*(forward_ad.unpack_dual(function(*duals)).tangent for function in (layer, plain)))


def of_x(function, arguments):
    return lambda x: function(x, *arguments[1:])


TRANSFORMS = {
    "grad": lambda f, a, _: func.grad(loss_of(f), tuple(range(len(a))))(*a),
    "jvp": lambda f, a, _: func.jvp(f, a, a)[1],
    "vmap": lambda f, a, batch: func.vmap(of_x(f, a))(batch),
    "vmap of grad": lambda f, a, batch: func.vmap(of_x(func.grad(loss_of(f), (0, 1)), a))(batch),
    "grad of vmap": lambda f, a, batch: func.grad(loss_of(func.vmap(of_x(f, a))))(batch),
    "vmap in autograd": lambda f, a, batch: gradients(func.vmap(of_x(f, a)), [batch]),
    "jvp of grad": lambda f, a, batch: func.jvp(func.grad(loss_of(of_x(f, a))), a[:1], (batch[0],))[1],
    "grad of jvp": lambda f, a, batch: func.grad(loss_of(lambda t: func.jvp(of_x(f, a), a[:1], (t,))[1]))(batch[0]),
}


@each_layer
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_torch_func(device, name, transform):
    layer, plain, arguments = layers(name, device)
    batch = torch.randn(3, M, K, device=device)
    assert_near(*(TRANSFORMS[transform](function, arguments, batch) for function in (layer, plain)))


def test_a_hessian_through_a_module(device):
    layer, x = gemmsmith.nn.Linear(16, 8, device=device), torch.randn(16, device=device)
    assert_near(func.hessian(loss_of(layer))(x), 2 * layer.weight.T @ layer.weight)


def test_a_saved_program_trains_at_any_size(device):
    layer, file = gemmsmith.nn.Linear(K, N, device=device), io.BytesIO()
    sizes = ({0: torch.export.Dim("tokens")},)
    torch.export.save(torch.export.export(layer, (torch.randn(M, K, device=device),), dynamic_shapes=sizes), file)
    file.seek(0)
    loaded, x = torch.export.load(file).module(), torch.randn(9, K, device=device)
    assert torch.equal(*(torch.autograd.grad(each(x).sum(), each.weight)[0] for each in (layer, loaded)))


def test_inference_without_no_grad_may_write_the_chunks_of_a_buffer(device):
    make = Samples(device)
    x, weight, buffer = make.plain(M, K).requires_grad_(), make.plain(N, K), make.plain(2, M, N, dtype=torch.float32)
    for d in buffer.unbind():
        gemmsmith.bf16_gemm_nt(x, weight, d)
    assert torch.equal(buffer, (x.float() @ weight.float().T).expand(2, M, N))


def test_forward_mode_over_forward_mode_is_refused(device):
    layer, _, (x, bias) = layers("frozen", device)
    with pytest.raises(RuntimeError, match="linear: a second derivative"):
        func.jvp(lambda x: func.jvp(lambda x: layer(x.sin(), bias), (x,), (x,))[1], (x,), (x,))


@each_layer
def test_a_gradient_penalty(device, name):
    def penalized(function):
        inputs = tracked(arguments)
        (slope,) = torch.autograd.grad(loss_of(function)(*inputs), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    layer, plain, arguments = layers(name, device)
    assert_near(penalized(layer), penalized(plain))


@pytest.mark.parametrize("name", ["trainable", "grouped"])
def test_a_second_derivative_through_a_weight_gradient_is_refused(device, name):
    """The loss is linear, so that only the layer's FP8 copy links the weight's gradient to the input."""
    layer, _, arguments = layers(name, device)
    x, weight, *others = tracked(arguments)
    (slope,) = torch.autograd.grad(layer(x, weight, *others).sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(slope.square().sum() + x.sum(), x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        func.jvp(lambda x: func.grad(lambda weight: layer(x, weight, *others).sum())(weight), (x,), (x,))


def without_derivative(name, device):
    """A function of one BF16 [2, K]."""
    make = Samples(device)
    b, rows = make.plain(K, K), make.rows(2, K)
    experts = (make.blocks(2, 2 * N, K), make.blocks(2, K, N), make.integers([0, 1], [1, -1]), make.plain(2, 2))

    def product(x):
        d = x.new_zeros(2, 2 * K)
        gemmsmith.bf16_gemm_nt(x, b, d[:, K:])
        return d[:, K:]

    def overwritten(x):
        d = x * 2
        gemmsmith.bf16_gemm_nt(b[:2], b, d)
        return d

    return {
        "moe": lambda x: gemmsmith.moe(rows, *experts[:3], x[:, :2]),  # whose tokens are quantised
        "moe with out": lambda x: gemmsmith.moe(x, *experts, out=x.new_empty(2, K)),
        "product": product,
        "overwritten": overwritten,
    }[name]


each_without_derivative = pytest.mark.parametrize("name", ["moe", "moe with out", "product", "overwritten"])


@each_without_derivative
@pytest.mark.parametrize("tracer", ["eager", "compile", "export", "make_fx"])
def test_a_call_with_no_derivative_runs_and_its_backward_pass_raises(device, name, tracer):
    function, x = without_derivative(name, device), Samples(device).plain(2, K)
    result = TRACERS[tracer](function, (x,))(x.requires_grad_())
    assert torch.equal(result, function(x.detach()))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        (x + result).sum().backward()


@each_without_derivative
def test_a_call_with_no_derivative_refuses_tangents_and_torch_func(device, name):
    function, x = without_derivative(name, device), Samples(device).plain(2, K)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        function(forward_ad.make_dual(x, x))
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        func.grad(loss_of(function))(x)


def test_a_compiled_output_that_the_loss_ignores_refuses_nothing(device):
    function, x = without_derivative("moe", device), Samples(device).plain(2, K).requires_grad_()
    torch.compile(lambda x: (x * 3, function(x)), backend="aot_eager", fullgraph=True)(x)[0].sum().backward()
    assert (x.grad == 3).all()


def test_moe_over_a_group_refuses_a_backward_pass_with_out_or_from_make_fx():
    from torch import distributed

    make = Samples("cpu")
    layer = (make.blocks(2, 2 * N, K), make.blocks(2, K, N), make.integers([0, 1], [1, -1]), make.plain(2, 2))
    x = make.plain(2, K).requires_grad_()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:

        def across_ranks(x, out=None):
            return gemmsmith.moe(torch._neg_view(-x), *layer, out=out, group=distributed.group.WORLD)

        for function in (
            lambda x: across_ranks(x, torch.empty_like(x)),
            make_fx(lambda x: across_ranks(x))(x.detach()),
        ):
            result = function(x)
            assert torch.equal(result, gemmsmith.moe(x, *layer))
            with pytest.raises(RuntimeError, match=f"moe: {NO_DERIVATIVE}"):
                result.sum().backward()
    finally:
        distributed.destroy_process_group()


def test_the_indexer_refuses_a_backward_pass(device):
    _, (q, kv, weights, *windows), _ = next(Samples(device).indexer())
    logits = gemmsmith.fp8_mqa_logits(q, kv, weights.requires_grad_(), *windows)
    with pytest.raises(RuntimeError, match=f"fp8_mqa_logits: {NO_DERIVATIVE}.* weights"):
        logits[0].sum().backward()


@pytest.mark.parametrize("tracer", ["eager", "compile"])
def test_parameters_in_a_pair_are_constants(device, tracer):
    make = Samples(device)
    rows, pair = gemmsmith.quantize(make.plain(M, K)), [torch.nn.Parameter(part) for part in make.blocks(N, K)]

    def products(x):
        d = x.new_empty(M, N)
        gemmsmith.fp8_gemm_nt(rows, pair, d)
        return d, gemmsmith.linear(x, pair)

    x = make.plain(M, K).requires_grad_()
    d, y = TRACERS[tracer](products, None)(x)
    y.sum().backward()
    assert (d.requires_grad, x.grad is None) == (False, False)


@pytest.mark.parametrize("tracer", ["eager", "compile"])
def test_a_parameter_never_gets_part_of_its_gradient(device, tracer):
    make = Samples(device)
    weight = torch.nn.Parameter(make.plain(N, K))

    def loss(x):
        d = x.new_empty(M, N)
        gemmsmith.bf16_gemm_nt(x, weight, d)
        return d.sum() + weight.square().sum()

    value = TRACERS[tracer](loss, None)(make.plain(M, K))
    with pytest.raises(RuntimeError, match=f"bf16_gemm_nt: {NO_DERIVATIVE}"):
        value.backward()


def test_gemms_serve_inside_an_autograd_function(device):
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            d = x.new_empty(M, N)
            gemmsmith.bf16_gemm_nt(x, weight, d)
            ctx.save_for_backward(weight)
            return d

        @staticmethod
        def backward(ctx, gradient):
            d = gradient.new_empty(M, K)
            gemmsmith.bf16_gemm_nn(gradient, *ctx.saved_tensors, d)
            return d, None

    make = Samples(device)
    x, weight = make.plain(M, K).requires_grad_(), make.plain(N, K).requires_grad_()
    Product.apply(x, weight).sum().backward()
    assert torch.equal(x.grad, weight.sum(0).expand(M, K))


def test_a_write_into_a_saved_tensor_is_noticed(device):
    make = Samples(device)
    weight, buffer = make.plain(N, N).requires_grad_(), make.plain(M, N)
    loss = (buffer @ weight).sum()
    gemmsmith.bf16_gemm_nt(make.plain(M, K), make.plain(N, K), buffer)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.parametrize("tracer", ["eager", "compile", "export"])
def test_dequantize_is_differentiable_in_its_scales(device, tracer):
    data, scales = Samples(device).rows(M, K)
    function = TRACERS[tracer](lambda scales: gemmsmith.dequantize((data, scales)), (scales,))
    function(scales.requires_grad_()).sum().backward()
    assert torch.equal(scales.grad, data.float().view(M, -1, 128).sum(-1))


def test_a_gradient_that_autograd_knows_to_be_zero(device):
    layer, _, arguments = layers("trainable", device)
    arguments = tracked(arguments)
    assert not any(part.any() for part in torch.autograd.grad(layer(*arguments).sgn().sum(), arguments))


@pytest.mark.parametrize("tracer", ["eager", "compile", "make_fx"])
def test_a_result_with_no_derivative_may_be_changed_in_place(device, tracer):
    moe, x = without_derivative("moe", device), Samples(device).plain(2, K)
    result = TRACERS[tracer](lambda x: moe(x).add_(x), (x,))(x.requires_grad_())
    assert torch.equal(result, moe(x.detach()) + x.detach())
    with pytest.raises(RuntimeError, match=NO_DERIVATIVE):
        result.sum().backward()


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("quantizer", ["quantize", "quantize_with_transpose", "swiglu_quantize"])
def test_a_residual_does_not_hide_that_a_quantiser_cuts_the_gradient(device, tracer, quantizer):
    make = Samples(device)
    x, weight = make.plain(M, K).requires_grad_(), make.blocks(K, K)

    def block(x):
        rows = torch.cat([x, x], 1) if quantizer == "swiglu_quantize" else x
        d = x.new_empty(M, K)
        result = getattr(gemmsmith, quantizer)(rows)
        gemmsmith.fp8_gemm_nt(result[0] if quantizer == "quantize_with_transpose" else result, weight, d)
        return x + d

    y = TRACERS[tracer](block, (x,))(x)
    with torch.no_grad():
        assert torch.equal(y, block(x))
    with pytest.raises(RuntimeError, match="has no derivative"):
        y.sum().backward()


def test_a_quantised_weight_is_a_constant(device):
    weight = torch.nn.Parameter(Samples(device).plain(N, K))
    for values, block in ((weight, (1, 128)), (weight.T, (1, 128)), (weight.float(), (128, 128))):
        assert not any(part.requires_grad for part in gemmsmith.quantize(values, block))
