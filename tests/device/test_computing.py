"""Where computing on a device differs from computing on the host."""

import fake_acl
import ml_dtypes
import numpy as np
import pytest
from differential import run_line
from numpy.testing import assert_allclose, assert_array_equal
from owner_map import numbered

import hpcparallel as hp
from hpcparallel.device import blocks

pytestmark = pytest.mark.mpi

COMPUTATIONS = [
    lambda t: np.where(t > 9, np.exp(-t), np.arange(6.0)).astype("f4"),
    lambda t: t.clip(2, 20) * t.T.real,
    lambda t: t.sum(axis=0),
    lambda t: t.var(),
    lambda t: t.argmax(axis=0),
    lambda t: t.argmin(),
    lambda t: np.linalg.norm(t, axis=1),
    lambda t: np.vdot(t, t),
    lambda t: np.histogram(t, 5)[0],
    lambda t: t @ t,
    lambda t: t[::-2, 1],
    lambda t: np.concatenate([t, t]),
]


def test_ascend_moves_data_but_refuses_to_compute(world):
    whole = numbered((6, 6)).astype("f8")
    with fake_acl.installed():
        t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x")).to("ascend")
        for compute in [*COMPUTATIONS, hp.fft.fftn, lambda t: t.map(np.abs)]:
            with pytest.raises(hp.DeviceError, match="can't compute on Ascend"):
                compute(t)
        assert_array_equal(np.roll(t.copy(), 2, 0).gather(), np.roll(whole, 2, 0))
        padded = t.with_halo(1, boundary=("wrap", "constant"), cval=-1).padded.to_host()
        if len(rows := t.coords(0)):
            expected = np.pad(
                whole.take(range(rows[0] - 1, rows[-1] + 2), 0, mode="wrap"),
                [(0, 0), (1, 1)],
                constant_values=-1,
            )
            assert_array_equal(padded, expected)
        del t


def on_gpu(world, whole):
    return hp.distribute(np.asarray(whole), hp.Layout(world.mesh("x"), "x")).to("cuda")


READERS = {
    "add": lambda t: t + 1,
    "sum": lambda t: t.sum(0),
    "total": lambda t: t.sum(),
    "map": lambda t: t.map(np.negative) if hasattr(t, "map") else -t,
    "fft": lambda t: np.fft.fft(t),
    "sort": lambda t: np.sort(t),
    "cumsum": lambda t: t.cumsum(1),
    "triangle": lambda t: np.tril(t),
    "mask": lambda t: t[np.arange(len(t)) % 2 == 0],
    "product": lambda t: t @ np.eye(t.shape[1]),
}
SLOW_COPY = """
extern "C" __global__ void slow_copy(double* to, const double* from, long long count, long long laps) {
    for (volatile long long lap = 0; lap < laps; lap = lap + 1) {}
    for (long long i = 0; i < count; i++) to[i] = from[i];
}
"""


@pytest.mark.parametrize("reader", READERS)
def test_a_call_waits_for_the_users_streams_and_for_its_own_work(world, cupy, reader):
    whole, read = numbered((6, 8)).astype("f8"), READERS[reader]
    source, t = on_gpu(world, whole), on_gpu(world, whole * 0)
    read(source)  # Compiling a kernel would leave the stream time to finish.
    with cupy.cuda.Stream(non_blocking=True) as stream:
        arguments = t.local, source.local, np.int64(t.local.size), np.int64(2_000_000)
        cupy.RawKernel(SLOW_COPY, "slow_copy")((1,), (1,), arguments)
    result, expected = read(t), read(whole)
    if isinstance(result, hp.ShardedTensor):
        with stream:
            result, expected = result.local.get(), expected[result.index]
    assert_allclose(result, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("values", "bins", "limits"),
    [(np.array([0, 1, 2, 3e7], "f4"), 2, None), (np.arange(8), 2, (0, 4.5)), ([0, np.nan, 1, 2], 2, (0, 2))],
)
def test_a_histogram_is_right_at_its_last_edge(world, cupy, values, bins, limits):
    found = np.histogram(on_gpu(world, values), bins, limits)[0]
    assert_array_equal(found, np.histogram(values, bins, limits)[0], strict=True)


def test_bfloat16_is_added_up(world, cupy):
    assert on_gpu(world, np.ones(8, ml_dtypes.bfloat16)).sum(dtype="f4") == 8


def test_a_ufunc_takes_a_mask(world, cupy):
    whole = np.arange(9.0)
    t, out = on_gpu(world, whole), on_gpu(world, -whole)
    np.add(t, 10, out=out, where=t > 4)
    assert_array_equal(out.gather(), np.add(whole, 10, out=-whole, where=whole > 4))


HARD = {
    "floor_divide": np.floor_divide,
    "remainder": np.remainder,
    "divmod": np.divmod,
    "sinc": lambda a, _: np.sinc(a),
    "clip": lambda a, b: np.clip(a, b, 2),
    "argmax": lambda a, b: np.argmax(a * b, 1),
}


@pytest.mark.parametrize("name", HARD)
def test_floats_that_cupy_gets_wrong(world, cupy, name):
    function, values = HARD[name], [0, 1, np.nan, -1, 0.1, 3, -7.5, 1e20, np.inf, np.nan]
    a, b = np.meshgrid(values, values)
    with np.errstate(all="ignore"):
        found, expected = function(on_gpu(world, a), on_gpu(world, b)), function(a, b)
    found = [each.gather() for each in found] if isinstance(found, tuple) else found.gather()
    assert_allclose(found, expected, 1e-15, 1e-15)


