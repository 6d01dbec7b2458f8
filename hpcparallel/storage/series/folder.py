"""Changes a series' folder from one process, so that a kill leaves it whole at every moment.

A frame's file is in place before the catalog or the XDMF file names it, and stays until neither does.
"""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from functools import partial

import h5py

from ... import dtypes
from ...errors import ArgumentError, StorageError, also_a
from ..filesystem import locks
from ..filesystem.atomic import make_folders, sync_folder
from ..filesystem.paths import translate_os_errors
from ..filesystem.twins import TwinnedFile, durably
from ..formats.hdf5 import schema
from ..formats.hdf5.reader import open_file
from ..formats.series import catalog
from ..formats.series.catalog import CatalogEdit, CatalogRow, FrameContents, Geometry
from ..messages import listing
from . import xdmf

_FRAMES, _SCRATCH = "frames", ".scratch"
_FRAME_NAME = re.compile(r"([0-9]{6,})b?\.h5")


def draft_path(folder: str) -> str:
    """Return where the next frame is saved. `save` lists its file's folder, so that must stay small."""
    return os.path.join(folder, _SCRATCH, "frame.h5")


def has_catalog(folder: str) -> bool:
    """Return whether a series has been started at this path. Raise if something else is there."""
    if os.path.isfile(os.path.join(folder, catalog.NAME)):
        return True
    with translate_os_errors("keep a series in", folder):
        try:
            names = [name for name in os.listdir(folder) if not name.startswith(".")]
        except FileNotFoundError:
            return False
    if names and catalog.NAME not in names:  # A writer may have just made it.
        raise also_a(
            StorageError,
            FileExistsError,
            f"{folder} is not a series, as it has no {catalog.NAME}. It holds:{listing(sorted(names))}\n"
            "Give the series a folder of its own.",
        )
    return bool(names)


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Make the folder, and keep out other writers."""
    with contextlib.ExitStack() as stack:
        with translate_os_errors("write", folder):
            if has_catalog(folder):
                with catalog.opened(folder):  # Refuse a foreign one before anything is written.
                    pass
            else:
                make_folders(folder)
                sync_folder(os.path.dirname(folder))  # The user may have just made it.
            os.makedirs(scratch := os.path.join(folder, _SCRATCH), exist_ok=True)
            stack.callback(locks.close, fd := locks.open_to_lock(os.path.join(scratch, "lock"), os.O_CREAT))
            if locks.lock_soon(fd) is False:
                raise StorageError(
                    f"Another job or group is writing to the series {folder}.\nGive each its own folder."
                )
        stack.callback(_discard_draft, folder)
        yield


def add_draft(folder: str, index: int, time: float, geometry: Geometry) -> None:
    """Make the saved draft a frame. The folder must be locked."""
    draft = draft_path(folder)
    tensors = _contents_of(draft)
    if _is_empty(folder):
        xdmf.XdmfForm(tensors, geometry)  # Refuse a geometry that doesn't fit before anything is written.
        _twinned(folder, catalog.NAME).rewrite(partial(catalog.create, tensors=tensors, revision=_token()))
    with catalog.opened(folder) as listed:
        _require_alike(folder, index, tensors, listed.tensors)
        row, length, geometry = listed.row_for(index), len(listed), {**listed.geometry, **geometry}
        old = next((frame for frame in listed.frames(row, row + 1) if frame.number == index), None)
        # With a new time the frame gets a new file, so that its values and its time change at once.
        file = old.file if old and old.time == time else _other_file(index, old.file if old else None)
        frame = CatalogRow(index, time, file)
        frames = [frame] if old else [frame, *listed.frames(row)]
    form = xdmf.XdmfForm(tensors, geometry)
    _add_aliases(draft, form.aliases)
    make_folders(home := os.path.join(folder, _FRAMES))
    os.replace(draft, os.path.join(folder, frame.file))
    sync_folder(home)
    _publish(folder, CatalogEdit(row, frames, length + (old is None), geometry, _token()), form)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(os.path.join(folder, _other_file(index, frame.file)))


def drop_from(folder: str, index: int) -> None:
    """Remove the frames whose index is at least `index`. The folder must be locked."""
    with catalog.opened(folder) as listed:
        row = listed.row_for(index)
    _publish(
        folder,
        CatalogEdit(row, [], row, listed.geometry, _token()),
        xdmf.XdmfForm(listed.tensors, listed.geometry),
    )
    # This also finds the files that a kill left unlisted.
    home = os.path.join(folder, _FRAMES)
    for name in os.listdir(home) if os.path.isdir(home) else ():
        if (match := _FRAME_NAME.fullmatch(name)) and int(match[1]) >= index:
            os.unlink(os.path.join(home, name))


def _publish(folder: str, edit: CatalogEdit, form: xdmf.XdmfForm) -> None:
    """Make an edit to the catalog, and then to the XDMF file."""
    view = _twinned(folder, xdmf.NAME)
    with catalog.opened(folder) as listed:
        revision, length = listed.revision, len(listed)
    _twinned(folder, catalog.NAME).edit(partial(catalog.apply, edit=edit))
    if form.describes(view.path, revision, length):
        view.edit(partial(form.apply, edit=edit))
        return
    with catalog.opened(folder) as listed:
        whole = edit._replace(start=0, frames=listed.frames())
    view.rewrite(partial(form.apply, edit=whole))


def _twinned(folder: str, name: str) -> TwinnedFile:
    return TwinnedFile(os.path.join(folder, name), os.path.join(folder, _SCRATCH))


def _token() -> str:
    return secrets.token_hex(8)


def _is_empty(folder: str) -> bool:
    if not has_catalog(folder):
        return True
    with catalog.opened(folder) as listed:
        return not len(listed)


def _other_file(index: int, taken: str | None) -> str:
    """Return the first of a frame's two file names that isn't `taken`."""
    usual = f"{_FRAMES}/{index:06}.h5"
    return f"{_FRAMES}/{index:06}b.h5" if taken == usual else usual


def _contents_of(path: str) -> FrameContents:
    found = {}

    def note(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, h5py.Dataset):
            found[name] = (item.shape, dtypes.from_json(json.loads(item.attrs[schema.DTYPE])))

    with open_file(path) as file:
        file.visititems(note)
    if taken := [name for name in found if name.startswith("#")]:
        raise ArgumentError(f"A series keeps names that start with # for itself, so rename {taken}.")
    return found


def _require_alike(folder: str, index: int, new: FrameContents, known: FrameContents) -> None:
    def show(tensors: FrameContents, name: str) -> str:
        return "{} {}".format(*tensors[name]) if name in tensors else "absent"

    if differences := [
        f"{name!r} is {show(new, name)}, but {show(known, name)} in the series"
        for name in sorted({*new, *known})
        if new.get(name) != known.get(name)
    ]:
        raise ArgumentError(
            f"Frame {index} doesn't fit the series {folder}:{listing(differences)}\n"
            "All frames have the same names, shapes and dtypes. Use another folder, or truncate(0) first."
        )


def _add_aliases(path: str, aliases: Mapping[str, str]) -> None:
    if aliases:
        with durably(path), catalog.editing(path) as file:
            for name, alias in aliases.items():
                file[alias] = file[name]


def _discard_draft(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(draft_path(folder))
