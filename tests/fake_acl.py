"""A strict stand-in for pyACL, the `acl` module of Huawei's CANN toolkit.

It keeps the documented rules and gives no leeway. Device addresses can't be dereferenced, new memory holds
junk, and a queued copy reads and writes nothing until its stream is synchronised. A call that breaks a rule
returns an error status and is also listed in `violations`, so that ignoring the status hides nothing. The
runtime's answers about a context or a stream that is wrong or gone are not listed, since a caller has no
other way to ask.

Contexts follow the source of CANN's runtime. `set_device` counts references to a device's default context,
whose handle outlasts a reset. Other contexts' handles are addresses, which are used again. A context takes
its streams with it. Memory belongs to the device, and goes with the last of its contexts.
"""

import collections
import contextlib
import ctypes
import functools
import gc
import itertools
import sys
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from hpcparallel.device import devices

INVALID, UNINITIALISED, REPEATED_INIT, REPEATED_FINALIZE = 100000, 100001, 100002, 100037
BAD_DEVICE, NO_CONTEXT, WRONG_CONTEXT, OUT_OF_MEMORY, INTERNAL = 107001, 107002, 107003, 207001, 500000
INVALID_VALUE, INVALID_HANDLE, NOT_SUPPORTED, RELEASE_ERROR = 107000, 107017, 207000, 507007
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
JUNK, FREED = 0xA5, 0xDD


class Refusal(Exception):
    def __init__(self, status, broken_rule=None):
        self.status, self.broken_rule = status, broken_rule


class Allocation(NamedTuple):
    device: int
    data: np.ndarray


def require(condition, rule, status=INVALID):
    if not condition:
        raise Refusal(status, rule)


