"""`make simulate` runs these tests, with `ARGS=--wide` for the wider sweep."""

import pytest
import simulator  # noqa: F401  (before anything else can look for a driver)

pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--wide", action="store_true", help="run every plan, and plant faults in the model")


def pytest_configure(config):
    config.addinivalue_line("markers", "wide: runs only with --wide")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("wide"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("wide")])
        items[:] = [item for item in items if not item.get_closest_marker("wide")]
