"""nn.from_pretrained and nn.load_checkpoint, on whole checkpoints as they are published."""

import json
import weakref
from unittest import mock

import pytest
import torch

from gemmsmith import nn
from gemmsmith._ops.split_mlp import split_mlp
from gemmsmith.nn._files import Shards

transformers = pytest.importorskip("transformers", minversion="5.17")

from support.families import tiny  # noqa: E402
from support.published import FP8, LAYOUTS, as_bytes, publish, quantized, tensors_in, write  # noqa: E402
from support.reloading import TOKENS, error, load, misread  # noqa: E402

UP = "model.layers.0.mlp.up_proj"
ONE_LAYER = {"num_hidden_layers": 1}


def everywhere(layout):
    return lambda key: None if any(part in key for part in ("embed", "head", "gate.weight")) else LAYOUTS[layout]


def plain(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits.float().cpu()


def bits(model):
    entries = model.state_dict().items()
    return {key: tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes() for key, tensor in entries}


def assert_same_values(model, exact):
    """Random scales make it impossible to quantise these values again without a loss."""
    for name, parameter in exact.named_parameters():
        layer, _, short = name.rpartition(".")
        module = model.get_submodule(layer)
        found = getattr(module, short).clone().cpu()
        assert torch.equal(
            found.mT if getattr(module, "_is_transposed", False) and found.dim() == 3 else found, parameter
        ), name
    assert error(logits(model), logits(exact)) < 0.1


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    tensors = tensors_in(folder).items()
    stored = {key: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes()) for key, t in tensors}
    return stored, config_in(folder).get("quantization_config")


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "gpt2", "hrm_text"])
def test_an_unquantised_checkpoint_becomes_what_convert_makes_of_it(device, tmp_path, family):
    tiny(family).save_pretrained(tmp_path, max_shard_size="300KB")
    model, converted = nn.from_pretrained(tmp_path, device_map=device), nn.convert(plain(tmp_path, device_map=device))
    assert type(model) is type(converted)
    assert model.conversion_report == converted.conversion_report
    assert bits(model) == bits(converted)
    assert torch.equal(logits(model), logits(converted))
    torch.save(model, tmp_path / "whole.pt")
    assert torch.equal(logits(torch.load(tmp_path / "whole.pt", weights_only=False)), logits(model))


def test_only_one_unquantised_weight_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny("llama").save_pretrained(tmp_path)
    load, seen = Shards.load, []

    def watched(*arguments):
        assert not any(tensor() is not None for tensor in seen)
        tensors = load(*arguments)
        seen.extend(weakref.ref(tensor) for key, tensor in tensors.items() if "lm_head" not in key)
        return tensors

    monkeypatch.setattr(Shards, "load", watched)
    assert len(nn.from_pretrained(tmp_path).conversion_report.converted) == len(seen) == 14


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_keeps_its_values(device, tmp_path, layout):
    """The experts are stored one by one, and a gate ends inside a block of 128 rows."""
    source = tiny("qwen3_moe", hidden_size=256, moe_intermediate_size=192, **ONE_LAYER)
    folder = publish(source, tmp_path, everywhere(layout), LAYOUTS[layout].settings)
    exact = plain(tmp_path / "plain")
    model, info = nn.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert len(model.conversion_report.converted) == 5
    assert_same_values(model, exact)

    nn.load_checkpoint(nn.convert(source), tensors_in(folder))
    assert_same_values(source, exact)
    if layout.startswith(("ModelOpt", "MXFP8")):  # transformers has no reader for that quant_method
        with pytest.raises(RuntimeError, match=r"^save_pretrained: .* was loaded quantised.*dequantize=True"):
            model.save_pretrained(tmp_path / "again")
        assert not (tmp_path / "again").exists()
    else:
        model.save_pretrained(tmp_path / "again")
        model.config.save_pretrained(tmp_path / "again")
        assert contents(tmp_path / "again") == contents(folder)
    model.save_pretrained(tmp_path / "values", dequantize=True)
    assert_same_values(load(tmp_path / "values", as_on_gpu=False), exact)


