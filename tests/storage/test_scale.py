"""What a rank reads and plans doesn't grow with the whole file or job."""

import functools

import h5py
import numpy as np
import pytest
import zarr
from files import assert_holds, assert_same_bits, flip_byte, on_first, random_region
from owner_map import numbered, random_layout
from random_tensors import sampled, spread

import hpcparallel as hp
from hpcparallel.comm.exchange import schedule
from hpcparallel.storage import checksums, loading
from hpcparallel.storage.batching import rounds
from hpcparallel.storage.formats.hdf5 import reader

pytestmark = pytest.mark.mpi


def bytes_read():
    with open("/proc/self/io") as counts:
        return int(counts.readline().split()[1])


def test_only_one_rank_reads_the_checksums_of_a_large_file(world, shared_path):
    path, rows = shared_path / "sparse.h5", hp.Layout(world.mesh("x"), "x")
    with hp.create(path, "u", (1 << 19, 1 << 19), "f4") as file:  # 1 TiB of holes, and 8 MiB of checksums
        file.write(np.ones((1, 1), "f4"), at=(5, 5))
    for _ in range(2):  # the first call also imports modules
        before = bytes_read()
        element = hp.load(path, "u", rows, region=np.s_[5:6, 5])
        assert hp.info(path, "u").attrs == {}
    assert world.rank == 0 or bytes_read() - before < 1 << 20
    assert_holds(element, np.ones(1, "f4"))
    on_first(world, path.unlink)


def test_rank_0_finds_the_damage_that_another_rank_read(world, shared_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)
    monkeypatch.setattr(reader, "_MOST_CHECKSUMS_ON_EVERY_RANK", 0)
    path, whole = shared_path / "a.h5", numbered((70, 32)).astype("f8")
    hp.save(path, {"u": whole})
    assert_holds(hp.load(path, "u"), whole)
    with h5py.File(path) as file:
        end = file["u"].id.get_offset() + whole.nbytes
    on_first(world, lambda: flip_byte(path, end - 1))
    with pytest.raises(hp.CorruptionError, match=r"at \(69, 0\) fails its checksum"):
        hp.load(path, "u")
    with pytest.raises(hp.CorruptionError, match=r"at \(69, 0\) fails its checksum"):
        list(hp.storage.loading.check_tensor(str(path), "u", world))
    assert_holds(hp.load(path, "u", region=np.s_[:69]), whole[:69])


@pytest.mark.mpi(min_size=3)
def test_a_replicated_load_sends_one_copy_and_broadcasts_it(world, shared_path, monkeypatch):
    from hpcparallel.comm.exchange import native
    from hpcparallel.layout.planner.move import Call

    calls, bcast = [], native._CALLS[Call.Bcast]
    monkeypatch.setitem(native._CALLS, Call.Bcast, lambda *given: (calls.append(1), bcast(*given))[1])
    whole = numbered((50, 40))
    hp.save(shared_path / "a.h5", {"u": whole})
    layouts = [hp.Layout(world.mesh("x")), hp.Layout(hp.Mesh({"x": 3}, ranks=[2, 0, 1]))]
    if world.size >= 6:
        mesh = hp.Mesh({"x": 3, "y": 2}, ranks=[5, 1, 2, 0, 4, 3])
        layouts += [hp.Layout(mesh, None, hp.Cyclic("y")), hp.Layout(mesh, partial="y")]
    for layout in layouts:
        calls.clear()
        loaded = hp.load(shared_path / "a.h5", "u", layout)
        assert_same_bits(loaded.gather(), whole)
        if not layout.partial:
            assert_holds(loaded, whole)
            assert len(calls) == loaded.is_member


