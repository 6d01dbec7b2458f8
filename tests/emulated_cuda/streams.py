"""Streams and events. Queued work runs as late as CUDA allows, and in the least helpful order that it allows.

Each piece of work names those that must run before it. A synchronisation runs what it covers, and no more.
"""

import heapq
import itertools
import threading
import time

from . import devices, pages
from .errors import INVALID_HANDLE, NOT_READY, cuda_error
from .hooks import runtime_call

# A loop that polls must end, but one look must not do the job of a wait.
POLLS = 10

_LEGACY, _PER_THREAD = (0, 1), 2
_NON_BLOCKING = 1
_numbers = itertools.count(1)
_handles = itertools.count(0x10000, 0x10)
_faults = []  # of work that has run, for the next synchronisation to raise


class Work:
    def __init__(self, action, after, reach):
        self.number = next(_numbers)
        self.action, self.reach = action, reach
        self.after = {each for each in after if _pending(each)}
        self.done = False
        self.polls = 0


class Stream:
    def __init__(self, device, flags=0):
        self.device, self.flags = device, flags
        self.last = None
        self.destroyed = False

    def predecessors(self):
        """Return the work that new work must follow. The legacy stream and blocking ones take turns."""
        legacy = _legacy[self.device]
        if self is legacy:
            return [each.last for each in _on(self.device) if not each.flags & _NON_BLOCKING]
        return [self.last] if self.flags & _NON_BLOCKING else [self.last, legacy.last]

    def queue(self, action=None, *, after=None, reach=range(devices.COUNT)):
        """Queue a function, which may touch the memory of the devices in `reach`."""
        self.last = Work(action, [*self.predecessors(), after], reach)
        return self.last

    def awaited(self):
        """Return the work that a wait for this stream covers."""
        return self.predecessors() if self is _legacy[self.device] else [self.last]


class Event:
    def __init__(self):
        self.device = devices.current()
        self.work = self.time = None


_legacy = [Stream(device) for device in range(devices.COUNT)]
_streams = {}
_events = {}


def _pending(work):
    return work is not None and not work.done


def _on(device):
    return [_legacy[device], *(each for each in _streams.values() if each.device == device)]


def stream_of(handle):
    if handle in _LEGACY:
        return _legacy[devices.current()]
    if handle == _PER_THREAD:
        return _streams.setdefault((threading.get_ident(), devices.current()), Stream(devices.current()))
    if handle not in _streams or _streams[handle].destroyed:
        raise cuda_error(INVALID_HANDLE, f"there is no stream {handle:#x}")
    return _streams[handle]


def on_current_device(handle):
    stream = stream_of(handle)
    if stream.device != devices.current():
        raise cuda_error(INVALID_HANDLE, f"device {devices.current()} got a stream of device {stream.device}")
    return stream


def _event_of(handle):
    if handle not in _events:
        raise cuda_error(INVALID_HANDLE, f"there is no event {handle:#x}")
    return _events[handle]


def _finish(targets):
    """Run this work and all that it follows. Of the work that is ready, the newest runs first.

    So work that should have waited for older work, and didn't, runs before it.
    """
    followers = {work: [] for work in targets if _pending(work)}
    unseen, ready = list(followers), []
    while unseen:
        work = unseen.pop()
        work.after = set(filter(_pending, work.after))
        for earlier in work.after:
            if earlier not in followers:
                unseen.append(earlier)
            followers.setdefault(earlier, []).append(work)
        if not work.after:
            heapq.heappush(ready, (-work.number, work))
    try:
        while ready:
            _, work = heapq.heappop(ready)
            _run(work)
            for later in followers[work]:
                later.after.remove(work)
                if not later.after:
                    heapq.heappush(ready, (-later.number, later))
    finally:
        pages.open_only(())


def _run(work):
    action, work.action, work.done = work.action, None, True
    if action:
        pages.open_only(work.reach)
        try:
            action()
        except Exception as error:
            _faults.append(error)


def wait_for(*targets):
    _finish(targets)
    if _faults:
        first = _faults[0]
        _faults.clear()
        raise first


def finish_device(device):
    """Run a device's work. Its faults are kept for later, since a destructor may be the caller."""
    _finish([stream.last for stream in _on(device)])


def _poll(targets):
    pending = list(filter(_pending, targets))
    for work in pending:
        work.polls += 1
    if any(work.polls < POLLS for work in pending):
        return NOT_READY
    _finish(pending)
    return 0


@runtime_call("deviceSynchronize")
def synchronize_device():
    wait_for(*(stream.last for stream in _on(devices.current())))


@runtime_call("streamCreate", "streamCreateWithFlags", "streamCreateWithPriority")
def create_stream(flags=0, priority=0):
    for handle in [key for key, each in _streams.items() if each.destroyed and not _pending(each.last)]:
        del _streams[handle]
    _streams[handle := next(_handles)] = Stream(devices.current(), flags)
    return handle


@runtime_call("streamDestroy")
def destroy_stream(handle):
    stream_of(handle).destroyed = True  # its work stays queued


@runtime_call("streamGetFlags")
def flags_of(handle):
    return stream_of(handle).flags


@runtime_call("streamIsCapturing")
def is_capturing(handle):
    return False


@runtime_call("streamSynchronize")
def synchronize_stream(handle):
    wait_for(*stream_of(handle).awaited())


@runtime_call("streamQuery")
def query_stream(handle):
    return _poll(stream_of(handle).awaited())


@runtime_call("streamWaitEvent")
def wait_for_event(stream, event, flags=0):
    stream_of(stream).queue(after=_event_of(event).work)


@runtime_call("eventCreate", "eventCreateWithFlags")
def create_event(flags=0):
    _events[handle := next(_handles)] = Event()
    return handle


@runtime_call("eventDestroy")
def destroy_event(handle):
    _event_of(handle)
    del _events[handle]


@runtime_call("eventRecord")
def record_event(event, stream):
    event, stream = _event_of(event), stream_of(stream)
    if event.device != stream.device:
        raise cuda_error(INVALID_HANDLE, f"an event of device {event.device} got a stream of {stream.device}")
    event.work = stream.queue(lambda: setattr(event, "time", time.perf_counter()))


@runtime_call("eventSynchronize")
def synchronize_event(handle):
    wait_for(_event_of(handle).work)


@runtime_call("eventQuery")
def query_event(handle):
    return _poll([_event_of(handle).work])


@runtime_call("eventElapsedTime")
def milliseconds_between(start, end):
    start, end = _event_of(start), _event_of(end)
    if not (start.work and end.work):
        raise cuda_error(INVALID_HANDLE, "an event was never recorded")
    if _pending(start.work) or _pending(end.work):
        raise cuda_error(NOT_READY, "an event is still queued")
    return 1000 * (end.time - start.time)