def test_a_new_head_and_a_changed_weight_are_saved_in_the_published_form(tmp_path):
    layout = "compressed channels"
    folder = publish(tiny("llama", **ONE_LAYER), tmp_path, everywhere(layout), LAYOUTS[layout].settings)
    model = nn.from_pretrained(folder, model_class=transformers.AutoModelForSequenceClassification)
    model.get_submodule(UP).weight.mul_(1.3)
    model.save_pretrained(tmp_path / "again")
    assert "score" in config_in(tmp_path / "again")["quantization_config"]["ignore"]
    again = nn.from_pretrained(tmp_path / "again")
    assert torch.equal(again.score.weight, model.score.weight)
    assert torch.equal(again.get_submodule(UP).weight.dequantize(), model.get_submodule(UP).weight.dequantize())

    model.get_submodule(UP).unfreeze(torch.bfloat16)
    model.save_pretrained(tmp_path / "unfrozen")
    assert UP in config_in(tmp_path / "unfrozen")["quantization_config"]["ignore"]
    assert bits(nn.from_pretrained(tmp_path / "unfrozen")) == bits(model)


def test_mlps_are_fused(tmp_path):
    tiny("llama", **ONE_LAYER).save_pretrained(tmp_path)
    model = nn.from_pretrained(tmp_path)
    with mock.patch("gemmsmith.nn._mlp.split_mlp", wraps=split_mlp) as fused:
        logits(model)
    assert fused.call_count == 1


@pytest.mark.parametrize("layout", ["Qwen", "32x32", "Ministral"])
def test_experts_in_whole_blocks_keep_the_shape_of_their_scales(tmp_path, layout):
    source = tiny("mixtral", hidden_size=256, **ONE_LAYER)
    experts = nn.from_pretrained(publish(source, tmp_path, everywhere(layout), None)).model.layers[0].mlp.experts
    shapes = {"Qwen": [(2, 4, 2), (2, 2, 2)], "32x32": [(2, 16, 8), (2, 8, 8)], "Ministral": [(2, 512, 1), (2, 1, 1)]}
    assert [experts.gate_up_proj_scale_inv.shape, experts.down_proj_scale_inv.shape] == shapes[layout]


def test_deepseek_v4_mixes_formats_under_its_own_names(device, tmp_path):
    def layout_for(key):
        if ".experts." in key:
            return LAYOUTS["DeepSeek FP4"]
        return LAYOUTS["32x32"] if any(part in key for part in ("wq_", "wo_", "shared")) else None

    source = tiny("deepseek_v4")
    folder = publish(source, tmp_path, layout_for, LAYOUTS["DeepSeek FP4"].settings)
    exact = plain(tmp_path / "plain", dtype=torch.float32)  # transformers 5.17 cannot run this family in BF16
    model = nn.from_pretrained(folder, device_map=device, dtype=torch.float32)
    assert model.model.layers[0].mlp.experts.down_proj.pair[0].dtype == torch.uint8
    assert "unquantised" in model.conversion_report.left_alone["model.layers.0.self_attn.kv_proj"]
    assert_same_values(model, exact)
    model.save_pretrained(tmp_path / "again")
    (again, settings), (before, _) = contents(tmp_path / "again"), contents(folder)
    changed = {key.split(".")[-2] for key in before if before[key][0].itemsize == 1 and again.get(key) != before[key]}
    assert changed == {"wo_a"}  # no layer of ours holds it
    assert "model.layers.0.self_attn.o_a_proj" in settings["modules_to_not_convert"]
    assert_same_values(nn.from_pretrained(tmp_path / "again", dtype=torch.float32), exact)
    nn.load_checkpoint(model, tensors_in(folder))
    assert_same_values(model, exact)


