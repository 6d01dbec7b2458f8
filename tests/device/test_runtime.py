"""Device data through the runtime, on ranks: on the fake Ascend, and on a GPU where there is one."""

import contextlib

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from owner_map import numbered

import hpcparallel as hp
from hpcparallel.comm import run_move
from hpcparallel.device import blocks

pytestmark = pytest.mark.mpi


def assert_on(device, block, expected):
    assert blocks.device_of(blocks.as_block(block)).startswith(device)
    assert_array_equal(blocks.on_host(block), expected, strict=True)


def piece(world, whole, axis):
    return np.array_split(whole, world.size, axis)[world.rank]


def slabs(world, axis):
    return hp.Layout(world.mesh("x"), *[None] * axis, "x")


def test_ranks_take_the_devices_of_their_node_in_turn(world, acl):
    assert hp.zeros((4,), slabs(world, 0)).to("ascend").device == f"ascend:{world.node_rank % 2}"


@pytest.mark.parametrize(("shape", "max_buffer"), [((5, 7), None), ((61, 67), 1200), ((521, 1031), None)])
def test_redistribute_and_reshape(world, accelerator, shape, max_buffer):
    whole = numbered(shape)
    t = hp.distribute(whole, slabs(world, 0)).to(accelerator)
    columns = t.redistribute(slabs(world, 1), max_buffer=max_buffer)
    assert_on(accelerator, columns.local, piece(world, whole, 1))
    assert_on(accelerator, columns.redistribute(hp.Layout(world.mesh("x"))).local, whole)
    dealt = t.redistribute(hp.Layout(world.mesh("x"), hp.Cyclic("x")), max_buffer=max_buffer)
    assert_on(accelerator, dealt.local, whole[world.rank :: world.size])
    assert_on(accelerator, t.reshape(-1, layout=slabs(world, 0)).local, piece(world, whole.ravel(), 0))


@pytest.mark.parametrize(
    ("shape", "max_buffer"), [((5, 7), 1 << 20), ((61, 67), 1200), ((521, 631), 1 << 25)]
)
def test_a_transposed_plan_adds_and_clears(world, accelerator, shape, max_buffer):
    """First all ranks but one copy the same rows from the last. Then each uses a part of its replica."""
    whole, last, everyone = numbered(shape), world.size - 1, hp.Layout(world.mesh("x"))
    halves = hp.Layout.from_boxes(
        {rank: np.s_[:3] if rank < last else np.s_[3:] for rank in range(world.size)}
    )
    on_last = hp.Layout(hp.Mesh({"x": 1}, ranks=[last]))
    for src, dst in [(on_last, halves if last else everyone), (everyone, slabs(world, 1))]:
        gradient = blocks.copy_to(whole[dst.index(shape, world.rank)], blocks.resolve(accelerator))
        result = hp.full(shape, -1, src, whole.dtype, device=accelerator).local
        run_move(world.context, hp.plan(shape, src, dst).transposed(), gradient, result, max_buffer)
        expected = np.zeros_like(whole)
        for rank in range(world.size) if src is on_last else [world.rank]:
            expected[dst.index(shape, rank)] += whole[dst.index(shape, rank)]
        assert_on(accelerator, result, expected[src.index(shape, world.rank)])


def test_some_ranks_may_stay_on_the_host(world, accelerator):
    whole, device = numbered((521, 1031)), accelerator if world.rank % 2 else "cpu"
    t = hp.distribute(whole, slabs(world, 0)).to(device)
    assert_on(device, t.redistribute(slabs(world, 1)).local, piece(world, whole, 1))


def test_a_halo_follows_changes_to_the_shard(world, accelerator):
    whole = numbered((17, 5))
    h = hp.zeros(whole.shape, slabs(world, 0), whole.dtype).to(accelerator).with_halo(2, boundary="wrap")
    blocks.assign(h.local, piece(world, whole, 0))
    h.update_halo()
    rows = piece(world, np.arange(17), 0)
    assert_on(accelerator, h.padded, np.pad(whole, 2, "wrap")[rows[0] : rows[-1] + 5])


@pytest.mark.parametrize("shape", [(9, 7), (521, 1031)])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_prepared_move_follows_changes_to_the_shard(world, accelerator, shape, is_mixed):
    whole, device = numbered(shape), "cpu" if is_mixed and world.rank % 2 else accelerator
    t = hp.zeros(shape, slabs(world, 0), whole.dtype).to(device)
    with hp.Redistribution(t, slabs(world, 1)) as move:
        for step in range(2):
            blocks.assign(t.local, piece(world, whole + step, 0))
            move.start()
            assert_on(device, move.wait().local, piece(world, whole + step, 1))


