"""The compiled copying loop, and the NumPy one that stands in for it."""

import random
import shutil
import sysconfig

import numpy as np
import pytest

from hpcparallel.device import host

WIDTHS = [*range(1, 18), 31, 32, 33, 48, 63, 64, 65, 496, 511, 512, 513, 1000, 4096]


def compiled():
    if not shutil.which(sysconfig.get_config_var("CC").split()[0]):
        pytest.skip("no C compiler")
    assert host.copy_runs is not host.copy_runs_with_numpy, "Build the extension: pip install -e ."
    return host.copy_runs


def scattered(rng, shape, width):
    """A buffer's length, and an offset and strides for runs in it that don't overlap."""
    start = rng.choice([0, 16, rng.randrange(64)])
    if rng.random() < 0.4:
        return start + width * int(np.prod(shape)) + 64, start, None
    strides, length = [0] * len(shape), width
    for dim in rng.sample(range(len(shape)), len(shape)):
        step = length + rng.choice([0, 0, 16, rng.randrange(40)])
        strides[dim], length = step * rng.choice([1, 1, -1]), step * shape[dim]
        start += max(0, -strides[dim]) * (shape[dim] - 1)
    return length + start + 64, start, tuple(strides)


def addresses(offset, strides, shape, width):
    if strides is None:
        return offset + np.arange(width * int(np.prod(shape)))
    return offset + np.dot((*strides, 1), np.indices((*shape, width)).reshape(len(shape) + 1, -1))


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("past_cache", [True, False])
def test_runs_land_where_indexing_puts_them_and_nowhere_else(is_compiled, past_cache):
    copy_runs, rng = compiled() if is_compiled else host.copy_runs_with_numpy, random.Random(0)
    for width in WIDTHS * 12:
        shape = (*(rng.randint(1, 3) for _ in range(2)), rng.choice([1, 2, 37, 20011 // width]))[
            rng.randrange(4) :
        ]
        (room, *to), (length, *origin) = scattered(rng, shape, width), scattered(rng, shape, width)
        source, target = np.frombuffer(rng.randbytes(length), "u1"), np.zeros(room, "u1")
        expected, read = target.copy(), addresses(*origin, shape, width)
        expected[addresses(*to, shape, width)] = source[read]
        assert copy_runs(target, *to, source, *origin, shape, width, past_cache) == len(read)
        np.testing.assert_array_equal(target, expected)


@pytest.mark.parametrize(
    ("offset", "strides", "shape"),
    [(-1, (4,), (2,)), (1, (4,), (4,)), (0, (-4,), (2,)), (0, None, (5,)), (0, (2**62,), (5,))],
)
def test_the_compiled_loop_stays_inside_its_buffers(offset, strides, shape):
    small, large = (np.zeros(16, "u1"), offset, strides), (np.zeros(64, "u1"), 0, None)
    for ends in ((*small, *large), (*large, *small)):
        with pytest.raises(ValueError, match="outside its buffer"):
            compiled()(*ends, shape, 4, False)
