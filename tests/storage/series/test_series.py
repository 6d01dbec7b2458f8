"""hp.Series, as `load` and h5py read it."""

import errno
import os
import shutil
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from files import assert_holds, assert_same_bits, flip_byte, on_first

import hpcparallel as hp
from hpcparallel.storage import checksums
from hpcparallel.storage.filesystem import locks

pytestmark = pytest.mark.mpi

U = np.random.default_rng(0).random((5, 7))


def stack(*numbers):
    return np.array([U + number for number in numbers]).reshape(-1, *U.shape)


def write(series, index, number=None, **options):
    columns = hp.Layout(hp.world().mesh("x"), None, "x")
    series.write(index, {"u": hp.distribute(U + (index if number is None else number), columns)}, **options)


def assert_frames(series, indices, times, values):
    assert (len(series), series.indices.tolist(), series.times.tolist()) == (len(indices), indices, times)
    with h5py.File(f"{series.path}/series.h5") as file:
        assert (file["#index"][...].tolist(), file["#time"][...].tolist()) == (indices, times)
        assert_same_bits(file["u"][...], values)
    assert_holds(hp.load(series.path, "u"), values)


@pytest.fixture
def series(shared_path):
    made = hp.Series(shared_path / "runs" / "100%b: a&b")
    for index in (10, 20, 30):
        write(made, index)
    return made


def test_frames_are_kept_in_the_order_of_their_indices(series):
    write(series, 25, time=2.5)
    write(hp.Series(series.path), np.int64(1), time=np.float32(0.5), compression="gzip")
    assert_frames(series, [1, 10, 20, 25, 30], [0.5, 10, 20, 2.5, 30], stack(1, 10, 20, 25, 30))


def test_an_index_that_is_written_again_replaces_its_frame(series):
    for number, time in enumerate([20, 0.25, 0.25, 0.5]):
        write(series, 20, number, time=time)
        assert_frames(series, [10, 20, 30], [10, time, 30], stack(10, number, 30))
        assert len(os.listdir(f"{series.path}/frames")) == 3


def test_truncating(series, shared_path):
    series.truncate(31)
    series.truncate(15)
    assert_frames(series, [10], [10], stack(10))
    write(series, 12)
    assert_frames(series, [10, 12], [10, 12], stack(10, 12))
    series.truncate(0)
    assert_frames(series, [], [], stack())
    assert os.listdir(f"{series.path}/frames") == []
    series.write(3, {"v": np.arange(3)})
    assert_holds(hp.load(series.path), np.arange(3)[None])
    (new := hp.Series(shared_path / "new")).truncate(0)
    assert (len(new), new.times.size, bool(new), os.path.exists(new.path)) == (0, 0, True, False)


def test_layouts_regions_and_blocks_of_other_sizes(world, shared_path, monkeypatch):
    series, whole = hp.Series(shared_path / "s"), stack(0, 1, 2, 3)
    for index, block_bytes in enumerate([16, 120, 1000, 32]):
        monkeypatch.setattr(checksums, "BLOCK_BYTES", block_bytes)
        write(series, index)
    cyclic = hp.Layout(world.mesh("x"), None, hp.Cyclic("x"))
    for region in [..., 2, np.s_[::-2, 1:4], np.s_[:, 3, 2:], np.s_[1:1]]:
        for options in [{}, {"verify": False}, {"max_buffer": 256}]:
            assert_holds(hp.load(series.path, "u", cyclic, region=region, **options), whole[region])
    assert_holds(hp.load(series.path, "/u", region=np.s_[::3], dtype="f4"), whole[::3].astype("f4"))


def test_all_kinds_of_values_and_names(shared_path):
    def values(index):
        return {
            "fields/u %b": (U + index).astype(ml_dtypes.bfloat16),
            "é:": (U + index).astype(">f4"),
            "wave": U + 1j * index,
            "time": 0.5 * index,
            "mask": index / 2 < U,
            "none": np.empty((0, 3), "i2"),
            "date": np.array([index], "M8[D]"),
            "record": np.array([(index, 2.5)], "i1,f8"),
        }

    series = hp.Series(shared_path / "s")
    for index in range(2):
        series.write(index, values(index), attrs={"dt": 0.5}, dataset_attrs={"wave": {"unit": "m"}})
    with h5py.File(shared_path / "s" / "series.h5") as file:
        for name, first in values(0).items():
            whole = np.array([first, values(1)[name]], np.asarray(first).dtype)
            assert_holds(hp.load(series.path, name), whole)
            np.testing.assert_array_equal(file[name][...].astype(whole.dtype), whole, strict=True)
    info = hp.info(series.path, "wave")
    assert (info.shape, info.attrs, info.file_attrs["times"].tolist()) == ((2, 5, 7), {"unit": "m"}, [0, 1])
    frame = hp.info(shared_path / "s" / "frames" / "000001.h5", "wave")
    assert frame.file_attrs == {"dt": 0.5, "index": 1, "time": 1}
    assert_holds(hp.load(series.path, "#time"), np.arange(2.0))


