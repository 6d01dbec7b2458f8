"""What a fused step moves and holds, and what happens without Numba or without room for a kernel."""

import numpy as np
import pytest
from jobs import python_on, succeeded
from memory_use import peak_bytes
from random_tensors import assert_matches

import hpcparallel as hp
from hpcparallel.device import recycling
from hpcparallel.fusion.kernels import compiler

SIZE = 1024


def jacobi(a, b):
    b[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])


def in_place(a, b):
    a[1:-1, 1:-1] = 0.25 * (a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2])


def periodic(a, b):
    a += np.roll(a, 1, 0)


def residual(a, b):
    return ((a[1:] - b[:-1]) ** 2).sum()


@pytest.mark.mpi
@pytest.mark.parametrize("step", [jacobi, in_place, periodic, residual])
def test_a_step_holds_no_temporary(world, step, monkeypatch):
    monkeypatch.setattr(recycling, "MAX_BYTES", 0)
    arrays = list(np.random.default_rng(0).random((2, 512 * world.size, SIZE)))
    tensors = [hp.distribute(each, hp.Layout(world.mesh("x"), "x")) for each in arrays]
    hp.fuse(step)(*tensors)
    total, peak = peak_bytes(lambda: hp.fuse(step)(*tensors))
    assert peak < tensors[0].local.nbytes / 3
    step(*arrays)
    assert total == pytest.approx(step(*arrays))
    for t, expected in zip(tensors, arrays, strict=True):
        assert_matches(t, expected)


@pytest.mark.mpi
def test_a_rank_receives_only_the_faces_that_it_lacks(world):
    layout = hp.Layout(world.mesh("x", "y"), "x", "y")
    a, b = (hp.ones((300, 310), layout) for _ in range(2))
    own, written = np.zeros((2, *a.shape), bool)
    own[a.index] = True
    written[1:-1, 1:-1] = own[1:-1, 1:-1]
    read = np.any([np.roll(written, by, axis) for by in (1, -1) for axis in (0, 1)], 0)
    before = world.context.bytes_received
    hp.fuse(jacobi)(a, b)
    assert world.context.bytes_received - before == 8 * (read & ~own).sum()


@pytest.mark.mpi
def test_a_sum_over_a_loop_keeps_few_old_shards(world, monkeypatch):
    monkeypatch.setattr(recycling, "MAX_BYTES", 0)
    layout = hp.Layout(world.mesh("x"), "x")

    @hp.fuse
    def accumulate():
        total = 0
        for step in range(31):
            total = total + hp.full(world.size << 17, step, layout, float)
        return total

    accumulate()
    total, peak = peak_bytes(accumulate)
    assert peak < 6 * total.local.nbytes
    assert (total.local == 465).all()


def record_in_place(u, rows):
    u += np.roll(u, 1, 0)
    rows.append(u[5])
    return u


def record_unshifted(u, rows):
    u += 1
    rows.append(u[5])
    return u


def record_anew(u, rows):
    rows.append(u[5])
    return np.flip(u, 0)


@pytest.mark.mpi
@pytest.mark.parametrize("step", [record_in_place, record_unshifted, record_anew])
def test_rows_that_a_loop_records_keep_no_old_shards(world, step, monkeypatch):
    def run(u):
        rows = []
        for _ in range(16):
            u = step(u, rows)
        return rows

    monkeypatch.setattr(recycling, "MAX_BYTES", 0)
    whole = np.random.default_rng(0).random((256 * world.size, SIZE))
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    hp.fuse(run)(t.copy())
    rows, peak = peak_bytes(lambda: hp.fuse(run)(t))
    assert peak < 6 * t.local.nbytes
    expected = []
    for _ in rows:
        whole = step(whole, expected)
        expected[-1] = expected[-1].copy()
    assert_matches(np.stack(rows), np.stack(expected))


@pytest.mark.mpi
def test_a_row_and_a_column_move_no_more_than_themselves(world):
    a, b = (hp.ones((300, 300), hp.Layout(world.mesh("x"), "x")) for _ in range(2))
    before = world.context.bytes_received
    hp.fuse(lambda: b.__setitem__(-1, a[0] + a[:, 0]))()
    assert world.context.bytes_received - before <= 2 * 300 * 8
    assert b.sum() == 300 * 301


@pytest.mark.mpi
def test_a_rank_that_has_no_room_for_a_kernel(world, monkeypatch):
    if world.rank == 0:
        monkeypatch.setattr(compiler, "MOST_KERNELS", 0)
    else:
        monkeypatch.setattr(compiler, "kernel_for", lambda text: 1)  # It must never be run.
    whole = np.arange(20, dtype="u2")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    with pytest.warns(RuntimeWarning, match="its limit") if world.rank == 0 else np.errstate():
        result = hp.fuse(lambda: (t[2:] ^ t[:-2]) * t[1:-1])()
        if world.rank == 0:
            hp.fuse(lambda: t.__ixor__(t * t))()
            np.testing.assert_array_equal(t.local, (whole ^ whole * whole)[t.index])
    assert_matches(result, (whole[2:] ^ whole[:-2]) * whole[1:-1])


def test_without_numba_a_function_runs_as_usual_with_one_warning(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import sys, warnings
sys.modules["numba"] = None
warnings.simplefilter("always")
import hpcparallel as hp
t = hp.arange(4, layout=hp.Layout(hp.world().mesh("x"), "x"))
for by in (1, 2):
    step = hp.fuse(lambda t: t[by:] + t[:-by])
    print(step(t).gather())
print(step.explain(t))
"""
    )
    job = succeeded(python_on(1, "job.py", cwd=tmp_path))
    assert job.stdout.startswith("[1 3 5]\n[2 4]\n")
    assert "not fused: anything, because hp.fuse needs numba" in job.stdout
    assert job.stderr.count("pip install '.[fuse]'") == 1
    assert "job.py:9: RuntimeWarning" in job.stderr
