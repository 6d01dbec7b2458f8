"""The message tags that the runtime uses itself. They are negative, and users' tags are not."""

from typing import Any

from ...errors import ArgumentError
from ...layout.shapes import whole_number

REQUEST_TAG = -1


def reply_tag(ticket: int) -> int:
    return -3 * ticket


def channel_tag(channel: int) -> int:
    return -3 * channel - 1


def ack_tag(channel: int) -> int:
    """Return the tag with which a consumer acknowledges that it has taken a value."""
    return -3 * channel - 2


def users_tag(tag: Any) -> int:
    number = tag if type(tag) is int else whole_number(tag, "A tag", least=None)
    if not 0 <= number < 2**63:
        raise ArgumentError(f"A tag is an integer from 0 to 2**63 - 1, not {number}.")
    return number
