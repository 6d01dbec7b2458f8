"""Copies and fills, which wait only where CUDA does. The rules depend on the kinds of memory."""

import ctypes

import numpy as np
from cupy_backends.cuda.api import runtime

from . import devices, memory, streams
from .errors import ILLEGAL_ADDRESS, INVALID_PITCH, INVALID_VALUE, cuda_error
from .hooks import runtime_call

# Whether the source and the target are on a device.
_DIRECTIONS = {
    runtime.memcpyHostToHost: (False, False),
    runtime.memcpyHostToDevice: (False, True),
    runtime.memcpyDeviceToHost: (True, False),
    runtime.memcpyDeviceToDevice: (True, True),
}


def _on_device(allocation):
    return allocation is not None and allocation.on_device


def _require_live(*allocations):
    for allocation in filter(None, allocations):
        if memory.holding(allocation.address) is not allocation:
            raise cuda_error(ILLEGAL_ADDRESS, f"memory from {allocation.kind} went while a copy was queued")


def _copy(target, target_pitch, source, source_pitch, width, height, kind, stream, *, blocking):
    """Copy `height` rows of `width` bytes."""
    stream = streams.stream_of(stream)
    if not width or not height:
        return
    to = memory.spanning(target, (height - 1) * target_pitch + width)
    origin = memory.spanning(source, (height - 1) * source_pitch + width)
    direction = _on_device(origin), _on_device(to)
    if kind != runtime.memcpyDefault and direction != _DIRECTIONS[kind]:
        raise cuda_error(INVALID_VALUE, f"the memory doesn't suit a copy of kind {kind}")
    into = memory.array_at(target, (height, width), np.uint8, (target_pitch, 1))
    rows = memory.array_at(source, (height, width), np.uint8, (source_pitch, 1))
    if target != source and np.shares_memory(into, rows):
        raise cuda_error(INVALID_VALUE, "the source and the target overlap")

    # CUDA takes pageable data at once, though it may reach the device later.
    if staged := origin is None and _on_device(to):
        if blocking:
            streams.wait_for(*stream.awaited())
        rows = rows.copy()

    def action():
        _require_live(to, origin)
        into[...] = rows

    work = stream.queue(action)
    if to is None or not any(direction) or (blocking and not staged and not all(direction)):
        streams.wait_for(work)


@runtime_call("memcpy")
def copy(target, source, size, kind):
    _copy(target, size, source, size, size, 1, kind, 0, blocking=True)


@runtime_call("memcpyAsync")
def copy_async(target, source, size, kind, stream):
    _copy(target, size, source, size, size, 1, kind, stream, blocking=False)


@runtime_call("memcpy2D", "memcpy2DAsync")
def copy_rows(target, target_pitch, source, source_pitch, width, height, kind, stream=None):
    if not all(width <= pitch <= devices.MAX_PITCH for pitch in (target_pitch, source_pitch)):
        raise cuda_error(
            INVALID_PITCH, f"rows of {width} bytes have pitches {target_pitch} and {source_pitch}"
        )
    _copy(
        target, target_pitch, source, source_pitch, width, height, kind, stream or 0, blocking=stream is None
    )


@runtime_call("memcpyPeer", "memcpyPeerAsync")
def copy_between_devices(target, target_device, source, source_device, size, stream=0):
    copy_async(target, source, size, runtime.memcpyDeviceToDevice, stream)


@runtime_call("memset", "memsetAsync")
def fill(address, value, size, stream=0):
    stream = streams.stream_of(stream)
    if not size:
        return
    if not (allocation := memory.spanning(address, size)):
        raise cuda_error(INVALID_VALUE, "a device can't fill pageable host memory")

    def action():
        _require_live(allocation)
        ctypes.memset(address, value, size)

    stream.queue(action)
