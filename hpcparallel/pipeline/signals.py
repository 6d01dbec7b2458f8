"""The signals with which a scheduler announces that time is up."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Within the block, SIGUSR1 and SIGTERM call `stop`. Python allows that in the main thread alone."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as restoring:
        for number in (signal.SIGUSR1, signal.SIGTERM) if is_main else ():
            # A handler that a C library installed is reported as None, and can't be put back.
            previous = signal.signal(number, lambda *_: stop())
            restoring.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)
        yield
