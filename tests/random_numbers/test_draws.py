"""Draws on random layouts against NumPy's Philox, and their distributions against SciPy's."""

import json

import fake_acl
import numpy as np
import pytest
from memory_use import peak_bytes
from owner_map import random_layout, random_shape
from random_tensors import assert_matches, sampled, spread
from scipy import stats

import hpcparallel as hp
from hpcparallel.random import distributions, drawing

pytestmark = pytest.mark.mpi


def numpys(seed):
    return np.random.Generator(np.random.Philox(seed))


def test_uniform_values_are_numpys_on_any_layout(world, monkeypatch):
    ours, theirs = hp.random.default_rng([3, 2**70]), numpys([3, 2**70])
    for rng in sampled(60):
        monkeypatch.setattr(drawing, "_TILE", rng.choice((30, 200, 1 << 14)))
        shape = random_shape(rng)
        layout = random_layout(rng, shape, world.size, rng.random() < 0.2).layout
        result = ours.random(shape, layout=layout)
        assert result.layout == layout
        assert_matches(result, theirs.random(shape))
        assert_matches(ours.uniform(-2, 5), theirs.uniform(-2, 5), 1e-15)


def test_every_draw_has_the_bits_that_one_rank_gets(world, monkeypatch):
    whole = hp.Layout(world.mesh("x"))
    for rng in sampled(60):
        shape = random_shape(rng, 500)
        own = [rng.choice((1, n)) for n in shape[rng.randint(0, len(shape)) :]]
        a, b = np.arange(np.prod(own, dtype=int)).reshape(own), np.full(shape[-1:], 600)
        name, arguments, options = rng.choice(
            [
                *((name, [a, b], {}) for name in ("uniform", "normal", "integers")),
                ("integers", [-a, b], {"dtype": "i2", "endpoint": True}),
                ("lognormal", [a / 100, 0.5], {}),
                ("exponential", [a], {}),
                *((name, [], {"dtype": "f4"}) for name in ("random", "standard_normal")),
            ]
        )
        monkeypatch.setattr(drawing, "_TILE", 1 << 14)
        expected = getattr(hp.random.default_rng(5), name)(*arguments, size=shape, layout=whole, **options)
        numpy = getattr(numpys(5), name)(*arguments, size=shape, **options)
        assert (expected.shape, expected.dtype) == (numpy.shape, numpy.dtype)
        monkeypatch.setattr(drawing, "_TILE", 30)
        arguments = [spread(rng, np.asarray(x), world) if rng.random() < 0.6 else x for x in arguments]
        layout = random_layout(rng, shape, world.size, rng.random() < 0.2).layout
        result = getattr(hp.random.default_rng(5), name)(*arguments, size=shape, layout=layout, **options)
        assert_matches(result, expected.local)


def test_distributions(world):
    rng, n = hp.random.default_rng(11), 40_000
    hp.random.seed(12)
    cases = [
        (rng.random(n, "f4"), stats.uniform()),
        (rng.standard_normal(n), stats.norm()),
        (rng.standard_exponential(n, "f4"), stats.expon()),
        (rng.integers(0, 3 << 62, n, "u8") / 2.0**62, stats.uniform(0, 3)),
        (rng.integers(-(2**63), 2**63, n) / 2.0**63, stats.uniform(-1, 2)),
        (hp.random.rand(n), stats.uniform()),
        (hp.random.uniform(3, -1, n), stats.uniform(-1, 4)),
        (hp.random.randn(n), stats.norm()),
        (hp.random.normal(2, 3, n), stats.norm(2, 3)),
        (hp.random.lognormal(1, 0.5, n), stats.lognorm(0.5, scale=np.e)),
        (hp.random.exponential(4, n), stats.expon(scale=4)),
    ]
    samples = [t.gather() for t, _ in cases]
    for sample, (_, law) in zip(samples, cases, strict=True):
        assert stats.ks_1samp(sample, law.cdf, method="asymp").pvalue > 1e-3
    assert np.abs(np.corrcoef(samples) - np.eye(len(cases))).max() < 4 / np.sqrt(n)
    for t, count in [(hp.random.randint(7, size=n), 7), (rng.integers(0, 1, n, bool, True), 2)]:
        counts = np.bincount(t.gather())
        assert len(counts) == count
        assert stats.chisquare(counts).pvalue > 1e-3


def test_scalars_have_numpys_types_and_are_equal_on_all_ranks(world):
    for call in [
        lambda module, rng: rng.random(dtype="f4"),
        lambda module, rng: rng.normal(np.array(1.0)),
        lambda module, rng: rng.integers(1e6),
        lambda module, rng: rng.integers(2**64, dtype="u8"),
        lambda module, rng: rng.integers(2, dtype=bool),
        lambda module, rng: module.randint(9),
        lambda module, rng: module.rand(),
        lambda module, rng: module.randn(),
        lambda module, rng: module.random_sample(),
    ]:
        hp.random.seed()
        value = call(hp.random, hp.random.default_rng())
        assert type(value) is type(call(np.random, numpys(0)))
        assert set(world.comm.allgather(value)) == {value}
    assert hp.random.default_rng().random() != hp.random.default_rng().random()


