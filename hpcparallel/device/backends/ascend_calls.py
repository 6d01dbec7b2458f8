"""Calls of pyACL, each in the right context. Every call returns a status as its last value.

A thread has one current context, which also fixes its device. It belongs to the user, so it is put back
after each call. A thread that had none keeps the one that was used, because pyACL can't clear it.
"""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from ...errors import DeviceError

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
ALIGNMENT = 64  # allocations and both ends of a queued copy of one run need this alignment
HUGE_PAGES_FIRST = 0
OTHER_CONTEXT = 107003

_UNINITIALISED, _ALREADY_INITIALISED, _ALREADY_FINALIZED = 100001, 100002, 100037
_INVALID, _NO_CONTEXT, _INVALID_HANDLE = 107000, 107002, 107017
_MEANINGS = {
    100000: "invalid parameter",
    _UNINITIALISED: "not initialised",
    _INVALID: "invalid parameter",
    107001: "no such device",
    _NO_CONTEXT: "no context",
    OTHER_CONTEXT: "the stream belongs to another context",
    _INVALID_HANDLE: "invalid handle",
    200000: "allocation failed",
    207000: "not supported",
    207001: "out of device memory",
    207004: "no device",
}

_acl: Any = None
_ours_to_finalize = False


class GoneError(DeviceError):
    """Other code has destroyed the context or the stream of a call."""


def runtime() -> Any:
    """Return `acl.rt`, and start pyACL on first use."""
    global _acl, _ours_to_finalize
    if _acl is None:
        try:
            acl = importlib.import_module("acl")
        except ImportError as error:
            raise DeviceError(
                f"Device 'ascend' needs pyACL, the module acl, which can't be imported ({error}).\n"
                "Install Huawei's CANN toolkit and source its set_env.sh. pip has no working package of it."
            ) from error
        if (status := acl.init()) != _ALREADY_INITIALISED:
            checked("init", status)
        _acl, _ours_to_finalize = acl, status == 0
    return _acl.rt


def finalize() -> None:
    """End pyACL, unless another library started it."""
    global _acl
    acl, _acl = _acl, None
    if acl is not None and _ours_to_finalize and (status := acl.finalize()) != _ALREADY_FINALIZED:
        checked("finalize", status)


def checked(call: str, result: Any) -> Any:
    """Return the values of a pyACL call without its status, and raise if the call failed."""
    *values, status = result if isinstance(result, tuple) else (result,)
    if status == 0:
        return values[0] if len(values) == 1 else values
    meaning = f" ({_MEANINGS[status]})" if status in _MEANINGS else ""
    failure = f"acl.{call} failed with status {status}{meaning}."
    is_dead_context = call == "rt.set_context" and status in (_INVALID, _NO_CONTEXT)
    if is_dead_context or status in (_UNINITIALISED, _INVALID_HANDLE):
        raise GoneError(
            f"{failure} Other code has reset the device or ended pyACL, so the device's tensors are lost.\n"
            "Call acl.rt.reset_device once for each acl.rt.set_device of your own, and acl.finalize last."
        )
    raise DeviceError(f"{failure} CANN's log has the details.")


def current_context() -> int | None:
    context, status = runtime().get_context()
    return None if status == _NO_CONTEXT else int(checked("rt.get_context", (context, status)))


def callers_context(index: int) -> int | None:
    """Return the thread's context, if it is one of that device."""
    context = current_context()
    return context if context and checked("rt.get_device", runtime().get_device()) == index else None


@contextlib.contextmanager
def keeping_context() -> Iterator[int | None]:
    """Give the thread's context, and make it current again at the end."""
    previous = current_context()
    try:
        yield previous
    finally:
        if previous is not None:
            runtime().set_context(previous)  # this fails only if it no longer exists


def attempt(context: int, name: str, *arguments: int) -> Any:
    """Call a function of `acl.rt` in `context`, and return its result unchecked."""
    function = getattr(runtime(), name)
    if current_context() == context:
        return function(*arguments)
    with keeping_context():
        checked("rt.set_context", runtime().set_context(context))
        return function(*arguments)


def call(context: int, name: str, *arguments: int) -> Any:
    return checked(f"rt.{name}", attempt(context, name, *arguments))
