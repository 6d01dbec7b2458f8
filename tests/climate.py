"""Small climate datasets, and checks of sharded ones against xarray's."""

import numpy as np
import xarray as xr

import hpcparallel as hp

PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}


def month(number, lats=7, lons=5, calendar="standard", days=None):
    """Return a month of daily values from the year 2001 on, with bounds, a static field and scalars."""
    start, rng = f"{2001 + number // 12}-{number % 12 + 1:02}-01", np.random.default_rng(number)
    edges = xr.date_range(start, periods=(days or 4 + number % 3) + 1, calendar=calendar).values
    sst = rng.normal(280, 9, (len(edges) - 1, lats, lons)).round(2)
    lat = np.linspace(-60, 60, lats)
    dataset = xr.Dataset(
        {
            "sst": (
                ("time", "lat", "lon"),
                np.where(rng.random(sst.shape) < 0.3, np.nan, sst),
                {"units": "K"},
            ),
            "depth": (("lon", "lat"), np.arange(lats * lons, dtype="i4").reshape(lons, lats)),
            "time_bnds": (("time", "side"), np.stack([edges[:-1], edges[1:]], 1)),
            "ship": ("time", np.array([f"ship {day}" for day in range(len(sst))], object)),
            "crs": ((), 4326),
        },
        {
            "time": ("time", edges[:-1], {"bounds": "time_bnds"}),
            "lat": ("lat", lat, {"units": "degrees_north"}),
            "area": (("lat", "lon"), np.outer(np.cos(np.deg2rad(lat)), np.ones(lons))),
            "height": 2.0,
        },
        {"title": "Océan", "levels": np.arange(3)},
    )
    dataset.time.encoding["units"] = f"days since {start}"
    return dataset


def assert_sharded_like(found, expected, split):
    """Check against xarray's dataset, and that exactly the data variables with `split` are cut along it."""
    for name, variable in found.variables.items():
        is_cut = name in found.data_vars and split in variable.dims and not variable.dtype.hasobject
        assert isinstance(variable.data, hp.ShardedTensor if is_cut else np.ndarray), name
        assert variable.dtype == expected[name].dtype, name
        if is_cut:
            group, axis = variable.data.group, variable.get_axis_num(split)
            own = np.array_split(expected[name].values, group.size, axis)[group.rank]
            np.testing.assert_array_equal(variable.data.local, own)
    xr.testing.assert_identical(hp.gather_dataset(found), expected)
