import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from hpcparallel.testing.options import deselect, is_marked

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """Keep the older ways to pick the rank counts and the tests that run on ranks."""
    if counts := os.environ.get("HPCPARALLEL_TEST_RANKS", "").split():
        config.option.ranks = config.option.ranks or list(map(int, counts))
    if "tests/test_on_ranks.py" in config.args:
        config.args[config.args.index("tests/test_on_ranks.py")] = "tests"
        config.option.markexpr = "mpi"


def pytest_collection_modifyitems(config, items):
    if paths := tuple(os.environ.get("HPCPARALLEL_TEST_PATHS", "").split()):
        deselect(config, items, lambda item: not is_marked(item) or item.nodeid.startswith(paths))
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.fixture(scope="session")
def test_data():
    if "HPCPARALLEL_TEST_DATA" not in os.environ:
        pytest.skip("HPCPARALLEL_TEST_DATA is not set")
    return Path(os.environ["HPCPARALLEL_TEST_DATA"])
