"""Reading the linear layers of checkpoints, sound and damaged."""

import json
import math
import pickle

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
from safetensors.torch import save_file

import gemmsmith
from gemmsmith.cli.checkpoint import Checkpoint
from gemmsmith.cli.layers import distinct_layers, left_out, load_weight
from gemmsmith.cli.terminal import CommandError
from support.published import LAYOUTS, as_bytes, quantized

CPU = torch.device("cpu")
INDEX = "model.safetensors.index.json"


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(math.prod(shape))).to(dtype)


def decoder_block(number):
    sizes = {"attn.q_proj": (64, 64), "attn.o_proj": (64, 64), "mlp.up_proj": (200, 64), "mlp.down_proj": (64, 200)}
    tensors = {f"layers.{number}.{name}.weight": randn(*size) for name, size in sizes.items()}
    return {**tensors, f"layers.{number}.norm.weight": randn(64)}


def save(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return Checkpoint(str(folder))


def save_shards(folder, shards):
    weight_map = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / f"part-{number}.safetensors")
        weight_map.update(dict.fromkeys(tensors, f"part-{number}.safetensors"))
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def only_weight(checkpoint):
    (layer,) = distinct_layers(checkpoint)
    return load_weight(checkpoint, layer, CPU)


def sizes_in(checkpoint):
    return [(layer.n, layer.k) for layer in distinct_layers(checkpoint)]


def assert_same_pair(got, want):
    assert torch.equal(got[0].view(torch.uint8), want[0].view(torch.uint8))
    assert torch.equal(got[1], want[1])


def test_each_size_appears_once_under_its_first_layer(tmp_path):
    layers = distinct_layers(save(tmp_path, {**decoder_block(10), **decoder_block(2)}))
    assert [(layer.title, layer.n, layer.k) for layer in layers] == [
        ("layers.2.attn.o_proj, and q_proj", 64, 64),
        ("layers.2.mlp.down_proj", 64, 200),
        ("layers.2.mlp.up_proj", 200, 64),
    ]


@pytest.mark.parametrize("tied", [False, True])
def test_the_token_table_counts_only_as_a_tied_output_layer(tmp_path, tied):
    tensors = {"embed_tokens.weight": randn(999, 64), "position_embeddings.weight": randn(50, 64), **decoder_block(0)}
    checkpoint = save(tmp_path, tensors, tie_word_embeddings=tied)
    sizes = sizes_in(checkpoint)
    assert set(left_out(checkpoint)) == {"position_embeddings.weight", *([] if tied else ["embed_tokens.weight"])}
    assert ((999, 64) in sizes) == tied
    assert (50, 64) not in sizes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_plain_weights_are_quantised(tmp_path, dtype):
    weight = randn(130, 200, dtype=dtype)
    assert_same_pair(only_weight(save(tmp_path, {"fc.weight": weight})), gemmsmith.quantize(weight, (128, 128)))


def test_gpt2_stores_its_weights_transposed(tmp_path):
    weight = randn(300, 140)
    checkpoint = save(tmp_path, {"h.0.mlp.c_fc.weight": weight.T.contiguous()}, model_type="gpt2")
    assert sizes_in(checkpoint) == [(300, 140)]
    assert_same_pair(only_weight(checkpoint), gemmsmith.quantize(weight, (128, 128)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("weight_scale_inv", torch.float32), ("weight_scale_inv", torch.bfloat16), ("scale", torch.float8_e8m0fnu)],
)
def test_fp8_blocks_keep_their_bits_with_scales_in_another_shard(tmp_path, name, dtype):
    data, scales = gemmsmith.quantize(randn(130, 300), (128, 128), ue8m0=True)
    save_shards(tmp_path, [{"fc.weight": data}, {f"fc.{name}": scales.to(dtype)}])
    assert_same_pair(only_weight(Checkpoint(str(tmp_path))), (data, scales))


