"""Figures that need no display."""

import os
from typing import TYPE_CHECKING

from ..errors import ArgumentError, StorageError, also_a, import_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure, with its size in inches. Raises MissingExtraError without the plot extra."""
    module = import_extra("matplotlib.figure", "plot", "Drawing a picture")
    figure: Figure = module.Figure(figsize=(width, height), layout="constrained")
    return figure


def save_figure(figure: "Figure", path: str | os.PathLike[str]) -> None:
    """Write a figure in the format that the file's suffix names."""
    try:
        figure.savefig(path, dpi=120)
    except OSError as error:
        raise also_a(StorageError, type(error), f"Can't write {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ArgumentError(f"Can't draw {path}: {error}") from error
