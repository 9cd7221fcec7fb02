"""`gemmsmith convert`: transformers and gemmsmith read what it writes alike, and a failure leaves nothing behind."""

import errno
import json
import re
import resource
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch

from gemmsmith import nn
from gemmsmith.cli import main

transformers = pytest.importorskip("transformers", minversion="5.17")

from gemmsmith.cli import convert as command  # noqa: E402
from support.families import tiny  # noqa: E402
from support.published import FP8, tensors_in, write  # noqa: E402
from support.reloading import TOKENS, error, load, logits, misread  # noqa: E402


@pytest.fixture
def convert(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["convert", *map(str, arguments)])
        printed = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=printed.out, err=printed.err)

    return run


@pytest.fixture
def source(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "my model", max_shard_size="300KB")
    return tmp_path / "my model"


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(("family", "is_stacked"), [("qwen3_moe", True), ("mixtral", False)])
def test_blocks_are_what_convert_makes_and_transformers_reads_them(convert, tmp_path, monkeypatch, family, is_stacked):
    model, folder = tiny(family), tmp_path / "new" / "fp8"
    model.save_pretrained(tmp_path / "bf16", save_original_format=not is_stacked)
    monkeypatch.setattr(command, "SHARD_BYTES", 200_000)
    assert convert(tmp_path / "bf16", folder).status == 0
    assert len(list(folder.glob("model-0*-of-0*.safetensors"))) > 1
    assert settings_in(folder)["weight_block_size"] == [128, 128]

    ours = nn.from_pretrained(folder)
    assert [name for name in ours.conversion_report.converted if name.endswith(".experts")]
    assert not misread(ours, nn.convert(model))
    for as_on_gpu in (False, True):
        assert not misread(load(folder, as_on_gpu=as_on_gpu), ours)


def test_layers_that_vllm_joins_stay_alike(convert, tmp_path):
    tiny("llama", num_key_value_heads=1, intermediate_size=1024).save_pretrained(tmp_path / "bf16")
    result = convert(tmp_path / "bf16", tmp_path / "fp8")
    assert "q_proj (2): vLLM joins it with k_proj" in result.out
    in_fp8 = {key.split(".")[-2] for key, tensor in tensors_in(tmp_path / "fp8").items() if tensor.dtype == FP8}
    assert in_fp8 == {"o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "sizes", "weight_format", "limit"),
    [
        ("llama", {"hidden_size": 192}, "fp8", 0.08),
        ("qwen3_moe", {"hidden_size": 192}, "fp8", 0.08),
        ("llama4_text", {}, "fp8", 0.08),
        ("qwen3_moe", {}, "mxfp4", 0.3),
    ],
)
@torch.no_grad()
def test_other_sizes_and_mxfp4_are_read_with_compressed_tensors(convert, tmp_path, family, sizes, weight_format, limit):
    model = tiny(family, **sizes)
    model.save_pretrained(tmp_path / "bf16")
    assert convert(tmp_path / "bf16", tmp_path / "out", "--format", weight_format).status == 0
    assert settings_in(tmp_path / "out")["quant_method"] == "compressed-tensors"
    ours = nn.from_pretrained(tmp_path / "out")
    assert ours.conversion_report.converted == nn.convert(tiny(family, **sizes)).conversion_report.converted
    assert error(logits(ours), logits(model)) < limit

    pytest.importorskip("compressed_tensors")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert error(theirs(TOKENS).logits.float(), logits(ours)) < 0.08


def test_gpt_oss_gets_its_own_mxfp4(convert, tmp_path):
    model = tiny("gpt_oss")
    model.save_pretrained(tmp_path / "bf16")
    assert convert(tmp_path / "bf16", tmp_path / "out", "--format", "mxfp4").status == 0
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "device_map": "cpu"}
    loaded = nn.from_pretrained(tmp_path / "out"), type(model).from_pretrained(tmp_path / "out", **options), model
    ours, theirs, original = (each.model.layers[1].mlp.experts.gate_up_proj for each in loaded)
    assert torch.equal(ours.mT, theirs)
    assert 0 < error(theirs, original) < 0.15


