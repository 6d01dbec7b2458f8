"""xarray gives on tensors what it gives on arrays, and the data stays cut."""

import contextlib
import functools
import io
import math

import numpy as np
import pytest
import xarray as xr
from memory_use import peak_bytes
from random_tensors import quietly, without_communication

import hpcparallel as hp
from hpcparallel.device import recycling
from hpcparallel.tensor.primitives import operands, tiles

pytestmark = pytest.mark.mpi

SIZES = {"time": 26, "lat": 9, "lon": 10}
DIMS = tuple(SIZES)
SMALL = 256  # stands in for 64 KiB, so that this little data takes the paths of large data


@functools.cache
def climate(calendar="standard"):
    """Return two years of data with gaps, a point that is always missing, and a day that is."""
    rng, shape = np.random.default_rng(0), tuple(SIZES.values())
    sst, rain = np.where(rng.random((2, *shape)) < 0.3, np.nan, rng.normal(1, 1, (2, *shape)))
    sst[:, 2, 3] = sst[5] = np.nan
    days = rng.integers(0, 900, shape).astype("m8[D]")
    seen = np.where(np.isnan(rain), np.datetime64("NaT", "s"), np.datetime64("2001-01-01", "s") + days)
    return xr.Dataset(
        {
            "sst": (DIMS, sst.astype("f4"), {"units": "K"}),
            "rain": (DIMS, rain),
            "storms": (DIMS, rng.integers(0, 9, shape, "i4")),
            "frost": (DIMS, rng.random(shape) < 0.4),
            "seen": (DIMS, seen.astype("M8[ns]")),
            "depth": (DIMS[1:], rng.random(shape[1:])),
            "bounds": (("time", "side"), rng.random((shape[0], 2))),
        },
        {
            "time": xr.date_range("2001-01-03", periods=shape[0], freq="29D", calendar=calendar),
            "lat": np.linspace(-80, 80, shape[1]),
            "lon": np.arange(shape[2]) * 36.0,
            "basin": (DIMS[1:], rng.integers(0, 3, shape[1:])),
        },
    )


def cut(whole, dim, group, blocks="x"):
    """Return a Dataset in which each data variable that has `dim` is cut along it."""

    def data(variable):
        if dim not in variable.dims:
            return variable.data.copy()
        layout = hp.Layout(group.mesh("x"), *[blocks if each == dim else None for each in variable.dims])
        return hp.distribute(variable.data, layout, group=group)

    return whole.copy(data={name: data(variable) for name, variable in whole.data_vars.items()})


def evaluate(line, everything, other):
    """Run a line. `everything` has all dtypes, `ds` only floats, and `b` is cut along another dimension."""
    names = {"everything": everything, "ds": everything[["sst", "rain", "depth"]], "b": other.rain}
    names |= {
        "numbers": everything.drop_vars(["seen", "frost"]),
        "a": everything.sst,
        "plain": climate().rain,
    }
    names |= {"np": np, "xr": xr, "hp": hp, "weights": np.cos(np.deg2rad(everything.lat))}
    names["points"] = lambda *values: xr.DataArray(list(values), dims="point")
    *statements, last = line.split("; ")
    with quietly():
        exec("\n".join(statements), names)
        found = eval(last, names)
    return found if isinstance(found, tuple) else (found,)


def variables_of(labelled):
    is_dataset = isinstance(labelled, xr.Dataset)
    return dict(labelled.variables) if is_dataset else {None: labelled.variable, **labelled.coords.variables}


