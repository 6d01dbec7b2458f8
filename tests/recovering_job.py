"""A job that interrupts each wait of each kind of call, recovers, and makes the call again.

python recovering_job.py FOLDER SIDE CALL...
"""

import contextlib
import itertools
import sys
from pathlib import Path

from collective_calls import CALLS, Interrupter, check, matrix
from waiting import sleep_rather_than_spin

import hpcparallel as hp
from hpcparallel.comm.runtime.observers import observers


def interrupt(name, victim, number):
    """Interrupt the call's n-th wait on one rank, and return whether it waited that often."""
    folder = Path(sys.argv[1], f"{name}-{victim}-{number}")
    folder.mkdir(exist_ok=True)
    call, expected = CALLS[name](world, folder, whole)
    world.comm.Barrier()
    with contextlib.suppress(KeyboardInterrupt, hp.Error), interrupter.at(number, world.rank == victim):
        call()
    world.recover()
    if name == "assignment":  # it may have been done in part
        call, expected = CALLS[name](world, folder, whole)
    check(call(), expected)
    return world.broadcast(interrupter.has_struck, victim)


sleep_rather_than_spin()
world, whole, interrupter = hp.world(), matrix(int(sys.argv[2])), Interrupter(KeyboardInterrupt)
observers.append(interrupter)
counts = dict.fromkeys(sys.argv[3:], 0)
for at, name in enumerate(counts):
    counts[name] = next(n for n in itertools.count() if not interrupt(name, (at + n) % world.size, n))
if world.rank == 0:
    print(
        "recoveries:", sum(counts.values()), "calls with none:", [name for name in counts if not counts[name]]
    )
