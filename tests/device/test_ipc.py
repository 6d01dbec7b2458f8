"""Prepared moves between the GPUs of a node, which CUDA IPC carries."""

import gc
import json
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from owner_map import numbered, random_layout, random_shape
from random_tensors import seeded

import hpcparallel as hp
from hpcparallel.device import blocks
from hpcparallel.device.backends import cuda_ipc
from hpcparallel.device.backends.cuda_memory import CudaMemory

pytestmark = pytest.mark.mpi(min_size=2)

WHOLE = numbered((67, 131))


@pytest.fixture
def staged(world, cupy, monkeypatch):
    """The copies that cross between the host and a GPU."""
    if not world.context.node.shares_memory:
        pytest.skip("the ranks share no memory")
    calls = []
    for name in ("pack", "unpack"):
        method = getattr(CudaMemory, name)
        monkeypatch.setattr(CudaMemory, name, lambda *each, run=method: (calls.append(1), run(*each)))
    return calls


def rows_and_columns(world):
    mesh = world.mesh("x")
    return hp.distribute(WHOLE, hp.Layout(mesh, "x")).to("cuda"), hp.Layout(mesh, None, "x")


def assert_holds(t, whole):
    assert_array_equal(blocks.on_host(t.local), whole[t.index], strict=True)


def test_random_moves_never_touch_the_host(world, staged, exhaustive):
    for rng in seeded(40 if exhaustive else 12):
        whole = numbered(shape := random_shape(rng, 3000)).astype(rng.choice(["u1", "f4", "c16"]))
        source, target = (random_layout(rng, shape, world.size, False) for _ in range(2))
        t = hp.distribute(whole, source.layout).to("cuda")
        out = hp.empty(shape, target.layout, whole.dtype, device="cuda") if rng.random() < 0.5 else None
        with hp.Redistribution(t, target.layout, out) as move:
            staged.clear()
            move.run()
            assert not staged or world.node_size < world.size
        if world.rank in target.ranks:
            assert_array_equal(blocks.on_host(move.out.local), whole[target.index(world.rank)], strict=True)


def test_only_what_leaves_the_node_is_staged(world, staged):
    if world.node_size == world.size:
        pytest.skip("there is one node")
    mesh = hp.Mesh({"x": world.node_size}, ranks=world.broadcast(list(world.context.node.ranks)))
    t = hp.distribute(WHOLE, hp.Layout(mesh, "x")).to("cuda")
    for layout, leaves in ((hp.Layout(mesh, hp.Cyclic("x")), False), (hp.Layout(world.mesh("x"), "x"), True)):
        move = hp.Redistribution(t, layout)
        staged.clear()
        move.run()
        assert bool(world.allreduce(len(staged))) == leaves
        assert_holds(move.out, WHOLE)


def test_a_move_is_direct_again_after_a_recovery_and_shows_in_a_trace(world, staged, shared_path):
    t, columns = rows_and_columns(world)
    move = hp.Redistribution(t, columns)
    move.run()
    world.recover()
    move.run()  # this prepares it again, with a trial that does pass through the host
    t += 1
    staged.clear()
    with hp.trace(shared_path / "trace.json", quiet=True):
        move.run()
    assert not staged or world.node_size < world.size
    assert_holds(move.out, WHOLE + 1)
    events = json.loads((shared_path / "trace.json").read_text())["traceEvents"]
    (run,) = (each for each in events if each["name"] == "run" and each["pid"] == world.rank)
    assert run["args"]["bytes_received"] == np.delete(WHOLE[move.out.index], t.coords(0), 0).nbytes


def test_a_target_may_have_gaps_or_be_the_source(world, staged):
    t, columns = rows_and_columns(world)
    padded = hp.zeros(WHOLE.shape, columns, WHOLE.dtype, device="cuda").with_halo(2, boundary="constant")
    assert_holds(hp.Redistribution(t, columns, padded).run(), WHOLE)
    assert_array_equal(blocks.on_host(padded.padded), np.pad(WHOLE[padded.index], 2))
    square = numbered((4 * world.size,) * 2)
    t = hp.distribute(square, t.layout).to("cuda")
    same = hp.from_local(t.local.reshape(-1, 4), columns, shape=square.shape)
    assert_holds(hp.Redistribution(t, columns, same).run(), square)


def test_a_peer_that_is_ahead_leaves_the_target_alone(world, cupy, staged):
    t, columns = rows_and_columns(world)
    with hp.Redistribution(t, columns) as first, hp.Redistribution(t, columns) as second:
        for step in range(20):
            first.start()
            second.start()
            for move in (first, second)[:: 1 if world.rank else -1]:
                move.wait()
            with cupy.cuda.Stream(non_blocking=True):  # Nothing here waits for these.
                seen = first.out.local.copy()
                t.local += 1
            if step % 5 == world.rank:
                assert_holds(second.out, WHOLE + step)
            first.run()
            assert_array_equal(blocks.on_host(seen), (WHOLE + step)[first.out.index])


def test_a_target_is_kept_until_all_peers_have_closed_it(world, staged):
    t, _ = rows_and_columns(world)
    gc.disable()
    try:
        move = hp.Redistribution(t, hp.Layout(t.layout.mesh, hp.Cyclic("x")))
        target = weakref.ref(move.run().local)
        if world.rank == 0:
            del move
        world.barrier()
        blocks.synchronize(t.device)
        assert target() is not None
        world.barrier()
        move = None
        world.barrier()
        blocks.synchronize(t.device)
        assert target() is None
    finally:
        gc.enable()


def test_a_full_gpu_gets_back_a_closed_target(world, cupy, staged):
    t, pool = (
        hp.zeros((512, 512), rows_and_columns(world)[0].layout, device="cuda"),
        cupy.get_default_memory_pool(),
    )
    pool.free_all_blocks()
    move = hp.Redistribution(t, hp.Layout(t.layout.mesh, hp.Cyclic("x")))
    for rank in range(world.size):
        if rank == world.rank:
            del move
        world.barrier()
    pool.set_limit(pool.total_bytes())
    try:
        assert blocks.empty(t.local.shape, t.dtype, t.device).shape == t.local.shape
    finally:
        pool.set_limit(0)


@pytest.mark.parametrize("fault", ["export", "open", "lost writes"])
def test_without_peer_access_on_one_rank_the_move_is_staged(world, staged, monkeypatch, fault):
    t, columns = rows_and_columns(world)
    if world.rank == 1 and fault == "lost writes":
        monkeypatch.setattr(CudaMemory, "copy_out", lambda *_: None)
    elif world.rank == 1:
        monkeypatch.setattr(cuda_ipc, "handle_of" if fault == "export" else "open_handle", lambda *_: None)
    move = hp.Redistribution(t, columns)
    staged.clear()
    move.run()
    assert staged
    assert_holds(move.out, WHOLE)


def test_a_pending_sum_is_taken(world, staged):
    mesh = world.mesh("x")
    t = hp.from_local(blocks.copy_to(WHOLE, blocks.resolve("cuda")), hp.Layout(mesh, partial="x"))
    for layout in (hp.Layout(mesh, "x"), hp.Layout(mesh, None, hp.Cyclic("x"))):
        assert_holds(hp.Redistribution(t, layout).run(), WHOLE * world.size)