def test_decoding_is_refused_where_it_would_change_the_values(series):
    assert_holds(hp.load(series.path, decode=True), stack(10, 20, 30))
    write(series, 0, dataset_attrs={"u": {"scale_factor": 2.0}})
    with pytest.raises(hp.UnsupportedError, match="scale_factor"):
        hp.load(series.path, decode=True)


def test_a_folder_that_is_moved(world, series, shared_path):
    on_first(world, lambda: os.rename(series.path, shared_path / "moved"))
    write(moved := hp.Series(shared_path / "moved"), 40)
    assert_frames(moved, [10, 20, 30, 40], [10, 20, 30, 40], stack(10, 20, 30, 40))


def test_a_subgroup(world, shared_path):
    if group := world.subgroup([world.size - 1]):
        hp.Series(shared_path / "s", group=group).write(0, {"u": U})
    world.barrier()
    assert_holds(hp.load(shared_path / "s"), stack(0))


def test_an_open_reader_and_a_backup_keep_what_they_had(world, series, shared_path):
    with h5py.File(f"{series.path}/series.h5") as file:
        before = Path(file.filename).read_bytes()
        with open(file.filename, "rb") as held:
            write(series, 40)
            write(series, 50)
            assert held.read() == before
    on_first(world, lambda: shutil.copytree(series.path, shared_path / "backup", copy_function=os.link))
    write(series, 60)
    assert_frames(hp.Series(shared_path / "backup"), *[[10, 20, 30, 40, 50]] * 2, stack(10, 20, 30, 40, 50))


def test_a_users_edit_of_the_catalog_stays(world, series):
    def edit():
        with h5py.File(f"{series.path}/series.h5", "r+") as file:
            file.attrs["note"] = 7

    on_first(world, edit)
    write(series, 40)
    with h5py.File(f"{series.path}/series.h5") as file:
        assert file.attrs["note"] == 7


@pytest.mark.parametrize("call", ["link", "utime"])
def test_a_file_system_that_lacks_a_call(series, monkeypatch, call):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "")

    monkeypatch.setattr(os, call, refuse)
    write(series, 40)
    write(series, 50)
    assert_frames(series, *[[10, 20, 30, 40, 50]] * 2, stack(10, 20, 30, 40, 50))


def test_a_disk_that_fills_after_the_frame_is_saved(series, monkeypatch):
    def pwrite(fd, *rest, real=os.pwrite):
        if "series.h5" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.ENOSPC, "")
        return real(fd, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(hp.StorageError, match="No space left"):
            write(series, 40)
    assert_frames(series, [10, 20, 30], [10, 20, 30], stack(10, 20, 30))
    write(series, 50)
    assert_frames(series, *[[10, 20, 30, 50]] * 2, stack(10, 20, 30, 50))


def test_refused_frames_change_nothing(world, series):
    for index, tensors, options, message in [
        (40, {"u": U.T}, {}, r"'u' is \(7, 5\) float64, but \(5, 7\) float64 in the series"),
        (20, {"u": U.astype("f4")}, {}, "float32, but"),
        (40, {"v": U}, {}, "'u' is absent, but .*\n.*'v' is .* but absent"),
        (40, {"#time": U}, {}, "start with #"),
        (40, {}, {}, "at least one tensor"),
        (40, U, {}, "Name the tensors"),
        (-1, {"u": U}, {}, "not -1"),
        (0.5, {"u": U}, {}, "is an integer"),
        (40, {"u": U}, {"time": np.nan if world.rank == world.size - 1 else 0}, "finite real number"),
        (40, {"u": U}, {"time": "1"}, "finite real number"),
        (40, {"u": U}, {"attrs": {"time": 1}}, "attrs can't have"),
    ]:
        with pytest.raises(hp.Error, match=message):
            series.write(index, tensors, **options)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="index=41"):
            series.write(40 + world.rank, {"u": U}, time=0)
    with pytest.raises(hp.ArgumentError, match=r"has 3 numbers, but .* \(5, 7\)"):
        write(hp.Series(series.path, spacing=(1, 2, 3)), 20, 0)
    with pytest.raises(hp.ArgumentError, match="positive"):
        hp.Series(series.path, spacing=0)
    assert_frames(series, [10, 20, 30], [10, 20, 30], stack(10, 20, 30))


