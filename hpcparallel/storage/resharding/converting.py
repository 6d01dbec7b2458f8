"""`reshard`: check everything that headers can tell, copy, and put the files in place."""

import contextlib
import os
import resource
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import xxhash

from ...comm import Group, as_group, propagate_errors
from ...dtypes import DType
from ...errors import ArgumentError
from ...layout import Mesh, Shape
from ...layout.planner.costs import check_max_buffer
from ...layout.shapes import whole_number
from ..batches import BATCH_BYTES
from ..paths import PathLike, as_path, suffix_of
from ..safetensors import SUFFIX
from .configs import CONFIG, Config
from .copying import Copier
from .documents import listing
from .models import Model
from .outputs import Outputs, shape_at
from .places import HDF5_SUFFIXES, Places, check_size, has_fields
from .planning import Tensor, plan_tensors
from .rules import Rules
from .schemes import Scheme, Unsharded
from .sources import Sources
from .strategies import Strategy
from .targets import Targets

MeshLike = Mapping[str, int] | Mesh

_LARGEST_FILE = 5 << 30
_SPARE_DESCRIPTORS = 256


class FileSummary(NamedTuple):
    """`nbytes` leaves out the header of a file of tensors."""

    path: str
    tensors: int
    nbytes: int


class TensorSummary(NamedTuple):
    """`shard` is the shape of its first shard, and `files` how many files have one."""

    name: str
    dtype: DType
    shape: Shape
    shard: Shape
    files: int


class Summary(NamedTuple):
    """What `reshard` wrote, or would write. `removed` are the parts of an older model in a target folder."""

    files: list[FileSummary]
    tensors: list[TensorSummary]
    removed: list[str]


