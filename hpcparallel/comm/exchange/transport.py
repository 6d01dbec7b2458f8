"""The interface between a prepared move and the ways in which its data can travel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from ...device.memory import Memory
from ...dtypes import Array
from ...layout.planner.move import SubMeshes
from ..runtime.context import CommContext
from ..runtime.mpi import MPI
from ..runtime.progress import Steps
from ..runtime.shared_memory import Board, Segment
from ..runtime.tags import Lease


class Route:
    """What a transport may use of the move that runs it.

    Without a lease, the move is one that all ranks make in the same order and wait for. MPI keeps its
    messages apart from the next move's by their order, and it borrows the group's ring and board. With a
    lease it may be in flight beside any other, so all that it uses is its own.
    """

    context: CommContext
    what: str
    lease: Lease | None = None
    staging: Array = np.empty(0, np.uint8)
    ring: Segment | None = None
    board: Board | None = None
    comms: Mapping[SubMeshes, MPI.Intracomm] = MappingProxyType({})

    may_snapshot = False
    """Whether there is staging for all that is sent, so that `snapshot` can be set."""
    snapshot = False
    """Whether to copy all that is sent in the first step, after which the source may change."""
    is_synchronous = False
    """Whether a send ends only once it is received, so that its tag is then known to be free."""


class Transport(ABC):
    """One rank's part of a move, worked out for particular strides. It keeps nothing from run to run."""

    weight = 1
    """About how many parts of shards it describes, for the cache."""

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        """How much of `route.staging` a run needs. It allocates no other buffer."""
        return 0

    def connect(self, route: Route) -> None:  # noqa: B027
        """Get what a route with a lease can't borrow from the group. Collective, once agreed."""

    @abstractmethod
    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        """One run. It reports its traffic to `observers.record`."""
