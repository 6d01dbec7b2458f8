"""The compiled copying loop, and the NumPy one that stands in for it."""

import random
import shutil
import sysconfig

import numpy as np
import pytest

from hpcparallel.device import host
from hpcparallel.device.memory import Strided

WIDTHS = [*range(1, 18), 31, 32, 33, 48, 63, 64, 65, 496, 511, 512, 513, 1000, 4096]


def compiled():
    if not shutil.which(sysconfig.get_config_var("CC").split()[0]):
        pytest.skip("no C compiler")
    assert host.copy_runs is not host.copy_runs_with_numpy, "Build the extension: pip install -e ."
    return host.copy_runs


def scattered(rng, shape, width):
    """Return a buffer's length, and an offset and strides for runs that don't overlap."""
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


@pytest.mark.parametrize("rows", [1, 5])
def test_streamed_rows_may_meet_anywhere_in_a_cache_line(rows):
    copy_runs, source = compiled(), np.random.default_rng(0).integers(1, 255, (rows, 600), "u1")
    for width in range(512, 577):
        for start in range(64):
            target = np.zeros(start + rows * width + 64, "u1")
            copy_runs(target, start, None, source, 0, (600,), (rows,), width, True)
            assert target.tobytes() == bytes(start) + source[:, :width].tobytes() + bytes(64)


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("past_cache", [True, False])
def test_a_table_makes_all_its_copies(is_compiled, past_cache):
    copy_table = compiled() and host.copy_table if is_compiled else host.copy_table_with_numpy
    source = np.random.default_rng(0).integers(0, 255, (7, 40, 3000), "u1")
    target, expected = np.zeros((2, *source.shape), "u1")
    pairs = []
    for row, width in enumerate([1, 12, 16, 64, 65, 2999]):
        expected[row + 1, ::2, :width] = source[row, :-21:-1, 1 : width + 1]
        theirs = Strided(row * 120_000 + 39 * 3000, (20,), (-3000,), width)
        pairs.append((theirs, Strided(row * 120_000, (20,), (6000,), width)))
    copy_table(target, 120_000, source, 1, host.table_of(pairs), past_cache)
    np.testing.assert_array_equal(target, expected)


def test_a_table_that_reaches_outside_or_is_cut_short_copies_nothing():
    assert compiled()
    source, target = np.ones(64, "u1"), np.zeros(16, "u1")
    fitting, outside = ([Strided(0, (count,), (4,), 4)] * 2 for count in (2, 5))
    for table in (host.table_of([fitting, outside]), host.table_of([fitting] * 2)[:-8]):
        with pytest.raises(ValueError, match=r"outside its buffer|malformed"):
            host.copy_table(target, 0, source, 0, table, False)
    assert not target.any()


@pytest.mark.parametrize(
    ("offset", "strides", "shape"),
    [(-1, (4,), (2,)), (1, (4,), (4,)), (0, (-4,), (2,)), (0, None, (5,)), (0, (2**62,), (5,))],
)
def test_the_compiled_loop_stays_inside_its_buffers(offset, strides, shape):
    small, large = (np.zeros(16, "u1"), offset, strides), (np.zeros(64, "u1"), 0, None)
    for ends in ((*small, *large), (*large, *small)):
        with pytest.raises(ValueError, match="outside its buffer"):
            compiled()(*ends, shape, 4, False)
