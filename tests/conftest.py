import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_collection_modifyitems(config, items):
    """Tests marked mpi run inside the jobs that test_on_ranks.py starts, so here they aren't skips."""
    on_ranks = config.getoption("--only-mpi") or config.getoption("--with-mpi")
    elsewhere = [
        item
        for item in items
        if (not on_ranks if item.get_closest_marker("mpi") else config.getoption("--only-mpi"))
    ]
    config.hook.pytest_deselected(items=elsewhere)
    items[:] = [item for item in items if item not in elsewhere]
    for item in items:
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="slow: run with --slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A rank that fails would leave the others waiting in a collective: report it, and end the job."""
    report = yield
    if report.failed and item.get_closest_marker("mpi"):
        from mpi4py import MPI

        text = f"\nFAILED on rank {MPI.COMM_WORLD.rank}: {item.nodeid}\n{report.longreprtext}\n"
        if folder := os.environ.get("HPCPARALLEL_TEST_FAILURES"):
            Path(folder, f"rank{MPI.COMM_WORLD.rank}.txt").write_text(text)
        else:
            item.config.get_terminal_writer().write(text, flush=True)
        MPI.COMM_WORLD.Abort(1)
    return report


@pytest.fixture(scope="session")
def test_data():
    if "HPCPARALLEL_TEST_DATA" not in os.environ:
        pytest.skip("HPCPARALLEL_TEST_DATA is not set")
    return Path(os.environ["HPCPARALLEL_TEST_DATA"])


@pytest.fixture(scope="session")
def world():
    import hpcparallel as hp

    return hp.world()


@pytest.fixture
def shared_path(world, tmp_path_factory):
    """An empty folder that all ranks see."""
    return Path(world.comm.bcast(tmp_path_factory.mktemp("shared") if world.rank == 0 else None))
