"""A monthly climatology of daily sea surface temperatures, and the anomalies from it, in plain xarray.

    mpiexec -n 4 python scripts/examples/climatology.py "data/sst_*.nc"

The files need a variable `sst` over `time`, `lat` and `lon`. Without a pattern, it makes up two years.
It writes climatology.nc and climatology.png, and needs the xarray and plot extras.
"""

import argparse
from pathlib import Path

import numpy as np
import xarray as xr

import hpcparallel as hp
from hpcparallel.report import new_figure, save_figure

PACKED = {"dtype": "int16", "scale_factor": 0.01, "add_offset": 15.0, "_FillValue": -32768}


def write_month(folder, number, lats):
    """Make up a month of a global grid, with seasons, noise and 30% of the values under clouds."""
    start = np.datetime64("2021-01") + number
    days = np.arange(start, start + 1, dtype="datetime64[D]")
    lat, lon = (np.arange(lats) + 0.5) * 180 / lats - 90, (np.arange(2 * lats) + 0.5) * 180 / lats
    season = np.sin(2 * np.pi * (days - np.datetime64("2021-05-01")).astype(float) / 365)
    north, rng = np.deg2rad(lat)[:, None], np.random.default_rng(number)
    noise = rng.normal(0, 0.5, (len(days), lats, 2 * lats)) * (1 + np.sin(north) ** 2)
    sst = 28 * np.cos(north) ** 2 + 4 * season[:, None, None] * np.sin(north) + noise
    sst[rng.random(sst.shape) < 0.3] = np.nan
    dataset = xr.Dataset(
        {"sst": (("time", "lat", "lon"), sst, {"units": "degC"})}, {"time": days, "lat": lat, "lon": lon}
    )
    storage = {"zlib": True, "complevel": 1, "chunksizes": (1, -(-lats // 2), lats)}
    dataset.to_netcdf(folder / f"sst_{start}.nc", encoding={"sst": PACKED | storage})


def analyse(sst):
    """Nothing here knows whether the values are NumPy's, Dask's or sharded."""
    months = sst.groupby("time.month")
    climatology = months.mean()
    anomaly = months - climatology
    return xr.Dataset(
        {
            "climatology": climatology,
            "variability": anomaly.std("time"),
            "global_anomaly": anomaly.weighted(np.cos(np.deg2rad(sst.lat)))
            .mean(("lat", "lon"))
            .drop_vars("month"),
        }
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pattern", nargs="?", help="the files, in quotes")
    parser.add_argument("--size", type=int, default=90, help="latitudes of the made-up files")
    parser.add_argument("--out", type=Path, default=Path("climate"), help="the folder for results")
    args, world = parser.parse_args(), hp.world()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.pattern is None:
        for number in range(world.rank, 24, world.size):
            write_month(args.out, number, args.size)
        world.barrier()

    dataset = hp.open_dataset(args.pattern or args.out.glob("sst_*.nc"), split="lat", concat_dim="time")
    result = analyse(dataset.sst)
    hp.save_dataset(result, args.out / "climatology.nc")

    small = hp.gather_dataset(result[["variability", "global_anomaly"]], root=0)
    if world.rank == 0:
        figure = new_figure(11, 4)
        left, right = figure.subplots(1, 2)
        small.variability.plot(ax=left)
        small.global_anomaly.plot(ax=right)
        save_figure(figure, args.out / "climatology.png")
        print(f"The anomalies vary by {small.variability.mean().item():.3f}. The results are in {args.out}.")


if __name__ == "__main__":
    main()
