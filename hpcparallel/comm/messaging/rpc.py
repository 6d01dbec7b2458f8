"""Remote calls over messages. Each reply has a tag of its own, so a late one is never taken for another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...errors import ArgumentError, RemoteError, UnknownNameError
from ..runtime import failures
from . import wire
from .mailbox import Mailbox, Receiving
from .tags import REQUEST_TAG, reply_tag

# In a request, the ticket numbers the call. In a reply, it says how the call went.
_GOODBYE = 0
_RETURNED, _RAISED, _UNKNOWN = range(3)

_tickets = itertools.count(1)


class Future:
    """The result of a remote call that `Group.icall` has started.

    Not collective. `test` and `wait` are other names for `done` and `result`.
    """

    def __init__(self, reply: Receiving, method: str) -> None:
        self._reply, self._method = reply, method

    def done(self) -> bool:
        """Return whether `result` would return or raise at once.

        Not collective.

        Returns
        -------
        bool
        """
        return self._reply.test()

    def result(self, timeout: float | None = None) -> Any:
        """Wait for the call, and return what the handler returned.

        Not collective. If the handler raised, this raises `RemoteError`.

        Parameters
        ----------
        timeout : float, optional
            The seconds to wait before raising `WaitTimeoutError`, after which you may ask again. The
            default is HPCPARALLEL_TIMEOUT.

        Returns
        -------
        object
        """
        value = self._reply.wait(timeout=timeout)
        outcome, server = self._reply.ticket, self._reply.source
        if outcome == _RETURNED:
            return value
        if outcome == _UNKNOWN:
            raise UnknownNameError(f"rank {server} serves no method {self._method!r}. It has {value}.")
        heading = f"{self._method!r} failed on rank {server} with {value['text']}"
        raise failures.rebuild(value, f"{heading}\n\nOn rank {server}: {value['traceback']}", RemoteError)

    test, wait = done, result


def start_call(mailbox: Mailbox, server: int, method: str, values: tuple[Any, ...], snapshot: bool) -> Future:
    if not isinstance(method, str):
        raise ArgumentError(f"A method is named by a string, not {method!r}.")
    if server == mailbox.context.rank:
        raise ArgumentError(f"rank {server} can't call itself, because it can't serve while it waits.")
    ticket = next(_tickets)
    mailbox.send(wire.pack((method, *values)), server, REQUEST_TAG, ticket, snapshot=snapshot)
    future = Future(mailbox.receive((server,), reply_tag(ticket), f"the reply to {method!r}"), method)
    mailbox.push()
    return future


def disconnect(mailbox: Mailbox, server: int) -> None:
    mailbox.send(wire.pack(None), server, REQUEST_TAG, _GOODBYE)


def serve(mailbox: Mailbox, handlers: Mapping[str, Callable[..., Any]], callers: Iterable[int]) -> None:
    if not isinstance(handlers, Mapping) or not all(
        isinstance(k, str) and callable(v) for k, v in handlers.items()
    ):
        raise ArgumentError(
            f'serve takes a dict from names to functions, such as {{"pull": pull}}, not {handlers!r}.'
        )
    connected = {mailbox.context.check_rank(caller, "A caller") for caller in callers} - {
        mailbox.context.rank
    }
    while connected:
        request = mailbox.receive(connected, REQUEST_TAG, "a call or a disconnect")
        value = request.wait_or_withdraw(None)
        assert request.source is not None
        if request.ticket == _GOODBYE:
            connected.remove(request.source)
            continue
        outcome, reply = _handle(handlers, *value)
        # The reply is copied, so the next handler may change what this one returned, and no caller can block
        # the server.
        mailbox.send(reply, request.source, reply_tag(request.ticket), outcome, snapshot=True)
        mailbox.push()


def _handle(handlers: Mapping[str, Callable[..., Any]], method: str, *values: Any) -> tuple[int, wire.Packet]:
    if method not in handlers:
        return _UNKNOWN, wire.pack(sorted(handlers))
    try:
        return _RETURNED, wire.pack(handlers[method](*values))
    except Exception as error:
        return _RAISED, wire.pack(failures.describe(error))
