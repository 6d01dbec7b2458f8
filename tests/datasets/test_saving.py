"""What `save_dataset` writes, xarray and netCDF4 read back as they do their own files."""

import errno
import os
import shutil
import subprocess

import netCDF4
import numpy as np
import pytest
import xarray as xr
from climate import PACKED, assert_sharded_like, month
from files import on_first

import hpcparallel as hp
from hpcparallel.datasets import saving

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True)
def no_tensor_is_small(monkeypatch):
    monkeypatch.setattr(saving, "SMALL_BYTES", 8)


def sharded(world, dataset, split="lat"):
    result = dataset.copy()
    for variable in result.variables.values():
        if split in variable.dims and variable.dims != (split,) and not variable.dtype.hasobject:
            cuts = [hp.Cyclic("x", block=2) if dim == split else None for dim in variable.dims]
            variable.data = hp.distribute(variable.data, hp.Layout(world.mesh("x"), *cuts))
    return result


def varied():
    dataset = month(0, lats=11, days=9)
    hours = dataset.depth.astype("m8[h]").astype("m8[ns]")
    return dataset.assign(
        is_deep=dataset.depth > 9,
        delay=hours,
        seen=(hours + np.datetime64("2001-02-03")).where(dataset.depth > 0),
        lon=dataset.depth * 1.5,
    )


def load(path):
    return xr.load_dataset(path, engine="zarr" if path.suffix == ".zarr" else "netcdf4")


