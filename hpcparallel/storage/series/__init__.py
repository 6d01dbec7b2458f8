"""A simulation's snapshots, as a folder of saved files.

`series` is the public class, whose ranks save a frame together. Rank 0 then puts it in the `folder`, lists it
in the catalog (`formats.series`), and describes it for ParaView (`xdmf`).
"""

from .series import Series

__all__ = ["Series"]
