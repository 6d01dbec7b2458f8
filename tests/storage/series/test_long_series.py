"""With many frames, a write does no more work, and a read opens only what it needs."""

import contextlib
import os
import re
import resource
import shutil
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pytest
from files import assert_holds, on_first

import hpcparallel as hp
from hpcparallel.storage.formats.series import catalog

pytestmark = pytest.mark.mpi

U = np.arange(1.0, 7).reshape(2, 3)


def traffic():
    """Return the bytes that this process has read and written, which includes HDF5's."""
    return Counter(
        {key: int(n) for key, n in re.findall(r"(.char): (\d+)", Path("/proc/self/io").read_text())}
    )


def work_of(action):
    work, listdir = Counter(), os.listdir

    def counting(call, key, amount=lambda path: 1):
        def wrapper(*arguments, **options):
            work[key] += amount(arguments[0])
            return call(*arguments, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in ("listdir", "scandir"):
            patch.setattr(os, name, counting(getattr(os, name), "entries", lambda path: len(listdir(path))))
        for owner, name in [(os, "open"), (os, "stat"), (h5py.h5f, "open")]:
            patch.setattr(owner, name, counting(getattr(owner, name), f"{owner.__name__}.{name}"))
        before = traffic()
        action()
        return work + (traffic() - before)


@contextlib.contextmanager
def room_for_files(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def lengthen(folder, start, stop):
    """Add copies of the first frame, which is much quicker than writing them."""
    frames = [catalog.CatalogRow(index, index, f"frames/{index:06}.h5") for index in range(start, stop)]
    for frame in frames:
        os.link(folder / "frames" / "000000.h5", folder / frame.file)
    catalog.apply(folder / "series.h5", catalog.CatalogEdit(start, frames, stop, {}, "0" * 16))


def test_the_work_does_not_grow(world, shared_path):
    def write(index, time=None):
        hp.Series(shared_path).write(index, {"u": U}, time=time)

    def works(start):
        write(start)
        write(start + 1)
        steps = [lambda: write(start + 2), lambda: write(1), lambda: write(1, time=start + 0.5)]
        return [work_of(step) for step in steps]

    early = works(0)
    on_first(world, lambda: lengthen(shared_path, 3, 5000))
    for first, last in zip(early, works(5000), strict=True):
        # HDF5 keeps links in blocks that grow up to 64 KiB, and each of the catalog's two copies has one.
        for key in ("rchar", "wchar"):
            assert last.pop(key, 0) - first.pop(key, 0) < 140_000 < os.path.getsize(shared_path / "series.h5")
        assert last == first
    assert work_of(lambda: hp.load(shared_path, "u", region=7))["h5py.h5f.open"] <= 2  # with the catalog


def test_more_frames_than_a_process_may_open(world, shared_path):
    hp.Series(shared_path).write(0, {"u": U})

    def add_distinct_files():
        # HDF5 opens a file only once, whatever its names.
        lengthen(shared_path, 1, 100)
        for path in (shared_path / "frames").iterdir():
            os.replace(shutil.copy(path, shared_path / "copy"), path)

    on_first(world, add_distinct_files)
    with room_for_files(30):
        assert_holds(hp.load(shared_path, "u"), np.stack([U] * 100))
        with h5py.File(shared_path / "series.h5") as file:
            np.testing.assert_array_equal(file["#time"], np.arange(100))
            for start in range(0, 100, 25):
                np.testing.assert_array_equal(file["u"][start : start + 25], [U] * 25)
            # HDF5 keeps all of a read's frames open. When it runs out of descriptors, it must not give zeros.
            if h5py.version.hdf5_version_tuple >= (2,):
                with pytest.raises(OSError, match="read data"):
                    file["u"][...]
            else:
                assert np.isnan(file["u"][...][-1]).all()
