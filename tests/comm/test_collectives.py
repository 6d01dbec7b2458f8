import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hpcparallel as hp
from hpcparallel.comm.exchange import native

pytestmark = pytest.mark.mpi


def of_rank(rank, shape, dtype=float):
    return np.random.default_rng(rank).integers(1, 4, shape).astype(dtype)


@pytest.mark.parametrize("length", [5, 100_003])
def test_broadcast_of_a_nested_value_from_every_root(world, length):
    for root in range(world.size):
        array = of_rank(root, (2, length), "f4").T
        value = {"w": [array, (1, 2.5, "é", None, True)], 3: np.float16(2), "none": np.zeros((0, 2))}
        got = world.broadcast(value if world.rank == root else object(), root=root)
        assert_array_equal(got["w"][0], array, strict=True)
        assert not np.shares_memory(got["w"][0], array)
        assert got["w"][1] == (1, 2.5, "é", None, True)
        assert (type(got[3]), got["none"].shape) == (np.float16, (0, 2))


def test_a_named_subgroup_numbers_its_ranks_as_listed(world):
    ranks = list(range(world.size))[::-2]
    made = world.subgroup(ranks, name="encoders")
    assert hp.group("encoders") is made
    if world.rank in ranks:
        with made:
            assert (made.rank, made.size) == (ranks.index(world.rank), len(ranks))
            assert made.broadcast(world.rank) == world.size - 1
    else:
        assert made is None
    assert hp.group("encoders") is made  # still registered, as other ranks can't know it is closed
    again = world.subgroup([0], name="encoders")
    assert hp.group("encoders") is again
    if again:
        again.close()
    with pytest.raises(hp.UnknownNameError, match="decoders"):
        hp.group("decoders")


@pytest.mark.parametrize(("axis", "scale"), [(0, 1), (-1, 1), (0, 9001), (1, 9001)])
def test_unequal_sizes(world, axis, scale):
    def shape(extent):
        return (extent * scale, 3) if axis == 0 else (3, extent * scale)

    parts = [of_rank(rank, shape(rank % 3), "i2") for rank in range(world.size)]
    whole, root = np.concatenate(parts, axis), world.size - 1
    assert_array_equal(world.allgather(parts[world.rank], axis=axis), whole, strict=True)
    gathered = world.gather(parts[world.rank], root=root, axis=axis)
    assert gathered is None if world.rank != root else np.array_equal(gathered, whole)

    sizes, given = [part.shape[axis] for part in parts], whole if world.rank == root else None
    assert_array_equal(world.scatter(given, root, axis, sizes=sizes), parts[world.rank], strict=True)
    assert_array_equal(world.scatter(given, root, axis), np.array_split(whole, world.size, axis)[world.rank])

    mine = [np.array_split(part, world.size, axis)[world.rank] for part in parts]
    assert_array_equal(world.alltoall(parts[world.rank], axis), np.concatenate(mine, axis), strict=True)


def test_lists_scatter_and_alltoall_by_item(world):
    ranks = range(world.size)
    assert world.scatter([{"for": rank} for rank in ranks]) == {"for": world.rank}
    got = world.alltoall([np.full(world.rank * 9000 + rank, world.rank) for rank in ranks])
    for rank in ranks:
        assert_array_equal(got[rank], np.full(rank * 9000 + world.rank, rank))


@pytest.mark.parametrize("op", ["sum", "prod", "min", "max", "mean"])
@pytest.mark.parametrize("dtype", ["f8", ">i4", "u1", "c8", "f2", ml_dtypes.bfloat16])
def test_reductions(world, op, dtype):
    parts = [of_rank(rank, (5, 3), dtype) for rank in range(world.size)]
    is_narrow = np.dtype(dtype).name.endswith("float16")
    expected = getattr(np, op)(np.array(parts, "f4" if is_narrow else dtype), axis=0)
    if op != "mean" or np.dtype(dtype).kind not in "iu":
        expected = expected.astype(dtype)

    def check(got, wanted):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got.astype(complex), wanted.astype(complex), rtol=1e-6)

    check(world.allreduce(parts[world.rank], op=op), expected)
    check(world.reduce_scatter(parts[world.rank], op=op), np.array_split(expected, world.size)[world.rank])
    reduced = world.reduce(parts[world.rank], root=world.size - 1, op=op)
    if world.rank == world.size - 1:
        check(reduced, expected)
    else:
        assert reduced is None


