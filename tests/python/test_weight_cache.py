"""`nn.cache_quantized_weights`: a weight is quantised when it is written, and its copy is never stale."""

import copy
import io

import pytest
import torch
from torch.nn import Parameter

import gemmsmith
from gemmsmith import nn
from gemmsmith._ffi import native
from support.data import BF16
from support.moe_training import loss_of, result_and_gradients
from support.training import SmallModel, tokens


@pytest.fixture
def model(device):
    yield nn.cache_quantized_weights(SmallModel(device))
    torch.compiler.reset()


def step(model, call=None):
    weight = model.up.weight
    return result_and_gradients(
        model if call is None else call, [tokens(weight.device).to(weight.dtype)], model.parameters()
    )


def assert_current(model, call=None):
    """It has the bits of a model that holds the same values, and quantises them in every call."""
    plain = SmallModel(model.up.weight.device).to(model.up.weight.dtype)
    plain.load_state_dict(model.state_dict())
    assert all(map(torch.equal, step(model, call), step(plain)))
    x = tokens(model.up.weight.device)
    with torch.inference_mode():
        assert torch.equal(model(x), plain(x))


@pytest.fixture
def quantized_weights(monkeypatch):
    """Gets the shape of each tensor that is quantised in blocks of 128 x 128."""
    shapes, quantize = [], native.quantize

    def counting(call, x, *others):
        if others[4:6] == (128, 128):
            shapes.append(x.shape)
        quantize(call, x, *others)

    monkeypatch.setattr(native, "quantize", counting)
    return shapes


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_the_optimiser_step_quantises(model, device, quantized_weights, is_compiled):
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    call = torch.compile(model, backend=backend, fullgraph=True) if is_compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    for _ in range(2):
        quantized_weights.clear()
        for seed in range(3):
            loss_of(call(tokens(device, seed))).backward()
        with torch.no_grad():
            model(tokens(device))
        assert quantized_weights == []
        optimizer.step()
        assert len(quantized_weights) == 4
    assert_current(model, call if backend == "aot_eager" else None)


def optimized(kind, wrap=lambda step: step, **options):
    def write(model):
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        wrap(kind(model.parameters(), 0.05, **options).step)()

    return write


def each_weight(change):
    def write(model):
        with torch.no_grad():
            for weight in (model.up.weight, model.experts.down_proj):
                change(weight)

    return write


def subtract_from_data(weight):
    weight.data -= 0.05


def compiled(function):
    return torch.compile(function, backend="aot_eager")


WRITES = {
    "one at a time": optimized(torch.optim.AdamW, foreach=False),
    "foreach": optimized(torch.optim.AdamW, foreach=True),
    "fused": optimized(torch.optim.SGD, fused=True),
    "compiled optimiser": optimized(torch.optim.SGD, compiled),
    "data": each_weight(lambda weight: weight.data.mul_(3)),
    "data assigned": each_weight(subtract_from_data),
    "view of data": each_weight(lambda weight: weight.data.mT[..., 5:, :].__setitem__((..., 7), 1.0)),
    "out": each_weight(lambda weight: torch.add(weight, 0.05, out=weight.detach())),
    "compiled write": each_weight(compiled(lambda weight: weight.mul_(3))),
    "init": each_weight(torch.nn.init.normal_),
    "load_state_dict": lambda model: model.load_state_dict(SmallModel(seed=1).state_dict()),
    "state_dict": lambda model: model.state_dict()["experts.gate_up_proj"].neg_(),
    "inference mode": torch.inference_mode()(each_weight(lambda weight: weight.reshape(-1).add_(0.05))),
}


@pytest.mark.parametrize("write", WRITES)
def test_every_write_renews_the_copy(model, device, write):
    plain, before = SmallModel(device), step(model)[0]
    for each in (model, plain):
        torch.manual_seed(0)
        WRITES[write](each)
    torch.testing.assert_close([each.clone() for each in model.parameters()], list(plain.parameters()))
    assert not torch.equal(step(model)[0], before)
    assert_current(model)


