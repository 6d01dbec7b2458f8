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
# Every rank imports this module, and so the section that needs PyTorch is left to a fixture.
CLASSES = [
    thing
    for title in reference["SECTIONS"].keys() - {"PyTorch"}
    for _, thing in reference["public_objects"](title)
    if inspect.isclass(thing)
]
# These serve our other packages. Unlike a method, an attribute has no docstring that could say so.
INTERNAL_ATTRIBUTES = ["Group.context", "Group.is_guest", "Plan.steps"]


@pytest.fixture(scope="module")
def objects(torch):
    return dict(each for title in reference["SECTIONS"] for each in reference["public_objects"](title))


@pytest.fixture(scope="module")
def members(objects):
    classes = {name: kind for name, kind in objects.items() if inspect.isclass(kind)}
    return {
        f"{name}.{inner}": each for name in classes for inner, each in reference["members"](classes[name])
    }


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("path", reference["FILES"])
def test_generated_files_are_current(path):
    assert (ROOT / path).read_text() == reference["FILES"][path](), "Run python scripts/api_reference.py"


def test_every_exported_name_is_in_the_reference():
    page = (ROOT / "docs/api.md").read_text()
    names = [f"hp.{name}" for name in [*hp.__all__, "SplitModel", "torch"]]
    names += [f"device.{name}" for name in hp.device.__all__ if name not in hp.__all__]
    assert [name for name in names if not re.search(rf"{re.escape(name)}\b", page)] == []


def test_public_calls_have_numpydoc_docstrings(objects, members):
    problems = [f"{name} has no docstring" for name, member in members.items() if not member.__doc__]
    for name, call in (objects | members).items():
        if not (reference["is_constructed"](call) if inspect.isclass(call) else callable(call)):
            continue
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


def undocumented_attributes(thing):
    documented = set()
    for kind in (each for each in CLASSES if isinstance(thing, each)):
        documented |= {name for name, _ in reference["members"](kind)}
        for listed in reference["parse"](kind).params:
            documented |= set(listed.arg_name.split(", ")) if listed.args[0] == "attribute" else set()
    public = {name for name in dir(thing) if name[0] != "_"}
    internal = {name for name in public if reference["is_internal"](getattr(type(thing), name, None))}
    return {f"{type(thing).__name__}.{name}" for name in public - documented - internal}


@pytest.mark.mpi
def test_the_attributes_of_live_objects_are_in_the_reference(world, shared_path):
    layout = hp.Layout(world.mesh("x"), "x")
    t, plan = hp.distribute(np.arange(8.0), layout), hp.plan((8,), layout, layout)
    things = [
        world,
        layout,
        layout.mesh,
        plan,
        plan.costs("f4"),
        t,
        t.with_halo(1),
        hp.Redistribution(t, layout),
    ]
    things += [hp.DeviceTensor.empty(3, "f4", "cpu"), hp.device.pool_of("cpu"), hp.device.Stream("cpu")]
    things += [hp.Blocks("x"), hp.Cyclic("x"), hp.Segments("x", [4]), hp.Pipeline(shared_path)]
    found = set().union(*map(undocumented_attributes, things))
    assert sorted(found) == INTERNAL_ATTRIBUTES


def test_the_examples_run_on_two_ranks(objects, members, tmp_path):
    examples = [name for name, thing in (objects | members).items() if ">>>" in (thing.__doc__ or "")]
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
