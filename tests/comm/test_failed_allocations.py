"""Each allocation of each kind of call fails, on each rank in turn. All ranks raise, and go on in step."""

import itertools
import resource
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
from collective_calls import CALLS, check, matrix, rows
from jobs import only_exhaustive

import hpcparallel as hp
from hpcparallel.comm.runtime import control
from hpcparallel.comm.runtime.progress import poll_for
from hpcparallel.device import blocks

pytestmark = pytest.mark.mpi

ALLOCATORS = [(np, "empty"), (np, "zeros"), (np, "empty_like"), (blocks, "copy_to")]


class Shortage:
    """Makes hpcparallel's n-th allocation fail. Allocations by tests and libraries aren't counted."""

    def __init__(self, monkeypatch):
        self.countdown, self.has_struck = None, False
        for module, name in ALLOCATORS:
            monkeypatch.setattr(module, name, self.failing(getattr(module, name)))

    def failing(self, allocate):
        def allocate_or_fail(*arguments, **options):
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("hpcparallel")
            if (
                self.countdown is not None
                and is_ours
                and threading.current_thread() is threading.main_thread()
            ):
                self.countdown -= 1
                if self.countdown == -1:
                    self.has_struck = True
                    raise MemoryError("injected")
            return allocate(*arguments, **options)

        return allocate_or_fail


@pytest.mark.parametrize("side", [13, only_exhaustive(307)])
@pytest.mark.parametrize("name", CALLS)
def test_all_ranks_raise_and_the_next_call_is_right(world, shared_path, monkeypatch, name, side):
    if world.size > 3 or (world.size == 3 and side > 13):
        pytest.skip("takes too long on more ranks")
    call, expected = CALLS[name](world, shared_path, matrix(side))
    shortage = Shortage(monkeypatch)
    for victim in range(world.size):
        for number in itertools.count():
            shortage.countdown, shortage.has_struck = number if world.rank == victim else None, False
            try:
                result, has_raised = call(), False
            except MemoryError:
                has_raised = True
            shortage.countdown = None
            # A rank that wrongly goes on would wait for ever in a blocking call.
            request = world.comm.Ibarrier()
            assert poll_for(request.Test, 20), (victim, number)
            has_struck = world.comm.bcast(shortage.has_struck, victim)
            assert has_raised == has_struck, (victim, number)
            if not has_struck:
                check(result, expected)
                break
            assert world.allreduce(world.rank) == sum(range(world.size))
        check(call(), expected)


def test_a_real_shortage_in_a_slice_leaves_the_next_save_right(world, shared_path):
    whole = matrix(13)
    large, small = hp.zeros((2 * world.size, 1 << 24), rows(world), "u8"), hp.distribute(whole, rows(world))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    if world.rank == 0:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (64 << 20), limits[1]))
    try:
        with pytest.raises(MemoryError, match="On rank 0"):
            large[1:]
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    hp.save(shared_path / "a.h5", {"t": small[::-1]})
    with h5py.File(shared_path / "a.h5") as file:
        check(file["t"][...], whole[::-1])


def test_a_long_text_that_one_rank_has_no_room_for(world, monkeypatch):
    def refusing(*given):
        if given and isinstance(given[0], int) and given[0] > 1 << 20:
            raise MemoryError
        return bytearray(*given)

    with monkeypatch.context() as patch:
        if world.rank == world.size - 1:
            patch.setattr(control, "bytearray", refusing, raising=False)
        with pytest.raises(MemoryError, match=f"On rank {world.size - 1}"):
            world.broadcast("x" * (2 << 20))
    assert world.broadcast("y" * (2 << 20)) == "y" * (2 << 20)


def test_a_message_or_a_tensor_with_no_room_stays_where_it_is(world, monkeypatch):
    if world.size == 1:
        pytest.skip("needs two ranks")
    whole, channel, shortage = matrix(307), world.channel([0], [1]), Shortage(monkeypatch)
    if world.rank == 0:
        t = hp.distribute(whole, rows(channel.group), group=channel.group)
        calls = [lambda: world.send(whole.T, 1), lambda: channel.put(t)]
    else:
        calls = [lambda: check(world.recv(0), whole.T), lambda: check(next(channel), whole)]
    for call in calls if world.rank < 2 else []:
        shortage.countdown = 0
        with pytest.raises(MemoryError):
            call()
        call()
    world.barrier()