def test_ghost_cells_are_accumulated(world, accelerator):
    h = hp.zeros((17, 5), slabs(world, 0), "f4").to(accelerator).with_halo(2, boundary=("wrap", "nearest"))
    blocks.fill(h.padded, 1)
    h.accumulate_halo()
    rows = [np.arange(own[0] - 2, own[-1] + 3) % 17 for own in np.array_split(np.arange(17), world.size)]
    expected = np.outer(np.bincount(np.concatenate(rows)), [3, 1, 1, 1, 3]).astype("f4")
    assert_on(accelerator, h.padded, np.pad(piece(world, expected, 0), 2))


@pytest.mark.parametrize("length", [7, 100_003])
def test_collectives(world, accelerator, length):
    parts = [np.arange(length, dtype="f4") + rank for rank in range(world.size)]
    mine = blocks.copy_to(parts[world.rank], accelerator)
    assert_on(accelerator, world.allreduce(mine), sum(parts))
    assert_on(accelerator, world.allgather(mine), np.concatenate(parts))
    assert_on(accelerator, world.reduce_scatter(mine), piece(world, sum(parts), 0))
    assert_on(accelerator, world.broadcast({"w": mine}, root=world.size - 1)["w"], parts[-1])
    assert_on(accelerator, world.scatter(mine), piece(world, parts[0], 0))
    assert_on(accelerator, world.alltoall(mine), np.concatenate([piece(world, part, 0) for part in parts]))


def test_no_receive_races_the_zeroing_of_its_buffer(world, accelerator):
    ones = np.ones(100_000, "f4")
    sent = blocks.copy_to(ones, accelerator)
    for _ in range(100 if world.size == 2 else 2):
        out = blocks.empty(ones.shape, ones.dtype, blocks.device_of(sent))
        if accelerator == "cuda":
            out.fill(0)  # left queued
        else:
            blocks.fill(out, 0)
        receiving = world.irecv((world.rank - 1) % world.size, out=out)
        world.send(sent, (world.rank + 1) % world.size)
        receiving.wait()
        assert_on(accelerator, out, ones)


@pytest.mark.parametrize("length", [3, 100_003])
def test_a_message_lands_on_its_kind_of_device_or_where_asked(world, accelerator, length):
    before, data = (world.rank - 1) % world.size, np.arange(length)
    receivings = world.irecv(before), world.irecv(before, device="cpu")
    for _ in receivings:
        world.send(blocks.copy_to(data + world.rank, accelerator), (world.rank + 1) % world.size)
    assert_on(accelerator, receivings[0].wait(), data + before)
    assert_on("cpu", receivings[1].wait(), data + before)


@pytest.mark.parametrize("options", [{}, {"wait": False}, {"compression": "gzip"}])
def test_save_and_load(world, accelerator, shared_path, options):
    whole, path = numbered((31, 37)), shared_path / "t.h5"
    saving = hp.save(path, {"t": hp.distribute(whole, slabs(world, 1)).to(accelerator)}, **options)
    if saving:
        saving.wait()
    with h5py.File(path) as file:
        assert_array_equal(file["t"], whole)
    loaded = hp.load(path, "t", slabs(world, 0), device=accelerator)
    assert_on(accelerator, loaded.local, piece(world, whole, 0))


@pytest.mark.parametrize("name", ["t.nc", "t.zarr"])
def test_datasets(world, accelerator, shared_path, name):
    xr = pytest.importorskip("xarray")
    whole, path = numbered((131, 137)), shared_path / name
    hp.save_dataset(
        xr.Dataset({"t": (("y", "x"), hp.distribute(whole, slabs(world, 1)).to(accelerator))}), path
    )
    assert_array_equal(xr.load_dataset(path).t, whole)
    assert_on(
        accelerator, hp.open_dataset(path, "y", device=accelerator).t.data.local, piece(world, whole, 0)
    )


def test_zarr(world, accelerator, shared_path):
    zarr = pytest.importorskip("zarr")
    whole, path = numbered((131, 137)), shared_path / "t.zarr"
    hp.save(path, {"t": hp.distribute(whole, slabs(world, 1)).to(accelerator)})
    assert_array_equal(zarr.open(path)["t"][...], whole)
    loaded = hp.load(path, "t", slabs(world, 0), device=accelerator)
    assert_on(accelerator, loaded.local, piece(world, whole, 0))


