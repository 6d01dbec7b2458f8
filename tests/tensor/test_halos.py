import datetime
import gc
import math
import random
import re
import tracemalloc

import numpy as np
import pytest
from owner_map import numbered, random_shape
from random_tensors import assert_matches, random_values, sampled, spread
from scipy import ndimage

import hpcparallel as hp

pytestmark = pytest.mark.mpi

NUMPY_MODES = {"reflect": "symmetric", "mirror": "reflect", "nearest": "edge", "wrap": "wrap"}
MODES = (*NUMPY_MODES, "constant")


def extended(whole, widths, modes, cval):
    """The whole tensor with ghost cells round it. Where a constant edge meets another, the constant wins."""
    for dim, (width, mode) in enumerate(zip(widths, modes, strict=True)):
        if mode != "constant":
            whole = whole.take(np.pad(np.arange(whole.shape[dim]), width, NUMPY_MODES[mode]), dim)
    constant = [width if mode == "constant" else (0, 0) for width, mode in zip(widths, modes, strict=True)]
    return np.pad(whole, constant, constant_values=cval)


def assert_padded(h, whole, widths, modes, cval=0):
    assert_matches(h, whole)
    if h.local.size:
        held = zip(map(h.coords, range(h.ndim)), widths, strict=True)
        index = np.ix_(*(np.arange(at[0], at[-1] + 1 + sum(w)) if any(w) else at for at, w in held))
        np.testing.assert_array_equal(h.padded, extended(whole, widths, modes, cval)[index], strict=True)
    else:
        assert h.padded.size == 0


def random_halo(rng, ndim):
    widths = [tuple(rng.choice((0, 1, 1, 2, 3, 9)) for _ in range(2)) for _ in range(ndim)]
    widths = [width if rng.random() < 0.8 else (0, 0) for width in widths]
    return widths, rng.choice(([rng.choice(MODES)] * ndim, rng.choices(MODES, k=ndim)))


def test_random_layouts_widths_and_boundaries(world):
    for rng in sampled(90):
        whole = numbered(random_shape(rng, 500) or (1,))
        widths, modes = random_halo(rng, whole.ndim)
        t = spread(rng, whole, world, contiguous=True)
        h = t.with_halo(widths, boundary=modes, cval=-7)
        assert_padded(h, whole, widths, modes, -7)
        assert not np.shares_memory(h.padded, t.local)
        h.padded[...] = 0
        h += 2 * whole
        h.update_halo(wait=rng.random() < 0.5).wait()
        assert_padded(h, 2 * whole, widths, modes, -7)


@pytest.mark.parametrize("cuts", [(("x", "y"),), ("x", "y"), (None, "y", "x")])
def test_large_faces_while_the_interior_changes(world, cuts):
    whole, widths, modes = numbered((75, 71, 73)), [(1, 2)] * 3, ["wrap", "wrap", "reflect"]
    h = hp.distribute(whole, hp.Layout(world.mesh("x", "y"), *cuts)).with_halo(widths, boundary=modes)
    assert_padded(h, whole, widths, modes)
    h += 1
    update = h.update_halo(wait=False)
    h.local[...] = -1
    update.wait()
    assert update.test()
    h[...] = whole + 1
    assert_padded(h, whole + 1, widths, modes)


def test_updates_in_flight_together_keep_apart(world):
    whole, rows = numbered((23, 5)), hp.Layout(world.mesh("x"), "x")
    halos = [hp.zeros(whole.shape, rows, int).with_halo(1, boundary="wrap") for _ in range(3)]
    for factor, h in enumerate(halos):
        h.update_halo(wait=False)  # the next one finishes it first
        h += factor * whole
    updates = [h.update_halo(wait=False) for h in halos[:: -1 if world.rank % 3 else 1]]
    for update in updates[:: 1 if world.rank % 2 else -1]:
        update.wait()
    for factor, h in enumerate(halos):
        assert_padded(h, factor * whole, [(1, 1)] * 2, ["wrap"] * 2)


def test_an_update_involves_only_neighbours(world):
    mesh = hp.Mesh({"x": min(2, world.size)})
    h = hp.zeros((8, 6), hp.Layout(mesh, "x")).with_halo((1, 0))
    before = world.bytes_received
    if h.is_member:
        h.update_halo()
    assert world.bytes_received - before == 6 * 8 * (h.is_member and world.size > 1)


def test_many_updates_leave_memory_flat(world):
    h = hp.zeros((14, 6), hp.Layout(world.mesh("x"), "x")).with_halo(1, boundary="wrap")

    def held_after(steps):
        for step in range(steps):
            h.update_halo(wait=step % 2).wait()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    start = held_after(10)
    growth = held_after(300) - start
    tracemalloc.stop()
    assert growth < 4096


