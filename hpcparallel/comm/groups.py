"""Group: the ranks that a call runs on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..device import blocks
from ..errors import ArgumentError, LayoutError, MessageError, UnknownNameError, UnsupportedError
from ..layout import Layout, Mesh
from ..layout.mesh import distinct_ranks
from ..layout.shapes import whole_number
from . import collectives
from .messaging import rpc, wire
from .messaging.channel import ChannelBase
from .messaging.mailbox import ANY, AnySource, Mailbox, Receiving, Sending, seconds
from .messaging.tags import users_tag
from .runtime import children, lifecycle
from .runtime.agreement import barrier, check_collective, propagate_errors
from .runtime.communicators import require_room_for_group, split, translate_no_room_errors
from .runtime.context import CommContext, describe_loss, open_contexts
from .runtime.failures import is_shared, mark_shared
from .runtime.launch import start_mpi
from .runtime.metadata import allreduce_ints, lease_tag
from .runtime.mpi import MPI
from .runtime.node import open_context
from .runtime.progress import finish_collective_tasks

_WORLD = "world"
_named: dict[str, Group | None] = {}


class Group:
    """Ranks that work together. `Group(comm)` wraps an mpi4py communicator, and is collective over it.

    It talks on its own duplicate of `comm`, installs no handlers and doesn't finalize MPI. Use a group
    from one thread at a time.
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        if not isinstance(comm, MPI.Intracomm) or not comm:
            raise UnsupportedError(
                f"Group wraps an mpi4py intracommunicator that has this rank, not {comm!r}."
            )
        with translate_no_room_errors():
            self._open(comm, None)

    def _open(self, comm: MPI.Intracomm, parent: CommContext | None) -> None:
        is_first = not open_contexts
        children.install()
        self.comm, self.context = comm, open_context(comm, parent)
        self.rank, self.size = self.context.rank, self.context.size
        self.node_rank, self.node_size = self.context.node.rank, len(self.context.node.ranks)
        self._mailbox = Mailbox(self.context)
        self._owns_comm = parent is not None
        self.is_guest = True
        self._is_end = False
        self._ends: dict[Sequence[int], Group | None] = {}
        if is_first or comm == MPI.COMM_WORLD:
            blocks.set_place_on_node(self.node_rank)

    @property
    def bytes_received(self) -> int:
        """How many bytes of data this rank has received from others in this group. Not collective."""
        return self.context.bytes_received

    def mesh(self, *names: str) -> Mesh:
        """A mesh of all the ranks, with axes as nearly equal as can be, largest first. Not collective."""
        if not names or len(set(map(str, names))) < len(names):
            raise LayoutError(
                f'Give a mesh one or more different axis names, as in mesh("x", "y"), not {names}.'
            )
        return Mesh(dict(zip(names, MPI.Compute_dims(self.size, len(names)), strict=True)))

    def subgroup(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """A group of `ranks`, numbered in that order, or None on the other ranks. Collective.

        `hp.group(name)` finds it again. Close it when you are done: MPI has room for only so many.
        """
        with check_collective(self.context, "subgroup") as agreement:
            members = self._members(ranks, "A subgroup")
            if name is not None and (not isinstance(name, str) or name == _WORLD or _open_group(name)):
                raise ArgumentError(
                    f"A subgroup's name must be a string that no open group has, not {name!r}."
                )
            if self.rank in members:
                require_room_for_group()
            agreement.update(ranks=members, name=name)
            agreement.then(lambda: self._split(members))
        made: Group | MPI.Exception | None = agreement.result
        with propagate_errors(self.context, "opening a subgroup"), translate_no_room_errors():
            if isinstance(made, MPI.Exception):
                raise made
        if name is not None:
            _named[name] = made
        return made

    def _split(self, members: Sequence[int]) -> Group | MPI.Exception | None:
        """Returns MPI's lack of room, which members meet together. Other errors may leave some waiting."""
        if not (comm := split(self.context, members)):
            return None
        made = Group.__new__(Group)
        try:
            made._open(comm, self.context)
        except MPI.Exception as error:
            return error
        made.is_guest = self.is_guest
        return made

    def close(self) -> None:
        """Finish moves in flight, drop unread messages and free the group. Collective. Safe to repeat.

        It then raises if values were left in the group's channels.
        """
        if lost := self._close():
            raise mark_shared(MessageError(describe_loss(lost)), self.context)

    def _close(self) -> int:
        """Returns how many values were lost."""
        if self.context not in open_contexts:
            return 0
        finish_collective_tasks(self.context)
        barrier(self.context, "close")
        if self._is_end:  # other channels have the same end, and ranks outside it can't know of this call
            return 0
        lost = int(allreduce_ints(self.context, np.array([self.context.undelivered]))[0])
        for end in filter(None, self._ends.values()):
            end._is_end = False
            lost += end._close()
        self.context.close()
        if self._owns_comm:
            self.comm.Free()
        return max(lost, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        elif is_shared(error, self.context):  # otherwise the other ranks won't come
            self._close()

    def __repr__(self) -> str:
        return f"<Group of {self.size}, on rank {self.rank}>"

    def barrier(self) -> None:
        """Wait for all ranks. Collective."""
        barrier(self.context, "barrier")

    def broadcast(self, value: Any = None, root: int = 0) -> Any:
        """A copy of the root's value on every rank, the root included. Collective."""
        return collectives.broadcast(self.context, value, root)

    def allgather(self, array: Any, axis: int = 0) -> Any:
        """All ranks' arrays joined along `axis`, on which their sizes may differ. Collective."""
        return collectives.gather(self.context, array, axis, None)

    def gather(self, array: Any, root: int = 0, axis: int = 0) -> Any:
        """Like `allgather` on the root, and None elsewhere. Collective."""
        return collectives.gather(self.context, array, axis, root)

    def scatter(
        self, value: Any = None, root: int = 0, axis: int = 0, *, sizes: Sequence[int] | None = None
    ) -> Any:
        """This rank's piece of the root's value. Collective.

        An array is cut along `axis` into `sizes`, or else evenly. A list has one value for each rank.
        """
        return collectives.scatter(self.context, value, root, axis, sizes)

    def alltoall(self, value: Any, axis: int = 0, *, sizes: Sequence[int] | None = None) -> Any:
        """Every rank scatters its value. Pieces of arrays are joined; lists give a list. Collective."""
        return collectives.alltoall(self.context, value, axis, sizes)

    def allreduce(self, array: Any, *, op: str = "sum") -> Any:
        """The "sum", "prod", "min", "max" or "mean" of all ranks' arrays, element by element. Collective.

        float16 and bfloat16 are combined in float32 and rounded once. NaN spreads, as in NumPy.
        """
        return collectives.reduce(self.context, array, op, None)

    def reduce(self, array: Any, root: int = 0, *, op: str = "sum") -> Any:
        """Like `allreduce` on the root, and None elsewhere. Collective."""
        return collectives.reduce(self.context, array, op, root)

    def reduce_scatter(
        self, array: Any, axis: int = 0, *, op: str = "sum", sizes: Sequence[int] | None = None
    ) -> Any:
        """This rank's piece of the `allreduce`, cut along `axis` into `sizes`, or else evenly. Collective."""
        return collectives.reduce_scatter(self.context, array, op, axis, sizes)

    def send(self, value: Any, dst: int, tag: int = 0) -> None:
        """Send a value. Not collective. Above 32 KiB of arrays, it waits for the receiver."""
        self._mailbox.send(wire.pack(value), self.context.check_rank(dst, "dst"), users_tag(tag)).wait()

    def isend(self, value: Any, dst: int, tag: int = 0) -> Sending:
        """Start sending a value. Not collective."""
        return self._mailbox.send(wire.pack(value), self.context.check_rank(dst, "dst"), users_tag(tag))

    def recv(
        self,
        src: int | AnySource,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        device: str | None = None,
    ) -> Any:
        """The next value with this tag from `src`, which may be `hp.ANY`. Not collective.

        Its arrays land in those of `out`, or else in new ones on `device` or the kind that they came from.
        A receive that times out, or whose `out` doesn't match, consumes nothing.
        """
        timeout = timeout if timeout is None else seconds(timeout)
        return self.irecv(src, tag, out=out, device=device).wait_or_withdraw(timeout)

    def irecv(
        self, src: int | AnySource, tag: int = 0, *, out: Any = None, device: str | None = None
    ) -> Receiving:
        """Post a `recv`. It advances whenever this rank waits in hpcparallel. Not collective."""
        sources = range(self.size) if src is ANY else (self.context.check_rank(src, "src"),)
        device = device and blocks.resolve(device)
        return self._mailbox.receive(sources, users_tag(tag), f"a message with tag {tag}", out, device)

    def serve(
        self, handlers: Mapping[str, Callable[..., Any]], *, callers: Iterable[int] | None = None
    ) -> None:
        """Answer calls in turn until each of `callers` (all other ranks) disconnects. Not collective."""
        rpc.serve(self._mailbox, handlers, range(self.size) if callers is None else callers)

    def call(self, dst: int, method: str, *values: Any, timeout: float | None = None) -> Any:
        """Run a method that `dst` serves, and return its result or raise its exception. Not collective."""
        may_give_up = seconds(timeout) is not None
        return rpc.start_call(
            self._mailbox, self.context.check_rank(dst, "dst"), method, values, may_give_up
        ).result(timeout)

    def icall(self, dst: int, method: str, *values: Any) -> rpc.Future:
        """Start a `call`, on a copy of the values. Not collective."""
        return rpc.start_call(
            self._mailbox, self.context.check_rank(dst, "dst"), method, values, snapshot=True
        )

    def disconnect(self, dst: int) -> None:
        """Tell the server `dst` that this rank will call no more. Not collective."""
        rpc.disconnect(self._mailbox, self.context.check_rank(dst, "dst"))

    def channel(
        self,
        producers: Iterable[int],
        consumers: Iterable[int],
        *,
        depth: int = 4,
        layout: Layout | None = None,
    ) -> Channel:
        """A queue that holds up to `depth` values of each producer. Collective; then only its ends take part.

        ShardedTensors arrive in `layout`, whose mesh has consumers' ranks, or else in blocks of dimension 0.
        """
        with check_collective(self.context, "channel") as agreement:
            ends = (
                self._members(producers, "A channel's producers"),
                self._members(consumers, "A channel's consumers"),
            )
            if both := sorted(set(ends[0]) & set(ends[1])):
                raise ArgumentError(
                    f"Ranks {both} are both producers and consumers. A rank can be at only one end."
                )
            if layout is not None and (
                self.context.check_layout(layout).partial or set(layout.mesh.ranks) - set(ends[1])
            ):
                raise LayoutError(
                    f"A channel's layout must be on its consumers {list(ends[1])}, "
                    f"with no sum pending, not {layout!r}."
                )
            agreement.update(
                producers=ends[0], consumers=ends[1], depth=whole_number(depth, "depth", 1), layout=layout
            )
            agreement.then(lambda: lease_tag(self.context))
        for end in ends:
            if end not in self._ends:
                self._ends[end] = made = self.subgroup(end)
                if made:
                    made._is_end = True
        channel = Channel(self._mailbox, agreement.result, *ends, agreement["depth"], layout)
        channel.group = self._ends[ends[0]] or self._ends[ends[1]]
        return channel

    def _members(self, ranks: Iterable[int], what: str) -> Sequence[int]:
        members = distinct_ranks(ranks)
        if not members:
            raise ArgumentError(f"{what} must have at least one rank.")
        self.context.check_rank(max(members), "A rank")
        return members


class Channel(ChannelBase):
    """Channel."""

    group: Group | None


def world() -> Group:
    """The group of all ranks. The first call is collective, and starts MPI unless mpi4py already has.

    From then on, an uncaught exception or a failing exit on one rank ends the whole job.
    """
    if not (everyone := _open_group(_WORLD)):
        start_mpi()
        everyone = _named[_WORLD] = Group(MPI.COMM_WORLD)
        everyone.is_guest = False
        lifecycle.install()
    return everyone


def group(name: str) -> Group | None:
    """The subgroup that was made with this name, or None on a rank outside it. Not collective.

    Ranks outside it can't know when it closes, so a closed one is found too, until another takes its name.
    """
    if name == _WORLD:
        return world()
    if name not in _named:
        raise UnknownNameError(f"No group is named {name!r}. There are {sorted(_named)}.")
    return _named[name]


def _open_group(name: str) -> Group | None:
    named = _named.get(name)
    return named if named and named.context in open_contexts else None


def as_group(given: Any) -> Group:
    """The group that a `group=` argument means."""
    if given is None:
        return world()
    if not isinstance(given, Group):
        raise UnsupportedError(
            f"group= takes an hp.Group, not {given!r}. Wrap a communicator with hp.Group(comm)."
        )
    return given