@pytest.mark.parametrize("scale_shape", [(), (130, 1)])
def test_fp8_scaled_by_tensor_or_row_is_quantised_again(tmp_path, scale_shape):
    data, scales = randn(130, 300, dtype=torch.float8_e4m3fn), randn(*scale_shape, dtype=torch.float32).abs()
    got = only_weight(save(tmp_path, {"fc.weight": data, "fc.weight_scale": scales}))
    assert_same_pair(got, gemmsmith.quantize(data.float() * scales, (128, 128)))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_run_as_their_first(tmp_path, transposed):
    stacks = {"mlp.experts.down_proj": randn(3, 140, 72), "mlp.experts.gate_up_proj": randn(3, 144, 140)}
    stored = {name: stack.mT.contiguous() if transposed else stack for name, stack in stacks.items()}
    checkpoint = save(tmp_path, {**stored, "mixer.conv1d.weight": randn(8, 1, 4)})
    for layer, (name, stack) in zip(distinct_layers(checkpoint), stacks.items(), strict=True):
        assert (layer.title, layer.n, layer.k) == (f"{name} (1 of 3 experts)", *stack.shape[1:])
        assert_same_pair(load_weight(checkpoint, layer, CPU), gemmsmith.quantize(stack[0], (128, 128)))


def test_stacked_fp8_experts_keep_their_bits(tmp_path):
    data, scales = gemmsmith.quantize(randn(2, 130, 300), (128, 128))
    checkpoint = save(tmp_path, {"experts.down_proj": data, "experts.down_proj_scale_inv": scales})
    assert_same_pair(only_weight(checkpoint), (data[0], scales[0]))


FP8 = randn(130, 300, dtype=torch.float8_e4m3fn)
STACK = {"experts.down_proj": randn(4, 130, 300, dtype=torch.float8_e4m3fn)}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"fc.weight": FP8}, "fc.weight_scale_inv is missing"),
        ({"fc.weight": FP8, "fc.weight_scale_inv": torch.ones(3, 2)}, r"shape \[3, 2\].* needs \[2, 3\]"),
        ({"fc.weight": FP8, "fc.weight_scale_inv": torch.full((2, 3), math.inf)}, "holds inf"),
        (STACK, "down_proj_scale_inv is missing"),
        ({**STACK, "experts.down_proj_scale_inv": torch.ones(4, 3, 2)}, r"shape \[4, 3, 2\].* needs \[4, 2, 3\]"),
        ({**STACK, "experts.down_proj_scale_inv": torch.ones(2, 3)}, r"shape \[2, 3\].* needs \[4, 2, 3\]"),
        ({"fc.weight": torch.full((4, 4), math.nan)}, "NaN or infinity"),
    ],
)
def test_unusable_weights_name_their_file(tmp_path, tensors, message):
    with pytest.raises(CommandError, match=f"model.safetensors.*{message}"):
        only_weight(save(tmp_path, tensors))


def test_a_layer_that_would_not_be_timed_needs_its_scales_too(tmp_path):
    tensors = {"0.fc.weight": FP8, "0.fc.weight_scale_inv": torch.ones(2, 3), "1.fc.weight": FP8.clone()}
    with pytest.raises(CommandError, match=r"1\.fc\.weight_scale_inv is missing"):
        distinct_layers(save(tmp_path, tensors))


def test_a_model_with_no_linear_layer_is_refused(tmp_path):
    with pytest.raises(CommandError, match=r"(?s)no linear layer.*conv.weight: not a linear"):
        distinct_layers(save(tmp_path, {"conv.weight": randn(8, 1, 4), "a.weight": randn(0, 4)}))


