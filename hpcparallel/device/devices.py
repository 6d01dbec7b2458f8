"""Device names, the devices that this process has opened, and their streams."""

import atexit
import contextlib
import os
import re
import sys
import threading
import weakref
from typing import Any, Protocol, Self

from ..dtypes import Array
from ..errors import ArgumentError, DeviceError, also_a
from .addresses import host_bytes
from .backends import ascend, cpu, cuda
from .interface import Backend
from .pools import Pool

_KINDS = {"cpu": cpu, "cuda": cuda, "ascend": ascend}
_NAME = re.compile(r"cpu|(cuda|ascend)(?::([0-9]{1,9}))?")

# Launchers give a process its rank within its node in these. Slurm's comes last, as srun may start mpiexec.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "FLUX_TASK_LOCAL_ID",
    "SLURM_LOCALID",
)

_opened: dict[str, "Device"] = {}
_opening = threading.Lock()
_place_on_node: int | None = None


class _Releasable(Protocol):
    def release(self) -> None: ...


class Device:
    """An open device, with its pools and its default stream."""

    def __init__(self, kind: str, index: int, backend: Backend) -> None:
        self.kind, self.index, self.backend = kind, index, backend
        self.name = _full_name(kind, index)
        self.pool = Pool(backend, self.name)
        self.pinned = Pool(backend, self.name, pinned=True)
        self.tensors: weakref.WeakSet[_Releasable] = weakref.WeakSet()
        self.streams: weakref.WeakSet[Stream] = weakref.WeakSet()
        self.stream = Stream(self)

    def synchronize(self) -> None:
        self.backend.synchronize()

    def staging(self, nbytes: int) -> Array:
        """Return pinned host bytes, which go back to their pool when the last view of them goes."""
        buffer = self.pinned.allocate(max(nbytes, 1), self)
        return host_bytes(buffer.address, nbytes, buffer)

    def close(self) -> bool:
        """Release all that is on the device, in the vendor's order, and return whether that was possible."""
        with contextlib.ExitStack() as releases:
            for tensor in list(self.tensors):
                releases.callback(tensor.release)
        self.pool.empty_cache()
        self.pinned.empty_cache()
        if self.pool.in_use or self.pinned.in_use:
            return False  # an array still views the memory, and MPI may be reading it
        for stream in list(self.streams):
            stream.close()
        self.backend.close()
        return True


class Stream:
    """A queue of work on one device, which runs in order.

    Not collective. A `with` block closes the stream at its end.

    Parameters
    ----------
    device : str
        "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
    native : object, optional
        A CuPy stream or a pyACL stream handle to borrow. It is never destroyed here. By default a new
        stream is made.

    Examples
    --------
    >>> from hpcparallel.device import Stream
    >>> with Stream("cpu") as stream, hp.DeviceTensor.empty(4, "f4", "cpu", stream=stream) as tensor:
    ...     print(tensor.stream is stream)
    True
    """

    _native: Any = None

    def __init__(self, device: "str | Device", *, native: Any = None) -> None:
        self._device = device if isinstance(device, Device) else open_device(device)
        self._owned = native is None
        if native is not None and self._device.backend.handle_of(native) is None:
            raise ArgumentError(
                f"{native!r} is not a stream of {self.device}.\n"
                f"Make one with hpcparallel.device.Stream({self.device!r})."
            )
        backend = self._device.backend
        self._native = backend.create_stream() if native is None else backend.borrow_stream(native)
        self._device.streams.add(self)

    def __repr__(self) -> str:
        return f"Stream({self.device!r}, {'closed' if self._native is None else hex(self.handle)})"

    @property
    def device(self) -> str:
        """The device's full name, such as "cuda:0"."""
        return self._device.name

    @property
    def native(self) -> Any:
        """The vendor's own object: a CuPy stream, or pyACL's handle."""
        return self._device.backend.native_of(self.opened())

    def opened(self) -> Any:
        """Internal: return the stream as its backend knows it."""
        if self._native is None:
            raise DeviceError(
                f"This stream of {self.device} was closed. Close it after its tensors' last use."
            )
        return self._native

    @property
    def handle(self) -> int:
        """The integer that a vendor kernel takes as its stream."""
        return self._device.backend.handle_of(self.native) or 0

    def context(self) -> int | None:
        """Internal: return the context in which the stream takes work, or the device's once it is closed."""
        return self._device.backend.context_of(self._native)

    def synchronize(self) -> None:
        """Wait for all work that is queued on the stream.

        Not collective.
        """
        if self._native is not None:
            self._device.backend.synchronize(self._native)

    def close(self) -> None:
        """Wait for the stream, and destroy it unless it is borrowed.

        Not collective. A second call does nothing. A `with` block and garbage collection call this too.
        """
        self.synchronize()
        native, self._native = self._native, None
        if native is not None and self._owned:
            self._device.backend.destroy_stream(native)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.close()


