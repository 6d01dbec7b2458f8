import gc
import os

import h5py
import ml_dtypes
import numpy as np
import pytest
from files import assert_holds, assert_same_bits, on_first
from owner_map import numbered, random_layout, random_shape
from random_tensors import seeded, spread

import hpcparallel as hp
from hpcparallel.storage import checksums
from hpcparallel.storage.filesystem import mounts
from hpcparallel.storage.formats.hdf5.writer import Hdf5Writer

pytestmark = pytest.mark.mpi

PLAIN = ["?", "u1", ">i2", "i8", "f2", "f4", "f8", "c16", "S3", [("a", "u1"), ("b", "f8", 2)]]
UNUSUAL = [
    "M8[s]",
    "m8[ns]",
    "U2",
    "V3",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    np.dtype([("a", "u1"), ("b", "f8")], align=True),
    [("when", "M8[D]"), ("weight", ml_dtypes.bfloat16)],
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Shrink the size limits, so that small tensors have many blocks, batches and rounds."""
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 256)


def rows(world):
    return hp.Layout(world.mesh("x"), "x")


def test_h5py_reads_what_any_layout_saved_and_any_layout_loads_it(world, shared_path):
    path = shared_path / "a.h5"
    for rng in seeded(24):
        shape = random_shape(rng, 1000)
        whole = np.asarray((numbered(shape) % 251).astype(rng.choice(PLAIN)))
        options = {"compression": rng.choice((None, None, "gzip", "lzf")), "wait": rng.random() < 0.7}
        pending = hp.save(
            path, {"u": spread(rng, whole, world)}, max_buffer=rng.choice((None, 4096)), **options
        )
        if pending:
            pending.wait()
        with h5py.File(path) as file:
            assert_same_bits(file["u"][...], whole)
        layout = random_layout(rng, shape, world.size).layout
        assert_holds(hp.load(path, "u", layout, max_buffer=rng.choice((None, 4096))), whole)
        world.barrier()
    assert [path.name for path in shared_path.iterdir()] == ["a.h5"]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_dtypes_that_hdf5_has_no_name_for(world, shared_path, compression):
    draw = np.random.default_rng(0)
    arrays = {
        str(number): draw.integers(0, 2, (9, 5 * np.dtype(dtype).itemsize), "u1").view(dtype)
        for number, dtype in enumerate(UNUSUAL)
    }
    tensors = {name: hp.distribute(array, rows(world)) for name, array in arrays.items()}
    hp.save(shared_path / "a.h5", tensors, compression=compression)
    for name, array in arrays.items():
        assert_holds(hp.load(shared_path / "a.h5", name, hp.Layout(world.mesh("x"), None, "x")), array)


def test_h5py_reads_bfloat16_as_numbers(world, shared_path):
    whole = np.array([1.5, -3, 2.0**100, np.inf], "f4")
    hp.save(shared_path / "a.h5", {"w": hp.distribute(whole.astype(ml_dtypes.bfloat16), rows(world))})
    with h5py.File(shared_path / "a.h5") as file:
        np.testing.assert_array_equal(file["w"][...], whole)


def test_arrays_groups_attributes_and_the_saved_layout(world, shared_path):
    path, whole = shared_path / "état 1.h5", numbered((6, 4))
    columns = hp.Layout(world.mesh("x"), None, "x")
    hp.save(
        path,
        {"fields/u": hp.distribute(whole, columns), "times": np.arange(3.0), "step": 7},
        attrs={"title": "µ", "dt": 0.5},
        dataset_attrs={"fields/u": {"spacing": [1.0, 2.0]}},
    )
    with h5py.File(path) as file:
        assert (file.attrs["title"], file.attrs["dt"], file["step"][()]) == ("µ", 0.5, 7)
        assert file["fields/u"].attrs["spacing"].tolist() == [1, 2]
        assert file["times"][...].tolist() == [0, 1, 2]
    info = hp.info(path, "fields/u")
    assert (info.shape, info.dtype, info.chunks, info.layout) == ((6, 4), whole.dtype, None, columns)
    assert (list(info.attrs), info.file_attrs) == (["spacing"], {"title": "µ", "dt": 0.5})
    assert hp.load(path, "fields/u").layout == columns


def test_attributes_that_h5py_would_refuse_or_garble(shared_path):
    attrs = {"in": shared_path, "word": np.str_("é"), "words": np.array(["a", "bc"]), "raw": np.bytes_(b"x")}
    hp.save(shared_path / "a.h5", {"u": [1]}, attrs=attrs | {"w": ml_dtypes.bfloat16(1.5)}, compression=False)
    with h5py.File(shared_path / "a.h5") as file:
        found = [np.asarray(file.attrs[name]).tolist() for name in [*attrs, "w"]]
        assert (found, file["u"].compression) == ([str(shared_path), "é", ["a", "bc"], b"x", 1.5], None)


def test_empty_shards_load_on_other_rank_counts(world, shared_path):
    whole = numbered((6, 256))
    sizes = ([2, 2, 2, 0] + [0] * world.size)[: world.size] if world.size > 2 else None
    layout = hp.Layout(world.mesh("x"), hp.Blocks("x", sizes=sizes))
    hp.save(shared_path / "a.h5", {"u": hp.distribute(whole, layout)})
    for count in {1, min(3, world.size), world.size}:
        if group := world.subgroup(range(count)):
            with group:
                assert_holds(hp.load(shared_path / "a.h5", "u", group=group), whole)


def test_replicas_share_the_writing_and_send_nothing(world, shared_path, monkeypatch):
    from hpcparallel.storage.filesystem import extents

    written, write_at = [], extents.write_at
    monkeypatch.setattr(extents, "write_at", lambda *given: (written.append(len(given[2])), write_at(*given)))
    tensor, before = hp.distribute(numbered((840, 320)), hp.Layout(world.mesh("x"))), world.bytes_received
    hp.save(shared_path / "a.h5", {"u": tensor})
    assert world.bytes_received == before
    assert sum(written) == pytest.approx(tensor.nbytes / world.size, rel=0.1)  # up to the border pages


def test_a_background_save_keeps_the_values_of_its_call(world, shared_path):
    path, whole = shared_path / "a.h5", numbered((40, 30))
    tensor = hp.distribute(whole, rows(world))
    pending = hp.save(path, {"u": tensor}, wait=False)
    tensor.local[...] = 0
    assert not on_first(world, path.exists)
    pending.wait()
    pending.wait()
    with h5py.File(path) as file:
        assert_same_bits(file["u"][...], whole)


@pytest.mark.parametrize("count", [1, 8, 84])
def test_a_snapshot_is_an_even_share_of_the_file(world, shared_path, monkeypatch, count):
    held, store = [], Hdf5Writer.store
    monkeypatch.setattr(Hdf5Writer, "store", lambda *given: (held.append(given[2]), store(*given))[1])
    tensor = hp.zeros((count, 5376 // count), hp.Layout(world.mesh("x"), None, "x"), "f8")
    hp.save(shared_path / "a.h5", {"u": tensor}, wait=False, max_buffer=4096).wait()
    assert sum(data.nbytes for _, data in filter(None, held)) <= tensor.nbytes / world.size + 4096


def test_a_forgotten_background_save_warns_and_leaves_nothing(world, shared_path, recwarn):
    pending = hp.save(shared_path / "a.h5", {"u": hp.zeros(4, rows(world))}, wait=False)
    world.barrier()
    del pending
    gc.collect()
    assert [".wait()" in str(warning.message) for warning in recwarn] == [True] * (world.rank == 0)
    assert on_first(world, lambda: list(shared_path.iterdir())) == []


def test_saving_through_a_link_keeps_the_link_and_the_mode(world, shared_path):
    path, link = shared_path / "a.h5", shared_path / "latest.h5"
    on_first(world, lambda: (path.touch(0o640), link.symlink_to(path)))
    hp.save(link, {"u": np.arange(3)})
    assert (link.is_symlink(), path.stat().st_mode & 0o777, hp.info(path).shape) == (True, 0o640, (3,))


def test_npy_files(world, shared_path):
    path = shared_path / "a.npy"
    for rng in seeded(10):
        shape = random_shape(rng, 3000)
        whole = np.asarray(numbered(shape).astype(rng.choice([*PLAIN, "M8[s]", "U4"])))
        hp.save(path, spread(rng, whole, world))
        assert_same_bits(np.load(path), whole)
        on_first(world, lambda whole=whole: np.save(path, np.array(whole, order="F")))
        assert_holds(hp.load(path, random_layout(rng, shape, world.size).layout, max_buffer=4096), whole)


@pytest.mark.parametrize("name", ["a.h5", "a.npy"])
def test_create_takes_pieces_in_any_order_and_leaves_zeros(world, shared_path, name):
    for rng in seeded(4):
        whole = np.zeros((23, 9, 7), "i4")
        with hp.create(shared_path / name, "u", whole.shape, "i4") as file:
            for _ in range(rng.randrange(5)):
                box = tuple(slice(*sorted(rng.choices(range(n + 1), k=2))) for n in whole.shape)
                box = box[: rng.randint(1, 3)]
                whole[box] = piece = numbered(whole[box].shape).astype("i4") + rng.randrange(100)
                file.write(spread(rng, piece, world), at=[part.start for part in box])
        assert_holds(hp.load(shared_path / name, "u", rows(world)), whole)
        if name == "a.h5":
            with h5py.File(shared_path / name) as file:
                assert_same_bits(file["u"][...], whole)


@pytest.mark.parametrize("kind", ["ext4", "nfs"])
def test_room_is_reserved_only_for_a_whole_file_on_a_local_disk(world, shared_path, monkeypatch, kind):
    monkeypatch.undo()
    sizes = []
    monkeypatch.setattr(mounts, "mount_of", lambda _: (kind, []))
    monkeypatch.setattr(os, "posix_fallocate", lambda fd, start, size: sizes.append(size >> 20))
    hp.save(shared_path / "a.h5", {"u": hp.zeros(9 << 20, rows(world), "u1")})
    hp.create(shared_path / "b.h5", "u", 10 << 20, "u1").close()
    assert sizes == [9] * (kind == "ext4" and world.rank == 0)


def test_a_file_larger_than_memory(world, shared_path, monkeypatch):
    monkeypatch.undo()
    path, piece = shared_path / "sparse.h5", numbered((3, 5)).astype("f4")
    with hp.create(path, "u", (1 << 18, 1 << 18), "f4") as file:  # 256 GiB of holes
        file.write(hp.distribute(piece, rows(world)), at=(200_000, 100))
    assert hp.info(path, "u").nbytes == 1 << 38
    assert_holds(hp.load(path, "u", region=np.s_[199_999:200_003, 100:105]), np.pad(piece, ((1, 0), (0, 0))))
    on_first(world, path.unlink)


@pytest.mark.parametrize(
    ("tensors", "options", "error", "message"),
    [
        ({"u": [object()]}, {}, TypeError, "Can't save 'u'"),
        (np.zeros(3), {}, TypeError, "Name the tensors"),
        ({"": 1}, {}, ValueError, "can't name a dataset"),
        ({"a": 1, "a/b": 2}, {}, ValueError, "can't store 'a/b'"),
        ({"u": 1}, {"attrs": {"a": {"b": 1}}}, TypeError, "attribute 'a'"),
        ({"u": 1}, {"dataset_attrs": {"v": {}}}, ValueError, "dataset_attrs names"),
        ({"u": 1}, {"compression": "zip"}, ValueError, "compression='zip'"),
        ({"u": 1}, {"compression_opts": 4}, ValueError, "needs a compression="),
    ],
)
def test_bad_arguments(world, shared_path, tensors, options, error, message):
    with pytest.raises(error, match=message) as raised:
        hp.save(shared_path / "a.h5", tensors, **options)
    assert isinstance(raised.value, hp.Error)
    assert on_first(world, lambda: list(shared_path.iterdir())) == []


def test_bad_pieces_leave_the_file_usable(world, shared_path):
    with hp.create(shared_path / "a.h5", "u", (4, 4), "f4") as file:
        for at in (3, (-2, 0), (0, 0, 0)):
            with pytest.raises(hp.IndexingError, match="doesn't lie within"):
                file.write(np.ones((2, 4), "f4"), at=at)
        with pytest.raises(hp.UnsupportedError, match="astype"):
            file.write(np.ones((2, 4)))
        file.write(np.ones((2, 4), "f4"), at=2)
    assert hp.load(shared_path / "a.h5").gather().sum(axis=1).tolist() == [0, 0, 4, 4]


@pytest.mark.mpi(min_size=2)
def test_an_array_that_differs_between_ranks_is_refused(world, shared_path):
    with pytest.raises(hp.MismatchError, match="'seed'"):
        hp.save(shared_path / "a.h5", {"seed": np.array([world.rank])})
