import copy
import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from owner_map import numbered, random_shape
from random_tensors import (
    DTYPES,
    assert_matches,
    quietly,
    random_values,
    sampled,
    spread,
    tolerance_of,
    without_communication,
)

import hpcparallel as hp
from hpcparallel.tensor.primitives import tiles

pytestmark = pytest.mark.mpi

UFUNCS = sorted(
    {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}, key=repr
)
OPERATORS = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "and_",
    "or_",
    "xor",
    "lshift",
    "rshift",
    "lt",
    "le",
    "eq",
    "ne",
    "gt",
    "ge",
]


def stretchable(rng, shape):
    """A shape that broadcasts to `shape`."""
    if rng.random() < 0.4:
        return shape
    return tuple(rng.choice((n, n, 1)) for n in shape[rng.choice((0, rng.randint(0, len(shape)))) :])


def random_operand(rng, shape, world, sharded=False):
    """Return one operand twice: for NumPy, and for hpcparallel."""
    whole = random_values(rng, stretchable(rng, shape), rng.choice(DTYPES))
    if sharded or rng.random() < 0.6:
        return whole, spread(rng, whole, world)
    return [rng.choice((whole, whole, 2, 1.5, True, np.float32(3), whole.tolist() if whole.size else 1))] * 2


def assert_same_outcome(function, wholes, operands):
    with quietly():
        try:
            expected = function(*wholes)
        except TypeError:
            with pytest.raises(hp.UnsupportedError):
                function(*operands)
            return
        results = function(*operands)
    if not isinstance(expected, tuple):
        results, expected = [results], [expected]
    for result, whole in zip(results, expected, strict=True):
        assert isinstance(result, hp.ShardedTensor)
        assert_matches(result, whole, tolerance_of(whole.dtype))


def test_every_ufunc(world):
    layouts = hp.Layout(world.mesh("x"), "x"), hp.Layout(world.mesh("x"), None, hp.Cyclic("x"))
    for dtype in ("f4", "u2"):
        wholes = [(numbered((5, 3)) % modulus + 1).astype(dtype) for modulus in (7, 3)]
        tensors = [hp.distribute(*pair) for pair in zip(wholes, layouts, strict=True)]
        for ufunc in [*UFUNCS, scipy.special.erf]:
            assert_same_outcome(ufunc, wholes[: ufunc.nin], tensors[: ufunc.nin])


def test_operators_broadcast_and_promote_across_layouts(world):
    for rng in sampled(120):
        shape = random_shape(rng, 300)
        pairs = [random_operand(rng, shape, world, sharded=True), random_operand(rng, shape, world)]
        rng.shuffle(pairs)
        function = rng.choice([getattr(operator, rng.choice(OPERATORS)), operator.add, divmod])
        assert_same_outcome(function, *zip(*pairs, strict=True))


def test_powers_promote_as_numpys_operator_does(world):
    for rng in sampled(20):
        dtype, exponent = rng.choice((("?", 2), ("i2", 3), ("f4", -1), ("f8", 0.5), ("c8", 2), ("c16", 0.5)))
        whole = (abs(random_values(rng, (5, 7), "f8")) * 1.3 + 1.1).astype(dtype)
        whole = whole * (1 - 0.7j) if dtype[0] == "c" else whole
        t = spread(rng, whole, world)
        assert_matches(t**exponent, whole**exponent, tolerance_of(whole.dtype))
        if dtype != "?":
            assert operator.ipow(t, exponent) is t
            assert_matches(t, whole**exponent, tolerance_of(whole.dtype))


def test_where_clip_and_isclose(world):
    for rng in sampled(45):
        shape = random_shape(rng, 300)
        function = rng.choice((np.where, np.clip, lambda a, b, c: np.isclose(a, b, atol=abs(np.real(c)))))
        sharded = rng.choice((0, 0, 1))
        pairs = [random_operand(rng, shape, world, sharded=at == sharded) for at in range(3)]
        assert_same_outcome(function, *zip(*pairs, strict=True))


