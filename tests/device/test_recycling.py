import re
import resource
import subprocess
import sys

import numpy as np
import pytest

from hpcparallel.device import recycling

MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_spares():
    recycling._spares.clear()
    yield
    recycling._spares.clear()


def block(mib):
    return recycling.empty((mib, MIB // 4), np.dtype("f4"))


def test_a_freed_block_serves_the_next_of_about_its_size():
    address = block(16).ctypes.data
    assert block(15).ctypes.data == address
    assert block(8).nbytes == 8 * MIB
    assert recycling.cached_bytes() < 9 * MIB


@pytest.mark.parametrize(
    "view_of",
    [lambda a: a[3:].T, memoryview, np.from_dlpack, lambda a: np.frombuffer(a, "f4"), lambda a: a.base],
)
def test_memory_that_a_view_uses_is_not_recycled(view_of):
    first = block(8)
    first.fill(7)
    view = view_of(first)
    del first
    block(8).fill(0)
    assert (np.asarray(view).view("f4") == 7).all()


def test_the_cache_is_bounded(monkeypatch):
    held = [block(8) for _ in range(9)]
    del held
    assert recycling.cached_bytes() // MIB == 8 * recycling.MAX_SPARES
    monkeypatch.setattr(recycling, "MAX_BYTES", 20 * MIB)
    block(8)
    block(21)
    assert recycling.cached_bytes() // MIB == 16


def test_the_kernel_may_reclaim_a_spare():
    # In a new process, since malloc hands out pages that earlier tests offered to the kernel.
    program = (
        "from hpcparallel.device import recycling\n"
        "recycling.empty((32 << 20,), 'u1').fill(1)\n"
        "print(open('/proc/self/smaps_rollup').read())"
    )
    memory = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60)
    assert int(re.search(r"LazyFree:\s*(\d+)", memory)[1]) << 10 > 24 * MIB


def test_nothing_is_kept_under_a_limit_on_address_space(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1 << 40, 1 << 40))
    block(8)
    assert recycling.cached_bytes() == 0
