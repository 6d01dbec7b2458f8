"""Zarr stores, beside what zarr-python and xarray read and write."""

import asyncio
import errno
import json
import os
import sys
import time
import warnings

import h5py
import ml_dtypes
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from files import assert_holds, assert_same_bits, flip_byte, on_first, random_region
from jobs import cli, only_exhaustive, script_on, succeeded
from owner_map import random_layout
from random_tensors import sampled

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage.formats.zarr import local, writer

WHOLE = np.arange(13 * 11 * 7, dtype="f4").reshape(13, 11, 7)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 1000)


@pytest.fixture
def tensor(world):
    return hp.distribute(WHOLE, hp.Layout(world.mesh("x"), None, "x"))


@pytest.fixture
def store(shared_path, tensor):
    hp.save(shared_path / "a.zarr", {"u": tensor})
    return shared_path / "a.zarr"


def written_by_zarr(world, path, values, name="u", **options):
    on_first(world, lambda: zarr.create_array(path, name=name, data=values, **options) and None)
    return path


@pytest.mark.mpi
@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2, "chunks": (5, 4, 7), "order": "F", "compressors": numcodecs.Blosc()},
        {"zarr_format": 3, "chunks": (4, 6, 7), "shards": (8, 12, 7)},
        {"zarr_format": 3, "chunks": (13, 5, 4), "name": None},
    ],
    ids=["version 2", "sharded", "one array"],
)
def test_any_writers_store_loads_in_any_layout(world, shared_path, options):
    whole = np.where(WHOLE < 500, 0, WHOLE).astype(">f4" if options["zarr_format"] == 2 else "f4")
    path = written_by_zarr(world, shared_path / "data", whole, **options)
    assert (hp.info(path).shape, hp.info(path).chunks) == (whole.shape, options["chunks"])
    for rng in sampled(6):
        region = random_region(rng, whole.shape)
        layout = random_layout(rng, whole[region].shape, world.size).layout
        assert_holds(hp.load(path, layout, region=region), np.asarray(whole[region], whole.dtype))


@pytest.mark.mpi
@pytest.mark.parametrize("options", [{}, {"compression": "gzip", "wait": False}, {"compression": "zstd"}])
def test_zarr_and_xarray_read_what_is_saved(world, shared_path, tensor, options):
    path, attrs = shared_path / "a.zarr", {"step": np.int64(7), "at": np.arange(2.0), "path": shared_path}
    values = {"u": tensor, "fields/v": tensor[0], "one": np.float64(2), "none": np.zeros((0, 3))}
    if pending := hp.save(f"{path}/", values, attrs=attrs, dataset_attrs={"u": {"units": b"K"}}, **options):
        pending.wait()
    root = zarr.open_group(path, mode="r")
    assert root.metadata.zarr_format == 3
    assert dict(root.attrs) == {"step": 7, "at": [0, 1], "path": str(shared_path)}
    for name, expected in {
        "u": WHOLE,
        "fields/v": WHOLE[0],
        "one": np.array(2.0),
        "none": values["none"],
    }.items():
        assert_same_bits(np.asarray(root[name][...]), expected)
        assert_holds(hp.load(path, name), expected)
    found = hp.info(path, "u")
    assert (found.layout, found.compression, found.has_checksums) == (
        tensor.layout,
        options.get("compression"),
        True,
    )
    assert xr.open_zarr(path, consolidated=False, chunks=None).u.attrs == {"units": "K"}
    assert on_first(world, lambda: os.listdir(shared_path)) == ["a.zarr"]


@pytest.mark.mpi
def test_every_dtype_comes_back(shared_path):
    padded = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    kinds = ["?", ">i4", "f2", ">c16", "g", "M8[s]", "m8[ms]", "S3", ">U2", ml_dtypes.bfloat16, padded]
    values = {f"v{at}": np.arange(5).astype(kind) for at, kind in enumerate(kinds)}
    hp.save(shared_path / "a.zarr", values)
    for name, expected in values.items():
        np.testing.assert_array_equal(hp.load(shared_path / "a.zarr", name).gather(), expected, strict=True)
    np.testing.assert_array_equal(zarr.open_array(shared_path / "a.zarr/v1")[...], np.arange(5))


@pytest.mark.mpi
def test_create_writes_pieces(shared_path, tensor):
    expected = np.zeros((30, 11, 7), "f4")
    with hp.create(shared_path / "a.zarr", "u", expected.shape, "f4") as file:
        for start in (1, 5):
            file.write(tensor, at=start)
            expected[start : start + 13] = WHOLE
    assert_same_bits(zarr.open_array(shared_path / "a.zarr/u")[...], expected)
    assert_holds(hp.load(shared_path / "a.zarr"), expected)


