"""Write the files that are made from docstrings and the registry: python scripts/api_reference.py

They are the API reference, the table of array operations, and the stub of ShardedTensor's declared methods.
"""

import inspect
import pkgutil
import re
import sys
from pathlib import Path

import docstring_parser

import hpcparallel as hp
from hpcparallel.tensor.registry import OPERATIONS, When, numpy_name

ROOT = Path(__file__).parent.parent

# Names under hpcparallel. "module:Class" is a class that users get from a call, and don't import.
SECTIONS = {
    "Layouts and plans": "Mesh Layout Blocks Cyclic Segments plan Plan layout.planner.transfer:Transfer "
    "layout.planner.costs:Costs layout.text.parse_layout mindspore",
    "Groups": "world group Group ANY Channel comm.messaging.mailbox:Sending comm.messaging.mailbox:Receiving "
    "comm.messaging.rpc:Future",
    "Tensors": "distribute from_local empty zeros ones full fromfunction arange linspace migrate "
    "ShardedTensor HaloTensor fft",
    "Random numbers": "random random:Generator",
    "Prepared moves": "Redistribution",
    "Fused functions": "fuse fusion:FusedFunction",
    "Files": "save load info create reshard storage:TensorInfo storage:PendingSave storage:TensorFile "
    "storage.resharding.converting:Summary storage.resharding.converting:FileSummary "
    "storage.resharding.converting:TensorSummary",
    "xarray": "open_dataset save_dataset gather_dataset",
    "PyTorch": "torch",
    "Series": "Series",
    "Pipelines": "Pipeline State DROP pipeline.manifests:StageReport",
    "Devices": "DeviceTensor device.pool_of device.Pool device.Stream",
    "Models": "SplitModel",
    "Traces": "trace",
    "Pictures": "report.new_figure report.save_figure report.plan_picture.draw_layout",
    "Testing": "testing.assert_allclose",
}
CONSTANTS = {
    "hp.ANY": "As the `src` of a receive, it takes a message from any rank.",
    "hp.DROP": "As a value that a stage returns, it removes that name from the state.",
}
REFERENCE_HEADING = """# API reference

`import hpcparallel as hp`. A collective call is made by every rank of its group. What this manual doesn't
name is internal, and may change. [Operations](operations.md) lists the NumPy functions that take a tensor,
and [NumPy code](numpy.md) describes `hpcparallel.numpy` and `hp.array_api`.

The examples are shown on 2 ranks, after `import numpy as np` and `world = hp.world()`.
`scripts/api_reference.py` makes this page from the docstrings.
"""
OPERATIONS_HEADING = """# Operations

Every elementwise ufunc and operator works on a ShardedTensor, and so do these functions. NumPy's other
functions, and its options that are not shown here, raise `UnsupportedError`, but `out=` takes a tensor.
[Tensors](tensors.md) says how results are laid out, and [NumPy code](numpy.md) what a rank holds.
`scripts/api_reference.py` makes this page from the registry.

"If moving" is collective only if an operand must be redistributed, or has a sum pending. "If pending" is
collective only if a sum is pending.
"""
COLLECTIVE = {
    When.ALWAYS: "yes",
    When.IF_MOVING: "if moving",
    When.IF_PENDING: "if pending",
    When.NEVER: "no",
}
STUB_HEADING = """# scripts/api_reference.py makes this file from the registry, for type checkers and editors.
# fmt: off
# ruff: noqa: E501
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ..device.blocks import Block
from .boundaries import Boundary, Halo
from .halo import HaloTensor
from .primitives.operands import Axis, TensorOrScalar
from .sharded import ShardedTensor

class ArrayMethods(NDArrayOperatorsMixin):"""


def parse(thing):
    return docstring_parser.parse(inspect.getdoc(thing) or "", docstring_parser.Style.NUMPYDOC)


def is_internal(thing):
    return (inspect.getdoc(thing) or "").startswith("Internal:")


def is_constructed(kind):
    """Users call a class only if its docstring says how."""
    return "\nParameters\n" in inspect.getdoc(kind)


def parameters(function):
    listed = list(inspect.signature(function).parameters.values())
    return [parameter for parameter in listed if parameter.name != "self"]


def arguments(function):
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(function)]
    return str(inspect.Signature(bare)).replace(repr(float), "float")