def test_half_precision_is_rounded_once(world):
    value = np.array([2048 if world.rank == 0 else 1], "f2")
    assert world.allreduce(value) == np.float16(2048 + world.size - 1)


def test_nan_spreads_through_min_and_max(world):
    for holder in range(world.size):
        for op in ("min", "max"):
            assert np.isnan(world.allreduce(np.nan if world.rank == holder else 1.0, op=op))


def test_calls_past_the_largest_count_run_in_rounds(world, monkeypatch):
    monkeypatch.setattr(native, "MAX_COUNT", 640)
    monkeypatch.setattr(native, "MAX_ROUND", 320)
    parts = [of_rank(rank, 101 + rank) for rank in range(world.size)]
    assert_array_equal(world.allgather(parts[world.rank]), np.concatenate(parts))
    assert_array_equal(world.allgather(parts[world.rank][:97]), np.concatenate([part[:97] for part in parts]))
    assert_array_equal(world.allreduce(parts[world.rank][:101]), sum(part[:101] for part in parts))


def test_the_rank_that_raised_can_catch_its_own_class(world):
    class OnlyHere(ArithmeticError):
        pass

    def fail_on_the_first(block):
        if world.rank == 0:
            raise OnlyHere("no")
        return block

    with pytest.raises(ArithmeticError if world.rank else OnlyHere, match="On rank 0"):
        hp.zeros((7,), hp.Layout(world.mesh("x"), "x")).map(fail_on_the_first)


def test_one_ranks_bad_input_raises_on_all(world):
    last = world.rank == world.size - 1
    with pytest.raises(hp.UnsupportedError, match="never pickles"):
        world.allgather(np.array([None]) if last else np.zeros(1))
    with pytest.raises(hp.ArgumentError, match="op must be one of"):
        world.allreduce(1, op="median" if last else "sum")
    with pytest.raises(hp.ArgumentError, match="root is 99"):
        world.broadcast(1, root=99 if last else 0)
    assert world.allreduce(1) == world.size


@pytest.mark.parametrize(
    ("call", "shown"),
    [
        (lambda g, odd: g.barrier() if odd else g.allreduce(1), "barrier"),
        (lambda g, odd: g.allreduce(np.zeros(3 + odd)), r"\(4,\)"),
        (lambda g, odd: g.allgather(np.zeros(3, "f4" if odd else "f8")), "float32"),
        (lambda g, odd: g.broadcast(1, root=int(odd)), "root=1"),
        (lambda g, odd: hp.zeros((4, 4), hp.Layout(g.mesh("x"), *[None] * odd, "x")), "None, 'x'"),
    ],
)
def test_ranks_that_disagree_are_named(world, call, shown):
    if world.size == 1:
        pytest.skip("needs two ranks")
    with pytest.raises(hp.MismatchError, match=f"rank 1: .*{shown}"):
        call(world, world.rank == 1)
    assert world.allreduce(1) == world.size


def test_a_guest_group_leaves_the_users_messages_alone(world):
    comm = world.comm.Dup()
    request = comm.irecv()
    with hp.Group(comm) as guest:
        assert guest.comm is comm
        guest.send("ours", (guest.rank + 1) % guest.size)
        assert guest.recv(hp.ANY) == "ours"
    comm.send("theirs", comm.rank)
    assert request.wait() == "theirs"
    with pytest.raises(hp.ArgumentError, match="closed"):
        guest.barrier()
    comm.Free()
