"""Tables of text."""

import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Column, Table

from .escaping import escaped, one_line, unguarded

# A log or a pipe has no width, and a folded name can't be searched for.
_UNLIMITED_WIDTH = 10_000


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[object]], *, title: str = "", file: TextIO | None = None
) -> None:
    """Print a table.

    Needs no MPI. Control characters in the cells are escaped.

    Parameters
    ----------
    columns : sequence of str
        The headings.
    rows : iterable of sequence
        The cells of each row. The first cell is the row's name, and its line breaks are escaped too.
    title : str, optional
        A line above the table.
    file : file, optional
        Where it goes. The default is standard output.
    """
    console = Console(file=unguarded(file or sys.stdout), markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNLIMITED_WIDTH
    headings = (Column(one_line(name), overflow="fold") for name in columns)
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False)
    for name, *cells in rows:
        table.add_row(one_line(name), *map(escaped, cells))
    if title:
        console.print(escaped(title), soft_wrap=True)
    console.print(table)
