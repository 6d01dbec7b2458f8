import contextlib
from collections import Counter

import numpy as np
import pytest
from collective_calls import CALLS, columns, matrix, rows

import hpcparallel as hp
from hpcparallel.comm.runtime.observers import Observer, observers

pytestmark = pytest.mark.mpi


class Tally(Observer):
    def __init__(self):
        self.sent, self.received, self.waits = Counter(), Counter(), []

    def moved(self, context, what, traffic):
        self.sent.update(traffic.sent)
        self.received.update(traffic.received)

    def waiting(self, context, what, latecomer):
        self.waits.append(str(what))
        return contextlib.nullcontext()


@contextlib.contextmanager
def observed():
    observers.append(tally := Tally())
    try:
        yield tally
    finally:
        observers.remove(tally)


@pytest.mark.parametrize("side", [13, 307])
@pytest.mark.parametrize("is_prepared", [False, True])
def test_the_bytes_of_each_peer_are_reported(world, side, is_prepared):
    whole = matrix(side)
    t = hp.distribute(whole, rows(world))
    move = hp.Redistribution(t, columns(world))
    with observed() as tally:
        move.run() if is_prepared else t.redistribute(columns(world))
    sizes = [
        [part.nbytes for part in np.array_split(band, world.size, 1)]
        for band in np.array_split(whole, world.size)
    ]
    others = set(range(world.size)) - {world.rank}
    assert tally.sent == {peer: sizes[world.rank][peer] for peer in others}
    assert tally.received == {peer: sizes[peer][world.rank] for peer in others}
    assert bool(tally.waits) == bool(others)


@pytest.mark.parametrize("name", CALLS)
def test_all_that_one_rank_sends_another_receives(world, shared_path, name):
    if world.size != 2:
        pytest.skip("on more ranks, the bytes of a Bcast multiply")
    call, _ = CALLS[name](world, shared_path, matrix(307))
    with observed() as tally:
        call()
    sent, received = np.sum(world.comm.allgather([tally.sent.total(), tally.received.total()]), axis=0)
    assert sent == received
    assert tally.waits
