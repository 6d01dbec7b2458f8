"""Whatever goes wrong, on whichever rank, all ranks raise and the previous file stays whole."""

import errno
import os
import resource
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from files import on_first, without_privileges

import hpcparallel as hp
from hpcparallel.comm import propagate_errors
from hpcparallel.storage import checksums
from hpcparallel.storage.filesystem import atomic, locks

pytestmark = pytest.mark.mpi

OLD = np.arange(5)


@pytest.fixture
def path(world, shared_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1024)
    hp.save(shared_path / "a.h5", {"u": OLD})
    yield shared_path / "a.h5"
    assert on_first(world, lambda: os.listdir(shared_path)) == ["a.h5"]
    with h5py.File(shared_path / "a.h5") as file:
        np.testing.assert_array_equal(file["u"], OLD)


@pytest.fixture
def tensor(world):
    """A tensor that doesn't compress, so that every rank has pages of its own to write."""
    whole = np.random.default_rng(0).random((84, 512))
    return hp.distribute(whole, hp.Layout(world.mesh("x"), None, "x"))


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def save_and_wait(*arguments, **options):
    if pending := hp.save(*arguments, **options):
        pending.wait()


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"wait": False}])
@pytest.mark.parametrize(("call", "rank"), [("pwrite", 0), ("pwrite", -1), ("fsync", -1), ("replace", 0)])
def test_a_full_disk_on_one_rank(world, path, tensor, monkeypatch, call, rank, options):
    with monkeypatch.context() as patch:
        if world.rank == rank % world.size:
            patch.setattr(os, call, failing(errno.ENOSPC))
        with pytest.raises(hp.StorageError, match=r"Can't write .*a\.h5: No space left") as raised:
            save_and_wait(path, {"u": tensor}, **options)
    assert raised.value.errno == errno.ENOSPC


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_real_limit_on_the_size_of_files(path, tensor, compression):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(hp.StorageError, match="File too large"):
            hp.save(path, {"u": tensor}, compression=compression)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_read_only_folder(world, tensor):
    with tempfile.TemporaryDirectory() as own:
        os.chmod(own, 0o555)
        folder = Path(world.comm.bcast(own))
        with without_privileges(), pytest.raises(PermissionError, match=r"a\.h5: Permission denied"):
            hp.save(folder / "a.h5", {"u": tensor})


def test_paths_that_cannot_be_files(shared_path, tensor):
    with pytest.raises(FileNotFoundError, match="absent"):
        hp.save(shared_path / "absent" / "a.h5", {"u": tensor})
    with pytest.raises(IsADirectoryError):
        hp.save(shared_path, {"u": tensor})
    with pytest.raises(hp.StorageError, match="not a regular file"):
        hp.save(os.devnull, {"u": tensor})


def test_opening_fails_on_one_rank(world, path, monkeypatch):
    with monkeypatch.context() as patch:
        if world.rank == world.size - 1:
            patch.setattr(h5py, "File", failing(errno.ENOLCK))
        with pytest.raises(hp.StorageError, match=r"a\.h5: No locks available.\n.*HDF5_USE_FILE_LOCKING"):
            hp.load(path, "u")


@pytest.mark.parametrize(("on_all", "writes_after"), [(True, 0), (False, 0), (False, 1)])
def test_an_error_inside_create_reaches_all_and_keeps_the_old_file(world, path, tensor, on_all, writes_after):
    own, fails = ZeroDivisionError(), on_all or world.rank == world.size - 1

    def write_and_fail():
        with (
            propagate_errors(world.context, "a step"),
            hp.create(path, "u", tensor.shape, tensor.dtype) as file,
        ):
            file.write(tensor)
            if fails:
                raise own
            for _ in range(writes_after):
                file.write(tensor)

    with pytest.raises(ZeroDivisionError) as raised:
        write_and_fail()
    assert (raised.value is own) == fails
    world.barrier()


def test_a_save_clears_what_a_killed_one_left_but_not_a_live_one(world, path):
    def leave_drafts():
        live, dead = atomic.AtomicFile(str(path)), atomic.AtomicFile(str(path))
        atomic._open_files.clear()  # as if they were other processes'
        locks.close(dead.fd)
        return live

    live = leave_drafts() if world.rank == 0 else None
    hp.save(path, {"u": OLD})
    if live:
        assert sorted(os.listdir(path.parent)) == [os.path.basename(live.path), "a.h5"]
        locks.close(live.fd)
    hp.save(path, {"u": OLD})


@pytest.mark.parametrize("kind", ["pipeline", "series"])
def test_every_new_folder_is_named_durably_in_its_parent(world, shared_path, monkeypatch, kind):
    synced, fsync, folder = [], os.fsync, shared_path / "runs" / "first" / kind

    def record(fd):
        synced.append(os.fstat(fd).st_ino)
        fsync(fd)

    monkeypatch.setattr(os, "fsync", record)
    if kind == "series":
        hp.Series(folder).write(0, {"u": OLD})
    else:
        pipe = hp.Pipeline(folder, quiet=True)
        pipe.stage(lambda state: {"u": OLD}, name="start")
        pipe.run()
    assert {path.stat().st_ino for path in folder.parents[:3]} <= set(world.comm.allreduce(synced))
