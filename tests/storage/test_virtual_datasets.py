"""Where HDF5 would fill in for a source that is gone, loading names that source."""

import os

import h5py
import numpy as np
import pytest
from files import assert_holds, on_first
from owner_map import numbered

import hpcparallel as hp
from hpcparallel.cli import main

pytestmark = pytest.mark.mpi

WHOLE = numbered((12, 5)).astype("f4")


def write(path, values, name="part"):
    with h5py.File(path, "a") as file:
        file[name] = values


def join(path, sources, name="u", picks=(...,) * 3):
    layout = h5py.VirtualLayout(WHOLE.shape, "f4")
    for at, (source, pick) in enumerate(zip(sources, picks, strict=True)):
        layout[4 * at : 4 * at + 4] = h5py.VirtualSource(source, "part", (4, 5))[pick]
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout)


@pytest.fixture(params=[..., np.s_[0:4, 0:5]], ids=["whole", "sliced"])
def joined(world, shared_path, request):
    """A virtual dataset whose sources are its own file, a relative path, and a stale absolute path."""

    def make():
        for name, part in zip(("all.h5", "b%.h5", "c.h5"), np.split(WHOLE, 3), strict=True):
            write(shared_path / name, part)
        join(shared_path / "all.h5", [".", "b%%.h5", "/moved/away/c.h5"], picks=[request.param] * 3)

    on_first(world, make)
    return shared_path / "all.h5"


def replace(path, values=None, name="part"):
    path.unlink()
    write(path, values, name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (os.unlink, "/moved/away/c.h5 is missing"),
        (lambda path: os.truncate(path, 100), "c.h5 doesn't open"),
        (lambda path: replace(path, WHOLE[8:], "renamed"), "c.h5 has no dataset 'part'"),
        (lambda path: replace(path, WHOLE[8:10]), r"c.h5 has shape \(2, 5\)"),
    ],
)
def test_a_spoilt_source_is_named_unless_the_region_avoids_it(world, joined, spoil, message):
    assert_holds(hp.load(joined, "u"), WHOLE)
    on_first(world, lambda: spoil(joined.with_name("c.h5")))
    with pytest.raises(hp.StorageError, match=f"dataset 'u' .*its source .*{message}"):
        hp.load(joined, "u")
    assert_holds(hp.load(joined, "u", region=np.s_[:8]), WHOLE[:8])
    assert hp.info(joined, "u").shape == WHOLE.shape


def test_the_commands_see_it(world, joined, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    on_first(world, joined.with_name("c.h5").unlink)
    main(["inspect", str(joined)])
    assert "c.h5 is missing" in capsys.readouterr().out
    assert main(["verify", str(joined)]) == 1
    with pytest.raises(hp.StorageError, match=r"c\.h5 is missing"):
        hp.reshard(joined, joined.with_name("out.safetensors"), progress=False)


def test_the_source_of_a_source(world, joined):
    def nest():
        layout = h5py.VirtualLayout(WHOLE.shape, "f4")
        layout[...] = h5py.VirtualSource("all.h5", "u", WHOLE.shape)
        with h5py.File(outer, "w") as file:
            file.create_virtual_dataset("u", layout)

    outer = joined.with_name("outer.h5")
    on_first(world, nest)
    assert_holds(hp.load(outer), WHOLE)
    on_first(world, joined.with_name("b%.h5").unlink)
    with pytest.raises(hp.StorageError, match=r"b%\.h5 is missing"):
        hp.load(outer)
    on_first(world, lambda: outer.replace(joined))
    with pytest.raises(hp.StorageError, match="in a circle"):
        hp.load(joined)


def test_a_source_under_hdf5s_prefix(world, joined, monkeypatch):
    on_first(world, lambda: os.renames(joined.with_name("c.h5"), joined.parent / "elsewhere/c.h5"))
    monkeypatch.setenv("HDF5_VDS_PREFIX", f"/nowhere:{joined.parent}/elsewhere")
    assert_holds(hp.load(joined, "u"), WHOLE)


def test_sources_that_grow(world, shared_path):
    def make():
        layout, end = h5py.VirtualLayout((12, 5), "f4", maxshape=(None, 5)), h5py.h5s.UNLIMITED
        for at in (0, 1):
            with h5py.File(shared_path / f"{at}.h5", "w") as file:
                file.create_dataset("part", data=WHOLE[at::2], maxshape=(None, 5))
            spaces = [h5py.h5s.create_simple((12, 5), (end, 5)) for _ in range(2)]
            spaces[0].select_hyperslab((at, 0), (end, 1), (2, 1), (1, 5))
            spaces[1].select_hyperslab((0, 0), (end, 1), (1, 1), (1, 5))
            layout.dcpl.set_virtual(spaces[0], f"{at}.h5".encode(), b"part", spaces[1])
        with h5py.File(shared_path / "all.h5", "w") as file:
            file.create_virtual_dataset("u", layout)

    on_first(world, make)
    assert_holds(hp.load(shared_path / "all.h5"), WHOLE)
    on_first(world, (shared_path / "0.h5").unlink)
    with pytest.raises(hp.StorageError, match=r"0\.h5 is missing"):
        hp.load(shared_path / "all.h5")
    assert_holds(hp.load(shared_path / "all.h5", region=np.s_[::-2]), WHOLE[::-2])


def test_a_source_that_has_gained_rows(world, joined):
    on_first(world, lambda: replace(joined.with_name("c.h5"), np.concatenate([WHOLE[8:], WHOLE])))
    assert_holds(hp.load(joined, "u", region=np.s_[7:, :4]), WHOLE[7:, :4])


def test_raw_data_in_a_file_that_is_cut_short(world, shared_path):
    def make():
        with h5py.File(shared_path / "a.h5", "w") as file:
            file.create_dataset("u", data=WHOLE, external=[(raw, 8, h5py.h5f.UNLIMITED)])

    raw = shared_path / "a.raw"
    on_first(world, make)
    assert_holds(hp.load(shared_path / "a.h5"), WHOLE)
    on_first(world, lambda: os.truncate(raw, 247))
    with pytest.raises(hp.StorageError, match=r"a\.raw has fewer than the 248 bytes"):
        hp.load(shared_path / "a.h5")
    assert_holds(hp.load(shared_path / "a.h5", region=np.s_[:11]), WHOLE[:11])
