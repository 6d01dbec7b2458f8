"""Redistribution: a move between two layouts that is prepared once, and run many times."""

from __future__ import annotations

import contextlib
import functools
from typing import Self

from ..comm import check_collective
from ..comm.exchange.persistent import prepare_persistent
from ..comm.exchange.prepared import PreparedMove
from ..comm.runtime.failures import is_shared
from ..comm.runtime.progress import Task, advance_background
from ..device import blocks
from ..errors import SECONDS_TO_SHARE_A_FAILURE, ArgumentError, Error, UnsupportedError
from ..layout import Layout
from .lost_writes import note_write, stop_watching
from .sharded import ShardedTensor, check_out, check_redistribution

# A kept move copies its input and its result. For larger shards, that costs more than it saves.
_LARGEST_SHARD_KEPT = 256 << 10
_MOST_MOVES_KEPT = 16


class Redistribution:
    """A move of a tensor into another layout, prepared once and run as often as you like.

    Collective. The ranks agree, plan and allocate here, and never again. A `with` block closes the move.

    Parameters
    ----------
    t : ShardedTensor
        The source. Each run moves its current values.
    layout : Layout
        The layout of the result.
    out : ShardedTensor, optional
        The tensor that each run fills. Leave it out if you can: the ranks of a node then write straight
        into a new one, so each element is copied once. GPUs do so with any `out`. Sums always go through
        MPI, and so do broadcasts on the host.
    max_buffer : int, optional
        How many bytes a rank may hold beside the two shards. The default is 32 MiB.

    Examples
    --------
    >>> mesh = world.mesh("x")
    >>> t = hp.zeros((4, 4), hp.Layout(mesh, "x"))
    >>> with hp.Redistribution(t, hp.Layout(mesh, None, "x")) as move:
    ...     for step in range(2):
    ...         t += 1
    ...         print(move.run().sum())
    16.0
    32.0
    """

    def __init__(
        self,
        t: ShardedTensor,
        layout: Layout,
        out: ShardedTensor | None = None,
        max_buffer: int | None = None,
    ) -> None:
        if not isinstance(t, ShardedTensor):
            raise UnsupportedError(
                f"Redistribution moves a ShardedTensor, not a {type(t).__name__}.\nUse hp.distribute."
            )
        context = t.group.context
        with check_collective(context, "Redistribution") as agreement:
            plan, max_buffer = check_redistribution(t, layout, max_buffer)
            if out is not None:
                check_out(out, t, layout, t.dtype)
            agreement.update(shape=t.shape, dtype=t.dtype, src=t.layout, dst=layout, max_buffer=max_buffer)
            agreement.update(out="new" if out is None else "given")
        stop_watching(t)  # every run reads it
        given = None if out is None else out.local
        self._preparation = functools.partial(
            prepare_persistent, context, plan, t.local, max_buffer=max_buffer, what="a Redistribution"
        )
        move, target = self._preparation(given)
        self._out = ShardedTensor(target, t.shape, layout, t.group) if out is None else out
        self._move: PreparedMove | None = move
        self._task: Task | None = None
        self._has_run, self._recoveries = False, context.recoveries
        self._identity = context.recoveries, move.lease and move.lease.number

    @property
    def out(self) -> ShardedTensor:
        """The tensor that every run fills. It is yours between runs, and after `close`."""
        return self._out

    def run(self) -> ShardedTensor:
        """Move the current values.

        Collective.

        Returns
        -------
        ShardedTensor
            `out`.
        """
        self._ready().run()
        self._has_run = True
        note_write(self._out)
        return self._out

    def start(self) -> None:
        """Begin a run.

        Collective, but it waits for no rank. Until the run has ended, you may read `t` and make other calls,
        but not write `t` or touch `out`. The run advances only within hpcparallel's calls, and not within
        your own MPI calls.
        """
        self._task = self._ready().start()

    def test(self) -> bool:
        """Advance the run that was started.

        Not collective.

        Returns
        -------
        bool
            Whether the run has ended.
        """
        advance_background()  # a peer may be waiting for another move first
        if self._task and not self._task.advance():
            self._out.group.context.poll()
            return False
        self.wait()
        return True

    def wait(self) -> ShardedTensor:
        """Wait for the end of the run that was started.

        Not collective: ranks may wait for their moves in any order.

        Returns
        -------
        ShardedTensor
            `out`.
        """
        if self._task:
            self._task.wait()
            self._task, self._has_run = None, True
            note_write(self._out)
        elif not self._has_run:
            raise ArgumentError("This Redistribution has not been started. Call start() first, or run().")
        return self._out

    def close(self) -> None:
        """Wait for any run that was started, and free the buffers.

        Not collective. Safe to repeat.
        """
        if self._task and self._task.is_current:
            self.wait()
        self._move = self._task = None
        vars(self).pop("_preparation", None)  # it holds the source

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        task = self._task
        if task and error and not is_shared(error, task.context):
            # The other ranks may never start this run. If they don't, the wait abandons the group.
            self._task = None
            with contextlib.suppress(Error):
                task.wait(SECONDS_TO_SHARE_A_FAILURE)
        self.close()

    def __repr__(self) -> str:
        state = "in flight" if self._task else "ready" if self._move else "closed"
        return f"<Redistribution into {self._out!r}, {state}>"

    def _ready(self) -> PreparedMove:
        if self._move is None:
            raise ArgumentError("This Redistribution has been closed. Make a new one.")
        if self._recoveries != (context := self._move.context).recoveries:
            self._move = self._prepare_again(self._move)
        if self._task:
            raise ArgumentError("This Redistribution is in flight. Call wait() before you run it again.")
        if context.refusal or context.limits_threads:
            context.require_usable()
        self._out._touch()
        return self._move

    def _prepare_again(self, old: PreparedMove) -> PreparedMove:
        """Replace a move whose counters and communicators a recovery has left behind. Collective."""
        with check_collective(old.context, "preparing a Redistribution again") as agreement:
            agreement.update(which=self._identity)
        move, _ = self._preparation(self._out.local)
        self._task, self._recoveries = None, old.context.recoveries
        return move


def redistribute_often(t: ShardedTensor, layout: Layout) -> ShardedTensor:
    """Redistribute a tensor, for a call that is likely to be repeated with other tensors. Collective.

    A group on one node keeps its first few small moves. It never replaces one, because making one is slow.
    """
    context, key = t.group.context, (t.shape, t.dtype, t.layout, layout)
    if (kept := context.kept_moves.get(key)) is None:
        largest = max(each.place(t.shape).largest() for each in (t.layout, layout)) * t.dtype.itemsize
        has_board = context.node.board and context.node.stages_in_shared_memory
        if not has_board or largest > _LARGEST_SHARD_KEPT or len(context.kept_moves) == _MOST_MOVES_KEPT:
            return t.redistribute(layout)
        source = ShardedTensor(blocks.empty(t.local.shape, t.dtype, "cpu"), t.shape, t.layout, t.group)
        kept = context.kept_moves[key] = source.local, Redistribution(source, layout)
    block, move = kept
    with check_collective(context, "a move") as agreement:
        blocks.assign(block, t.local)
        agreement.then(move.run)
    return ShardedTensor(blocks.copy_to(move.out.local, t.device), t.shape, layout, t.group)
