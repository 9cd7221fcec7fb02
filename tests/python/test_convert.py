"""nn.convert on small transformers models, from BF16 weights and from the layers of an FP8 checkpoint."""

import copy
import logging

import pytest
import torch

import gemmsmith
from gemmsmith import nn

transformers = pytest.importorskip("transformers", minversion="5")

BLOCK = (128, 128)
COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
# Every token visits every expert, so that rounding cannot change the routing.
EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 3}
LATENT_ATTENTION = {
    "q_lora_rank": 64,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen3": {"head_dim": 64},
    "qwen3_moe": {**EXPERTS, "num_experts": 3},
    "deepseek_v3": {
        **EXPERTS,
        **LATENT_ATTENTION,
        "n_routed_experts": 3,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
}
TOKENS = torch.arange(12).view(2, 6) * 7


def make(family, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).eval()


def as_loaded_from_fp8(family, device="cpu", scale_dtype=torch.float32):
    """A model of transformers' own FP8 layers, as `from_pretrained` builds it."""
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = make(family, device)
    weights = model.state_dict()
    replace_with_fp8_linear(model, ["lm_head"], transformers.FineGrainedFP8Config(), pre_quantized=True)
    for name in [name.removesuffix("_scale_inv") for name in model.state_dict() if name.endswith("_scale_inv")]:
        weights[name], scales = gemmsmith.quantize(weights[name], BLOCK, ue8m0=True)
        weights[f"{name}_scale_inv"] = scales.to(scale_dtype)
    model.load_state_dict(weights, assign=True)
    return model.eval()


@torch.no_grad()
def logits_of(model):
    return model(TOKENS.to(model.device)).logits.float()


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def bits_of(model):
    return {name: tensor.cpu().float().numpy().tobytes() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_stays_close_and_the_model_generates(device, family):
    original = make(family, device)
    model = copy.deepcopy(original)
    assert nn.convert(model) is model
    report = model.conversion_report
    assert {name.rpartition(".")[2] for name in report.left_alone} <= {"embed_tokens", "lm_head", "gate"}
    assert any(isinstance(module, nn.Experts) for module in model.modules()) == (
        "moe_intermediate_size" in FAMILIES[family]
    )

    errors = {}
    for name in report.converted:

        def compare(_, inputs, output, name=name):
            errors[name] = error(model.get_submodule(name)(*inputs), output)

        original.get_submodule(name).register_forward_hook(compare)
    expected = logits_of(original)
    assert errors.keys() == set(report.converted)
    # Rounding both operands to E4M3 costs about 3.7%, and an expert is three GEMMs.
    assert all(0.01 < value < (0.09 if name.endswith(".experts") else 0.05) for name, value in errors.items()), errors
    assert error(logits_of(model), expected) < 0.25
    assert model.generate(TOKENS.to(device), min_new_tokens=2, max_new_tokens=2, pad_token_id=1).shape == (2, 8)


@pytest.mark.parametrize(
    ("family", "scale_dtype"),
    [("qwen3", torch.bfloat16), ("qwen3_moe", torch.float8_e8m0fnu), ("deepseek_v3", torch.float32)],
)
def test_the_layers_of_an_fp8_checkpoint_keep_their_bits(device, family, scale_dtype):
    model = as_loaded_from_fp8(family, device, scale_dtype)
    before = bits_of(model)
    nn.convert(model)
    assert not [module for module in model.modules() if type(module).__name__.startswith("FP8")]
    assert bits_of(model) == before
    assert error(logits_of(model), logits_of(make(family, device))) < 0.25


DAMAGE = {
    "missing": lambda scales: None,
    "transposed": lambda scales: torch.nn.Parameter(scales.mT),
    "too small": lambda scales: torch.nn.Parameter(scales[:1]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "name", ["model.layers.0.mlp.up_proj.weight_scale_inv", "model.layers.1.mlp.experts.gate_up_proj_scale_inv"]
)
def test_a_wrong_scale_is_named_and_the_model_is_left_as_it_was(name, damage):
    model = as_loaded_from_fp8("deepseek_v3")
    owner, _, attribute = name.rpartition(".")
    good = model.get_parameter(name)
    setattr(model.get_submodule(owner), attribute, DAMAGE[damage](good))
    modules = dict(model.named_modules())
    with pytest.raises(RuntimeError, match=name):
        nn.convert(model)
    assert dict(model.named_modules()) == modules

    setattr(model.get_submodule(owner), attribute, good)
    assert owner in nn.convert(model).conversion_report.converted


def test_experts_load_their_own_state_and_refuse_data_without_scales():
    source = nn.convert(make("qwen3_moe"))
    target = nn.convert(make("qwen3_moe", initializer_range=0.2))
    before = bits_of(target)
    name = "model.layers.1.mlp.experts.down_proj_scale_inv"
    with pytest.raises(RuntimeError, match=f"{name} is missing"):
        nn.load_checkpoint(target, {key: value for key, value in source.state_dict().items() if key != name})
    assert bits_of(target) == before
    nn.load_checkpoint(target, source.state_dict())
    assert torch.equal(logits_of(target), logits_of(source))


def test_the_report_gives_each_reason(caplog):
    model = make("qwen3_moe", tie_word_embeddings=True)
    for layer in model.model.layers:
        layer.mlp.experts.register_buffer("extra", torch.ones(1))
    attention = model.model.layers[1].self_attn
    attention.q_proj.register_forward_hook(lambda *_: None)
    attention.k_proj.double()
    attention.v_proj.to("meta")
    with caplog.at_level(logging.INFO, "gemmsmith"):
        report = nn.convert(model, skip=["*.0.self_attn"], output_layer=True).conversion_report

    assert report.converted == ("model.layers.1.self_attn.o_proj",)
    reasons = {
        "model.embed_tokens": "lookup table",
        "model.layers.0.self_attn.o_proj": "skip",
        "model.layers.1.self_attn.q_proj": "hooks",
        "model.layers.1.self_attn.k_proj": "float64",
        "model.layers.1.self_attn.v_proj": "meta",
        "model.layers.1.mlp.gate": "router",
        "model.layers.1.mlp.experts": "the tensor extra",
        "lm_head": "tied",
    }
    assert all(reason in report.left_alone[name] for name, reason in reasons.items())
    assert "model.layers.*.mlp.gate (2): it is a router" in caplog.text


def test_a_layer_with_something_of_its_own_is_left_alone():
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)), torch.nn.LazyLinear(8))
    model[1].register_full_backward_pre_hook(lambda *_: None)
    model[2].forward = torch.neg
    model[3].register_buffer("mask", torch.ones(8))
    report = nn.convert(model).conversion_report
    assert report.converted == ("0",)
    for name, reason in {"1": "hooks", "2": "forward method", "3": "tensor mask", "4": "LazyLinear"}.items():
        assert reason in report.left_alone[name]


