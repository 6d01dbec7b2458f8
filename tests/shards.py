"""Shards cut from a whole array by the tests' own description of a layout."""

import ml_dtypes
import numpy as np

DTYPES = ["?", "u1", ">i2", "f4", "c16", "M8[s]", "S3", ml_dtypes.bfloat16, [("a", "u1"), ("b", "f8", 2)]]


def scrambled(rng, block):
    """Return the same values in another memory order."""
    if not block.ndim:
        return np.array(block)
    order = rng.sample(range(block.ndim), block.ndim)
    steps = [rng.choice((1, 1, 2, -1)) for _ in order]
    room = np.zeros(
        [block.shape[dim] * abs(step) for dim, step in zip(order, steps, strict=True)], block.dtype
    )
    view = room[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = block
    return view


def shard(whole, described, rank):
    return np.asarray(whole[described.index(rank)], whole.dtype) if rank in described.ranks else None


def assert_holds(tensor, whole, described):
    rank = tensor.group.rank
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    if rank in described.ranks:
        np.testing.assert_array_equal(tensor.local, shard(whole, described, rank), strict=True)
    else:
        assert tensor.local.size == 0