def assert_same(found, expected, ranks, sharded):
    """Compare names, dims, dtypes, attributes and values. Large variables named in `sharded` must be cut."""
    assert type(found) is type(expected)
    if not isinstance(expected, xr.Dataset | xr.DataArray):
        np.testing.assert_allclose(found, expected, rtol=1e-5)
        return
    assert set(found.coords) == set(expected.coords)
    assert variables_of(found).keys() == variables_of(expected).keys()
    for name in sorted(variables_of(found), key=str):
        ours, theirs = variables_of(found)[name], variables_of(expected)[name]
        assert (ours.dims, ours.dtype, ours.attrs) == (theirs.dims, theirs.dtype, theirs.attrs), name
        values = t = ours.data
        if name in sharded and theirs.nbytes > SMALL:
            assert isinstance(t, hp.ShardedTensor), name
            assert ranks == 1 or t.layout.place(t.shape).largest() < t.size, name
        if isinstance(t, hp.ShardedTensor):
            np.testing.assert_array_equal(t.local, (values := t.gather())[t.index])
        if theirs.dtype.kind == "f":
            tolerance = 2e-5 if "sst" in (name, getattr(found, "name", 0)) or name is None else 1e-10
            np.testing.assert_allclose(values, theirs.data, tolerance, tolerance, err_msg=name)
        elif theirs.dtype.kind in "mM" and name not in found.coords:  # xarray averages times as floats
            np.testing.assert_allclose(values.view("i8"), theirs.data.view("i8"), 0, 1000, err_msg=name)
        else:
            np.testing.assert_array_equal(values, theirs.data, err_msg=name)


@contextlib.contextmanager
def nothing_whole(monkeypatch, ranks):
    """Fail if a rank computes a tensor as large as a variable and holds it all, or gathers a large one."""
    create, gather, faults = hp.ShardedTensor.__init__, hp.ShardedTensor.gather, []

    def watched_create(t, block, shape, *rest):
        create(t, block, shape, *rest)
        if block.size == t.size >= math.prod(SIZES.values()) and block.flags.owndata:
            faults.append(f"held {shape}")

    def watched_gather(t, root=None):
        if t.nbytes > SMALL:
            faults.append(f"gathered {t.shape}")
        return gather(t, root)

    with monkeypatch.context() as patch:
        patch.setattr(hp.ShardedTensor, "__init__", watched_create)
        patch.setattr(hp.ShardedTensor, "gather", watched_gather)
        yield
    assert ranks == 1 or not faults, faults


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    monkeypatch.setattr(operands, "SMALL_BYTES", SMALL)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 200)


def assert_like_xarray(line, dim, group, monkeypatch, calendar="standard", blocks="x"):
    whole = climate(calendar)
    with xr.set_options(use_flox=False, use_numbagg=False, use_bottleneck=False):  # these change some dtypes
        expected = evaluate(line, whole.copy(deep=True), whole)
    given = cut(whole, dim, group, blocks), cut(whole[["rain"]], DIMS[DIMS.index(dim) - 1], group)
    with nothing_whole(monkeypatch, group.size):
        found = evaluate(line, *given)
    sharded = {None, *(name for name, each in whole.data_vars.items() if dim in each.dims)}
    for number, pair in enumerate(zip(found, expected, strict=True)):
        print("result", number)
        assert_same(*pair, group.size, sharded)


def lines_of(text):
    return [" ".join(line.split()) for line in text.strip().splitlines()]


# One line for each way in which xarray reaches a tensor.
USUAL = lines_of("""
    everything.mean("time"), everything.max("lat"), ds.std(("lat", "lon")), a.sum("lon", min_count=8), a.var()
    everything.count("time"), a.fillna(0).argmax("lat"), a.median("time"), a.quantile([0.1, 0.9], "lat")
    g = a.groupby("time.month"); z = g - g.mean(); z, z.std("time"), z.weighted(weights).mean(("lat", "lon"))
    g = everything[["sst", "seen"]].groupby("time.year"); g.first(), g.last()
    g = a.groupby("basin"); g - g.mean(), g.map(lambda x: x - x.mean())
    a[:, :5, :6].resample(time="QS").mean(), a.cumsum("time"), a.coarsen(lat=2, lon=3, boundary="pad").mean()
    a.rolling(time=3, center=True, min_periods=2).mean(), a.rolling(lat=2, lon=3, min_periods=2).std()
    a.sel(lat=points(3, -50, 70), lon=points(5, 99, 300), method="nearest"), \
        a.isel(time=[3, 1], lat=[8, 0, 2])
    a.isel(lat=4), a.sortby("lat", ascending=False), a.where(a > 3, drop=True), a.where(a.lat > 0), \
        a.fillna(b)
    a.diff("lat"), a.shift(time=2), a.roll(lon=3), xr.concat([plain, a, b], "run"), xr.corr(a, b, "time")
    a[{"time": [1, 20], "lat": [7, 0]}] = 5; a[{"lat": points(1, 8), "lon": points(0, 4)}] = 6; a
    float(a.mean()), a.max().item(), a.min().values, bool(a.any()), a.equals(a.copy()), a.equals(a + 1)
    s = a.mean(("lat", "lon")); s * a.mean(("time", "lat")) * weights - a, a.sel(time=s.idxmax()), \
        a.idxmax("lat")
    everything.storms.clip(0.5, 2.5), a.reindex(lat=[-80, 5, 20]), \
        a.weighted(plain[0].fillna(0)).mean(("lat", "lon"))
""")