@pytest.mark.mpi
@pytest.mark.parametrize("version", [2, 3])
def test_decoding_is_xarrays(world, shared_path, version):
    path, field = shared_path / "a.zarr", np.where(WHOLE % 5, WHOLE, np.nan)
    packed = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -9}
    encoding = {"packed": packed, "filled": {"_FillValue": -9.0}}
    dataset = xr.Dataset(dict.fromkeys(("packed", "filled", "plain"), (("x", "y", "z"), field)))
    on_first(
        world,
        lambda: dataset.to_zarr(path, zarr_format=version, encoding=encoding, consolidated=False).close(),
    )
    for name, expected in sorted(xr.open_zarr(path, consolidated=False, chunks=None).items()):
        assert_holds(hp.load(path, name, decode=True), expected.values)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_holds(hp.load(path, name), zarr.open_array(path / name)[...])
        assert ["decode=True" in str(each.message) for each in caught] == [True] * (name in encoding)


@pytest.mark.mpi
def test_damage_is_named_on_every_rank(world, store):
    on_first(world, lambda: flip_byte(store / "u/c/1/0/0", 5))
    with pytest.raises(hp.CorruptionError, match=r"array 'u' of .*a\.zarr.*checksum"):
        hp.load(store)
    on_first(world, (store / "u/c/1/0/0").unlink)
    for path in (store, store / "u"):
        with pytest.raises(hp.CorruptionError, match="c/1/0/0 is missing"):
            hp.load(path)
    assert_holds(hp.load(store, verify=False), zarr.open_array(store / "u")[...])
    with pytest.raises(hp.UnknownNameError, match=r"no array '\.\./v'.*\n.*\['u'\]"):
        hp.load(store, "../v")
    on_first(world, lambda: (store / "u/zarr.json").write_text("{"))
    with pytest.raises(hp.CorruptionError, match=r"a\.zarr.*damaged"):
        hp.load(store, "u")
    on_first(world, (store / "u/zarr.json").unlink)
    for read in (hp.load, hp.open_dataset):
        with pytest.raises(hp.CorruptionError, match=r"u/zarr\.json is missing"):
            read(store)
    on_first(world, (store / "zarr.json").unlink)
    with pytest.raises(hp.CorruptionError, match="not a Zarr store"):
        hp.load(store, "u")


@pytest.mark.mpi
def test_pickles_and_text_of_any_length_are_refused(world, shared_path):
    path = written_by_zarr(world, shared_path / "a.zarr", np.array(["a"], "T"), zarr_format=2)
    with pytest.raises(hp.UnsupportedError, match="variable length"):
        hp.load(path)
    described = json.loads((path / "u/.zarray").read_text()) | {"compressor": {"id": "pickle"}}
    on_first(world, lambda: (path / "u/.zarray").write_text(json.dumps(described)))
    for read in (hp.load, hp.open_dataset):
        with pytest.raises(hp.UnsupportedError, match="pickles"):
            read(path)


@pytest.mark.mpi
@pytest.mark.parametrize(("call", "rank", "passes"), [("pwrite", -1, 0), ("fsync", -1, 0), ("rename", 0, 1)])
def test_a_failed_save_keeps_the_old_store(world, store, tensor, monkeypatch, call, rank, passes):
    real, calls = getattr(os, call), []

    def fail_once(*arguments):
        calls.append(None)
        if len(calls) == passes + 1:
            raise OSError(errno.ENOSPC, "")
        return real(*arguments)

    new = np.tile(tensor, (3, 1, 1)) + 1
    with monkeypatch.context() as patch:
        if world.rank == rank % world.size:
            patch.setattr(os, call, fail_once)
        with pytest.raises(hp.StorageError, match=r"a\.zarr: No space left"):
            hp.save(store, {"u": new})
    assert on_first(world, lambda: os.listdir(store.parent)) == ["a.zarr"]
    assert_same_bits(zarr.open_array(store / "u")[...], WHOLE)


@pytest.mark.mpi
def test_all_is_synced_before_the_store_appears(world, shared_path, tensor, monkeypatch):
    synced, fsync = [], os.fsync

    def record(fd):
        if not (shared_path / "a.zarr").exists():
            synced.append(os.fstat(fd).st_ino)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record)
    hp.save(shared_path / "a.zarr", {"fields/u": tensor})
    assert {path.stat().st_ino for path in shared_path.rglob("*")} <= set(world.comm.allreduce(synced))


