"""`doctor --path`, on a local disk and on imitations of file systems that go wrong."""

import fcntl
import os

import pytest
from files import on_first

from hpcparallel.cli import main
from hpcparallel.storage.filesystem import mounts, pages

pytestmark = pytest.mark.mpi


@pytest.fixture
def doctor(world, shared_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    monkeypatch.setattr("hpcparallel.cli.diagnosis.trial", lambda _: [])

    def run(mount="ext4 rw", path=shared_path):
        kind, options = mount.split()
        monkeypatch.setattr(mounts, "mount_of", lambda _: (kind, options.split(",")))
        status = main(["doctor", "--path", str(path)])
        assert on_first(world, lambda: os.listdir(shared_path)) == []
        return status, world.comm.bcast("".join(capsys.readouterr()))

    return run


def test_a_local_disk_is_safe_for_one_node(doctor):
    status, report = doctor()
    assert (status, report.count(" ok")) == (0, 6)
    assert "for jobs on this one node" in report
    assert "But" not in report


@pytest.mark.parametrize(
    ("mount", "warning"),
    [("lustre rw,localflock", "mounted with localflock"), ("nfs nolock", "nolock"), ("tmpfs rw", "memory")],
)
def test_mounts_to_be_careful_with(doctor, mount, warning):
    status, report = doctor(mount)
    assert status == 0
    assert warning in report.partition("But the file system")[2]


@pytest.mark.mpi(min_size=2)
def test_locks_that_other_nodes_ignore(doctor, world, monkeypatch):
    monkeypatch.setattr(world.context.node, "ranks", (world.rank,))
    for name in ("flock", "fcntl"):
        monkeypatch.setattr(fcntl, name, lambda *_: None)
    assert "keeps its locks within a node" in doctor()[1]


def test_writes_that_are_lost(doctor, world, monkeypatch):
    if world.rank == world.size - 1:
        monkeypatch.setattr(pages, "write_run", lambda fd, offset, run: os.pwrite(fd, run[9:], offset + 9))
    status, report = doctor()
    assert status == 1
    assert "fails its checksum" in report
    assert "NOT safe" in report


def test_a_rename_that_is_not_seen(doctor, monkeypatch):
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: os.path.exists(new) or replace(old, new))
    status, report = doctor()
    assert status == 1
    assert "Other values were read" in report.partition("replaced by a rename")[2]


@pytest.mark.mpi(min_size=2)
def test_a_folder_that_each_node_has_its_own_of(doctor, world, monkeypatch):
    if world.rank == world.size - 1:
        monkeypatch.setattr(
            os.path, "isdir", lambda path, isdir=os.path.isdir: "doctor-" not in path and isdir(path)
        )
    status, report = doctor()
    assert status == 1
    assert f"rank {world.size - 1}: A folder that rank 0 has just made is not there" in report


def test_a_folder_that_is_absent(doctor, shared_path):
    status, report = doctor(path=shared_path / "absent")
    assert status == 1
    assert "absent: No such file" in report
