"""Everything that talks to MPI: groups, collectives, messages, the exchange and failure handling.

`Group` (groups.py, with collective_methods.py and message_methods.py) is what users call, and collectives.py
carries out its collectives. Below them, `messaging` passes values between two ranks, `exchange` moves the
data of arrays, and `runtime` holds MPI itself, waiting and failure handling. Other packages build their
collective calls from the names here.
"""

from .. import probes
from .collective_methods import CollectiveMethods
from .exchange.prepared import prepare, run_move
from .groups import Channel, Group, as_group, group, world
from .message_methods import MessageMethods
from .messaging.channel import ChannelBase
from .messaging.mailbox import ANY, Receiving, Sending
from .messaging.rpc import Future
from .runtime.agreement import check_collective, guard_collective, propagate_errors
from .runtime.context import CommContext
from .runtime.metadata import allgather_ints, allgather_json, allreduce_ints, broadcast_json
from .runtime.sparse_exchange import deliver

__all__ = [
    "ANY",
    "Channel",
    "CommContext",
    "Group",
    "allgather_ints",
    "allgather_json",
    "allreduce_ints",
    "as_group",
    "broadcast_json",
    "check_collective",
    "deliver",
    "group",
    "guard_collective",
    "prepare",
    "propagate_errors",
    "run_move",
    "world",
]

probes.mark(Group, Group.__init__, CollectiveMethods, MessageMethods, ChannelBase, Sending, Receiving, Future)
