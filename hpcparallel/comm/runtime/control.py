"""Collectives on the small values that steer a call. The ranks must have just agreed to make them.

Code that hasn't just voted uses the functions of `metadata`, which vote first.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

import numpy as np

from ...dtypes import Array
from ...errors import RemoteError, also_a
from .context import CommContext
from .failures import mark_shared
from .mpi import MPI
from .observers import EVERYONE, bookkeeping, observers, record
from .progress import complete

_FIRST_BYTES = 512
_MAX_UNCHECKED = 256 << 10


def broadcast_bytes(context: CommContext, data: bytes, root: int) -> bytearray:
    """Return the root's bytes. Short ones, which are the usual case, go in one message with their length."""
    first, room = bytearray(_FIRST_BYTES), _FIRST_BYTES - 8
    if context.rank == root:
        first[: 8 + min(len(data), room)] = len(data).to_bytes(8, "little") + data[:room]
    _broadcast(context, first, root)
    length = int.from_bytes(first[:8], "little")
    if length <= room:
        return first[8 : 8 + length]
    whole = _buffer(context, length)
    if context.rank == root:
        whole[:] = data
    _broadcast(context, whole, root)
    return whole


def broadcast_json(context: CommContext, value: Any, root: int) -> Any:
    data = json.dumps(value).encode() if context.rank == root else b""
    return json.loads(broadcast_bytes(context, data, root))


def allgather_ints(context: CommContext, *numbers: int, comm: MPI.Intracomm | None = None) -> Array:
    """Return an array with the `numbers` of each rank of the group, or of `comm`, as a row."""
    comm, own = comm or context.comm, np.array(numbers, np.int64)
    nbytes = comm.size * own.nbytes
    buffer = _buffer(context, nbytes) if comm == context.comm else bytearray(nbytes)
    rows = np.ndarray((comm.size, len(numbers)), np.int64, buffer)
    _finish(context, comm.Iallgather(own, rows), "an allgather", own.nbytes, nbytes - own.nbytes)
    return rows


def alltoall_ints(context: CommContext, rows: Array) -> Array:
    """Give each rank one row, and get one from each."""
    received = np.ndarray(rows.shape, rows.dtype, _buffer(context, rows.nbytes))
    nbytes = rows[1:].nbytes  # one row stays here
    _finish(context, context.comm.Ialltoall(rows, received), "an alltoall", nbytes, nbytes)
    return received


def allreduce_ints(context: CommContext, numbers: Array, op: MPI.Op) -> Array:
    result = np.ndarray(numbers.shape, numbers.dtype, _buffer(context, numbers.nbytes))
    request = context.comm.Iallreduce(numbers, result, op)
    _finish(context, request, "a reduction", numbers.nbytes, result.nbytes, numbers, result)
    return result


def allgather_json(context: CommContext, value: Any) -> list[Any]:
    """Return the JSON value of every rank. All are padded to the longest on the way."""
    own = json.dumps(value).encode() + b","
    (longest,) = allreduce_ints(context, np.array([len(own)]), MPI.MAX).tolist()
    own, joined = own.rjust(longest), _buffer(context, longest * context.size)
    request = context.comm.Iallgather(own, joined)
    _finish(context, request, "an allgather", longest, len(joined) - longest)
    return list(json.loads(b"[" + joined[:-1] + b"]"))


def _buffer(context: CommContext, nbytes: int) -> bytearray:
    """Allocate a buffer of the same size on all ranks.

    The vote is over, so the ranks must check separately that a large allocation has worked.
    """
    if nbytes <= _MAX_UNCHECKED:
        return bytearray(nbytes)
    buffer = bytearray()
    with contextlib.suppress(MemoryError):
        buffer = bytearray(nbytes)
    (failed,) = allreduce_ints(context, np.array([-1 if buffer else context.rank]), MPI.MAX)
    if failed >= 0:
        error = also_a(
            RemoteError, MemoryError, f"On rank {failed}: there is no room for {nbytes} more bytes."
        )
        raise mark_shared(error, context)
    return buffer


def _broadcast(context: CommContext, data: bytearray, root: int) -> None:
    sent = len(data) * (context.rank == root)
    _finish(context, context.comm.Ibcast(data, root), "a broadcast", sent, len(data) - sent)


def _finish(
    context: CommContext, request: MPI.Request, what: str, sent: int, received: int, *buffers: object
) -> None:
    complete(context, request, what, *buffers)
    if observers:
        record(context, what, bookkeeping({EVERYONE: sent}, {EVERYONE: received}))
