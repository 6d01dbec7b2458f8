import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from waiting import sleep_rather_than_spin

from hpcparallel.comm.runtime.launch import usable_cores
from hpcparallel.comm.runtime.launchers import launched_by
from hpcparallel.testing.options import deselect, is_marked
from hpcparallel.testing.selection import split_size

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The tests start hundreds of processes, and the threads of each one's BLAS would spin as they start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
STARTUP = str(Path(__file__).parent / "startup")
if STARTUP not in (inherited := os.environ.get("PYTHONPATH", "")):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited, STARTUP]))

# The tests of these files share a fixture that is slow to make.
KEPT_TOGETHER = ("tests/test_slurm.py", "tests/test_two_nodes.py", "tests/layout/test_mindspore.py")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="run every case and repetition, as CI does")
    parser.addoption("--slow", action="store_true", help="the same, and also the tests that are marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    if config.option.slow:
        config.option.exhaustive = True
        if config.option.mpi_timeout is None:
            config.option.mpi_timeout = 900
    # These are the older ways to pick the rank counts, and the tests that run on ranks.
    if counts := os.environ.get("HPCPARALLEL_TEST_RANKS", "").split():
        config.option.ranks = config.option.ranks or list(map(int, counts))
    if "tests/test_on_ranks.py" in config.args:
        config.args[config.args.index("tests/test_on_ranks.py")] = "tests"
        config.option.markexpr = "mpi"


def pytest_collection_modifyitems(config, items):
    if paths := tuple(os.environ.get("HPCPARALLEL_TEST_PATHS", "").split()):
        deselect(config, items, lambda item: not is_marked(item) or item.nodeid.startswith(paths))
    for name in ("slow", "exhaustive"):
        for item in items:
            if item.get_closest_marker(name) and not config.getoption(name):
                item.add_marker(pytest.mark.skip(reason=f"{name}: run with --{name}"))


def pytest_collection_finish(session):
    gc.freeze()  # many tests call the garbage collector, which needn't look at all that was imported
    gc.set_threshold(700)
    _, size = launched_by() or (None, 1)
    if size > (2 if session.config.option.exhaustive else 1):  # in CI, 2 ranks spin as users' jobs do
        sleep_rather_than_spin()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use more processes than cores, since many tests mostly wait."""
    return len(usable_cores()) + 2


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadScopeScheduling

    class ByJob(LoadScopeScheduling):
        """One process gets all the tests of a rank count, so that they share one job."""

        def _split_scope(self, nodeid):
            if size := split_size(nodeid)[1]:
                return f"{size} ranks"
            return nodeid.partition("::")[0] if nodeid.startswith(KEPT_TOGETHER) else nodeid

    return ByJob(config, log)


@pytest.fixture(scope="session")
def exhaustive(pytestconfig):
    """Whether a test makes all its repetitions, or only a few."""
    return pytestconfig.getoption("exhaustive")


@pytest.fixture(scope="session")
def torch():
    """PyTorch. No test module imports it, or every rank of every job would, as it collects the tests."""
    module = pytest.importorskip("torch")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="session")
def test_data():
    if "HPCPARALLEL_TEST_DATA" not in os.environ:
        pytest.skip("HPCPARALLEL_TEST_DATA is not set")
    return Path(os.environ["HPCPARALLEL_TEST_DATA"])
