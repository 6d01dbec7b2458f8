"""Seeded ways to spoil a parser's input."""

import contextlib
import copy
import resource

ODD_VALUES = (
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    2**63,
    10**30,
    0.5,
    float("nan"),
    "",
    "x",
    "\0",
    [],
    [[]],
    [-1],
    {},
)
ODD_TEXTS = (
    *b"[]{}(),:'\"*.-=#\\\n\0\xff09",
    b"()",
    b"[]",
    b"None",
    b"True",
    b"9" * 30,
    b"9" * 5000,
    b"[" * 5000,
)


def spoilt_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other, odd = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice(ODD_TEXTS)
        odd = bytes([odd]) if isinstance(odd, int) else odd
        data[at : at + rng.choice((0, 1, 1, 4, 20))] = rng.choice((b"", odd, odd, data[other : other + 9]))
    return bytes(data)


def spoilt_tree(rng, tree):
    """JSON values, with one of them replaced or removed."""
    places, tree = [], copy.deepcopy([tree])

    def visit(node):
        for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
            places.append((node, key))
            visit(node[key])

    visit(tree)
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if node is not tree and rng.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(other[other_key] if rng.random() < 0.2 else rng.choice(ODD_VALUES))
    return tree[0]


@contextlib.contextmanager
def within_a_gibibyte():
    """Of address space, beyond what the process has."""
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
