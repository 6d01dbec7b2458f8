"""Finds the file system that a path is on."""

import os
import re

_MOUNTS = "/proc/self/mounts"


def mount_of(path: str) -> tuple[str, list[str]]:
    """Return the type of the file system that holds `path`, and its mount options, if Linux tells."""
    inside, depth, found = os.path.join(os.path.realpath(path), ""), 0, ("", list[str]())
    if os.path.exists(_MOUNTS):
        with open(_MOUNTS, errors="surrogateescape") as mounts:
            for _, escaped, kind, options, *_ in (line.split(" ") for line in mounts):
                point = os.path.join(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), escaped), "")
                if inside.startswith(point) and len(point) >= depth:  # a later mount hides an earlier
                    depth, found = len(point), (kind, options.split(","))
    return found
