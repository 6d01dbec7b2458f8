"""Staging slots that the ranks of a node share: a sender packs into its own, and the receiver unpacks."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import weakref
from typing import cast

import numpy as np

from ..dtypes import Array
from .link import Link
from .mpi import MPI
from .roll_call import translate

SLOT_BYTES = 1 << 20
SLOTS = 2
FOLDER = "/dev/shm"

_rings: weakref.WeakKeyDictionary[Link, Ring] = weakref.WeakKeyDictionary()

Ring = dict[int, Array]
"""The slots of each rank on this node. It is empty where they can't be shared."""


def ring_of(link: Link) -> Ring:
    """Collective the first time."""
    if link not in _rings:
        link.barrier("sharing memory")  # what follows blocks, and would not advance messages
        node = node_of(link.comm)
        _rings[link] = _share(node, link.comm) if node.size > 1 else {}
        node.Free()
    return _rings[link]


def drop_ring(link: Link) -> None:
    _rings.pop(link, None)


def node_of(comm: MPI.Intracomm) -> MPI.Intracomm:
    """Collective. A new communicator of the ranks that share this one's memory."""
    return cast("MPI.Intracomm", comm.Split_type(MPI.COMM_TYPE_SHARED))


def _share(node: MPI.Intracomm, comm: MPI.Intracomm) -> Ring:
    """A file that is unlinked at once stands in for an MPI window.

    It leaves nothing behind when the job is killed, needs no one-sided component of the MPI library, and
    reserves its pages, so that a small /dev/shm means messages and not a SIGBUS.
    """
    share = SLOTS * SLOT_BYTES
    name, mapped = bytearray(256), None
    with contextlib.ExitStack() as stack:
        if node.rank == 0:
            with contextlib.suppress(OSError):
                file = stack.enter_context(tempfile.NamedTemporaryFile(prefix="hpcparallel-", dir=FOLDER))
                file.truncate(share * node.size)
                name[:] = os.fsencode(file.name).ljust(len(name), b"\0")
        node.Bcast(name)
        with contextlib.suppress(OSError), open(bytes(name.rstrip(b"\0")), "r+b") as shared:
            os.posix_fallocate(shared.fileno(), share * node.rank, share)
            mapped = mmap.mmap(shared.fileno(), share * node.size)
        everywhere = np.array(mapped is not None, np.int32)
        node.Allreduce(MPI.IN_PLACE, everywhere, MPI.MIN)
    if mapped is None or not everywhere:
        return {}
    slots = np.frombuffer(mapped, np.uint8).reshape(node.size, share)
    return dict(zip(translate(range(node.size), node, comm), slots, strict=True))