OVER = '"time", "lat", "lon", ("lat", "lon"), ("time", "lat"), ...'
THOROUGH = [
    *(f"tuple(everything.{name}(d) for d in ({OVER}))" for name in ("mean", "min", "max", "count")),
    *(f"tuple(numbers.{name}(d) for d in ({OVER}))" for name in ("sum", "std", "var", "median")),
    *(
        f"g = {grouped}; g.mean(), g.std(), g.max(), g.sum(), g.count(), g.median(), g.quantile([0.2, 0.5])"
        for grouped in (
            'numbers.groupby("time.month")',
            'a.groupby("time.season")',
            'a.groupby("time.dayofyear")',
            'ds.groupby_bins("lat", [-70, -30, -25, 30, 90])',
            'ds.groupby("basin")',
            'numbers.resample(time="YS")',
        )
    ),
    *lines_of("""
    ds.prod("time"), ds.prod("lat", min_count=7), ds.sum(min_count=1), ds.mean("lat", skipna=False)
    everything.frost.any("lat"), everything.frost.all("time"), everything.frost.std("lon"), \
        ds.var("lat", ddof=1)
    (b.argmax("time"), b.argmin("lat"), *b.argmax(...).values(), *b.argmin(["lat", "lon"]).values())
    tuple(numbers.quantile(q, d) for q in (0.3, [0, 0.5]) for d in ("time", "lat", ("lat", "lon"), None))
    numbers.cumsum("time"), ds.cumprod("lat"), a.cumsum(), a.cumsum("lon", skipna=False), \
        a.cumulative("lat").sum()
    g = everything.drop_vars("depth").groupby("time.season"); g.first(), g.last(), g.first(skipna=False), \
        g.mean(), g.max(), g.count()
    g = a.groupby("basin"); g.first(), g.last(), g.mean(...), g.map(lambda x: x / x.max())
    g = numbers.groupby("time.month"); g - g.mean(), g / g.std(), g.map(lambda x: x - x.mean("time")), \
        g.cumsum()
    g = a.groupby("time.dayofyear"); g - g.mean(), g - b.groupby("time.dayofyear").max(), g - g.mean(...)
    g = a.groupby("time.month"); g - plain.groupby("time.month").mean(), \
        plain.groupby("time.month") - g.mean()
    g = a.groupby_bins("lat", [-50, 0, 50]); g - g.mean(), g.first(), \
        a.groupby(["time.year", "time.season"]).mean()
    g = everything.drop_vars("depth").resample(time="QS"); g.mean(), g.first(), g.last(), g.max()
    g = ds.resample(time="10D"); g.asfreq(), g.ffill(), g.bfill(), g.nearest(), a.resample(time="20D").mean()
    r = numbers.rolling(time=4, min_periods=2); r.mean(), r.sum(), r.std(), r.var(), r.max(), r.median(), \
        r.count()
    r = a.rolling(lat=3, center=True); r.mean(), r.std(), r.min(), r.median(), r.prod(), \
        r.construct("w", stride=2)
    r = ds.rolling(lat=3, lon=2, center=True, min_periods=1); r.mean(), r.median(), \
        r.construct(lat="y", lon="x")
    everything.frost.rolling(time=3).sum(), a.rolling(time=5).construct("w").mean("w"), \
        a.rolling(lat=9).mean()
    c = numbers.coarsen(time=4, lat=2, boundary="trim"); c.mean(), c.sum(), c.max(), c.std(), c.median(), \
        c.count()
    c = ds.coarsen(lat=4, lon=3, boundary="pad"); c.mean(), c.min(), \
        a.coarsen(time=13).construct(time=("y", "m"))
    a.coarsen(lat=9).mean(), a.coarsen(time=26).max(), a.coarsen(lon=5).sum()
    w = ds.weighted(weights); w.mean(("lat", "lon")), w.sum("lat"), w.std(("lat", "lon")), w.var("lat"), \
        w.mean()
    w = a.weighted(plain[0].fillna(0) ** 2); w.mean(("lat", "lon")), w.sum_of_weights("lat"), w.mean("time")
    a.weighted(a.time.dt.days_in_month).mean("time"), a.weighted(abs(b).fillna(0)).mean("lat")
    everything.storms.weighted(weights).mean("lat"), everything.frost.weighted(weights).mean(("lat", "lon"))
    everything.sel(lat=20), everything.sel(time="2002"), everything.sel(lat=slice(-30, 50), lon=[72, 0])
    ds.sel(lat=[3, 44], method="nearest"), ds.sel(time=ds.time.dt.month > 6), a.sel(lat=0, lon=36), \
        a.loc[:, 20]
    everything.isel(lat=points(0, 8, 3, 3), lon=points(1, 2, 9, 0)), \
        a.isel(time=points(1, 25), lon=points(3, 4))
    a.isel(lat=xr.DataArray([[0, 8], [3, 3]], dims=("y", "x")))
    everything.isel(time=-1), a.isel(time=slice(None, None, -3), lat=2, lon=[1, 1, 0]), a[0, 0, 0], \
        a[:, :0], a[[]]
    everything.sortby(["lon", "lat"], ascending=False), \
        ds.assign_coords(lon=(ds.lon + 180) % 360).sortby("lon")
    everything.where(everything.frost), everything.where(ds.basin == 1), ds.where(b > 1, -1), \
        plain.where(a > 1)
    ds.where(ds.lat > 0, drop=True), everything.where(b > 3.3, drop=True), xr.where(a > 1, b, plain), \
        a.where(plain > 1)
    ds.fillna(0), a.fillna(a.mean("time")), a.fillna(plain), everything.isnull(), a.combine_first(b)
    everything.drop_vars("frost").diff("time"), ds.diff("lat", 2), \
        everything.drop_vars("frost").shift(time=-3, lat=1), a.shift(lon=2, fill_value=0)
    everything.roll(lat=4, time=-1), ds.roll(lon=5, roll_coords=True)
    xr.concat([everything.isel(time=slice(9)), everything.isel(time=slice(9, None))], "time", \
        data_vars="minimal")
    xr.concat([a, plain], "time"), xr.concat([plain, b, a], "lat"), xr.concat([a[0], a[7], plain[3]], "time")
    xr.corr(a, b), xr.corr(a, b, "lat"), xr.cov(a, b, "time"), \
        xr.cov(a, plain, ("lat", "lon"), weights=weights)
    xr.corr(a, a.mean(("lat", "lon")), "time"), a + b, plain * a, a - a.mean("lat"), np.hypot(a, b), a.T - b
    a.idxmax("lat"), b.idxmin("lon"), b.idxmax("time"), a.isel(time=a.mean(("lat", "lon")).argmax("time"))
    ds.differentiate("lat"), a.differentiate("time", datetime_unit="D"), ds.integrate("lat")
    a.cumulative_integrate("lon"), a.dot(b, dim="lat"), a.fillna(0) @ weights, \
        xr.dot(a, b, weights, dim="time")
    s = ds.stack(z=("lat", "lon")); s, s.unstack(), s.isel(z=slice(3, 77)).unstack()
    ds.pad(lat=2), a.pad(lon=3, mode="wrap"), a.pad(time=(1, 2), mode="edge"), everything.storms.pad(lat=1)
    ds.clip(0, 1), a.clip(b), everything.storms.clip(0.5, 2.5), everything.storms.isin([1, 5]), a.round(1)
    everything.reindex(lat=[-80, 5, 20, 80]), a.reindex(lat=[1, 33], lon=[40, 7], method="nearest"), \
        a + b[2:, 1:]
    xr.merge([a[3:], b[:20]], join="outer", compat="no_conflicts"), ds.assign(c=a * b), ds.to_dataarray()
    xr.apply_ufunc(np.add, a, b), a.copy(data=np.sort(a.data, 0)), a.astype("f8"), xr.zeros_like(ds)
    everything.copy(deep=True), everything.load(), everything.compute(), ds.identical(ds.copy(deep=True))
    ds.transpose("lon", ...), a.expand_dims(run=2), a[0].broadcast_like(b), a[:1].squeeze(), \
        a.drop_sel(lat=[0])
    a.loc[{"lat": 20}] = b.sel(lat=0); a[3:5] = plain[3:5]; a += 1; a
    a.head(time=2), a.thin(lon=3), a.convert_calendar("noleap"), a.rolling(time=3).argmax()
    b.fillna(0).polyfit("lat", 1, skipna=False), a.reduce(np.nancumsum, "time"), a.isin(b), \
        a.drop_duplicates("lat")
    d = everything.seen; d - d.time, (d - d.time).mean("time"), d.min("lat", skipna=True), d.fillna(d.max())
    """),
]


