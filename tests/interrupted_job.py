"""A job that interrupts each wait of each kind of call, on each rank in turn.

python interrupted_job.py FOLDER SIDE ERROR CALL... It prints the calls in which it found no wait.
"""

import itertools
import sys
from pathlib import Path

from collective_calls import CALLS, Interrupter, check, matrix
from waiting import sleep_rather_than_spin

import hpcparallel as hp
from hpcparallel.comm.runtime.observers import observers

ERROR = {"interrupt": KeyboardInterrupt, "timeout": hp.WaitTimeoutError}[sys.argv[3]]


def is_refused(call, expected):
    """Return whether the call raised the injected error. If it didn't, check its result."""
    try:
        result = call()
    except (KeyboardInterrupt, hp.Error) as error:
        if "injected" not in str(error):
            raise
        return True
    check(result, expected)
    return False


def interrupt(name, victim, number):
    """Interrupt the call's n-th wait on one rank, and return whether it waited that often."""
    group, folder = hp.Group(world.comm), Path(sys.argv[1], f"{name}-{victim}-{number}")
    folder.mkdir(exist_ok=True)
    call, expected = CALLS[name](group, folder, whole)
    world.comm.Barrier()  # or a slow rank hears of the interrupt while it is still setting up
    with interrupter.at(number, world.rank == victim):
        has_raised = is_refused(call, expected)
    assert has_raised or not interrupter.has_struck
    if not has_raised:  # this rank had done its part, and finds out in its next call
        has_raised = is_refused(lambda: group.allreduce(1), group.size)
    has_struck = world.comm.bcast(interrupter.has_struck, victim)
    assert has_raised == has_struck, (name, victim, number)
    refusals = world.comm.allgather(is_refused(lambda: group.allgather(group.rank), range(group.size)))
    assert len(set(refusals)) == 1, (name, victim, number)
    if not refusals[0]:
        group.close()
    return has_struck


sleep_rather_than_spin()
world, whole, interrupter = hp.world(), matrix(int(sys.argv[2])), Interrupter(ERROR)
observers.append(interrupter)
counts = dict.fromkeys(sys.argv[4:], 0)
for name, victim in itertools.product(counts, range(world.size)):
    counts[name] += next(number for number in itertools.count() if not interrupt(name, victim, number))
world.comm.Barrier()
if world.rank == 0:
    print(
        "interrupts:", sum(counts.values()), "calls with none:", [name for name in counts if not counts[name]]
    )
sys.stdout.flush()
