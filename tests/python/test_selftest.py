"""`gemmsmith selftest`: that it passes, and that it reports operations that have been broken on purpose."""

import math
import re

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tools
from gemmsmith._harness import checks
from gemmsmith._harness.operations import OPERATIONS, Gemm
from gemmsmith.cli import main

CPU = torch.device("cpu")
NAMES = [check.name for check in checks.every_check()]


def operation_of(name):
    return re.match(r"\w+", name)[0]


@pytest.fixture
def selftest(capsys, monkeypatch):
    """Runs the command, with all its checks or those of some operations. Gives the exit status and the report."""
    monkeypatch.setenv("NO_COLOR", "1")

    def run(device, *operations):
        if device.type == "cpu":
            monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        if operations:
            chosen = [check for check in checks.every_check() if operation_of(check.name) in operations]
            monkeypatch.setattr(checks, "every_check", lambda: chosen)
        with pytest.raises(SystemExit) as stop:
            main(["selftest"])
        return stop.value.code, capsys.readouterr().out

    return run


def names_with(verdict, report):
    return re.findall(rf"^{verdict} +(.+?)  ", report, re.MULTILINE)


def test_every_check_passes(device, selftest):
    status, report = selftest(device)
    assert status == 0, report
    assert ("No GPU" in report) == (device.type == "cpu")
    assert len(names_with("skipped", report)) <= 1
    assert sorted(names_with("ok", report) + names_with("skipped", report)) == sorted(NAMES)
    for fact in (gemmsmith.__version__, torch.__version__, "\ndriver ", "\nGPU ", "\nNVRTC "):
        assert fact in report


def test_every_operation_has_a_check():
    others = re.compile(r"[gs]et_(?!.*_tensor$)|.*deterministic|(de)?quantize$|unpack_weight|stats|testing|utils")
    operations = {getattr(gemmsmith, name) for name in gemmsmith.__all__ if not others.match(name)}
    assert {getattr(gemmsmith, operation_of(name)) for name in NAMES} == operations


@pytest.mark.parametrize("operation", ["fp8", "bf16", "masked", "masked-bf16", "contiguous", "contiguous-bf16"])
def test_sizes_reach_both_kernel_families(operation):
    chosen = OPERATIONS[operation]
    shapes = checks.GROUP_SHAPES if chosen.grouped else (checks.FEW_ROWS, checks.MANY_ROWS)
    groups = checks.GROUPS if chosen.grouped else 1
    for shape, family in zip(shapes, ("skinny", "wide"), strict=True):
        extents = Gemm(chosen, shape, groups).extents()
        assert family in tools.explain(chosen.family, chosen.fp8, extents, groups, shape.m, "h100").ranking[0].headline


@pytest.mark.parametrize("operation", sorted(set(map(operation_of, NAMES))))
def test_wrong_values_fail_each_check(monkeypatch, operation):
    def spoil(values):
        if isinstance(values, tuple):  # a pair's scales, or those of the last pair
            return values[0], spoil(values[1])
        return values.mul_(1.01) if values.is_floating_point() else values.add_(1)

    real = getattr(gemmsmith, operation)

    def wrong(*arguments, **options):
        result = real(*arguments, **options)
        if result is not None:
            return spoil(result)
        spoil(arguments[{"batched_syrk": 1, "einsum": 3, "fp8_einsum": 3}.get(operation, 2)])

    monkeypatch.setattr(gemmsmith, operation, wrong)
    for check in checks.every_check():
        if operation_of(check.name) == operation and "graph" not in check.name:
            error, limit = check.run(CPU)
            assert error > limit, check.name


def fail(d):
    raise ValueError("out of \x1b[31mluck\nand a backtrace")


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda d: d.mul_(1.02), "error 2.0e-02, limit 0.004"),
        (lambda d: d[1, -1, -1].fill_(math.nan), "error inf, limit 0.004"),
        (fail, r"ValueError: out of \x1b[31mluck"),
    ],
    ids=["wrong", "nan", "exception"],
)
def test_failure_is_named_and_the_rest_go_on(device, selftest, monkeypatch, spoil, detail):
    real = gemmsmith.batched_syrk
    monkeypatch.setattr(gemmsmith, "batched_syrk", lambda a, d: (real(a, d), spoil(d)))
    status, report = selftest(device, "batched_syrk", "batched_symm")
    assert status == 1
    assert f"\nFAILED   batched_syrk  {detail}\nok       batched_symm  " in report
    assert "\n1 FAILED, 1 ok, in " in report


def test_nothing_runs_after_a_lost_context(selftest, monkeypatch):
    def fault(*arguments, **options):
        monkeypatch.setattr(torch, "ones", fault)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(gemmsmith, "batched_syrk", fault)
    status, report = selftest(CPU, "batched_syrk", "batched_symm", "cublaslt_nvfp4_gemm_nt")
    assert status == 1
    assert names_with("FAILED", report) == ["batched_syrk"]
    assert names_with("not run", report) == ["batched_symm", "cublaslt_nvfp4_gemm_nt"]


def test_report_has_the_settings_and_no_home_folder(selftest, monkeypatch, tmp_path):
    def unreadable(a, d):
        raise OSError(f"cannot read {tmp_path}/kernel")

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(gemmsmith, "batched_syrk", unreadable)
    _, report = selftest(CPU, "batched_syrk")
    assert "GEMMSMITH_CACHE_DIR=~/cache\n" in report
    assert "cannot read ~/kernel\n" in report
    assert str(tmp_path) not in report