@pytest.mark.parametrize(
    ("family", "kind", "transposed"),
    [
        ("gpt_oss", transformers.AutoModelForCausalLM, False),
        ("qwen3_vl_moe", transformers.AutoModelForImageTextToText, True),
        ("granitemoe", transformers.AutoModelForCausalLM, False),
    ],
)
def test_stacked_experts(device, tmp_path, family, kind, transposed):
    source = tiny(family, kind)
    source.save_pretrained(tmp_path / "plain")
    values = tensors_in(tmp_path / "plain")
    tensors = dict(values)
    for key, stack in values.items():
        if stack.dim() == 3 and family == "gpt_oss":
            data, scales, exact = quantized(stack.mT.shape, (1, 32), fp4=True)
            tensors |= {f"{key}_blocks": data.unflatten(-1, (-1, 16)), f"{key}_scales": as_bytes(scales)}
            values[key] = exact.mT.bfloat16()
            del tensors[key]
        elif stack.dim() == 3:
            data, scales, exact = quantized(stack.shape, (128, 128))
            turns = transposed and stack.shape[1] != stack.shape[2]
            tensors[key], tensors[f"{key}_scale_inv"] = (data.mT, scales.mT) if turns else (data, scales)
            values[key] = exact.bfloat16()
    config = config_in(tmp_path / "plain")
    exact = kind.from_pretrained(write(tmp_path / "plain", values, config))
    settings = {"quant_method": "mxfp4"} if family == "gpt_oss" else LAYOUTS["Qwen"].settings
    model = nn.from_pretrained(write(tmp_path / "quantized", tensors, config, settings), device_map=device)
    assert [name.rpartition(".")[2] for name in model.conversion_report.converted] == ["experts"] * 2
    assert_same_values(model, exact)
    nn.load_checkpoint(model, tensors)
    assert_same_values(model, exact)
    model.save_pretrained(tmp_path / "again")
    assert bits(nn.from_pretrained(tmp_path / "again")) == bits(model)
    if family == "gpt_oss":
        assert contents(tmp_path / "again") == contents(tmp_path / "quantized")
    elif family == "qwen3_vl_moe":
        assert not misread(load(tmp_path / "again", kind, as_on_gpu=True), model)


@pytest.mark.parametrize("layout", ["Qwen", "compressed MXFP4"])
def test_a_fused_weight_is_split_with_its_scales(tmp_path, layout):
    source = tiny("hrm_text", intermediate_size=192)
    model = nn.from_pretrained(publish(source, tmp_path, everywhere(layout), None))
    assert [name for name in model.conversion_report.converted if name.endswith("up_proj")]
    assert_same_values(model, plain(tmp_path / "plain"))


def test_what_no_layer_can_hold_is_dequantised(tmp_path):
    def layout_for(key):
        return None if "experts.0" in key or "lm_head" in key else LAYOUTS["Qwen"]

    model = nn.from_pretrained(publish(tiny("qwen3_moe", **ONE_LAYER), tmp_path, layout_for, None), skip=["*.q_proj"])
    assert [name.rpartition(".")[2] for name in model.conversion_report.converted] == ["k_proj", "v_proj", "o_proj"]
    assert_same_values(model, plain(tmp_path / "plain"))


@pytest.mark.parametrize("family", ["mixtral", "gpt2", "gpt_oss"])
def test_load_checkpoint_takes_what_save_pretrained_wrote(tmp_path, family):
    source = nn.convert(tiny(family, initializer_range=0.05))
    source.save_pretrained(tmp_path)
    model = nn.convert(tiny(family))
    nn.load_checkpoint(model, tensors_in(tmp_path))
    assert error(logits(model), logits(source)) < (1e-9 if family == "mixtral" else 0.05)


def test_options(tmp_path):
    folder = publish(tiny("qwen3_moe", **ONE_LAYER), tmp_path, everywhere("Qwen"), LAYOUTS["Qwen"].settings)
    model = nn.from_pretrained(folder, output_layer=True, dtype=torch.float16, attn_implementation="eager")
    assert model.lm_head.frozen
    assert (model.lm_head.weight.dtype, model.config._attn_implementation) == (torch.float16, "eager")

    classifier = nn.from_pretrained(folder, model_class=transformers.AutoModelForSequenceClassification, num_labels=3)
    assert classifier.score.weight.shape == (3, 128)
    assert "no weight" in classifier.conversion_report.left_alone["score"]

    trainable = nn.from_pretrained(folder, trainable=True)
    assert not trainable.model.layers[0].self_attn.q_proj.frozen
    assert_same_values(trainable, plain(tmp_path / "plain"))

    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places["model.layers"] = "disk"
    offloaded = nn.from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offloaded")
    assert torch.equal(logits(offloaded), logits(nn.from_pretrained(folder)))
    options = {"device_map": places, "offload_folder": tmp_path / "buffers", "offload_buffers": True}
    with pytest.raises(RuntimeError, match="trainable is True, but device_map offloads"):
        nn.from_pretrained(folder, trainable=True, **options)
    with pytest.raises(RuntimeError, match="is quantised and offloaded"):
        nn.from_pretrained(folder, **options).save_pretrained(tmp_path / "again")


