"""Matches what a caller passes to a model's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ArgumentError, also_a
from ...layout import Shape
from ..graph.nodes import Graph, InputSpec
from ..value_info import ValueInfo


def by_name(graph: Graph, given: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Return the inputs by name. They may come in the model's order, by keyword, or as one dict."""
    names = [spec.name for spec in graph.inputs]
    if len(given) == 1 and isinstance(only := given[0], Mapping):
        given, named = [], {**only, **named}
    matched = dict(zip(names, given, strict=False))
    if len(given) > len(names) or not named.keys() <= set(names[len(given) :]):
        raise ArgumentError(
            f"The model's inputs are {names}, but it got {len(given)} in order and {list(named)} by name."
        )
    return {name: (matched | dict(named))[name] for name in names if name in matched or name in named}


def require_all(graph: Graph, inputs: Mapping[str, Any]) -> None:
    if missing := [spec for spec in graph.inputs if spec.name not in inputs]:
        raise ArgumentError(
            f"The model's input {missing[0].name!r}, {missing[0]}, was not given.\n"
            f"Give all of {[spec.name for spec in graph.inputs]}, in that order or by name."
        )


def fixed_shape(spec: InputSpec) -> Shape | None:
    extents = [extent for extent in spec.shape or () if isinstance(extent, int)]
    return tuple(extents) if spec.shape is not None and len(extents) == len(spec.shape) else None


def check_input(spec: InputSpec, value: ValueInfo) -> None:
    takes = f"The model's input {spec.name!r} is {spec}"
    if spec.shape is not None and len(spec.shape) != len(value.shape):
        raise ArgumentError(
            f"{takes}, with {len(spec.shape)} dimensions, but shape {value.shape} has {len(value.shape)}.\n"
            "Reshape the input: a convolution takes a batch, channels, and then the spatial dimensions."
        )
    for dim, (declared, extent) in enumerate(zip(spec.shape or (), value.shape, strict=False)):
        if isinstance(declared, int) and declared != extent:
            is_channels = dim == 1 and len(value.shape) > 2
            fault = f"{extent} channels" if is_channels else f"{extent} in dimension {dim}"
            remedy = "" if is_channels else ", or export the model with that dimension dynamic"
            raise ArgumentError(
                f"{takes}, but shape {value.shape} has {fault}.\nGive it {declared} there{remedy}."
            )
    if value.dtype != spec.dtype:
        message = f"{takes}, but it was given {value.dtype}.\nConvert it with .astype('{spec.dtype}')."
        raise also_a(ArgumentError, TypeError, message)
