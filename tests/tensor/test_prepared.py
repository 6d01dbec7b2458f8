import contextlib
import gc
import os
import random
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from owner_map import numbered, random_pair, random_shape
from random_tensors import sampled
from shards import DTYPES, assert_holds, scrambled, shard

import hpcparallel as hp
from hpcparallel.comm.runtime import shared_memory

pytestmark = pytest.mark.mpi


def shared_mappings():
    gc.collect()
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:hpcparallel" in line]
    return [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]


def is_shared(tensor):
    return any(tensor.local.ctypes.data in mapping for mapping in shared_mappings())


def transposing(world, shape, **options):
    mesh, whole = world.mesh("x"), numbered(shape)
    t = hp.distribute(whole, hp.Layout(mesh, "x"), group=world)
    return whole, t, hp.Redistribution(t, hp.Layout(mesh, None, "x"), **options)


def test_random_layouts_dtypes_and_memory_orders(world):
    for rng in sampled(120):
        shape = random_shape(rng) if rng.random() < 0.9 else rng.choice([(601, 409), (47, 53, 59)])
        src, dst = random_pair(rng, shape, world.size)
        dtype, own = np.dtype(rng.choice(DTYPES)), random.Random(rng.getrandbits(32) + world.rank)
        block = shard(np.zeros(shape, dtype), src, world.rank)
        t = hp.from_local(None if block is None else scrambled(own, block), src.layout, shape=shape)
        out = None
        if rng.random() < 0.4:
            room = np.zeros(dst.layout.local_shape(shape, world.rank), dtype)
            out = hp.from_local(scrambled(own, room), dst.layout, shape=shape)
        max_buffer = rng.choice((None, None, dtype.itemsize * max(1, t.size // 20)))
        with hp.Redistribution(t, dst.layout, out, max_buffer) as move:
            assert out is None or move.out is out
            for step in (1, 3):
                whole = np.asarray(numbered(shape) % 251 * step % 253).astype(dtype)
                if t.is_member:
                    t.local = shard(whole, src, world.rank)
                before = world.bytes_received
                assert (move.run() if step == 1 else move.start() or move.wait()) is move.out
                lacking = (dst.mask(world.rank) & ~src.mask(world.rank)).sum()
                assert world.bytes_received - before == lacking * dtype.itemsize, (src, dst)
                assert_holds(move.out, whole, dst)
        gc.collect(0)
        assert_holds(move.out, whole, dst)


def test_many_in_flight_beside_other_calls_and_waited_for_in_any_order(world):
    for rng in sampled(16):
        moves, expected = [], []
        for number in range(6):
            shape = rng.choice([(7, 5), (211, 101)])
            src, dst = random_pair(rng, shape, world.size, partial=(rng.random() < 0.5, rng.random() < 0.2))
            whole = numbered(shape) + number
            t = hp.from_local(shard(whole, src, world.rank), src.layout, shape=shape)
            out = hp.empty(shape, dst.layout, whole.dtype) if rng.random() < 0.5 else None
            moves.append(hp.Redistribution(t, dst.layout, out, rng.choice((None, whole.nbytes // 2))))
            expected.append(whole * len(set(src.addends.values())))
        for _ in range(2):
            for move in moves:
                move.out.local.fill(-1)
                move.start() if rng.random() < 0.8 else move.run()
                assert world.allreduce(np.ones(20_000)).min() == world.size
            for move in random.Random(world.rank).sample(moves, len(moves)):
                while world.rank % 2 and not move.test():
                    os.sched_yield()
                move.wait()
            for move, total in zip(moves, expected, strict=True):
                assert_array_equal(move.out.gather(), total)


@pytest.mark.parametrize("source", [{"partial": "x"}, {}])
def test_moves_over_mpis_collectives_may_start_in_any_order(world, source):
    mesh, whole = world.mesh("x"), numbered((401, 307))
    src, dst = hp.Layout(mesh, *["x"] * (not source), **source), hp.Layout(mesh)
    moves = [
        hp.Redistribution(hp.distribute(whole * scale, src), dst, hp.empty(whole.shape, dst, whole.dtype))
        for scale in (1, 10, 100)
    ]
    for move in moves[:: 1 if world.rank % 2 else -1]:
        move.start()
    for move, scale in zip(moves, (1, 10, 100), strict=True):
        assert_array_equal(move.wait().local, whole * scale)


def test_a_communicator_goes_once_all_ranks_have_dropped_its_move(world):
    with hp.Group(world.comm) as group:
        mesh, kept = group.mesh("x"), []
        t = hp.from_local(np.ones(20_000), hp.Layout(mesh, partial="x"), group=group)
        for turn in range(8):
            with hp.Redistribution(t, hp.Layout(mesh)) as move:
                assert (move.run().local == group.size).all()
            if turn == 2:
                kept = [hp.Redistribution(t, hp.Layout(mesh))][: group.rank == 0]
        assert group.size == 1 or len(group.context.leased_comms) == 2
        del kept


@pytest.mark.parametrize("ending", ["the group closes", "an error"])
def test_a_run_in_flight_is_finished_by_its_blocks_end(world, ending):
    with hp.Group(world.comm) as group:
        out = hp.zeros((1201, 1009), hp.Layout(group.mesh("x"), None, "x"), "i8", group=group)
        whole, _, move = transposing(group, out.shape, out=out, max_buffer=1 << 16)
        if ending == "an error":
            with contextlib.suppress(ZeroDivisionError), move:
                move.start()
                raise ZeroDivisionError
            assert_array_equal(move.out.local, whole[move.out.index])
        else:
            move.start()
    assert_array_equal(move.out.local, whole[move.out.index])


@pytest.mark.parametrize("shape", [(16, 21), (401, 307)])
def test_no_peer_touches_a_tensor_between_runs(world, shape):
    whole, t, move = transposing(world, shape)
    for step in range(2 * world.size):
        move.out.local.fill(-1)
        t.local.fill(-2)
        if world.rank == step % world.size:
            time.sleep(0.02)  # the others are a run ahead by now
        assert (move.out.local == -1).all()
        t.local = whole[t.index] + step
        assert_array_equal(move.run().local, whole[move.out.index] + step)


def test_only_a_new_target_lies_in_shared_memory_and_it_goes_with_the_last_view(world):
    before, files = len(shared_mappings()), len(os.listdir("/proc/self/fd"))
    whole, t, move = transposing(world, (801, 607))
    assert is_shared(move.run()) == (
        world.node_size > 1 and os.environ.get("HPCPARALLEL_SHARED_MEMORY") != "0"
    )
    assert not is_shared(t)
    assert not is_shared(move.out.copy())
    assert len(os.listdir("/proc/self/fd")) <= files
    view, index = move.out.local[1:], move.out.index
    move.close()
    del move
    world.barrier()
    assert len(shared_mappings()) <= before + 1
    assert_array_equal(view, whole[index][1:])
    del view
    assert len(shared_mappings()) == before


@pytest.mark.parametrize("fault", ["memfd_create", "posix_fallocate", "another file", "no compiler"])
def test_where_one_rank_cannot_share_all_use_messages(world, monkeypatch, fault):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    if fault == "memfd_create":
        monkeypatch.setattr(os, fault, refuse)
    elif world.node_rank == world.node_size - 1:
        if fault == "posix_fallocate":
            monkeypatch.setattr(os, fault, refuse)
        elif fault == "another file":
            monkeypatch.setattr(shared_memory, "_identity", lambda status: (1, 2))
        else:
            monkeypatch.setattr(shared_memory, "meet", None)
    with hp.Group(world.comm) as group:
        for shape in [(16, 21), (601, 409)]:
            whole, _, move = transposing(group, shape)
            assert_array_equal(move.run().gather(), whole)
            assert not is_shared(move.out)


def test_shared_memory_has_no_name_and_is_its_owners_alone(world, monkeypatch):
    seen, reserve = [], os.posix_fallocate
    monkeypatch.setattr(
        os, "posix_fallocate", lambda fd, *rest: seen.append(os.fstat(fd)) or reserve(fd, *rest)
    )
    is_expected = is_shared(transposing(world, (801, 607))[2].out)
    assert {(status.st_nlink, status.st_mode & 0o777) for status in seen} == (
        {(0, 0o600)} if is_expected else set()
    )


def test_out_may_be_the_source_memory(world):
    whole, mesh = numbered((4 * world.size,) * 2), world.mesh("x")
    t = hp.distribute(whole, hp.Layout(mesh, "x"))
    out = hp.from_local(t.local.reshape(-1, 4), hp.Layout(mesh, None, "x"))
    with hp.Redistribution(t, out.layout, out, max_buffer=48) as move:
        for step in range(2):
            t.local = whole[t.index] + step
            assert_array_equal(move.run().gather(), whole + step)


def test_misuse_is_named(world):
    whole, t, move = transposing(world, (16, 21))
    with pytest.raises(hp.ArgumentError, match="not been started"):
        move.wait()
    move.start()
    with pytest.raises(hp.ArgumentError, match="in flight"):
        move.run()
    move.close()
    move.close()
    assert_array_equal(move.out.gather(), whole)
    with pytest.raises(hp.ArgumentError, match="closed"):
        move.start()
    with pytest.raises(hp.UnsupportedError, match="not a ndarray"):
        hp.Redistribution(whole, t.layout)
    with pytest.raises(hp.ArgumentError, match="out= has layout"):
        hp.Redistribution(t, move.out.layout, t if world.rank == 0 else move.out)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="out=given"):
            hp.Redistribution(t, move.out.layout, None if world.rank else move.out)