def test_a_series(world, accelerator, shared_path):
    frames, series = numbered((3, 17, 19)), hp.Series(shared_path / "frames")
    for index, frame in enumerate(frames):
        series.write(index, {"u": hp.distribute(frame, slabs(world, 0)).to(accelerator)}, time=index / 2)
    loaded = hp.load(shared_path / "frames", "u", slabs(world, 2), device=accelerator)
    assert_on(accelerator, loaded.local, piece(world, frames, 2))


@pytest.mark.parametrize("where", ["device", "host", "array"])
def test_migrate(world, accelerator, where):
    rows, ranks = numbered((41, 3)), np.arange(41) ** 2 % 7 % world.size
    given = ranks if where == "array" else hp.distribute(ranks, hp.Layout(world.mesh("x"), hp.Cyclic("x")))
    tensors = [hp.distribute(each, slabs(world, 0)).to(accelerator) for each in (rows, rows[:, 0] / 2)]
    moved, halves = hp.migrate(given.to(accelerator) if where == "device" else given, *tensors)
    assert_on(accelerator, moved.local, rows[ranks == world.rank])
    assert_on(accelerator, halves.local, rows[ranks == world.rank, 0] / 2)


def test_a_seed_gives_the_hosts_values(world, accelerator):
    on_host, there = (hp.random.default_rng(5).normal(size=(9, 4), device=d) for d in ("cpu", accelerator))
    assert_on(accelerator, there.local, on_host.local)


def test_pytorchs_gpu_tensors_are_shards_without_a_copy(world, cupy):
    if not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    whole, device = np.arange(60).reshape(6, 10), blocks.resolve("cuda")
    rows, columns = (torch.tensor(piece(world, whole, at)).to(device, torch.bfloat16) for at in (0, 1))
    expected, t = columns.clone(), hp.from_local(rows, slabs(world, 0))
    with hp.Redistribution(t, slabs(world, 1), hp.from_local(columns, slabs(world, 1))) as move:
        rows *= 2
        move.run()
    assert torch.equal(columns, 2 * expected)
    assert torch.from_dlpack(world.allreduce(torch.ones_like(expected[0, :1]))).tolist() == [world.size]


def test_gradients_of_pytorchs_gpu_tensors(world, cupy, torch):
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    shape, rows, columns, gradients = (7, 5), slabs(world, 0), slabs(world, 1), []
    for device in ("cpu", blocks.resolve("cuda")):
        x = torch.tensor(piece(world, numbered(shape) % 3, 0)).to(device, torch.bfloat16).requires_grad_()
        weight = torch.ones((), dtype=x.dtype, device=device, requires_grad=True)
        padded = hp.torch.pad_halo(hp.torch.redistribute(weight * x, shape, rows, columns), shape, columns, 1)
        hp.torch.allgather(padded, 1).sum().backward()
        hp.torch.allreduce_gradients([weight])
        assert padded.device == x.device
        gradients.append([x.grad.cpu(), weight.grad.cpu()])
    torch.testing.assert_close(*gradients)


def test_a_shard_takes_values_from_any_device(world, accelerator):
    whole = numbered((7, 4))
    h = hp.zeros(whole.shape, slabs(world, 0), "f4").to(accelerator).with_halo(1)
    own = piece(world, whole, 0)
    for values in (own, own[None] + 1, [1, 2, 3, 4], 2.5, blocks.copy_to(own[::-1], h.device)):
        h.local, expected = values, np.empty(own.shape, "f4")
        expected[...] = blocks.on_host(values)
        assert_on(accelerator, h.local, expected)
    h.padded = np.ones(h.padded.shape)
    assert_on(accelerator, h.padded, np.ones(h.padded.shape, "f4"))
    with pytest.raises(ValueError, match="broadcast"):
        h.local = np.ones(5)


def test_a_pipeline_restores_tensors_to_their_device(world, accelerator, shared_path):
    whole = numbered((11, 3))
    for _ in range(2):
        pipe = hp.Pipeline(shared_path, quiet=True)

        @pipe.stage
        def start(_, pipe=pipe):
            pipe.stop()
            return {"u": hp.distribute(whole, slabs(world, 0)).to(accelerator)}

        pipe.stage(lambda state: {"v": state["u"].redistribute(slabs(world, 1))}, name="turn")
        with contextlib.suppress(hp.Stopped):
            state = pipe.run()
    assert_on(accelerator, state["v"].local, piece(world, whole, 1))