@pytest.mark.parametrize(
    ("name", "split", "encoding"),
    [
        ("a.nc", "lat", {}),
        ("a.nc", "time", PACKED | {"zlib": True, "fletcher32": True, "chunksizes": (2, 4, 5)}),
        ("a.zarr", "time", {}),
        ("a.zarr", "lat", PACKED | {"chunks": (2, 4, 5), "shards": (4, 4, 5)}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning:zarr")
def test_xarray_reads_it_as_its_own(world, shared_path, name, split, encoding):
    dataset, ours, theirs = varied(), shared_path / name, shared_path / f"their_{name}"
    dataset.encoding["unlimited_dims"] = {"time"} if encoding else set()
    write = dataset.to_zarr if name.endswith("zarr") else dataset.to_netcdf
    on_first(world, lambda: write(theirs, encoding={"sst": encoding}) and None)
    hp.save_dataset(sharded(world, dataset, split), ours, encoding={"sst": encoding}, max_buffer=2000)
    found, expected = load(ours), load(theirs)
    xr.testing.assert_identical(found, expected)
    assert dict(found.dtypes) == dict(expected.dtypes)
    assert_sharded_like(hp.open_dataset(ours, split), expected, split)
    assert {key: found.sst.encoding[key] for key in encoding} == encoding
    assert found.encoding.get("unlimited_dims") == expected.encoding.get("unlimited_dims")


def test_from_files_through_groupby_to_a_file_that_netcdf4_and_ncdump_read(world, shared_path):
    months = [month(number, calendar="noleap")[["sst", "time_bnds"]] for number in (0, 1, 12)]
    encoding = {"sst": PACKED | {"zlib": True}}
    on_first(
        world,
        lambda: [
            each.to_netcdf(shared_path / f"in{at}.nc", encoding=encoding) for at, each in enumerate(months)
        ],
    )
    opened = hp.open_dataset(shared_path / "in*.nc", split="lat")
    hp.save_dataset(opened, shared_path / "all.nc")
    with netCDF4.Dataset(shared_path / "all.nc") as file:
        assert (file.data_model, file["sst"].dtype, file["sst"].filters()["zlib"]) == ("NETCDF4", "i2", True)
        np.testing.assert_allclose(
            file["sst"][:].filled(np.nan), np.concatenate([each.sst for each in months])
        )
        dates = netCDF4.num2date(file["time"][:], file["time"].units, file["time"].calendar)
        np.testing.assert_array_equal(dates, np.concatenate([each.time for each in months]))
    hp.save_dataset(opened.sst.groupby("time.month").mean(), shared_path / "mean.nc")
    expected = load(shared_path / "all.nc").sst.groupby("time.month").mean()
    xr.testing.assert_allclose(xr.load_dataarray(shared_path / "mean.nc"), expected)
    if shutil.which("ncdump") and world.rank == 0:
        text = subprocess.run(
            ["ncdump", shared_path / "mean.nc"], capture_output=True, check=True, text=True, timeout=60
        ).stdout
        assert "double sst(month, lat, lon)" in text
        assert f"{expected.max().item():.2f}"[:-1] in text


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning", "ignore:Times can")
def test_a_failure_on_any_rank_keeps_the_old_file(world, shared_path, monkeypatch, name):
    old, path = month(0)[["sst"]], shared_path / name
    hp.save_dataset(sharded(world, old), path)
    new = month(1, lats=90, lons=50)[["sst"]].fillna(280)
    new.sst[0, -1, 0] = 1000
    new = sharded(world, new)
    chunks = {"chunks" if name == "a.zarr" else "chunksizes": (1, 45, 50)}
    with pytest.raises(
        hp.ArgumentError, match=r"'sst' has the value 1000.0, which its encoding .* can't store"
    ):
        hp.save_dataset(new, path, encoding={"sst": PACKED})
    with pytest.raises(hp.ArgumentError, match="has the value nan"):
        hp.save_dataset(new.where(new.sst < 999), path, encoding={"sst": {"dtype": "i2"}})
    with pytest.raises(hp.ArgumentError, match="'lat' has the value -60"):
        hp.save_dataset(new, path, encoding={"lat": {"dtype": "u1"}})
    for labelled in (new, new.sst):
        with pytest.raises(hp.UnsupportedError, match="save_dataset"):
            labelled.to_zarr(path, mode="w") if name == "a.zarr" else labelled.to_netcdf(path)
    with pytest.raises(hp.ArgumentError, match="has the value -32767"):
        hp.save_dataset(new.where(new.sst < 999, -32767), path, encoding={"sst": PACKED})
    with pytest.raises(hp.ArgumentError, match="don't fit its shape"):
        hp.save_dataset(new, path, encoding={"sst": dict.fromkeys(chunks, (2, 2))})
    with pytest.raises(hp.ArgumentError, match="zlibb"):
        hp.save_dataset(new, path, encoding={"sst": {"zlibb": True}})
    with pytest.raises(hp.ArgumentError, match="not whole numbers of days"):
        hp.save_dataset(
            sharded(world, varied()),
            path,
            encoding={"seen": {"units": "days since 2001-01-01", "dtype": "i8"}},
        )
    with pytest.raises(hp.ArgumentError, match="xarray can't write"):
        hp.save_dataset(new.assign_attrs(bad=object()), path)
    with monkeypatch.context() as patch:
        if world.rank == 1 % world.size:  # The last of many ranks has no chunk to write.
            patch.setattr(os, "pwrite", lambda *_: (_ for _ in ()).throw(OSError(errno.ENOSPC, "")))
        with pytest.raises(hp.StorageError, match="No space left"):
            hp.save_dataset(new, path, encoding={"sst": chunks})
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="'rank'"):
            hp.save_dataset(new.assign(rank=world.rank), path)
    assert on_first(world, lambda: os.listdir(shared_path)) == [name]
    assert_sharded_like(hp.open_dataset(path, "lon"), old, "lon")


def test_an_enum_keeps_its_labels_and_short_records_get_large_checked_chunks(world, shared_path):
    labels, values = {"land": 0, "sea": 1, "none": 9}, np.arange(4000, dtype="u1").reshape(-1, 8) % 2

    def write():
        with netCDF4.Dataset(shared_path / "in.nc", "w") as file:
            dims = file.createDimension("time"), file.createDimension("station", 8)
            file.createVariable("kind", file.createEnumType("u1", "surface", labels), dims)[:] = values

    on_first(world, write)
    for name in ("out.nc", "out.zarr"):
        hp.save_dataset(hp.open_dataset(shared_path / "in.nc"), shared_path / name)
        np.testing.assert_array_equal((found := load(shared_path / name)).kind, values)
        assert found.kind.encoding["preferred_chunks"] == found.sizes
    with netCDF4.Dataset(shared_path / "out.nc") as file:
        assert (file["kind"].datatype.enum_dict, file["kind"].filters()["fletcher32"]) == (labels, True)


def test_gathering_leaves_the_dataset_sharded(world):
    whole, last = month(0), world.size - 1
    dataset = sharded(world, whole)
    xr.testing.assert_identical(hp.gather_dataset(dataset.sst), whole.sst)
    if (gathered := hp.gather_dataset(dataset, root=last)) is not None:
        xr.testing.assert_identical(gathered, whole)
    assert (gathered is None) == (world.rank != last)
    assert isinstance(dataset.sst.data, hp.ShardedTensor)
    assert isinstance(dataset.area.data, hp.ShardedTensor)
