"""`Group`, the ranks that a call runs on, and `Channel`, whose two ends are groups."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from ..device import blocks
from ..errors import ArgumentError, LayoutError, MessageError, UnknownNameError, UnsupportedError
from ..layout import Layout, Mesh
from ..layout.mesh import distinct_ranks
from ..layout.shapes import whole_number
from .collective_methods import CollectiveMethods
from .message_methods import MessageMethods
from .messaging.channel import ChannelBase
from .messaging.mailbox import Mailbox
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
from .runtime.recovery import recover

_WORLD = "world"
_named: dict[str, Group | None] = {}


class Group(CollectiveMethods, MessageMethods):
    """A set of ranks that work together.

    Collective over `comm`. Most programs get their groups from `world` and `Group.subgroup` instead. A
    group that is made here installs no handlers and doesn't finalize MPI. Use a group from one thread at a
    time. A `with` block closes it at its end.

    Parameters
    ----------
    comm : mpi4py.MPI.Intracomm
        A communicator of your own. The group communicates on a duplicate, so its messages never meet yours.

    Attributes
    ----------
    rank : int
        This rank's number in the group, from 0.
    size : int
        The number of ranks.
    comm : mpi4py.MPI.Intracomm
        A communicator of the same ranks, for MPI calls of your own.
    node_rank : int
        This rank's number among the group's ranks on its node.
    node_size : int
        The number of the group's ranks on this rank's node.

    Examples
    --------
    >>> from mpi4py import MPI
    >>> with hp.Group(MPI.COMM_WORLD) as group:
    ...     print(group.size)
    2
    """

    def __init__(self, comm: MPI.Intracomm) -> None:
        if not isinstance(comm, MPI.Intracomm) or not comm:
            raise UnsupportedError(
                f"Group wraps an mpi4py intracommunicator that has this rank, not {comm!r}."
            )
        with translate_no_room_errors():
            self._open(comm, None)
        self.context.is_wanted = True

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
        self.context.at_recovery.append(lambda _: self._ends.clear())  # the ranks may have different ones
        if is_first or comm == MPI.COMM_WORLD:
            blocks.set_place_on_node(self.node_rank)

    @property
    def bytes_received(self) -> int:
        """The bytes of data that this rank has received from others in this group."""
        return self.context.bytes_received

    def mesh(self, *names: str) -> Mesh:
        """Return a mesh of all the group's ranks.

        Not collective.

        Parameters
        ----------
        *names : str
            The name of each axis.

        Returns
        -------
        Mesh
            Its axes are as nearly equal in size as they can be, with the largest first.

        Examples
        --------
        >>> world.mesh("x", "y")
        Mesh({'x': 2, 'y': 1})
        """
        if not names or len(set(map(str, names))) < len(names):
            raise LayoutError(
                f'Give a mesh one or more different axis names, as in mesh("x", "y"), not {names}.'
            )
        return Mesh(dict(zip(names, MPI.Compute_dims(self.size, len(names)), strict=True)))

    def subgroup(self, ranks: Iterable[int], *, name: str | None = None) -> Group | None:
        """Make a group of some of the ranks.

        Collective. Close the subgroup when you are done, because MPI limits the number of communicators.

        Parameters
        ----------
        ranks : iterable of int
            The members. They are numbered in this order.
        name : str, optional
            A name by which `group` finds it again.

        Returns
        -------
        Group or None
            None on the ranks that are not members.

        Examples
        --------
        >>> with world.subgroup([1, 0]) as swapped:
        ...     print(swapped.rank == 1 - world.rank)
        True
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
        if made:
            made.context.is_wanted = True
        return made

    def _split(self, members: Sequence[int]) -> Group | MPI.Exception | None:
        """Make the subgroup, or return the error if MPI has no room, which all members find together.

        Other errors are raised, because they may leave some members waiting.
        """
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
        """Finish the moves in flight, drop unread messages, and free the group.

        Collective. A second call does nothing. If values were left in the group's channels, this raises
        `MessageError` after closing.
        """
        if lost := self._close():
            raise mark_shared(MessageError(describe_loss(lost)), self.context)

    def _close(self) -> int:
        """Close the group, and return how many values were lost in its channels."""
        if self.context not in open_contexts:
            return 0
        finish_collective_tasks(self.context)
        barrier(self.context, "close")
        if self._is_end:  # other channels share this end, and outside ranks can't know of this call
            return 0
        self.context.is_wanted = False
        lost = int(allreduce_ints(self.context, np.array([self.context.undelivered]))[0])
        for end in filter(None, self._ends.values()):
            end._is_end = False
            lost += end._close()
        self.context.close()
        if self._owns_comm:
            self.comm.Free()
        return max(lost, 0)

    def recover(self) -> None:
        """Bring the ranks back into step, after an error or an interrupt that only some of them had.

        Collective. A rank that is still waiting for this one in another call raises `AbandonedError` there,
        and must then call this too. Every open group whose ranks are all in this one recovers with it.

        Tensors, halos and prepared moves stay usable. Messages that were unread and transfers that were in
        flight are dropped, and channels end. A tensor that an interrupted call was writing may be partly
        written.

        Examples
        --------
        >>> t = hp.distribute(np.arange(4), hp.Layout(world.mesh("x"), "x"))
        >>> try:
        ...     total = 1 / world.rank * t.sum()  # rank 0 never gets to the sum
        ... except (ZeroDivisionError, hp.Error):
        ...     world.recover()
        >>> t.gather()
        array([0, 1, 2, 3])
        """
        if self.context not in open_contexts or children.is_forked:
            self.context.require_usable()
        recover(self.context, self.comm)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.context.is_wanted = self._is_end
        if error is None:
            self.close()
        elif is_shared(error, self.context):  # otherwise the other ranks won't call close
            self._close()

    def __repr__(self) -> str:
        return f"<Group of {self.size}, on rank {self.rank}>"

    def channel(
        self,
        producers: Iterable[int],
        consumers: Iterable[int],
        *,
        depth: int = 4,
        layout: Layout | None = None,
    ) -> Channel:
        """Make a bounded queue from some ranks to others.

        Collective. After that, only the producers and the consumers take part.

        Parameters
        ----------
        producers, consumers : iterable of int
            The ranks that put values, and the ranks that take them. No rank may be both.
        depth : int, default 4
            The most values of each producer that may wait to be taken.
        layout : Layout, optional
            The layout in which a ShardedTensor arrives. Its mesh has consumers' ranks, numbered as in this
            group. The default is blocks of dimension 0.

        Returns
        -------
        Channel

        Examples
        --------
        >>> channel, taken = world.channel([0], [1]), None
        >>> if world.rank == 0:
        ...     with channel:
        ...         for step in range(3):
        ...             channel.put(step)
        ... else:
        ...     taken = list(channel)
        >>> world.broadcast(taken, root=1)
        [0, 1, 2]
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
    """A bounded queue from producers to consumers, which `Group.channel` makes.

    Not collective, except for a ShardedTensor: all producers put it together, and all consumers get it. Any
    other value goes to one consumer, the least busy. A consumer iterates over the channel, until every
    producer has closed it. A `with` block closes it, unless the block raises.

    Attributes
    ----------
    producers, consumers : sequence of int
        The ranks at each end.
    depth : int
        The most values of each producer that may wait to be taken.
    layout : Layout or None
        The layout in which a ShardedTensor arrives, if one was given.
    group : Group or None
        The subgroup of this rank's own end, or None if the rank is at neither end. Channels with the same
        end share it, so it stays open until the group that made them closes.
    """

    group: Group | None


def world() -> Group:
    """Return the group of all ranks.

    Collective on the first call, which starts MPI unless mpi4py already has. From then on, an uncaught
    exception or a failing exit on one rank ends the whole job.

    Returns
    -------
    Group

    Examples
    --------
    >>> world = hp.world()
    >>> world.size
    2
    >>> world.allgather(world.rank)
    array([0, 1])
    """
    if not (everyone := _open_group(_WORLD)):
        start_mpi()
        everyone = _named[_WORLD] = Group(MPI.COMM_WORLD)
        everyone.is_guest = False
        lifecycle.install()
    return everyone


def group(name: str) -> Group | None:
    """Return the subgroup that was made with a given name.

    Not collective. Ranks outside a subgroup can't know when it closes. So a closed one is found too, until
    another takes its name.

    Parameters
    ----------
    name : str
        The name that was given to `Group.subgroup`, or "world".

    Returns
    -------
    Group or None
        None on a rank outside the subgroup.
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
    """Return the group that a `group=` argument means."""
    if given is None:
        return world()
    if not isinstance(given, Group):
        raise UnsupportedError(
            f"group= takes an hp.Group, not {given!r}. Wrap a communicator with hp.Group(comm)."
        )
    return given
