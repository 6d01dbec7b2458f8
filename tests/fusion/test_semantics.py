"""What a fused function does beside computing: snapshots, side effects, errors, bounds and reports."""

import contextlib
import copy
import gc
import operator
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fused_programs import interpret_kernels
from random_tensors import assert_matches, without_communication

import hpcparallel as hp
import hpcparallel.numpy as hnp
from hpcparallel.fusion import storing

pytestmark = pytest.mark.mpi

WHOLE = np.arange(33.0).reshape(11, 3) ** 2


@pytest.fixture(autouse=True)
def interpreted(monkeypatch):
    interpret_kernels(monkeypatch)


@pytest.fixture
def rows(world):
    return hp.Layout(world.mesh("x"), "x")


@pytest.fixture
def a(rows):
    return hp.distribute(WHOLE, rows)


def assign_slice(t):
    t[2:5] = -1


def add_in_place(t):
    t += t


def assign_local(t):
    t.local[...] = 0


def assign_picked(t):
    t[[1, 7]] = 0


def assign_padded(t):
    t.padded[...] = 0


WRITES = [
    assign_slice,
    add_in_place,
    assign_local,
    assign_picked,
    assign_padded,
    lambda t: t.accumulate_halo(),
    lambda t: t.fill(3),
    lambda t: np.negative(t, out=t),
    lambda t: np.cumsum(t, axis=0, out=t),
    lambda t: np.add.at(t, [0, 0], 1),
    lambda t: t.sort(0),
    lambda t: (t * 0).redistribute(t.layout, out=t),
    lambda t: t.map(np.negative, out=t),
]


@pytest.mark.parametrize("write", WRITES)
def test_a_value_stays_as_it_was_taken(a, write):
    def step(t):
        part, difference = t[1:], np.roll(t, 1, 0) - t
        write(t)
        return part + t[:-1], difference

    fused, usual = (a[::-1].with_halo((1, 0), boundary="wrap") for _ in range(2))
    total, difference = hp.fuse(step)(fused)
    write(usual)
    before, after = WHOLE[::-1], usual.gather()
    assert not np.array_equal(before, after)
    assert_matches(fused, after)
    assert_matches(total, before[1:] + after[:-1])
    assert_matches(difference, np.roll(before, 1, 0) - before)


def test_a_prepared_move_and_an_array_may_be_written_too(a, rows):
    @hp.fuse
    def step(move, weights):
        kept = move.out[1:] * weights
        weights[:] = 0
        move.run()
        return kept

    with hp.Redistribution(a, rows, hp.ones(a.shape, rows)) as move:
        assert_matches(step(move, np.array([1.0, 2, 3])), np.ones((10, 1)) * [1, 2, 3])
        assert_matches(move.out, WHOLE)


@pytest.mark.parametrize(
    "add", [operator.iadd, lambda t, value: t.__iadd__(value), hp.ShardedTensor.__iadd__]
)
def test_a_named_operand_is_never_taken_for_a_temporary(a, add):
    @hp.fuse
    def step(t):
        first = np.roll(t, 1, 0)
        add(t, first)
        second = np.roll(t, 1, 0)
        t.__iadd__(second)
        third, listed = np.roll(t, 1, 0), []
        t += third
        listed.append(t[1:])
        t[:-1] = listed[0]
        return first, second, third, listed[0]

    expected, values = [], WHOLE
    for _ in range(3):
        expected.append(np.roll(values, 1, 0))
        values = values + expected[-1]
    for found, wanted in zip(step(a), [*expected, values[1:]], strict=True):
        assert_matches(found, wanted)


def test_tensors_that_share_memory(a, rows):
    twin = hp.from_local(a.local, rows, shape=a.shape)

    @hp.fuse
    def shift():
        twin[1:] = a[:-1] + 1

    shift()
    assert_matches(a, np.concatenate([WHOLE[:1], WHOLE[:-1] + 1]))


