"""gemmsmith.testing."""

import importlib
import json
import os

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gemmsmith import testing
from gemmsmith.testing import calc_diff, numeric
from support.data import FP8, RandomData

bench_module = importlib.import_module("gemmsmith.testing.bench")  # the attribute of that name is the function


class LargestFloat64(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("shape", [(), (1001,), (37, 41), (1, 3, 250), (3, 1000)], ids=str)
def test_calc_diff_follows_its_formula_in_small_pieces(device, shape, monkeypatch):
    monkeypatch.setattr(numeric, "_CHUNK_ELEMENTS", 100)
    data = RandomData(device)
    x = data.values(shape, torch.bfloat16)
    y = x + data.values(shape[::-1], torch.float32).permute(tuple(reversed(range(len(shape)))))

    with LargestFloat64() as largest:
        result = calc_diff(x, y)

    x, y = x.double(), y.double()
    assert (result.shape, result.dtype) == ((), torch.float64)
    assert result.item() == pytest.approx((1 - 2 * (x * y).sum() / (x * x + y * y).sum()).item(), rel=1e-9)
    assert 0 < largest.elements <= 100


def test_calc_diff_at_its_extremes(device):
    x = torch.arange(6, dtype=torch.float64, device=device)
    assert calc_diff(x, x) == 0
    assert calc_diff(x, -x) == 2
    assert calc_diff(x, 0 * x) == 1
    assert calc_diff(0 * x, 0 * x) == 0
    assert calc_diff(x[:0], x[:0]) == 0
    assert calc_diff(x, x / x).isnan()
    assert x.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("y", "error", "pattern"),
    [
        (torch.ones(3, 2), RuntimeError, r"\[2, 3\].*\[3, 2\]"),
        (torch.ones(2, 3, device="meta"), RuntimeError, "cpu.*meta"),
        (1.0, TypeError, "y must be a PyTorch tensor"),
    ],
)
def test_calc_diff_refuses_bad_input(y, error, pattern):
    with pytest.raises(error, match=f"^calc_diff: .*{pattern}"):
        calc_diff(torch.ones(2, 3), y)


def test_count_bytes_descends_and_skips_none():
    x = torch.empty(3, 5)
    assert testing.count_bytes(x[:, :2], None, (x.bfloat16(), [None, x.to(FP8)])) == 24 + 30 + 15
    assert testing.count_bytes() == 0


def test_assert_bitwise_equal_looks_at_bits_and_not_strides(device):
    x = torch.tensor([[0.0, torch.nan, 2], [3, 4, 5]], device=device)
    for tensor in (x, x.to(FP8), x > 2):
        testing.assert_bitwise_equal(tensor, tensor.T.contiguous().T)
        testing.assert_bitwise_equal(tensor[0, 1], tensor[0, 1].clone())
    negative_zero = torch.where(x == 0, -x, x)
    for other, message in [(negative_zero, r"1 of 6 .* \[0, 0\]"), (x.T, "shapes"), (x.view(torch.int32), "dtypes")]:
        with pytest.raises(AssertionError, match=f"^logits: .*{message}"):
            testing.assert_bitwise_equal(x, other, "logits")


def test_filter_asks_at_each_call(capsys):
    answers = [False, True]

    @testing.test_filter(answers.pop)
    def double(x):
        return 2 * x

    assert double.__name__ == "double"
    assert (double(x=2), capsys.readouterr().out) == (4, "")
    assert double(2) is None
    assert "double" in capsys.readouterr().out


def test_ignore_env_restores_the_variable_after_a_failure_too(monkeypatch):
    monkeypatch.setenv("DG_JIT_PTXAS_CHECK", "1")

    @testing.ignore_env("DG_JIT_PTXAS_CHECK", [False, True].pop)
    def read():
        return os.environ["DG_JIT_PTXAS_CHECK"]

    with pytest.raises(KeyError):
        read()
    assert read() == "1"


def test_suppression_covers_both_descriptors_and_ends(capfd):
    def shout():
        print("p", flush=True)
        os.write(1, b"1")
        os.write(2, b"2")

    with testing.suppress_stdout_stderr():
        shout()
    with testing.empty_suppress():
        shout()
    assert tuple(capfd.readouterr()) == ("p\n1", "2")


def test_bench_kineto_matches_names(monkeypatch):
    launches = {"fp8_gemm_wide": [1, 3], "fp8_gemm_skinny": [8], "x" * 100 + "_wide": [100]}
    monkeypatch.setattr(bench_module, "_profile", lambda run_round, trace_path: launches)
    assert testing.bench_kineto(list, "wide") == 2
    assert testing.bench_kineto(list, ("skinny", "absent")) == (8, 0)
    assert testing.bench_kineto(list, ("gemm",), with_multiple_kernels=True) == (4,)
    with pytest.raises(AssertionError, match="'gemm' matches 2 kernels"):
        testing.bench_kineto(list, "gemm")


def test_bench_kineto_stands_aside_for_nvidia_tools(monkeypatch):
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    assert testing.bench_kineto(pytest.fail, "gemm") == 1
    assert testing.bench_kineto(pytest.fail, ("gemm", "reduce")) == (1, 1)


@pytest.mark.gpu
def test_both_timers_measure_a_stall_of_known_length(tmp_path):
    calls = []

    def stall():  # 1 to 2 ms, at the clocks of any Hopper GPU
        calls.append("stall")
        torch.cuda._sleep(2_000_000)

    assert testing.get_arch_major() == 9
    assert 5e-4 < testing.bench(stall, 1, 3, high_precision=True) < 1e-2
    assert 5e-4 < testing.bench_kineto(stall, "spin", 2, True, tmp_path / "trace.json") < 1e-2
    assert len(calls) == 4 + 5
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]

    calls.clear()
    testing.bench_kineto(stall, "spin", 1, flush_l2=False, barrier=lambda: calls.append("barrier"))
    assert calls == ["stall", "barrier", "stall", "barrier", "stall"]
