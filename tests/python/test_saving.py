"""What save_pretrained writes for a model with FP8 layers, transformers reads back rightly, with or without a GPU."""

import copy
import io
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import gemmsmith
from gemmsmith import nn

transformers = pytest.importorskip("transformers", minversion="5")

from support.families import tiny  # noqa: E402
from support.reloading import error, load, logits, misread, values_of  # noqa: E402

FP8 = torch.float8_e4m3fn
BLOCK = (128, 128)
UP = "model.layers.0.mlp.up_proj"
DOWN = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts"


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def fp8_modules(model):
    return {key.rpartition(".")[0] for key, tensor in model.state_dict().items() if tensor.dtype == FP8}


def round_trip(model, folder, **options):
    """Checks both ways of loading, and returns the modules that are FP8 on a GPU."""
    model.save_pretrained(folder, **options)
    for as_on_gpu in (False, True):
        loaded = load(folder, type(model), as_on_gpu=as_on_gpu)
        assert not misread(loaded, model)
    return fp8_modules(loaded)


def our_layers(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


def loaded_in_fp8(folder, family="llama", skip=(), **settings):
    """As an FP8 GPU gets a checkpoint, whose config has `settings`."""
    model = tiny(family)
    model.config.quantization_config = {"quant_method": "fp8", **settings}
    nn.convert(model, skip=skip).save_pretrained(folder / "source")
    return load(folder / "source", as_on_gpu=True)


def train_and_freeze(model):
    for layer in our_layers(nn.convert(model, trainable=True)):
        layer.freeze()


def unfreeze_one(model):
    nn.convert(model).get_submodule(UP).unfreeze(torch.bfloat16)


def replace_one_by_hand(model):
    model.set_submodule(UP, nn.Linear.from_linear(model.get_submodule(UP)))


CHANGES = {
    "convert": (nn.convert, 14),
    "with the output layer": (lambda model: nn.convert(model, output_layer=True), 15),
    "skip": (lambda model: nn.convert(model, skip=["*.down_proj"]), 12),
    "the base model": (lambda model: nn.convert(model.model), 14),
    "the blocks": (lambda model: nn.convert(model.model.layers), 14),
    "one block": (lambda model: nn.convert(model.model.layers[1]), 7),
    "trainable": (lambda model: nn.convert(model, trainable=True), 0),
    "freeze": (train_and_freeze, 14),
    "unfreeze one": (unfreeze_one, 13),
    "unfreeze all": (lambda model: [layer.unfreeze(torch.bfloat16) for layer in our_layers(nn.convert(model))], 0),
    "by hand": (replace_one_by_hand, 1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_checkpoint_follows_the_layers_as_they_are(device, tmp_path, change):
    model = tiny("llama").to(device)
    apply, count = CHANGES[change]
    apply(model)
    assert round_trip(model, tmp_path) == fp8_modules(model)
    assert len(fp8_modules(model)) == count
    assert (settings_in(tmp_path) is None) == (count == 0)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "granitemoe"])
def test_plain_transformers_loads_it_on_this_machine(device, tmp_path, family):
    """With nothing patched. Running transformers' FP8 layers would download their kernels."""
    pytest.importorskip("accelerate")
    model = nn.convert(tiny(family).to(device))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map=str(device))
    assert not misread(loaded, model)
    assert error(logits(nn.convert(loaded)), logits(model)) < 0.1


def unpickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_a_copy_saves_its_own_layers(tmp_path, duplicate):
    original = nn.convert(tiny("llama"))
    model = duplicate(original)
    model.get_submodule(UP).unfreeze(torch.bfloat16)
    assert round_trip(model, tmp_path) == fp8_modules(original) - {UP}


def test_saving_changes_neither_the_model_nor_a_shared_config(tmp_path):
    student = tiny("qwen3_moe", moe_intermediate_size=192)
    teacher = type(student)(student.config).bfloat16()
    config = student.config.to_dict()
    nn.convert(student)
    attributes, entries = dict(vars(student)), student.state_dict()
    round_trip(student, tmp_path / "student")
    assert student.config.to_dict() == config
    assert vars(student) == attributes
    assert [tensor.data_ptr() for tensor in student.state_dict().values()] == [t.data_ptr() for t in entries.values()]
    assert not round_trip(teacher, tmp_path / "teacher")


