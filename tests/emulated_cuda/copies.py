"""Copies and fills, which wait only where CUDA does. The rules depend on the kinds of memory."""

import ctypes

from cupy_backends.cuda.api import runtime

from . import memory, streams
from .errors import ILLEGAL_ADDRESS, INVALID_VALUE, cuda_error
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


def _copy(target, source, size, kind, stream, *, blocking):
    stream = streams.stream_of(stream)
    if not size:
        return
    to, origin = memory.spanning(target, size), memory.spanning(source, size)
    direction = _on_device(origin), _on_device(to)
    if kind != runtime.memcpyDefault and direction != _DIRECTIONS[kind]:
        raise cuda_error(INVALID_VALUE, f"the memory doesn't suit a copy of kind {kind}")
    if target != source and abs(target - source) < size:
        raise cuda_error(INVALID_VALUE, "the source and the target overlap")

    # CUDA takes pageable data at once, though it may reach the device later.
    staged = origin is None and _on_device(to)
    data = bytes((ctypes.c_char * size).from_address(source)) if staged else source

    def action():
        _require_live(to, origin)
        ctypes.memmove(target, data, size)

    if staged and blocking:
        streams.wait_for(*stream.awaited())
    work = stream.queue(action)
    if to is None or not any(direction) or (blocking and not staged and not all(direction)):
        streams.wait_for(work)


@runtime_call("memcpy")
def copy(target, source, size, kind):
    _copy(target, source, size, kind, 0, blocking=True)


@runtime_call("memcpyAsync")
def copy_async(target, source, size, kind, stream):
    _copy(target, source, size, kind, stream, blocking=False)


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
