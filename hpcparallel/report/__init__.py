"""Progress, tables and pictures. Users' text is always shown as it is, never read as markup."""

from .pictures import new_figure, save_figure
from .progress import Progress, log
from .tables import print_table

__all__ = ["Progress", "log", "new_figure", "print_table", "save_figure"]