def test_in_place_keeps_the_tensor_its_layout_and_its_memory(world):
    for rng in sampled(50):
        shape = random_shape(rng, 300)
        whole = random_values(rng, shape, "f8")
        other = random_values(rng, stretchable(rng, shape), rng.choice(("i2", "f4", "f8")))
        t = spread(rng, whole, world)
        layout, block = t.layout, t.local
        function = rng.choice((operator.iadd, operator.isub, operator.imul))
        assert function(t, spread(rng, other, world)) is t
        assert t.layout == layout
        assert t.local is block
        assert_matches(t, function(whole, other))


def test_out_and_where_in_other_layouts(world):
    for rng in sampled(15):
        shape = random_shape(rng, 300)
        a, first, second = (random_values(rng, shape, "i8") for _ in range(3))
        mask = random_values(rng, stretchable(rng, shape), "?")
        outs = spread(rng, first, world), spread(rng, second, world)
        returned = np.divmod(spread(rng, a, world), 3, out=outs, where=spread(rng, mask, world))
        np.divmod(a, 3, out=(first, second), where=mask)
        for result, out, expected in zip(returned, outs, (first, second), strict=True):
            assert result is out
            assert_matches(out, expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.copy(),
        copy.copy,
        copy.deepcopy,
        np.angle,
        lambda t: t.astype(t.dtype),
        lambda t: t.real.astype("f2"),
        lambda t: t.real,
        lambda t: t.imag,
        lambda t: t.conj(),
        lambda t: +t,
        lambda t: t.T,
        lambda t: t[...],
        lambda t: t.round(1),
        lambda t: t.real.clip(max=2),
        lambda t: np.nan_to_num(t),
        lambda t: np.zeros_like(t),
        lambda t: np.ones_like(t, "i2"),
        lambda t: np.full_like(t, 2.5),
    ],
)
def test_results_share_no_memory(world, function):
    for rng in sampled(4):
        whole = random_values(rng, random_shape(rng, 300), rng.choice(("i8", "f8", "c8")))
        t = spread(rng, whole, world)
        result = function(t)
        assert_matches(result, function(whole))
        assert not np.shares_memory(result.local, t.local)


def test_the_result_follows_the_first_operand_of_full_shape(world):
    mesh = world.mesh("x", "y")
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "y")
    t, u = hp.zeros((5, 7), rows), hp.zeros((5, 7), columns)
    tall, wide = hp.zeros((5, 1), rows), hp.zeros(7, hp.Layout(mesh, "y"))
    assert (t + u).layout == rows
    assert (np.ones((5, 7)) + u).layout == (tall + u).layout == columns
    assert (tall * wide).layout == hp.Layout(mesh, "x", "y")


def test_equal_layouts_never_communicate(world):
    whole = numbered((11, 7)).astype("f4")
    layout = hp.Layout(world.mesh("x", "y"), "x", hp.Cyclic("y", block=2))
    t, u = hp.distribute(whole, layout), hp.distribute(2 * whole, layout)
    peak = t.max(axis=0)
    with without_communication(world):
        u -= np.where(t > 9, t.astype("i2") ** 2, whole[0]) * peak
    assert_matches(u, 2 * whole - np.where(whole > 9, whole.astype("i2") ** 2, whole[0]) * whole.max(axis=0))


def test_bfloat16_and_times(world):
    layout = hp.Layout(world.mesh("x"), "x")
    for whole in (numbered((9,)).astype(ml_dtypes.bfloat16), numbered((9,)).astype("M8[s]")):
        t = hp.distribute(whole, layout)
        assert_matches(t - t[::-1], whole - whole[::-1])


