"""Seeded damage to good input: the text of layouts, JSON, headers, and bytes."""

import copy
import re

LAYOUTS = [
    "x=4",
    "x=2,y=4:x,-,y",
    "x=2,y=4:y+x",
    "x=5@9,0-1,7-6:x",
    "x=4@4-7:-,x",
    "x=2:x/sizes=7+5",
    "x=2:x/weights=3+0.5/align=8",
    "x=2,y=4:x/cyclic=2,y/cyclic=3",
    "x=2:x/segments=8+2+2/align=2",
    "x=2,y=4,z=3:x,z:partial=y",
    "boxes/0=:4/1=4:,:2/5=4:,2:",
]
NUMBERS = [0, 1, 2, 3, 7, 12, -1, 1000, 1001, 10**5, 10**8, 10**12, 2**31, 2**63 - 1, 2**63, 10**20, 10**400]
_WORDS = [
    *"=,:+/@-xy ",
    "partial=",
    "boxes/",
    "/cyclic",
    "/align=",
    "1e308",
    "nan",
    "1_0",
    "\u0663",
    "\x1b",
    "\0",
]
_VALUES = [
    None,
    True,
    0.5,
    float("inf"),
    float("nan"),
    "\0",
    [-1],
    "",
    "x",
    "cyclic",
    [],
    {},
    [[]],
    ["x", "x"],
    {"range": [-1, 10**18]},
]
_TOKENS = (
    *b"[]{}(),:'\"*.-=#\\\n\0\xff09",
    b"()",
    b"[]",
    b"None",
    b"True",
    b"9" * 30,
    b"9" * 5000,
    b"[" * 5000,
)


def mutated_text(rng, text):
    for _ in range(rng.choice((1, 1, 2, 3))):
        at, length = rng.randrange(len(text) + 1), rng.randrange(6)
        numbers = list(re.finditer(r"\d+", text))
        if numbers and rng.random() < 0.7:
            number = rng.choice(numbers)
            text = f"{text[: number.start()]}{rng.choice(NUMBERS)}{text[number.end() :]}"
        else:
            new = rng.choice(["", rng.choice(_WORDS), text[at : at + length] * rng.choice((2, 70, 5000))])
            text = text[:at] + new + text[at + length :]
    return text


def mutated_json(rng, value):
    """Return JSON data with one value removed, or replaced by an odd value or by another from the data."""
    places, root = [], copy.deepcopy([value])

    def visit(node):
        for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
            places.append((node, key))
            visit(node[key])

    visit(root)
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    odd = rng.choice(NUMBERS if rng.random() < (0.6 if type(node[key]) is int else 0.3) else _VALUES)
    if node is not root and rng.random() < 0.2:
        del node[key]
    else:
        node[key] = copy.deepcopy(other[other_key] if rng.random() < 0.2 else odd)
    return root[0]


def mutated_source(rng, data):
    """Return the bytes of JSON, TOML or a Python literal, with random tokens spliced in."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other, odd = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1), rng.choice(_TOKENS)
        odd = bytes([odd]) if isinstance(odd, int) else odd
        data[at : at + rng.choice((0, 1, 1, 4, 20))] = rng.choice((b"", odd, odd, data[other : other + 9]))
    return bytes(data)


def mutated_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, length = rng.randrange(len(data) + 1), rng.choice((1, 1, 1, 2, 9))
        new = rng.choice(
            [rng.randbytes(length), b"\xff" * length, bytes(length), data[at : at + length] * 3, b""]
        )
        data[at : len(data) if rng.random() < 0.05 else at + length] = new
    return bytes(data)
