"""`fuse`: runs slices and elementwise operations as compiled loops over the shards.

`hooks` catches the operations that user code makes in a fused function, and `operations` records them as a
`graph` of typed `forms`, behind `deferred` tensors. `storing` says when one must be computed. `evaluation`
does that, by a plan (`passes`) of one move for each tensor and one of the `kernels`. `scope` has the state of
a call, and `decorator` the public side.
"""

from .. import probes
from .decorator import FusedFunction, fuse

__all__ = ["FusedFunction", "fuse"]

probes.mark(FusedFunction.__call__, name=lambda fused, *_: getattr(fused, "__name__", "fuse"))
probes.mark(FusedFunction)