def api(values=0):
    """Decorate a pyACL call, which returns `values` results and then a status."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            name = method.__name__
            self.calls.append(name)
            try:
                if name not in ("init", "finalize"):
                    require(self.state != "new", "pyACL must be initialised", UNINITIALISED)
                    require(self.state == "running", None, UNINITIALISED)
                    require(all(type(each) is int for each in arguments), "arguments must be ints")
                self._fail_if_due(name)
                result, status = method(self, *arguments), 0
            except Refusal as refusal:
                if refusal.broken_rule:
                    self.violations.append(f"{name}{arguments}: {refusal.broken_rule}")
                result, status = (0,) * values if values > 1 else 0, refusal.status
            return status if values == 0 else (result, status) if values == 1 else (*result, status)

        call.is_api = True
        return call

    return decorate


class FakeAcl:
    def __init__(self, device_count=2, capacity=1 << 40, copies_rows=True):
        self.device_count, self.capacity, self.copies_rows = device_count, capacity, copies_rows
        self.state = "new"
        self.calls, self.violations = [], []
        self.devices = collections.Counter()
        self.contexts, self.streams, self.queues = {}, {}, {}
        self.device_memory, self.pinned_memory = {}, {}
        self.peak_pinned = self.bytes_copied = 0
        self.swept = 0  # the allocations and streams that went with their device
        self.unreleased = {}  # what was left at finalize
        self._failures, self._freed = [], []
        self._handles = itertools.count(0x1000, 0x10)
        self.default_contexts = [next(self._handles) for _ in range(device_count)]
        self._spare_contexts = []
        self._next_address = (1 << 60) + 64
        self._thread = threading.local()
        names = [name for name, method in vars(FakeAcl).items() if getattr(method, "is_api", False)]
        self.module = SimpleNamespace(init=self.init, finalize=self.finalize)
        self.module.rt = SimpleNamespace(
            **{n: getattr(self, n) for n in names if not hasattr(self.module, n)}
        )

    # What tests use

    def fail(self, name=None, after=0, times=1, status=INTERNAL):
        """Let `after` calls of that name pass, or of any name, and fail the next `times`."""
        self._failures.append(SimpleNamespace(name=name, after=after, times=times, status=status))

    def stop_failing(self):
        self._failures.clear()

    def launch_fill(self, address, nbytes, byte, stream):
        """Queue a user's kernel, which sets bytes."""
        self._queue(stream).append((self._find(self.device_memory, address, nbytes), np.uint8(byte)))

    def peek(self, address, nbytes):
        """Return device bytes without waiting for queued copies."""
        return self._find(self.device_memory, address, nbytes).copy()

    def leaks(self):
        held = {
            "device buffers": self.device_memory,
            "pinned buffers": self.pinned_memory,
            "streams": self.streams,
            "contexts": self.contexts,
            "devices": +self.devices,
        }
        return {kind: len(items) for kind, items in held.items() if items}

    # pyACL

    @api()
    def init(self, config_path=None):
        if self.state == "running":
            raise Refusal(REPEATED_INIT)
        require(self.state == "new", "a process initialises once", REPEATED_INIT)
        self.state = "running"

    @api()
    def finalize(self):
        require(self.state != "new", "finalize follows init", UNINITIALISED)
        require(self.state == "running", None, REPEATED_FINALIZE)
        self.unreleased, self.state = self.leaks(), "finalized"
        for index in range(self.device_count):
            self._tear_down(index, [context for context, device in self.contexts.items() if device == index])
        self.devices.clear()

    @api(1)
    def get_device_count(self):
        return self.device_count

    @api()
    def set_device(self, index):
        require(0 <= index < self.device_count, "the device must exist", BAD_DEVICE)
        self.devices[index] += 1
        self._thread.context = self.default_contexts[index]
        self.contexts[self.default_contexts[index]] = index

    @api(1)
    def get_device(self):
        return self._device()

    @api()
    def reset_device(self, index):
        require(self.devices[index], "the device must be set", RELEASE_ERROR)
        self.devices[index] -= 1
        if not self.devices[index]:
            self._tear_down(index, [self.default_contexts[index]])

    @api()
    def reset_device_force(self, index):
        require(self.devices.pop(index, 0), "the device must be set", RELEASE_ERROR)
        self._tear_down(index, [self.default_contexts[index]])

    @api(1)
    def create_context(self, index):
        require(0 <= index < self.device_count, "the device must exist", BAD_DEVICE)
        context = self._spare_contexts.pop() if self._spare_contexts else next(self._handles)
        self._thread.context, self.contexts[context] = context, index
        return context

    @api(1)
    def get_context(self):
        context = getattr(self._thread, "context", None)
        require(context in self.contexts, None, NO_CONTEXT)
        return context

    @api()
    def set_context(self, context):
        require(context, "the context can't be null")
        require(context in self.contexts, None, INVALID_VALUE)
        self._thread.context = context

    @api()
    def destroy_context(self, context):
        require(context in self.contexts, "the context must exist", NO_CONTEXT)
        require(context not in self.default_contexts, "a default context can't be destroyed", NO_CONTEXT)
        self._tear_down(self.contexts[context], [context])
        self._spare_contexts.append(context)

    @api(1)
    def create_stream(self):
        stream = next(self._handles)
        self.streams[stream], self.queues[stream] = self._context(), []
        return stream

    @api()
    def destroy_stream(self, stream):
        require(self.streams.get(stream) == self._context(), "the stream is the current context's")
        require(not self.queues[stream], "a stream is synchronised before it is destroyed")
        del self.streams[stream], self.queues[stream]

    @api()
    def synchronize_stream(self, stream):
        """The thread needs a context, but not the stream's."""
        require(stream in self.streams, None, INVALID_HANDLE)
        self._context()
        self._run(self.queues[stream])

    @api(2)
    def get_mem_info(self, attribute):
        require(attribute in (0, 1), "the attribute is DDR or HBM")
        return self._room(), self.capacity

    @api(1)
    def malloc(self, size, policy):
        require(size > 0 and policy in range(6), "the size must be positive, and the policy known")
        if self._footprint(size) > self._room():
            raise Refusal(OUT_OF_MEMORY)
        address = self._next_address
        self._next_address += (size // 128 + 2) * 128  # aligned to 64, and never to more
        self.device_memory[address] = Allocation(self._device(), np.full(size, JUNK, np.uint8))
        return address

    @api(1)
    def malloc_host(self, size):
        require(size > 0, "the size must be positive")
        spacious = np.full(size + 64, JUNK, np.uint8)
        data = spacious[-spacious.ctypes.data % 64 :][:size]
        self.pinned_memory[data.ctypes.data] = Allocation(self._device(), data)
        self.peak_pinned = max(self.peak_pinned, sum(each.data.size for each in self.pinned_memory.values()))
        return data.ctypes.data

    @api()
    def free(self, address):
        self._free(self.device_memory, address)

    @api()
    def free_host(self, address):
        # The memory is kept, so that a stale view reads FREED and doesn't crash.
        self._freed.append(self._free(self.pinned_memory, address))

    @api()
    def memcpy(self, target, room, source, count, kind):
        to, origin = self._ends(target, room, source, count, kind, self._any_host)
        to[...] = origin

    @api()
    def memcpy_async(self, target, room, source, count, kind, stream):
        require(target % 64 == 0 and source % 64 == 0, "both ends must be aligned to 64 bytes")
        pinned = functools.partial(self._find, self.pinned_memory)
        queue = self._queue(stream)
        queue.append(self._ends(target, room, source, count, kind, pinned))

    @api()
    def memcpy2d(self, target, target_pitch, source, source_pitch, width, height, kind):
        to, origin = self._rows(
            target, target_pitch, source, source_pitch, width, height, kind, self._any_host
        )
        to[...] = origin

    @api()
    def memcpy2d_async(self, target, target_pitch, source, source_pitch, width, height, kind, stream):
        queue, pinned = self._queue(stream), functools.partial(self._find, self.pinned_memory)
        queue.append(self._rows(target, target_pitch, source, source_pitch, width, height, kind, pinned))

    def _fail_if_due(self, name):
        for failure in self._failures:
            if failure.name in (None, name):
                failure.after -= 1
                if -failure.times <= failure.after < 0:
                    raise Refusal(failure.status)

    def _context(self):
        context = getattr(self._thread, "context", None)
        require(context in self.contexts, "the thread must have a current context", NO_CONTEXT)
        return context

    def _device(self):
        return self.contexts[self._context()]

    def _queue(self, stream):
        require(stream in self.streams, None, INVALID_HANDLE)
        require(self.streams[stream] == self._context(), None, WRONG_CONTEXT)
        return self.queues[stream]

    @staticmethod
    def _run(queue):
        while queue:
            target, source = queue.pop(0)
            target[...] = source

    def _tear_down(self, index, contexts):
        for stream in [stream for stream, context in self.streams.items() if context in contexts]:
            self.swept += self.streams.pop(stream) in self.default_contexts
            self._run(self.queues.pop(stream))
        for context in contexts:
            del self.contexts[context]
        if getattr(self._thread, "context", None) in contexts:
            self._thread.context = None
        for memory in () if index in self.contexts.values() else (self.device_memory, self.pinned_memory):
            for address in [address for address, each in memory.items() if each.device == index]:
                self._freed.append(memory.pop(address))
                self.swept += 1

    @staticmethod
    def _footprint(size):
        return -(-size // 32) * 32 + 32

    def _room(self):
        device = self._device()
        sizes = [each.data.size for each in self.device_memory.values() if each.device == device]
        return self.capacity - sum(map(self._footprint, sizes))

    def _free(self, memory, address):
        require(address in memory, "only a live allocation can be freed")
        data = memory[address].data
        queued = [end for queue in self.queues.values() for work in queue for end in work]
        require(not any(np.may_share_memory(data, end) for end in queued), "queued work still uses it")
        data[...] = FREED
        return memory.pop(address)

    def _ends(self, target, room, source, count, kind, host):
        require(0 < count <= room, "the count must be positive, and fit the target")
        require(kind in (TO_DEVICE, TO_HOST, ON_DEVICE), "a copy has the device at one end at least")
        to = self._end_of_copy(target, count, host if kind == TO_HOST else None)
        origin = self._end_of_copy(source, count, host if kind == TO_DEVICE else None)
        require(not np.may_share_memory(to, origin), "the two ends must not overlap")
        self.bytes_copied += count
        return to, origin

    def _rows(self, target, target_pitch, source, source_pitch, width, height, kind, host):
        require(self.copies_rows, None, NOT_SUPPORTED)
        require(
            0 < width <= min(target_pitch, source_pitch), "the width must be positive, and fit each pitch"
        )
        require(width <= 5_000_000 and 0 < height <= 5 << 20, "the width and the height are limited")
        require(kind in (TO_DEVICE, TO_HOST), "every product copies rows only between host and device")
        ends = []
        for address, pitch, host_kind in (target, target_pitch, TO_HOST), (source, source_pitch, TO_DEVICE):
            data = self._end_of_copy(
                address, (height - 1) * pitch + width, host if kind == host_kind else None
            )
            ends.append(np.lib.stride_tricks.as_strided(data, (height, width), (pitch, 1)))
        self.bytes_copied += width * height
        return ends

    def _end_of_copy(self, address, count, host):
        if host:
            return host(address, count)
        owner = self._allocation(self.device_memory, address, count)[1].device
        require(owner == self._device(), "the memory is the current device's")
        return self._find(self.device_memory, address, count)

    @staticmethod
    def _any_host(address, count):
        require(0 < address < 1 << 60, "the host end must be a host address")
        return np.frombuffer((ctypes.c_ubyte * count).from_address(address), np.uint8)

    def _allocation(self, memory, address, count):
        for start, allocation in list(memory.items()):
            if start <= address and address + count <= start + allocation.data.size:
                return start, allocation
        kind = "device" if memory is self.device_memory else "pinned"
        raise Refusal(INVALID, f"the range must lie within one live {kind} allocation")

    def _find(self, memory, address, count):
        start, allocation = self._allocation(memory, address, count)
        return allocation.data[address - start :][:count]


@contextlib.contextmanager
def installed(is_reset=False, **options):
    """Make `import acl` give a fresh fake. On the way out, shut it down and check that all was in order.

    `is_reset` says that the test resets a device, or ends pyACL, under its tensors.
    """
    fake = FakeAcl(**options)
    sys.modules["acl"] = fake.module
    try:
        yield fake
    finally:
        fake.stop_failing()
        devices.close_ascend()
        if fake.leaks():  # a traceback in a reference cycle may hold a view
            gc.collect()
            devices.close_ascend()
        del sys.modules["acl"]
    assert not fake.violations, fake.violations
    assert not fake.leaks(), f"leaked: {fake.leaks()}"
    assert is_reset or not (fake.unreleased or fake.swept), f"not released: {fake.unreleased or fake.swept}"
