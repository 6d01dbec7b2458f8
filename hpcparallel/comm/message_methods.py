"""The messages and remote calls of a `Group`, as users call them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..device import blocks
from .messaging import rpc, wire
from .messaging.mailbox import ANY, AnySource, Mailbox, Receiving, Sending, seconds
from .messaging.tags import users_tag
from .runtime.context import CommContext


class MessageMethods:
    context: CommContext
    size: int
    _mailbox: Mailbox

    def send(self, value: Any, dst: int, tag: int = 0) -> None:
        """Send a value to one rank.

        Not collective. If the value has more than 32 KiB of arrays, this waits for the receiver. Messages
        from one sender with one tag arrive in order.

        Parameters
        ----------
        value : object
            An array, a scalar, a string, bytes, None, or a tuple, list or dict of such values.
        dst : int
            The rank that receives it.
        tag : int, default 0
            A number from 0 to 2**63 - 1, which the receiver must name too.

        Examples
        --------
        >>> other = 1 - world.rank
        >>> world.send({"u": np.arange(3)}, other)
        >>> world.recv(other)
        {'u': array([0, 1, 2])}
        """
        self._mailbox.send(wire.pack(value), self.context.check_rank(dst, "dst"), users_tag(tag)).wait()

    def isend(self, value: Any, dst: int, tag: int = 0) -> Sending:
        """Start a `send`, and return without waiting for the receiver.

        Not collective. Leave the value's arrays unchanged until the send has finished.

        Parameters
        ----------
        value, dst, tag
            As in `send`.

        Returns
        -------
        Sending
        """
        return self._mailbox.send(wire.pack(value), self.context.check_rank(dst, "dst"), users_tag(tag))

    def recv(
        self,
        src: int | AnySource,
        tag: int = 0,
        *,
        out: Any = None,
        timeout: float | None = None,
        device: str | None = None,
    ) -> Any:
        """Receive the next value that has a given tag.

        Not collective. A receive that times out, or whose `out` doesn't match, consumes nothing.

        Parameters
        ----------
        src : int or ANY
            The rank that sends it, or `hp.ANY` for any rank.
        tag : int, default 0
            The tag that the sender gave.
        out : object, optional
            Arrays to receive into, with the same structure, shapes and dtypes as the value.
        timeout : float, optional
            The seconds to wait before raising `WaitTimeoutError`. The default is HPCPARALLEL_TIMEOUT.
        device : str, optional
            The device for new arrays. By default it is the kind of device that they were sent from.

        Returns
        -------
        object
            The value.

        Examples
        --------
        >>> sending = world.isend(np.ones(2), 1 - world.rank, tag=5)
        >>> buffer = np.empty(2)
        >>> world.recv(hp.ANY, tag=5, out=buffer)
        array([1., 1.])
        >>> sending.wait()
        """
        timeout = timeout if timeout is None else seconds(timeout)
        return self.irecv(src, tag, out=out, device=device).wait_or_withdraw(timeout)

    def irecv(
        self, src: int | AnySource, tag: int = 0, *, out: Any = None, device: str | None = None
    ) -> Receiving:
        """Start a `recv`, and return without waiting for the value.

        Not collective. The receive advances whenever this rank waits in hpcparallel.

        Parameters
        ----------
        src, tag, out, device
            As in `recv`.

        Returns
        -------
        Receiving
        """
        sources = range(self.size) if src is ANY else (self.context.check_rank(src, "src"),)
        device = device and blocks.resolve(device)
        return self._mailbox.receive(sources, users_tag(tag), f"a message with tag {tag}", out, device)

    def serve(
        self, handlers: Mapping[str, Callable[..., Any]], *, callers: Iterable[int] | None = None
    ) -> None:
        """Answer remote calls, one at a time, until every caller has disconnected.

        Not collective. A handler's exception is raised in its caller, and the server goes on.

        Parameters
        ----------
        handlers : mapping of str to callable
            The function for each method name.
        callers : iterable of int, optional
            The ranks that may call. By default they are all other ranks.

        Examples
        --------
        >>> result = None
        >>> if world.rank == 0:
        ...     world.serve({"add": lambda a, b: a + b})
        ... else:
        ...     result = world.call(0, "add", 2, 3)
        ...     world.disconnect(0)
        >>> world.broadcast(result, root=1)
        5
        """
        rpc.serve(self._mailbox, handlers, range(self.size) if callers is None else callers)

    def call(self, dst: int, method: str, *values: Any, timeout: float | None = None) -> Any:
        """Run a method on a rank that is in `serve`, and wait for its result.

        Not collective. If the handler raises, this raises `RemoteError`.

        Parameters
        ----------
        dst : int
            The rank that serves.
        method : str
            The name of the handler.
        *values : object
            The handler's arguments. Each is a value that `send` takes.
        timeout : float, optional
            The seconds to wait before raising `WaitTimeoutError`. The default is HPCPARALLEL_TIMEOUT.

        Returns
        -------
        object
            What the handler returned.
        """
        may_give_up = seconds(timeout) is not None
        return rpc.start_call(
            self._mailbox, self.context.check_rank(dst, "dst"), method, values, may_give_up
        ).result(timeout)

    def icall(self, dst: int, method: str, *values: Any) -> rpc.Future:
        """Start a `call`, and return without waiting for its result.

        Not collective. The values are copied, so you may change them at once.

        Parameters
        ----------
        dst, method, *values
            As in `call`.

        Returns
        -------
        Future
        """
        return rpc.start_call(
            self._mailbox, self.context.check_rank(dst, "dst"), method, values, snapshot=True
        )

    def disconnect(self, dst: int) -> None:
        """Tell a server that this rank will make no more calls.

        Not collective.

        Parameters
        ----------
        dst : int
            The rank that serves.
        """
        rpc.disconnect(self._mailbox, self.context.check_rank(dst, "dst"))
