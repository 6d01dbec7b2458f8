"""`reshard`: checks all that the headers can tell, copies the data, and puts the files in place."""

import contextlib
import os
import resource
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import xxhash

from ...comm import Group, as_group, propagate_errors
from ...dtypes import DType
from ...layout import Shape
from ...layout.planner.costs import check_max_buffer
from ...layout.shapes import whole_number
from ...report import log
from ...tensor.lost_writes import warn_user
from ..batching.batches import BATCH_BYTES
from ..filesystem.paths import PathLike, as_path
from ..messages import listing
from .companions import KINDS, companions_in
from .copying import Copier
from .mindspore_scheme import MindSporeScheme
from .model_config import CONFIG, ModelConfig
from .model_plan import MeshLike, ModelPlan, read_side
from .output_plan import OutputPlan, shape_at
from .output_writer import OutputWriter
from .path_patterns import PathPattern, names_a_model
from .rule_scheme import RuleScheme
from .schemes import Scheme
from .source_files import SourceFiles
from .tensor_plan import TensorPlan

_LARGEST_FILE = 5 << 30
_SPARE_DESCRIPTORS = 256


class FileSummary(NamedTuple):
    """One file that `reshard` writes.

    Attributes
    ----------
    path : str
        The file.
    tensors : int
        How many tensors it has.
    nbytes : int
        Its size. For a file of tensors, this leaves out the header.
    """

    path: str
    tensors: int
    nbytes: int


class TensorSummary(NamedTuple):
    """One tensor that `reshard` writes.

    Attributes
    ----------
    name : str
        The tensor's name.
    dtype : numpy.dtype
        The type of its elements.
    shape : tuple of int
        The shape of the whole tensor.
    shard : tuple of int
        The shape of its first shard.
    files : int
        How many files have a shard of it.
    """

    name: str
    dtype: DType
    shape: Shape
    shard: Shape
    files: int


