"""The words of NumPy's Philox generator, at any positions in its stream."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..dtypes import Array
from ..errors import ArgumentError

_NAME = "hpcparallel.Philox"
_MASK, _HALF = 2**64 - 1, np.uint64(2**32 - 1)
_MULTIPLIERS = np.array([[0xD2E7470EE14C6C93], [0xCA5A826395121157]], np.uint64)
_KEY_STEPS = np.array([[0x9E3779B97F4A7C15], [0xBB67AE8584CAA73B]], np.uint64)

# What a seek and a block of four words from `_blocks` cost, in words from NumPy's compiled generator.
_SEEK_COST, _BLOCK_COST = 1000, 40
_BLOCKS_AT_ONCE = 4096


class BitGenerator:
    """A position in a stream of 64-bit words, which are those of `numpy.random.Philox` for the same seed."""

    def __init__(self, key: Array) -> None:
        self._key, self._position = tuple(key.tolist()), 0

    @property
    def state(self) -> dict[str, Any]:
        """The key and the position, as plain values. Assign it on all ranks to go on from there."""
        return {"bit_generator": _NAME, "key": list(self._key), "position": self._position}

    @state.setter
    def state(self, state: Mapping[str, Any]) -> None:
        match state:
            case {"bit_generator": str(name), "key": [int(a), int(b)], "position": int(position)} if (
                name == _NAME and 0 <= a <= _MASK and 0 <= b <= _MASK and 0 <= position < 2**128
            ):
                self._key, self._position = (a, b), position
            case _:
                raise ArgumentError(
                    f"{reprlib.repr(state)} is not the state of a generator of hp.random.\n"
                    "Assign what its bit_generator.state gave. NumPy's own states don't fit."
                )


class WordReader:
    """Reads the stream from a position on, as values of `width` words each."""

    def __init__(self, key: tuple[int, ...], position: int, width: int) -> None:
        self._position, self._width = position, width
        self._philox = np.random.Philox(0)
        self._inner = {"counter": [0] * 4, "key": key}
        self._state: Any = {**self._philox.state, "state": self._inner}

    def at(self, indices: Array) -> Array:
        """Return a row of words for each of the ascending `indices`, by the cheapest of three ways."""
        first, count, width = int(indices[0]), len(indices), self._width
        if (span := int(indices[-1]) - first + 1) == count:
            return self._run(first, count)
        starts = np.flatnonzero(np.diff(indices, prepend=first - 2) != 1)
        by_seeking = len(starts) * _SEEK_COST + count * width
        by_blocks = (len(starts) + (count * width - len(starts)) // 4) * _BLOCK_COST + 20 * _SEEK_COST
        if span * width <= min(by_seeking, by_blocks):
            return self._run(first, span).take(indices - first, axis=0)
        if by_seeking <= by_blocks:
            runs = zip(indices[starts].tolist(), np.diff(starts, append=count).tolist(), strict=True)
            return np.concatenate([self._run(*run) for run in runs])
        return self._scattered(indices)

    def _run(self, index: int, count: int) -> Array:
        block, skipped = divmod(self._position + index * self._width, 4)
        self._inner["counter"] = [block & _MASK, block >> 64, 0, 0]
        self._philox.state = self._state
        return self._philox.random_raw(skipped + count * self._width)[skipped:].reshape(count, -1)

    def _scattered(self, indices: Array) -> Array:
        block, skipped = divmod(self._position, 4)
        steps = np.arange(skipped, skipped + self._width, dtype=np.uint64)
        places = (indices.astype(np.uint64)[:, None] * self._width + steps).ravel()
        numbers = places >> 2
        is_new = np.concatenate([[True], numbers[1:] != numbers[:-1]])
        numbers, key = numbers[is_new], np.array(self._inner["key"], np.uint64)[:, None]
        # NumPy steps its counter before it makes a block.
        parts = (numbers[at : at + _BLOCKS_AT_ONCE] for at in range(0, len(numbers), _BLOCKS_AT_ONCE))
        words = np.concatenate([_blocks(key, block + 1, part) for part in parts])
        picked: Array = words.take(4 * (np.cumsum(is_new) - 1) + (places & 3).view(np.int64))
        return picked.reshape(-1, self._width)


def _blocks(key: Array, base: int, offsets: Array) -> Array:
    """Return the four words of Philox4x64-10 for each counter `base + offsets`."""
    even, odd = np.zeros((2, 2, len(offsets)), np.uint64)
    even[0] = offsets + np.uint64(base & _MASK)
    odd[0] = (even[0] < offsets) + np.uint64(base >> 64)
    for _ in range(10):
        odd ^= high_product(even, _MULTIPLIERS)[::-1]
        odd ^= key
        even *= _MULTIPLIERS
        even, odd, key = odd, even[::-1], key + _KEY_STEPS
    return np.stack([even[0], odd[0], even[1], odd[1]], axis=1)


def high_product(a: Array, b: Array) -> Array:
    """Return the upper 64 bits of the products of uint64 values. `b` broadcasts to `a`."""
    low, high, b_low, b_high = a & _HALF, a >> 32, b & _HALF, b >> 32
    middle = low * b_low
    middle >>= 32
    middle += high * b_low
    low *= b_high
    low += middle & _HALF
    low >>= 32
    middle >>= 32
    high *= b_high
    high += middle
    high += low
    return high
