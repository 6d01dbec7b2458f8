"""Damaged headers, manifests and rules are either still valid, or raise one of our errors."""

import contextlib
import json
import struct
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from memory_use import within_a_gibibyte
from mutations import mutated_json, mutated_source
from random_tensors import quietly, seeded

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.pipeline.decoding import check_values
from hpcparallel.pipeline.manifests import Manifest
from hpcparallel.storage.batching.tiles import whole_box
from hpcparallel.storage.formats import list_tensors, open_tensor
from hpcparallel.storage.resharding import mindspore_scheme, rules

CASES = 5000 if "--slow" in sys.argv else 300
STORED = Path(__file__).parent.parent / "stored"


@pytest.fixture(autouse=True)
def _bounded():
    with within_a_gibibyte(), quietly():
        yield


@contextlib.contextmanager
def counting(refusals):
    try:
        yield
    except hp.Error as error:
        assert not isinstance(error, MemoryError)  # noqa: PT017
        refusals.append(error)


def read_all(path):
    for name in list_tensors(str(path)):
        with open_tensor(str(path), name) as stored:
            stored.read(whole_box(stored.shape), np.empty(stored.info().nbytes, np.uint8))


def npy(header, version=1):
    return (
        b"\x93NUMPY"
        + struct.pack("<BxH" if version == 1 else "<BxI", version, len(header))
        + header
        + bytes(999)
    )


def test_npy_headers(tmp_path):
    path, refusals = tmp_path / "a.npy", []
    for rng in seeded(CASES):
        descr = rng.choice(("<f4", "|S3", [["a", "<i2", [2]], ["b", "<M8[s]"]]))
        fields = {"descr": descr, "fortran_order": rng.random() < 0.5, "shape": [3, 4]}
        fields = mutated_json(rng, fields) if (is_whole := rng.random() < 0.5) else fields
        text = (
            repr(fields)
            .translate(str.maketrans("[]", "()"))
            .replace("(('a", "[('a")
            .replace("s)'))", "s]')]")
        )
        data = npy(text.encode() if is_whole else mutated_source(rng, text.encode()), rng.randint(1, 3))
        path.write_bytes(data if rng.random() < 0.9 else mutated_source(rng, data[:12]) + data[12:])
        with counting(refusals):
            read_all(path)
    assert CASES / 2 < len(refusals) < CASES


def test_safetensors_headers(tmp_path):
    path, refusals = tmp_path / "a.safetensors", []
    header = {
        "__metadata__": {"format": "pt"},
        "none": {"dtype": "I8", "shape": [0, 2], "data_offsets": [0, 0]},
    }
    header["a"] = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    header["b"] = {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [24, 27]}
    for rng in seeded(CASES):
        texts = (
            json.dumps(mutated_json(rng, header)).encode(),
            mutated_source(rng, json.dumps(header).encode()),
        )
        text = rng.choice(texts)
        path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(27))
        with counting(refusals):
            read_all(path)
    assert CASES / 2 < len(refusals) < CASES


