"""`open_dataset` gives what xarray gives, in shards."""

import collections
import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from climate import PACKED, assert_sharded_like, month
from files import flip_byte, on_first
from jobs import only_exhaustive

import hpcparallel as hp
from hpcparallel.datasets import files, packed, reading
from hpcparallel.storage.filesystem import folders, locks

pytestmark = pytest.mark.mpi


def write(world, folder, datasets, kind="NETCDF4", chunks=(2, 3, 5)):
    """Write files whose names are in another order than the datasets, and return them in the datasets'."""
    paths = [
        folder / f"sst_{len(datasets) - at}.{'zarr' if kind in (2, 3) else 'nc'}"
        for at in range(len(datasets))
    ]

    def action():
        for dataset, path in zip(datasets, paths, strict=True):
            encoding = PACKED | dataset.sst.encoding
            if kind in (2, 3):
                dataset.to_zarr(
                    path,
                    zarr_format=kind,
                    consolidated=False,
                    encoding={"sst": encoding | {"chunks": chunks}},
                )
            else:
                storage = (
                    {"zlib": True, "chunksizes": chunks[-dataset.sst.ndim :]} if kind == "NETCDF4" else {}
                )
                dataset.to_netcdf(path, format=kind, engine="netcdf4", encoding={"sst": encoding | storage})

    on_first(world, action)
    return paths


def by_xarray(paths, dim="time", data_vars="minimal", **options):
    options |= {"engine": "zarr", "consolidated": False} if paths[0].suffix == ".zarr" else {}
    parts = [xr.load_dataset(path, **options) for path in paths]
    return xr.concat(parts, dim, data_vars=data_vars, coords="minimal", compat="equals", join="exact")


@pytest.mark.parametrize(
    ("kind", "calendar", "splits"),
    [
        ("NETCDF4", "standard", ["time", "lat", "lon"]),
        ("NETCDF3_CLASSIC", "360_day", ["time"]),
        (3, "standard", ["lat"]),
        only_exhaustive(2, "noleap", ["lon"]),
    ],
)
def test_a_pattern_gives_xarrays_dataset(world, shared_path, kind, calendar, splits):
    paths = write(world, shared_path, [month(number, calendar=calendar) for number in range(3)], kind)
    expected = by_xarray(paths)
    for split in splits:
        assert_sharded_like(hp.open_dataset(shared_path / "sst_*", split, max_buffer=4000), expected, split)


def test_a_list_keeps_its_order_and_options_reach_xarray(world, shared_path):
    paths = write(world, shared_path, [month(1), month(0)])
    assert_sharded_like(hp.open_dataset(paths, concat_dim="time"), by_xarray(paths), "time")
    found = hp.open_dataset(
        paths[0], "lat", variables="sst", mask_and_scale={"sst": False}, decode_times=False
    )
    assert_sharded_like(
        found, xr.load_dataset(paths[0], mask_and_scale={"sst": False}, decode_times=False)[["sst"]], "lat"
    )


@pytest.mark.parametrize("split", ["lat", "time"])
def test_files_join_along_a_new_dimension(world, shared_path, split):
    paths = write(world, shared_path, [month(number)[["sst", "depth"]].isel(time=0) for number in range(3)])
    assert_sharded_like(hp.open_dataset(shared_path, split), by_xarray(paths, data_vars="all"), split)