def test_default_layouts_groups_and_out(world):
    rng, theirs, mesh = hp.random.default_rng(0), numpys(0), world.mesh("x")
    out = hp.empty((5, 7), hp.Layout(mesh, None, "x")).with_halo(1)
    assert rng.random(out=out) is out
    assert_matches(out, theirs.random((5, 7)))
    assert rng.random((5, 7)).layout == hp.Layout(mesh, "x")
    assert rng.normal(out).layout == out.layout
    assert_matches(rng.integers([1, 2**64 - 1], [2, 2**64], dtype="u8"), np.array([1, 2**64 - 1], "u8"))
    with hp.Group(world.comm) as group:
        t = hp.random.default_rng(group=group).random(4)
        assert t.group is rng.normal(t).group is rng.random(3, group=group).group is group


def test_values_are_copied_to_a_device(world):
    with fake_acl.installed():
        t = hp.random.default_rng(0).random((5, 7), device="ascend")
        assert t.device.startswith("ascend")
        np.testing.assert_array_equal(t.gather(), numpys(0).random((5, 7)))


def test_the_state_is_plain_and_can_be_assigned(world):
    rng, other = hp.random.default_rng(8), hp.random.default_rng(9)
    rng.random(5)
    other.bit_generator.state = state = json.loads(json.dumps(rng.bit_generator.state))
    hp.random.set_state(state)
    assert hp.random.get_state() == state
    for source in (rng, other, hp.random):
        assert_matches(source.random(6), numpys(8).random(11)[5:])
    for bad in (np.random.Philox(0).state, state | {"position": -1}, None):
        with pytest.raises(hp.ArgumentError, match="not the state"):
            rng.bit_generator.state = bad


def test_a_pipeline_goes_on_with_the_stream_on_other_ranks(world, shared_path):
    def run(steps, group):
        pipe = hp.Pipeline(shared_path / "work", group=group, quiet=True)

        @pipe.stage
        def start(state):
            rng = hp.random.default_rng(4, group=group)
            return {"rng": rng, "same": [rng], "drawn": []}

        @pipe.stage(steps=steps)
        def step(state):
            assert state["same"][0] is state["rng"]
            state["drawn"].append(state["rng"].random(7).gather())

        return pipe.run()["drawn"]

    comm = world.comm.Split(world.rank == 0)
    with hp.Group(comm) as part:
        if world.rank == 0:
            run(2, part)
    comm.Free()
    world.barrier()
    np.testing.assert_array_equal(run(4, world), numpys(4).random((4, 7)))


@pytest.mark.parametrize("columns", [39, 10**9])
def test_a_rank_spends_nothing_on_other_shards(world, columns):
    """One column of a wide tensor is drawn alone, in bounded memory."""
    shape, rng = (1 << 17, columns), hp.random.default_rng(2)
    layout = hp.Layout.from_boxes({world.rank: np.s_[:, :1], world.size: np.s_[:, 1:]})
    t = hp.ShardedTensor(np.empty((shape[0], 1)), shape, layout, world)
    reader = drawing.WordReader(rng.bit_generator._key, 0, 1)
    _, peak = peak_bytes(lambda: drawing._fill(t, reader, distributions.random("f8"), []))
    assert peak < 8 << 20
    for row in (0, 4, shape[0] - 4):
        assert (
            t.local[row, 0] == np.random.Generator(np.random.Philox(2).advance(row * columns // 4)).random()
        )


def test_bad_input_raises_on_every_rank_and_keeps_the_state(world):
    rng, rows = hp.random.default_rng(1), hp.Layout(world.mesh("x"), "x")
    last_is_bad = hp.distribute(np.append(np.ones(9, int), -1), rows)
    for call, error, words in [
        (lambda: rng.normal(0, last_is_bad), hp.ArgumentError, "scale must not be negative"),
        (lambda: rng.integers(last_is_bad), hp.ArgumentError, "low >= high"),
        (lambda: rng.integers(last_is_bad, 5, dtype="u1"), hp.ArgumentError, "low is out of bounds"),
        (lambda: rng.integers(257, dtype="u1"), hp.ArgumentError, "high is out of bounds"),
        (lambda: rng.integers(5, dtype=float), hp.UnsupportedError, "integer dtype"),
        (lambda: rng.uniform(1, 0, 3), hp.ArgumentError, "high - low"),
        (lambda: rng.uniform(0, np.inf), OverflowError, "finite"),
        (lambda: rng.normal(1j), hp.UnsupportedError, "complex"),
        (lambda: rng.normal(np.ones((2, 3)), size=3), hp.ArgumentError, "don't fit"),
        (lambda: rng.random(-1), ValueError, "at least 0"),
        (lambda: rng.random(3, "f2"), hp.UnsupportedError, "float32 or float64"),
        (lambda: rng.random(out=np.ones(3)), hp.UnsupportedError, "takes a ShardedTensor"),
        (lambda: rng.random(out=last_is_bad), hp.UnsupportedError, "dtype"),
        (lambda: rng.random(3, out=last_is_bad * 1.0), hp.ArgumentError, "shape"),
        (lambda: rng.poisson(1), hp.UnsupportedError, "fixed number of random words"),
        (lambda: hp.random.shuffle, hp.UnsupportedError, "hp.random.shuffle"),
        (lambda: hp.random.default_rng(-1), hp.ArgumentError, "non-negative"),
        (lambda: hp.random.default_rng(numpys(0)), hp.UnsupportedError, "integer seed"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert rng.random() == numpys(1).random()
    if world.size > 1:
        with pytest.raises(hp.MismatchError, match="seed"):
            hp.random.default_rng(world.rank).random(4)
        with pytest.raises(hp.MismatchError):
            rng.normal(world.rank)
        rng.bit_generator.state |= {"position": world.rank}
        with pytest.raises(hp.MismatchError, match="position"):
            rng.random()
