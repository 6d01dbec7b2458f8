"""Seeded tensors in random layouts, and checks of results against NumPy's."""

import itertools
import random
import sys
import warnings
from contextlib import contextmanager

import numpy as np
from owner_map import random_layout

import hpcparallel as hp

DTYPES = ("?", "u1", "i2", ">i4", "i8", "f2", "f4", "f8", "c8", "c16")


def seeded(count):
    """Yield random generators that are the same on all ranks. A failure's output shows the last seed."""
    for seed in range(count):
        print("seed", seed)
        yield random.Random(seed)


def sampled(count):
    """Return a sample of `seeded`, smaller on more ranks since a case costs more. --slow takes all.

    Without --exhaustive, 2 ranks take only the half that 3 ranks leave.
    """
    if hp.world().size == 2 and {"--slow", "--exhaustive"}.isdisjoint(sys.argv):
        return itertools.islice(seeded(count), 0, None, 2)
    every = 1 if "--slow" in sys.argv else round(hp.world().size * 2 / 3)
    return itertools.islice(seeded(count), every - 1, None, every)


def random_values(rng, shape, dtype, most=5):
    """Return small whole numbers, so that sums and products are exact in any order, and ties are common."""
    draw, dtype = np.random.default_rng(rng.getrandbits(32)), np.dtype(dtype)
    values = draw.integers(0 if dtype.kind in "bu" else -most, most, shape, endpoint=True)
    if dtype.kind == "c":
        values = values + 1j * draw.integers(-most, most, shape, endpoint=True)
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype)


def spread(rng, whole, world, contiguous=False):
    """Return `whole` as a tensor in a random layout, which sometimes has a pending sum."""
    pending = whole.dtype in ("i8", "f8") and np.array_equal(whole, whole.round()) and rng.random() < 0.2
    described = random_layout(rng, whole.shape, world.size, pending, contiguous=contiguous)
    if world.rank not in described.ranks:
        return hp.from_local(None, described.layout, shape=whole.shape)
    block = np.array(whole[described.index(world.rank)], whole.dtype, order="CFC"[world.rank % 3])
    if pending:
        others = len(set(described.addends.values())) - 1
        block[...] = 1 if any(described.partial_coords(world.rank)) else block - others
    return hp.from_local(block, described.layout, shape=whole.shape)


def assert_matches(result, expected, tolerance=0):
    """Check a result's type, shape and dtype against NumPy's, and the values of every shard and replica."""
    if isinstance(result, hp.ShardedTensor):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert result.local.shape == result.layout.local_shape(result.shape, result.group.rank)
        found = result.gather() if result.layout.partial else result.local
        wanted = expected if result.layout.partial else np.asarray(expected)[result.index]
    else:
        assert type(result) is type(expected)
        found, wanted = result, expected
    if tolerance:
        scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * float(scale) + 1e-12, strict=True)
    else:
        np.testing.assert_array_equal(found, np.asarray(wanted, np.asarray(expected).dtype), strict=True)


def tolerance_of(dtype):
    return 30 * float(np.finfo(dtype).eps) if dtype.kind in "fc" else 0


@contextmanager
def quietly():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def without_communication(world):
    """Fail any call that communicates. Each such call first checks that its group is usable."""
    world.context.refusal = lambda: AssertionError("This call must not communicate.")
    try:
        yield
    finally:
        world.context.refusal = None
