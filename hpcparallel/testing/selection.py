"""One test for each rank count, in place of each test that is marked mpi."""

import os
import re
from typing import Any

import pytest

from . import options

_RANK_COUNT = re.compile(r"(.*::.*?)(?:\[ranks=(\d+)\]|-ranks=(\d+)(\]))", re.DOTALL)


COLLECTED_AS = pytest.StashKey[str]()
"""The id of a test before any plugin changed it. The ranks know the test by this."""


class RemoteTest(pytest.Item):
    """A test at one rank count. It stands for `original`, which only the ranks run."""

    def __init__(self, *, original: pytest.Item, size: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.original, self.size = original, size
        self.id_on_ranks = original.stash.get(COLLECTED_AS, original.nodeid)
        self.own_markers.extend(original.own_markers)
        self.keywords.update(original.keywords)

    @classmethod
    def of(cls, item: pytest.Item, size: int) -> "RemoteTest":
        assert isinstance(item.parent, pytest.Collector)
        name, nodeid = _with_size(item.name, size), _with_size(item.nodeid, size)
        return cls.from_parent(item.parent, name=name, nodeid=nodeid, original=item, size=size)

    def runtest(self) -> None:
        pytest.fail("Another plugin took over this test, which must run in an MPI job.", pytrace=False)

    def reportinfo(self) -> tuple[os.PathLike[str] | str, int | None, str]:
        path, line, name = self.original.reportinfo()
        return path, line, _with_size(name, self.size)


def _with_size(name: str, size: int) -> str:
    return f"{name[:-1]}-ranks={size}]" if name.endswith("]") else f"{name}[ranks={size}]"


def split_size(nodeid: str) -> tuple[str, int | None]:
    """Return a node id without its rank count, and the count if it has one."""
    if found := _RANK_COUNT.fullmatch(nodeid):
        return found[1] + (found[4] or ""), int(found[2] or found[3])
    return nodeid, None


class RankSelection:
    """The rank counts at which each test runs.

    pytest and other plugins collect and select the original tests, so they see nothing unusual.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._default = config, options.rank_counts(config)
        self._arguments: list[tuple[str, int | None]] = []

    def take_sizes_from_arguments(self) -> None:
        """Note the rank counts in node ids such as `test_a.py::test_b[ranks=3]`, which pytest can't find."""
        config = self._config
        self._arguments = [split_size(argument) for argument in config.args]
        config.args[:] = dict.fromkeys(argument for argument, _ in self._arguments)
        # With --lf, this part of pytest drops the tests whose own ids didn't fail before we can add ours.
        if config.pluginmanager.has_plugin("lfplugin-collwrapper"):
            config.pluginmanager.unregister(name="lfplugin-collwrapper")

    def expand(self, items: list[pytest.Item]) -> None:
        """Put the marked tests last, once for each rank count, so that one job runs at a time."""
        marked = [item for item in items if options.is_marked(item)]
        remote = [RemoteTest.of(item, size) for item in marked for size in self._sizes(item)]
        items[:] = [item for item in items if not options.is_marked(item)]
        items += sorted(remote, key=lambda test: test.size)
        if added := remote[len(marked) :]:  # pytest counts the items in these reports
            self._config.hook.pytest_collectreport(report=pytest.CollectReport("", "passed", None, [*added]))
        unwanted = tuple(self._config.getoption("deselect") or ())
        options.deselect(self._config, items, lambda item: not item.nodeid.startswith(unwanted))

    def _sizes(self, item: pytest.Item) -> list[int]:
        if not any(size for _, size in self._arguments):
            return self._default
        asked = [size for argument, size in self._arguments if self._selects(argument, item)]
        sizes = [each for size in asked or [None] for each in ([size] if size else self._default)]
        return list(dict.fromkeys(sizes))

    def _selects(self, argument: str, item: pytest.Item) -> bool:
        path, _, name = argument.partition("::")
        own = item.nodeid.partition("::")[2]
        is_inside = item.path.is_relative_to(os.path.abspath(self._config.invocation_params.dir / path))
        return is_inside and (name in ("", own) or own.startswith((f"{name}::", f"{name}[")))
