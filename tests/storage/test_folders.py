"""A folder is replaced whole, wherever its writer dies."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from hpcparallel.storage.filesystem import folders, locks


class Killed(BaseException):
    pass


def replace(path, text):
    folder = folders.AtomicFolder(str(path))
    for name in "abc":
        Path(folder.path, name).write_text(text)
    folder.commit()


def contents(path):
    folders.finish_replacing(str(path))
    return "".join(each.read_text() for each in path.iterdir())


def killed_at(step, monkeypatch, action, *arguments):
    """Run `action` as a process that changes no name from its `step`-th change on. Return whether it died."""
    steps = itertools.count()

    def mortal(real):
        def call(*given, **options):
            if next(steps) >= step:
                raise Killed
            return real(*given, **options)

        return call

    with monkeypatch.context() as patch:
        for name in ("mkdir", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            action(*arguments)
        except Killed:
            folders._open_stems.clear()
            for fd in list(locks._descriptors):
                locks.close(fd)
            return True
    return False


def test_a_kill_at_any_step_leaves_the_old_folder_or_the_new_one(tmp_path, monkeypatch):
    path, seen = tmp_path / "a.zarr", []
    for first, second in itertools.product(range(9), repeat=2):
        replace(path, "o")
        assert os.listdir(tmp_path) == ["a.zarr"]
        died = killed_at(first, monkeypatch, replace, path, "n")
        killed_at(second, monkeypatch, replace, path, "m")
        seen.append(contents(path))
    assert not died
    assert set(seen) == {"ooo", "nnn", "mmm"}


@pytest.mark.parametrize("step", [1, 3, 4])
def test_what_is_left_never_stands_in_for_a_folder_that_the_user_removed(tmp_path, monkeypatch, step):
    replace(path := tmp_path / "a.zarr", "o")
    assert killed_at(step, monkeypatch, replace, path, "n")
    shutil.rmtree(path)
    folders.finish_replacing(str(path))
    assert not path.exists()


def test_a_live_writer_keeps_its_folder_and_a_link_keeps_pointing(tmp_path):
    replace(tmp_path / "real", "o")
    (tmp_path / "link").symlink_to("real")
    live = folders.AtomicFolder(str(tmp_path / "real"))
    folders._open_stems.clear()  # as if it were another process's
    replace(tmp_path / "link", "n")
    assert (os.path.isdir(live.path), contents(tmp_path / "real")) == (True, "nnn")
    locks.close(live._fd)


def test_a_folder_that_a_slow_rank_made_again_is_cleared(tmp_path):
    given_up = folders.AtomicFolder(str(tmp_path / "a.zarr"))
    given_up.discard()
    os.mkdir(given_up.path)
    replace(tmp_path / "a.zarr", "n")
    assert os.listdir(tmp_path) == ["a.zarr"]
