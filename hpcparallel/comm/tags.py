"""The message tags that the runtime uses itself. They are negative, and users' tags are not."""

from typing import Any

from ..errors import ArgumentError
from ..layout.shapes import whole_number

REQUEST_TAG = -1
COLLECTIVE_TAG = -2


def reply_tag(ticket: int) -> int:
    return -3 * ticket


def channel_tag(stream: int) -> int:
    return -3 * stream - 1


def taken_tag(stream: int) -> int:
    """For a consumer's word that it has taken a value."""
    return -3 * stream - 2


def users_tag(tag: Any) -> int:
    number = tag if type(tag) is int else whole_number(tag, "A tag", least=None)
    if not 0 <= number < 2**63:
        raise ArgumentError(f"A tag is an integer from 0 to 2**63 - 1, not {number}.")
    return number
