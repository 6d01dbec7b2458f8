"""Runs a line of NumPy code on random arrays, and then on tensors in random layouts, and compares.

A line may use these names. Capitals stay arrays half of the time.

a, b, B   one random shape and dtype, with ties       n, N   that shape, floats with NaN
k, K      a mask of that shape                        axis   one of its dimensions
m, M      matrices of one shape                       axes   None, a dimension or several
v, w, W   vectors of one length                       i, I   a vector of indices into dimension `axis`
s         a sorted vector of floats                   pick   chooses one of its arguments
"""

import ast
import random
import sys
import zlib

import numpy as np
import pytest
from random_tensors import assert_matches, quietly, random_values, spread

import hpcparallel as hp
from hpcparallel.tensor.primitives import operands, tiles

DTYPES = ("?", "u1", "i2", "i8", "f4", "f8", "f8", "c16")


def lines(text):
    return pytest.mark.parametrize("line", [line.strip() for line in text.strip().splitlines()])


def _arrays(rng, dtypes):
    def extent():
        return rng.choice([0, 1, 2, 3, 4, 5, 5, 7, 7, 11, 11, 23])

    shape, dtype = tuple(extent() for _ in range(rng.choice([1, 1, 2, 2, 3]))), rng.choice(dtypes)
    matrix, length, axis = (extent(), extent()), extent() * rng.choice([1, 9]), rng.randrange(len(shape))
    made = {name: random_values(rng, shape, dtype) for name in "abB"}
    made |= {name: random_values(rng, shape, "?") for name in "kK"}
    made |= {name: random_values(rng, matrix, dtype) for name in "mM"}
    made |= {name: random_values(rng, (length,), dtype, 20) for name in "vwW"}
    draw, count = np.random.default_rng(rng.getrandbits(32)), extent() * bool(shape[axis])
    for name in "nN":
        made[name] = random_values(rng, shape, rng.choice(["f4", "f8"]), 30) / 4
        made[name][draw.random(shape) < rng.choice([0, 0.1, 0.6])] = np.nan
    made |= {name: draw.integers(-shape[axis], max(1, shape[axis]), count) for name in "iI"}
    made["s"] = np.sort(random_values(rng, (length,), "f8", 20)) / 2
    some = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    return made, {"axis": axis - rng.choice([0, len(shape)]), "axes": rng.choice([None, axis, some])}


def run_line(line, names, seed):
    """Return the value of the line's last statement."""
    *statements, last = ast.parse(line).body
    choices = random.Random(seed)
    names = {"np": np, "pick": lambda *options: choices.choice(options), **names}
    with quietly():
        exec(compile(ast.Module(statements, []), line, "exec"), names)
        return eval(compile(ast.Expression(last.value), line, "eval"), names)


def compare(found, expected, inputs, roundings=50):
    if isinstance(expected, list | tuple):
        assert type(found) is type(expected)
        for pair in zip(found, expected, strict=True):
            compare(*pair, inputs, roundings)
    elif hasattr(expected, "dtype"):
        is_inexact = expected.dtype.kind in "fc"
        assert_matches(found, expected, roundings * float(np.finfo(expected.dtype).eps) if is_inexact else 0)
        for t in inputs if isinstance(found, hp.ShardedTensor) else ():
            assert found is t or not np.shares_memory(found.local, t.local)
    else:
        np.testing.assert_equal(found, expected)


def assert_like_numpy(line, world, monkeypatch, dtypes=DTYPES, extra=None):
    """Compare values, shapes and dtypes. Where NumPy refuses, we must too, and the group must stay usable."""
    used = {node.id for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Name)}
    wanted = 60 if "--slow" in sys.argv else 2 if world.size > 3 or "--exhaustive" not in sys.argv else 5
    small, tile = operands.SMALL_BYTES, tiles.TILE_ELEMENTS
    for attempt in range(50 * wanted):
        print("seed", seed := zlib.crc32(f"{line} {world.size} {attempt}".encode()))
        rng = random.Random(seed)
        # Small tensors take a shortcut, which would hide the paths that large ones take.
        monkeypatch.setattr(operands, "SMALL_BYTES", rng.choice([0, 0, 0, small]))
        monkeypatch.setattr(tiles, "TILE_ELEMENTS", (1, 6, 40, tile)[seed % 4])
        arrays, plain = _arrays(rng, dtypes)
        arrays = {
            name: array for name, array in (arrays | (extra(rng) if extra else {})).items() if name in used
        }
        given = {
            n: x.copy() if n.isupper() and rng.random() < 0.5 else spread(rng, x, world)
            for n, x in arrays.items()
        }
        print(plain, {name: (x.shape, x.dtype, getattr(x, "layout", None)) for name, x in given.items()})
        try:
            expected = run_line(line, arrays | plain, seed)
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            print("NumPy raised", repr(error))
            if all(array.size for array in arrays.values()):  # It refuses some empty input for no reason.
                with pytest.raises((ValueError, TypeError, IndexError, ZeroDivisionError)):
                    run_line(line, given | plain, seed)
            continue
        tensors = [x for x in given.values() if isinstance(x, hp.ShardedTensor)]
        compare(run_line(line, given | plain, seed), expected, tensors)
        for name, array in arrays.items():  # Only the same writes may have reached the inputs.
            compare(given[name], array, [])
        if not (wanted := wanted - 1):
            return
    pytest.fail("NumPy refused nearly every input.")
