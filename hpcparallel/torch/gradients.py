"""Adds up the gradients of parameters that every rank has a copy of."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from ..comm import CommContext, Group, allreduce_ints, as_group, check_collective, guard_collective
from ..comm.collectives import addends_of, whole_on
from ..comm.exchange.prepared import PreparedMove, in_step
from ..comm.runtime.agreement import agree_on_detail, fingerprint
from ..device.torch_tensors import array_of, can_be_written, materialized
from ..errors import ArgumentError, UnsupportedError
from ..layout import plan
from ..layout.planner.move import DEFAULT_MAX_BUFFER
from . import shards
from .autograd import entry_point

BUCKET_BYTES = 4 << 20
# From this size, a call of its own costs less than copying a gradient into a bucket and out again.
MIN_LONE_BYTES = 512 << 10

_CALL = "hp.torch.allreduce_gradients"


@entry_point
def allreduce_gradients(
    model: torch.nn.Module | Iterable[torch.Tensor], op: str = "sum", *, group: Group | None = None
) -> None:
    """Combine each parameter's gradient over the ranks, in place.

    Collective. Small gradients travel together, in buckets of 4 MiB. A gradient that only some ranks have is
    zero on the others, and one that no rank has stays None.

    Parameters
    ----------
    model : torch.nn.Module or iterable of torch.Tensor
        The parameters that all ranks have a copy of, in the same order. Leave out any that are cut.
    op : {"sum", "mean"}, default "sum"
        "sum" gives the gradient of the sum of the ranks' losses, and "mean" that of their mean.
    group : Group, optional
        The ranks that take part. The default is `hp.world()`.

    Examples
    --------
    >>> import torch
    >>> layer = torch.nn.Linear(3, 1)
    >>> layer(torch.ones(3)).backward()
    >>> hp.torch.allreduce_gradients(layer)
    >>> layer.weight.grad
    tensor([[2., 2., 2.]])
    """
    context = as_group(group).context
    with guard_collective(context, _CALL):
        if op not in ("sum", "mean"):
            raise ArgumentError(f'op must be "sum" or "mean", not {op!r}.')
        parameters = _used_anywhere(context, _parameters(model))
    with check_collective(context, _CALL) as agreement, torch.no_grad():
        gradients = _gradients(parameters)
        agreement.update(op=op, dtypes=_digest([gradient.dtype for gradient in gradients]))
        if context.size > 1:
            agreement.then(_prepare(context, gradients, op).run)


def _parameters(model: object) -> list[torch.Tensor]:
    if isinstance(model, torch.nn.Module):
        return [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
    given: list[Any] = (
        list(model) if isinstance(model, Iterable) and not isinstance(model, torch.Tensor) else [model]
    )
    for each in given:
        if not isinstance(each, torch.Tensor):
            raise UnsupportedError(f"{_CALL} takes a module or its parameters, not a {type(each).__name__}.")
    if not any(
        isinstance(each, torch.nn.Parameter) or each.requires_grad or each.grad is not None for each in given
    ):
        raise ArgumentError(
            f"{_CALL} got no parameters.\nPass those, not their gradients or a state_dict's values. "
            "A generator such as parameters() serves only once."
        )
    return list({id(each): each for each in given}.values())


def _used_anywhere(context: CommContext, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters that have a gradient on some rank. Collective."""
    used = [each.grad is not None for each in parameters]
    shapes = _digest([tuple(each.shape) for each in parameters])
    call = fingerprint(_CALL, {"parameters": len(parameters), "shapes": shapes})
    if not agree_on_detail(context, call, xxhash.xxh3_64_intdigest(bytes(used)) >> 2):
        used = allreduce_ints(context, np.array(used, np.int64)).tolist()
    return [each for each, is_used in zip(parameters, used, strict=True) if is_used]


def _gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return the gradients, each in memory that a sum can be written to."""
    gradients: dict[int, torch.Tensor] = {}
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            gradient = torch.zeros_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
        array_of(gradient)  # This refuses a sparse one, or a DTensor.
        if id(gradient) in gradients or not can_be_written(gradient):
            gradient = materialized(gradient)
        elif _has_an_alias(gradient):
            gradient.data = gradient.detach().clone()
        parameter.grad = gradients[id(gradient)] = gradient
    return [gradient.detach() for gradient in gradients.values()]


def _has_an_alias(gradient: torch.Tensor) -> bool:
    """Return whether the sum would reach another tensor that the user doesn't know to share the memory.

    Autograd gives one block to two parameters if views of them are added. A view is the user's own doing, as
    with gradients that are parts of one buffer.
    """
    storage = gradient.untyped_storage()  # It counts as one user, and the gradient as another.
    return gradient._base is None and torch._C._storage_Use_Count(storage._cdata) > 2


def _prepare(context: CommContext, gradients: list[torch.Tensor], op: str) -> PreparedMove:
    prepared = in_step(context, f"the data of {_CALL}")
    addends, everyone = addends_of(context.size), whole_on(range(context.size))

    def add_allreduce(tensor: torch.Tensor) -> None:
        (move,), block = plan(tuple(tensor.shape), addends, everyone).steps, array_of(tensor)
        prepared.add_move(move, block, block, DEFAULT_MAX_BUFFER, op)

    for gradient in gradients:
        if gradient.nbytes >= MIN_LONE_BYTES:
            add_allreduce(gradient)
    for dtype in dict.fromkeys(gradient.dtype for gradient in gradients):
        small = [each for each in gradients if each.dtype == dtype and 0 < each.nbytes < MIN_LONE_BYTES]
        buckets = [(bucket, [each.numel() for each in bucket]) for bucket in _buckets(small)]
        if not buckets:
            continue
        room = shards.empty((max(sum(sizes) for _, sizes in buckets),), small[0])
        for bucket, sizes in buckets:
            joined = room[: sum(sizes)]
            parts = [part.view(each.shape) for part, each in zip(joined.split(sizes), bucket, strict=True)]  # type: ignore[no-untyped-call]
            prepared.add_local(functools.partial(_copy, parts, bucket), array_of(joined))
            add_allreduce(joined)
            prepared.add_local(functools.partial(_copy, bucket, parts), array_of(joined))
    return prepared


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket, nbytes = list[torch.Tensor](), 0
    for gradient in gradients:
        if bucket and nbytes + gradient.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(gradient)
        nbytes += gradient.nbytes
    if bucket:
        yield bucket


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _digest(values: list[object]) -> str:
    return xxhash.xxh3_64_hexdigest(repr(values).encode())
