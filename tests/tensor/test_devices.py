import fake_acl
import numpy as np
import pytest
import scipy.fft
from owner_map import numbered

import hpcparallel as hp
from hpcparallel.device import blocks

pytestmark = pytest.mark.mpi

COMPUTATIONS = [
    lambda t: np.where(t > 9, np.exp(-t), np.arange(6.0)).astype("f4"),
    lambda t: t.clip(2, 20) * t.T.real,
    lambda t: t.sum(axis=0),
    lambda t: t.var(),
    lambda t: t.argmax(axis=0),
    lambda t: t.argmin(),
    lambda t: np.linalg.norm(t, axis=1),
    lambda t: np.vdot(t, t),
    lambda t: np.histogram(t, 5)[0],
    lambda t: t @ t,
    lambda t: t[::-2, 1],
    lambda t: np.concatenate([t, t]),
]


def test_ascend_moves_data_but_refuses_to_compute(world):
    whole = numbered((6, 6)).astype("f8")
    with fake_acl.installed():
        t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x")).to("ascend")
        for compute in [*COMPUTATIONS, hp.fft.fftn, lambda t: t.map(np.abs)]:
            with pytest.raises(hp.DeviceError, match="can't compute on Ascend"):
                compute(t)
        np.testing.assert_array_equal(np.roll(t.copy(), 2, 0).gather(), np.roll(whole, 2, 0))
        padded = t.with_halo(1, boundary=("wrap", "constant"), cval=-1).padded.to_host()
        if len(rows := t.coords(0)):
            expected = np.pad(
                whole.take(range(rows[0] - 1, rows[-1] + 2), 0, mode="wrap"),
                [(0, 0), (1, 1)],
                constant_values=-1,
            )
            np.testing.assert_array_equal(padded, expected)
        del t


def test_cuda_computes_as_the_host_does(world):
    try:
        blocks.resolve("cuda")
    except hp.DeviceError:
        pytest.skip("no GPU")
    whole = numbered((6, 6)).astype("f8")
    t = hp.distribute(whole, hp.Layout(world.mesh("x"), "x")).to("cuda")
    pairs = [(compute(t), compute(whole)) for compute in COMPUTATIONS]
    for result, expected in [*pairs, (hp.fft.rfftn(t), scipy.fft.rfftn(whole))]:
        is_sharded = isinstance(result, hp.ShardedTensor)
        assert not is_sharded or result.device == t.device
        np.testing.assert_allclose(result.gather() if is_sharded else result, expected, 1e-6, 1e-9)
