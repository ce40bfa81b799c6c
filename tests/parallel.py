"""Shares the tests out between processes. Those that share a costly fixture stay together."""

import os

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # With more threads than cores, torch spends its time waiting for the others.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = "four_way" if "four_way" in item.fixturenames else item.module.__name__
        item.add_marker(pytest.mark.xdist_group(group))
