"""A Blackwell GPU runs its own kernels only once a trial has found them right and faster.

The stand-in driver has a B200 and a B300. Small programs take the place of the trial, which needs PyTorch on a GPU.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import simulator
import torch

from gemmsmith._ffi import native, tools
from gemmsmith._harness import checks
from gemmsmith._harness.shapes import Shape
from gemmsmith.cli import certify, doctor, main, trial

B200, B300 = (list(simulator.TARGETS).index(target) for target in ("sm_100a", "sm_103a"))
PORTABLE = {B200: "portable-sm100", B300: "portable-sm103"}


def says(**fields):
    return f"echo '{json.dumps(fields)}'"


FAST, SLOW = says(times={"few": 5, "many": 20}), says(times={"few": 10, "many": 80})


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("GEMMSMITH_BACKEND", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def use_trial(monkeypatch, tmp_path):
    """Takes a shell command for each backend. Gives a function that lists the trials so far."""
    log = tmp_path / "log"
    log.touch()

    def use(own, portable=SLOW):
        script = (
            f'echo "$CUDA_VISIBLE_DEVICES $GEMMSMITH_BACKEND $GEMMSMITH_WATCHDOG" >> "$0"; '
            f"echo noise; {says(step='a step')};"
            f'if [ "$GEMMSMITH_BACKEND" = sm100 ]; then {own}; else {portable}; fi'
        )
        monkeypatch.setattr(certify, "TRIAL", ["sh", "-c", script, log])
        return lambda: sorted(log.read_text().splitlines())

    return use


def backends():
    return {device: tools.gpus()[device].backend for device in (B200, B300)}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(arguments))
    return stop.value.code


def test_right_and_faster_kernels_are_certified(use_trial):
    trials = use_trial(FAST)
    assert backends() == PORTABLE
    assert sum("Run `gemmsmith selftest`" in finding.text for finding in doctor.examine()) == 2
    report = []
    assert certify.afresh(report.append)
    assert "at 2.83 times the portable ones' speed" in report[-1]
    assert backends() == {B200: "sm100", B300: "sm100"}
    assert trials() == [f"{device} {backend} 1" for device in (B200, B300) for backend in ("portable", "sm100")]


@pytest.mark.parametrize(
    ("own", "is_right", "finding"),
    [
        (says(times={"few": 5, "many": 200}), True, "are right, at 0.89 times"),
        (says(problem="error 1e0"), False, "fail here: in a step, error 1e0"),
        ("echo boom >&2; kill -SEGV $$", False, "in a step, the process ended with status -11. boom"),
        (f"{FAST}; exit 3", False, "status 3"),
        ("true", False, "ended early"),
        ("exec sleep 60", False, "in a step, no answer in 0.5 s"),
    ],
    ids=["slower", "wrong", "crash", "crash at exit", "silence", "hang"],
)
def test_any_others_lose_an_earlier_certificate(use_trial, monkeypatch, own, is_right, finding):
    native.write_certificate(B200, True, "all was well")
    use_trial(own)
    if "sleep" in own:
        monkeypatch.setattr(certify, "TIME_LIMIT_SECONDS", 0.5)
    assert certify.afresh(print) == is_right
    assert backends() == PORTABLE
    assert all(finding in gpu.obstacle for gpu in certify.candidates())


@pytest.mark.parametrize(
    ("own", "portable"),
    [(FAST, "exit 1"), (says(problem="no room", out_of_memory=True), SLOW)],
    ids=["control", "memory"],
)
def test_a_trial_that_proves_nothing_is_not_recorded(use_trial, own, portable):
    use_trial(own, portable)
    report = []
    assert certify.afresh(report.append)
    assert "could not be made" in report[-1]
    assert [gpu.exists for gpu in certify.candidates()] == [False, False]


def test_a_trial_sees_only_its_own_gpu(use_trial, monkeypatch):
    trials = use_trial(FAST)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(f"GPU-{device}" for device in range(len(simulator.TARGETS))))
    certify.where_missing()
    assert {line.split()[0] for line in trials()} == {f"GPU-{B200}", f"GPU-{B300}"}


def test_warmup_certifies_what_has_no_verdict_yet(use_trial, monkeypatch, capsys):
    trials = use_trial(FAST)
    monkeypatch.setattr(tools, "warm_up", lambda target, on_progress: tools.WarmUpProgress(1, 1, 0, 0))
    native.write_certificate(B200, False, "they are slow")
    for _ in range(2):
        assert run("warmup") == 0
        assert trials() == [f"{B300} portable 1", f"{B300} sm100 1"]
    assert backends() == PORTABLE | {B300: "sm100"}
    assert "Blackwell" not in capsys.readouterr().out


def test_no_trial_runs_unasked_where_its_verdict_would_not_count(use_trial, monkeypatch, cache):
    trials = use_trial(FAST)
    with monkeypatch.context() as patch:
        patch.setenv("GEMMSMITH_BACKEND", "sm100")
        certify.where_missing()
    cache.touch()  # so that no folder can be made there
    certify.where_missing()
    assert trials() == []


def test_selftest_fails_with_the_trial(use_trial, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(checks, "every_check", lambda: [checks.Check("another", lambda device: (0, 1))])
    use_trial(FAST)
    assert run("selftest") == 0
    use_trial("exit 1")
    assert run("selftest") == 1


def with_a_b200(folder, driver="libcuda.so.580"):
    """The environment of a process that finds such a GPU, behind a driver's file of that name."""
    shutil.copy(simulator.BUILD / "libcuda.so.1", folder / driver)
    (folder / "sitecustomize.py").write_text(
        f"import ctypes; ctypes.CDLL({str(folder / driver)!r}).simulator_add_gpu(100, 148, 232448)"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "PYTHONDONTWRITEBYTECODE": "1"}


