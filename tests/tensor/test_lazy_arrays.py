"""`distribute` reads only a rank's shard of an array that slices lazily."""

import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from files import on_first
from owner_map import random_layout
from random_tensors import assert_matches, sampled

import hpcparallel as hp
from hpcparallel.tensor import lazy

pytestmark = pytest.mark.mpi

WHOLE = np.arange(13 * 11 * 5, dtype="i2").reshape(13, 11, 5)


class Counting:
    shape, dtype, chunks = WHOLE.shape, WHOLE.dtype, (3, 11, 5)

    def __init__(self, fails=False):
        self.reads, self.fails = np.zeros(self.shape, int), fails

    def __getitem__(self, index):
        self.reads[index] += 1
        if self.fails and self.reads.any():
            raise OSError("no tape")
        return WHOLE[index]


def test_each_element_of_the_shard_is_read_once_and_no_other(world, monkeypatch):
    monkeypatch.setattr(lazy, "_PIECE_BYTES", 200)
    for rng in sampled(40):
        array, layout = Counting(), random_layout(rng, WHOLE.shape, world.size, rng.random() < 0.2).layout
        assert_matches(t := hp.distribute(array, layout), WHOLE)
        assert not np.shares_memory(t.local, WHOLE)
        assert array.reads.sum() == array.reads[t.index].sum()
        assert layout.partial or (array.reads[t.index] == 1).all()


def test_a_failed_read_on_one_rank_is_raised_on_all(world):
    with pytest.raises(OSError, match="no tape"):
        hp.distribute(Counting(world.rank == world.size - 1), hp.Layout(world.mesh("x"), "x"))


def test_the_arrays_of_four_libraries(world, shared_path):
    def write():
        zarr.create_array(shared_path / "a.zarr", data=WHOLE, chunks=(4, 11, 5))
        tifffile.imwrite(shared_path / "a.tif", WHOLE, compression="zlib", photometric="minisblack")
        with netCDF4.Dataset(shared_path / "a.nc", "w") as file:
            dims = [file.createDimension(*each) for each in zip("xyz", WHOLE.shape, strict=True)]
            for name in ("filled", "packed"):
                file.createVariable(name, "i2", dims, fill_value=7)[:] = WHOLE
            file["packed"].scale_factor = 0.5

    on_first(world, write)
    layout = hp.Layout(world.mesh("x"), hp.Cyclic("x", block=2))
    with (
        h5py.File(shared_path / "a.nc") as hdf5,
        tifffile.imread(shared_path / "a.tif", aszarr=True) as pages,
    ):
        for array in (hdf5["filled"], zarr.open(shared_path / "a.zarr"), zarr.open(pages, mode="r")):
            assert_matches(hp.distribute(array, layout), WHOLE)
    with netCDF4.Dataset(shared_path / "a.nc") as file:
        for root in (None, 0):
            assert_matches(hp.distribute(file["packed"], layout, root), file["packed"][:].filled(np.nan))
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert_matches(hp.distribute(file["filled"], layout), WHOLE)
        assert ["int16 has no NaN" in str(each.message) for each in caught] == [True] * (world.rank == 0)


def test_what_is_in_memory_converts_as_numpy_converts_it(world):
    rows = hp.Layout(world.mesh("x"), "x")
    for values in (
        pd.Series([1, None, 3], dtype="Int64"),
        pd.array([1, None, 3]),
        pd.DataFrame({"dtype": [1, 2]}),
    ):
        assert_matches(hp.distribute(values, rows), np.asarray(values))
    assert_matches(hp.distribute(Counting() if world.rank else WHOLE, rows), WHOLE)
