"""The decoder, on good envelopes and on damaged ones."""

import json
import random
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hpcparallel as hp
from hpcparallel.comm.messaging import wire

LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(),
    st.binary(),
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3, max_itemsize=64), arrays.array_shapes(min_dims=0, min_side=0)
    ),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=5,
)
WORDS = st.sampled_from(
    ["array", "scalar", "bytes", "dict", "list", "tuple", "int", "float", "<f4", "O", "cpu"]
)
JUNK = st.recursive(
    st.none() | st.integers() | st.floats() | WORDS, lambda inner: st.lists(inner, max_size=5)
)
SAMPLE = {"a": np.arange(5.0), "b": (1, "x", np.float32(2))}


def decode(data):
    envelope = wire.unseal(bytearray(data))
    return wire.assemble(envelope.header.tree, iter(envelope.tensors))


def sealed_with(header, body=b""):
    """An envelope whose checksum is right, whatever its header says."""
    return wire.seal(wire.Packet(header.encode(), [], 0)) + body


def exactly(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list | dict):
        return type(value), [exactly(item) for item in (value.items() if type(value) is dict else value)]
    return repr(value)


@settings(max_examples=60)
@given(VALUES)
def test_a_value_comes_back_with_its_types_and_bits(value):
    assert exactly(decode(wire.seal(wire.pack(value)))) == exactly(value)


def test_every_cut_and_every_changed_header_byte_is_noticed():
    packet = wire.pack(SAMPLE)
    data = wire.seal(packet)
    for at in range(len(data)):
        with pytest.raises(hp.MessageError):
            decode(data[:at])
    for at in range(len(data) - packet.nbytes):
        with pytest.raises(hp.MessageError):
            decode(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


@given(st.binary())
def test_noise_is_refused(data):
    with pytest.raises(hp.MessageError):
        decode(data)


@given(JUNK, st.lists(st.tuples(WORDS, WORDS | JUNK, st.lists(st.integers(-1, 2)) | JUNK, st.just(0), WORDS)))
def test_any_header_gives_a_proper_value_or_our_error(tree, tensors):
    for body in (b"", bytes(16)):
        try:
            value = decode(sealed_with(json.dumps([tree, tensors]), body))
        except hp.MessageError:
            continue
        assert exactly(decode(wire.seal(wire.pack(value)))) == exactly(value)


@pytest.mark.parametrize(
    "header",
    [
        json.dumps([["array"], [["array", "<f8", [2**40], 0, "cpu"]]]),
        json.dumps([["array"], [["array", "<f8", [2**62, 2**62], 0, "cpu"]]]),
        json.dumps([["array"], [["array", "O", [0], 0, "cpu"]]]),
        "[" + '["list",' * 33 + "null" + "]" * 33 + ",[]]",
        "[" * 100_000,
        json.dumps([["array"], [["array", "b," * 100_000, [0], 0, "cpu"]]]),
    ],
    ids=["huge", "impossible", "objects", "too deep", "far too deep", "many fields"],
)
def test_a_header_past_a_limit_allocates_nothing_large(header):
    tracemalloc.start()
    try:
        with pytest.raises(hp.MessageError, match="damaged"):
            decode(sealed_with(header))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("tree", "tensor"),
    [
        (["array"], ["array", "<M8[s/0]", [2]]),
        (["array"], ["array", "<M8[0s]", [2]]),
        (["array"], ["array", "<a8", [2]]),
        (["array"], ["array", "<c16", [0, 2**62]]),
        (["array"], ["array", {"names": ["a"], "formats": ["<f8"], "titles": [[]]}, [2]]),
        (["array"], ["bytes", "|u1", [16]]),
        (["scalar"], ["scalar", "<f8", [2]]),
        (["scalar"], ["scalar", "<U4", []]),
        (["dict", ["array"], None], ["array", "<f8", [2]]),
        (["dict", ["tuple", ["scalar"]], None], ["scalar", "|V16", []]),
    ],
)
def test_what_no_sender_writes_is_refused(tree, tensor):
    body = b"" if 0 in tensor[2] else b"\xff" * 16
    with pytest.raises(hp.MessageError, match="makes no sense"):
        decode(sealed_with(json.dumps([tree, [[*tensor, 0, "cpu"]]]), body))


@pytest.mark.filterwarnings("error")
def test_a_header_with_words_swapped_gives_a_value_or_our_error():
    rng, outcomes = random.Random(0), set()
    fields = [("a", "f4", (2,)), (("title", "b"), [("c", "M8[3s]")])]
    packet = wire.pack([SAMPLE, {(np.int8(1), 2.5): [None, True, 1j, b"ab"]}, np.zeros((0, 3), fields)])
    words = re.findall(r'\["\w+"\]|"[^"]*"|\w+|\S', packet.header.decode())
    others = [word for word in words if word not in "[]{},:"] + ["[]", "{}", "-1", "1e999", str(2**62)]
    for _ in range(3000):
        changed = [rng.choice(others) if word in others and rng.random() < 0.02 else word for word in words]
        try:
            value = decode(sealed_with("".join(changed), b"\xff" * packet.nbytes))
        except hp.MessageError:
            outcomes.add("refused")
        else:
            assert exactly(decode(wire.seal(wire.pack(value)))) == exactly(value)
            outcomes.add("taken")
    assert outcomes == {"refused", "taken"}


def test_nesting_is_allowed_up_to_the_limit():
    value = 1
    for _ in range(32):
        value = [value]
    assert decode(wire.seal(wire.pack(value))) == value
    with pytest.raises(hp.MessageError, match="nested 32 deep"):
        wire.pack([value])