def test_the_other_files_come_along_and_the_check_prints_both_perplexities(convert, source, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "of": 2, "Light": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(source)
    for name in ("LICENSE", "pytorch_model.bin", ".hidden"):
        (source / name).write_text(name)
    config = source / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "text").write_text("the Light\r\nof the Light " * 4, encoding="utf-16")

    result = convert(source, tmp_path / "fp8", "--check", tmp_path / "text")
    before, after = map(float, re.search(r"on 20 tokens: ([\d.]+) before, ([\d.]+) after", result.out).groups())
    tokens = torch.tensor([[1, 3, 2, 1, 3] * 4])
    assert before == pytest.approx(tiny("llama")(tokens, labels=tokens).loss.exp().item(), rel=1e-3)
    assert 0 < abs(after / before - 1) < 0.03
    files = {file.name: file.stat().st_mode for file in (tmp_path / "fp8").iterdir()}
    configs = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    assert files.keys() == {"LICENSE", "model.safetensors", *configs}
    assert len(set(files.values())) == 1


def lose_a_shard(source):
    sorted(source.glob("*.safetensors"))[-1].unlink()


def spoil_a_weight(source):
    tensors = tensors_in(source)
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] = torch.nan
    write(source, tensors, json.loads((source / "config.json").read_text()))


def lose_a_shard_and_the_index(source):
    lose_a_shard(source)
    (source / "model.safetensors.index.json").unlink()


def name_other_weights(source):
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"transformers_weights": "ema.safetensors"}))


def quantize_it(source):
    model = nn.from_pretrained(source)
    shutil.rmtree(source)
    model.save_pretrained(source)


def make_it_gpt2(source):
    shutil.rmtree(source)
    config = transformers.GPT2Config(n_layer=1, n_embd=128, n_head=2, vocab_size=64, n_positions=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(source)


def ask_for_its_own_code(source):
    (source / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (source / "own.py").write_text(f"open({str(source.parent / 'new')!r}, 'w')")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lose_a_shard, r"safetensors cannot be read: it is missing.* places \S+weight there"),
        (spoil_a_weight, r"safetensors is damaged: model.layers.1.mlp.up_proj.weight holds NaN"),
        (lose_a_shard_and_the_index, r"no file has \S+weight, which a LlamaForCausalLM needs"),
        (name_other_weights, "has its weights in ema.safetensors"),
        (quantize_it, "quantised already"),
        (make_it_gpt2, r"(?s)no layer that can be converted.*c_attn: .*nn\.from_pretrained"),
        (ask_for_its_own_code, "--trust-remote-code"),
        (lambda source: (source / "config.json").unlink(), "config.json"),
    ],
)
def test_a_bad_model_leaves_no_folder(convert, source, tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(command, "SHARD_BYTES", 100_000)
    damage(source)
    result = convert(source, tmp_path / "new" / "fp8")
    assert result.status == 1
    assert re.search(message, result.err), result.err
    assert not (tmp_path / "new").exists()


def test_a_full_disk_names_the_file_and_a_tensor(convert, source, tmp_path, monkeypatch):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = convert(source, tmp_path / "fp8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert re.search(rf"safetensors, with the tensors from \S+weight on, cannot be written.*{errno.EFBIG}", result.err)
    assert not (tmp_path / "fp8").exists()

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "needs at least" in convert(source, tmp_path / "fp8").err


def test_an_interrupt_while_the_files_move_out_leaves_nothing(convert, source, tmp_path, monkeypatch):
    rename = type(tmp_path).rename

    def interrupted(path, target):
        if target.name == "config.json":
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(type(tmp_path), "rename", interrupted)
    assert convert(source, tmp_path / "fp8").status != 0
    assert not (tmp_path / "fp8").exists()


def test_an_index_that_would_stop_the_check_is_refused_first(convert, source, tmp_path):
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text(), "utf-8-sig")
    assert "byte order mark" in convert(source, tmp_path / "fp8", "--check", source / "config.json").err
    assert convert(source, tmp_path / "fp8").status == 0


def test_only_an_empty_folder_or_a_killed_runs_is_written_to(convert, source, tmp_path):
    before = sorted(source.iterdir())
    assert "is not empty" in convert(source, source).err
    assert "both MODEL and FOLDER" in convert(tmp_path / "name", tmp_path / "name").err
    assert "cannot be made" in convert(source, source / "config.json").err
    assert "cannot be read" in convert(source, tmp_path / "fp8", "--check", tmp_path / "absent").err
    assert sorted(source.iterdir()) == before

    (tmp_path / "fp8" / ".gemmsmith-partial").mkdir(parents=True)
    (tmp_path / "fp8" / ".gemmsmith-partial" / "part-9.safetensors").touch()
    assert convert(source, tmp_path / "fp8").status == 0
    assert len(list((tmp_path / "fp8").iterdir())) == 3