@pytest.mark.parametrize("is_frozen", [True, False])
def test_a_config_saved_over_the_checkpoint_still_describes_its_weights(tmp_path, is_frozen):
    model, folder = nn.convert(tiny("llama")), tmp_path / "model"
    if not is_frozen:
        model.config.quantization_config = {"quant_method": "fp8"}
        for layer in our_layers(model):
            layer.unfreeze(torch.bfloat16)
    model.save_pretrained(folder)
    settings = settings_in(folder)
    model.config.use_cache = False
    model.config.save_pretrained(str(folder))
    model.config.to_json_file(folder / ".." / "model" / "config.json")
    assert settings_in(folder) == settings
    loaded = load(folder, as_on_gpu=False)
    assert not loaded.config.use_cache
    assert not misread(loaded, model)

    plain = tiny("llama")
    plain.save_pretrained(folder)
    plain.config.save_pretrained(folder)
    assert settings_in(folder) is None


@pytest.mark.parametrize("options", [{"max_shard_size": "40KB"}, {"save_original_format": False}])
def test_shards_and_the_models_own_format(tmp_path, options):
    in_fp8 = round_trip(nn.convert(tiny("qwen3_moe")), tmp_path, **options)
    assert (EXPERTS in in_fp8) == ("max_shard_size" in options)  # transformers drops the scales of stacks


def test_the_callers_state_dict_is_what_is_saved(tmp_path):
    model = loaded_in_fp8(tmp_path)
    other = nn.convert(tiny("llama", initializer_range=0.1), skip=[UP])
    entries = other.state_dict()
    nn.convert(model).save_pretrained(tmp_path, True, entries)
    assert entries.keys() == other.state_dict().keys()
    assert not misread(load(tmp_path, as_on_gpu=True), other)


def test_nothing_is_written_where_no_checkpoint_would_be_right(tmp_path):
    model = nn.convert(tiny("llama", intermediate_size=192))
    entries = {key: tensor for key, tensor in model.state_dict().items() if key != f"{UP}.weight_scale_inv"}
    with pytest.raises(RuntimeError, match=f"^save_pretrained: .* no {UP}.weight_scale_inv"):
        model.save_pretrained(tmp_path / "model", state_dict=entries)
    with pytest.raises(RuntimeError, match=r"^save_pretrained: .* the model has no module\.model"):
        model.save_pretrained(tmp_path / "model", state_dict=model.state_dict(prefix="module."))
    cast = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
    with pytest.raises(RuntimeError, match=r"^save_pretrained: .* in torch.bfloat16, but .* Cast the model"):
        model.save_pretrained(tmp_path / "model", state_dict=cast)
    assert not list(tmp_path.iterdir())
    round_trip(model, tmp_path)


@pytest.mark.parametrize("has_scales", [True, False])
def test_a_frozen_weight_among_the_entries(tmp_path, has_scales):
    model = nn.convert(tiny("llama"))
    entries = model.state_dict() | {f"{UP}.weight": model.get_submodule(UP).weight}
    if not has_scales:
        del entries[f"{UP}.weight_scale_inv"]
    assert (UP in round_trip(model, tmp_path, state_dict=entries)) == has_scales


def test_blocks_under_activation_checkpointing(tmp_path):
    model = nn.convert(tiny("llama"))
    model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
    assert UP in round_trip(model, tmp_path)


def test_tiny_scales_of_a_half_precision_model_are_saved_whole(tmp_path):
    model = nn.convert(tiny("llama"))
    data, scales = model.get_submodule(UP).weight.pair
    model.set_submodule(UP, layer := nn.Linear.from_pair((data, scales.half())))
    layer.weight.mul_(1e-7)
    model.half().save_pretrained(tmp_path)
    assert torch.equal(stored(tmp_path)[f"{UP}.weight_scale_inv"].float(), layer.weight_scale_inv)
    assert not layer.weight_scale_inv.half().any()


def test_merged_adapters_are_saved(tmp_path):
    peft = pytest.importorskip("peft")
    model = nn.convert(tiny("llama"))
    before = values_of(model)[f"{UP}.weight"]
    config = peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    merged = peft.get_peft_model(model, config).merge_and_unload()
    assert not torch.equal(values_of(merged)[f"{UP}.weight"], before)
    assert UP in round_trip(merged, tmp_path)


