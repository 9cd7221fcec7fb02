"""The round trip through save_pretrained, for each causal language model that transformers can build at a tiny size."""

import collections
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

from gemmsmith import nn

transformers = pytest.importorskip("transformers", minversion="5")

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # noqa: E402

from support.families import tiny  # noqa: E402
from support.reloading import error, load, logits, misread  # noqa: E402


def check_round_trip(model, folder):
    """Returns the dtypes in which an FP8 GPU gets the tensors."""
    model.save_pretrained(folder)
    dequantized = load(folder, type(model), as_on_gpu=False)
    assert not misread(dequantized, model), "dequantised"
    in_fp8 = load(folder, type(model), as_on_gpu=True)
    assert not misread(in_fp8, model), "in FP8 layers"
    try:
        expected = logits(dequantized)
    except (RuntimeError, ValueError):  # with only transformers' plain layers, so it needs other sizes or inputs
        pass
    else:
        assert error(logits(in_fp8), expected) < 0.02, "the logits from transformers' FP8 layers"
        assert error(logits(model), expected) < 0.2, "the logits from ours"
    return {parameter.dtype for parameter in in_fp8.parameters()}


def outcome_for(family, folder):
    try:
        model = tiny(family)
    except Exception:
        return "not built"
    if not nn.convert(model).conversion_report.converted:
        return "nothing to convert"
    try:
        return "FP8" if torch.float8_e4m3fn in check_round_trip(model, folder / "converted") else "unquantised"
    except Exception as fault:
        try:
            check_round_trip(tiny(family), folder / "plain")
        except Exception:
            return "fails without gemmsmith"
        return f"wrong: {type(fault).__name__}: {str(fault)[:300]}"


@pytest.mark.timeout(900)
def test_every_family_is_read_back_rightly():
    families = collections.defaultdict(list)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            with tempfile.TemporaryDirectory() as folder:
                families[outcome_for(family, Path(folder))].append(family)
    assert not {outcome: names for outcome, names in families.items() if outcome.startswith("wrong")}
    assert len(families["FP8"]) >= 140, dict(families)
    assert {"llama", "qwen3_moe", "deepseek_v3", "mixtral", "granitemoe", "jamba", "mamba"} <= set(families["FP8"])
