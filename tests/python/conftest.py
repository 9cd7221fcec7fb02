"""A test that takes `device` runs once for each backend. `-m gpu` and `-m "not gpu"` choose between them.

A GPU runs its own backend, or the one that GEMMSMITH_BACKEND names.
"""

import contextlib
import functools

import pytest
import torch

import gemmsmith
from gemmsmith._ffi import tools

pytest.register_assert_rewrite("support")

BACKENDS = [pytest.param("cpu", id="cpu"), pytest.param("cuda", id="cuda", marks=pytest.mark.gpu)]


@functools.cache
def has_gpu():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)


def pytest_addoption(parser):
    parser.addoption("--soak-seconds", type=float, default=6, help="how long test_soak.py measures, after warming up")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU from SM80 on")
    if item.get_closest_marker("gpu") and item.get_closest_marker("hopper") and tools.gpus()[0].backend != "sm90":
        pytest.skip("is about Hopper's own kernels")


@pytest.fixture(params=BACKENDS)
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def default_settings():
    """Settings are global, so no test may leave one changed."""
    yield
    gemmsmith.set_num_sms(0)
    gemmsmith.set_pdl(True)
    gemmsmith.set_tc_util(100)
    gemmsmith.set_block_size_multiple_of(1)
    gemmsmith.set_mk_alignment_for_contiguous_layout(128)
    gemmsmith.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def ranks():
    from support.ranks import Ranks

    with contextlib.closing(Ranks()) as ranks:
        yield ranks


@pytest.fixture
def lone_group(device):
    from support.ranks import only_rank

    with only_rank(device) as group:
        yield group
