"""netCDF variables as tensors, beside what netCDF4 reads, and files of formats that aren't read."""

import gzip
import os
import sys
import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import tifffile
import xarray as xr
from files import assert_holds, flip_byte, on_first

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage.formats import list_tensors

RAW = np.arange(-15, 15, dtype="i2").reshape(6, 5)
ENCODINGS = {
    "packed": {"scale_factor": np.float32(0.5), "add_offset": np.float32(3), "_FillValue": np.int16(-1)},
    "wide": {"scale_factor": 0.1},
    "unsigned": {"_Unsigned": "true"},
    "missing": {"missing_value": np.array([2, 3], "i2")},
    "ranged": {"valid_range": np.array([-3, 9], "i2")},
    "plain": {},
}


def write_sample(path, file_format="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=file_format) as file:
        file.title = "sample"
        file.createDimension("time", None), file.createDimension("x", 5), file.createDimension("y", 2)
        for name, attrs in ENCODINGS.items():
            variable = file.createVariable(name, "i2", ("time", "x"), fill_value=attrs.get("_FillValue"))
            variable[:] = RAW
            variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
        file.createVariable("short", "f4", ("time", "x"))[:3] = RAW[:3]
        file.createVariable("counts", "i4", ("time",))[:3] = RAW[0, :3]
        file.createVariable("y", "f8", ("x", "y"))[:] = RAW[:5, :2]
        file.createVariable("x", "f8", ("x",))[:] = RAW[0]
        file.createVariable("letters", "S1", ("y",))[:] = np.array([b"a", b"b"])
        file.createVariable("scalar", "i2", (), fill_value=4).scale_factor = np.float32(2)


def assert_decoded(path, name, **options):
    with netCDF4.Dataset(path) as file:
        expected = file[name][...]
    found = hp.load(path, name, decode=True, **options).gather()
    assert found.shape == expected.shape
    if np.ma.is_masked(expected):
        np.testing.assert_array_equal(found, expected.astype(float).filled(np.nan))
    else:
        np.testing.assert_array_equal(found, expected)
    assert found.dtype == expected.dtype or expected.dtype.kind in "iu" or not expected.ndim


@pytest.fixture(params=["NETCDF4", "NETCDF3_64BIT_DATA"])
def sample(request, world, shared_path):
    on_first(world, lambda: write_sample(shared_path / "sample", request.param))
    return shared_path / "sample"


@pytest.mark.mpi
def test_decoded_values_are_netcdf4s(sample):
    with netCDF4.Dataset(sample) as file:
        names = sorted(file.variables)
    assert sorted(list_tensors(str(sample))) == names
    for name in names:
        assert_decoded(sample, name)
    assert hp.load(sample, "plain", decode=True).dtype == RAW.dtype
    for name in ("packed", "ranged"):
        assert np.isnan(hp.load(sample, name, decode=True, dtype="f8")).any()
        with pytest.raises(hp.ArgumentError, match=rf"'{name}' .* are missing, and int32 has no NaN"):
            hp.load(sample, name, decode=True, dtype="i4")


@pytest.mark.mpi
def test_stored_values_come_with_a_warning_unless_they_are_asked_for(sample):
    for name in ("packed", "wide", "unsigned", "missing"):
        with pytest.warns(UserWarning, match=rf"'{name}' of .* has {next(iter(ENCODINGS[name]))}") as caught:
            assert_holds(hp.load(sample, name), RAW)
        assert [each.filename for each in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        assert_holds(hp.load(sample, "packed", decode=False, region=np.s_[::-2, 1]), RAW[::-2, 1])
        assert_holds(hp.load(sample, "plain"), RAW)
        assert_holds(hp.load(sample, "y"), RAW[:5, :2].astype(float))
    if h5py.is_hdf5(sample):
        with pytest.warns(UserWarning, match="unwritten records"):
            assert hp.load(sample, "short").shape == (3, 5)
        assert hp.load(sample, "time").ndim == 1


@pytest.mark.mpi
def test_a_variable_that_h5py_copied_without_its_dimensions_loads(world, shared_path):
    def copy():
        write_sample(shared_path / "a.nc")
        with h5py.File(shared_path / "a.nc") as source, h5py.File(shared_path / "b.h5", "w") as target:
            source.copy("plain", target)

    on_first(world, copy)
    assert_holds(hp.load(shared_path / "b.h5"), RAW)


@pytest.mark.mpi
def test_real_files(test_data):
    folder = test_data / "netcdf"
    assert np.nanmean(hp.load(folder / "cloud_top_height.nc", "HT", decode=True)) == pytest.approx(
        7429.05, abs=0.01
    )
    for path in sorted(folder.glob("*.nc")):
        with netCDF4.Dataset(path) as file:
            largest = sorted(file.variables.values(), key=lambda variable: -variable.size)[:4]
            names = [variable.name for variable in largest if variable.dtype is not str]
        for name in names:
            assert_decoded(path, name)


@pytest.mark.mpi
def test_attributes_from_info_make_a_file_that_netcdf4_opens_and_that_is_checked(world, sample):
    path, names = sample.with_name("copy.h5"), ("packed", "x")
    values = {name: hp.load(sample, name, decode=False) for name in names}
    attrs = {name: hp.info(sample, name).attrs for name in names}
    hp.save(path, values, attrs=hp.info(sample, "x").file_attrs, dataset_attrs=attrs)
    with netCDF4.Dataset(path) as copy, netCDF4.Dataset(sample) as original:
        assert copy.title == "sample"
        for name in names:
            assert copy[name][:].tolist() == original[name][:].tolist()
    assert_decoded(path, "packed")
    with h5py.File(path) as file:
        offset = file["packed"].id.get_offset()
    on_first(world, lambda: flip_byte(path, offset))
    with pytest.raises(hp.CorruptionError, match="fails its checksum"):
        hp.load(path, "packed", decode=True)


@pytest.mark.mpi
@pytest.mark.parametrize("rows", [5, 300_000])
def test_a_subset_that_xarray_wrote_is_not_called_damaged(world, shared_path, rows):
    ours, theirs, whole = shared_path / "a.h5", shared_path / "b.nc", np.arange(float(rows))
    hp.save(ours, {"u": whole})
    on_first(world, lambda: xr.load_dataset(ours).isel(phony_dim_0=slice(3)).to_netcdf(theirs))
    with pytest.raises(hp.CorruptionError, match="Another tool has rewritten"):
        hp.load(theirs, "u")
    assert_holds(hp.load(theirs, "u", verify=False), whole[:3])


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize(("length", "text"), [(1, 0), (1, 4000), (2, 9000), (3000, 10)])
def test_a_netcdf3_file_that_is_cut_short_is_refused(tmp_path, file_format, length, text):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w", format=file_format) as file:
        file.createDimension("x", length)
        file.createVariable("u", "i4", ("x",))[:] = 1
        file.setncatts({f"note{at}": "x" * 50 for at in range(text // 50)})
    assert hp.info(path).shape == (length,)
    with open(path, "rb") as file:
        end = file.read().rindex(b"\0\0\0\1") + 4
    for size in sorted({end // 2, 5, *range(end - 1, max(4, end - 80), -1)}, reverse=True):
        os.truncate(path, size)
        with pytest.raises(hp.CorruptionError, match=r"a\.nc.*(truncated|damaged)"):
            hp.info(path, "u")


def test_inspect_lists_variables_and_no_bare_dimensions(tmp_path, capsys, monkeypatch):
    for file_format in ("NETCDF4", "NETCDF3_CLASSIC"):
        write_sample(tmp_path / "a.nc", file_format)
        assert main(["inspect", str(tmp_path / "a.nc")]) == 0
        words = set(capsys.readouterr().out.split())
        assert {"packed", "y"} <= words
        assert not {"time", "_nc4_non_coord_y"} & words
    monkeypatch.setitem(sys.modules, "netCDF4", None)
    with pytest.raises(hp.MissingExtraError, match=r"pip install '\.\[xarray\]'"):
        hp.info(tmp_path / "a.nc", "x")


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.npz", lambda path: np.savez(path, RAW), r"zip archive.*\n.*Unzip"),
        ("a.tif", lambda path: tifffile.imwrite(path, RAW), r"TIFF.*\n.*tifffile"),
        ("a.hdf", lambda path: path.write_bytes(b"\x0e\x03\x13\x01" + bytes(99)), r"HDF4.*\n.*h4toh5"),
        ("a.nc.gz", lambda path: path.write_bytes(gzip.compress(b"CDF")), r"gzip.*\n.*gunzip"),
        ("a.nc", lambda path: path.write_bytes(b""), "is empty"),
        ("a.nc", lambda path: path.write_bytes(bytes(99)), "its start is damaged"),
    ],
)
def test_another_format_is_named_with_a_way_in(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(hp.CorruptionError, match=message):
        hp.info(tmp_path / name)


@pytest.mark.mpi
def test_a_suffix_of_another_format_warns(shared_path):
    for name in ("x.tif", "x.VTK", "x.npz"):
        with pytest.warns(UserWarning, match="is written as HDF5"):
            hp.save(shared_path / name, {"u": RAW})
        assert_holds(hp.load(shared_path / name), RAW)
    with warnings.catch_warnings(action="error"):
        hp.save(shared_path / "x.0001", {"u": RAW})
