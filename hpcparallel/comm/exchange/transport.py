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
    """The resources of a move that its transports may use.

    A move without a lease is one that all ranks start in the same order and wait for. That order keeps its
    messages apart from the next move's, and it borrows the group's ring and board. A move with a lease may be
    in flight beside any other, so it owns all that it uses.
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
    """The rough number of parts of shards that it describes, which is its weight in the cache."""

    def staging_bytes(self, route: Route, source: Memory, target: Memory) -> int:
        """Return how much of `route.staging` a run needs. It allocates no other buffer."""
        return 0

    def connect(self, route: Route) -> None:  # noqa: B027
        """Get what a route with a lease can't borrow from the group. Collective, once agreed."""

    @abstractmethod
    def steps(self, route: Route, source: Memory, target: Memory) -> Steps:
        """Return the steps of one run, which reports its traffic to `observers.record`."""
