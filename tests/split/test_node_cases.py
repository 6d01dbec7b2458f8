"""The onnx package's test cases for single operators. We didn't choose their attributes or inputs."""

import importlib.util
import warnings
from unittest import mock

import numpy as np
import onnx
import pytest
from networks import assert_same_result, one_process
from onnx.backend.test.case import node

import hpcparallel as hp

pytestmark = pytest.mark.mpi

# These are named like their modules in onnx.backend.test.case.node.
MODULES = """
    conv convtranspose maxpool averagepool pad resize batch_normalization concat
    add mul relu leakyrelu prelu sigmoid clip
"""
OLDER_NAMES = {"batch_normalization": "batchnorm"}
OPERATORS = set(MODULES.replace("_", "").split())


def collected():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in node.collect_testcases(None) if len(case.model.graph.node) == 1]


def operator_of(case):
    return case.model.graph.node[0].op_type.lower()


def listed_cases():
    """Making the cases of all operators takes seconds, so only those that are needed are imported."""
    for module in MODULES.split():
        is_there = importlib.util.find_spec(f"{node.__name__}.{module}")
        importlib.import_module(f"{node.__name__}.{module if is_there else OLDER_NAMES[module]}")
    with mock.patch.object(node, "import_recursive"):
        return [case for case in collected() if operator_of(case) in OPERATORS]


def prepared(case):
    """The model and its inputs. The package may write a newer file format than ONNX Runtime reads."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(model.ir_version, 10)
    return model, [np.asarray(each) for each in case.data_sets[0][0]]


def check(case, mode):
    model, inputs = prepared(case)
    split = hp.SplitModel(model, mode=mode)
    assert_same_result(split, one_process(model, *inputs), *inputs, note=f"{case.name}, mode {mode}")
    if operator_of(case) in OPERATORS and "training_mode" not in case.name:
        assert "layout changes: none" in split.explain(*inputs), case.name


def test_the_listed_operators_pass_their_cases_and_stay_cut(world):
    """Each rank count takes a fifth of the cases. The slow test takes them all."""
    cases = world.comm.bcast(listed_cases() if world.rank == 0 else None)
    assert set(map(operator_of, cases)) == OPERATORS
    for place, case in enumerate(cases[min(world.size, 5) - 1 :: 5]):
        check(case, ("H", "W", "COUT", "H", "W", "CIN", "N")[(place + world.size) % 7])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["H", "W", "CIN", "COUT"])
def test_every_operator_that_onnx_runtime_has_passes_its_cases(world, mode):
    passed = 0
    for case in world.comm.bcast(collected() if world.rank == 0 else None):
        try:
            model, inputs = prepared(case)
            tensors = inputs + one_process(model, *inputs)
        except Exception:  # a sequence input, or an operator that ONNX Runtime lacks
            assert operator_of(case) not in OPERATORS, case.name
            continue
        if all(isinstance(each, np.ndarray) and each.dtype.kind in "biuf" for each in tensors):
            check(case, mode)
            passed += 1
    assert passed > 500