KEPT = {"model.layers.0.mlp.up_proj", "model.layers.1.self_attn.q_proj", "model.layers.1.self_attn.o_proj"}


@pytest.mark.parametrize("part", ["", "model", "model.layers"])
@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_not_convert": sorted(KEPT)},
        {"modules_to_not_convert": ["0.mlp.up_proj", r"model.layers.1.self_attn.[qo]_proj"]},
        {"ignored_layers": ["*.0.mlp.up_proj", "*.1.self_attn.[qo]_proj"]},
    ],
)
def test_the_layers_that_a_checkpoint_excludes_are_kept(settings, part):
    model = make("llama")
    model.config.quantization_config = {"quant_method": "fp8", **copy.deepcopy(settings)}
    nn.convert(model.get_submodule(part))
    assert {name for name, module in model.named_modules() if type(module) is torch.nn.Linear} == {*KEPT, "lm_head"}
    assert model.config.quantization_config == {"quant_method": "fp8", **settings}


def test_the_list_holds_after_transformers_has_dequantised_the_checkpoint(tmp_path):
    saved = make("llama", intermediate_size=256)
    saved.config.quantization_config = {"quant_method": "fp8", "modules_to_not_convert": sorted(KEPT)}
    nn.convert(saved).save_pretrained(tmp_path)
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert not hasattr(model.config, "quantization_config")
    nn.convert(model)
    assert {name for name, module in model.named_modules() if type(module) is torch.nn.Linear} == {*KEPT, "lm_head"}