def test_layers_that_are_left_alone_get_the_dtype_that_transformers_gives_them(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=16, d_ff=16, num_layers=1)
    transformers.T5EncoderModel(config).save_pretrained(tmp_path)
    block = nn.from_pretrained(tmp_path, dtype=torch.float16).encoder.block[0].layer[1].DenseReluDense
    assert (block.wi.frozen, block.wi.weight.dtype, block.wo.weight.dtype) == (True, torch.float16, torch.float32)


def test_a_tensor_of_the_model_that_is_named_like_a_calibration_is_loaded():
    model = torch.nn.ModuleDict({"base": nn.Linear(8, 8, bias=False)})
    model.base_model_prefix = "base"
    model["base"].register_buffer("output_scale", torch.zeros(1))
    nn.load_checkpoint(model, LAYOUTS["ModelOpt channels"].tensors((8, 8))[0] | {"output_scale": torch.ones(1)})
    assert model["base"].output_scale == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_that_windows_saved_are_read(tmp_path, encoding):
    model = tiny("llama", **ONE_LAYER)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path)
    for file in tmp_path.glob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert nn.from_pretrained(tmp_path).generation_config.max_new_tokens == 7


def ones(*shape, dtype):
    return torch.ones(shape).to(dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale_inv": None}, "weight_scale_inv is missing"),
        ({"weight_scale_inv": torch.ones(1, 2)}, r"weight_scale_inv has shape \[1, 2\].*transposed"),
        ({"weight_scale_inv": torch.full((2, 1), torch.nan)}, "weight_scale_inv holds nan"),
        ({"weight_scale_inv": torch.tensor([[0.0], [-0.5]])}, "weight_scale_inv holds -0.5"),
        ({"weight_scale": torch.ones(2, 1)}, "weight has both"),
        ({"weight": ones(256, 128, dtype=torch.bfloat16)}, "weight is torch.bfloat16"),
        ({"weight": ones(256, 64, dtype=FP8)}, r"weight has shape \[256, 64\].*\[256, 128\]"),
        ({"weight_zero_point": torch.ones(2, 1)}, "weight_zero_point is not zero"),
        ({"weight": ones(256, 128, dtype=torch.float8_e5m2)}, "weight is in .*e5m2"),
        ({"weight": ones(256, 128, dtype=torch.int8)}, "weight is in INT8"),
        (
            {"weight": ones(256, 64, dtype=torch.uint8), "weight_scale_inv": ones(256, 8, dtype=FP8)},
            "weight is in NVFP4",
        ),
        ({"weight": None, "weight_packed": ones(256, 16, dtype=torch.int32)}, "weight_packed is in INT4"),
        ({"weight": None, "qweight": ones(16, 256, dtype=torch.int32)}, "qweight .* INT4"),
    ],
)
def test_a_bad_tensor_is_named_with_its_file(tmp_path, changes, message):
    model = nn.convert(tiny("llama", **ONE_LAYER))
    tensors = model.state_dict() | {f"{UP}.{name}": tensor for name, tensor in changes.items()}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    with pytest.raises(RuntimeError, match=rf"^nn.from_pretrained: .*model.safetensors: .*{UP}.{message}"):
        nn.from_pretrained(write(tmp_path, tensors, model.config.to_dict()))
    before = bits(model)
    with pytest.raises(RuntimeError, match=f"{UP}.{message}"):
        nn.load_checkpoint(model, tensors)
    assert bits(model) == before


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "gptq", "bits": 4}, "INT4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}}},
            "INT4",
        ),
        ({"quant_method": "fp8", "weight_block_size": [96, 96]}, r"\[96, 96\]"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotated"),
        ({"quant_method": "new"}, "'new'"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "malformed"),
    ],
)
def test_a_format_that_we_lack_is_refused_by_name(tmp_path, settings, name):
    write(tmp_path, {"x": torch.ones(1)}, {"model_type": "llama"}, settings)
    with pytest.raises(RuntimeError, match=f"^nn.from_pretrained: .*config.json: .*{name}"):
        nn.from_pretrained(tmp_path)


