"""`hpcparallel.numpy` and `hp.array_api`, and how a tensor meets Python and other types."""

import operator

import numpy as np
import pytest
from differential import lines
from random_tensors import assert_matches, without_communication

import hpcparallel as hp
import hpcparallel.numpy
from hpcparallel.tensor.registry import is_declared

pytestmark = pytest.mark.mpi

xp = hp.array_api


@pytest.fixture
def t(world):
    return hp.distribute(np.arange(6.0).reshape(3, 2), hp.Layout(world.mesh("x"), "x"))


@lines("""
    np.zeros((5, 2)), np.ones(3, "i2"), np.full((2, 3), [1, 2, 3]), np.full(4, np.arange(4)), np.empty((0, 2))
    np.array([[1, 2], [3, 4.5]]), np.asarray(range(5), "u1"), np.array([np.ones(3), [1, 2, 3]]), \
        np.array(1, ndmin=2)
    np.zeros_like([1, 2]), np.ones_like(np.eye(2), int), np.full_like([1.0], 7, shape=(3, 1)), np.copy([1])
    np.arange(7), np.arange(1, 2.05, 0.1), np.arange(9, -3, -2, "i1"), np.arange(0.1, 9, 0.7, "f4"), \
        np.arange(3, 1)
    np.arange("2020-01", "2021-03", dtype="M8[M]"), \
        np.arange(np.datetime64("2020-01-30"), np.datetime64("2020-03"), 7)
    np.linspace(0.1, 7, 23), np.linspace(1, 2j, 5, False), np.linspace(-9, 9, 8, dtype=int), \
        np.linspace(0, 1, 1)
    np.linspace([0, 1], 5, 4, axis=1), np.logspace(0, 3, 7), np.geomspace(-1, -1000, 5), \
        np.fft.fftfreq(7, 0.3)
    np.eye(5, 4, -1), np.identity(3, bool), np.tri(4, k=1), np.fft.rfftfreq(8), \
        np.r_[0, np.ones(2), 3:6], np.c_[1:3, [7, 8]]
    np.mgrid[0:5, -1:1:4j], np.mgrid[1:2:0.25], *np.mgrid[:3, 2:9:3, :2], *np.ogrid[:4, 0:1:3j], \
        np.mgrid[0:1:3j]
    np.indices((3, 4)), np.fromfunction(lambda i, j: i - 2 * j, (4, 3)), \
        *np.meshgrid([1, 2, 3], np.arange(4.0))
""")
def test_new_arrays_are_numpys_values_in_cut_tensors(world, line):
    ours, numpys = (eval(f"[{line}]", {"np": module}) for module in (hpcparallel.numpy, np))
    for found, expected in zip(ours, numpys, strict=True):
        assert isinstance(found, hp.ShardedTensor)
        assert_matches(found, expected, 1e-15 if "logspace" in line and expected.dtype == float else 0)
        assert world.allreduce(found.local.size) == expected.size or 1 in expected.shape


SCRIPT = """
x, y = np.mgrid[-1:1:17j, -1:1:12j]
u = np.exp(-8 * (x**2 + y**2))
for _ in range(3):
    new = np.empty(u.shape)
    new[:] = u
    new[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    u = new
u[u < 0.01] = np.nan
profile = np.array([np.nanmedian(u[(x >= low) & (x < low + 0.5)]) for low in (-0.5, 0.0)])
result = np.append(profile, np.sort(u[np.isfinite(u)])[-3:].cumsum())
"""


def test_a_script_needs_one_changed_line():
    ours, numpys = {}, {}
    exec(f"import hpcparallel.numpy as np\n{SCRIPT}", ours)
    exec(f"import numpy as np\n{SCRIPT}", numpys)
    assert isinstance(ours["result"], hp.ShardedTensor)
    assert_matches(ours["result"], numpys["result"], 1e-14)
    assert hpcparallel.numpy.random is hp.random
    assert set(np.__all__) <= set(hpcparallel.numpy.__all__)


@lines("""
    np.apply_along_axis(lambda x: np.sum(np.asarray(x) * np.arange(4)) + np.r_[x, 1].max(), 1, a)
    np.mean([a, a * a], axis=0)
    np.take([5, 6, 7], a.astype(int) % 3)
    np.transpose(a.reshape(np.array([2, 3, 4])), np.argsort(np.array([2, 0, 1])))
""")
def test_arrays_made_along_the_way_suit_their_use(line):
    ours, numpys = (eval(line, {"np": m, "a": m.arange(24.0).reshape(6, 4)}) for m in (hpcparallel.numpy, np))
    assert_matches(ours, numpys)


def test_a_function_of_shards_never_mixes_the_ranks_data(t):
    assert_matches(t.map(lambda block: hpcparallel.numpy.array(block) * 2), t.gather() * 2)
    weights = hpcparallel.numpy.ones(2)
    with pytest.raises(hp.UnsupportedError, match="beforehand"):
        t.apply(lambda block: np.dot(block, weights), 1)
    assert str(xp.sum(t)) == "15.0"