class Summary(NamedTuple):
    """What `reshard` wrote, or would write.

    Attributes
    ----------
    files : list of FileSummary
        The files.
    tensors : list of TensorSummary
        The tensors.
    removed : list of str
        The files of an older model that are removed from a target folder.
    """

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
    select: str | None = None,
    config: PathLike | None = None,
    heads: int | None = None,
    kv_heads: int | None = None,
    max_file_size: int | None = None,
    dry_run: bool = False,
    progress: bool = True,
    group: Group | None = None,
    max_buffer: int | None = None,
) -> Summary:
    """Write a model's checkpoint again, cut for another mesh.

    Collective, on any number of ranks. It makes the target's folders, and returns once every file is in
    place and durable.

    Parameters
    ----------
    src, dst : str or os.PathLike
        Each is a safetensors or HDF5 file, a Hugging Face folder, or a pattern such as
        "pp{pp}_tp{tp}.safetensors" that names one for each position of its mesh. `src` may also be a
        PyTorch state dict (.pt or .bin) or a torch.distributed.checkpoint folder, which needs no mesh: see
        docs/pytorch-checkpoints.md.
    src_mesh, dst_mesh : dict or Mesh, optional
        The size of each mesh axis. Without a mesh, that side is unsharded.
    rules : str or os.PathLike, optional
        How the tensors are cut: "llama", "qwen3", "gemma2", "phi3", "mixtral", "gpt2" or a TOML file. For a
        side with a mesh, the default goes by the config's model_type, and rank 0 says which that is.
    src_rules, dst_rules : str or os.PathLike, optional
        These replace `rules` on one side. Each may also be a MindSpore strategy file (.json), which
        brings its own mesh and rank_N folders.
    select : str, optional
        The key of one part of a nested checkpoint, such as "model". Only its tensors are written, without
        that prefix.
    config : str or os.PathLike, optional
        The model's config.json. The default is the one beside the sources. It is copied beside the targets,
        with the tokenizer's files and generation_config.json.
    heads, kv_heads : int, optional
        The numbers of attention heads and key-value heads, in place of those in `config`.
    max_file_size : int, optional
        How many bytes a file in a target folder may have. The default is 5 GiB.
    dry_run : bool
        If true, check everything but the data, and write nothing.
    progress : bool
        Whether rank 0 shows progress.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.
    max_buffer : int, optional
        How many bytes of data a rank may hold, whatever the tensors' sizes. The default is 32 MiB.

    Returns
    -------
    Summary

    Examples
    --------
    >>> hp.save("model.h5", {"weight": np.ones((4, 2), "float32")})
    >>> hp.reshard("model.h5", "model.safetensors", progress=False).files
    [FileSummary(path='model.safetensors', tensors=1, nbytes=32)]
    """
    group = as_group(group)
    context = group.context

    def warn(caution: str) -> None:
        if context.rank == 0:
            warn_user(caution)

    def tell(line: str) -> None:
        if context.rank == 0:
            log(line)

    with propagate_errors(context, "reshard") as agreement:
        src, dst = as_path(src), as_path(dst)
        model = ModelConfig(None if config is None else as_path(config), heads, kv_heads)
        old = read_side(src, src_mesh, rules if src_rules is None else src_rules, "src")
        new = read_side(dst, dst_mesh, rules if dst_rules is None else dst_rules, "dst")
        sources = SourceFiles(old.places, select)
        model.path = model.path or _config_beside(sources)
        for caution in sources.cautions:
            warn(caution)
        plan = ModelPlan(sources, old, new, model, warn, tell)
        tensors, before, after = plan.tensors, plan.before, plan.after
        limit = _LARGEST_FILE if max_file_size is None else max_file_size
        outputs = OutputPlan(new.places, tensors, sources, whole_number(limit, "max_file_size, in bytes,", 1))
        cautions = list(_warnings_about(sources, after, new.places, tensors))
        cautions += _add_model_files(outputs, sources, new.places, model.path)
        outputs.require_apart_from(sources.paths + sources.indexes)
        targets = OutputWriter(outputs, sources, context)
        itemsize = max(tensor.dtype.itemsize for tensor in tensors)
        batch_bytes = max(itemsize, min(BATCH_BYTES, check_max_buffer(max_buffer, itemsize) // 4))
        summary = _summary(outputs, tensors)
        agreement.update(src=src, dst=dst, src_mesh=before.mesh, dst_mesh=after.mesh, sources=sources.digest)
        agreement.update(plan=_digest(outputs, tensors), dry_run=bool(dry_run), batch_bytes=batch_bytes)
        agreement.update(select=select)
        for caution in cautions:
            warn(caution)
    if not dry_run:
        with _descriptors(len(sources.paths) + 2 * len(outputs.files)), contextlib.closing(sources):
            try:
                targets.start()
                Copier(sources, targets, batch_bytes).run(tensors, context, progress)
                targets.commit()
            finally:
                targets.discard()
    return summary


def _folders_of(sources: SourceFiles) -> list[str]:
    """Return the folders in which a model's other files may lie, the nearest first."""
    folders = [os.path.dirname(sources.paths[0]), sources.places.root]
    return [folder for folder in folders if folder is not None]


def _config_beside(sources: SourceFiles) -> str | None:
    paths = (os.path.join(folder, CONFIG) for folder in _folders_of(sources))
    return next(filter(os.path.isfile, paths), None)


def _add_model_files(
    outputs: OutputPlan, sources: SourceFiles, new: PathPattern, config: str | None
) -> Iterator[str]:
    """Put the config and the tokenizer beside the targets. Yield warnings about what can't be put there."""
    if config and not outputs.add_config(config):
        yield f"The {CONFIG} beside the targets is not the same as {config}. It is left as it is."
    elif new.mesh.size > 1 or names_a_model(new.paths[0]):  # A lone file of another name needs no others.
        folders = [*([os.path.dirname(config)] if config else []), *_folders_of(sources)]
        for kind in KINDS:
            files = companions_in(folders, kind)
            if files and (obstacle := outputs.add_companions(files, companions_in([outputs.root], kind))):
                yield f"{obstacle}, so these are not copied beside the targets: {', '.join(files)}."


def _warnings_about(
    sources: SourceFiles, after: Scheme, new: PathPattern, tensors: Sequence[TensorPlan]
) -> Iterator[str]:
    """Yield warnings about things that may be intended, but that the user should check."""
    if sources.varying_metadata:
        yield f"The sources' metadata differ in {sorted(sources.varying_metadata)}. The first's are kept."
    for path in new.past_the_mesh():
        yield f"{path} is left from a larger mesh. Remove such files before reading the new ones."
    if isinstance(after, RuleScheme):
        known = (*after.rules.axes, after.rules.stage_axis)
        if unused := [axis for axis, size in after.mesh.axes.items() if size > 1 and axis not in known]:
            yield f"No rule of {after.rules.name} uses the axes {unused}, so the files along them are copies."
        if whole := after.unlike_their_parameters():
            yield (
                f"A rule of {after.rules.name} replicates an optimizer's state whose parameter is cut. "
                f"Without a rule of its own, it would be cut alike:{listing(whole)}"
            )
    if isinstance(after, MindSporeScheme):
        unlisted = [t.name for t in tensors if t.nbytes > t.dtype.itemsize and not after.lists(t.name)]
        if unlisted:
            yield f"Every rank gets a copy of what {after.path} doesn't list:{listing(unlisted)}"


def _summary(outputs: OutputPlan, tensors: Sequence[TensorPlan]) -> Summary:
    files = [FileSummary(file.path, len(file.tensors), file.nbytes) for file in outputs.files]
    files += [FileSummary(path, 0, len(data)) for path, data in outputs.documents.items()]
    files += [FileSummary(path, 0, os.path.getsize(source)) for path, source in outputs.copies.items()]
    rows = [
        TensorSummary(t.name, t.dtype, t.shape, shape_at(t, t.targets[0].mesh.ranks[0]), count)
        for t in tensors
        for count in [sum(placement.mesh.size for placement in t.targets)]
    ]
    return Summary(files, rows, outputs.obsolete)


def _digest(outputs: OutputPlan, tensors: Sequence[TensorPlan]) -> str:
    """Return a hash of the plan. It differs between ranks whose rules or options differ."""
    digest = xxhash.xxh3_64(ascii([file.path for file in outputs.files]).encode())
    for tensor in tensors:
        digest.update(ascii((tensor.source_name, tensor.target_name)).encode())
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
