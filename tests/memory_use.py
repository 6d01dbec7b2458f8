"""Measuring and bounding the memory that a call takes."""

import contextlib
import resource
import tracemalloc


def peak_bytes(work):
    """Return the result of `work()`, and the peak of the bytes that it allocated."""
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@contextlib.contextmanager
def within_a_gibibyte():
    """Let the process's address space grow by at most 1 GiB."""
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
