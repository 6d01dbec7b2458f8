"""Every way of reading the stream gives the words of NumPy's Philox."""

import numpy as np
import pytest

from hpcparallel.random import distributions, philox

KEY = (0xFEDCBA9876543210, 0xF123456789ABCDEF)


def numpys_words(position, count):
    bits = np.random.Philox(key=np.array(KEY, np.uint64))
    return bits.advance(position // 4).random_raw(position % 4 + count)[position % 4 :]


@pytest.mark.parametrize("position", [0, 7, 4 * 2**64 - 1001, 2**100 + 2])
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize(("length", "stride"), [(1, 1), (1, 3), (1, 101), (3, 400), (500, 9000)])
def test_words_at_any_positions(position, width, length, stride):
    indices = 5 + np.flatnonzero(np.arange(50_000) % stride < length)
    expected = numpys_words(position, 50_005 * width).reshape(-1, width)[indices]
    reader = philox.WordReader(KEY, position, width)
    np.testing.assert_array_equal(reader.at(indices), expected, strict=True)
    np.testing.assert_array_equal(reader._scattered(indices), expected, strict=True)


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 2**64, "u8"), (-(2**63), 2**63, "i8"), (1, 2**64, "u8"), (-5, 3 << 61, "i8"), (-128, 128, "i1")],
)
def test_integers_scale_all_128_bits(low, high, dtype):
    upper, lower = np.append(numpys_words(0, 400).reshape(2, -1), np.uint64([[0, 2**64 - 1]] * 2), axis=1)
    made = distributions.integers(low, high, dtype, False)
    found = made.formula(upper, lower, *map(np.atleast_1d, made.parameters)).astype(dtype)
    pairs = zip(upper.tolist(), lower.tolist(), strict=True)
    assert found.tolist() == [low + ((a << 64 | b) * (high - low) >> 128) for a, b in pairs]


def test_the_extreme_words_give_finite_values():
    words = np.array([0, 1, 2**64 - 2, 2**64 - 1], np.uint64)
    assert distributions.random("f4").formula(words).astype("f4").max() < 1
    assert np.isfinite(distributions.standard_exponential("f8", "inv").formula(words)).all()
    normals = distributions.standard_normal("f8").formula(words)
    np.testing.assert_allclose(normals, [-9.155, 9.155, 0, 0], atol=1e-3)