def test_dtypes_that_cupy_lacks_move_but_refuse_to_compute(world, cupy):
    times, ranks = np.arange(12).reshape(6, 2).astype("M8[s]"), np.arange(6) % world.size
    t = on_gpu(world, times)
    assert_array_equal(np.concatenate([t[::-1], t]).T.gather(), np.concatenate([times[::-1], times]).T)
    assert_array_equal(hp.migrate(ranks, t).gather(), times[np.argsort(ranks, stable=True)])
    for call in (np.max, np.sort, np.tril, np.unique, np.isnat, np.maximum.accumulate, lambda t: t[[0]]):
        with pytest.raises(
            hp.UnsupportedError, match=r"CuPy has no arithmetic on dtype datetime64\S+, which \w"
        ):
            call(t)


@pytest.mark.parametrize(
    "line",
    [
        "np.equal(a, a[::-1], dtype=bool), np.greater(a, 2, dtype=bool), np.abs(a * (3 + 4j), dtype='f8')",
        "np.add(i, i, signature='hh->h'), np.add(i, 100, dtype='i2'), np.divide(i, 3, dtype='f4')",
        "np.where(b > 1, b, b), np.tril(b), np.select([b > 1], [b], b), np.round(b), np.sinc(b * 0)",
        "np.round(i, -1), np.isin(a * 1j, [0, 1]), np.histogram(a, 2, weights=b)[0]",
        "np.linalg.matrix_rank(np.tril(a * 0 + 1), hermitian=True), np.linalg.eigvalsh(a, 'u').round(6)",
    ],
)
def test_options_and_narrow_dtypes(world, cupy, line):
    a = np.arange(16.0).reshape(4, 4) % 7
    arrays = {"a": a, "i": (a + 100).astype("i1"), "b": a.astype(ml_dtypes.bfloat16)}
    results = run_line(line, {name: on_gpu(world, each) for name, each in arrays.items()}, 0)
    for found, expected in zip(results, run_line(line, arrays, 0), strict=True):
        assert_array_equal(found.gather() if hasattr(found, "gather") else found, expected, strict=True)


@pytest.mark.parametrize(
    "line",
    ["2 ** (i - 9)", "i ** -1", "np.linalg.matrix_rank(n)", "np.linalg.eigvals(n)", "np.bincount(i, i * 1j)"],
)
def test_what_numpy_refuses_is_refused(world, cupy, line):
    arrays = {"i": np.arange(6), "n": np.full((3, 3), np.nan)}
    with pytest.raises((ValueError, TypeError)) as caught:
        run_line(line, arrays, 0)
    with pytest.raises(caught.type):
        run_line(line, {name: on_gpu(world, each) for name, each in arrays.items()}, 0)


def test_an_operand_may_be_on_another_gpu(world, cupy):
    t = on_gpu(world, np.zeros(6))
    index = (t.local.device.id + 1) % cupy.cuda.runtime.getDeviceCount()
    with cupy.cuda.Device(index), cupy.cuda.Stream(non_blocking=True):
        other = cupy.arange(6.0)
    t += other
    assert (t + other).device == t.device
    assert_array_equal(t.gather(), np.arange(6.0))
    t[::-1] = other
    assert_array_equal(t.gather(), np.arange(6.0)[::-1])


def test_cupys_arrays_are_taken_as_numpys_are(world, cupy):
    values = on_gpu(world, np.arange(6)).redistribute(hp.Layout(world.mesh("x"))).local
    for t in (hp.numpy.asarray(values, "f4", device="cuda"), hp.array_api.from_dlpack(values)):
        assert t.device.startswith("cuda")
        assert_array_equal(t.gather(), np.arange(6))
    owners = hp.Layout(hp.Mesh({"x": 4}), hp.Cyclic("x")).owner(6, values)
    assert_array_equal(owners.get(), np.arange(6) % 4)


def test_repeated_elements_are_read_only(world, cupy):
    t = on_gpu(world, np.arange(30.0))
    for repeating in (np.broadcast_to(t, (9, 30)), np.lib.stride_tricks.sliding_window_view(t, 3)):
        with pytest.raises(ValueError, match="read-only"):
            repeating += 1
        with pytest.raises(ValueError, match="read-only"):
            repeating[0] = 1


def test_the_last_value_stays_where_an_index_repeats(world, cupy):
    places, values, expected = np.arange(5000) ** 2 % 7, np.arange(5000.0), np.zeros(7)
    t = on_gpu(world, expected)
    t[on_gpu(world, places)] = on_gpu(world, values)
    expected[places] = values
    assert_array_equal(t.gather(), expected)


def test_nan_in_a_convolution_stays_near(world, cupy):
    signal, kernel = np.where(np.arange(9000) == 7, np.nan, 1), np.ones(2000)
    assert_array_equal(np.convolve(on_gpu(world, signal), kernel).gather(), np.convolve(signal, kernel))


@pytest.mark.parametrize("stack", [(), (5,)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_factorisation_leaves_its_input_alone(cupy, stack, order):
    whole = np.broadcast_to([[4.0, 1, 2], [1, 5, 1], [2, 1, 6]], (*stack, 3, 3)).copy(order)
    block, linalg = cupy.asarray(whole, order=order), blocks.namespace("cuda:0").linalg
    for name in ("cholesky", "det", "slogdet", "inv", "qr", "svd", "eig", "eigh", "eigvals", "eigvalsh"):
        getattr(linalg, name)(block)
        assert_array_equal(block.get(), whole, name)
    linalg.solve(block, block)
    linalg.cond(block, p=1)
    assert_array_equal(block.get(), whole)


@pytest.mark.parametrize("stack", [(), (5,)])
def test_a_failed_factorisation_raises(world, cupy, stack):
    t = on_gpu(world, np.ones((*stack, 2, 2)))
    for call in (np.linalg.inv, lambda t: np.linalg.solve(t, np.ones(2))):
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            call(t)
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        np.linalg.cholesky(-t)