@pytest.mark.parametrize("lost", ["experts.1.up_proj.", "experts.0.down_proj.", "self_attn.q_proj."])
def test_a_missing_weight_is_named(tmp_path, lost):
    folder = publish(tiny("qwen3_moe", **ONE_LAYER), tmp_path, everywhere("Qwen"), None)
    write(folder, {key: tensor for key, tensor in tensors_in(folder).items() if lost not in key}, config_in(folder))
    with pytest.raises(RuntimeError, match=f"quantized.*{lost}weight"):
        nn.from_pretrained(folder)


def test_a_missing_shard_is_named_with_a_tensor_of_its(tmp_path):
    tiny("llama").save_pretrained(tmp_path, max_shard_size="300KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(RuntimeError, match=rf"{shard.name} cannot be read: it is missing.* model.layers"):
        nn.from_pretrained(tmp_path)


@pytest.mark.parametrize("variant", [None, "bf16"])
def test_a_faulty_index_is_named(tmp_path, variant):
    tiny("llama", **ONE_LAYER).save_pretrained(tmp_path, max_shard_size="200KB", variant=variant)
    (file,) = tmp_path.glob("*.index.*")
    index = json.loads(file.read_text())
    outside = index | {"weight_map": {key: f"../{tmp_path.name}/{shard}" for key, shard in index["weight_map"].items()}}
    for content, message in ((outside, "a file beside it"), ({"weight_map": index["weight_map"]}, "no `metadata`")):
        file.write_text(json.dumps(content))
        with pytest.raises(RuntimeError, match=f"^nn.from_pretrained: .*{file.name} .*{message}"):
            nn.from_pretrained(tmp_path, variant=variant)


def test_a_models_own_code_runs_only_if_asked(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    write(tmp_path, {"x": torch.ones(1)}, config)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="trust_remote_code"):
        nn.from_pretrained(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"name_or_folder": 3}, TypeError, "name_or_folder must be"),
        ({"name_or_folder": "./absent"}, RuntimeError, "absent is not a folder"),
        ({"skip": "head"}, TypeError, "skip must be a list"),
        ({"model_class": "Llama"}, TypeError, "model_class must be"),
        ({"tp_plan": "auto"}, RuntimeError, "tp_plan was given"),
    ],
)
def test_wrong_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=f"^nn.from_pretrained: {message}"):
        nn.from_pretrained(**{"name_or_folder": "."} | arguments)


def test_a_norm_of_the_wrong_size_is_named(tmp_path):
    model = tiny("llama", **ONE_LAYER)
    model.model.norm.weight.data = torch.ones(5)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"model.safetensors: .*model.norm.weight is \[128\]"):
        nn.from_pretrained(tmp_path)


@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.self_attn.q_proj.weight",
        "model.layers.0.input_layernorm.weight",
        "model.layers.0.mlp.gate.weight",
        "model.layers.0.mlp.experts.1.up_proj.weight",
        "lm_head.weight",
    ],
)
def test_an_unquantised_checkpoint_that_lacks_a_tensor_is_refused(tmp_path, key, trainable):
    tiny("qwen3_moe", **ONE_LAYER, tie_word_embeddings=False).save_pretrained(tmp_path)
    tensors, config = tensors_in(tmp_path), json.loads((tmp_path / "config.json").read_text())
    del tensors[key]
    with pytest.raises(RuntimeError, match=f"^nn.from_pretrained: {tmp_path}.*{key}"):
        nn.from_pretrained(write(tmp_path, tensors, config), trainable=trainable)
