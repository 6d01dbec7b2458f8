import os
import random
import weakref

import numpy as np
import pytest
from owner_map import numbered, random_pair, random_reshape, random_shape
from random_tensors import sampled
from shards import DTYPES, assert_holds, scrambled, shard

import hpcparallel as hp

pytestmark = pytest.mark.mpi


def test_random_layouts_dtypes_and_memory_orders(world):
    for rng in sampled(120):
        shape = random_shape(rng)
        src, dst = random_pair(rng, shape, world.size)
        whole = (numbered(shape) % 251 * rng.choice((1, 3)) % 253).astype(rng.choice(DTYPES))
        whole = np.asarray(whole)
        max_buffer = rng.choice((None, None, 40 * whole.itemsize, whole.itemsize * max(1, whole.size // 20)))
        own = random.Random(rng.getrandbits(32) + world.rank)
        block = shard(whole, src, world.rank)
        t = hp.from_local(None if block is None else scrambled(own, block), src.layout, shape=shape)
        before = world.bytes_received
        moved = t.redistribute(dst.layout, max_buffer=max_buffer)
        lacking = (dst.mask(world.rank) & ~src.mask(world.rank)).sum()
        assert world.bytes_received - before == lacking * whole.itemsize, (src, dst)
        assert_holds(moved, whole, dst)
        assert not np.shares_memory(moved.local, t.local)
        out = hp.from_local(scrambled(own, np.zeros_like(moved.local)), dst.layout, shape=shape)
        assert t.redistribute(dst.layout, out=out) is out
        assert_holds(out, whole, dst)


def test_random_reshapes(world):
    for rng in sampled(50):
        shape = random_shape(rng, 600)
        new_shape = random_reshape(rng, shape)
        src, dst = random_pair(rng, shape, world.size, new_shape=new_shape)
        whole = numbered(shape)
        t = hp.distribute(whole, src.layout)
        assert_holds(t.reshape(new_shape, layout=dst.layout), whole.reshape(new_shape), dst)
        np.testing.assert_array_equal(t.reshape(new_shape).gather(), whole.reshape(new_shape), strict=True)


def test_random_pending_sums(world):
    for rng in sampled(50):
        shape = random_shape(rng, 600)
        src, dst = random_pair(rng, shape, world.size, partial=(True, rng.random() < 0.3))
        whole = numbered(shape)
        weights = {coords: 3**i for i, coords in enumerate(sorted(set(src.addends.values())))}
        block = shard(whole * weights.get(src.partial_coords(world.rank), 0), src, world.rank)
        t = hp.from_local(block, src.layout, shape=shape)
        moved = t.redistribute(dst.layout, max_buffer=rng.choice((None, 8 * max(1, whole.size // 4))))
        total = np.asarray(whole * sum(weights.values()))
        if not dst.layout.partial:
            assert_holds(moved, total, dst)
        np.testing.assert_array_equal(moved.gather(), total)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_shards_of_many_chunks(world, shared_memory, monkeypatch):
    if not shared_memory:
        monkeypatch.delattr(os, "memfd_create")
    with hp.Group(world.comm) as group:
        for rng in sampled(8):
            shape = rng.choice([(1201, 1009), (97, 101, 103), (30011, 7, 4)])
            src, dst = random_pair(rng, shape, world.size)
            whole = numbered(shape)
            t = hp.distribute(whole, src.layout, group=group)
            assert_holds(t.redistribute(dst.layout, max_buffer=rng.choice((None, 1 << 20))), whole, dst)


def test_distribute_from_a_root_and_gather_to_another(world):
    whole = numbered((11, 7))
    layout = hp.Layout(world.mesh("x", "y"), "y", hp.Cyclic("x", block=2))
    t = hp.distribute(whole if world.rank == world.size - 1 else None, layout, root=world.size - 1)
    np.testing.assert_array_equal(t.local, whole[np.ix_(t.coords(0), t.coords(1))])
    gathered = t.gather(root=0)
    assert gathered is None if world.rank else np.array_equal(gathered, whole)


def test_block_sizes_set_the_cuts(world):
    sizes = [3] * (world.size - 1) + [1]
    whole = numbered((sum(sizes), 2))
    block = np.split(whole, np.cumsum(sizes))[world.rank]
    t = hp.from_local(block, hp.Layout(world.mesh("x"), "x"))
    assert t.shape == whole.shape
    assert t.local is block
    np.testing.assert_array_equal(t.gather(), whole)


def test_empty_shards_keep_their_other_dimensions(world):
    whole, mesh = numbered((2, 2, 3)), world.mesh("x")
    t = hp.distribute(whole, hp.Layout(mesh))
    for dim in range(3):
        t = t.redistribute(hp.Layout(mesh, *[None] * dim, "x"))
        np.testing.assert_array_equal(
            t.local, np.array_split(whole, world.size, dim)[world.rank], strict=True
        )
        np.testing.assert_array_equal(t.reshape(-1).gather(), whole.ravel())


def test_out_may_be_the_source_memory(world):
    whole, mesh = numbered((4 * world.size,) * 2), world.mesh("x")
    t = hp.distribute(whole, hp.Layout(mesh, "x"))
    out = hp.from_local(t.local.reshape(-1, 4), hp.Layout(mesh, None, "x"))
    t.redistribute(out.layout, out=out)
    np.testing.assert_array_equal(out.gather(), whole)


def test_a_source_keeps_no_chain_of_later_tensors_alive(world):
    rows, columns = (hp.Layout(world.mesh("x"), *cuts) for cuts in (["x"], [None, "x"]))
    first = hp.zeros((8, 8), rows)
    second = first.redistribute(columns, out=hp.empty((8, 8), columns))
    third = weakref.ref(second.redistribute(rows, out=hp.empty((8, 8), rows)).local)
    del second
    assert third() is None


def test_a_small_move_into_out_is_repeated_on_the_current_values(world):
    whole, mesh = numbered((11, 7)), world.mesh("x")
    t, columns = hp.distribute(whole, hp.Layout(mesh, "x")), hp.Layout(mesh, None, "x")
    outs = [hp.empty(whole.shape, columns, whole.dtype) for _ in range(2)]
    for step in range(1, 7):
        t += 1
        out = outs[step // 3 % 2 if world.rank else 0]  # so that some ranks repeat a call and others don't
        np.testing.assert_array_equal(t.redistribute(columns, out=out).gather(), whole + step)
    out.local.flags.writeable = world.rank != 0
    with pytest.raises(hp.ArgumentError, match="read-only"):
        t.redistribute(columns, out=out)


def test_creation(world):
    mesh = world.mesh("x", "y")
    for layout in (hp.Layout(mesh, "x", "y"), hp.Layout(mesh, None, "y", partial="x")):
        np.testing.assert_array_equal(
            hp.zeros((5, 3), layout, "i2").gather(), np.zeros((5, 3), "i2"), strict=True
        )
        np.testing.assert_array_equal(
            hp.full((5, 3), 2.5, layout).gather(), np.full((5, 3), 2.5), strict=True
        )
        np.testing.assert_array_equal(
            hp.full((5, 3), [1, 2, 3], layout, "f4").gather(), np.full((5, 3), [1, 2, 3], "f4"), strict=True
        )
        made = hp.fromfunction(lambda i, j: 10 * i + j, (5, 3), layout)
        np.testing.assert_array_equal(
            made.gather(), np.add.outer(10 * np.arange(5), np.arange(3)), strict=True
        )


def test_the_rows_of_any_matrix_can_lay_out_a_vector(world):
    t = hp.from_local(np.ones((2, 3)), hp.Layout(world.mesh("x"), "x"))
    for matrix in (t, t[::-1], t.reshape(-1, 3), t @ np.ones((3, 3))):
        assert hp.zeros(len(t), matrix.layout).local.shape == (2,)


def test_a_small_move_is_repeated_on_other_tensors_of_its_kind(world):
    for rng in sampled(20):
        shape = random_shape(rng)
        src, dst = random_pair(rng, shape, world.size)
        own = random.Random(rng.getrandbits(32) + world.rank)
        wholes, results = [np.asarray(numbered(shape) + step) for step in range(4)], []
        for whole in wholes:
            block = shard(whole, src, world.rank)
            if block is not None and own.random() < 0.3:  # so that some ranks repeat a call and others don't
                block = scrambled(own, block)
            results.append(hp.from_local(block, src.layout, shape=shape).redistribute(dst.layout))
        for result, whole in zip(results, wholes, strict=True):
            assert_holds(result, whole, dst)


def test_a_repeated_small_move_is_still_checked_and_keeps_no_shard_alive(world):
    mesh = world.mesh("x")
    t, columns = hp.zeros((9, 5), hp.Layout(mesh, "x")), hp.Layout(mesh, None, "x")
    first = weakref.ref(t.redistribute(columns).local)
    assert first() is None
    with pytest.raises(hp.LayoutError, match="3 dimensions"):
        t.redistribute(hp.Layout(mesh, None, None, "x") if world.rank == 0 else columns)
    if world.size > 1:
        with pytest.raises(hp.MismatchError):
            t.redistribute(columns if world.rank else t.layout)


def test_bad_input_raises_on_every_rank(world):
    mesh = world.mesh("x")
    rows = hp.Layout(mesh, "x")
    t = hp.distribute(numbered((10, 6)), rows)
    with pytest.raises(hp.LayoutError, match="but the group has"):
        t.redistribute(hp.Layout(hp.Mesh({"x": world.size + 1}), "x"))
    with pytest.raises(hp.LayoutError, match="3 dimensions"):
        t.redistribute(hp.Layout(mesh, None, None, "x"))
    with pytest.raises(hp.LayoutError, match="60 elements"):
        t.reshape((7, 9))
    with pytest.raises(hp.Error, match="max_buffer"):
        t.redistribute(rows, max_buffer=7)
    with pytest.raises(hp.ArgumentError, match="out= has dtype float32"):
        t.redistribute(rows, out=hp.empty((10, 6), rows, "f4"))
    with pytest.raises(hp.LayoutError, match=r"rank 0 passed a block of shape \(99, 6\)"):
        hp.from_local(t.local if world.rank else np.zeros((99, 6), t.dtype), rows, shape=(10, 6))
    with pytest.raises(hp.UnsupportedError, match="never pickles"):
        hp.distribute(np.array([None]), rows)
    with pytest.raises(hp.UnsupportedError, match="gather"):
        np.asarray(t)
    np.testing.assert_array_equal(t.gather(), numbered((10, 6)))