def test_ranges_take_a_layout(world):
    layout = hp.Layout(world.mesh("x"), hp.Cyclic("x", block=2))
    made = hp.ones(9, layout), hp.arange(9, layout=layout), hp.linspace(0, 1, 9, layout=layout)
    for found, expected in zip(made, (np.ones(9), np.arange(9), np.linspace(0, 1, 9)), strict=True):
        assert found.layout == layout
        assert_matches(found, expected)


def test_most_of_numpy_and_each_namesake_of_the_standard_is_declared():
    modules = {np: xp, np.linalg: xp.linalg, np.fft: xp.fft}
    dispatched = {f for module in modules for f in vars(module).values() if type(f) is type(np.sum)}
    assert sum(map(is_declared, dispatched)) >= 190
    namesakes = {getattr(module, name, None) for module, ours in modules.items() for name in ours.__all__}
    assert [f for f in namesakes & dispatched if not is_declared(f)] == []


def test_the_standards_results_are_tensors(t):
    assert t.__array_namespace__() is xp
    whole = t.gather()
    pairs = [
        (xp.sum(t), whole.sum()),
        (xp.std(t, correction=1), whole.std(ddof=1)),
        (xp.add(t[0, 1], t[1, 1]), np.float64(4)),
        (xp.sort(t % 3, axis=0, descending=True), np.sort(whole % 3, 0)[::-1]),
        (xp.argsort(t // 4, axis=0, descending=True), np.argsort(-(whole // 4), 0, stable=True)),
        (xp.unique_counts(t // 4).counts, np.array([4, 2])),
        (xp.linalg.vector_norm(t), np.linalg.vector_norm(whole)),
        (xp.fft.fftfreq(4, dtype=xp.float32), np.fft.fftfreq(4).astype("f4")),
        (xp.special.gamma(t + 1), np.array([[1.0, 1], [2, 6], [24, 120]])),
    ]
    for found, expected in pairs:
        assert isinstance(found, hp.ShardedTensor)
        assert_matches(found, np.asarray(expected), 1e-15 * (expected.dtype == float))
    assert not hasattr(xp.special, "logsumexp")  # It is not elementwise.


def test_one_element_converts_to_a_python_scalar(world, t):
    one = t[2:, 1:]
    assert (float(one), int(one), complex(one), bool(one), one.item(), f"{one:.2f}") == (
        5,
        5,
        5,
        True,
        5,
        "5.00",
    )
    total = xp.sum(t.astype(int))
    with without_communication(world):
        assert operator.index(total) == 15
    for convert in (float, bool, operator.index):
        with pytest.raises(hp.UnsupportedError):
            convert(t)


class Overriding:
    def __array_ufunc__(self, *arguments, **options):
        return "theirs"

    def __array_function__(self, *arguments):
        return "theirs"


class Reflecting:
    __radd__ = __rpow__ = __rmatmul__ = __gt__ = lambda self, other: "theirs"


def test_an_unknown_operand_gets_its_turn(t):
    other = Overriding()
    assert t.__array_ufunc__(np.add, "__call__", t, other) is NotImplemented
    results = [
        t + other,
        t == other,
        t**other,
        t @ other,
        np.add(t, 1, out=other),
        np.concatenate([t, other]),
    ]
    results += [t + Reflecting(), t ** Reflecting(), t @ Reflecting(), t < Reflecting()]
    assert results == ["theirs"] * len(results)
    for call in (operator.add, operator.eq, np.add):
        with pytest.raises(TypeError):
            call(t, object())


def test_a_large_result_stays_cut_unless_an_operand_was_whole(world):
    whole, mesh = np.arange(6.0 * 9000).reshape(6, 9000), world.mesh("x")
    rows, everywhere = (hp.distribute(whole, hp.Layout(mesh, cut)) for cut in ("x", None))
    small = everywhere[:, :1000]
    for found, expected, is_cut in [
        (xp.sum(rows, axis=0), whole.sum(0), True),
        (xp.concat([small] * 2), np.concatenate([whole[:, :1000]] * 2), True),
        (xp.sum(rows[:, :1000], axis=0), whole[:, :1000].sum(0), False),
        (xp.sum(everywhere, axis=0), whole.sum(0), False),
        (rows.sum(0), whole.sum(0), False),
    ]:
        np.testing.assert_array_equal(found.local, expected[found.index], strict=True)
        assert (found.local.size < found.size) == (is_cut and world.size > 1)


def test_only_a_0d_tensor_turns_into_an_array(world):
    t = xp.arange(4)
    np.testing.assert_array_equal(np.asarray(xp.sum(t), "f4"), np.array(6, "f4"), strict=True)
    with pytest.raises(hp.ArgumentError, match="only as a copy"):
        np.asarray(xp.sum(t), copy=False)
    with pytest.raises(hp.UnsupportedError, match="never turns into an array"):
        np.asarray(t[:1])