def test_sections_give_the_same_files_and_shards(world, shared_path, monkeypatch, exhaustive):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 64)
    monkeypatch.setattr(rounds, "FEW_RANKS", 0)
    whole, path, mesh = numbered((13, 11, 7)).astype("f4"), shared_path / "a.h5", world.mesh("x")

    def write_others():
        np.save(shared_path / "f.npy", np.asfortranarray(whole))
        with h5py.File(shared_path / "chunked.h5", "w") as file:
            file.create_dataset("u", data=whole, chunks=(2, 3, 4), compression="gzip")
            file["plain"] = whole

    on_first(world, write_others)
    places = [
        (path, "u"),
        (shared_path / "f.npy", None),
        *[(shared_path / "chunked.h5", n) for n in ("u", "plain")],
    ]
    for rng in sampled(60 if exhaustive else 20):
        max_buffer = rng.choice((256, 1024, 4096))
        late = hp.distribute(whole, hp.Layout(mesh, *[None] * rng.randint(1, 2), "x"))
        with hp.create(path, "u", (16, 12, 7), "f4") as file:
            file.write(rng.choice((late, late, spread(rng, whole, world))), at=(2, 1), max_buffer=max_buffer)
        assert_same_bits(on_first(world, lambda: h5py.File(path)["u"][2:15, 1:]), whole)
        hp.save(path, {"u": late}, max_buffer=max_buffer, compression=rng.choice((None, None, "lzf")))
        for place in places:
            expected = np.asarray(whole[region := random_region(rng, whole.shape)])
            layout = random_layout(rng, expected.shape, world.size).layout
            if expected.ndim and rng.random() < 0.7:
                layout = hp.Layout(mesh, *[None] * rng.randrange(expected.ndim), "x")
            assert_holds(hp.load(*place, layout, region=region, max_buffer=max_buffer), expected)


@pytest.mark.mpi(min_size=2)
def test_columns_are_planned_once_for_all_rounds(world, shared_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(rounds, "FEW_RANKS", 0)
    plans, plan = [], schedule.RoundSchedule.__init__
    monkeypatch.setattr(schedule.RoundSchedule, "__init__", lambda *given: (plans.append(1), plan(*given))[1])
    whole, columns = numbered((1001, 128)).astype("f8"), hp.Layout(world.mesh("x"), None, "x")
    hp.save(shared_path / "a.h5", {"u": hp.distribute(whole, columns)}, max_buffer=8192)
    assert_holds(hp.load(shared_path / "a.h5", "u", columns, max_buffer=8192), whole)
    assert 0 < len(plans) <= 4  # one for full sections and one for the last, in save and in load


@pytest.mark.parametrize("name", ["a.h5", "a.npy", "a.zarr"])
def test_rows_are_read_straight_into_their_shards(world, shared_path, monkeypatch, name):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)
    whole, mesh = numbered((16 * world.size, 32)).astype("f8"), world.mesh("x")
    path, rows, key = shared_path / name, hp.Layout(mesh, "x"), None if name == "a.npy" else "u"
    if name == "a.zarr":
        on_first(world, lambda: zarr.create_array(path, name="u", data=whole, chunks=(1, 32)))
    elif name == "a.npy":
        on_first(world, lambda: np.save(path, whole))
    else:
        hp.save(path, {"u": whole})
    moves, prepare = [], loading.prepare
    monkeypatch.setattr(loading, "prepare", lambda *given: (moves.append(1), prepare(*given))[1])
    load = functools.partial(hp.load, path, key, max_buffer=4096)

    assert_holds(load(rows), whole)
    assert not moves
    assert_holds(load(rows, region=np.s_[: 8 * world.size]), whole[: 8 * world.size])
    assert_holds(load(rows, region=np.s_[::-1]), whole[::-1])
    assert_holds(load(rows, region=np.s_[:, :20]), whole[:, :20])
    assert_holds(load(rows, dtype="i8"), whole.astype("i8"))
    for layout in (hp.Layout(mesh), hp.Layout(mesh, None, "x"), hp.Layout(mesh, hp.Cyclic("x"))):
        assert_holds(load(layout), whole)
    assert_same_bits(load(hp.Layout(mesh, partial="x")).gather(), whole)


def test_damage_is_found_in_rows_that_are_read_straight_into_a_shard(world, shared_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)
    monkeypatch.setattr(loading, "prepare", None)
    path, whole = shared_path / "a.h5", numbered((16 * world.size, 32)).astype("f8")
    hp.save(path, {"u": whole})
    with h5py.File(path) as file:
        end = file["u"].id.get_offset() + whole.nbytes
    on_first(world, lambda: flip_byte(path, end - 1))
    for most in (0, 1 << 20):
        monkeypatch.setattr(reader, "_MOST_CHECKSUMS_ON_EVERY_RANK", most)
        with pytest.raises(hp.CorruptionError, match="fails its checksum"):
            hp.load(path, "u", hp.Layout(world.mesh("x"), "x"), max_buffer=4096)
