"""The analysis of scripts/examples/climatology.py, on 24 monthly files of daily 360 x 720 values.

They are packed and compressed, and 1.4 GiB as float64. The time includes opening and reading them.
"""

import functools
import runpy
from pathlib import Path

import numpy as np
import xarray as xr

import hpcparallel as hp

from .libraries import DASK, HEAT, NUMPY, OURS

TITLE, TOLERANCE, MEMORY_GIB = "Climatology", 1e-9, 8
LATITUDES, MONTHS = 360, 24

CHOICES = {
    NUMPY: {"flox": [False, True]},
    DASK: {
        "flox": [True, False],
        "chunks": ["31x180x360", "31x180x720", "31x360x720", "8x360x720", "8x180x360"],
        "persist": [True, False],
    },
    HEAT: {"split": [1, 2]},
    OURS: {"split": ["lat", "lon", "time"]},
}

_example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "climatology.py"))
analyse = _example["analyse"]


def write_inputs(folder, is_small):
    for number in range(MONTHS):
        _example["write_month"](folder, number, 8 if is_small else LATITUDES)


def files_in(folder):
    return sorted(folder.glob("sst_*.nc"))


def values_of(dataset):
    return {name: each.data for name, each in dataset.data_vars.items()}


def with_numpy(folder, flox):
    def run():
        with xr.set_options(use_flox=flox):
            months = [xr.open_dataset(path, cache=False) for path in files_in(folder)]
            return values_of(analyse(xr.concat(months, "time").sst))

    return run


def with_hpcparallel(folder, split):
    return lambda: values_of(analyse(hp.open_dataset(files_in(folder), split=split, concat_dim="time").sst))


def with_dask(folder, flox, chunks, persist):
    sizes = dict(zip(("time", "lat", "lon"), map(int, chunks.split("x")), strict=True))

    def run():
        with xr.set_options(use_flox=flox):
            sst = xr.open_mfdataset(files_in(folder), chunks=sizes, combine="nested", concat_dim="time").sst
            return values_of(analyse(sst.persist() if persist else sst).compute())

    return run


def with_heat(folder, split):
    """Heat has no xarray, so the analysis is written out, a file at a time."""
    from bare_heat import heat

    def read(file):
        """`heat.load_netcdf` would lose which values are missing, so xarray reads each rank's part."""
        own = heat.MPI_WORLD.chunk(file.sst.shape, split)[2]
        return heat.array(file.sst[own].to_numpy(), is_split=split, copy=None)

    def run():
        files = [xr.open_dataset(path, cache=False) for path in files_in(folder)]
        months = [int(file.time.dt.month[0]) - 1 for file in files]
        sst = list(map(read, files))
        present = [~heat.isnan(each) for each in sst]
        totals, counts = [0] * 12, [0] * 12
        for month, values, mask in zip(months, sst, present, strict=True):
            totals[month] += heat.nansum(values, axis=0)
            counts[month] += mask.sum(axis=0)
        means = [total / count for total, count in zip(totals, counts, strict=True)]
        weights = heat.array(np.cos(np.deg2rad(files[0].lat.to_numpy())), split=0 if split == 1 else None)
        squares, series = 0, []
        for month, anomaly, mask in zip(months, sst, present, strict=True):
            anomaly -= means[month]
            anomaly.nan_to_num_()
            weighted = functools.partial(_weighted_sum, weights)
            series.append(weighted(anomaly) / weighted(mask))
            anomaly *= anomaly
            squares += anomaly.sum(axis=0)
        return {
            "climatology": heat.stack(means),
            "variability": heat.sqrt(squares / sum(counts)),  # The anomalies' mean is 0.
            "global_anomaly": heat.concatenate(series),
        }

    return run


def _weighted_sum(weights, values):
    return (values.sum(axis=2) * weights).sum(axis=1)
