"""The Python examples run to their end, on inputs that are small enough for a CPU."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def output_of(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        assert not runpy.run_path(str(EXAMPLES / script))["main"]()
        return capsys.readouterr().out

    return output_of


def save_a_chat_model(folder):
    transformers = pytest.importorskip("transformers", minversion="5")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "of": 2, "Light": 3}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=4, **sizes)).save_pretrained(folder)


def test_chat_reads_a_model_as_an_editor_saved_it(run, tmp_path):
    folder = tmp_path / "my model"
    save_a_chat_model(folder)
    config = folder / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")
    output = run("chat.py", "--model", folder, "--device", "cpu", "--tokens", 2)
    assert "Layers converted to FP8: 7." in output
    assert re.search(r"Perplexity on \d+ tokens", output)


def test_train_compares_and_plots_both_runs(run, tmp_path):
    output = run("train.py", "--steps", 1, "--batch", 1, "--plot", tmp_path / "losses.svg")
    assert re.search(r"FP8 ends [+-]\d\.\d\d% from BF16", output)
    assert "FP8" in (tmp_path / "losses.svg").read_text()


def test_lora_trains_adapters_above_and_below_frozen_experts(run):
    output = run("lora.py", "--steps", 3)
    first, last = map(float, re.search(r"Loss (\S+) at first, and (\S+) after 3 steps", output).groups())
    assert "Layers converted to FP8: 10." in output
    assert last < first
