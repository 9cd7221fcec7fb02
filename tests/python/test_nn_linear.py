"""nn.Linear: its gradients, its place among PyTorch's tools, and its checkpoints."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import gemmsmith
from gemmsmith import nn
from support.data import B_BLOCK, BF16, FP8, RandomData
from support.memory import bits
from support.recipe import assert_matches, gradients_by_the_recipe, product_by_the_recipe

K, N = 300, 136


def step(layer, x, call=None):
    """The result and every gradient."""
    x = x.detach().requires_grad_()
    layer.zero_grad()
    result = (call or layer)(x)
    result.backward(RandomData(x.device).values(result.shape, result.dtype))
    return [result.detach(), x.grad, *(parameter.grad for parameter in layer.parameters())]


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        assert torch.equal(bits(result), bits(wanted))


@pytest.mark.parametrize(("shape", "dtype"), [((2, 75), BF16), ((1,), torch.float32), ((0,), BF16)], ids=str)
def test_all_three_gemms_follow_the_recipe(device, shape, dtype):
    layer = nn.Linear(K, N, device=device, dtype=dtype)
    x = RandomData(device).values((*shape, K), dtype)
    result, *gradients = step(layer, x)
    gradient = RandomData(device).values(result.shape, dtype)

    assert_matches(result, product_by_the_recipe(x, layer.weight) + layer.bias.detach().cpu())
    expected = (*gradients_by_the_recipe(x, layer.weight, gradient), gradient.flatten(0, -2).double().sum(0))
    for got, wanted in zip(gradients, expected, strict=True):
        assert_matches(got, wanted)
    with torch.no_grad():
        assert_matches(layer(x), product_by_the_recipe(x, layer.weight) + layer.bias.cpu())


def test_autocast_and_activation_checkpointing(device):
    layer = nn.Linear(K, N, device=device)
    x = RandomData(device).values((5, K), BF16)
    result, x_gradient, *others = step(layer, x)
    assert (result.dtype, others[0].dtype) == (BF16, torch.float32)
    with torch.autocast(device.type, BF16):
        assert_same(step(layer, x.float()), [result, x_gradient.float(), *others])
    for reentrant in (False, True):
        again = step(layer, x, lambda x, reentrant=reentrant: checkpoint(layer, x, use_reentrant=reentrant))
        assert_same(again, [result, x_gradient, *others])


def test_a_compiled_step_gives_the_same_bits(device):
    model = torch.nn.Sequential(nn.Linear(K, 32, bias=False), nn.Linear(32, 16, bias=False).freeze())
    model.experts = torch.nn.Parameter(torch.randn(2, 8, 16))
    model.to(device, BF16)
    offs = torch.tensor([2, 5], dtype=torch.int32, device=device)

    def call(x):
        return gemmsmith.grouped_mm(model(x), model.experts.mT, offs)

    compiled = torch.compile(call, backend="inductor" if device.type == "cuda" else "aot_eager", fullgraph=True)
    for rows in (5, 131) if device.type == "cuda" else (5,):  # the second has symbolic sizes, which trace slowly
        x = RandomData(device).values((rows, K), BF16)
        assert_same(step(model, x, compiled), step(model, x, call))
    torch.compiler.reset()


@pytest.mark.parametrize("frozen", [False, True])
def test_initialisation_on_the_meta_device(device, frozen):
    with torch.device("meta"):
        layer = nn.Linear(K, N).freeze() if frozen else nn.Linear(K, N)
        assert layer(torch.empty(3, K)).shape == (3, N)
    layer.to_empty(device=device)
    torch.manual_seed(0)
    layer.reset_parameters()
    torch.manual_seed(0)
    expected = nn.Linear.from_linear(torch.nn.Linear(K, N, device=device), trainable=not frozen)
    assert layer.frozen == frozen
    assert_same(layer.state_dict().values(), expected.state_dict().values())


def test_a_frozen_layer_holds_fp8_through_casts_and_copies(device):
    source = torch.nn.Linear(K, N)
    data, scales = gemmsmith.quantize(source.weight.to(device), B_BLOCK)
    layer = copy.deepcopy(nn.Linear.from_linear(source)).type(BF16).to(device, BF16)
    x = RandomData(device).values((3, K), BF16)

    assert [name for name, _ in layer.named_parameters()] == ["bias"]
    assert layer.weight.dtype == BF16
    assert_same(layer.weight.pair, [data, scales])
    assert_same([layer(x)], [gemmsmith.linear(x, (data, scales), source.bias.to(device, BF16))])
    assert nn.Linear.from_pair((data, scales)).weight.data_ptr() == data.data_ptr()
    assert torch.equal(layer.unfreeze().weight, gemmsmith.dequantize((data, scales), B_BLOCK))
    assert list(layer.state_dict()) == ["weight", "bias"]


def fp8_checkpoint(dtype=torch.float32, name="weight_scale_inv"):
    data, scales = gemmsmith.quantize(RandomData("cpu").values((N, K), BF16), B_BLOCK, ue8m0=dtype.itemsize == 1)
    if dtype.itemsize == 1:
        scales = (scales.view(torch.int32) >> 23).byte()
        scales[1, :2] = torch.tensor([0, 255])
    return {
        "weight": data,
        name: scales.view(dtype) if dtype.itemsize == 1 else scales.to(dtype),
        "bias": torch.ones(N),
    }


@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        *((dtype, "weight_scale_inv") for dtype in (torch.float32, BF16, torch.float16, torch.uint8)),
        (torch.float8_e8m0fnu, "scale"),
    ],
    ids=str,
)
def test_an_fp8_checkpoint_loses_no_bit(device, dtype, name):
    saved = fp8_checkpoint(dtype, name)
    scales = (saved[name].view(torch.float8_e8m0fnu) if dtype.itemsize == 1 else saved[name]).float()
    x = RandomData(device).values((3, K), BF16)
    expected = gemmsmith.linear(x, (saved["weight"].to(device), scales.to(device)), saved["bias"].to(device))
    for layer in (nn.Linear(K, N, device=device), nn.Linear(K, N, device="meta")):
        layer.freeze().load_state_dict(saved, assign=layer.weight.is_meta)
        torch.testing.assert_close(layer.to(device)(x), expected, rtol=0, atol=0, equal_nan=True)
        again = layer.half().float().cpu().state_dict()
        assert again.keys() == saved.keys()
        assert_same([again[key] for key in saved], saved.values())


@pytest.mark.parametrize("assign", [False, True])
def test_only_load_checkpoint_freezes_a_layer(device, assign):
    saved = {name: tensor.to(device) for name, tensor in fp8_checkpoint().items()}
    saved["bias"] = saved["bias"].to(BF16)
    layer = nn.Linear(K, N, device="meta" if assign else device, dtype=BF16)
    parameter = layer.weight
    layer.load_state_dict(saved, assign=assign)
    assert not layer.frozen
    assert layer.weight.requires_grad
    assert assign or layer.weight is parameter
    assert_same([layer.weight], [gemmsmith.dequantize((saved["weight"], saved["weight_scale_inv"]), B_BLOCK).to(BF16)])
    nn.load_checkpoint(layer, saved, assign=assign)
    assert layer.frozen
    assert layer.weight.dtype == BF16
    assert_same([layer.state_dict()[name] for name in saved], saved.values())


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_scales_are_saved_in_fp32_once_their_dtype_cannot_hold_them(dtype):
    layer = nn.Linear(K, N)
    nn.load_checkpoint(layer, fp8_checkpoint(BF16))
    layer.load_state_dict(fp8_checkpoint(dtype))
    layer.weight_scale_inv[0, 0] = 1.0001
    assert_same([layer.state_dict()["weight_scale_inv"]], [layer.weight_scale_inv])


class Versioned(torch.nn.Module):
    version = 1

    def get_extra_state(self):
        return self.version

    def set_extra_state(self, version):
        if version > 2:
            raise RuntimeError("too new")
        self.version = version


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"3.bias": None}, "Missing key"),
        ({"9.weight": torch.ones(1)}, "Unexpected key"),
        ({"3.weight": torch.ones(5)}, "size mismatch"),
        ({"3.weight": "text"}, "expected torch.Tensor"),
        ({"4._extra_state": 3}, "too new"),
        ({"1.weight_scale_inv": torch.full((2, 3), torch.inf)}, "1.weight_scale_inv holds inf"),
        ({"0.weight_scale_inv": torch.full((2, 3), 255, dtype=torch.uint8)}, "0.weight_scale_inv holds nan"),
        ({"2.down_proj_scale_inv": torch.full((1, 1, 1), torch.nan)}, "2.down_proj_scale_inv holds nan"),
    ],
)
def test_load_checkpoint_changes_nothing_whatever_makes_it_fail(device, changes, pattern, assign):
    def new_model():
        experts = nn.Experts(*(gemmsmith.quantize(torch.randn(1, rows, 8), B_BLOCK) for rows in (16, 8)))
        layers = nn.Linear(K, N), nn.Linear(K, N).freeze(), experts, torch.nn.Linear(2, 2), Versioned()
        return torch.nn.Sequential(*layers).to(device)

    model, source = new_model(), new_model()
    source[0].freeze()
    source[4].version = 2
    good = source.state_dict() | {"1.weight_scale_inv": source[1].weight_scale_inv.bfloat16()}
    before, objects = copy.deepcopy(model), [*model.parameters(), *model.buffers()]
    with pytest.raises(RuntimeError, match=pattern):
        nn.load_checkpoint(model, {k: v for k, v in (good | changes).items() if v is not None}, assign=assign)
    assert list(map(id, objects)) == list(map(id, [*model.parameters(), *model.buffers()]))
    assert_same(model[:4].state_dict().values(), before[:4].state_dict().values())
    assert model[4].version == 1
    nn.load_checkpoint(model, good, assign=assign)
    assert_same(model[:4].state_dict().values(), [good[name] for name in source[:4].state_dict()])


def test_a_plain_checkpoint_loads_into_either_form():
    saved = torch.nn.Linear(K, N).state_dict()
    trainable, frozen = nn.Linear(K, N), nn.Linear(K, N).freeze()
    for layer in (trainable, frozen):
        layer.load_state_dict(saved)
    assert_same(trainable.state_dict().values(), saved.values())
    assert_same(frozen.weight.pair, gemmsmith.quantize(saved["weight"], B_BLOCK))


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"weight_scale_inv": None}, "1.weight_scale_inv is missing"),
        ({"scale": torch.ones(2, 3)}, "1.weight has both 1.weight_scale_inv and 1.scale"),
        ({"weight_scale_inv": torch.ones(2, 3, device="meta")}, "1.weight_scale_inv is on the meta device"),
        ({"weight": None}, "1.weight is missing"),
        ({"weight_scale_inv": torch.ones(3, 2)}, r"1.weight_scale_inv has shape \[3, 2\].*\[2, 3\].*transposed"),
        ({"weight_scale_inv": torch.ones(1, 2)}, r"1.weight_scale_inv has shape \[1, 2\].*partial"),
        ({"weight_scale_inv": torch.ones(2, 3).long()}, "1.weight_scale_inv has dtype torch.int64"),
        ({"weight": torch.ones(N, K)}, "1.weight is torch.float32.*1.weight_scale_inv"),
        ({"weight": torch.ones(K, N).to(FP8)}, r"1.weight has shape \[300, 136\]"),
        ({"bias": torch.ones(K)}, r"1.bias has shape \[300\]"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(changes, pattern):
    model = torch.nn.Sequential(nn.Linear(K, N), nn.Linear(K, N))
    before = copy.deepcopy(model.state_dict())
    good = {f"0.{key}": value for key, value in fp8_checkpoint().items()}
    bad = {f"1.{key}": value for key, value in (fp8_checkpoint() | changes).items() if value is not None}
    with pytest.raises(RuntimeError, match=f"^nn.Linear: .*{pattern}"):
        nn.load_checkpoint(model, good | bad)
    with pytest.raises(RuntimeError, match=f"^nn.Linear: .*{pattern}"):
        model.load_state_dict(bad, strict=False)
    assert_same(model.state_dict().values(), before.values())


def test_bad_input():
    layer = nn.Linear(K, N)
    with pytest.raises(RuntimeError, match=r"^nn.Linear: input has shape \[2, 5\].*\[\.\.\., 300\]"):
        layer(torch.ones(2, 5))
    with pytest.raises(RuntimeError, match=r"^nn.Linear: input has shape \[2, 5\]"):
        layer(torch.ones(2, 5, device="meta"))
    with pytest.raises(TypeError, match=r"^nn.load_checkpoint: model must be a torch.nn.Module"):
        nn.load_checkpoint({}, layer)
    with pytest.raises(TypeError, match=r"^nn.load_checkpoint: state_dict must be a dict .* the str 'model.pt'"):
        nn.load_checkpoint(layer, "model.pt")
    with pytest.raises(RuntimeError, match=r"^nn.Linear: input has dtype torch.int64"):
        layer(torch.ones(2, K).long())
    with pytest.raises(RuntimeError, match=r"^nn.Linear.from_pair: up.weight_scale_inv has shape \[3, 2\]"):
        nn.Linear.from_pair((torch.ones(N, K).to(FP8), torch.ones(3, 2)), name="up.weight")
    with pytest.raises(TypeError, match=r"^nn.Linear.from_linear: trainable must be True or False, not the str 'no'"):
        nn.Linear.from_linear(layer, trainable="no")
    with pytest.raises(TypeError, match=r"^nn.Linear.unfreeze: dtype must be a torch.dtype.* the str 'bfloat16'"):
        layer.unfreeze("bfloat16")