def test_one_rank_may_use_its_shard_alone(a, world):
    def step(t):
        before = t[1:]
        if world.rank == 0:
            t.local[...] = 0
        return before - t[:-1]

    after = WHOLE.copy()
    after[a.layout.index(a.shape, 0)] = 0
    assert_matches(hp.fuse(step)(a), WHOLE[1:] - after[:-1])


def test_a_scalar_that_differs_between_ranks_applies_to_the_shard_as_it_does_unfused(a, world):
    factors = np.concatenate(
        [[rank] * len(part) for rank, part in enumerate(np.array_split(WHOLE, world.size))]
    )

    @hp.fuse
    def step(t):
        total = (t * world.rank)[3:].sum()
        t[...] = np.roll(t * world.rank, 1, 0)
        return total

    assert hp.fuse(lambda: (a ** (2 + world.rank % 2)).sum())() == (WHOLE ** (2 + factors[:, None] % 2)).sum()
    assert step(a) == (WHOLE * factors[:, None])[3:].sum()
    assert_matches(a, np.roll(WHOLE * factors[:, None], 1, 0))


def test_ranks_may_differ_in_what_keeps_old_shards_alive(a, world, monkeypatch):
    monkeypatch.setattr(storing, "_WEIGHT_BETWEEN_VOTES", 0)

    @hp.fuse
    def step(tensors):
        total = sum(each[1:] for each in tensors)
        for each in tensors if world.rank == 0 else ():
            each.local[...] = 0
        for _ in range(10):
            total = total + 1
        return total

    assert_matches(step([a.copy() for _ in range(4)]), 4 * WHOLE[1:] + 10)


def test_threads_may_do_unshifted_work_at_once(rows):
    @hp.fuse
    def add(t, by):
        for _ in range(20):
            t += by

    tensors = [hp.zeros((11, 9), rows) for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, tensors, [1.0, 2.0, 3.0]))
    for t, total in zip(tensors, (20.0, 40.0, 60.0), strict=True):
        assert_matches(t, np.full((11, 9), total))


def test_what_is_costly_or_broadcast_is_computed_once(a):
    def differences(t):
        pressure = t**1.4
        return pressure[1:] - pressure[:-1]

    def two_results(t):
        rate = np.exp(-t / 1000)
        return rate * t, rate + 1

    def broadcast(t):
        t[...] = np.sqrt(t[3] + 1)

    for step, why in [
        (differences, "several offsets"),
        (two_results, "several results"),
        (broadcast, "broadcast"),
    ]:
        assert hp.fuse(step).explain(a).count(why) == 1


def test_a_small_value_is_stored_instead_of_the_shard_that_it_reads(a):
    @hp.fuse
    def swap(t):
        top = t[0]
        t[0] = t[-1] + t[0, 0]
        t[-1] = top

    assert "copied" not in swap.explain(a)
    swap(a)
    assert_matches(a, WHOLE[[10, *range(1, 10), 0]])
    assert "copied the shard of t" in hp.fuse(lambda t: (t + 1, t.local)).explain(a)


def test_unshifted_work_needs_no_other_rank(a, world):
    @hp.fuse
    def step(t):
        t += 2 * t
        return np.sqrt(t * t) - 1

    with without_communication(world):
        result = step(a)
    assert_matches(result, 3 * WHOLE - 1)


def test_python_runs_at_every_call_and_values_may_go_anywhere(a):
    class Solver:
        def __init__(self, u):
            self.u, self.steps, self.history = u, 0, {}

        @hp.fuse
        def step(self, rate):
            """One step."""
            self.steps += 1
            for _ in range(self.steps):
                self.u = self.u + rate * self.difference()
            if self.steps % 2:
                self.history[self.steps] = self.u[1:]

        @hp.fuse
        def difference(self):
            return np.roll(self.u, 1, 0) - self.u

    solver, u = Solver(a), WHOLE
    for steps, rate in enumerate([0.5, 0.25, 1], 1):
        solver.step(rate)
        for _ in range(steps):
            u = u + rate * (np.roll(u, 1, 0) - u)
        assert type(solver.u) is hp.ShardedTensor
        assert_matches(solver.u, u)
    assert [type(each) for each in solver.history.values()] == [hp.ShardedTensor] * 2
    assert (solver.step.__name__, solver.step.__doc__) == ("step", "One step.")
    assert "fused" in solver.step.explain(0.5)
    assert copy.deepcopy(Solver.step) is Solver.step


