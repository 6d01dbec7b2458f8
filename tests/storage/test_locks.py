"""File locks on network file systems, which are imitated on a local disk."""

import fcntl
import os
import shutil
import subprocess

import pytest
from jobs import script_on, succeeded

from hpcparallel.storage.filesystem import atomic, locks, mounts

# HDF5 takes its locks in C, where Python's mocks don't reach.
NO_LOCKS_IN_C = "#include <errno.h>\nint flock(int fd, int how) { errno = 524; return -1; }\n"


@pytest.fixture
def like_gpfs(monkeypatch):
    """Imitate GPFS with each job on its own node, where flock excludes nobody."""
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


@pytest.mark.usefixtures("like_gpfs")
def test_a_live_draft_is_spared_where_flock_holds_only_within_a_node(tmp_path):
    live = atomic.AtomicFile(str(tmp_path / "a.h5"))
    atomic._open_files.clear()  # as if it were another job's
    os.close(os.open(live.path, os.O_WRONLY))  # which would drop a lock that belongs to the process
    atomic.remove_partial_files(str(tmp_path))
    assert os.path.exists(live.path)
    locks.close(live.fd)
    atomic.remove_partial_files(str(tmp_path))
    assert not os.path.exists(live.path)


def test_jobs_of_the_first_release_and_of_this_one_keep_each_other_out(tmp_path):
    with open(tmp_path / "lock", "w") as old:
        fcntl.flock(old, fcntl.LOCK_EX)
        assert locks.is_free(old.name) is False
        fcntl.flock(old, fcntl.LOCK_UN)
        fd = locks.open_to_lock(old.name)
        assert locks.try_lock(fd)
        with pytest.raises(BlockingIOError):
            fcntl.flock(old, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locks.close(fd)


def test_a_path_is_on_the_deepest_mount_above_it(tmp_path, monkeypatch):
    (table := tmp_path / "mounts").write_text(
        "/dev/sda / ext4 rw 0 0\nmds:/fs /my\\040scratch lustre rw,localflock 0 0\nnas:/ /my nfs nolock 0 0\n"
    )
    monkeypatch.setattr(mounts, "_MOUNTS", str(table))
    assert mounts.mount_of("/my scratch/run") == ("lustre", ["rw", "localflock"])
    assert mounts.mount_of("/mystery") == ("ext4", ["rw"])


def test_a_forked_child_keeps_no_lock_and_discards_no_file(tmp_path):
    script = """
        from hpcparallel.storage.filesystem import locks
        saving = hp.save("a.h5", {"u": np.arange(9)}, wait=False)
        locks.try_lock(fd := locks.open_to_lock("lock", os.O_CREAT))
        (hears, tells), (hears_back, tells_back) = os.pipe(), os.pipe()
        if not (child := os.fork()):
            os.write(tells_back, b".")
            os.read(hears, 1)
            del saving
            os._exit(0)
        os.read(hears_back, 1)
        locks.close(fd)
        is_free = locks.is_free("lock")
        os.write(tells, b".")
        os.waitpid(child, 0)
        saving.wait()
        assert is_free and hp.load("a.h5").sum() == 36
    """
    assert "not written" not in succeeded(script_on(1, script, cwd=tmp_path)).stderr


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_everything_works_where_flock_fails_as_on_cray_dvs(tmp_path):
    shim = tmp_path / "dvs.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim], input=NO_LOCKS_IN_C.encode(), check=True
    )
    script = """
        hp.save("a.h5", {"u": np.arange(9)})
        hp.reshard("a.h5", "b.h5", progress=False)
        for made in (lambda _: {"u": hp.load("b.h5")}, lambda _: 1 / 0):
            pipe = hp.Pipeline("work", quiet=True)
            pipe.stage(made, name="read")
            assert pipe.run()["u"].sum() == 36
    """
    job = succeeded(script_on(2, script, cwd=tmp_path, env={"LD_PRELOAD": shim}))
    assert "has no locks" in job.stderr