def python(environment, *arguments, cwd=None):
    """Without this process's GEMMSMITH_NVRTC, which works only once `simulator` has set it up."""
    environment = {name: value for name, value in environment.items() if name != "GEMMSMITH_NVRTC"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, check=True, timeout=120)


def test_dropin_starts_a_trial_and_runs_its_command_whatever_happens(tmp_path):
    """This trial is the real one. It fails at once, since PyTorch cannot use the stand-in."""
    work = tmp_path / "work"
    work.mkdir()
    (work / "statistics.py").write_text("raise SystemExit('a module of the current folder ran')")
    command = Path(sys.executable).with_name("gemmsmith")
    result = python(with_a_b200(tmp_path), command, "dropin", "echo", "ran", cwd=work)
    assert result.stdout == "ran\n"
    assert "The check could not be made, so nothing changes: in BF16 16x4096x7168, " in result.stderr


def test_dropin_runs_its_command_if_the_driver_does_not_answer(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import time; time.sleep(600)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(certify, "PROBE_SECONDS", 0.2)
    began = time.monotonic()
    certify.where_missing_in_new_process()
    assert time.monotonic() - began < 60


def test_a_refusal_in_any_folder_wins(monkeypatch, tmp_path):
    folders = {passed: str(tmp_path / str(passed)) for passed in (True, False)}
    for passed, folder in folders.items():
        monkeypatch.setenv("GEMMSMITH_CACHE_DIR", folder)
        native.write_certificate(B200, passed, "so it was")
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", os.pathsep.join(folders.values()))
    assert backends() == PORTABLE


def test_a_certificate_holds_for_one_driver(tmp_path):
    start = "from gemmsmith._ffi import native, tools; tools.load_without_torch();"
    python(with_a_b200(tmp_path), "-c", start + "native.write_certificate(0, True, 'all was well')")
    for driver, backend in [("libcuda.so.580", "sm100"), ("libcuda.so.590", "portable-sm100")]:
        assert (
            python(with_a_b200(tmp_path, driver), "-c", start + "print(tools.gpus()[0].backend)").stdout
            == f"{backend}\n"
        )


@pytest.mark.parametrize("text", ["", "passed: cut short", "PASSED: x\n", "\0" * 20 + "\n"], ids=repr)
def test_a_damaged_certificate_is_none(cache, text):
    native.write_certificate(B200, True, "all was well")
    (file,) = cache.iterdir()
    file.write_text(text)
    assert backends() == PORTABLE


CALLS = """
import os, sys
import simulator, torch
from gemmsmith._ffi import tuning
from support.dense import DenseGemm

os.environ["GEMMSMITH_CACHE_DIR"] = sys.argv[1]
for target in ["sm_100a", "sm_103a", "sm_90a"] * 2:
    with simulator.gpu(target):
        print(tuning.candidates(DenseGemm(torch.device("cpu"), 1, 8, 16).run)[0].kernel_name)
"""


def test_calls_follow_the_certificate_and_one_line_says_why(cache):
    native.write_certificate(B200, False, "they\x1b are slow")
    native.write_certificate(B300, True, "all was well")
    assert len(list(cache.iterdir())) == 2
    result = python(os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, "-c", CALLS, cache)
    kinds = [[word for word in ("portable", "sm100", "skinny") if word in name] for name in result.stdout.split()]
    assert kinds == [["portable"], ["sm100"], ["skinny"]] * 2
    assert [line for line in result.stderr.splitlines() if line.startswith("gemmsmith")] == [
        "gemmsmith: the portable kernels serve this GPU, since `gemmsmith selftest` found that they are slow."
    ]


def test_the_trial_times_a_gemm_of_each_mainloop():
    times = trial.measure(torch.device("cpu"), (Shape(5, 72, 128),))
    assert len(times) == 4
    assert all(time > 0 for time in times.values())
