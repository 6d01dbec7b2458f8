"""One rank's plan for computing graphs of one structure: a move for each tensor, and then a kernel."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..comm import CommContext, prepare
from ..comm.exchange.prepared import UnboundMove
from ..comm.runtime.agreement import Fingerprint, fingerprint
from ..comm.runtime.cache import BYTES_IN_A_WEIGHT
from ..device import blocks
from ..device.addresses import address_of
from ..dtypes import Array, DType
from ..layout.boxes import intersection
from ..layout.mesh import same_members
from ..layout.placement import Box
from ..layout.planner.stencil import Access, Holding, StencilMove, bounds_of, reads_within
from ..layout.propagation import cut_dims
from .forms import Form, Unfusable, ValueType
from .graph import Flattened, Source, Steps
from .kernels.binding import BoundKernel, Tiles
from .kernels.text import Instruction
from .lowering import Lowering, Read
from .tiling import Holdings, Slab, WriteBehind, tile

_LARGEST_WORKSPACE_KEPT = 256 << 10


class Destination(NamedTuple):
    """Where a pass puts its results. Each rank computes the indices that it holds of `whole`."""

    whole: ValueType
    view: Form
    """The slice of `whole` that is computed."""
    dtype: DType
    strides: tuple[int, ...]
    """Those of the block that is written. In a reduction, they are 0 along the reduced dimensions."""
    combine: np.ufunc | None = None
    banks: int = 0


class Import(NamedTuple):
    """The move that brings what this rank lacks of a source to a place in the workspace."""

    source: int
    move: UnboundMove
    offset: int
    length: int


class Pass:
    """A plan. Making it is not collective. `overwritten` is the source, if any, that is also the target.

    Its buffers are numbered: the target, the sources, and then a workspace for ghost cells and slabs.
    """

    def __init__(
        self, context: CommContext, graph: Flattened, destination: Destination, overwritten: int | None
    ) -> None:
        self._context, self._destination, self._lock = context, destination, threading.Lock()
        self.lowering = lowering = Lowering(graph.steps, destination.view, destination.dtype)
        self.call = _fingerprint(graph.steps, destination)
        structure = str([(form.text, *operands) for form, *operands in graph.steps])
        self._structure = xxhash.xxh3_64_intdigest(structure.encode(errors="backslashreplace"))
        self._scalars = np.zeros((), [("", each) for each in lowering.scalars])
        self._arrays = [at for at, form in enumerate(lowering.sources) if form.result.layout is None]
        self._workspace_bytes = 0
        self.imports: list[Import] = []
        # Reads that cross, as a row and a column do, move apart: together they would span the whole shard.
        kinds: dict[tuple[Any, ...], list[Access]] = {}
        for at, access in lowering.reads:
            kinds.setdefault((at, *(each.dim for each in access)), []).append(access)
        holdings: dict[Read, Holdings] = {}
        for (at, *_), accesses in kinds.items():
            held = self._plan_source(at, graph.sources[at], accesses)
            holdings |= {(at, access): held for access in accesses}
        self.is_collective = bool(self.imports) or any(step[0].is_collective for step in graph.steps)

        self.obstacle: str | None = None
        """Why this rank can't run the pass. The ranks then compute the graph as usual."""
        self._kernel: BoundKernel | None = None
        self.slabs: list[Slab] = []
        try:
            self._plan_kernel(holdings, overwritten)
        except Unfusable as error:
            self.obstacle = str(error)
        is_small = self._workspace_bytes <= _LARGEST_WORKSPACE_KEPT
        self._workspace = self._allocate(graph.sources) if is_small else None
        nbytes = self._workspace_bytes * is_small + (self._kernel.nbytes if self._kernel else 0)
        self.weight = nbytes // BYTES_IN_A_WEIGHT + 8 * (len(graph.steps) + len(self.slabs))
        self.weight += sum(each.move.weight for each in self.imports)

    def detail(self, graph: Flattened) -> int:
        """Return a hash of what the ranks must have in common if one is to compute for another."""
        if self.obstacle:
            return 0
        self._scalars[()] = tuple(graph.scalars)
        digest = xxhash.xxh3_64_intdigest(self._scalars.tobytes(), self._structure)
        for at in self._arrays:
            digest = xxhash.xxh3_64_intdigest(graph.sources[at].block.data, digest)
        return digest >> 2 | 1

    def workspace(self, sources: Sequence[Source]) -> "Workspace":
        return self._workspace or self._allocate(sources)

    def exchange(self, sources: Sequence[Source], workspace: "Workspace") -> None:
        """Fill the ghost cells. Collective, once the ranks have agreed."""
        for each, ghosts in zip(self.imports, workspace.ghosts, strict=True):
            each.move.bind(sources[each.source].block, ghosts)()

    def compute(self, graph: Flattened, workspace: "Workspace", block: Array, address: int) -> None:
        if (kernel := self._kernel) is None:
            return
        addresses = [address, *[each.address for each in graph.sources], workspace.address]
        with self._lock:  # Threads may share a pass that needs no other rank.
            kernel.bind(addresses, graph.scalars)
            if not self.slabs:
                kernel.run(0, kernel.count)
                return
            slots = np.ndarray(self._slots_shape, block.dtype, workspace.memory, self._slots_offset)
            for first, last, finished in self.slabs:
                kernel.run(first, last)
                for into, slot in finished:
                    block[into] = slots[slot]

    def _reserve(self, nbytes: int) -> int:
        offset = self._workspace_bytes
        self._workspace_bytes += nbytes + 63 & -64
        return offset

    def _allocate(self, sources: Sequence[Source]) -> "Workspace":
        memory = blocks.empty_shard((self._workspace_bytes,), np.dtype(np.uint8), "cpu")
        ghosts = [
            _flat(sources[each.source].block, memory, each.offset, each.length) for each in self.imports
        ]
        return Workspace(memory, address_of(memory), ghosts)

    def _plan_source(self, number: int, source: Source, accesses: list[Access]) -> Holdings:
        """Plan the move of a source if any rank needs one, and return what this rank then has of it."""
        kind, whole, lowering = source.form.result, self._destination.whole, self.lowering
        rank, itemsize = self._context.rank, kind.dtype.itemsize
        own = _box_of(kind, rank)
        holdings = [(1 + number, Holding(own, 0, source.block.strides))] if own else []
        if self._context.size == 1 or _is_at_hand(kind, accesses, whole, lowering.identity):
            return holdings
        assert kind.layout
        assert whole.layout
        ends = kind.layout.place(kind.shape), whole.layout.place(whole.shape)
        move = StencilMove(*ends, lowering.window, accesses)
        ghosts, length = move.ghosts(rank, itemsize)
        offset, base = self._reserve(length * itemsize), 1 + len(lowering.sources)
        like = _flat(source.block, None, 0, length)
        prepared = prepare(self._context, move, source.block, like, what="the ghost cells of a fused stencil")
        self.imports.append(Import(number, UnboundMove(prepared), offset, length))
        return holdings + [(base, each._replace(offset=each.offset + offset)) for each in ghosts]

    def _plan_kernel(self, holdings: dict[Read, Holdings], overwritten: int | None) -> None:
        destination, lowering = self._destination, self.lowering
        own = _box_of(destination.whole, self._context.rank)
        if not (own and (box := intersection(own, lowering.window))):
            return
        reads, program, identity = lowering.reads, lowering.program, lowering.identity
        hazards = [a for at, a in reads if at == overwritten and a != identity and reads_within(a, box, box)]
        if not hazards and overwritten is not None and (overwritten, identity) in reads:
            reads, program = _through_result(reads, program, reads.index((overwritten, identity)))
        target = identity, [(0, Holding(own, 0, destination.strides))]
        starts, tiles = tile(box, [target, *((access, holdings[at, access]) for at, access in reads)])
        dims = [dim for dim, (start, stop) in enumerate(lowering.window) if stop - start > 1] or [0]
        if hazards:
            itemsize = destination.dtype.itemsize
            behind = WriteBehind(box, own, hazards, itemsize)
            self._slots_shape = behind.shape
            self._slots_offset = self._reserve(math.prod(behind.shape) * itemsize)
            tiles, self.slabs = behind.apply(starts, tiles, 1 + len(lowering.sources), self._slots_offset)
        elif not destination.combine:
            dims.sort(key=lambda dim: -abs(destination.strides[dim]))
        tiles = Tiles(tiles.extents[:, dims], tiles.bases, tiles.offsets, tiles.strides[:, dims])
        self._kernel = BoundKernel(
            program,
            lowering.scalars,
            tiles,
            2 + len(lowering.sources),
            destination.combine,
            destination.banks,
        )
        if not self._kernel.is_compiled:
            raise Unfusable("the limit on compiled kernels has been reached")


