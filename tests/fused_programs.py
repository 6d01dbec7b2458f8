"""Seeded programs of slices and elementwise operations, and an interpreter for kernels."""

import ctypes
import functools
import math
import operator
import random
import types

import numpy as np

from hpcparallel.fusion.kernels.text import DTYPES


class RandomProgram:
    """A program whose choices depend only on its seed, so that it is the same on arrays and on tensors.

    A slice is copied for NumPy, since that of a tensor is a copy. The program writes its arguments, and
    returns its variables and its reductions.
    """

    def __init__(self, seed, statements=6):
        self.seed, self.statements = seed, statements

    def __call__(self, *tensors):
        self.rng, self.values, totals = random.Random(self.seed), list(tensors), []
        rng, values = self.rng, self.values
        for _ in range(self.statements):
            target = rng.choice(values)
            index, shape = self.part_of(target.shape)
            match rng.choice(["name", "name", "set", "set", "add", "add all", "out", "mask", "usual", "sum"]):
                case "name":
                    values.append(self.expression(rng.choice([shape, target.shape]), 2))
                case "set":
                    target[index] = self.operand(shape, 2)
                case "add":
                    target[index] += self.expression(shape, 1).astype(target.dtype)
                case "add all":
                    target -= self.expression(target.shape, 2).astype(target.dtype)
                case "out":
                    np.maximum(target, self.expression(target.shape, 1).astype(target.dtype), out=target)
                case "mask":
                    target[self.expression(target.shape, 1) > 1] = 3
                case "usual":
                    target[::2] = np.flip(target)[::2]
                case "sum":
                    axis = rng.choice([None, None, rng.randrange(len(shape))])
                    reduce = rng.choice([np.sum, np.min, np.max, np.mean, np.any])
                    totals.append(reduce(self.expression(shape, 2), axis=axis))
            if len(values) > len(tensors) and rng.random() < 0.3:
                del values[rng.randrange(len(tensors), len(values))]
        del self.values
        return values, totals

    def part_of(self, shape):
        """Return a basic index and the shape that it selects, which has a dimension."""
        rng, index = self.rng, []
        for extent in shape:
            start = rng.choice([0, 0, 1, rng.randrange(extent)]) % extent
            index.append(slice(start, max(start + 1, extent - rng.choice([0, 0, 1, 2]))))
        if len(shape) > 1 and rng.random() < 0.2:
            at = rng.randrange(len(shape))
            index[at] = rng.randrange(-shape[at], shape[at])
        return tuple(index), np.broadcast_to(0, shape)[tuple(index)].shape

    def operand(self, shape, depth):
        rng = self.rng
        if (kind := rng.random()) < 0.2:
            return rng.choice([2, 3, 0.5, np.float32(1.5), True])
        if kind < 0.4:
            shape = tuple(rng.choice([1, n]) for n in shape[rng.randrange(len(shape)) :])
        if kind < 0.25:
            return np.arange(math.prod(shape)).reshape(shape)
        return self.expression(shape, depth)

    def expression(self, shape, depth):
        rng = self.rng
        if not depth or rng.random() < 0.15:
            return self.view(shape)
        first = self.expression(shape, depth - 1)
        match rng.randrange(9):
            case 0:
                return np.roll(first, rng.randint(-3, 3), rng.randrange(len(shape)))
            case 1:
                return np.where(first > 0, self.operand(shape, depth - 1), first)
            case 2:
                return first.astype(rng.choice(["i8", "f4", "f8"]))
            case 3:
                return first % 7
        function = rng.choice([operator.add, operator.sub, operator.mul, np.minimum])
        return function(*rng.sample([first, self.operand(shape, depth - 1)], 2))

    def view(self, shape):
        """Return a part of some variable, with any of its dimensions dropped, and new ones added."""
        rng, long = self.rng, [n for n in shape if n > 1]
        while True:
            value, index = rng.choice(self.values), []
            if value.shape == shape and rng.random() < 0.4:
                return value * 1
            if value.ndim < len(long):
                continue
            kept = dict(zip(sorted(rng.sample(range(value.ndim), len(long))), long, strict=True))
            if any(value.shape[dim] < n for dim, n in kept.items()):
                continue
            for dim, extent in enumerate(value.shape):
                start = rng.randint(0, extent - kept.get(dim, 1))
                index.append(slice(start, start + kept[dim]) if dim in kept else start)
            for at in (at for at, n in enumerate(shape) if n == 1):
                places = [place for place, entry in enumerate(index) if not isinstance(entry, int)]
                index.insert(places[at - 1] + 1 if at else 0, None)
            part = value[tuple(index)]
            return part.copy() if isinstance(part, np.ndarray) else part


_FIVE_WORDS = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * 5)


class _Pointer:
    def __init__(self, address, kind):
        self.address, self.dtype = int(address), np.dtype(kind.dtype)

    def _element(self, at):
        size = self.dtype.itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(self.address + int(at) * size), self.dtype)

    def __getitem__(self, at):
        return self._element(at)[0]

    def __setitem__(self, at, value):
        self._element(at)[0] = value


class _Type:
    def __init__(self, dtype):
        self.dtype = dtype

    def __call__(self, value):
        return np.asarray(value).astype(self.dtype)[()]


@functools.cache
def _interpreted(text):
    names = {each.name: _Type(each) for each in DTYPES} | {"boolean": _Type(np.dtype(bool))}
    names |= {"pointer": _Pointer, "select": lambda condition, a, b: a if condition else b, "sqrt": np.sqrt}
    names["invoke"] = lambda function, *words: _FIVE_WORDS(int(function))(*map(int, words))
    exec(text, names)
    callback = _FIVE_WORDS(np.errstate(all="ignore")(names["kernel"]))
    return types.SimpleNamespace(callback=callback, address=ctypes.cast(callback, ctypes.c_void_p).value)


def interpret_kernels(monkeypatch):
    """Run the kernels' text in Python, which for tiny tensors is far quicker than compiling it."""
    monkeypatch.setattr(
        "hpcparallel.fusion.kernels.compiler.kernel_for", lambda text: _interpreted(text).address
    )
