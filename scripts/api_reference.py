"""Write docs/api.md from the docstrings: python scripts/api_reference.py"""

import inspect
from pathlib import Path

import hpcparallel as hp
from hpcparallel.comm.messaging.mailbox import Receiving, Sending
from hpcparallel.comm.messaging.rpc import Future
from hpcparallel.storage.saving import PendingSave, TensorFile
from hpcparallel.storage.stored import TensorInfo

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
HEADING = """# API reference

`import hpcparallel as hp`. A collective call is made by every rank of its group. What this manual doesn't
name is internal, and may change. `scripts/api_reference.py` makes this page from the docstrings.
"""
SECTIONS = {
    "Layouts and plans": "Mesh Layout Blocks Cyclic Segments plan Plan mindspore",
    "Groups": "world group Group Channel",
    "Tensors": "distribute from_local empty zeros full fromfunction ShardedTensor HaloTensor fft",
    "Prepared moves": "Redistribution",
    "Files": "save load info create reshard",
    "Pipelines": "Pipeline State",
    "Devices and models": "DeviceTensor SplitModel",
}
CONSTRUCTED = {
    "Mesh",
    "Layout",
    "Blocks",
    "Cyclic",
    "Segments",
    "Group",
    "Pipeline",
    "Redistribution",
    "SplitModel",
}
# These serve other packages of ours, and so have no underscore.
INTERNAL = {"check_parts", "cut", "meet", "memory", "place", "wait_or_withdraw"}
RETURNED = {"Groups": (Sending, Receiving, Future), "Files": (TensorInfo, PendingSave, TensorFile)}


def arguments(function):
    signature = inspect.signature(function)
    bare = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in signature.parameters.items()
        if name != "self"
    ]
    return str(inspect.Signature(bare)).replace(repr(float), "float")


def members(kind):
    """The public ones that have a docstring, less those that a public base class already lists."""
    inherited = {name for base in kind.__bases__ if base.__name__ in hp.__all__ for name in dir(base)}
    ours = [base for base in reversed(kind.__mro__) if base.__module__.startswith("hpcparallel")]
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        if (name == "__call__" or name[0] != "_") and name not in inherited | INTERNAL:
            member = getattr(kind, name)
            if (inspect.isroutine(member) or isinstance(member, property)) and member.__doc__:
                yield name, member


def entries(name, thing):
    if inspect.ismodule(thing):
        for inner, function in inspect.getmembers(thing, inspect.isfunction):
            if inner in thing.__all__:
                yield from entries(f"{name}.{inner}", function)
        return
    is_made_by_users = not inspect.isclass(thing) or name.removeprefix("hp.") in CONSTRUCTED
    yield f"### `{name}{arguments(thing) if is_made_by_users else ''}`\n\n{inspect.getdoc(thing)}\n"
    for inner, member in members(thing) if inspect.isclass(thing) else ():
        call = "" if isinstance(member, property) else arguments(member)
        yield f"- `.{inner}{call}`: {' '.join(inspect.getdoc(member).split())}"
    if inspect.isclass(thing):
        yield ""


def errors():
    yield "## Errors\n\n| Error | Is also | Meaning |\n|---|---|---|"
    for name in hp.__all__:
        if inspect.isclass(kind := getattr(hp, name)) and issubclass(kind, hp.Error | Warning):
            others = ", ".join(base.__name__ for base in kind.__bases__ if base is not hp.Error)
            yield f"| `hp.{name}` | {others} | {inspect.getdoc(kind)} |"


def page():
    parts = [HEADING]
    for title, names in SECTIONS.items():
        parts.append(f"## {title}\n")
        things = {f"hp.{name}": getattr(hp, name) for name in names.split()}
        things |= {kind.__name__: kind for kind in RETURNED.get(title, ())}
        for name, thing in things.items():
            parts += entries(name, thing)
    return "\n".join([*parts, *errors(), ""]).replace("\n\n\n", "\n\n")


if __name__ == "__main__":
    PAGE.write_text(page())
