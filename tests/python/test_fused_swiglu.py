"""An expert layer's first GEMM with SwiGLU as its epilogue is checked, logged and planned like any other GEMM."""

import os
import re

import pytest
import torch

from gemmsmith._ffi import tuning
from support.moe import Layer
from support.processes import in_new_process

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]


def fused_layer():
    """It has enough rows for the planner to fuse."""
    return Layer.make("cuda", tokens=4099, top_k=4, experts=6, hidden=1024, intermediate=1024)


def fused_plans(call):
    plans = [plan for plan in tuning.candidates(call) if "swiglu" in plan.kernel_name]
    assert plans
    return plans


def run_both_row_orders():
    layer = fused_layer()
    layer.topk_idx[layer.topk_idx == 2] = -1  # an expert without rows
    fused_plans(layer.run)
    layer.check(layer.run())
    options = {"activation_clamp": 2.1, "ue8m0": True}
    result = layer.run_local(**options)
    layer.check(result, clamp=2.1, ue8m0=True)
    assert torch.equal(result, layer.run_local(w_gate_up=layer.interleaved_gate_up(), interleaved=True, **options))


@pytest.mark.process
@pytest.mark.parametrize("level", [1, 2])
def test_check_mode_passes_right_results(level):
    in_new_process(run_both_row_orders, environment={"GEMMSMITH_CHECK": level})


def log_two_calls(path):
    layer = fused_layer()
    chosen = fused_plans(layer.run)[0]
    with path.open("w") as log:
        os.dup2(log.fileno(), 2)
    layer.run()
    layer.run()
    return chosen.kernel_name


@pytest.mark.process
def test_the_log_shows_the_fused_gemm_once_and_then_the_down_gemm(tmp_path):
    kernel_name = in_new_process(log_two_calls, tmp_path / "log", environment={"GEMMSMITH_LOG": 1})
    _, gate_up, down = re.split(r"^gemmsmith: moe ", (tmp_path / "log").read_text(), flags=re.MULTILINE)
    assert kernel_name in gate_up
    assert "swiglu" not in down


@pytest.mark.parametrize("interleaved", [False, True])
def test_each_fused_plan_is_right_when_forced(interleaved):
    layer = fused_layer()
    options = {"w_gate_up": layer.interleaved_gate_up(), "interleaved": True} if interleaved else {}

    def call():
        return layer.run_local(**options)

    for plan in fused_plans(call):
        assert tuning.candidates(call, plan.fields)[0].fields == plan.fields
        with tuning.forced(plan.fields):  # it runs the down GEMM too
            result = call()
        layer.check(result)
