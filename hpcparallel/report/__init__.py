"""Progress, tables and pictures. Users' text is never read as markup, nor obeyed by the terminal."""

from .escaping import escaped, escaping_output, one_line
from .pictures import new_figure, save_figure
from .progress import Progress, log
from .tables import print_table

__all__ = [
    "Progress",
    "escaped",
    "escaping_output",
    "log",
    "new_figure",
    "one_line",
    "print_table",
    "save_figure",
]
