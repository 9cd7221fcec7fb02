"""A pytest plug-in, `-p simulated`, with which every test's CPU tensors go to a simulated GPU."""

import os

import pytest
import simulator


@pytest.fixture(autouse=True)
def on_simulated_gpu():
    with simulator.gpu(os.environ.get("SIMULATOR_TARGET", "sm_90a")):
        yield
