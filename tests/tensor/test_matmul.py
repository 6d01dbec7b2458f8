import itertools
import tracemalloc

import numpy as np
import pytest
from owner_map import numbered
from random_tensors import DTYPES, assert_matches, random_values, sampled, spread

import hpcparallel as hp
from hpcparallel.tensor.primitives import matmul

pytestmark = pytest.mark.mpi


def test_random_shapes_dtypes_and_layouts(world):
    for rng in sampled(90):
        m, k, n = (rng.choice((1, 2, 3, 7, 16, 23, 41, 0 if rng.random() < 0.2 else 5)) for _ in range(3))
        shapes = rng.choice(((m, k), (m, k), (k,))), rng.choice(((k, n), (k, n), (k,)))
        wholes = [random_values(rng, shape, rng.choice((*DTYPES, "f8", "f4"))) for shape in shapes]
        operands = [spread(rng, whole, world) for whole in wholes]
        if (plain := rng.randrange(8)) < 2:
            operands[plain] = wholes[plain]
        assert_matches(operands[0] @ operands[1], wholes[0] @ wholes[1])


@pytest.mark.parametrize("extents", [(13, 5, 11), (13, 11, 5), (5, 13, 11)])
def test_each_matrix_as_the_largest_on_one_mesh(world, extents):
    m, k, n = extents
    a, b, mesh = numbered((m, k)).astype("f8"), numbered((k, n)) % 7 - 3.0, world.mesh("x", "y")
    cuts = [("x", "y"), (("y", "x"),), (None, hp.Cyclic("x", block=2))]
    for left, right in itertools.product(cuts, cuts):
        product = hp.distribute(a, hp.Layout(mesh, *left)) @ hp.distribute(b, hp.Layout(mesh, *right))
        assert_matches(product, a @ b)


def test_rows_follow_the_left_and_columns_the_right(world):
    mesh = world.mesh("x")
    rows, columns = hp.Layout(mesh, "x"), hp.Layout(mesh, None, "x")
    a = numbered((14, 14))
    by_rows, by_columns = hp.distribute(a, rows), hp.distribute(a, columns)
    before = world.bytes_received
    products = by_rows @ a, a @ by_columns, by_rows @ a[0]
    assert world.bytes_received == before
    if world.size > 1:
        assert [product.layout for product in products] == [rows, columns, rows]


def test_a_tall_matrix_stays_where_it_is(world):
    whole = numbered((7000, 8)) % 11
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x"))
    before = world.bytes_received
    assert_matches(t.T @ t, whole.T @ whole)
    assert world.bytes_received - before <= world.size * 8 * 8 * whole.itemsize


def test_in_place_and_dot(world):
    whole = numbered((5, 5)).astype("f4")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), None, "x"))
    assert_matches(np.dot(t, t[0]), whole @ whole[0])
    block = t.local
    t @= t
    assert t.local is block
    assert_matches(t, whole @ whole)


@pytest.mark.parametrize("cuts", list(itertools.product([("x",), (None, "x")], repeat=2)))
def test_no_rank_holds_a_whole_operand(world, cuts, monkeypatch):
    monkeypatch.setattr(matmul, "PANEL_BYTES", 1)
    monkeypatch.setattr(matmul, "_NARROWEST_PANEL", 32)
    a, b = (hp.full((420, 420), 1.0, hp.Layout(world.mesh("x"), *cut)) for cut in cuts)
    a @ b  # so that imports and plans aren't counted
    tracemalloc.start()
    product = a @ b
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - product.local.nbytes < a.nbytes / 3
    assert (product.local == 420).all()


def test_bad_input_raises_on_every_rank(world):
    t = hp.zeros((6, 4), hp.Layout(world.mesh("x"), "x"))
    for other in (t, 2.0):
        with pytest.raises(hp.ArgumentError, match=r"shapes \(6, 4\) and"):
            t @ other
    with pytest.raises(hp.UnsupportedError, match="not stacks"):
        t[None] @ t.T
    with pytest.raises(hp.ArgumentError, match="out= has shape"):
        t @= t.T
