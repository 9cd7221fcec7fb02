"""`nn.convert` runs transformers' gated MLPs on `mlp`, and leaves everything else about them as it was."""

import copy
import functools
import gc
import io
import weakref

import pytest
import safetensors.torch
import torch
import transformers

import gemmsmith
from gemmsmith._ops import split_mlp
from gemmsmith.nn import _mlp
from gemmsmith.testing import assert_bitwise_equal
from support.data import BF16, RandomData
from support.opcheck import check_operators_of

HIDDEN = 128


def converted(device, family="llama", name="LlamaMLP", arguments=(), **settings):
    """A model whose only module is that family's MLP, and the same without fusing."""
    config = transformers.AutoConfig.for_model(family, **{"hidden_size": HIDDEN, "intermediate_size": 256} | settings)
    torch.manual_seed(0)
    kind = getattr(getattr(getattr(transformers.models, family), f"modeling_{family}"), name)
    model = gemmsmith.nn.convert(torch.nn.Sequential(kind(config, *arguments)).to(device, BF16).eval())
    return model, functools.partial(kind.forward, model[0])


def tokens(device):
    return 4 * RandomData(device).values((2, 5, HIDDEN), BF16)


def whole_weight(*layers):
    return tuple(torch.cat(parts) for parts in zip(*(layer.weight.pair for layer in layers), strict=True))


def expected(block, x, **options):
    firsts = [layer for name, layer in block.named_children() if name in ("gate_proj", "up_proj", "gate_up_proj")]
    return gemmsmith.mlp(x, whole_weight(*firsts), block.down_proj.weight.pair, **options)


def is_adjacent(block):
    return all(
        split_mlp.joined(*halves) is not None
        for halves in zip(block.gate_proj.weight.pair, block.up_proj.weight.pair, strict=True)
    )


@pytest.mark.parametrize(
    ("family", "name", "settings", "activation"),
    [
        ("llama", "LlamaMLP", {}, "swiglu"),
        ("llama", "LlamaMLP", {"hidden_act": "gelu"}, "geglu"),
        ("gemma2", "Gemma2MLP", {}, "geglu_tanh"),
        ("phi3", "Phi3MLP", {"intermediate_size": 192}, "swiglu"),
        ("arcee", "ArceeMLP", {}, "relu2"),
    ],
)
def test_inference_is_one_call_of_mlp(device, family, name, settings, activation):
    model, own_forward = converted(device, family, name, **settings)
    x = tokens(device)
    assert type(model[0]).__name__ == name
    assert_bitwise_equal(model(x), expected(model[0], x, activation=activation))
    assert (model(x) - own_forward(x)).norm() < 0.03 * own_forward(x).norm()
    assert check_operators_of(lambda: model(x), device) in (["split_mlp"], ["mlp"])


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("llama", "LlamaMLP", {"hidden_act": "mish"}),
        ("llama", "LlamaMLP", {"mlp_bias": True}),
        ("arcee", "ArceeMLP", {"hidden_act": "gelu"}),
        ("falcon_h1", "FalconH1MLP", {"mlp_multipliers": [1.0, 1.01]}),
        ("falcon_h1", "FalconH1MLP", {"mlp_multipliers": [1.01, 1.0]}),
        ("bitnet", "BitNetMLP", {}),
    ],
)
def test_an_mlp_that_computes_anything_else_keeps_its_class(family, name, settings):
    assert not isinstance(converted("cpu", family, name, **settings)[0][0], _mlp._FusedMlp)


def test_the_weights_are_held_once_and_saved_as_before(device, tmp_path):
    model, _ = converted(device)
    x, state = tokens(device), model.state_dict()
    assert is_adjacent(model[0])
    assert list(state) == [
        f"0.{part}_proj.weight{end}" for part in ("gate", "up", "down") for end in ("", "_scale_inv")
    ]
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in state.values())
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")

    result = model(x)
    model[0].up_proj.weight.mul_(2)
    assert_bitwise_equal(model(x), 2 * result)
    safetensors.torch.load_model(model, tmp_path / "model.safetensors", device=str(device))
    assert is_adjacent(model[0])
    assert_bitwise_equal(model(x), result)

    memory = weakref.ref(split_mlp.joined(state["0.gate_proj.weight"], state["0.up_proj.weight"]))
    del state
    gc.disable()
    try:
        model.to("meta")
        assert memory() is None
    finally:
        gc.enable()
    model.to_empty(device=device)
    assert is_adjacent(model[0])