def test_any_other_use_computes_a_value(a, shared_path):
    @hp.fuse
    def uses(t):
        hp.save(shared_path / "t.h5", {"t": t[1:] * 2})
        assert (t[1:].shape, np.shape(t[1:]), len(t[1:]), (t > 0).dtype, t[1].device) == (
            (10, 3),
            (10, 3),
            10,
            bool,
            "cpu",
        )
        empty = np.zeros_like(t[1:] > 0)
        return t[1:].gather(), np.sort(-t[1:], 0), hp.fft.fftn(t[1:]), t[1:].T, empty, float((t + 1)[3, 1])

    part = WHOLE[1:]
    expected = part, np.sort(-part, 0), np.fft.fftn(part), part.T, np.zeros((10, 3), bool)
    *found, element = uses(a)
    for value, wanted in zip(found, expected, strict=True):
        assert_matches(value, wanted, 1e-14 * (wanted.dtype.kind == "c"))
    assert element == WHOLE[3, 1] + 1
    assert_matches(hp.load(shared_path / "t.h5", "t", a.layout), 2 * part)


def test_both_namespaces_are_fused(a):
    xp = a.__array_namespace__()
    step = hp.fuse(lambda t: (xp.sum(xp.roll(t, 1, axis=0) * t), hnp.max(hnp.abs(t[1:] - t[:-1]))))
    assert "stored" not in step.explain(a)
    assert [float(each) for each in step(a)] == [
        (np.roll(WHOLE, 1, 0) * WHOLE).sum(),
        np.diff(WHOLE, axis=0).max(),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "t[1:] + t[2:]",
        "t[20]",
        "t[1:] + t[1.0:]",
        "t[1:, :, 2]",
        "t.__setitem__(slice(2, None), t[1:])",
        "t.__setitem__(0, 'text')",
        "t.__iadd__(1j)",
        "t[1:].__iadd__(np.ones((2, 10, 3)))",
        "t[1:] & t[1:]",
        "t[1:] + None",
        "t.astype('i1') + 300",
        "t.astype(int) ** -1",
        "t.astype('no dtype')",
        "np.roll(t + 1, 1, 2)",
        "(t + 1).sum(axis=2)",
        "np.add(t, 1, out=WHOLE)",
    ],
)
def test_an_error_is_the_usual_one(a, text):
    function = eval(f"lambda t: {text}")
    with pytest.raises(hp.Error) as usual:
        function(a)
    with pytest.raises(type(usual.value), match=re.escape(str(usual.value))):
        hp.fuse(function)(a)
    assert_matches(a, WHOLE)


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_powers_take_the_shortcuts_of_this_numpy(a, dtype):
    t, whole = (a + 1).astype(dtype), (WHOLE + 1).astype(dtype)
    for exponent in (2, 2.0, 0.5, -1.0, 3, np.float64(2), np.array(0.5), np.int64(2)):
        assert_matches(hp.fuse(operator.pow)(t, exponent), whole**exponent, 1e-6 * (dtype == "f4"))


def test_a_read_only_shard_is_not_written(a):
    a.local.flags.writeable = False
    with pytest.raises(hp.ArgumentError, match="read-only"):
        hp.fuse(assign_slice)(a)
    assert_matches(hp.fuse(lambda: a[1:] + 1)(), WHOLE[1:] + 1)


def test_after_an_error_the_writes_before_it_stand_and_values_are_kept(a):
    kept = []

    @hp.fuse
    def fails(t):
        t[0] = 5
        kept.append(t[:-1] * 2)
        raise KeyError

    with pytest.raises(KeyError):
        fails(a)
    assert type(a + 1) is hp.ShardedTensor
    hp.fuse(add_in_place)(a)
    assert_matches(kept[0], 2 * np.concatenate([np.full((1, 3), 5), WHOLE[1:-1]]))