@pytest.mark.mpi
def test_a_store_that_is_replaced_during_a_load_is_not_mixed(world, store, monkeypatch):
    get = local.CheckedStore.get

    def get_and_replace(self, key, *arguments, **options):
        if "/c/" in key:
            os.utime(store / "zarr.json", (1, 1))
        return get(self, key, *arguments, **options)

    monkeypatch.setattr(local.CheckedStore, "get", get_and_replace)
    with pytest.raises(hp.StorageError, match="changed while it was read"):
        hp.load(store)


@pytest.mark.mpi
def test_what_is_in_the_way(world, shared_path, tensor):
    on_first(world, lambda: (shared_path / "mine.zarr/notes").mkdir(parents=True))
    with pytest.raises(hp.StorageError, match="is not a Zarr store"):
        hp.save(shared_path / "mine.zarr", {"u": tensor})
    for values in ({"u": tensor, "u/v": tensor}, {"../u": tensor}, {"u\\v": tensor}, {"zarr.json": tensor}):
        with pytest.raises(hp.ArgumentError, match="Zarr can't store"):
            hp.save(shared_path / "a.zarr", values)
    with pytest.raises(hp.UnsupportedError, match="attribute 'z'"):
        hp.save(shared_path / "a.zarr", {"u": tensor}, attrs={"z": 1j})
    assert on_first(world, lambda: [path.name for path in shared_path.rglob("*")]) == ["mine.zarr", "notes"]


@pytest.mark.mpi
def test_programs_that_wrote_hdf5_under_that_suffix_keep_working(store, tensor, monkeypatch):
    with pytest.warns(UserWarning, match="zstd is used"):
        hp.save(store, {"u": tensor}, compression="lzf")
    path = store.with_name("old.zarr")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "zarr", None)
        with pytest.raises(hp.MissingExtraError, match=r"pip install '\.\[zarr\]'"):
            hp.load(store)
        with pytest.warns(UserWarning, match=r"(?s)\[zarr\].*HDF5"):
            hp.save(path, {"u": tensor})
    assert_holds(hp.load(path), WHOLE)
    with pytest.warns(UserWarning, match="is a file"):
        hp.save(path, {"u": tensor + 1})
    with h5py.File(path) as file:
        assert_same_bits(file["u"][...], WHOLE + 1)


def test_inspect_lists_a_store(tmp_path, capsys):
    zarr.create_array(tmp_path / "data", name="ocean/sst", data=WHOLE)
    for given in ("data", "data:ocean/sst"):
        assert main(["inspect", str(tmp_path / given)]) == 0
        assert {"ocean/sst", "float32", "zstd,"} <= set(capsys.readouterr().out.split())


@pytest.mark.exhaustive
def test_verify_reads_a_store(tmp_path):
    zarr.create_array(tmp_path / "data", name="u", data=WHOLE)
    assert "ok " in succeeded(cli("verify", tmp_path / "data")).stdout


KILLED_BETWEEN_RENAMES = """
    hp.save("a.zarr", {"u": np.zeros(9)})
    rename = os.rename
    os.rename = lambda *paths: (rename(*paths), os.kill(os.getpid(), 9))
    hp.save("a.zarr", {"u": np.ones(9)})
"""


@pytest.mark.parametrize(
    "then",
    ['assert hp.load("a.zarr").sum() == 9', only_exhaustive('hp.save("a.zarr", {"u": np.ones(9)})')],
)
def test_the_next_call_finishes_a_save_that_was_killed_between_its_renames(tmp_path, then):
    assert script_on(2, KILLED_BETWEEN_RENAMES, cwd=tmp_path).returncode != 0
    assert not (tmp_path / "a.zarr").exists()
    succeeded(script_on(3, then, cwd=tmp_path))
    assert os.listdir(tmp_path) == ["a.zarr"]
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr/u")[...], np.ones(9))


@pytest.mark.mpi
def test_chunks_that_are_still_being_made_after_a_failure_leave_nothing(world, shared_path, monkeypatch):
    usual, late = local.DurableStore.set, []

    async def fail_first(store, key, value):
        if "/c/" in key:
            late.append(key)
            if len(late) == 1:
                raise OSError(errno.ENOSPC, "")
            await asyncio.sleep(0.1)
        await usual(store, key, value)

    monkeypatch.setattr(local.DurableStore, "set", fail_first)
    monkeypatch.setattr(writer, "CHUNK_BYTES", 64)
    with pytest.raises(hp.StorageError, match="No space"):
        hp.save(shared_path / "a.zarr", {"t": hp.arange(100)})
    time.sleep(0.3)
    assert world.allreduce(len(late), op="max") > 1
    assert not list(shared_path.iterdir())
