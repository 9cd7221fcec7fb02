"""A frozen weight acts as its dequantised values for every reader, and no write into it is lost."""

import copy
import ctypes
import io

import pytest
import torch
from safetensors.torch import save
from torch.func import functional_call
from torch.nn import Parameter, functional

import gemmsmith
from gemmsmith import nn
from support.data import B_BLOCK, BF16, FP8
from support.memory import bits

K, N = 300, 136


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_pair(*shape, device="cpu"):
    """Its scales are powers of two, so quantising its values again would give other bits."""
    values = torch.randn(shape, device=device)
    values[..., 128:] *= 8
    return gemmsmith.quantize(values, B_BLOCK, ue8m0=True)


def frozen(device="cpu", dtype=torch.float32):
    return nn.Linear.from_pair(random_pair(N, K, device=device), dtype=dtype)


def experts(device="cpu"):
    return nn.Experts(random_pair(3, 256, K, device=device), random_pair(3, K, 128, device=device), dtype=torch.float32)


def values_of(layer, name="weight"):
    """From the state dict, with no help from the weight."""
    saved = layer.state_dict()
    return gemmsmith.dequantize((saved[name], saved[f"{name}_scale_inv"]), B_BLOCK)


def assert_near(result, expected, limit=0.04):
    assert result.shape == expected.shape
    assert (result.float() - expected.float()).norm() <= limit * expected.float().norm()


def assert_same_pair(pair, expected):
    assert all(torch.equal(bits(a), bits(b)) for a, b in zip(pair, expected, strict=True))