def set_place_on_node(place: int) -> None:
    """Record this process's rank within its node, which picks the device for a name without a number."""
    global _place_on_node
    _place_on_node = place


def _place() -> int:
    """Return this process's rank within its node. Until MPI has started, only the launcher knows it."""
    if _place_on_node is not None:
        return _place_on_node
    return next((int(text) for name in _LOCAL_RANKS if (text := os.environ.get(name, "")).isdecimal()), 0)


def open_device(name: str) -> Device:
    """Return the device of that name, and open it on first use."""
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    kind, number = _parse(name)
    count = _KINDS[kind].device_count()
    index = _place() % count if number is None else number
    if index >= count:
        raise DeviceError(
            f"There is no device {name!r}: this process sees {count}, numbered from 0.\n"
            f"Write {kind!r} without a number to share them out among the ranks of a node."
        )
    if kind == "cuda" and number is None:
        cuda.make_current(index)  # the caller can't do this, as it doesn't know the number
    with _opening:
        if (full_name := _full_name(kind, index)) not in _opened:
            _opened[full_name] = _open(kind, index)
        return _opened[full_name]


def stream_on(device: Device, stream: Any) -> Stream:
    """Return a user's `stream=` argument as a stream of `device`."""
    if stream is None:
        return device.stream
    if not isinstance(stream, Stream):
        return Stream(device, native=stream)
    if stream.device != device.name:
        raise ArgumentError(
            f"A tensor on {device.name} can't use a stream of {stream.device}.\n"
            f"Make one with hpcparallel.device.Stream({device.name!r})."
        )
    return stream


def pool_of(device: str, *, pinned: bool = False) -> Pool:
    """Return the pool from which a device's tensors get their memory.

    Not collective.

    Parameters
    ----------
    device : str
        "cpu", "cuda", "cuda:N", "ascend" or "ascend:N".
    pinned : bool, default False
        If True, return the pool of the device's pinned staging buffers on the host instead.

    Returns
    -------
    Pool

    Examples
    --------
    >>> from hpcparallel.device import pool_of
    >>> pool = pool_of("cpu")
    >>> before = pool.in_use
    >>> with hp.DeviceTensor.empty(1024, "f4", "cpu"):
    ...     print(pool.in_use - before)
    4096
    """
    opened = open_device(device)
    return opened.pinned if pinned else opened.pool


@atexit.register
def close_ascend() -> None:
    """Shut pyACL down in the order that it requires. The other kinds of device clean up by themselves."""
    names = [name for name, device in _opened.items() if device.kind == "ascend"]
    closed = [name for name in names if _opened[name].close()]
    for name in closed:
        del _opened[name]
    if closed == names:
        ascend.finalize()


def _open(kind: str, index: int) -> Device:
    backend = _KINDS[kind].open_backend(index)
    try:
        return Device(kind, index, backend)
    except BaseException:
        backend.close()
        raise


def _parse(name: object) -> tuple[str, int | None]:
    if not isinstance(name, str) or not (match := _NAME.fullmatch(name)):
        raise also_a(
            DeviceError,
            ValueError,
            f"There is no device {name!r}. Devices are 'cpu', 'cuda', 'cuda:N', 'ascend' and 'ascend:N'.",
        )
    return match[1] or "cpu", int(match[2]) if match[2] else None


def _full_name(kind: str, index: int) -> str:
    return kind if kind == "cpu" else f"{kind}:{index}"
