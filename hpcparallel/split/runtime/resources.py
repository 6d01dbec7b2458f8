"""A rank's share of its node's cores and memory."""

import contextlib
import math
import os
import re
import resource
import socket
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from ...comm import CommContext, allgather_ints, allgather_json
from ...comm.runtime.launch import usable_cores

_LOCAL_SIZES = ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_CGROUPS = Path("/sys/fs/cgroup")

# This share of memory is used. The rest is for the interpreter, MPI's buffers and errors in the estimates.
_USABLE = 0.75


class NodeShare(NamedTuple):
    threads: int
    memory: int
    """The least memory that any rank has, so that all ranks make the same plan."""


def share_of_node(context: CommContext) -> NodeShare:
    """Return the threads and the memory that this rank may use. Collective."""
    host, cores = socket.gethostname(), sorted(usable_cores())
    everyone = allgather_json(context, [host, cores])
    neighbours = [theirs for name, theirs in everyone if name == host]
    # A subgroup doesn't see the job's other ranks, but the launcher tells how many there are.
    ranks = max(
        len(neighbours), *(int(n) if (n := os.environ.get(v, "")).isdigit() else 1 for v in _LOCAL_SIZES)
    )
    threads = threads_among(cores, neighbours, min([os.cpu_count() or 1, *_cpu_quotas()]), ranks)
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(asked):
        threads = min(threads, int(asked))
    memory = min([min(_free_bytes(), default=1 << 40) // ranks, *_free_address_space()])
    return NodeShare(threads, int(allgather_ints(context, max(int(memory * _USABLE), 1)).min()))


def threads_among(cores: list[int], neighbours: list[list[int]], usable: float, ranks: int) -> int:
    """Return this rank's number of threads.

    Each core is shared equally among the ranks that may run on it. `neighbours` includes this rank.
    """
    users = Counter(core for theirs in neighbours for core in theirs)
    own = sum(Fraction(1, users[core]) for core in cores)
    return max(1, math.floor(min(float(own), usable / ranks)))


def _free_bytes() -> Iterator[int]:
    if found := re.search(r"MemAvailable:\s*(\d+)", _text(Path("/proc/meminfo"))):
        yield int(found[1]) * 1024
    for folder in _cgroups("memory"):
        limit = _text(folder / "memory.max") or _text(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            # The page cache counts as used but can be reclaimed, so only anonymous memory is subtracted.
            used = re.search(r"^(?:anon|total_rss) (\d+)", _text(folder / "memory.stat"), re.MULTILINE)
            yield int(limit) - (int(used[1]) if used else 0)


def _free_address_space() -> Iterator[int]:
    status = _text(Path("/proc/self/status"))
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        limit, used = resource.getrlimit(kind)[0], re.search(rf"{field}:\s*(\d+)", status)
        if limit != resource.RLIM_INFINITY and used:
            yield limit - int(used[1]) * 1024


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroups("cpu"):
        old = [_text(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = _text(folder / "cpu.max").split() or old
        if quota.isdigit() and period.isdigit():
            yield int(quota) / int(period)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control group and those above it, by which Slurm and containers set limits."""
    for line in _text(Path("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (own, *own.parents))


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