@pytest.mark.parametrize("hidden_act", ["silu", "gelu_pytorch_tanh"])
def test_weights_that_lie_apart_give_the_same_result(device, hidden_act):
    gemmsmith.use_deterministic_algorithms(True)
    model, _ = converted(device, hidden_act=hidden_act)
    x, file = tokens(device), io.BytesIO()
    result = model(x)
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    model[0].up_proj.weight = model[0].up_proj.weight * -1
    for other, sign in ((copies[0], 1), (copies[1], 1), (model, -1)):
        assert not is_adjacent(other[0])
        assert (other(x) - sign * result).norm() <= (0 if hidden_act == "silu" else 2e-3) * result.norm()


def test_a_width_that_ends_within_a_block(device):
    model, own_forward = converted(device, intermediate_size=200)
    x = tokens(device)
    assert (model(x) - own_forward(x)).norm() < 0.03 * own_forward(x).norm()
    assert model(x[:0]).shape == (0, 5, HIDDEN)


def with_lora(model):
    import peft

    model.anchor = torch.nn.Parameter(torch.ones(1))  # PEFT finds the device by a parameter
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), model)
    model.to(BF16).eval()


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model[0].act_fn.register_forward_hook(lambda _, inputs, result: result * 2),
        lambda model: model[0].down_proj.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2),
        lambda model: setattr(model[0], "act_fn", torch.nn.Tanh().eval()),
        lambda model: setattr(model[0].up_proj, "forward", model[0].gate_proj.forward),
        lambda model: model[0].gate_proj.unfreeze(BF16),
        with_lora,
    ],
    ids=["training", "hook", "pre-hook", "activation", "forward", "unfrozen", "lora"],
)
def test_after_a_change_the_class_runs_its_own_forward(change):
    model, own_forward = converted("cpu")
    x = tokens("cpu")
    assert not torch.equal(model(x), own_forward(x))
    change(model)
    assert torch.equal(model(x), own_forward(x))


def test_a_later_patch_of_the_class_or_change_of_a_factor_takes_effect(monkeypatch):
    model, own_forward = converted("cpu", "falcon_h1", "FalconH1MLP")
    x = tokens("cpu")
    assert not torch.equal(model(x), own_forward(x))
    model[0].down_multiplier = 2.0
    assert torch.equal(model(x), own_forward(x))

    model, _ = converted("cpu")
    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", lambda _, x: -x)
    for each in (model, copy.deepcopy(model)):
        assert torch.equal(each(x), -x)


def test_its_class_makes_new_modules_and_subclasses():
    (block,), _ = converted("cpu")
    x = tokens("cpu")
    new = type(block)(block.config).to(BF16).eval()
    assert torch.equal(new(x), new.down_proj(new.act_fn(new.gate_proj(x)) * new.up_proj(x)))
    new.to("meta")
    block.__class__ = type("Subclass", (type(block),), {})
    assert type(copy.deepcopy(block)) is type(block)


def test_so_it_does_for_gradients_other_dtypes_and_global_hooks():
    model, own_forward = converted("cpu")
    x = tokens("cpu")
    tracked = x.clone().requires_grad_()
    assert_bitwise_equal(*(torch.autograd.grad(run(tracked).sum(), tracked)[0] for run in (model, own_forward)))
    assert_bitwise_equal(*(torch.func.jvp(run, (x,), (x,))[1] for run in (model, own_forward)))
    assert_bitwise_equal(model(x.float()), own_forward(x.float()))
    assert_bitwise_equal(model[0](x=x), own_forward(x))
    with torch.autocast("cpu", torch.float16):
        assert model(x).dtype == torch.float16
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_bitwise_equal(model(x), own_forward(x))


def test_it_compiles_and_exports(device):
    model, _ = converted(device)
    x = tokens(device)
    assert_bitwise_equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
    assert_bitwise_equal(torch.export.export(model, (x,)).module()(x), model(x))