@pytest.mark.mpi(min_size=2)
def test_ranks_that_differ_all_raise_and_stay_in_step(a, world):
    @hp.fuse
    def shift(t, by):
        t[by:] = t[:-by]

    with pytest.raises(hp.MismatchError, match="fuse"):
        shift(a, 1 + (world.rank == 1))
    with pytest.raises(hp.MismatchError, match="keep different values"):
        hp.fuse(lambda: [a[1:]][: world.rank == 0])()
    with pytest.raises(hp.IndexingError):
        hp.fuse(lambda: a[20 if world.rank == 1 else 0].sum())()
    assert a.sum() == WHOLE.sum()


@pytest.mark.parametrize("assigns", [False, True])
def test_garbage_that_only_some_ranks_have_collected(a, world, assigns):
    @hp.fuse
    def step(t):
        cycle = [t[1:]]
        cycle.append(cycle)
        del cycle
        if world.rank == 0:
            gc.collect()
        if assigns:
            t[:-2] = t[2:]
        return t if assigns else t[2:]

    assert_matches(step(a)[:9], WHOLE[2:])


def test_a_lost_write_still_warns(a):
    @hp.fuse
    def step(t, is_lost):
        part = t[1:]
        part += 1
        if not is_lost:
            t[1:] = part

    with pytest.warns(hp.LostWriteWarning):
        step(a, True)
    with warnings.catch_warnings(action="error"):
        step(a, False)
    assert_matches(a, WHOLE + (np.arange(11) > 0)[:, None])


def test_errstate_can_still_raise(a):
    with np.errstate(divide="raise"), contextlib.ExitStack() as stack:
        if (a.local != 0).any():
            stack.enter_context(pytest.raises(FloatingPointError))
        hp.fuse(lambda: (a + 1) / 0)()


def kernel_sizes(report):
    return [int(count) for count in re.findall(r"fused (\d+) operation", report)]


def test_long_loops_and_chains_need_few_small_kernels(rows):
    def diffuse(u):
        for _ in range(40):
            u = u + 0.25 * (np.roll(u, 1) + np.roll(u, -1) - 2 * u)
        return u

    def chain(u):
        for step in range(400):
            u = 0.5 * u + step
        return u

    def monitored(u):
        scale = np.sqrt(u + 1)
        for _ in range(40):
            u = u / scale + u.max()
        return u

    for function in (diffuse, chain, monitored):
        u = hp.distribute(whole := np.arange(7.0), rows)
        sizes = kernel_sizes(hp.fuse(function).explain(u))
        assert len(set(sizes)) <= 6
        assert max(sizes) <= (storing.MOST_OPERATIONS if function is chain else 64)
        assert_matches(hp.fuse(function)(u), function(whole))


def test_explain(a, rows, world):
    def step(a, b):
        b[1:] = a[:-1] * 2
        a[::2] += np.sort(b + 1)[::2]
        a[0] = a.astype("f2")[0]

    b, line = hp.zeros(a.shape, rows), step.__code__.co_firstlineno
    report = hp.fuse(step).explain(a, b=b).replace("test_semantics.py", "")
    moved = f":{line + 1}: moved {24 * (world.rank > 0)} bytes to this rank, of a (11, 3) float64\n"
    assert report.startswith(
        f":{line + 1}: fused 1 operation on 1 read, assigned: (10, 3) float64\n" + moved * (world.size > 1)
    )
    assert f":{line + 2}: not fused: numpy.sort, because there is no kernel for it" in report
    assert f":{line + 2}: not fused: getitem, because a slice has a step other than 1" in report
    assert f":{line + 3}: not fused: astype, because there are no kernels for dtype float16" in report
    assert_matches(a, WHOLE)
    assert_matches(b, 0 * WHOLE)


def test_only_a_function_can_be_fused():
    with pytest.raises(hp.UnsupportedError, match="takes a function"):
        hp.fuse(3)
