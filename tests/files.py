"""Helpers for the tests that read and write files."""

import contextlib
import os

import numpy as np

NOBODY = 65534


def on_first(world, action):
    """Call a function on rank 0 only, and return its result on every rank."""
    world.comm.Barrier()
    return world.comm.bcast(action() if world.rank == 0 else None)


def assert_same_bits(found, expected):
    """Compare two arrays bit for bit, except for the padding of structured dtypes."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for name in expected.dtype.names or ():
        assert_same_bits(found[name], expected[name])
    if not expected.dtype.names:
        assert found.tobytes() == expected.tobytes()


def assert_holds(tensor, whole):
    assert (tensor.shape, tensor.dtype) == (whole.shape, whole.dtype)
    if tensor.is_member:
        assert_same_bits(np.asarray(tensor.local), whole[(*tensor.index, ...)])


def random_region(rng, shape):
    def entry(extent):
        ends = [rng.choice((None, rng.randint(-extent, extent))) for _ in range(2)]
        return (
            rng.randrange(-extent, extent) if rng.random() < 0.2 else slice(*ends, rng.choice((1, 1, 3, -2)))
        )

    entries = tuple(map(entry, shape))
    return rng.choice((entries, entries, entries[:1], (..., entries[-1])))


def flip_byte(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


@contextlib.contextmanager
def without_privileges():
    """Run as an ordinary user. CI may run as root, which ignores file permissions."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)
