"""`t.apply` and `hp.migrate`, and the balance and memory of what is built on them."""

import numpy as np
import pytest
from memory_use import peak_bytes
from owner_map import numbered, random_shape
from random_tensors import assert_matches, sampled, spread

import hpcparallel as hp
from hpcparallel.device import recycling

pytestmark = pytest.mark.mpi


@pytest.fixture
def rows(world):
    return hp.Layout(world.mesh("x"), "x")


def test_apply_resizes_and_drops_whole_dimensions(world):
    for rng in sampled(40):
        whole = numbered(random_shape(rng, 300) or (3,))
        axes = tuple(rng.sample(range(whole.ndim), rng.randint(1, whole.ndim)))

        def fn(block, axes=axes):
            return np.flip(block, axes).repeat(2, axes[0]).astype("f4"), block.sum(axes), block

        t = spread(rng, whole, world)
        for found, expected in zip(results := t.apply(fn, axes), fn(whole), strict=True):
            assert_matches(found, expected)
        assert not np.shares_memory(results[2].local, t.local)


def test_apply_shares_the_lanes_and_their_failures(world, rows):
    t, seen = hp.distribute(numbered((8, 14)), rows), []
    t.apply(lambda block: seen.append(block.shape) or block, axes=0)
    assert seen == [(8, len(np.array_split(range(14), world.size)[world.rank]))]
    with pytest.raises(ZeroDivisionError):
        t.apply(lambda block: block * (1 // world.rank), 0)
    with pytest.raises(hp.ArgumentError, match="must leave the others"):
        t.apply(lambda block: block[:, 1:], 0)
    with pytest.raises(ValueError, match="read-only"):
        t.apply(lambda block: block.sort(1), 1)
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="Return the same"):
            t.apply(lambda block: block[: world.rank], 0)
    assert t.sum() == numbered((8, 14)).sum()


def test_rows_migrate_in_global_order(world):
    for rng in sampled(30):
        length, draw = rng.choice([0, 1, 5, 60]), np.random.default_rng(rng.getrandbits(32))
        ranks = draw.choice(draw.integers(0, world.size, 3), length).astype(rng.choice(["u1", "i8"]))
        wholes = [numbered((length, 3)), draw.random(length), numbered((length, 2, 2)).astype("i2,f4")]
        given = ranks if rng.random() < 0.2 else spread(rng, ranks, world)
        for moved, whole in zip(
            hp.migrate(given, *(spread(rng, x, world) for x in wholes)), wholes, strict=True
        ):
            np.testing.assert_array_equal(moved.local, whole[ranks == world.rank], strict=True)
            assert_matches(moved, whole[np.argsort(ranks, stable=True)])


def test_a_bad_migration_raises_on_every_rank(world, rows):
    t = hp.arange(9, layout=rows)
    for wrong in (-1, world.size):
        with pytest.raises(hp.Error, match=f"Each of the ranks.*{wrong}"):
            hp.migrate(np.where(t == 8, wrong, 0), t)
    with pytest.raises(hp.ArgumentError, match="one rank for each row"):
        hp.migrate(t[1:] * 0, t)
    with pytest.raises(hp.UnsupportedError, match="must be integers"):
        hp.migrate(t * 0.0, t)
    with pytest.raises(hp.UnsupportedError, match="from_local"):
        hp.migrate(t * 0, np.arange(9))
    assert hp.migrate(t * 0, t).local.size == 9 * (world.rank == 0)


SHARD = 40_000
KINDS = {
    "random": lambda x: x,
    "ties": lambda x: np.where(x < 0.9, 0.75, x),
    "descending": lambda x: np.sort(x)[::-1],
    "NaN": lambda x: np.where(x < 0.3, np.nan, x),
}
CALLS = [
    np.sort,
    lambda t: np.argsort(t, stable=True),
    lambda t: t[t > 0.5],
    lambda t: np.flatnonzero(t > 0.5),
    lambda t: np.maximum.accumulate(t),
    lambda t: np.nanquantile(t, [0, 0.01, 0.5, 0.5001, 1], method="lower"),
    lambda t: np.median(t.reshape(200, -1), axis=0),
    lambda t: np.sort(t.reshape(2, -1)),
    lambda t: t[(t > 0.5) * 1],  # Every rank asks the first.
]


@pytest.mark.parametrize("kind", KINDS)
def test_skewed_data_gives_balanced_results_in_a_few_shards(world, rows, kind, monkeypatch):
    monkeypatch.setattr(recycling, "MAX_BYTES", 0)
    whole = KINDS[kind](np.random.default_rng(0).random(SHARD * world.size))
    t = hp.distribute(whole, rows)
    for number, call in enumerate(CALLS):
        expected = call(whole)
        result, peak = peak_bytes(lambda call=call: call(t))
        assert_matches(result, expected)
        assert peak < 8 * t.local.nbytes, number
        share = -(-expected.size // world.size)
        assert result.local.size <= max(5, share if result.ndim == 1 else 1.5 * share), number


def test_repeated_indices_are_written_in_global_order(world, rows):
    places = np.random.default_rng(0).integers(0, 3, 5000 * world.size)  # They reach one rank, in rounds.
    t, whole = hp.zeros(1000, rows), np.zeros(1000)
    t[hp.distribute(places, rows)], whole[places] = hp.arange(len(places)), np.arange(len(places))
    np.add.at(t, hp.distribute(places + 3, rows), 1)
    np.add.at(whole, places + 3, 1)
    assert_matches(t, whole)


def test_a_running_total_survives_a_shard_that_overflows(rows):
    whole = np.array([1e-300] * 1 + [1] * 6 + [1e200, 1e200, 1e-100, 0, 1e300, 1e300, 5])
    with np.errstate(all="raise"):
        expected = whole.cumprod()
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(hp.distribute(whole, rows).cumprod().gather(), expected, rtol=1e-14)
        whole = np.array([-3e38, 0, 0, 0, 0, 3e38, 3e38], "f4")
        assert_matches(hp.distribute(whole, rows).cumsum(), whole.cumsum())


def test_a_large_result_of_a_small_replicated_tensor_is_cut(world):
    whole = np.arange(30.0)
    t = hp.distribute(whole, hp.Layout(world.mesh("x")))
    for call in (
        lambda t: np.pad(t, 9000),
        lambda t: np.insert(t, 0, np.ones(9000)),
        lambda t: np.tile(t, 900),
    ):
        assert_matches(result := call(t), call(whole))
        assert world.allreduce(result.local.size) == result.size


def test_extreme_values_of_a_long_vector_are_exact(world, rows):
    whole = np.random.default_rng(1).standard_normal(300_000 * world.size).astype("f4")
    t = hp.distribute(whole, rows)
    assert_matches(np.sort(t), np.sort(whole))
    assert_matches(np.quantile(t, [0.001, 0.3]), np.quantile(whole, [0.001, 0.3]))
    assert_matches(np.median(t.reshape(100, -1), axis=0), np.median(whole.reshape(100, -1), axis=0))
