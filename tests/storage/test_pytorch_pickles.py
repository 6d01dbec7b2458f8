"""A pickle runs no code, whatever it names, and a damaged one is refused within bounds on memory and time."""

import argparse
import os
import pickle
import struct
import time
import warnings
import zipfile

import pytest
from jobs import only_exhaustive
from memory_use import within_a_gibibyte
from mutations import mutated_bytes
from random_tensors import quietly, seeded
from torch_checkpoints import read_all, save_alone

import hpcparallel as hp
from hpcparallel.cli import main


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def write_archive(path, pickled, **members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"data.pkl": pickled, **members}.items():
            archive.writestr(f"a/{name}", data)
    return path


def test_no_pickle_runs_code(torch, tmp_path, capsys):
    state = {"w": torch.ones(2), "hook": MakesAFolder(tmp_path / "made")}
    torch.save(state, tmp_path / "zip.pt")
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(state["hook"]))
    for name in ("item", "metadata"):
        save_alone(tmp_path / name, state)
    (tmp_path / "metadata/.metadata").write_bytes(pickle.dumps(state["hook"]))
    for name in ("zip.pt", "legacy.pt", "plain.pt", "item", "metadata"):
        with pytest.raises(hp.UnsupportedError, match=r"uses 'posix.mkdir', .* allow-list.\n.*state_dict"):
            hp.reshard(tmp_path / name, tmp_path / "out.safetensors")
        assert main(["inspect", str(tmp_path / name)]) == main(["verify", str(tmp_path / name)]) == 1
        assert main(["verify", f"{tmp_path / name}:weight"]) == 1
    assert not (tmp_path / "made").exists()


def test_the_pickle_of_a_chunk_runs_no_code(torch, tmp_path, monkeypatch, capsys):
    save = torch.save
    monkeypatch.setattr(torch, "save", lambda _, file: save(MakesAFolder(tmp_path / "made"), file))
    save_alone(tmp_path / "in", {"w": torch.ones(2)})
    with pytest.raises(hp.CorruptionError, match=r"chunk \[0:2\] of 'w' .* uses 'posix.mkdir'"):
        hp.reshard(tmp_path / "in", tmp_path / "out.safetensors")
    assert (main(["verify", str(tmp_path / "in")]), main(["inspect", str(tmp_path / "in")])) == (1, 0)
    assert capsys.readouterr().out.count("posix.mkdir") == 2
    assert os.listdir(tmp_path) == ["in"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch: argparse.Namespace(), "'argparse.Namespace'"),
        (lambda torch: torch.nn.Linear(1, 1), "'torch.nn.modules.linear.Linear'.*\n.*state_dict"),
        (lambda torch: torch.eye(2).to_sparse(), "sparse_tensor.*\n.*to_dense"),
        (
            lambda torch: torch._utils._rebuild_qtensor,
            "qtensor.*\n.*dequantize",
        ),
        (lambda torch: torch.empty(2, device="meta"), "meta device"),
        (lambda torch: torch.empty(2, dtype=torch.float4_e2m1fn_x2), "float4_e2m1fn_x2.*\n.*torch.uint8"),
        (lambda torch: torch.ones(2).untyped_storage(), "has a bare storage"),
        (lambda torch: {torch.ones(1): 1}, "a tensor as a key"),
    ],
)
def test_other_values_are_refused_by_name(torch, tmp_path, make, message):
    with warnings.catch_warnings(action="ignore"):
        torch.save({"value": make(torch)}, tmp_path / "a.pt")
    with pytest.raises(hp.UnsupportedError, match=message):
        read_all(tmp_path / "a.pt")


def test_text_from_a_pickle_stays_text(torch, tmp_path, capsys):
    torch.save({"\x1b[2J": torch.ones(1), "note": "\x1b[2J"}, tmp_path / "a.pt")
    write_archive(tmp_path / "b.pt", b"c\x1b[2J\nname\n.")
    assert [main(["inspect", str(tmp_path / name)]) for name in ("a.pt", "b.pt")] == [0, 1]
    printed = "".join(capsys.readouterr())
    assert (printed.count("\\x1b[2J"), printed.count("\x1b")) == (3, 0)