def members(kind):
    """Yield a class's public methods and properties, less those that a public base class has."""
    inherited = {name for base in kind.__bases__ if base.__name__ in hp.__all__ for name in dir(base)}
    ours = [base for base in kind.__mro__ if base.__module__.startswith("hpcparallel")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        member = getattr(kind, name, None)
        is_special = name in ("__call__", "__getitem__", "__setitem__") and member.__doc__
        is_code = inspect.isfunction(member) or inspect.ismethod(member) or is_property(member)
        if is_code and (is_special or name[0] != "_") and name not in inherited and not is_internal(member):
            yield name, member


def is_property(member):
    return hasattr(member, "fget") or hasattr(member, "attrname")  # The second is a cached_property.


def public_objects(section):
    """Yield the name and the object of each function, class and constant of a section."""
    for given in SECTIONS[section].split():
        thing = pkgutil.resolve_name(f"hpcparallel.{given}")
        name = (
            given.partition(":")[2]
            or ("hp." if given in [*hp.__all__, "SplitModel", "random", "torch"] else "hpcparallel.") + given
        )
        if inspect.ismodule(thing):
            for inner in thing.__all__:
                if inspect.isfunction(each := getattr(thing, inner)):
                    yield f"{name}.{inner}", each
        else:
            yield name, thing


def one_line(text):
    return " ".join((text or "").split())


def as_code(names, are_attributes):
    return ", ".join(f"`{'.' * are_attributes}{name}`" for name in names.split(", "))


def described(thing):
    """Return a docstring as Markdown paragraphs."""
    parsed = parse(thing)
    details = (parsed.long_description or "").split("\n\n")
    yield one_line(f"{parsed.short_description} {details[0]}")
    yield from details[1:]
    rows = [
        (as_code(each.arg_name, each.args[0] == "attribute"), each.type_name, each.description)
        for each in parsed.params
    ]
    rows += [("Returns", each.type_name, each.description) for each in parsed.many_returns]
    if rows:
        yield "\n".join(
            f"- {name}{f' (`{kind}`)' if kind else ''}{f': {one_line(text)}' if text else ''}"
            for name, kind, text in rows
        )
    if example := inspect.getdoc(thing).partition("\nExamples\n--------\n")[2]:
        yield f"```pycon\n{example}\n```"


def entry(name, thing):
    if name in CONSTANTS:
        yield from (f"### `{name}`", CONSTANTS[name])
        return
    is_class = inspect.isclass(thing)
    yield f"### `{name}{arguments(thing) if not is_class or is_constructed(thing) else ''}`"
    yield from described(thing)
    found = dict(members(thing)) if is_class else {}
    if properties := {inner: member for inner, member in found.items() if is_property(member)}:
        texts = {
            inner: (inspect.getdoc(member) or "").partition("\n\nReturns\n")[0]
            for inner, member in properties.items()
        }
        yield "\n".join(f"- `.{inner}`: {one_line(text)}" for inner, text in texts.items())
    for inner, member in found.items():
        if inner not in properties:
            yield f"#### `{thing.__name__}.{inner}{arguments(member)}`"
            yield from described(member)


def errors():
    yield "| Error | Is also | Meaning |\n|---|---|---|"
    for name in hp.__all__:
        if inspect.isclass(kind := getattr(hp, name)) and issubclass(kind, hp.Error | Warning):
            others = ", ".join(base.__name__ for base in kind.__bases__ if base is not hp.Error)
            yield f"| `hp.{name}` | {others} | {one_line(inspect.getdoc(kind))} |"


def reference():
    parts = [REFERENCE_HEADING.strip()]
    for section in SECTIONS:
        parts.append(f"## {section}")
        for name, thing in public_objects(section):
            parts += entry(name, thing)
    return "\n\n".join([*parts, "## Errors", "\n".join(errors())]) + "\n"


def operations():
    topics = {}
    for declared in OPERATIONS:
        if declared.numpy_functions:
            topics.setdefault(declared.function.__module__, []).append(declared)
    lines = [OPERATIONS_HEADING]
    for module in sorted(topics):
        lines.append(f"## {parse(sys.modules[module]).short_description.rstrip('.')}\n")
        lines.append("| Function | Also as | Collective | What it does |\n|---|---|---|---|")
        for declared in topics[module]:
            first, *others = (f"np.{numpy_name(f).removeprefix('numpy.')}" for f in declared.numpy_functions)
            method = declared.method or first.removeprefix("np.")
            if declared.method or inspect.isfunction(getattr(hp.ShardedTensor, method, None)):
                others.insert(0, f"t.{method}")
            aliases, summary = ", ".join(f"`{each}`" for each in others), parse(declared.function)
            call = f"`{first}{arguments(declared.function)}`"
            lines.append(
                f"| {call} | {aliases} | {COLLECTIVE[declared.collective]} | {summary.short_description} |"
            )
        lines.append("")
    return "\n".join(lines)


def stub():
    lines = [STUB_HEADING]
    for declared in sorted((each for each in OPERATIONS if each.method), key=lambda each: each.method):
        first, *rest = declared.signature.parameters.values()
        signature = declared.signature.replace(
            parameters=[first.replace(name="self", annotation=first.empty), *rest]
        )
        # The annotations are strings, which a signature prints in quotes.
        text = re.sub(r"(: |-> )'([^']*)'", r"\1\2", str(signature))
        lines += ["    @property"] * declared.is_property + [f"    def {declared.method}{text}: ..."]
    return "\n".join(lines) + "\n"


FILES = {"docs/api.md": reference, "docs/operations.md": operations, "hpcparallel/tensor/methods.pyi": stub}

if __name__ == "__main__":
    for path, make in FILES.items():
        (ROOT / path).write_text(make())
