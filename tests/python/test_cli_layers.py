"""`gemmsmith bench` on whole layers, and the sizes that it reads from a model's config."""

import json

import huggingface_hub
import pytest
import torch

import gemmsmith
from gemmsmith._harness import measure
from gemmsmith._harness.layer_cases import WholeLayer
from gemmsmith._harness.shapes import Shape
from gemmsmith.cli import main
from gemmsmith.cli.model_config import ModelConfig

DENSE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 1}


@pytest.fixture
def bench(capsys, monkeypatch, tmp_path):
    """Gives the exit status, and the JSON report or else the error."""
    monkeypatch.setattr(measure, "_bandwidth", lambda device: 1e3)
    monkeypatch.setattr(measure.Ceilings, "peak", lambda self, arithmetic: 1e6)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["bench", *map(str, arguments), "--json", str(tmp_path / "out.json")])
        out, err = capsys.readouterr()
        assert all(len(line) <= 80 for line in out.splitlines() if str(tmp_path) not in line)
        return stop.value.code, err or json.loads((tmp_path / "out.json").read_text())

    return run


def saved(folder, settings, encoding="utf-8"):
    (folder / "config.json").write_text(json.dumps(settings), encoding=encoding)
    return folder


@pytest.mark.parametrize(
    ("arguments", "weights", "slots"),
    [(["linear"], 192 * 128, 3), (["mlp"], 3 * 192 * 128, 3), (["moe", "--groups", 5, "--top-k", 2], 3 * 192 * 128, 6)],
)
def test_each_layer_is_checked_and_timed(bench, monkeypatch, arguments, weights, slots):
    status, report = bench("--shapes", "3x192x128", "--op", *arguments)
    (row,) = report["rows"]
    assert (status, row["operation"], row["flops"]) == (0, arguments[0], 2 * slots * weights)
    assert row["time_us"] > 0
    assert all(baseline["time_us"] > 0 for baseline in row["baselines"].values())

    real = getattr(gemmsmith, arguments[0])
    monkeypatch.setattr(gemmsmith, arguments[0], lambda *given, **options: real(*given, **options) * 1.06)
    status, report = bench("--shapes", "3x192x128", "--op", *arguments)
    assert (status, report["rows"][0]["status"]) == (1, "wrong")


def test_one_token_reads_only_its_experts_and_each_call_reads_others(device):
    """With smaller weights, the limit on the number of copies would leave no room for four turns."""
    case = WholeLayer("moe", Shape(1, 256, 512), experts=8, top_k=2).case(device)
    assert case.bytes == 2 * 3 * 256 * 512 + 4 * 512
    experts = torch.cat([each["topk_idx"] for each in case.copies(case.operands)]).unique()
    assert len(experts) == (8 if device.type == "cuda" else 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_model_needs_only_its_config(bench, tmp_path, encoding):
    settings = DENSE | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}
    status, report = bench(
        "--op", "moe", "--model", saved(tmp_path, {"text_config": settings}, encoding), "--tokens", 1, 9
    )
    assert (status, report["groups"], report["top_k"]) == (0, 4, 2)
    assert [row["shape"] for row in report["rows"]] == ["1x192x128", "9x192x128"]


def test_only_the_config_comes_from_the_hub(bench, monkeypatch, tmp_path):
    asked = []
    file = saved(tmp_path, DENSE | {"hidden_act": "relu2"}) / "config.json"
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or file)
    status, report = bench("--op", "mlp", "--model", "maker/model", "--tokens", 2)
    assert (status, asked) == (0, [("maker/model", "config.json")])
    assert [(row["layer"], row["flops"]) for row in report["rows"]] == [("MLP, relu2", 2 * 2 * 2 * 192 * 128)]


@pytest.mark.parametrize(
    ("family", "function", "expected"),
    [
        (
            "deepseek_v3",
            "linear",
            [
                (2112, 7168),
                (24576, 1536),
                (32768, 512),
                (7168, 16384),
                (36864, 7168),
                (7168, 18432),
                (4096, 7168),
                (7168, 2048),
            ],
        ),
        ("deepseek_v3", "mlp", [(18432, 7168), (2048, 7168)]),
        ("deepseek_v3", "moe", [(2048, 7168, 256, 8, "swiglu")]),
        ("mixtral", "linear", [(6144, 4096), (4096, 4096)]),
        ("mixtral", "moe", [(14336, 4096, 8, 2, "swiglu")]),
        ("gemma2", "mlp", [(9216, 2304, 1, 1, "geglu_tanh")]),
    ],
)
def test_the_sizes_of_transformers_own_configs(tmp_path, family, function, expected):
    from transformers import AutoConfig

    AutoConfig.for_model(family).to_json_file(tmp_path / "settings.json", use_diff=False)
    layers = ModelConfig(str(tmp_path / "settings.json")).layers(function).values()
    found = [(*layer.shape[1:], layer.experts, layer.top_k, layer.gate.activation) for layer in layers]
    assert [sizes[: len(expected[0])] for sizes in found] == expected


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        (DENSE, ["moe"], "has no experts"),
        (DENSE | {"num_experts": 4}, ["mlp"], "no dense MLP"),
        (DENSE | {"num_experts": 4}, ["moe"], "has no num_experts_per_tok"),
        (DENSE | {"num_experts": 4, "num_experts_per_tok": 5}, ["moe"], "Top-k is 5"),
        (DENSE | {"hidden_size": "\x1b[2J"}, ["linear"], "which is no size"),
        (DENSE | {"hidden_size": -1}, ["linear"], "hidden_size is -1"),
        (DENSE | {"hidden_size": 2**30}, ["mlp"], "Choose a smaller shape"),
        (DENSE | {"hidden_act": ["xielu"]}, ["mlp"], "which mlp and moe lack"),
        ([DENSE], ["mlp"], "not a JSON object"),
        (DENSE, ["moe", "--groups", 4], "leave out --groups"),
        (DENSE, ["mlp", "--top-k", 2], "has no top-k"),
    ],
)
def test_a_config_that_does_not_fit_gets_one_message(bench, tmp_path, settings, arguments, message):
    status, error = bench("--model", saved(tmp_path, settings), "--op", *arguments)
    assert status == 1
    assert message in error
    assert "\x1b" not in error


def test_a_missing_or_cut_config_and_a_bad_top_k(bench, tmp_path):
    assert "config.json cannot be read" in bench("--op", "mlp", "--model", tmp_path)[1]
    (tmp_path / "config.json").write_text(json.dumps(DENSE)[:20])
    assert "is not JSON" in bench("--op", "mlp", "--model", tmp_path)[1]
    assert "Top-k is 0" in bench("--op", "moe", "--top-k", 0)[1]
    assert "at most 8192 experts" in bench("--op", "moe", "--groups", 8193, "--shapes", "1x1x1")[1]
