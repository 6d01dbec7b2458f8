"""The pytest plugin: its fixtures, and the choice of this process's role.

A pytest process is one of three things. The `Controller` is the one that the user starts, and it starts MPI
jobs for the tests marked mpi. A `Worker` is a rank of such a job. `UnderMpiexec` is a rank of a job that the
user started.
"""

from collections.abc import Generator
from pathlib import Path

import pytest

from .. import comm
from ..comm.runtime.launchers import launched_by
from . import options
from .controller import Controller
from .under_mpiexec import UnderMpiexec

_ROLE = "hpcparallel-role"


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    options.add_options(parser)
    # A plugin that a conftest names is loaded too late for the next hook.
    is_late = any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin())
    if is_late:
        options.add_options_of_pytest_mpi(parser)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser) -> Generator[None]:
    try:
        return (yield)
    finally:
        options.add_options_of_pytest_mpi(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", options.MARKER)
    options.default_time_limit(config)
    if any(getattr(plugin, "is_hpcparallel_worker", False) for plugin in config.pluginmanager.get_plugins()):
        return
    launcher, size = launched_by() or ("", 1)
    if config.option.ranks and size > 1:
        raise pytest.UsageError(
            f"--ranks starts jobs of its own, but {launcher} has already started {size} ranks. "
            "Leave out one of the two."
        )
    if size > 1 or (not config.option.ranks and (config.option.with_mpi or config.option.only_mpi)):
        config.option.with_mpi = not config.option.only_mpi  # or pytest-mpi would skip the marked tests
        config.pluginmanager.register(UnderMpiexec(size), _ROLE)
    else:
        config.pluginmanager.register(Controller(config), _ROLE)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.option.only_mpi:
        options.deselect(config, items, options.is_marked)


@pytest.fixture(scope="session")
def world(pytestconfig: pytest.Config) -> comm.Group:
    """The group of all ranks, `hp.world()`."""
    _require_ranks(pytestconfig, "world")
    return comm.world()


@pytest.fixture
def shared_path(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An empty folder that is the same on all ranks. Each rank's `tmp_path` is its own."""
    _require_ranks(pytestconfig, "shared_path")
    everyone = comm.world()
    return Path(everyone.broadcast(str(tmp_path_factory.mktemp("shared")) if everyone.rank == 0 else None))


def _require_ranks(config: pytest.Config, fixture: str) -> None:
    """Fail a test that lacks its marker. It would pass on one rank, whatever --ranks says."""
    if isinstance(config.pluginmanager.get_plugin(_ROLE), Controller):
        pytest.fail(f"The fixture {fixture} is for tests on ranks. Add @pytest.mark.mpi.", pytrace=False)
