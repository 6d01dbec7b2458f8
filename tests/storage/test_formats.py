"""A new format needs only its own classes and a place in the registry."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from files import assert_holds

import hpcparallel as hp
from hpcparallel.cli import main
from hpcparallel.storage import formats
from hpcparallel.storage.filesystem.extents import Extent
from hpcparallel.storage.formats.base import FileFormat
from hpcparallel.storage.formats.reader import RawReader, TensorInfo
from hpcparallel.storage.formats.writer import TensorWriter

WHOLE = np.arange(1009, dtype="<f8")


class VectorWriter(TensorWriter):
    def __init__(self, context, path, contents, header_rank=0):
        super().__init__(context, path, contents, header_rank)
        self._data = Extent(0, contents.tensors[0].shape, 8)

    def _extent(self, name):
        return self._data

    def _lay_out(self, fd):
        os.ftruncate(fd, self._data.end)


class VectorFormat(FileFormat):
    """Doubles with no header, as np.tofile writes them."""

    name, suffixes, writer, has_names = "vector", (".f64",), VectorWriter, False

    def list_tensors(self, path):
        return ["vector"]

    def open(self, path, name, verify, context):
        shape = (os.path.getsize(path) // 8,)
        return RawReader(path, Extent(0, shape, 8), TensorInfo("vector", shape, WHOLE.dtype))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, VectorFormat()))


@pytest.mark.mpi
def test_save_create_and_load_take_a_registered_format(world, shared_path):
    cyclic = hp.Layout(world.mesh("x"), hp.Cyclic("x", block=7))
    hp.save(shared_path / "a.F64", hp.distribute(WHOLE, cyclic))
    assert np.array_equal(np.fromfile(shared_path / "a.F64"), WHOLE)
    assert_holds(hp.load(shared_path / "a.F64", cyclic, region=np.s_[::-3]), WHOLE[::-3])
    with hp.create(shared_path / "b.f64", "v", 1011, "<f8") as file:
        file.write(WHOLE, at=2)
    assert np.array_equal(np.fromfile(shared_path / "b.f64"), np.pad(WHOLE, (2, 0)))


def test_info_and_inspect_take_it(tmp_path, capsys):
    WHOLE.tofile(tmp_path / "a.f64")
    assert hp.info(tmp_path / "a.f64").shape == WHOLE.shape
    assert main(["inspect", str(tmp_path / "a.f64")]) == 0
    assert "(1009,)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("a.npy", ".npy"),
        ("A.SafeTensors", "safetensors"),
        ("a.nc", "HDF5"),
        ("a", "HDF5"),
    ],
)
def test_the_suffix_names_the_format(path, name):
    assert formats.format_of(path).name == name


def test_a_tensor_info_that_the_first_release_pickled_loads():
    info = TensorInfo("u", (3,), WHOLE.dtype)
    old = pickle.dumps(info, 0).replace(TensorInfo.__module__.encode(), b"hpcparallel.storage.stored")
    script = f"import pickle; assert pickle.loads({old!r}).shape == (3,)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