def test_paths_that_hold_something_else(world, shared_path):
    late = hp.Series(shared_path)
    hp.save(shared_path / "a.h5", {"u": U})
    with pytest.raises(NotADirectoryError, match=r"a\.h5"):
        hp.Series(shared_path / "a.h5")
    for call in (lambda: hp.Series(shared_path), lambda: write(late, 0), lambda: late.truncate(0)):
        with pytest.raises(FileExistsError, match=r"is not a series.*\n  a\.h5"):
            call()
    hp.save(shared_path / "series.h5", {"u": U})
    with pytest.raises(hp.StorageError, match="a file of another kind"):
        write(late, 0)
    assert sorted(os.listdir(shared_path)) == ["a.h5", "series.h5"]
    assert_holds(hp.load(shared_path / "series.h5"), U)


def test_a_second_writer_is_refused(world, series, monkeypatch):
    monkeypatch.setattr(locks, "_SECONDS_TO_WAIT", 0)
    with open(f"{series.path}/.scratch/lock", "r+b") as lock:
        assert on_first(world, lambda: locks.try_lock(lock.fileno()))
        with pytest.raises(hp.StorageError, match="Another job or group"):
            write(series, 40)


def flip_a_value(path):
    with h5py.File(path) as file:
        offset = file["u"].id.get_offset()
    flip_byte(path, offset + 9)


def put_another_shape(path):
    with h5py.File(path, "w") as file:
        file["u"] = U.T


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (os.unlink, "index 30 is missing"),
        (flip_a_value, "000030.h5 is damaged"),
        (lambda path: os.truncate(path, 100), "000030.h5, which seems damaged"),
        (put_another_shape, "000030.h5 doesn't belong"),
    ],
)
def test_a_bad_frame_spoils_only_itself_until_it_is_written_again(world, series, harm, message):
    write(series, 40)
    on_first(world, lambda: harm(f"{series.path}/frames/000030.h5"))
    for path in (series.path, f"{series.path}/series.h5"):
        with pytest.raises(hp.StorageError, match=message):
            hp.load(path, "u")
    assert_holds(hp.load(series.path, "u", region=np.s_[1::2]), stack(20, 40))
    write(series, 30)
    assert_frames(series, *[[10, 20, 30, 40]] * 2, stack(10, 20, 30, 40))


def test_a_damaged_or_later_catalog(world, series):
    def upgrade():
        with h5py.File(f"{series.path}/series.h5", "r+") as file:
            file.attrs["hpcparallel_series"] = 2

    def cut():
        os.truncate(f"{series.path}/series.h5", 1000)

    for harm, message in [(upgrade, "has format 2"), (cut, "series.h5, which seems damaged")]:
        on_first(world, harm)
        for call in (lambda: hp.load(series.path), lambda: write(series, 40), lambda: series.truncate(0)):
            with pytest.raises(hp.StorageError, match=message):
                call()
    assert len(os.listdir(f"{series.path}/frames")) == 3


def test_the_stored_sample(world, shared_path):
    """tests/stored/series1 was written on 3 ranks, and is never rewritten: every release must open it."""
    sample = Path(__file__).parents[2] / "stored" / "series1"
    u = np.arange(35, dtype="f4").reshape(5, 7)
    on_first(world, lambda: shutil.copytree(sample, shared_path / "s"))
    assert_frames(hp.Series(sample), [0, 10, 20], [0, 0.25, 1], np.stack([u, u + 10, u + 20]))
    assert_holds(hp.load(sample, "stats/é"), np.stack([u] * 3).astype(ml_dtypes.bfloat16))
    series = hp.Series(shared_path / "s")
    series.write(5, {"u": u + 5, "stats/é": u.astype(ml_dtypes.bfloat16), "step": 5}, time=0.125)
    assert_frames(series, [0, 5, 10, 20], [0, 0.125, 0.25, 1], np.stack([u, u + 5, u + 10, u + 20]))
    assert_holds(hp.load(series.path, "step"), np.array([0, 5, 10, 20]))
    assert hp.info(series.path, "u").file_attrs["spacing"] == [0.5, 2]