def accumulated(padded_blocks, shape, widths, modes):
    """NumPy's sum of padded blocks, each given with the global indices of its interior."""
    places = extended(np.arange(math.prod(shape)).reshape(shape), widths, modes, -1)
    total = np.zeros(math.prod(shape) + 1, padded_blocks[0][1].dtype)  # a spare cell for dropped values
    for coords, block in padded_blocks:
        held = zip(coords, widths, strict=True)
        np.add.at(
            total,
            places[np.ix_(*(np.arange(at[0], at[-1] + 1 + sum(w)) if any(w) else at for at, w in held))],
            block,
        )
    return total[:-1].reshape(shape)


def test_accumulate_halo_is_the_adjoint_of_update_halo(world):
    for rng in sampled(120):
        shape, dtype = random_shape(rng, 500) or (1,), rng.choice(["i8", "f4", ">i2", "c16", "u1"])
        widths, modes = random_halo(rng, len(shape))
        h = spread(rng, np.zeros(shape, dtype), world, contiguous=True).with_halo(
            widths, boundary=modes, cval=5
        )
        coords = tuple(tuple(h.coords(dim).tolist()) for dim in range(h.ndim))
        # Replicas are one shard, so they hold the same values.
        h.padded[...] = random_values(random.Random(str(coords)), h.padded.shape, dtype)
        shards = dict(world.comm.allgather((coords, h.padded.copy())))
        blocks = [(at, block.astype(dtype)) for at, block in shards.items() if block.size]
        h.accumulate_halo()
        if blocks:
            expected = accumulated(blocks, shape, widths, modes)
            assert_matches(h, expected)
            assert np.count_nonzero(h.padded) == np.count_nonzero(h.local)
            h.update_halo()
            assert_padded(h, expected, widths, modes, 5)


def test_accumulating_large_faces_after_an_update_in_flight(world):
    whole, widths, modes = numbered((75, 71, 73)), [(1, 2)] * 3, ["wrap", "nearest", "mirror"]
    h = hp.distribute(whole, hp.Layout(world.mesh("x", "y"), "x", "y")).with_halo(widths, boundary=modes)
    blocks = world.comm.allgather(([h.coords(dim) for dim in range(3)], h.padded.copy()))
    h.update_halo(wait=False)
    h.accumulate_halo()
    assert_matches(h, accumulated(blocks, whole.shape, widths, modes))


def test_ghost_cells_that_are_not_numbers_are_not_accumulated(world):
    h = hp.full((9,), "ab", hp.Layout(world.mesh("x"), "x")).with_halo(1)
    with pytest.raises(hp.UnsupportedError, match="can't be added"):
        h.accumulate_halo()
    assert (h.padded == "ab").all()


def test_map_equals_scipy_on_one_process(world):
    for rng in sampled(45):
        whole = random_values(rng, random_shape(rng, 500) or (5,), "f8")
        radii, mode = [rng.choice((0, 1, 2)) for _ in whole.shape], rng.choice(MODES)
        kernel = random_values(rng, [2 * radius + 1 for radius in radii], "f8")
        t = spread(rng, whole, world)
        result = t.map(lambda block, k=kernel: ndimage.correlate(block, k), halo=radii, boundary=mode, cval=3)
        assert_matches(result, ndimage.correlate(whole, kernel, mode=mode, cval=3))
        assert result.layout == t.layout.resolved()


@pytest.mark.parametrize("mode", MODES)
def test_a_halo_wider_than_the_neighbours_shards(world, mode):
    whole = numbered((5, 4)).astype("f4")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    result = t.map(lambda block: ndimage.gaussian_filter(block, 1, radius=3), halo=3, boundary=mode)
    assert_matches(result, ndimage.gaussian_filter(whole, 1, radius=3, mode=mode))


def test_map_aligns_others_and_writes_into_out(world):
    def ahead(a, b, c, factor):
        assert a.size
        assert not any(block.flags.writeable for block in (a, b, c))
        return (factor * a[1:] + b[1:] > c[:-1]).astype("u1")

    for rng in sampled(25):
        shape = random_shape(rng, 500) or (5,)
        if 0 in shape:
            continue
        a, b, c = (random_values(rng, shape, dtype) for dtype in ("i8", "f4", "f8"))
        out = spread(rng, np.zeros(shape), world) if rng.random() < 0.5 else None
        halo = [(0, 1)] + [0] * (len(shape) - 1)
        result = spread(rng, a, world).map(
            ahead, spread(rng, b, world), c, 2, halo=halo, boundary="wrap", out=out
        )
        assert out is None or result is out
        assert_matches(result, (np.roll(2 * a + b, -1, 0) > c).astype("u1" if out is None else "f8"))


def test_map_shares_no_memory_with_what_the_function_keeps(world):
    whole = numbered((9, 2))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    scratch = np.empty_like(t.local)
    results = [t.map(lambda block, n=n: np.add(block, n, out=scratch)) for n in range(2)]
    results += [t.map(lambda block: block), t.map(lambda block: t.local)]
    t.map(lambda block: block[::-1] * 0, out=t)
    for result, added in zip(results, (0, 1, 0, 0), strict=True):
        assert_matches(result, whole + added)