def test_what_is_unsupported_raises_and_says_what_to_use(world):
    whole = numbered((6, 4))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for call in (
        lambda: np.packbits(t),
        lambda: t.tobytes(),
        lambda: np.add.reduceat(t, [0]),
        lambda: np.sum(t, initial=1),
        lambda: np.array([t, t]),
        lambda: list(t),
    ):
        with pytest.raises(hp.UnsupportedError, match="gather") as caught:
            call()
        assert "map" not in str(caught.value)  # It would be wrong for a function that looks beyond a shard.
    for call in (
        lambda: operator.iadd(whole.copy(), t),
        lambda: operator.setitem(whole.copy(), ..., t),
        lambda: np.copyto(whole.copy(), t),
        lambda: np.cumsum(t, 0, out=whole.copy()),
        lambda: np.add.at(whole.copy(), t % 2, 1),
    ):
        with pytest.raises(hp.UnsupportedError, match=r"make that array a tensor: with hp\.distribute"):
            call()
    assert not hasattr(t, "tobytes")
    assert not hasattr(t, "nonsense")


def test_bad_operands_raise_on_every_rank(world):
    layout = hp.Layout(world.mesh("x"), "x")
    t = hp.zeros((3, 4), layout, "u1")
    with pytest.raises(hp.ArgumentError, match=r"\(3, 4\), \(5,\)"):
        t + np.ones(5)
    with pytest.raises(hp.ArgumentError, match=r"shape \(2, 3, 4\)"):
        t += np.ones((2, 3, 4), "u1")
    with pytest.raises(hp.UnsupportedError, match="cast"):
        t += 0.5
    with pytest.raises(OverflowError) as caught:
        t + 300
    assert isinstance(caught.value, hp.Error)
    with pytest.raises(hp.UnsupportedError, match="mask"):
        t + np.ma.ones(4)
    with pytest.raises(hp.UnsupportedError, match="pickles"):
        t.astype(object)
    with hp.Group(world.comm) as other, pytest.raises(hp.ArgumentError, match="one group"):
        t + hp.zeros((3, 4), layout, group=other)


def test_equality_goes_beyond_its_ufunc(world):
    rows, columns = (hp.Layout(world.mesh("x"), *cuts) for cuts in (["x"], [None, "x"]))
    whole = np.arange(15).reshape(5, 3).astype("i2,f4")
    other = np.roll(whole, 1, 1).T[::-1].T
    t, u = hp.distribute(whole, rows), hp.distribute(other, columns)
    assert_matches(t == u, whole == other)
    assert_matches(t != other, whole != other)
    assert np.array_equal(t, whole)
    values = np.array([[1, np.nan], [0, 2]])
    v = hp.distribute(values, rows)
    assert_matches(v == "text", values == "text")
    assert_matches((v > 0).conj(), (values > 0).conj())
    assert [np.array_equal(v, values, equal_nan=each) for each in (True, False)] == [True, False]


def test_methods_refuse_numpys_other_options_with_advice(world):
    t = hp.zeros(3, hp.Layout(world.mesh("x"), "x"))
    assert t.sum(out=None) == 0
    for name, options in (("max", {"initial": 1}), ("var", {"where": False}), ("copy", {"order": "F"})):
        with pytest.raises(hp.UnsupportedError, match=r"t\.apply\(fn, axes\)"):
            getattr(t, name)(**options)


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", ">i4", "f2", "f4", "f8", "g", "c8"])
def test_where_in_tiles_has_numpys_bits(world, monkeypatch, dtype):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 5)
    draw, layout = np.random.default_rng(0), hp.Layout(world.mesh("x"), "x")
    special = [-0.0, np.nan, -np.inf, 2.5] if np.dtype(dtype).kind in "fc" else [0, 1, 77]
    whole = draw.choice(special, (13 * world.size, 11)).astype(dtype)
    others = [0, 3, 0.0, -0.0, 0.1, np.nan, True, np.float32(0.1), np.arange(11, dtype="i2"), whole[::-1]]
    for condition in (draw.random(whole.shape) < 0.5, draw.choice([0, 0.5, np.nan], (len(whole), 1))):
        mask, t = hp.distribute(condition, layout), hp.distribute(whole, layout)
        for other, order in itertools.product(others, (1, -1)):
            found = np.where(mask, *(t, other)[::order]).gather()
            expected = np.where(condition, *(whole, other)[::order])
            np.testing.assert_array_equal(found, expected, strict=True)
            assert (np.signbit(found.real) == np.signbit(expected.real)).all()
