"""Cheaper waits, for jobs that share their cores with other jobs."""

import os
import time

from hpcparallel.comm.runtime import progress


def sleep_rather_than_spin():
    """Make waiting ranks sleep. Linux may hand the core straight back to a rank that only yields."""
    assert len(progress._SPINS) > progress._SPINS_BETWEEN_ADVANCES
    progress._SPINS = range(progress._SPINS_BETWEEN_ADVANCES - 1, progress._SPINS_BETWEEN_ADVANCES + 1)
    os.sched_yield = lambda: time.sleep(1e-6)