def test_map_of_a_0d_tensor(world):
    t = hp.full((), 4.0, hp.Layout(hp.Mesh({"x": 1})))
    assert_matches(t.map(np.sqrt), np.array(2.0))
    assert_matches(t.with_halo(1), np.array(4.0))


def test_a_failure_in_map_is_raised_on_every_rank(world):
    t = hp.distribute(numbered((14, 2)), hp.Layout(world.mesh("x"), "x"))
    is_last = world.rank == world.size - 1
    with pytest.raises(ZeroDivisionError, match=f"rank {world.size - 1}"):
        t.map(lambda block: block * (1 // (not is_last)))
    with pytest.raises(ValueError, match="read-only"):
        t.map(lambda block: np.negative(block, out=block))
    with pytest.raises(hp.ArgumentError, match="Return that shape"):
        t.map(lambda block: block[is_last:], halo=1)
    with pytest.raises(hp.UnsupportedError, match="NoneType"):
        t.map(lambda block: None)
    for layout in (t.layout, hp.Layout(t.layout.mesh)):
        with pytest.raises(TypeError, match="cast") as caught:
            t.map(np.sqrt, out=hp.empty(t.shape, layout, int))
        assert isinstance(caught.value, hp.Error)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="one dtype"):
            t.map(lambda block: block.astype("f4" if is_last else "f8"))


def test_bad_input_raises_on_every_rank(world):
    mesh = world.mesh("x")
    t = hp.zeros((14, 2), hp.Layout(mesh, "x"), "u1")
    for halo, options, words in [
        (-1, {}, "at least 0"),
        (1.5, {}, "integer"),
        ((1, 1, 1), {}, "2 dimensions"),
        ([(1, 2, 3), 0], {}, "before, after"),
        (1, {"boundary": "periodic"}, "wrap"),
        (1, {"boundary": "constant", "cval": "hot"}, "hot"),
    ]:
        with pytest.raises(hp.Error, match=words):
            t.with_halo(halo, **options)
        with pytest.raises(hp.Error, match=words):
            t.map(np.copy, halo=halo, **options)
    with pytest.raises(hp.LayoutError, match="contiguous"):
        t.redistribute(hp.Layout(mesh, hp.Cyclic("x"))).with_halo(1)
    with pytest.raises(hp.ArgumentError, match="one shape"):
        t.map(np.add, t.T)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="halo"):
            t.with_halo(world.rank)
        with pytest.raises(hp.MismatchError, match="cval"):
            t.with_halo(1, boundary="constant", cval=world.rank)


@pytest.mark.parametrize(
    ("dtype", "cval"),
    [
        *(("uint8", cval) for cval in (0.5, -1, 256, np.nan, np.int64(-1), np.array(300))),
        *(("int64", cval) for cval in (np.inf, 2.0**63, 1j, None)),
        *(("float16", cval) for cval in (1e10, 1 + 1j)),
        ("bool", 2),
        ("float8_e4m3fn", np.inf),
        ("<U2", "long"),
        ("datetime64[D]", np.datetime64("2020-01-01T12")),
        ("timedelta64[s]", 0.5),
        ("f4,u1", 0.5),
    ],
)
def test_a_cval_that_the_dtype_would_change_is_refused(world, dtype, cval):
    t = hp.zeros(5, hp.Layout(world.mesh("x"), "x"), dtype)
    words = f"cval=.* dtype {re.escape(str(t.dtype))}"
    with pytest.raises(hp.ArgumentError, match=words):
        t.with_halo(1, boundary="constant", cval=cval)
    with pytest.raises(hp.ArgumentError, match=words):
        t.map(np.copy, halo=1, boundary="constant", cval=cval)
    t.with_halo(0, boundary="constant", cval=cval)  # no cell holds it


@pytest.mark.parametrize(
    ("dtype", "cval"),
    [
        *(("float32", cval) for cval in (0.1, np.nan, -np.inf, 1e-60, 2**70)),
        *((dtype, 0) for dtype in ("bool", "S3", "V3", "datetime64[s]", "f4,u1", "bfloat16", "int4")),
        ("uint8", 255.0),
        ("uint64", 2**64 - 1),
        ("bfloat16", 0.1),
        ("complex64", 0.1j),
        ("<U2", "ab"),
        ("complex64", complex(np.inf, 0.1)),
        ("datetime64[s]", "2020-01-01"),
        ("datetime64[s]", datetime.date(2020, 1, 1)),
        ("datetime64[ns]", datetime.datetime(2020, 1, 1, 12)),
        ("timedelta64[ns]", datetime.timedelta(days=1)),
        ("datetime64[s]", np.datetime64("NaT")),
    ],
)
def test_a_cval_that_is_at_most_rounded_is_taken_and_so_is_its_cast(world, dtype, cval):
    t = hp.zeros(5, hp.Layout(world.mesh("x")), dtype)
    cast = np.full((), cval, t.dtype)
    for given in (cval, cast):
        assert t.with_halo(1, boundary="constant", cval=given).padded[:1].tobytes() == cast.tobytes()
