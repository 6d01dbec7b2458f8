"""The generated files are current, every public name is documented, and the docstrings' examples run."""

import inspect
import re
import runpy

import numpy as np
import pytest
from jobs import ROOT, script_on, succeeded

import hpcparallel as hp

SCRIPT = ROOT / "scripts/api_reference.py"
reference = runpy.run_path(SCRIPT)
OBJECTS = {
    name: thing for title in reference["SECTIONS"] for name, thing in reference["public_objects"](title)
}
MEMBERS = {
    f"{name}.{inner}": member
    for name, kind in OBJECTS.items()
    if inspect.isclass(kind)
    for inner, member in reference["members"](kind)
}
CALLS = {
    name: thing
    for name, thing in (OBJECTS | MEMBERS).items()
    if (reference["is_constructed"](thing) if inspect.isclass(thing) else callable(thing))
}


@pytest.mark.parametrize("path", reference["FILES"])
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == reference["FILES"][path](), "Run python scripts/api_reference.py"


def test_every_exported_name_is_in_the_reference():
    page = (ROOT / "docs/api.md").read_text()
    names = [f"hp.{name}" for name in [*hp.__all__, "SplitModel"]]
    names += [f"device.{name}" for name in hp.device.__all__ if name not in hp.__all__]
    assert [name for name in names if not re.search(rf"{re.escape(name)}\b", page)] == []


def test_public_calls_have_numpydoc_docstrings():
    problems = [f"{name} has no docstring" for name, member in MEMBERS.items() if not member.__doc__]
    for name, call in CALLS.items():
        parsed = reference["parse"](call)
        listed = [each.arg_name for each in parsed.params if each.args[0] == "param"]
        documented = {word.strip("* ") for names in listed for word in names.split(",")}
        if documented != (taken := {parameter.name for parameter in reference["parameters"](call)}):
            problems.append(f"{name} takes {sorted(taken)}, but documents {sorted(documented)}")
        returns = not inspect.isclass(call) and inspect.signature(call).return_annotation not in (
            None,
            "None",
        )
        if returns and not parsed.returns:
            problems.append(f"{name} has no Returns")
        if not re.match("Collective|Not collective|Needs no MPI", parsed.long_description or ""):
            problems.append(f"{name} doesn't say whether it is collective")
    assert problems == []


@pytest.mark.mpi
def test_the_attributes_of_live_objects_are_in_the_reference(world):
    layout = hp.Layout(world.mesh("x"), "x")
    t = hp.distribute(np.arange(8.0), layout)
    on_device = hp.DeviceTensor.empty(3, "f4", "cpu")
    for thing in (world, layout, layout.mesh, hp.plan((8,), layout, layout), t, t.with_halo(1), on_device):
        kinds = [
            (name, kind)
            for name, kind in OBJECTS.items()
            if inspect.isclass(kind) and isinstance(thing, kind)
        ]
        text = "\n".join(line for name, kind in kinds for line in reference["entry"](name, kind))
        internal = getattr(thing, "_INTERNAL", ())
        public = [
            name
            for name in dir(thing)
            if name[0] != "_"
            and name not in internal
            and not reference["is_internal"](getattr(type(thing), name, None))
        ]
        assert [name for name in public if not re.search(rf"`(\w+)?\.{name}\b|, {name}\b", text)] == [], type(
            thing
        )


def test_the_examples_run_on_two_ranks(tmp_path):
    examples = [name for name, thing in (OBJECTS | MEMBERS).items() if ">>>" in (thing.__doc__ or "")]
    main_calls = (
        "Mesh Layout plan world distribute from_local ShardedTensor Redistribution save load Pipeline"
    )
    assert {f"hp.{name}" for name in main_calls.split()} <= set(examples)
    script = """
        import doctest, inspect, pkgutil, runpy
        reference, world = runpy.run_path(sys.argv[1]), hp.world()
        things = {n: x for title in reference["SECTIONS"] for n, x in reference["public_objects"](title)}
        for name in sys.argv[2:]:
            owner, _, member = name.rpartition(".")
            thing = things[name] if name in things else getattr(things[owner], member)
            os.makedirs(name, exist_ok=True)
            os.chdir(name)
            names = {"hp": hp, "np": np, "world": world}
            test = doctest.DocTestParser().get_doctest(inspect.getdoc(thing), names, name, None, 0)
            assert not doctest.DocTestRunner().run(test, out=sys.stderr.write).failed, name
            os.chdir("..")
    """
    succeeded(script_on(2, script, SCRIPT, *examples, cwd=tmp_path, timeout=120))