def test_the_list_holds_inside_a_wrapper_and_adapters_stay_trainable():
    peft = pytest.importorskip("peft")
    model = make("llama")
    model.config.quantization_config = {"quant_method": "fp8", "modules_to_not_convert": ["model.layers.1"]}
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"]))
    trainable = wrapped.get_nb_trainable_parameters()[0]
    converted = nn.convert(wrapped).conversion_report.converted
    assert len(converted) == 7
    assert all(".layers.0." in name for name in converted)
    assert wrapped.get_nb_trainable_parameters()[0] == trainable


def test_a_part_with_no_config_keeps_what_was_loaded_unquantised():
    mlp = torch.nn.ModuleList(as_loaded_from_fp8("qwen3").model.layers[0].mlp.children())
    mlp[1] = torch.nn.Linear(8, 8)
    assert "modules_to_not_convert" in nn.convert(mlp).conversion_report.left_alone["1"]


@pytest.mark.parametrize("field", ["_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"])
def test_modules_to_keep_in_fp32_are_kept(field):
    model = make("llama")
    setattr(model, field, {"mlp.down_proj"})
    left_alone = nn.convert(model).conversion_report.left_alone
    assert [name for name, why in left_alone.items() if "fp32" in why] == [
        f"model.layers.{number}.mlp.down_proj" for number in range(2)
    ]


@pytest.mark.parametrize("part", ["", "encoder.block"])
def test_t5_keeps_the_layer_that_overflows(part):
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=8, d_model=16, d_ff=16, num_layers=1))
    nn.convert(model.get_submodule(part))
    block = model.encoder.block[0].layer[1].DenseReluDense
    assert (type(block.wi), type(block.wo)) == (nn.Linear, torch.nn.Linear)


def test_converting_nothing_gives_a_warning_with_the_reasons():
    with pytest.warns(UserWarning, match=r"(?s)nn.convert: no layer was converted.*: it is a Conv1d"):
        nn.convert(torch.nn.Sequential(torch.nn.Conv1d(4, 4, 1)))


def test_fp8_data_is_not_loaded_into_a_layer_that_was_left_alone():
    source = nn.convert(make("qwen3", initializer_range=0.2))
    target = nn.convert(make("qwen3"), skip=["*.1.mlp.down_proj"])
    before = bits_of(target)
    with pytest.raises(RuntimeError, match=r"^nn.load_checkpoint: model.layers.1.mlp.down_proj.weight is FP8"):
        nn.load_checkpoint(target, source.state_dict(), strict=False)
    assert bits_of(target) == before


def test_experts_name_a_wrong_input():
    experts = nn.convert(make("qwen3_moe")).model.layers[0].mlp.experts
    routing = torch.zeros(2, 1, dtype=torch.int64), torch.ones(2, 1)
    with pytest.raises(TypeError, match=r"^nn.Experts: hidden_states must be a PyTorch tensor, not None"):
        experts(None, *routing)
    with pytest.raises(TypeError, match=r"^nn.Experts: gate_up must be a \(data, scales\) pair"):
        nn.Experts(experts.gate_up_proj, experts.down_proj)
    with pytest.raises(RuntimeError, match=r"^nn.Experts: hidden_states has dtype torch.int64"):
        experts(torch.ones(2, 128, dtype=torch.int64), *routing)


