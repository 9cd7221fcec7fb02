"""What only a new process can show: first calls, forks and the disk cache.

The CPU backend compiles nothing, so its half of each test shows that it leaves the cache alone.
"""

import os
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tools
from support.dense import BOTH_FAMILIES, FEW_ROWS, DenseGemm
from support.processes import in_new_process, in_new_processes
from support.streams import capture

pytestmark = pytest.mark.process

PACKAGE = Path(gemmsmith.__file__).parent
NO_TOOLKIT = {"PATH": "", "CUDA_HOME": None, "CUDA_PATH": None}


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def one_call(device):
    DenseGemm(device, *FEW_ROWS).verify()
    return gemmsmith.stats() | {"package": Path(gemmsmith.__file__).parent}


def first_calls_inside_a_graph(device):
    gemms = [DenseGemm(device, *shape) for shape in [*BOTH_FAMILIES, (5, 328, 200)]]  # the last needs workspace
    replay = capture(device, lambda: [gemm.run() for gemm in gemms])
    for _ in range(2):
        for gemm in gemms:
            gemm.reset()
        replay()
        for gemm in gemms:
            gemm.check()
    return gemmsmith.stats()


def test_first_call_inside_graph_capture_with_a_cold_cache_and_no_toolkit(device, tmp_path):
    stats = in_new_process(
        first_calls_inside_a_graph, device, environment={"GEMMSMITH_CACHE_DIR": tmp_path, **NO_TOOLKIT}
    )
    on_gpu = device.type == "cuda"
    assert (stats["compiled"] > 0) == on_gpu
    assert stats["cache_hits"] == 0
    assert bool(files_in(tmp_path)) == on_gpu


def fork_then_call(device):
    DenseGemm(torch.device("cpu"), 300, 300, 300).verify()  # loads the library, and uses its threads
    child = os.fork()
    if child == 0:
        status = 1
        try:
            DenseGemm(device, 300, 304, 512).verify()
            status = 0
        except Exception:
            traceback.print_exc()
            sys.stderr.flush()
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_child_forked_after_the_library_was_loaded(device):
    assert in_new_process(fork_then_call, device) == 0


def test_cache_is_shared_and_survives_damage_and_a_move(device, tmp_path):
    on_gpu = device.type == "cuda"
    cache = tmp_path / "cache"
    cache.mkdir()
    environment = {"GEMMSMITH_CACHE_DIR": cache}

    racers = in_new_processes(8 if on_gpu else 2, one_call, device, environment=environment)
    assert any(stats["compiled"] for stats in racers) == on_gpu
    kernels = racers[0]["loaded"]

    for entry in files_in(cache):
        os.truncate(entry, entry.stat().st_size // 2)
    assert in_new_process(one_call, device, environment=environment)["compiled"] == kernels

    moved = shutil.copytree(PACKAGE, tmp_path / "moved" / "gemmsmith")
    cache.chmod(0o555)
    try:
        stats = in_new_process(one_call, device, environment=environment, install=moved.parent)
    finally:
        cache.chmod(0o755)
    assert stats["package"] == moved
    assert (stats["compiled"], stats["cache_hits"]) == (0, kernels)


def serve_after_warm_up():
    warmed = tools.warm_up("sm_90a", lambda progress: True)
    w_gate_up, w_down = (
        gemmsmith.quantize(torch.randn(size, device="cuda"), (128, 128)) for size in ((1536, 2048), (2048, 768))
    )
    before = gemmsmith.stats()["compiled"]
    for tokens in (1, 23, 100, 300, 1999, 2125, 5908, 10349):
        for n, k in ((576, 7168), (7168, 2048)):
            DenseGemm(torch.device("cuda"), tokens, n, k).verify()
        x = torch.randn(tokens, 2048, dtype=torch.bfloat16, device="cuda")
        for residual in (None, x):
            assert gemmsmith.mlp(x, w_gate_up, w_down, residual=residual).isfinite().all()
    return warmed.compiled, gemmsmith.stats()["compiled"] - before


@pytest.mark.gpu
def test_no_token_count_compiles_after_warm_up(tmp_path):
    warmed, compiled_later = in_new_process(serve_after_warm_up, environment={"GEMMSMITH_CACHE_DIR": tmp_path})
    assert warmed > 0
    assert compiled_later == 0


def nvrtc_found_with(site_packages):
    sys.path.insert(0, str(site_packages))
    return Path(tools.nvrtc_report().path)


@pytest.mark.parametrize("folder", ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"])
def test_nvrtc_is_found_where_pip_installs_it(tmp_path, folder):
    report = tools.nvrtc_report()
    if report.problem:
        pytest.skip(report.problem)
    installed = tmp_path / folder
    installed.mkdir(parents=True)
    for library in Path(report.path).parent.glob("libnvrtc*.so*"):
        if ".alt." not in library.name:
            shutil.copy(library, installed)  # a link would be taken for the library that PyTorch has loaded
    try:
        assert in_new_process(nvrtc_found_with, tmp_path, environment={"GEMMSMITH_NVRTC": None}).parent == installed
    finally:
        shutil.rmtree(installed)
