"""A window gets the values of a full sort, with the compiled split and without it."""

import numpy as np
import pytest

from hpcparallel.device import pivoting

KINDS = [
    lambda x: x,
    lambda x: np.where(x < 900, 7, x),
    np.sort,
    lambda x: np.where(np.arange(len(x)) % 128, x, 0),  # The sample misleads.
    lambda x: np.where(x % 3, x, np.nan if x.dtype.kind == "f" else 1),
]


@pytest.mark.parametrize("is_compiled", [True, False])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i8", "u8", "i4", "u4", "i2", ">f8"])
def test_a_window_is_sorted_and_the_rest_is_on_its_side(dtype, is_compiled, monkeypatch):
    if not is_compiled:
        monkeypatch.setattr(pivoting, "_split", None)
    values = np.random.default_rng(0).integers(-1000, 1000, 40_000).astype(dtype)
    for kind in KINDS:
        for start, stop in ((0, 9), (19_000, 21_000), (30_000, 30_001), (39_990, 40_000)):
            block = kind(values).astype(dtype)
            expected = np.sort(block)
            pivoting.sort_window(block, start, stop)
            block[:start].sort()
            block[stop:].sort()
            np.testing.assert_array_equal(block, expected)
