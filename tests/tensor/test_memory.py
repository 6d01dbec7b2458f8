"""A rank holds a few of its shards, and nothing that grows with a dimension, the whole tensor or the job."""

import numpy as np
import pytest
from jobs import only_exhaustive
from memory_use import peak_bytes
from random_tensors import assert_matches

import hpcparallel as hp
from hpcparallel.tensor import creation

pytestmark = pytest.mark.mpi

CUTS = {
    "blocks": lambda n: "x",
    "cyclic": lambda n: hp.Cyclic("x", block=2),
    "segments": lambda n: hp.Segments("x", [n // 3, n - n // 3]),
}
SHARD = 3_000_001


def assigned(t, values):
    t[1:] = values[1:]
    return t


# Each call comes with its memory limit, counted in shards and including its result.
CALLS = {
    "argmax": (0, lambda t, a, wide: t.argmax()),
    "argmin along": (0, lambda t, a, wide: t.argmin(0, keepdims=True)),
    "bincount": (1, lambda t, a, wide: np.bincount(t)),
    "norm": (8, lambda t, a, wide: np.linalg.norm(t)),
    "add": (2, lambda t, a, wide: t + a),
    "vdot": (1, lambda t, a, wide: np.vdot(t, a)),
    "assign": (0, lambda t, a, wide: assigned(t, a[::-1])),
    "assign and cast": (3, lambda t, a, wide: assigned(t, wide)),
    "map": (3, lambda t, a, wide: t + a if t is a else t.map(np.add, a)),
    "full": (3, lambda t, a, wide: wide.astype("u1") if t is a else hp.full(t.shape, wide, t.layout, "u1")),
}


@pytest.mark.parametrize("cut", ["cyclic", only_exhaustive("blocks"), only_exhaustive("segments")])
@pytest.mark.parametrize("name", CALLS)
def test_no_index_is_spelled_out(world, name, cut):
    whole = np.random.default_rng(0).integers(1, 200, world.size * SHARD, "u1")
    whole[-5], whole[-9] = 255, 0
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), CUTS[cut](whole.size)))
    shards, call = CALLS[name]
    wide = whole.astype("u2") // 2
    call(t.copy(), whole, wide)  # the first call may import modules
    result, peak = peak_bytes(lambda: call(t, whole, wide))
    assert peak < (shards + 0.2) * SHARD
    expected = call(whole, whole, wide)
    if isinstance(result, np.ndarray):
        np.testing.assert_array_equal(result, expected)
    else:
        assert_matches(result, expected)


def test_an_array_is_never_converted_whole(world):
    """Rank 0's shard has only a few of the array's elements."""
    whole = np.broadcast_to(np.uint8(7), (SHARD,))
    cut = hp.Blocks("x", weights=[1] + [SHARD // 3] * (world.size - 1))
    t = hp.zeros(SHARD, hp.Layout(world.mesh("x"), cut))
    for call in (
        lambda: assigned(t, whole)[1:2],
        lambda: np.concatenate([t, whole]),
        lambda: hp.full(SHARD, whole, t.layout, float),
    ):
        result, peak = peak_bytes(call)
        assert result[-1] == 7
        assert peak < 5 * t.local.nbytes + SHARD // 4


def test_from_local_gathers_no_shapes_for_blocks_that_follow_the_layout(world, monkeypatch):
    monkeypatch.delattr(creation, "allgather_json")
    whole, layout = np.arange(77).reshape(11, 7), hp.Layout(world.mesh("x", "y"), "y")
    t = hp.from_local(whole[layout.index(whole.shape, world.rank)], layout)
    assert t.layout == layout
    assert_matches(t, whole)
