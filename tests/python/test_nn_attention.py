"""`nn.convert` gives the query, key and value projections one GEMM in decoding, and changes no result."""

import copy
import importlib
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import gemmsmith
from gemmsmith._ffi import native
from gemmsmith.nn import _attention
from gemmsmith.testing import assert_bitwise_equal
from support.data import BF16, RandomData

HIDDEN, HEAD = 128, 64
TOGETHER, APART = [512, HIDDEN], [256, 128, 128, HIDDEN]  # the N of each GEMM


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """Gets the N of each call of `linear`. No GEMM splits K, so that its N changes no bit."""
    seen, linear = [], native.linear
    monkeypatch.setattr(native, "linear", lambda x, data, *others: (seen.append(len(data)), linear(x, data, *others)))
    gemmsmith.use_deterministic_algorithms(True)
    with torch.no_grad():
        yield seen


def converted(device, family="Qwen3", key_heads=2):
    """A model whose only module is that family's attention."""
    sizes = {"hidden_size": HIDDEN, "head_dim": HEAD, "num_attention_heads": 4, "num_key_value_heads": key_heads}
    config = getattr(transformers, "Gemma3TextConfig" if family == "Gemma3" else f"{family}Config")(**sizes)
    config._attn_implementation = "eager"
    module = type(config).__module__.replace("configuration", "modeling")
    torch.manual_seed(0)
    attention = getattr(importlib.import_module(module), f"{family}Attention")(config, 0)
    if family == "GptOss":
        torch.nn.init.zeros_(attention.sinks)
    return gemmsmith.nn.convert(torch.nn.Sequential(attention).to(device, BF16).eval())


def arguments(device, tokens=3, turned=HEAD):
    data = RandomData(device)
    angles = data.values((2, tokens, turned), BF16)
    x = data.values((2, tokens, HIDDEN), BF16)
    return {"hidden_states": x, "position_embeddings": (angles.cos(), angles.sin()), "attention_mask": None}


def assert_runs_as(block, inputs, widths, wanted):
    expected = block._original.forward(block, **inputs)[0]
    widths.clear()
    assert_bitwise_equal(block(**inputs)[0], expected)
    assert widths == wanted


@pytest.mark.parametrize("family", _attention.FAMILIES)
def test_decoding_takes_one_gemm(device, family, widths):
    (block,) = converted(device, family)
    assert_runs_as(block, arguments(device, turned=HEAD // 2 if family == "GptOss" else HEAD), widths, TOGETHER)
    assert type(block).__name__ == f"{family}Attention"
    assert isinstance(block.q_proj, gemmsmith.nn.Linear)


def test_many_rows_and_weights_that_end_within_a_block_take_three(device, widths):
    assert_runs_as(converted(device)[0], arguments(device, 65), widths, APART)
    assert_runs_as(converted(device, key_heads=1)[0], arguments(device), widths, [256, 64, 64, HIDDEN])


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.train(),
        lambda block: block.k_proj.register_forward_hook(lambda _, inputs, result: result * 2),
        lambda block: setattr(block.v_proj, "forward", block.k_proj.forward),
        lambda block: setattr(block, "v_proj", torch.nn.Sequential(block.v_proj).eval()),
        lambda block: setattr(block.v_proj, "weight", block.v_proj.weight * -1),
        lambda block: setattr(block.v_proj, "bias", torch.nn.Parameter(torch.ones(128, dtype=BF16))),
        lambda block: block._modules.update(k_proj=block.v_proj, v_proj=block.k_proj),
    ],
    ids=["training", "hook", "forward", "wrapper", "new weight", "one bias", "swapped"],
)
def test_after_a_change_the_layers_run_themselves(change, widths):
    (block,) = converted("cpu")
    change(block)
    assert_runs_as(block, arguments("cpu"), widths, APART)


def test_writes_moves_and_copies(device, widths):
    model, inputs, file = converted("cpu").to(device), arguments(device), io.BytesIO()
    model[0].v_proj.weight.mul_(2)
    assert_runs_as(model[0], inputs, widths, TOGETHER)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in model.state_dict().values())
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_bitwise_equal(other[0](**inputs)[0], model[0](**inputs)[0])


def test_a_failed_call_leaves_the_layers_in_place():
    (block,) = converted("cpu")
    with pytest.raises(RuntimeError, match="size of tensor"):
        block(**arguments("cpu", turned=5))
    assert isinstance(block.q_proj, gemmsmith.nn.Linear)


def test_a_call_in_the_midst_of_another_gets_its_own_projections():
    (block,) = converted("cpu")
    calls = [arguments("cpu", tokens) for tokens in (2, 70)]
    expected, results = [block(**inputs)[0] for inputs in calls], []

    def interrupt(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(torch.no_grad()(block), **calls[1]).result()[0])

    hook = block.q_norm.register_forward_hook(interrupt)
    assert_bitwise_equal(block(**calls[0])[0], expected[0])
    assert_bitwise_equal(results[0], expected[1])


def test_gradients_and_the_compiler_take_the_layers(device):
    (block,), inputs = converted(device, "Qwen2"), arguments(device)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    assert_bitwise_equal(compiled(**inputs)[0], block(**inputs)[0])
    torch.compiler.reset()
    with torch.enable_grad():
        block(**inputs)[0].sum().backward()
    assert block.v_proj.bias.grad.any()
