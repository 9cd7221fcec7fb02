"""Tests that run the servers' own Python. `make test-servers` installs it, and gives each server a process.

A server's platform is global to its process, so `device` is the GPU where there is one, and else the CPU. On the CPU,
each server's support module tells it that it has a Hopper card.
"""

import pytest
import torch

import gemmsmith

pytest.register_assert_rewrite("support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def default_settings():
    yield
    gemmsmith.set_num_sms(0)
    gemmsmith.set_mk_alignment_for_contiguous_layout(128)
    gemmsmith.use_deterministic_algorithms(False)
