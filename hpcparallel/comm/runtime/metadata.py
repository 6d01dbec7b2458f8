"""Collectives on small values, for the runtime's own use. Each votes first, so it can be called anywhere."""

import gc
from collections.abc import Callable
from typing import Any, TypeVar

from ...dtypes import Array
from ...errors import ArgumentError
from . import control, failures
from .agreement import agree, fingerprint
from .context import CommContext
from .mpi import MPI
from .tags import Lease

T = TypeVar("T")


def broadcast_json(context: CommContext, value: Any, root: int = 0) -> Any:
    return _agreed(context, "broadcast_json", lambda: control.broadcast_json(context, value, root))


def allgather_json(context: CommContext, value: Any) -> list[Any]:
    return _agreed(context, "allgather_json", lambda: control.allgather_json(context, value))


def allgather_ints(context: CommContext, *numbers: int) -> Array:
    """Return an array with each rank's `numbers` as a row."""
    return _agreed(context, "allgather_ints", lambda: control.allgather_ints(context, *numbers))


def allreduce_ints(context: CommContext, numbers: Array) -> Array:
    """Return the sum of `numbers` over all ranks."""
    return _agreed(context, "allreduce_ints", lambda: control.allreduce_ints(context, numbers, MPI.SUM))


def lease_tag(context: CommContext) -> Lease:
    """Lease a tag that no rank is using. Collective, once agreed.

    The ranks communicate only once every tag has been given out, to learn which are still held.
    """
    tags = context.tags
    if lease := tags.lease_shared():
        return lease
    gc.collect()
    tags.start_over(control.allreduce_ints(context, tags.held(), MPI.BOR))
    if lease := tags.lease_shared():
        return lease
    error = ArgumentError(
        f"The group has {len(tags.shared):,} halos, channels and prepared moves, "
        "and MPI has tags for no more.\nClose or drop those that are no longer needed."
    )
    raise failures.mark_shared(error, context)


def _agreed(context: CommContext, call: str, action: Callable[[], T]) -> T:
    result: T = agree(context, fingerprint(call, {}), action, context.checks)
    return result