@pytest.mark.parametrize(("router", "sibling"), [("router", "others"), ("gate", "experts")])
def test_the_layers_inside_a_router_are_left_alone(router, sibling):
    block = torch.nn.ModuleDict({name: torch.nn.Sequential(torch.nn.Linear(8, 8)) for name in (router, sibling)})
    report = nn.convert(block).conversion_report
    assert report.converted == (f"{sibling}.0",)
    assert "router" in report.left_alone[f"{router}.0"]


def test_a_trainable_layer_stays_trainable_when_the_rest_is_converted():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), nn.Linear.from_linear(torch.nn.Linear(8, 8), trainable=True))
    weight = model[1].weight
    assert nn.convert(model).conversion_report.converted == ("0",)
    model(torch.randn(4, 8)).sum().backward()
    assert weight.grad is not None


def test_experts_in_a_list_are_converted_one_by_one_and_their_router_is_not():
    block = torch.nn.ModuleDict(
        {"gate": torch.nn.Linear(8, 2), "experts": torch.nn.ModuleList([torch.nn.Linear(8, 8)])}
    )
    report = nn.convert(block).conversion_report
    assert (report.converted, list(report.left_alone)) == (("experts.0",), ["gate"])


def test_initialising_a_loaded_model_leaves_its_converted_layers_alone(tmp_path):
    make("llama").save_pretrained(tmp_path)
    model = nn.convert(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    before = bits_of(model)
    model.init_weights()
    assert bits_of(model) == before


def test_converting_again_or_casting_changes_nothing():
    model = nn.convert(make("qwen3_moe"), output_layer=True)
    assert isinstance(model.lm_head, nn.Linear)
    expected = logits_of(model)
    with pytest.warns(UserWarning, match="11 had been converted before"):
        assert nn.convert(model).conversion_report.converted == ()
    layer = model.model.layers[0]
    before = bits_of(layer.mlp.experts)
    layer.mlp.experts.half().type(torch.float16)
    assert bits_of(layer.mlp.experts) == before
    assert torch.equal(logits_of(model), expected)


def test_a_trainable_model_keeps_its_parameters_and_gets_their_gradients(device):
    model = make("qwen3_moe", device, num_hidden_layers=1)
    parameters = [id(parameter) for parameter in model.parameters()]
    nn.convert(model, trainable=True)
    assert isinstance(model.model.layers[0].self_attn.q_proj, nn.Linear)
    assert isinstance(model.model.layers[0].mlp.experts, nn.Experts)
    assert [id(parameter) for parameter in model.parameters()] == parameters
    model(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_a_model_whose_weights_are_cached_is_saved_as_its_parameters(tmp_path):
    model = nn.cache_quantized_weights(nn.convert(make("qwen3_moe", num_hidden_layers=1), trainable=True))
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), loaded.parameters(), strict=True))


def test_a_converted_block_compiles_whole_and_passes_gradients(device):
    block = nn.convert(make("deepseek_v3", device)).model.layers[1].mlp
    x = torch.randn(1, 5, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    results = [block(x), torch.compile(block, backend="aot_eager", fullgraph=True)(x)]
    assert torch.equal(*results)
    eager, compiled = (torch.autograd.grad(result.sum(), x)[0] for result in results)
    assert (eager - compiled).norm() < 0.01 * eager.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_a_converted_model_compiles_whole(family):
    model = nn.convert(make(family, "cuda", num_hidden_layers=1))
    expected = logits_of(model)
    model.compile(fullgraph=True)
    assert error(logits_of(model), expected) < 0.1  # Inductor rounds the other layers differently


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"model": "llama"}, TypeError, "model must be a torch.nn.Module"),
        ({"model": torch.nn.Linear(1, 1)}, RuntimeError, "from_linear"),
        ({"skip": "0"}, TypeError, "skip must be a list"),
        ({"skip": ["head"]}, RuntimeError, "'head' in skip matches no module"),
        ({"trainable": "no"}, TypeError, "trainable must be True or False"),
    ],
)
def test_wrong_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=f"nn.convert: .*{message}"):
        nn.convert(**{"model": torch.nn.Sequential(torch.nn.Linear(8, 8))} | arguments)