@pytest.mark.parametrize("dim", DIMS[:2])
@pytest.mark.parametrize("line", USUAL)
def test_usual_work(line, dim, world, monkeypatch):
    assert_like_xarray(line, dim, world, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("line", USUAL + THOROUGH)
def test_all_work(line, world, monkeypatch):
    for dim in DIMS:
        assert_like_xarray(line, dim, world, monkeypatch)


@pytest.mark.parametrize("dim", [DIMS[0], pytest.param(DIMS[1], marks=pytest.mark.slow)])
def test_a_calendar_without_leap_days(dim, world, monkeypatch):
    line = (
        'g = a.groupby("time.season"); g - g.mean(), a.resample(time="YS").max(), a.sel(time="2002"), '
        'a.where(a > 3, drop=True), a.rolling(time=2).sum(), a.differentiate("time", datetime_unit="D")'
    )
    assert_like_xarray(line, dim, world, monkeypatch, "noleap")


def test_the_other_ranks_of_the_world_take_no_part(world, monkeypatch):
    if group := world.subgroup(range(world.size // 2, world.size)):
        line = 'a.fillna(0), a.where(a.lat > 0), a.reindex(lat=[5, 20]), a.idxmax("lat"), a.shift(time=1)'
        assert_like_xarray(line, "lat", group, monkeypatch)


@pytest.mark.parametrize(
    "line", [USUAL[2], *(pytest.param(line, marks=pytest.mark.slow) for line in USUAL[3:])]
)
def test_uneven_and_empty_shards(line, world, monkeypatch):
    shares = [0, 1, 3, 0, 2, 1, 1] if world.size > 2 else [1, 3]
    assert_like_xarray(
        line, "lat", world, monkeypatch, blocks=hp.Blocks("x", weights=(shares * 9)[: world.size])
    )


def test_one_rank_prints_alone(world):
    whole = climate()
    ds = cut(whole, "lat", world)
    mean, series, groups = ds.rain.mean(), ds.mean(("lat", "lon")), ds.groupby("time.month")
    with without_communication(world):
        for each in (ds, ds.sst, ds.sst.variable, mean, series):
            assert "xarray." in repr(each)
            assert "xarray." in each._repr_html_()
        ds.info(info := io.StringIO())
        assert "float32 sst(time, lat, lon)" in info.getvalue()
        assert "12 groups" in repr(groups)
        place = f"axis 1 cut over {world.size} ranks" if world.size > 1 else "whole on 1 rank"
        assert f"float32 9kB <{place}>" in str(ds)
        assert f"ShardedTensor<shape=(26, 9, 10), dtype=float32, {place}>" in str(ds.sst)
        assert f"array({whole.rain.mean().item():.9f}"[:-3] in str(mean)
        assert " ".join(f"{value:.4g}" for value in whole.rain.mean(("lat", "lon")).data[:3]) in str(series)
        assert max(map(len, str(series).splitlines())) <= xr.get_options()["display_width"]


REFUSED = lines_of("""
    a.values
    a.to_dataframe()
    a[0].plot()
    a.to_netcdf()
    a.dropna("time")
    a.interp(lat=[1.0, 2.0])
    a.resample(time="10D").interpolate()
    a.interpolate_na("time")
    a.polyfit("time", 1)
    a.curvefit("lon", lambda x, slope: slope * x)
    a.weighted(weights).quantile(0.5, dim="lat")
    xr.apply_ufunc(np.mean, a, input_core_dims=[["time"]], vectorize=True)
    a.groupby(everything.storms)
    a.sortby(a.count(("lat", "lon")))
    a.isel(time=b.argmax("time"))
    everything.seen.dt.month
    everything.frost.shift(time=1)
    a.convert_calendar("noleap").idxmax("time")
    a.data.__dask_tokenize__()
""")
NEEDS = {
    'a.ffill("time")': "bottleneck",
    "a + plain.chunk(time=5)": "dask",
    'a.rank("time")': "bottleneck",
    "a.chunk()": "dask",
}
NEEDS["a.rolling_exp(time=3).mean()"] = "numbagg"


@pytest.mark.parametrize("line", [*REFUSED, *NEEDS])
def test_what_is_refused(line, world):
    if line in NEEDS:
        pytest.importorskip(NEEDS[line])
    ds = cut(climate(), "lat", world)
    error = TypeError if "plain.chunk" in line else hp.UnsupportedError  # Dask may take such a call itself.
    with xr.set_options(use_bottleneck=True), pytest.raises(error):
        evaluate(line, ds, ds)
    assert ds.storms.sum() == climate().storms.sum()  # The ranks are still in step.


def test_the_ways_round(world):
    whole = climate()
    ds = cut(whole, "time", world)
    a = ds.sst

    def fill(block):
        return xr.DataArray(block, {"time": a.time}, a.dims).interpolate_na("time").data

    for found, expected in [
        (a.copy(data=a.data.apply(fill, axes=0)), whole.sst.interpolate_na("time")),
        (a.isel(time=a.notnull().any(("lat", "lon"))), whole.sst.dropna("time", how="all")),
        (
            ds.rain.drop_vars("time").isel(time=ds.rain.argmax("time")),
            whole.rain.drop_vars("time").isel(time=whole.rain.argmax("time")),
        ),
    ]:
        assert_same(found, expected, world.size, {None})


@pytest.mark.parametrize("dim", DIMS[:2])
def test_a_climatology_holds_few_shards(dim, world, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(recycling, "MAX_BYTES", 0)  # Reused memory would not be counted.
    shape = (240, 12 * world.size, 400)
    coords = {"time": xr.date_range("2001", periods=shape[0], freq="3D"), "lon": np.arange(shape[2])}
    layout = hp.Layout(world.mesh("x"), *[None] * DIMS.index(dim), "x")
    a = xr.DataArray(hp.ones(shape, layout, "f4"), coords, DIMS)
    area, groups = xr.DataArray(np.ones(shape[1:]), dims=DIMS[1:]), a.groupby("time.month")
    clim = groups.mean()
    for shards, work in [
        (0.6, lambda: groups.mean()),
        (2.6, lambda: groups - clim),
        (0.6, lambda: (a.std("time"), a.max("time"))),
        (1.7, lambda: a.weighted(area).mean(DIMS[1:])),
    ]:
        assert peak_bytes(work)[1] < shards * a.data.local.nbytes, shards
