"""Completes an operation's docstring to numpydoc, so that a declaration needs only its summary."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

_Call = TypeVar("_Call", bound=Callable[..., Any])

# The parameters and results that many operations share.
_PARAMETERS = {
    "axis": ("int or tuple of int, optional", "The dimensions to work along. The default is all of them."),
    "casting": ("str", 'Which conversions are allowed, such as "safe" or "unsafe".'),
    "ddof": ("float", "The divisor is the number of elements minus `ddof`."),
    "dtype": ("dtype, optional", "The dtype of the result."),
    "keepdims": ("bool", "Whether the reduced dimensions stay, with extent 1."),
    "out": ("ShardedTensor, optional", "A tensor to write the result into."),
}
_RESULTS = {
    "TensorOrScalar": "ShardedTensor or scalar\n    A NumPy scalar on every rank if no dimension is left."
}
_HEADING = re.compile(r"\n\n(\w[\w ]*)\n-+\n")


def complete_docstring(
    function: Callable[..., Any], parameters: Sequence[inspect.Parameter], collective: str, numpy_name: str
) -> str:
    """Add the `collective` sentence, and the Parameters and Returns sections unless they are there."""
    text, *rest = _HEADING.split(inspect.getdoc(function) or "")
    summary, _, details = text.partition("\n\n")
    result = function.__annotations__["return"]
    sections = {
        "Parameters": "\n".join(_describe(parameter, numpy_name) for parameter in parameters),
        "Returns": "" if result == "None" else _RESULTS.get(result, result),
    } | dict(zip(rest[::2], rest[1::2], strict=True))
    paragraphs = [f"{title}\n{'-' * len(title)}\n{body}" for title, body in sections.items() if body]
    return "\n\n".join([summary, f"{collective} {details}".strip(), *paragraphs])


def _describe(parameter: inspect.Parameter, numpy_name: str) -> str:
    kind, meaning = _PARAMETERS.get(parameter.name, (parameter.annotation, f"As in `{numpy_name}`."))
    return f"{parameter.name} : {kind}\n    {meaning}"


def with_parameters(described: Mapping[str, str], returns: str) -> Callable[[_Call], _Call]:
    """Return a decorator that adds Parameters and Returns, for a family of functions that share them."""

    def complete(function: _Call) -> _Call:
        text, heading, examples = inspect.cleandoc(function.__doc__ or "").partition("\n\nExamples\n")
        names = [name for name in inspect.signature(function).parameters if name != "self"]
        listed = "\n".join(f"{name} : {described[name]}" for name in names)
        function.__doc__ = (
            f"{text}\n\nParameters\n----------\n{listed}\n\nReturns\n-------\n{returns}{heading}{examples}"
        )
        return function

    return complete