@pytest.mark.parametrize(("rows", "in_fp8"), [(64, {UP}), (192, set()), (576, set()), (384, {UP, DOWN})])
def test_partial_blocks_are_saved_unquantised(tmp_path, caplog, rows, in_fp8):
    assert round_trip(nn.convert(tiny("llama", intermediate_size=rows)), tmp_path) & {UP, DOWN} == in_fp8
    assert ("down_proj (2): transformers misreads partial blocks" in caplog.text) == (DOWN not in in_fp8)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize("width", [96, 256])
def test_experts_are_saved_one_by_one(tmp_path, width, is_loaded):
    model = tiny("qwen3_moe", moe_intermediate_size=width)
    if is_loaded:
        model.save_pretrained(tmp_path / "bf16")
        model = load(tmp_path / "bf16", as_on_gpu=False)
    assert (EXPERTS in round_trip(nn.convert(model), tmp_path)) == (width == 256)
    assert stored(tmp_path)[f"{EXPERTS}.1.up_proj.weight"].dtype == (FP8 if width == 256 else torch.bfloat16)


def test_a_pair_made_by_hand_does_not_count_as_loaded(tmp_path):
    model = tiny("llama", intermediate_size=192)
    pair = gemmsmith.quantize(model.get_submodule(UP).weight.detach(), BLOCK)
    model.set_submodule(UP, nn.Linear.from_pair(pair, dtype=torch.bfloat16))
    assert not round_trip(model, tmp_path)


@pytest.mark.parametrize(
    ("family", "sizes"), [("llama", {"intermediate_size": 576}), ("qwen3_moe", {"moe_intermediate_size": 192})]
)
def test_a_layer_that_was_loaded_in_fp8_keeps_its_form(tmp_path, caplog, family, sizes):
    model = nn.convert(tiny(family, **sizes))
    nn.load_checkpoint(model, nn.convert(tiny(family, initializer_range=0.1, **sizes)).state_dict())
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, as_on_gpu=True)
    assert not misread(loaded, model)
    assert fp8_modules(loaded) == fp8_modules(model)
    assert "needs an FP8 GPU" in caplog.text


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v4"])
@pytest.mark.parametrize("as_on_gpu", [False, True])
def test_a_checkpoint_is_loaded_converted_and_saved_again(tmp_path, family, as_on_gpu):
    first = round_trip(nn.convert(tiny(family)), tmp_path / "first")
    model = nn.convert(load(tmp_path / "first", as_on_gpu=as_on_gpu))
    assert round_trip(model, tmp_path / "second") == first
    assert stored(tmp_path / "second").keys() == stored(tmp_path / "first").keys()


def test_a_name_that_would_exclude_another_layer(tmp_path):
    """A reader takes the output layer's name, `output`, for each `output.dense` too."""
    model = nn.convert(tiny("git"))
    in_fp8 = round_trip(model, tmp_path)
    assert in_fp8
    assert not [name for name in in_fp8 for entry in settings_in(tmp_path)["modules_to_not_convert"] if entry in name]


def test_a_layer_of_another_class_is_saved_unquantised(tmp_path):
    model = tiny("falcon")
    mlp = model.transformer.h[0].mlp
    mlp.dense_h_to_4h = nn.Linear.from_linear(mlp.dense_h_to_4h)
    assert not round_trip(model, tmp_path)


def test_the_base_model_reads_the_checkpoint_of_the_whole(tmp_path):
    model = nn.convert(tiny("llama"), skip=[UP])
    model.save_pretrained(tmp_path)
    assert not misread(load(tmp_path, transformers.AutoModel, as_on_gpu=True), model.model)


@pytest.mark.parametrize("part", ["", "model.language_model"])
@pytest.mark.parametrize("family", ["llava", "gemma3", "mistral3"])
def test_multimodal_models_whose_checkpoints_have_other_names(tmp_path, family, part):
    model = tiny(family, transformers.AutoModelForImageTextToText)
    nn.convert(model.get_submodule(part), skip=["*.1.mlp"])
    assert round_trip(model, tmp_path) == fp8_modules(model)
    assert stored(tmp_path)["language_model.model.layers.0.mlp.up_proj.weight"].dtype == FP8