def test_each_file_is_unpacked_by_its_own_scale(world, shared_path):
    months = [month(0), month(1)]
    months[1]["sst"] = months[1].sst.copy(data=months[1].sst.data * 10)
    months[1].sst.encoding = {"scale_factor": 0.2}
    paths = write(world, shared_path, months)
    assert_sharded_like(found := hp.open_dataset(paths, "lat"), by_xarray(paths), "lat")
    assert "scale_factor" not in found.sst.encoding
    with pytest.raises(hp.ArgumentError, match=r"don't fit together.*scale_factor 0\.01.*scale_factor 0\.2"):
        hp.open_dataset(paths, mask_and_scale=False)
    months[0].sst.attrs["valid_range"] = np.array([-32000, 32000], "i2")
    assert hp.open_dataset(write(world, shared_path, months)).sst.attrs == {"units": "K"}


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC", 3])
def test_a_table_unpacks_as_xarray_does(world, shared_path, monkeypatch, kind):
    monkeypatch.setattr(packed, "_LEAST_USES", 0)
    codes, small = np.random.default_rng(0).integers(-128, 128, (2, 5, 12, 7)), np.float32(0.3)
    codes[..., ::3] = -1
    packings = {
        "sst": ("i2", {"scale_factor": 0.01, "add_offset": 15.0, "_FillValue": np.int16(-1)}),
        "single": ("i2", {"scale_factor": small, "missing_value": np.int16(-1)}),
        "unsigned": ("i1", {"scale_factor": 2.0, "_Unsigned": "true", "_FillValue": np.int8(-1)}),
        "filled": ("i2", {"_FillValue": np.int16(-1)}),
        "plain": ("i2", {}),
        "date": ("i2", {"units": "days since 2000-01-01"}),
    }
    paths = [shared_path / f"{at}.{'zarr' if kind == 3 else 'nc'}" for at in range(2)]

    def action():
        for at, path in enumerate(paths):
            packings["sst"][1]["add_offset"] += 1
            variables = {
                name: (("time", "lat", "lon"), codes[at].astype(dtype), attrs)
                for name, (dtype, attrs) in packings.items()
            }
            dataset = xr.Dataset(variables, {"time": 5 * at + np.arange(5.0)})
            if kind == 3:
                dataset.to_zarr(path, consolidated=False)
            else:
                storage = {"chunksizes": (1, 2, 7)} if kind == "NETCDF4" else {}
                dataset.to_netcdf(path, format=kind, encoding=dict.fromkeys(packings, storage))

    on_first(world, action)
    for split, options in (("time", {}), ("lat", {}), ("lon", {"mask_and_scale": {"single": False}})):
        found = hp.gather_dataset(hp.open_dataset(paths, split, max_buffer=3000, **options))
        expected = by_xarray(paths, **options)
        for name in packings:
            np.testing.assert_array_equal(found[name].values, expected[name].values, strict=True)


@pytest.mark.parametrize(("split", "chunks"), [("time", (2, 3, 5)), ("lat", (1, 7, 5)), ("lat", (3, 2, 2))])
def test_a_chunk_is_read_once_by_a_rank_that_needs_it(world, shared_path, monkeypatch, split, chunks):
    months = [month(number)[["sst"]] for number in range(3)]
    paths, reads, values = write(world, shared_path, months, chunks=chunks), [], files.DatasetFiles.read

    def counting(self, path, version, name, box, out):
        spans = [
            range(start - start % size, stop, size) for (start, stop), size in zip(box, chunks, strict=True)
        ]
        reads.extend((paths.index(shared_path / path), *at) for at in itertools.product(*spans))
        return values(self, path, version, name, box, out)

    monkeypatch.setattr(files.DatasetFiles, "read", counting)
    sst = hp.open_dataset(paths, split, max_buffer=5000).sst
    assert set(collections.Counter(world.comm.allreduce(reads)).values()) == {1}
    for number, *starts in reads:
        index = tuple(slice(start, start + size) for start, size in zip(starts, chunks, strict=True))
        own = sst[split].values[sst.data.coords(sst.get_axis_num(split))]
        assert np.isin(months[number].sst[index][split], own).any()


@pytest.mark.parametrize("split", ["time", "lat"])
def test_a_file_is_not_opened_again_for_each_variable(world, shared_path, monkeypatch, split):
    for module in (files, reading):
        monkeypatch.setattr(module, "MOST_OPEN", 4)
    months = [month(number, days=2)[["sst", "depth"]] for number in range(11)]
    months = [
        each.assign({f"v{at}": each.sst[..., 0].drop_vars("area") + at for at in range(5)}) for each in months
    ]
    paths, opened, open_netcdf = write(world, shared_path, months), [], files.open_netcdf
    monkeypatch.setattr(files, "open_netcdf", lambda path: opened.append(path) or open_netcdf(path))
    assert_sharded_like(hp.open_dataset(paths, split), by_xarray(paths), split)
    assert max(collections.Counter(opened).values(), default=0) <= 3


def test_a_file_without_chunks_is_read_once_in_the_job(world, shared_path, monkeypatch):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def counting(self, path, *arguments):
        with self.open(path):  # The library reads a file's first few MiB as it opens it.
            before, values = bytes_read(), read(self, path, *arguments)
        counts.append(bytes_read() - before)
        return values

    whole, read, counts = (
        xr.Dataset({"u": (("time", "lon"), np.ones((1000, 500)))}),
        files.DatasetFiles.read,
        [],
    )
    on_first(world, lambda: whole.to_netcdf(shared_path / "a.nc"))
    monkeypatch.setattr(files.DatasetFiles, "read", counting)
    assert_sharded_like(hp.open_dataset(shared_path / "a.nc", "lon"), whole, "lon")
    assert 0.9 * whole.nbytes < world.allreduce(sum(counts)) < 1.3 * whole.nbytes