def test_a_format_that_we_lack_is_refused_by_name(tmp_path):
    with pytest.raises(CommandError, match=r"model.safetensors: fc.qweight .* INT4"):
        save(tmp_path, {"fc.qweight": torch.ones(8, 8, dtype=torch.int32), **decoder_block(0)})
    with pytest.raises(CommandError, match=r"config.json: .* NVFP4"):
        save(tmp_path, decoder_block(0), quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_published_layout_runs_with_its_values(tmp_path, layout):
    tensors, values = LAYOUTS[layout].tensors((256, 384), "fc.")
    checkpoint = save(tmp_path, tensors, quantization_config=LAYOUTS[layout].settings)
    found = gemmsmith.dequantize(only_weight(checkpoint), (128, 128))
    is_in_blocks = LAYOUTS[layout].block == (128, 128)
    assert (found - values).norm() <= (0 if is_in_blocks else 0.04) * values.norm()
    assert ("quantised again" in distinct_layers(checkpoint)[0].title) != is_in_blocks
    assert not left_out(checkpoint)


def test_the_experts_of_gpt_oss_are_read(tmp_path):
    data, scales, values = quantized((3, 144, 96), (1, 32), fp4=True)
    tensors = {"blocks": data.unflatten(-1, (-1, 16)), "scales": as_bytes(scales), "bias": randn(3, 144)}
    checkpoint = save(tmp_path, {f"experts.gate_up_proj_{name}": tensor for name, tensor in tensors.items()})
    assert_same_pair(only_weight(checkpoint), gemmsmith.quantize(values[0] + 0, (128, 128)))


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-10],
    "huge header": lambda content: b"\xff" * 8 + content[8:],
    "not text": lambda content: content[:10] + b"\xff\xfe" + content[12:],
    "a list": lambda content: b"[]",
    "deeply nested": lambda content: b"[" * 100_000,
    "a Git LFS pointer": lambda content: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("name", ["config.json", INDEX, "part-1.safetensors"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    save_shards(tmp_path, [decoder_block(0), decoder_block(1)])
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / name).write_bytes(DAMAGE[damage]((tmp_path / name).read_bytes()))
    with pytest.raises(CommandError, match=name):
        Checkpoint(str(tmp_path))


def test_a_missing_shard_is_named(tmp_path):
    save_shards(tmp_path, [decoder_block(0), decoder_block(1)])
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(CommandError, match=r"part-1\.safetensors cannot be read"):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize("shard", ["../part-0.safetensors", "/part-0.safetensors", "", "a\0b", 3, None])
def test_an_index_names_only_files_beside_it(tmp_path, shard):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"fc.weight": shard}}))
    with pytest.raises(CommandError, match=f"{INDEX} is damaged"):
        Checkpoint(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_windows_saved_is_read(tmp_path, encoding):
    save_shards(tmp_path, [decoder_block(0)])
    (tmp_path / INDEX).write_text((tmp_path / INDEX).read_text() + "\r\n", encoding)
    assert sizes_in(Checkpoint(str(tmp_path))) == [(64, 64), (64, 200), (200, 64)]


class MakesAFolderWhenUnpickled:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return self.folder.mkdir, ()


@pytest.mark.parametrize("given", ["", "pytorch_model.bin"])
def test_pickles_are_never_loaded(tmp_path, given):
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolderWhenUnpickled(tmp_path / "ran")))
    with pytest.raises(CommandError, match="safetensors"):
        Checkpoint(str(tmp_path / given))
    assert not (tmp_path / "ran").exists()


def test_a_missing_folder_is_not_taken_for_a_hub_name(tmp_path):
    with pytest.raises(CommandError, match="no such folder"):
        Checkpoint(str(tmp_path / "absent"))


def test_the_hub_is_asked_only_for_the_shards_that_matter(tmp_path, monkeypatch):
    save_shards(tmp_path, [decoder_block(0), decoder_block(1), {"lm_head.weight": randn(999, 64)}])
    fetched = []

    def download(model, name):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError(name)
        fetched.append(name)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert sizes_in(Checkpoint("owner/model")) == [(64, 64), (64, 200), (200, 64), (999, 64)]
    assert fetched == [INDEX, "part-0.safetensors", "part-2.safetensors"]


@pytest.mark.parametrize("error", [LocalEntryNotFoundError("no route"), OSError("no route")])
def test_a_hub_failure_is_one_message(monkeypatch, error):
    def download(model, name):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(CommandError, match=r"owner/model is not a folder, .*: no route"):
        Checkpoint("owner/model")
