"""The plugin's command-line options and ini settings, and the arguments of the marker `mpi`."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

import pytest

T = TypeVar("T")

MARKER = (
    "mpi(min_size=1, timeout=None): run the test on the ranks of an MPI job. "
    "It is skipped on fewer than min_size ranks, and fails after timeout seconds."
)
COLLECT_ALIKE = "The tests and their parameters must not depend on the rank, the job's size or chance."


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("hpcparallel", "tests on MPI ranks")
    group.addoption(
        "--ranks",
        type=parse_rank_counts,
        metavar="N[,N...]",
        help="run the tests marked mpi in a job of each of these sizes (default: the ini setting mpi_ranks)",
    )
    group.addoption(
        "--mpi-timeout",
        type=_parse_seconds,
        metavar="SECONDS",
        help="time limit of each test marked mpi, or 0 for none (default: the ini setting mpi_timeout)",
    )
    parser.addini("mpi_ranks", "default of --ranks (2)", default="2")
    parser.addini("mpi_timeout", "default of --mpi-timeout (300)", default="300")


def add_options_of_pytest_mpi(parser: pytest.Parser) -> None:
    """Add the options of pytest-mpi, unless it or a conftest has."""
    known = parser.parse_known_args([])
    group = parser.getgroup("hpcparallel")
    if not hasattr(known, "with_mpi"):
        group.addoption("--with-mpi", action="store_true", help="run all tests here, as one rank of mpiexec")
    if not hasattr(known, "only_mpi"):
        group.addoption("--only-mpi", action="store_true", help="the same, for only the tests marked mpi")


def parse_rank_counts(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(
            f"rank counts are whole numbers from 1 up, with commas between, as in 2,3, not {text!r}"
        )
    return list(dict.fromkeys(map(int, words)))


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except (TypeError, ValueError):
        seconds = math.nan
    if not seconds >= 0:
        raise argparse.ArgumentTypeError(f"a time limit is a number of seconds, or 0 for none, not {text!r}")
    return seconds or math.inf


def _setting(config: pytest.Config, option: str, ini: str, parse: Callable[[str], T]) -> T:
    try:
        value: T = config.getoption(option) or parse(config.getini(ini))
    except (argparse.ArgumentTypeError, TypeError) as error:
        raise pytest.UsageError(f"{ini}: {error}") from None
    return value


def rank_counts(config: pytest.Config) -> list[int]:
    return _setting(config, "ranks", "mpi_ranks", parse_rank_counts)


def default_time_limit(config: pytest.Config) -> float:
    return _setting(config, "mpi_timeout", "mpi_timeout", _parse_seconds)


def time_limit(item: pytest.Item) -> float:
    """Return the seconds that a test may take, with its set-up and tear-down."""
    for mark in item.iter_markers("mpi"):
        if mark.kwargs.get("timeout") is not None:
            try:
                return _parse_seconds(mark.kwargs["timeout"])
            except argparse.ArgumentTypeError as error:
                raise pytest.UsageError(f"{item.nodeid}: {error}") from None
    return default_time_limit(item.config)


def is_marked(item: pytest.Item) -> bool:
    return item.get_closest_marker("mpi") is not None


def skip_if_too_few(item: pytest.Item, size: int) -> None:
    """Apply `min_size`, as pytest-mpi does."""
    for mark in item.iter_markers("mpi"):
        if mark.args:
            raise ValueError("The marker mpi takes no positional arguments. Write mpi(min_size=2).")
        if size < (min_size := mark.kwargs.get("min_size") or 1):
            reason = f"needs at least {min_size} ranks, and the job has {size}"
            raise pytest.skip.Exception(reason, _use_item_location=True)


def deselect(config: pytest.Config, items: list[pytest.Item], keeps: Callable[[pytest.Item], bool]) -> None:
    if dropped := [item for item in items if not keeps(item)]:
        items[:] = filter(keeps, items)
        config.hook.pytest_deselected(items=dropped)
