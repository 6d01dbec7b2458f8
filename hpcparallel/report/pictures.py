"""Figures that need no display."""

import os
from typing import TYPE_CHECKING

from ..errors import ArgumentError, StorageError, also_a, import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """Make an empty Matplotlib figure that needs no display.

    Needs no MPI. Without the `plot` extra, this raises `MissingExtraError`.

    Parameters
    ----------
    width, height : float
        The size in inches.

    Returns
    -------
    matplotlib.figure.Figure
    """
    module = import_extra("matplotlib.figure", "plot", "Drawing a picture")
    figure: Figure = module.Figure(figsize=(width, height), layout="constrained")
    return figure


def check_picture_path(path: str) -> None:
    """Internal: raise now what `save_figure` would, for a picture that is drawn after long work."""
    formats = new_figure(1, 1).canvas.get_supported_filetypes()
    if os.path.splitext(path)[1][1:].lower() not in formats:
        raise ArgumentError(f"Can't draw {path}: its suffix names no format.\nUse .png, .svg or .pdf.")
    if os.path.isdir(path) or not os.access(os.path.dirname(path) or ".", os.W_OK):
        raise StorageError(f"Can't write {path}.\nName a file in a folder that exists and can be written.")


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Write a figure to a file.

    Needs no MPI.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        The figure.
    path : str or os.PathLike
        The file. Its suffix names the format, such as .png, .svg or .pdf.
    """
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise also_a(StorageError, type(error), f"Can't write {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ArgumentError(f"Can't draw {path}: {error}") from error