DOUBLED = b"K\x01" + b"q\x00h\x00\x86" * 60  # 2**60 numbers, in tuples that each hold the last one twice
LONG_TEXT = b"X" + struct.pack("<I", 1 << 20) + b"a" * (1 << 20)
MALFORMED = {
    "long_bytes": (b"\x8e" + struct.pack("<Q", 1 << 40), "ends too soon"),
    "long_bytearray": (b"\x96" + struct.pack("<Q", 1 << 40), "ends too soon"),
    "long_frame": (b"\x95" + struct.pack("<Q", 1 << 40), "ends too soon"),
    "cycle": (b"]q\x00h\x00a.", "contains itself"),
    "deep_key": (b"})" + b"\x85" * 200_000 + b"Ns.", "nested over 64 deep"),
    "repeated_text": (b"(" + LONG_TEXT + b"q\x00" + b"h\x00" * 9999 + b"t.", "steps"),
    "memo": (b"}r\xff\xff\xff\x7f.", "memo jumps"),
    "extension": (b"\x82\x01.", "opcode 0x82"),
    "call_of_a_number": (b"K\x01)R.", "malformed call"),
    "large": (b"N" * (33 << 20), "over 33,554,432 bytes"),
}
SLOW_TO_REFUSE = {
    "doubled": (DOUBLED + b".", "steps"),
    "doubled_key": (b"}" + DOUBLED + b"Ns.", "steps"),
    "doubled_member": (b"\x8f(" + DOUBLED + b"\x90.", "steps"),
    "many_sets": (b"\x8f" * 20_000_000, "steps"),
}


@pytest.mark.parametrize("case", [*MALFORMED, *map(only_exhaustive, SLOW_TO_REFUSE)])
def test_a_malformed_pickle_is_refused_within_bounds(tmp_path, case):
    pickled, message = (MALFORMED | SLOW_TO_REFUSE)[case]
    path, start = write_archive(tmp_path / "a.pt", pickled), time.process_time()
    with within_a_gibibyte(), pytest.raises(hp.CorruptionError, match=message):
        read_all(path)
    assert time.process_time() - start < 20


def test_a_tensor_stays_within_its_storage(torch, tmp_path):
    torch.save(torch.ones(4)[1:], tmp_path / "a.pt")
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        write_archive(tmp_path / "b.pt", archive.read("a/data.pkl"), **{"data/0": bytes(15)})
        write_archive(tmp_path / "c.pt", archive.read("a/data.pkl"), byteorder="big")
    with pytest.raises(hp.CorruptionError, match="needs 16 bytes, but its storage has 15"):
        read_all(tmp_path / "b.pt")
    with pytest.raises(hp.UnsupportedError, match="big-endian"):
        read_all(tmp_path / "c.pt")


@pytest.mark.parametrize("file", ["zip.pt", "legacy.pt", "in/.metadata", "in/__0_0.distcp"])
def test_random_damage_raises_only_our_errors(torch, tmp_path, exhaustive, file):
    state = {"w": torch.ones(2, 3).T, "groups": [{"lr": 0.5, "betas": (1, 2)}], "b": b"ab"}
    torch.save(state, tmp_path / "zip.pt")
    torch.save(state, tmp_path / "legacy.pt", _use_new_zipfile_serialization=False)
    save_alone(tmp_path / "in", state)
    data, refusals = (tmp_path / file).read_bytes(), 0
    with within_a_gibibyte(), quietly():
        for rng in seeded(cases := 1500 if exhaustive else 150):
            (tmp_path / file).write_bytes(mutated_bytes(rng, data))
            try:
                read_all(tmp_path / file.partition("/")[0])
            except hp.Error as error:
                assert not isinstance(error, MemoryError)  # noqa: PT017
                refusals += 1
    assert cases / 4 < refusals < cases