class Workspace(NamedTuple):
    memory: Array
    address: int
    ghosts: list[Array]


def _flat(like: Array, memory: Array | None, offset: int, length: int) -> Array:
    """Return the target of a `StencilMove` from the block `like`."""
    shape, strides = (length, *[1] * (like.ndim - 1)), (like.itemsize,) * like.ndim
    return np.ndarray(shape, like.dtype, memory, offset, strides)


def _box_of(kind: ValueType, rank: int) -> Box | None:
    """Return a rank's box. A shard that is not one is only ever read unshifted, so it counts from 0."""
    if kind.layout is None:
        return tuple((0, extent) for extent in kind.shape)
    placement = kind.layout.place(kind.shape)
    if not (region := placement.region_of(rank)):
        return None
    return bounds_of(region) if kind.is_contiguous else tuple((0, n) for n in placement.local_shape(rank))


def _is_at_hand(source: ValueType, accesses: list[Access], target: ValueType, identity: Access) -> bool:
    """Return whether it is plain, on every rank alike, that no rank reads beyond its own shard."""
    ours, theirs = source.layout, target.layout
    if ours is None or theirs is None:
        return True
    if not (dims := cut_dims(ours, source.shape)):
        return same_members(ours.mesh, theirs.mesh) or set(theirs.mesh.ranks) <= set(ours.mesh.ranks)
    if (ours, source.shape) == (theirs, target.shape):
        return all(access[dim] == identity[dim] for access in accesses for dim in dims)
    if ours.boxes is not None or theirs.boxes is not None or ours.mesh != theirs.mesh:
        return False
    alike = {(theirs.cut(dim), extent): identity[dim] for dim, extent in enumerate(target.shape)}
    return all(a[dim] == alike.get((ours.cut(dim), source.shape[dim])) for a in accesses for dim in dims)


