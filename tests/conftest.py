"""Options that keep a run from passing by skipping its tests."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail on any skip, except that of a test marked `gpu`")
    parser.addoption("--require-gpu", action="store_true", help="stop at once if there is no GPU for those tests")


def pytest_configure(config):
    if config.getoption("require_gpu"):
        import torch

        if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
            raise pytest.UsageError("--require-gpu: PyTorch sees no GPU from SM80 on.")


def refuse_skip(report, node):
    is_expected = hasattr(report, "wasxfail") or node.get_closest_marker("gpu")
    if report.skipped and node.config.getoption("no_skips") and not is_expected:
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector)