@pytest.mark.gpu
def test_graphs_and_eager_code_see_each_other_s_writes():
    model, x = nn.cache_quantized_weights(SmallModel("cuda")), tokens("cuda")
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True, capturable=True)
    update, forward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        optimizer.step()
        before = model(x)
        with torch.cuda.graph(update):
            optimizer.step()
        with torch.cuda.graph(forward):
            captured = model(x)
    for write in (update.replay, optimizer.step, update.replay):
        write()
        forward.replay()
        assert_current(model)
        with torch.no_grad():
            assert torch.equal(captured, model(x))
        assert not torch.equal(captured, before)
        before = captured.clone()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_nothing_else_gets_the_memory(device):
    model = SmallModel(device)
    earlier, weight = model.up.weight.detach(), model.up.weight
    nn.cache_quantized_weights(model)
    assert model.up.weight is weight
    earlier.zero_()
    assert weight.any()
    for share in (
        lambda: weight.data_ptr(),
        lambda: weight.storage(),
        lambda: weight.detach().view(torch.int32),
        lambda: torch.from_dlpack(weight.detach()),
        lambda: setattr(weight, "data", earlier),
        lambda: weight.detach().set_(earlier),
        lambda: weight.detach().t_(),
        lambda: torch.add(earlier[:1], 1, out=weight.detach()),
    ):
        with pytest.raises((RuntimeError, BufferError), match=r"^nn.cache_quantized_weights: "):
            share()
    with pytest.raises(RuntimeError, match="numpy"):
        weight.detach().cpu().numpy()
    assert_current(model)


def test_a_write_before_the_backward_pass_is_noticed(model, device):
    loss = loss_of(model(tokens(device)))
    WRITES["init"](model)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_copies_casts_and_files(model, device, quantized_weights):
    twin, file = copy.deepcopy(model), io.BytesIO()
    WRITES["data"](twin)
    assert not torch.equal(twin.up.weight, model.up.weight)
    empty = nn.cache_quantized_weights(SmallModel("meta")).to_empty(device=device)
    empty.load_state_dict(model.state_dict())
    for each in (twin, twin.to(BF16), empty, copy.deepcopy(model).cpu().to(device)):
        quantized_weights.clear()
        step(each)
        assert quantized_weights == []
        assert_current(each)
    torch.save(model.state_dict(), file)
    file.seek(0)
    for name, tensor in torch.load(file).items():
        assert (type(tensor), torch.equal(tensor, model.get_parameter(name))) == (torch.Tensor, True)
    data = gemmsmith.quantize(model.up.weight.clone(), (128, 128))[0]
    assert torch.equal(model.up.freeze().weight.pair[0].float(), data.float())


@pytest.mark.parametrize("casts", [False, True])
def test_hooks_on_a_weight_still_run_and_can_be_removed(casts):
    model, finished = SmallModel(), []
    weight = model.up.weight
    mask = weight.register_hook(torch.zeros_like)
    weight.register_post_accumulate_grad_hook(finished.append)
    nn.cache_quantized_weights(model)
    if casts:
        dtype = weight.dtype
        model.half().to(dtype)
    loss_of(model(tokens())).backward()
    assert (bool(weight.grad.any()), len(finished)) == (False, 1)
    mask.remove()
    loss_of(model(tokens())).backward()
    assert weight.grad.any()


def test_a_weight_that_a_graph_holds_is_named():
    model = SmallModel()
    result = model.down(torch.ones(1, 256))
    with pytest.raises(RuntimeError, match=r"^nn.cache_quantized_weights: down.weight is still in use"):
        nn.cache_quantized_weights(model)
    del result
    assert_current(nn.cache_quantized_weights(model))


def test_a_model_with_no_weight_to_cache_is_refused():
    tied = torch.nn.Sequential(nn.Linear(8, 8), torch.nn.Embedding(8, 8), nn.Linear(8, 8).freeze())
    tied[1].weight = tied[0].weight
    with pytest.raises(RuntimeError, match=r"^nn.cache_quantized_weights: the model has no trainable"):
        nn.cache_quantized_weights(tied)
    assert type(tied[0].weight) is Parameter
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module"):
        nn.cache_quantized_weights(tied[0].weight)
