"""Messages, collectives and RPC beside raw mpi4py: mpiexec -n 2 python scripts/bench/messages.py"""

import numpy as np
from cases import check
from timing import MIB, Targets, median_seconds

import hpcparallel as hp

world = hp.world()
comm, other = world.comm, 1 - world.rank
small, large = np.arange(16, dtype="f4"), np.arange(16 * MIB, dtype="f4")
CALLS = 2000


def round_trip(send, receive, value):
    """Rank 1 sends back what it received."""

    def action():
        if world.rank == 1:
            send(receive(), other)
            return value
        send(value, other)
        return receive()

    check("a round trip", action(), value)
    return action


def raw_receive(into):
    comm.Recv(into, other)
    return into


def repeated(action):
    def run():
        for _ in range(CALLS):
            action()

    return run


def calls():
    if world.rank == 1:
        world.serve({"echo": lambda value: value})
        return
    for _ in range(CALLS):
        reply = world.call(other, "echo", small)
    world.disconnect(other)
    check("a call", reply, small)


def raw_broadcast():
    result = large.copy() if world.rank == 0 else np.empty_like(large)
    comm.Bcast(result)
    return result


def raw_allgather():
    result = np.empty_like(large)
    comm.Allgather(np.array_split(large, 2)[world.rank], result)
    return result


def raw_allreduce():
    result = np.empty_like(large)
    comm.Allreduce(large, result)
    return result


def main():
    targets, out = Targets(), np.empty_like(large)
    actions = {
        "ours": repeated(round_trip(world.send, lambda: world.recv(other), small)),
        "pickle": repeated(round_trip(comm.send, lambda: comm.recv(source=other), small)),
        "call": calls,
    }
    ours, pickled, called = (seconds / CALLS for seconds in median_seconds(comm, actions).values())
    targets.ratio("Round trip of 64 B, over mpi4py's pickling", ours, pickled, 1)
    targets.ratio("RPC with 64 B, over our round trip", called, ours, 2)
    pairs = {
        "Round trip of 64 MiB with out=, over Send and Recv": (
            round_trip(world.send, lambda: world.recv(other, out=out), large),
            round_trip(comm.Send, lambda: raw_receive(out), large),
            1.15,
        ),
        "Round trip of 64 MiB, over those into a new array": (
            round_trip(world.send, lambda: world.recv(other), large),
            round_trip(comm.Send, lambda: raw_receive(np.empty_like(large)), large),
            1.15,
        ),
        "broadcast of 64 MiB, over Bcast": (lambda: world.broadcast(large), raw_broadcast, 1.2),
        "allgather of 64 MiB, over Allgather": (
            lambda: world.allgather(np.array_split(large, 2)[world.rank]),
            raw_allgather,
            1.2,
        ),
        "allreduce of 64 MiB, over Allreduce": (lambda: world.allreduce(large), raw_allreduce, 1.2),
    }
    for work, (action, raw, bound) in pairs.items():
        check(work, action(), raw())
        targets.ratio(work, *median_seconds(comm, {"ours": action, "raw": raw}, repeats=21).values(), bound)
    targets.show(comm)


if world.size != 2:
    raise SystemExit("Run this on 2 ranks.")
main()
