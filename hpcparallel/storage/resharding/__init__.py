"""A model's checkpoint, cut for other meshes. A file is a shard that happens to be on disk."""

from .converting import Summary, reshard

__all__ = ["Summary", "reshard"]
