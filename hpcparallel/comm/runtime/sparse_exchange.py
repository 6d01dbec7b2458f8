"""Sends bytes to a few ranks, which don't know in advance who is sending to them."""

import functools
from collections.abc import Mapping

import numpy as np

from ...errors import UnsupportedError
from . import control
from .agreement import propagate_errors
from .context import CommContext
from .mpi import MPI
from .observers import bookkeeping, record
from .progress import complete

_MAX_BYTES = 2**31 - 1  # MPI 3.1 counts in 32 bits
_WHAT = "a delivery"


def deliver(context: CommContext, messages: Mapping[int, bytes | bytearray]) -> dict[int, memoryview]:
    """Send each rank its message, and return the non-empty ones for this rank, by sender. Collective.

    A rank spends no Python time on the ranks that it exchanges nothing with.
    """
    if context.size == 1:
        return {0: memoryview(messages[0])} if messages.get(0) else {}
    with propagate_errors(context, "deliver") as counted:
        sent = np.zeros(context.size, np.int64)
        sent[list(messages)] = list(map(len, messages.values()))
        outgoing = bytearray().join(messages[rank] for rank in sorted(messages))
        counted.then(lambda: control.alltoall_ints(context, sent))
    with propagate_errors(context, "deliver") as agreement:
        received, ends = counted.result, np.cumsum(counted.result)
        if max(len(outgoing), ends[-1]) > _MAX_BYTES:
            raise UnsupportedError(f"A rank can't pass over {_MAX_BYTES:,} bytes of records at once.")
        # Open MPI takes two empty buffers, which have one address, for MPI_IN_PLACE.
        incoming = bytearray(ends[-1] + 1)
        out = outgoing, sent, np.cumsum(sent) - sent, MPI.BYTE
        into = incoming, received, ends - received, MPI.BYTE
        start = functools.partial(context.collectives.post, context.comm.Ialltoallv, out, into)
        agreement.then(lambda: complete(context, start(), _WHAT, out, into))
    arrived = {
        rank: memoryview(incoming)[ends[rank] - received[rank] : ends[rank]]
        for rank in np.flatnonzero(received).tolist()
    }
    out_sizes, in_sizes = (
        {rank: len(data) for rank, data in each.items() if rank != context.rank}
        for each in (messages, arrived)
    )
    record(context, _WHAT, bookkeeping(out_sizes, in_sizes))
    return arrived