def test_our_attributes(tmp_path):
    path, refusals = tmp_path / "a.h5", []
    for rng in seeded(CASES // 3):
        path.write_bytes((STORED / "format1/plain.h5").read_bytes())
        with h5py.File(path, "r+") as file:
            attrs = rng.choice([file.attrs, *[file["fields/u"].attrs] * 5])
            name = rng.choice([name for name in attrs if name.startswith("hpcparallel_")])
            if isinstance(attrs[name], bytes) and rng.random() < 0.8:
                attrs[name] = np.bytes_(json.dumps(mutated_json(rng, json.loads(attrs[name]))))
            else:
                attrs[name] = rng.choice(
                    (0, -1, "x", [1.5], [-2, 3], [[5, 7]], [2**62] * 2, h5py.Empty("f4"))
                )
        with counting(refusals):
            read_all(path)
    assert CASES / 6 < len(refusals) < CASES / 3


def write_manifest(path, text):
    with h5py.File(path, "w") as file:
        file["#manifest"] = np.frombuffer(text, np.uint8)


def test_manifests(tmp_path):
    path, refusals = tmp_path / "checkpoint-000001.h5", []
    samples = [Manifest.read(str(each)).to_json() for each in sorted(STORED.glob("*/workdir/*2.h5"))]
    for rng in seeded(CASES):
        fields = rng.choice(samples)
        texts = (
            json.dumps(mutated_json(rng, fields)).encode(),
            mutated_source(rng, json.dumps(fields).encode()),
        )
        write_manifest(path, texts[rng.random() < 0.2])
        with counting(refusals):
            check_values(manifest := Manifest.read(str(path)), str(path))
            manifest.describe()
    assert CASES / 2 < len(refusals) < CASES


def test_rules(tmp_path):
    path, refusals = tmp_path / "rules.toml", []
    for rng in seeded(CASES):
        path.write_bytes(mutated_source(rng, Path(rng.choice(list(rules._SHIPPED.values()))).read_bytes()))
        with counting(refusals):
            rules.ShardingRules(str(path)).match("model.layers.3.mlp.up_proj.weight")
    assert CASES / 4 < len(refusals) < CASES


def test_strategies(tmp_path):
    path, refusals = tmp_path / "strategy.json", []
    item = {
        "dev_matrix": [4, 2],
        "tensor_map": [-1, 0],
        "opt_weight_shard_step": 2,
        "opt_weight_shard_size": 2,
    }
    uneven = {"dev_matrix": [2], "tensor_map": [[0], -1], "param_split_shape": [4, 5], "field": 0}
    for rng in seeded(CASES):
        path.write_text(json.dumps(mutated_json(rng, {"parallel_layout_item": {"0-w": item, "1-b": uneven}})))
        with counting(refusals):
            mindspore_scheme.MindSporeScheme(str(path))
    assert CASES / 2 < len(refusals) < CASES


@pytest.mark.parametrize(
    "data",
    [
        npy(b"{[]:1}"),
        npy(b"{'descr':(),'fortran_order':False,'shape':()}"),
        npy(b"{'descr':'u1','fortran_order':False,'shape':(0,%d)}" % 10**30),
        npy(b"{'descr':'u1','fortran_order':False,'shape':(%s)}" % (b"1," * 99)),
        npy(b"-" * 9000 + b"1"),
        b"\x93NUMPY\2\0\xff\xff\xff\xff",
    ],
    ids=range(6),
)
def test_npy_headers_that_numpy_does_not_expect(tmp_path, data):
    (tmp_path / "a.npy").write_bytes(data)
    with pytest.raises(hp.CorruptionError, match=r"a\.npy is not a \.npy file"):
        hp.info(tmp_path / "a.npy")


def test_a_header_of_countless_empty_lists(tmp_path):
    text = b'{"a":[' + b"[]," * 30_000_000 + b"[]]}"
    (tmp_path / "a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    with pytest.raises(hp.CorruptionError, match="over 5,000,000 commas"):
        hp.info(tmp_path / "a.safetensors")


@pytest.mark.parametrize("text", [b"{}", b"[]", b"", b'{"format": 1}', b"[" * 99_999, None], ids=range(6))
def test_inspect_names_a_manifest_that_is_none(tmp_path, capsys, monkeypatch, text):
    monkeypatch.setenv("COLUMNS", "400")
    write_manifest(path := tmp_path / "checkpoint-000001.h5", text or b"")
    if text is None:
        with h5py.File(path, "w") as file:
            file.create_dataset("#manifest", (1 << 40,), "u1", chunks=(1 << 20,))
    main(["inspect", str(tmp_path)])
    assert f"The manifest of {path} is damaged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = " + "[" * 5000 + "]" * 5000, "nested far deeper"),
        ("a" + '.b."c d"' * 50_000 + " = 1", "nested far deeper"),
        ("a = " + "9" * 5000, "not valid TOML"),
        ("#" * 2**20 + "\n", "over 1,048,576 bytes"),
        ("[[rule]]\nnames = [" + '"a",' * 200_000 + "]", "10,000 names"),
    ],
    ids=range(5),
)
def test_rules_past_their_limits(tmp_path, text, message):
    (tmp_path / "rules.toml").write_text(text)
    with pytest.raises(hp.ArgumentError, match=message):
        rules.ShardingRules(str(tmp_path / "rules.toml"))


def test_a_name_with_many_stars_is_matched_without_trying_every_way(tmp_path):
    (tmp_path / "rules.toml").write_text(f'[[rule]]\nnames = "{"*a" * 30}*.{{layer}}.*b"')
    read = rules.ShardingRules(str(tmp_path / "rules.toml"))
    assert read.match("a" * 90 + ".7.") is None
    assert read.match("a" * 90 + ".7.8.b")[1] == 7


def test_an_endless_file_is_not_read_to_its_end():
    with pytest.raises(hp.ArgumentError, match="can't be the file meant"):
        rules.ShardingRules("/dev/zero")
