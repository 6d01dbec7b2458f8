"""Everything that talks to MPI: groups, collectives, messages, the exchange and failure handling."""

from .channels import Channel
from .groups import Group, group, world
from .messages import ANY

__all__ = ["ANY", "Channel", "Group", "group", "world"]
