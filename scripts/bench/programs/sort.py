"""Sorts 100 million log-normal float64 values, and reads the 99 percentiles off the sorted vector.

That is faster for everyone than a call of `quantile`, which would search or sort again.
"""

import itertools

import numpy as np

import hpcparallel as hp

from .libraries import DASK, HEAT, NUMPY, OURS, cut_along, in_dask, in_heat, in_numpy, persisted

TITLE, TOLERANCE, MEMORY_GIB = "Sort with quantiles", 0, 5
LENGTH, FRACTIONS = 10**8, np.arange(1, 100) / 100

CHOICES = {
    NUMPY: {},
    DASK: {"way": ["buckets", "one chunk", "sort_values"], "chunks": [2, 1, 4, 16, 64]},
    HEAT: {"cores": ["1x2", "2x1"]},  # On two ranks it has a Python loop over the elements.
    OURS: {},
}


def write_inputs(folder, is_small):
    np.save(folder / "x.npy", np.random.default_rng(0).lognormal(size=10**5 if is_small else LENGTH))


def with_quantiles(ordered):
    weights, below = np.modf(FRACTIONS * (len(ordered) - 1))
    places = np.add.outer(below.astype(int), [0, 1])
    low, high = in_numpy(ordered[places.ravel().tolist()]).reshape(-1, 2).T
    return {"sorted": ordered, "quantiles": low + (high - low) * weights}


def with_numpy(folder):
    x = np.load(folder / "x.npy")
    return lambda: with_quantiles(np.sort(x))


def with_hpcparallel(folder):
    x = hp.distribute(np.load(folder / "x.npy", mmap_mode="r"), cut_along(0))
    return lambda: with_quantiles(np.sort(x))


def with_heat(folder):
    from bare_heat import heat

    x = in_heat(np.load(folder / "x.npy"), 0)
    # With the default axis of -1, Heat 1.8 sorts only within each rank.
    return lambda: with_quantiles(heat.sort(x, axis=0)[0])


def with_dask(folder, way, chunks):
    """Dask's arrays have no sort. Its users sort one chunk, a DataFrame, or a bucket for each core."""
    import dask.array as da
    import dask.dataframe as dd

    def as_one_chunk(x):
        return x.rechunk(-1).map_blocks(np.sort)

    def as_dataframe(x):
        (ordered,) = persisted(dd.from_dask_array(x, columns="x").to_frame().sort_values("x"))
        return ordered["x"].to_dask_array(lengths=True)

    def in_buckets(x):
        borders = [-np.inf, float(np.median(x[::1000].compute())), np.inf]
        buckets = persisted(*(x.map_blocks(between, *ends) for ends in itertools.pairwise(borders)))
        return da.concatenate([as_one_chunk(each.compute_chunk_sizes()) for each in buckets])

    sort = {"one chunk": as_one_chunk, "sort_values": as_dataframe, "buckets": in_buckets}[way]
    values = np.load(folder / "x.npy")
    x = in_dask(values, -(-len(values) // chunks))
    return lambda: with_quantiles(*persisted(sort(x)))


def between(block, low, high):
    return block.compress((low <= block) & (block < high))