def _through_result(
    reads: list[Read], program: list[Instruction], number: int
) -> tuple[list[Read], list[Instruction]]:
    """Make a read use the result's pointer. Two equal pointers would keep the loop from being vectorised."""
    pointers = [0, *range(1, number + 1), 0, *range(number + 1, len(reads))]
    return reads[:number] + reads[number + 1 :], [
        each._replace(operands=(pointers[each.operands[0]],)) if each.op == "load" else each
        for each in program
    ]


def _fingerprint(steps: Steps, destination: Destination) -> Fingerprint:
    """Return the call that the ranks compare. It has only the operations that take them all.

    The others, and which sources are the same, are left to the detail.
    """
    hashes: list[str] = []
    collective: set[int] = set()
    for number, (form, *operands) in enumerate(steps):
        if form.is_collective or not collective.isdisjoint(operands):
            collective.add(number)
            text = f"{form.text} {[at >= 0 and hashes[at] for at in operands]}"
        else:
            text = f"{form.result.shape} {form.result.dtype} {form.result.layout}"
        hashes.append(xxhash.xxh3_64_hexdigest(text.encode(errors="backslashreplace")))
    whole, picks = destination.whole, destination.view.option.picks
    signature = {"shape": whole.shape, "dtype": destination.dtype, "layout": whole.layout, "part": picks}
    return fingerprint("fuse", signature | {"reduction": destination.combine, "expression": hashes[-1]})
