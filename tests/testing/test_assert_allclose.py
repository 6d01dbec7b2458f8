"""assert_allclose, against NumPy's on the whole arrays."""

import re
import sys

import ml_dtypes
import numpy as np
import pytest
from jobs import finish, start, succeeded
from memory_use import peak_bytes
from random_tensors import DTYPES, quietly, random_values, seeded, spread

import hpcparallel as hp
from hpcparallel.testing import assert_allclose


def message_of(check, *sides, **options):
    try:
        check(*sides, **options)
    except AssertionError as error:
        return str(error)
    return None


def shared_message(world, *sides, **options):
    message = message_of(assert_allclose, *sides, **options)
    assert world.comm.allgather(message) == [message] * world.size
    return message


def changed(rng, whole):
    other = whole.copy()
    special = [np.nan, np.inf, -np.inf] if whole.dtype.kind in "fc" else []
    for _ in range(rng.choice([0, 0, 1, 3]) if whole.size else 0):
        other.flat[rng.randrange(whole.size)] = rng.choice([0, 1, 4, *special])
    return other


@pytest.mark.mpi
def test_it_agrees_with_numpy_in_any_layouts(world):
    verdicts = set()
    for rng in seeded(120):
        shape = tuple(rng.choice([0, 1, 2, 3, 5, 5, 7, 7]) for _ in range(rng.choice([0, 1, 2, 2, 3])))
        x = changed(rng, random_values(rng, shape, rng.choice(DTYPES)))
        y = changed(rng, x.astype(rng.choice([x.dtype, np.result_type(x, "f8")])))
        if rng.random() < 0.1:
            y = np.asarray(1.0)
        x, y = rng.sample([x, y], 2)
        options = {
            "rtol": rng.choice([1e-7, 0.5]),
            "atol": rng.choice([0, 1]),
            "equal_nan": rng.random() < 0.7,
        }
        with quietly():
            sides = [spread(rng, x, world), spread(rng, y, world)]
            expected = message_of(np.testing.assert_allclose, x, y, **options)
            wrong = np.argwhere(~np.isclose(x, y, **options))
        if (plain := rng.randrange(5)) < 2:
            sides[plain] = (x, y)[plain]
        message = shared_message(world, *sides, **options)
        assert (message is None) == (expected is None)
        verdicts.add(message is None)
        if message:
            x, y, index = *np.broadcast_arrays(x, y), tuple(wrong[0].tolist())
            assert f"Mismatched elements: {len(wrong)} / {x.size} " in message
            assert f"index {index}: actual {x[index]!s}, desired {y[index]!s}" in message
    assert verdicts == {True, False}


@pytest.mark.mpi(min_size=2)
def test_every_replica_is_compared(world):
    whole, last = np.arange(12.0).reshape(4, 3), world.size - 1
    boxes = hp.Layout.from_boxes(dict.fromkeys(range(world.size), np.s_[:, :]))
    rows = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    for layout in hp.Layout(world.mesh("x")), boxes:
        t = hp.distribute(whole, layout)
        t.local[0, 1] += 1e-9 * world.rank
        assert_allclose(t, rows)
        t.local[3, 2] += world.rank  # it counts once, however many replicas have it wrong
        t.local[0, 2] += world.rank == last
        for sides in (t, whole), (rows, t), (t, t), (rows, t.local):
            message = shared_message(world, *sides)
            assert re.search(r"(?s)elements: 2 / 12 .* index \(0, 2\).* replicas of \w+ differ", message)


@pytest.mark.mpi(min_size=4)
def test_the_replicas_of_an_addend_are_compared(world):
    layout = hp.Layout(hp.Mesh({"x": 2, "y": 2}), partial="x")
    t = hp.from_local(np.ones(3) if world.rank < 4 else None, layout, shape=3)
    assert_allclose(t, 2)
    t.local[1:] += world.rank == 3
    assert "index (1,): actual 3.0, desired 2" in shared_message(world, t, 2)


@pytest.mark.mpi
def test_shapes_dtypes_and_messages(world):
    rows = hp.Layout(world.mesh("x"), "x")
    t = hp.full((5, 3), 2.0, rows)
    assert "(shapes (5, 3), (3,) mismatch)" in shared_message(world, t, [2, 2, 2])
    assert "(shapes (5, 3), () mismatch)" in shared_message(world, t, 2.0, strict=True)
    assert "(dtypes float64, float32 mismatch)" in shared_message(world, t, t.astype("f4"), strict=True)
    assert "\nin step 0\n" in shared_message(world, t, 3, err_msg=f"in step {world.rank}")
    assert repr(rows) in shared_message(world, t, 3)
    assert repr(rows) not in shared_message(world, t, 3, verbose=False)
    with pytest.raises(hp.UnsupportedError, match="compares numbers"):
        assert_allclose(t, "2" if world.rank == 0 else 2)
    with world.subgroup(range(world.size)) as other, pytest.raises(hp.ArgumentError, match="one group"):
        assert_allclose(t, hp.zeros((5, 3), rows, group=other))


@pytest.mark.mpi
def test_two_arrays_are_each_ranks_own(world):
    own = np.arange(world.rank + 1.0)
    assert_allclose(own, own.tolist())
    assert f"index ({world.size - 1},)" in shared_message(
        world, own, np.where(own == world.size - 1, 99, own)
    )


@pytest.mark.mpi
def test_bfloat16_on_a_device(world):
    import fake_acl

    whole = np.array([1, 2, np.nan, 256], ml_dtypes.bfloat16)
    with fake_acl.installed():
        t = hp.distribute(whole, hp.Layout(world.mesh("x"), hp.Cyclic("x"))).to("ascend")
        assert_allclose(t, whole)
        assert_allclose(t, [1, 2, np.nan, 257], rtol=1 / 256)
        assert "index (3,): actual 256, desired 257.0" in shared_message(world, t, [1, 2, np.nan, 257])
        del t


@pytest.mark.mpi(min_size=2)
def test_it_holds_a_few_shards_and_gathers_nothing(world):
    mesh, shape = world.mesh("x"), (world.size * 1024, 2048)
    rows = hp.zeros(shape, hp.Layout(mesh, "x"), "i1")
    columns = hp.full(shape, 1, hp.Layout(mesh, None, "x"), "i1")
    before, shard = world.bytes_received, 1024 * 2048
    message, peak = peak_bytes(lambda: message_of(assert_allclose, rows, columns))
    assert "(100%)" in message
    assert peak < 3 * shard
    assert world.bytes_received - before < shard

    everywhere = hp.zeros(shape, hp.Layout(mesh), "i1")
    before = world.bytes_received
    assert peak_bytes(lambda: assert_allclose(everywhere, rows))[1] < 2 * shard
    assert world.bytes_received - before < 1000


def test_it_needs_no_pytest_and_hpcparallel_does_not_import_it():
    source = """
import sys
sys.modules["pytest"] = None
import hpcparallel
assert "hpcparallel.testing" not in sys.modules
from hpcparallel.testing import assert_allclose
assert "mpi4py" not in sys.modules
assert_allclose(1, 1.0)
"""
    succeeded(finish(start([sys.executable, "-c", source])))