def reshard(
    src: PathLike,
    dst: PathLike,
    *,
    src_mesh: MeshLike | None = None,
    dst_mesh: MeshLike | None = None,
    rules: PathLike | None = None,
    src_rules: PathLike | None = None,
    dst_rules: PathLike | None = None,
    config: PathLike | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
    progress: bool = True,
    group: Group | None = None,
    max_buffer: int | None = None,
) -> Summary:
    """Write a model's checkpoint again, cut for another mesh. Collective, on any number of ranks.

    `src` and `dst` are each a safetensors or HDF5 file, a Hugging Face folder, or a pattern such as
    "pp{pp}_tp{tp}.safetensors" that names one for each position of its mesh. Without a mesh, it is unsharded.

    `rules` is "llama", "gpt2" or a TOML file. `src_rules` and `dst_rules` replace it on one side, and may be
    a MindSpore strategy file (.json), which brings its own mesh and rank_N folders. Head counts come from
    `heads` and `kv_heads`, or else from `config`: by default, the config.json beside the sources.

    It makes the target's folders, and returns once every file is in place and durable. `dry_run` checks all
    but the data, and writes nothing. A rank holds `max_buffer` bytes of data, whatever the tensors' sizes.
    """
    group = as_group(group)
    context = group.context
    with propagate_errors(context, "reshard") as agreement:
        src, dst = as_path(src), as_path(dst)
        model = Config(None if config is None else as_path(config), heads, kv_heads)
        before, old = _side(src, src_mesh, rules if src_rules is None else src_rules, model, "src")
        after, new = _side(dst, dst_mesh, rules if dst_rules is None else dst_rules, model, "dst")
        sources = Sources(old)
        model.path = model.path or _config_beside(sources)
        tensors = plan_tensors(sources, before, after)
        limit = _LARGEST_FILE if max_file_size is None else max_file_size
        outputs = Outputs(new, tensors, sources, whole_number(limit, "max_file_size, in bytes,", 1))
        doubts = list(_doubts(sources, after, new, tensors))
        if model.path and not outputs.add_config(model.path):
            doubts.append(
                f"The {CONFIG} beside the targets is not the same as {model.path}. It is left as it is."
            )
        outputs.require_apart_from(sources.paths + sources.indexes)
        itemsize = max(tensor.dtype.itemsize for tensor in tensors)
        batch_bytes = max(itemsize, min(BATCH_BYTES, check_max_buffer(max_buffer, itemsize) // 4))
        summary = _summary(outputs, tensors)
        agreement.update(src=src, dst=dst, src_mesh=before.mesh, dst_mesh=after.mesh, sources=sources.digest)
        agreement.update(plan=_digest(outputs, tensors), dry_run=bool(dry_run), batch_bytes=batch_bytes)
        for doubt in doubts if context.rank == 0 else ():
            warnings.warn(doubt, stacklevel=2)
    if not dry_run:
        targets = Targets(outputs, sources, group)
        with _descriptors(len(sources.paths) + 2 * len(outputs.files)), contextlib.closing(sources):
            try:
                targets.start()
                Copier(sources, targets, batch_bytes).run(tensors, context, progress)
                targets.commit()
            finally:
                targets.discard()
    return summary


def _side(
    path: str, axes: MeshLike | None, rules: PathLike | None, config: Config, side: str
) -> tuple[Scheme, Places]:
    sizes = axes.axes if isinstance(axes, Mesh) else {} if axes is None else axes
    check_size(sizes.values() if isinstance(sizes, Mapping) else ())
    mesh = Mesh(sizes)
    if rules is None:
        places = Places(path, mesh, f"{side}_mesh")
        if mesh.size > 1:
            raise ArgumentError(
                f"{side}_mesh has {mesh.axes}, but nothing says how the tensors are cut.\n"
                'Give rules: "llama", "gpt2" or a TOML file.'
            )
        return Unsharded(mesh), places
    if suffix_of(rules := as_path(rules)) in (".ckpt", ".pb"):
        raise ArgumentError(f"{rules} seems to be a protobuf strategy. Have MindSpore save it as .json.")
    if suffix_of(rules) != ".json":
        return Model(Rules(rules), mesh, config), Places(path, mesh, f"{side}_mesh")
    strategy = Strategy(rules)
    if axes is not None and mesh != strategy.mesh:
        raise ArgumentError(f"{rules} sets the mesh, to {strategy.mesh.axes}. Leave out {side}_mesh.")
    if not has_fields(path) and suffix_of(path) not in (SUFFIX, *HDF5_SUFFIXES):
        path = os.path.join(path, "rank_{rank}", *["checkpoint_{rank}" + SUFFIX] * (side == "dst"))
    return strategy, Places(path, strategy.mesh, f"the strategy {rules}")


def _config_beside(sources: Sources) -> str | None:
    folders = [os.path.dirname(sources.paths[0]), sources.places.root]
    paths = (os.path.join(folder, CONFIG) for folder in folders if folder is not None)
    return next(filter(os.path.isfile, paths), None)


def _doubts(sources: Sources, after: Scheme, new: Places, tensors: Sequence[Tensor]) -> Iterator[str]:
    """What may well be meant, but is worth a look."""
    if sources.varying_metadata:
        yield f"The sources' metadata differ in {sorted(sources.varying_metadata)}. The first's are kept."
    for path in new.past_the_mesh():
        yield f"{path} is left from a larger mesh. Remove such files before reading the new ones."
    if isinstance(after, Model):
        known = (*after.rules.axes, after.rules.stage_axis)
        if unused := [axis for axis, size in after.mesh.axes.items() if size > 1 and axis not in known]:
            yield f"No rule of {after.rules.name} uses the axes {unused}, so the files along them are copies."
    if isinstance(after, Strategy):
        unlisted = [t.name for t in tensors if t.nbytes > t.dtype.itemsize and not after.lists(t.name)]
        if unlisted:
            yield f"Every rank gets a copy of what {after.path} doesn't list:{listing(unlisted)}"


def _summary(outputs: Outputs, tensors: Sequence[Tensor]) -> Summary:
    files = [FileSummary(file.path, len(file.tensors), file.nbytes) for file in outputs.files]
    files += [FileSummary(path, 0, len(data)) for path, data in outputs.documents.items()]
    rows = [
        TensorSummary(t.name, t.dtype, t.shape, shape_at(t, t.targets[0].mesh.ranks[0]), count)
        for t in tensors
        for count in [sum(placement.mesh.size for placement in t.targets)]
    ]
    return Summary(files, rows, outputs.obsolete)


def _digest(outputs: Outputs, tensors: Sequence[Tensor]) -> str:
    """Differs between ranks whose rules or options do."""
    digest = xxhash.xxh3_64(ascii([file.path for file in outputs.files]).encode())
    for tensor in tensors:
        for placement in tensor.sources + tensor.targets:
            first = placement.mesh.ranks[0]
            digest.update(ascii((tensor.shape, first, placement.region_of(first))).encode())
    return digest.hexdigest()


@contextlib.contextmanager
def _descriptors(count: int) -> Iterator[None]:
    """Let this process open `count` more files for a while, as far as its hard limit allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = soft + count if hard == resource.RLIM_INFINITY else min(soft + count, hard)
    if soft == resource.RLIM_INFINITY or count + _SPARE_DESCRIPTORS <= soft:
        yield
        return
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
