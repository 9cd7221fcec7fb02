"""`gemmsmith dropin`, and what importing `deep_gemm` does to a process."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gemmsmith._ffi import tools
from gemmsmith.cli import main
from gemmsmith.plugins import DROPIN_FOLDER
from support.processes import in_new_process

DROPIN = [sys.executable, "-m", "gemmsmith", "dropin"]

# As an editable install leaves it in site-packages: a hook that is asked before PYTHONPATH is.
RIVAL_HOOK = """
import importlib.machinery, sys

class Finder:
    def find_spec(name, path=None, target=None):
        return importlib.machinery.PathFinder.find_spec(name, [{folder!r}]) if name == "deep_gemm" else None

sys.meta_path.insert(0, Finder)
"""


def run(command, folder=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=120)


def search_path(first):
    """PYTHONPATH with one more folder, for a process that may start in another."""
    inherited = [Path(path).absolute() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return os.pathsep.join(map(str, [first, *inherited]))


def test_without_a_command_it_prints_the_folder(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["dropin"])
    assert stop.value.code == 0
    assert (Path(capsys.readouterr().out.removesuffix("\n")) / "deep_gemm" / "__init__.py").is_file()


@pytest.mark.parametrize(("name", "status"), [("absent", 127), (".", 126)])
def test_a_command_that_cannot_start_gets_a_shell_status(capsys, tmp_path, name, status):
    with pytest.raises(SystemExit) as stop:
        main(["dropin", "--", str(tmp_path / name)])
    assert stop.value.code == status
    assert "cannot be run" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGPIPE) == signal.SIG_IGN


@pytest.mark.process
def test_the_command_takes_over_the_process():
    arguments = ["--tokens", "1", "2", "--", "--help", "a b", ""]
    script = 'printf "%s\\n" $$ "$PYTHONPATH" "$@"; exit 42'
    with subprocess.Popen([*DROPIN, "--", "sh", "-c", script, "sh", *arguments], stdout=subprocess.PIPE) as process:
        lines = process.stdout.read().decode().splitlines()
    folders = os.pathsep.join(filter(None, [str(DROPIN_FOLDER), os.environ.get("PYTHONPATH")]))
    assert (process.returncode, lines) == (42, [str(process.pid), folders, *arguments])
    assert run([*DROPIN, "sh", "-c", "kill -PIPE $$"]).returncode == -signal.SIGPIPE


@pytest.mark.process
def test_another_deep_gemm_loses_and_is_left_alone(tmp_path):
    rival = tmp_path / "rival"
    (rival / "deep_gemm").mkdir(parents=True)
    (rival / "deep_gemm" / "__init__.py").write_text("raise SystemExit('the rival was imported')")
    (rival / "sitecustomize.py").write_text("MARK = 'it ran'")
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"]).check_returncode()
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "rival_hook.py").write_text(RIVAL_HOOK.format(folder=str(rival)))
    (packages / "rival.pth").write_text("import rival_hook\n")
    files = sorted(rival.rglob("*"))

    script = "import importlib.util as u, sitecustomize as s; print(u.find_spec('deep_gemm').origin, s.MARK, sep='\\n')"
    variables = {"PYTHONPATH": search_path(rival), "PYTHONDONTWRITEBYTECODE": 1}
    for prefix, winner in [([], rival), ([*DROPIN, "--"], DROPIN_FOLDER)]:
        result = run([*prefix, tmp_path / "venv/bin/python", "-c", script], rival, **variables)
        assert result.stdout.splitlines() == [str(winner / "deep_gemm" / "__init__.py"), "it ran"], result.stderr
    assert sorted(rival.rglob("*")) == files


def import_then_fork(device):
    def folders():
        return [folder.path for folder in tools.list_cache()]

    os.environ["DG_JIT_CACHE_DIR"] = "/early"
    seen = {"before the import": folders()}
    from support.dropin import deep_gemm

    os.environ["DG_JIT_CACHE_DIR"] = "/late:one"
    seen["after it"] = folders()
    os.environ["GEMMSMITH_CACHE_DIR"] = "/warm:/spare"
    seen["with our variable"] = folders()
    seen["settings"] = [os.environ.get("GEMMSMITH_LOG"), deep_gemm.get_pdl(), deep_gemm.get_compile_mode()]

    if (child := os.fork()) == 0:
        try:
            os._exit(int(torch.ones(1, device=device).item()) - 1)
        finally:
            os._exit(1)
    seen["the child's status"] = os.waitpid(child, 0)[1]
    return seen


@pytest.mark.process
def test_the_import_adds_a_cache_folder_and_leaves_cuda_to_a_forked_child(device):
    variables = {"XDG_CACHE_HOME": "/xdg", "GEMMSMITH_CACHE_DIR": None, "GEMMSMITH_LOG": None, "DG_PRINT_CONFIGS": 1}
    assert in_new_process(import_then_fork, device.type, environment=variables) == {
        "before the import": ["/xdg/gemmsmith"],
        "after it": ["/late:one", "/xdg/gemmsmith"],
        "with our variable": ["/warm", "/spare", "/late:one"],
        "settings": ["1", True, 0],
        "the child's status": 0,
    }


@pytest.mark.gpu
@pytest.mark.process
def test_a_cache_warmed_with_no_gpu_serves_the_drop_in(tmp_path):
    cache = tmp_path / "cache"
    warm_up = [sys.executable, "-m", "gemmsmith", "warmup", "--arch", "sm_90a"]
    result = run(warm_up, GEMMSMITH_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr
    files = sorted(cache.iterdir())
    for path in [*files, cache]:
        path.chmod(0o555)
    try:
        result = run(
            [*DROPIN, "--", sys.executable, "-m", "support.dropin_cases", "cuda"],
            PYTHONPATH=search_path(Path(__file__).parent),
            GEMMSMITH_CACHE_DIR=cache,
            GEMMSMITH_NO_COMPILE=1,
            DG_JIT_CACHE_DIR=tmp_path / "vllm",
        )
    finally:
        cache.chmod(0o755)
    assert result.returncode == 0, result.stderr
    counters = json.loads(result.stdout.splitlines()[-1])
    assert (counters["compiled"], counters["cpu_calls"]) == (0, 0)
    assert counters["cache_hits"] > 0
    assert sorted(cache.iterdir()) == files


@pytest.mark.process
@pytest.mark.parametrize(("given", "passed"), [("", "1"), ("0", "0")])
def test_the_command_turns_the_plug_ins_on_unless_told_not_to(given, passed):
    assert run([*DROPIN, "printenv", "GEMMSMITH_PLUGIN"], GEMMSMITH_PLUGIN=given).stdout == f"{passed}\n"


@pytest.mark.process
def test_a_plug_in_that_is_off_imports_nothing_of_its_server():
    script = (
        "import importlib.metadata, sys\n"
        "points = importlib.metadata.entry_points(name='gemmsmith')\n"
        "results = [point.load()() for point in points if 'plugins' in point.group]\n"
        "print(results, {'torch', 'vllm', 'sglang'} & {*sys.modules})"
    )
    assert run([sys.executable, "-c", script], GEMMSMITH_PLUGIN="").stdout == "[None, None] set()\n"


@pytest.mark.process
def test_doctor_reports_on_a_server_whose_hooks_have_moved(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    (tmp_path / "vllm-9.0.dist-info").mkdir()
    (tmp_path / "vllm-9.0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    shown = " ".join(
        run([sys.executable, "-m", "gemmsmith", "doctor"], PYTHONPATH=search_path(tmp_path)).stdout.split()
    )
    assert "vLLM 9.0 keeps its own kernels: the plug-in is written for vLLM 0.36.0" in shown
    assert "SGLang" not in shown