def test_stacked_experts_that_loading_may_transpose(tmp_path):
    model = nn.convert(tiny("qwen3_vl_moe", transformers.AutoModelForImageTextToText))
    experts = {name for name in fp8_modules(model) if name.endswith(".experts")}
    assert experts
    assert round_trip(model, tmp_path) == fp8_modules(model) - experts
    nn.load_checkpoint(model, model.state_dict())
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path, type(model), as_on_gpu=True)
    assert not misread(loaded, model)
    assert experts < fp8_modules(loaded)


def test_trainer_saves_a_frozen_model(tmp_path):
    pytest.importorskip("accelerate")
    model = nn.convert(tiny("llama", intermediate_size=192))
    transformers.Trainer(model, transformers.TrainingArguments(tmp_path, use_cpu=True)).save_model()
    assert not misread(load(tmp_path, as_on_gpu=True), model)


def test_ue8m0_is_declared_only_while_it_holds(tmp_path):
    model = loaded_in_fp8(tmp_path, scale_fmt="ue8m0")
    assert "lm_head" in round_trip(nn.convert(model, output_layer=True), tmp_path / "converted")
    assert settings_in(tmp_path / "converted")["scale_fmt"] == "ue8m0"
    layer = model.get_submodule(UP).unfreeze(torch.bfloat16)
    layer.weight.data *= 1.3
    layer.freeze()
    assert UP in round_trip(model, tmp_path / "trained")
    assert "scale_fmt" not in settings_in(tmp_path / "trained")


def test_transformers_own_fp8_layers_decide_the_format(tmp_path):
    model = nn.convert(loaded_in_fp8(tmp_path, scale_fmt="ue8m0"), skip=[DOWN])
    model.lm_head = nn.Linear.from_linear(model.lm_head)
    assert round_trip(model, tmp_path) == fp8_modules(model) - {"lm_head"}
    assert settings_in(tmp_path)["scale_fmt"] == "ue8m0"


@pytest.mark.parametrize("stale", [{"weight_block_size": [64, 64]}, {"activation_scheme": "static"}])
def test_settings_that_no_layer_has_are_not_saved(tmp_path, stale):
    model = tiny("llama")
    model.config.quantization_config = {"quant_method": "fp8", **stale}
    assert round_trip(nn.convert(model), tmp_path) == fp8_modules(model)
    assert all(settings_in(tmp_path)[field] != value for field, value in stale.items())


def test_static_activation_scales_are_kept(tmp_path):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model, entries = tiny("llama"), nn.convert(tiny("llama")).state_dict()
    model.config.quantization_config = transformers.FineGrainedFP8Config("static")
    replace_with_fp8_linear(model, ["lm_head"], model.config.quantization_config, pre_quantized=True)
    entries |= {key: torch.tensor(0.5) for key in model.state_dict() if key.endswith("activation_scale")}
    model.load_state_dict(entries, assign=True)
    assert "static" in nn.convert(model, output_layer=True).conversion_report.left_alone[UP]
    model.save_pretrained(tmp_path)
    assert not misread(load(tmp_path, as_on_gpu=True), model)
    assert stored(tmp_path)[f"{UP}.activation_scale"] == 0.5


def test_under_another_method_our_layers_are_saved_unquantised(tmp_path):
    model = tiny("gpt_oss")
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    nn.convert(model).save_pretrained(tmp_path)
    assert settings_in(tmp_path) == model.config.quantization_config
    key = "model.layers.0.self_attn.q_proj.weight"
    assert model.state_dict()[key].dtype == FP8
    assert torch.equal(stored(tmp_path)[key], values_of(model)[key])


@pytest.mark.process
def test_transformers_may_be_imported_after_gemmsmith(tmp_path):
    program = """if True:
        import sys
        from gemmsmith import nn
        assert "transformers" not in sys.modules
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(vocab_size=8, hidden_size=128, intermediate_size=128, num_hidden_layers=1)
        model = LlamaForCausalLM(LlamaConfig(**sizes))
        nn.convert(model.model.layers)
        model.save_pretrained(sys.argv[1])
    """
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert settings_in(tmp_path)["quant_method"] == "fp8"
