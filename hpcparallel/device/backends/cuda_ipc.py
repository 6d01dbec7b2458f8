"""CUDA IPC, by which a process writes into the GPU memory of another on its node."""

import collections
import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .cuda_calls import library

HANDLE_WORDS = 9
"""A handle is this many integers: CUDA's 64 bytes, which name an allocation, and an offset into that."""

_exported: collections.deque[tuple[Callable[[], bool], object]] = collections.deque()


def handle_of(array: Any) -> list[int] | None:
    """Return the handle of a CuPy array's first element, or None if CUDA can't share such memory.

    It shares only what cudaMalloc has allocated, as the pools of CuPy and PyTorch do by default.
    """
    runtime = library().cuda.runtime
    with contextlib.suppress(ImportError, runtime.CUDARuntimeError), array.device:
        # An array is usually a part of a pool's allocation.
        status, base, _ = importlib.import_module("cuda.bindings.driver").cuMemGetAddressRange(array.data.ptr)
        if not status:
            words = np.frombuffer(runtime.ipcGetMemHandle(int(base)), np.int64)
            return [*words.tolist(), array.data.ptr - int(base)]
    return None


def open_handle(handle: list[int], beside: Any, mappings: contextlib.ExitStack) -> int | None:
    """Return the address of another process's array for the GPU of `beside`, or None if that can't reach it.

    The address is valid until `mappings` is closed.
    """
    runtime, device = library().cuda.runtime, beside.device
    *words, offset = handle

    def close() -> None:
        with device:
            runtime.deviceSynchronize()  # an interrupted move may have left copies queued
            runtime.ipcCloseMemHandle(base)

    try:
        with device:
            base: int = runtime.ipcOpenMemHandle(np.array(words, np.int64).tobytes())
    except runtime.CUDARuntimeError:
        return None
    mappings.callback(close)
    return base + offset


def keep_until(is_closed: Callable[[], bool], array: object) -> None:
    """Keep an exported array until its peers have closed their handles, as CUDA requires."""
    if not is_closed():
        _exported.append((is_closed, array))


def release_closed() -> None:
    # The garbage collector and other threads may change the queue meanwhile.
    for _ in range(len(_exported)):
        with contextlib.suppress(IndexError):
            keep_until(*_exported.popleft())