def test_a_pattern_finds_a_store_whose_replacement_was_killed(world, shared_path):
    paths = write(world, shared_path, [month(number)[["sst"]] for number in range(2)], kind=3)
    expected = by_xarray(paths)

    def interrupt():
        folder = folders.AtomicFolder(str(paths[1]))
        shutil.copytree(paths[1], folder.path, dirs_exist_ok=True)
        paths[1].rename(folder.path.replace(".partial", ".old"))
        folders._open_stems.clear()
        locks.close(folder._fd)

    on_first(world, interrupt)
    assert_sharded_like(hp.open_dataset(shared_path / "sst_?.zarr", "lat"), expected, "lat")


def test_files_that_do_not_fit_are_named(world, shared_path):
    second = month(1)
    cases = {
        "dimension 'lat' has 7 and 8": month(1, lats=8),
        "'lat' differs": second.assign_coords(lat=second.lat.copy(data=second.lat + 1)),
        "'depth' differs": second.assign(depth=second.depth.where(second.depth != 3, 0)),
        r"only .*sst_2.nc has 'depth'": second.drop_vars("depth"),
        "'sst' holds numbers in 'K' in one, and numbers in 'degC'": second.assign(
            sst=second.sst.assign_attrs(units="degC")
        ),
        "dates of the noleap calendar": month(1, calendar="noleap"),
        "overlap along 'time'": month(0).isel(time=slice(2, None)),
    }
    for message, other in cases.items():
        write(world, shared_path, [month(0), other], chunks=(1, 3, 5))
        with pytest.raises(hp.ArgumentError, match=r"sst_.\.nc and .*sst_.\.nc don't fit together") as raised:
            hp.open_dataset(shared_path / "*.nc", "lat", "time")
        assert raised.match(
            message.replace("'K' in one, and numbers in 'degC'", "'degC'").replace("7 and 8", "8 and 7")
        )


def test_bad_files_and_arguments_raise_on_every_rank(world, shared_path, monkeypatch):
    paths = write(world, shared_path, [month(number) for number in range(2)])
    for error, message, given, options in [
        (FileNotFoundError, "No file matches", shared_path / "*.nc4", {}),
        (FileNotFoundError, "absent.nc", [paths[0], shared_path / "absent.nc"], {"concat_dim": "time"}),
        (hp.ArgumentError, "split='y' is no dimension", paths, {"split": "y"}),
        (hp.ArgumentError, "same coordinates", [paths[0]] * 2, {}),
        (hp.UnknownNameError, "no variable 'u'", paths, {"variables": ["u"]}),
        (hp.UnknownNameError, "no group 'g'", paths, {"subgroup": "g"}),
        (hp.UnsupportedError, "takes no chunks=", paths, {"chunks": {}}),
    ]:
        with pytest.raises(error, match=message):
            hp.open_dataset(given, **options)
    on_first(world, lambda: flip_byte(paths[1], paths[1].read_bytes().rindex(b"\x78\x5e") + 9))
    with pytest.raises(hp.CorruptionError, match=r"variable 'sst' of .*sst_1\.nc"):
        hp.open_dataset(paths, "time")
    for size, message in [(3000, "seems damaged"), (0, "is empty")]:
        on_first(world, lambda size=size: os.truncate(paths[1], size))
        with pytest.raises(hp.CorruptionError, match=rf"sst_1\.nc.*{message}"):
            hp.open_dataset(paths, "time", "time")
    monkeypatch.setitem(sys.modules, "xarray", None)
    with pytest.raises(hp.MissingExtraError, match=r"pip install '\.\[xarray\]'"):
        hp.open_dataset(paths)


@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
@pytest.mark.parametrize(
    "name", ["cloud_top_height.nc", only_exhaustive("test_gold.nc"), only_exhaustive("CRM032_test1.nc")]
)
def test_real_files(test_data, name):
    path, options = test_data / "netcdf" / name, {}
    if name.startswith("CRM"):  # Its only time is a fill value.
        with pytest.raises(hp.ArgumentError, match="decode_times=False"):
            hp.open_dataset(path)
        options = {"decode_times": False}
    expected = xr.load_dataset(path, **options)
    split = max(expected.sizes, key=expected.sizes.get)
    assert_sharded_like(hp.open_dataset(path, split, **options), expected, split)