READS = {
    "product": lambda w: w.new_ones(2, K) @ w.T,
    "linear": lambda w: functional.linear(w.new_ones(1, 2, K), w),
    "einsum": lambda w: torch.einsum("nk,mk->nm", w, w),
    "embedding": lambda w: functional.embedding(torch.tensor([135, 0], device=w.device), w),
    "norm": lambda w: torch.linalg.norm(w.data, dim=1),
    "cat": lambda w: torch.cat([w, -w]),
    "slices": lambda w: w[100:, 5::7].T[3] + 0,
    "chunk": lambda w: w.chunk(3, 1)[2].contiguous(),
    "reshape": lambda w: w.T.reshape(-1),
    "view": lambda w: w.view(2, -1, K).unbind()[1].expand(2, -1, -1).clone(),
    "mask": lambda w: w[w > 1],
    "double": lambda w: w.double(),
    "cpu": lambda w: w.cpu().clone(),
    "scalar": lambda w: torch.tensor(w[130, 200].item()),
    "text": lambda w: torch.tensor(float(f"{w[130, 200]:.3f}")),
    "list": lambda w: torch.tensor(w[:2].tolist()),
    "like": lambda w: torch.zeros_like(w),
    "source of a copy": lambda w: w.new_empty(N, K).copy_(w),
    "clone": lambda w: w.clone().add_(1e-3),
    "quantize": lambda w: gemmsmith.dequantize(gemmsmith.quantize(w)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_every_read_gives_the_dequantised_values(device, dtype, mode):
    layer = frozen(device, dtype)
    values = values_of(layer).to(dtype)
    for name, read in READS.items():
        with mode():
            result, expected = read(layer.weight), read(values)
        assert type(result) is torch.Tensor, name
        torch.testing.assert_close(result, expected, msg=name)
    assert torch.equal(values_of(layer).to(dtype), values)


def set_data(weight, values):
    weight.data = values


def add_to_data(weight, values):
    weight.data += values


WRITES = {
    "copy": lambda w, v: w.copy_(v),
    "broadcast": lambda w, v: w.data.copy_(v[0].bfloat16()),
    "add": lambda w, v: w.add_(v, alpha=2),
    "data =": set_data,
    "data +=": add_to_data,
    "row": lambda w, v: w.__setitem__(130, 50 * v[0]),
    "rows": lambda w, v: w.__setitem__([0, 135], 50 * v[:2]),
    "mask": lambda w, v: w.__setitem__(v > 0, 0.0),
    "views": lambda w, v: w.T[100:].chunk(2)[1].mul_(9),
    "flat": lambda w, v: w.reshape(-1)[:9000].fill_(20),
    "overlap": lambda w, v: w[:68].copy_(w[68:]),
    "out": lambda w, v: torch.mul(v, 3, out=w),
    "addmm": lambda w, v: w.addmm_(v[:, :4], v[:4]),
    "foreach": lambda w, v: torch._foreach_mul_(list(w.chunk(2)), [3.0, -1.0]),
    "zeros": lambda w, v: torch.nn.init.zeros_(w),
    "normal": lambda w, v: torch.nn.init.normal_(w),
    "kaiming": lambda w, v: torch.nn.init.kaiming_uniform_(w),
    "eye": lambda w, v: torch.nn.init.eye_(w),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_every_write_is_quantised_in_place(device, name, mode):
    layer, new, x = frozen(device), 5 * torch.randn(N, K, device=device), torch.randn(4, K, device=device)
    expected, pair = values_of(layer), layer.weight.pair
    for weight in (expected, layer.weight):
        torch.manual_seed(1)
        with mode():
            WRITES[name](weight, new)
    assert_near(gemmsmith.dequantize(pair, B_BLOCK), expected)
    assert_near(layer(x), x @ expected.T, 0.06)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("size", [0.005, 0.02, 0.1])
def test_a_change_smaller_than_the_rounding_is_kept_on_average(device, dtype, size):
    """As when a trained adapter is merged. Rounding to nearest would keep under half of the smallest."""
    source = torch.nn.Linear(512, 512, device=device, dtype=dtype)
    for write in (add_to_data, lambda weight, change: weight.copy_(weight + change)):
        layer = nn.Linear.from_linear(source)
        before = values_of(layer)
        layer.weight.copy_(source.weight.detach())
        assert torch.equal(values_of(layer), before)
        change = size * before.std() * torch.randn_like(before)
        write(layer.weight, change.to(dtype))
        assert 0.88 < ((values_of(layer) - before) * change).sum() / change.square().sum() < 1.1
        assert_near(values_of(layer), before + change)


def test_a_write_spares_the_blocks_that_it_does_not_change(device):
    layer = experts(device)
    data, scales = (tensor.clone() for tensor in layer.down_proj.pair)
    expected = values_of(layer, "down_proj")
    layer.down_proj[1, 130] = expected[1, 130] = 100
    data[1, 128:256], scales[1, 1:2] = gemmsmith.quantize(expected[1, 128:256], B_BLOCK)
    assert_same_pair(layer.down_proj.pair, (data, scales))
    assert torch.equal(layer.down_proj[1:].mT[1], expected[2].T)
    assert_same_pair(layer.down_proj[1].T.pair, (data[1].T, scales[1].T))


@pytest.mark.parametrize("scales_first", [False, True])
@pytest.mark.parametrize("write", [torch.Tensor.copy_, set_data, lambda to, new: to.data[:].copy_(new)])
def test_new_data_and_scales_are_copied_in_and_saved_whole(device, write, scales_first):
    layer = frozen(device)
    layer.load_state_dict(layer.state_dict() | {"weight_scale_inv": torch.full((2, 3), 120, dtype=torch.uint8)})
    pair = gemmsmith.quantize(torch.randn(N, K, device=device), B_BLOCK)
    steps = list(zip((layer.weight, layer.weight_scale_inv), pair, strict=True))
    for target, new in steps[::-1] if scales_first else steps:
        write(target, new)
    assert_same_pair(layer.weight.pair, pair)
    assert_same_pair(layer.state_dict().values(), pair)


@pytest.mark.gpu
def test_a_captured_graph_sees_writes():
    device = torch.device("cuda")
    layer, x = frozen(device), torch.randn(4, K, device=device)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer(x)
    data, scales = random_pair(N, K, device=device)
    layer.weight.copy_(data)
    layer.weight_scale_inv.copy_(scales)
    layer.weight.mul_(-3)
    graph.replay()
    assert_near(result, -3 * x @ gemmsmith.dequantize((data, scales), B_BLOCK).T, 0.06)


def test_a_copy_between_weights_keeps_the_bits():
    layer, stack, other = frozen(), experts(), experts()
    source = frozen(dtype=BF16)
    layer.weight.copy_(source.weight)
    assert_same_pair(layer.weight.pair, source.weight.pair)
    stack.down_proj[2].copy_(other.down_proj[0])
    stack.down_proj_scale_inv[2].copy_(other.down_proj_scale_inv[0])
    assert torch.equal(stack.down_proj[2], other.down_proj[0])
    stack.down_proj[0], stack.down_proj_scale_inv[0] = other.down_proj[1].pair
    assert torch.equal(stack.down_proj[0], other.down_proj[1])


def test_assignment():
    layer, other, new = frozen(), frozen(), torch.randn(N, K)
    layer.weight = other.weight
    assert layer.weight_scale_inv is other.weight_scale_inv
    layer.weight = new
    assert_same_pair(layer.weight.pair, gemmsmith.quantize(new, B_BLOCK))
    assert not torch.equal(other.weight, layer.weight)
    layer.weight, layer.weight_scale_inv = other.weight.pair
    assert torch.equal(layer.weight, other.weight)
    layer.weight = parameter = Parameter(new)
    assert layer.weight is parameter
    assert not layer.frozen
    assert list(layer.state_dict()) == ["weight"]
    del other.weight
    assert not other.state_dict()


@pytest.mark.parametrize(
    ("attempt", "pattern"),
    [
        (lambda layer: layer.weight.requires_grad_(), "gets no gradient"),
        (lambda layer: setattr(layer.weight, "requires_grad", True), "gets no gradient"),
        (lambda layer: Parameter(layer.weight), "gets no gradient"),
        (lambda layer: layer.weight.t_(), "layout"),
        (lambda layer: layer.weight.resize_(2, 2), "layout"),
        (lambda layer: layer.weight.set_(torch.ones(N, K)), "layout"),
        (lambda layer: layer.weight.view(torch.int32), "cannot be viewed"),
        (lambda layer: layer.weight[1:].pair, "no scales of its own"),
        (lambda layer: set_data(layer.weight, torch.ones(K)), r"new data is \[300\]"),
        (lambda layer: setattr(layer, "weight", torch.ones(K, N)), r"shape \[300, 136\]"),
        (lambda layer: setattr(layer, "weight", 2 * Parameter(torch.ones(N, K))), "requires a gradient"),
        (lambda layer: layer.weight.numpy().fill(0), "read-only"),
        (lambda layer: save({"weight": layer.weight}), "dequantize"),
        (lambda layer: torch.from_dlpack(layer.weight), "dequantize"),
        (lambda layer: functional_call(layer, {"weight": torch.ones(N, K)}, torch.ones(K)), "holds E4M3 data"),
    ],
)
def test_what_cannot_be_right_is_refused_and_changes_nothing(attempt, pattern):
    layer = frozen()
    before = values_of(layer)
    with pytest.raises((RuntimeError, ValueError, BufferError, ctypes.ArgumentError), match=pattern):
        attempt(layer)
    assert torch.equal(layer.weight, before)


def test_gradients_pass_a_reader_and_notice_a_write(device):
    layer, x = frozen(device), torch.randn(4, K, device=device, requires_grad=True)
    with torch.inference_mode():
        weight = layer.weight
    (x @ weight.T).sum().backward()
    torch.testing.assert_close(x.grad, values_of(layer).sum(0).expand(4, K), rtol=1e-4, atol=1e-3)
    losses = layer(x).sum(), (x @ weight.T).sum()
    layer.weight.mul_(2)
    for loss in losses:
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


def saved_and_loaded(thing, **options):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_copies_keep_data_and_scales_together(device):
    layer = frozen(device, BF16)
    assert layer.weight is layer.weight
    for twin in (copy.deepcopy(layer), saved_and_loaded(layer, weights_only=False)):
        assert twin.weight.dtype == BF16
        assert_same_pair(twin.weight.pair, layer.weight.pair)
        twin.weight_scale_inv.mul_(2)
        assert torch.equal(twin.weight, 2 * layer.weight)
    for twin in (copy.deepcopy(layer.weight.T), saved_and_loaded(layer.weight.T), layer.weight.cpu().T):
        assert torch.equal(twin.to(device), layer.weight.T)
    assert [(type(tensor), tensor.dtype) for tensor in layer.state_dict(keep_vars=True).values()] == [
        (torch.Tensor, FP8),
        (torch.Tensor, torch.float32),
    ]
    assert all(tensor.is_shared() for tensor in layer.cpu().share_memory().weight.pair)


def test_the_dtype_follows_casts_and_the_bits_stay():
    for layer, name in ((frozen(), "weight"), (experts(), "down_proj")):
        values = values_of(layer, name)
        for dtype in (BF16, torch.float16, torch.float64, torch.float32):
            weight = getattr(layer.to(dtype), name)
            assert weight.dtype == dtype
            assert torch.equal(weight.float(), values)
    assert nn.Linear(K, N, dtype=BF16).freeze().weight.dtype == BF16
    assert nn.Linear.from_pair(random_pair(N, K), torch.ones(N).half()).weight.dtype == torch.float16


def test_functional_call_takes_a_state_dict_in_any_order():
    layer, other, x = frozen(), frozen(), torch.randn(4, K)
    other.weight_scale_inv.mul_(3)
    before = layer(x)
    for entries in (other.state_dict(), dict(reversed(other.state_dict().items()))):
        assert torch.equal(functional_call(layer, entries, x), other(x))
        assert torch.equal(layer(x), before)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_moves_and_offloads_a_model(device, offload_buffers):
    accelerate = pytest.importorskip("accelerate")
    model, x = nn.convert(Autoencoder().to(device)), torch.randn(4, K, device=device)
    expected = model.encoder(x)
    accelerate.cpu_offload(model.cpu(), device, offload_buffers)
    for _ in range(2):
        assert torch.equal(model.encoder(x), expected)


class Autoencoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = torch.nn.Linear(K, N)

    def forward(self, x):
        hidden = self.encoder(x.to(self.encoder.weight.dtype))
        return hidden @ self.encoder.weight + functional.linear(hidden[:, :8], self.encoder.weight[:8].T)


@pytest.mark.parametrize("way", ["eager", "compile", "export", "strict export"])
def test_a_module_that_reads_its_layers_weight(device, way):
    model, x = Autoencoder().to(device), torch.randn(4, K, device=device)
    exact = model(x)
    call = nn.convert(model)
    assert model.encoder.frozen
    if way == "compile":
        call = torch.compile(model, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    elif way != "eager":
        torch.export.save(torch.export.export(model, (x,), strict=way != "export"), file := io.BytesIO())
        call = torch.export.load(io.BytesIO(file.getvalue())).module()
    with torch.no_grad():
        assert_near(call(x), exact, 0.06)
        assert_near(call(x), model(x), 1e-5)
    torch.compiler.reset()


def test_a_compiled_write_arrives():
    layer = frozen()
    expected = values_of(layer)
    expected[:100] *= 3
    torch.compile(lambda: layer.weight[:100].mul_(3).sum(), fullgraph=True, backend="aot_eager")()
    assert_near(values_of(layer), expected)
    torch.compiler.reset()


def test_pytorchs_transformer_layers(device):
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 2).eval().to(device), torch.randn(2, 3, 32, device=device)
    padding = torch.tensor([[False, False, True], [False] * 3], device=device)
    exact = model(x, src_key_padding_mask=padding)
    for block in nn.convert(model).layers:
        block.self_attn.out_proj = nn.Linear.from_linear(block.self_attn.out_proj)
        assert block.linear1.frozen
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert_near(model(x, src_key_padding_mask=padding)[~padding], exact[~padding])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("hold", [lambda weight: weight.data, torch.Tensor.detach])
def test_assigning_data_leaves_the_old_values_to_their_holder(device, hold, mode):
    first, second = frozen(device), frozen(device)
    second.weight.mul_(2)
    second.bias = first.bias
    x = torch.randn(4, first.in_features, device=device)
    expected = second(x), first(x)
    with mode():
        first.weight.data, second.weight.data = hold(second.weight), hold(first.weight)
    for layer, product in zip((first, second), expected, strict=True):
        assert torch.equal(layer(x), product)
