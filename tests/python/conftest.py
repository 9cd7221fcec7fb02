"""A test that takes `device` runs once for each backend. `-m gpu` and `-m "not gpu"` choose between them."""

import functools

import pytest
import torch

import gemmsmith

pytest.register_assert_rewrite("support")

BACKENDS = [pytest.param("cpu", id="cpu"), pytest.param("cuda", id="sm90", marks=pytest.mark.gpu)]


@functools.cache
def has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip("needs a Hopper GPU")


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
