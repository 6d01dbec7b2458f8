"""The XDMF file of a series, as XML and in the reader that ParaView uses."""

import xml.etree.ElementTree as ET

import h5py
import ml_dtypes
import numpy as np
import pytest
from files import on_first

import hpcparallel as hp

pytestmark = pytest.mark.mpi

TIMES = [-1.2345678901234567e-100, 0.1, 1 / 3]
NAMES = ["fields/u", "a <&> \"'%b", "a:b", "é ", "\N{GREEK SMALL LETTER RHO}"]
DTYPES = [*"?bBhHiIqQefdg", ">f8", ">u8", ml_dtypes.bfloat16]
SPACING, ORIGIN = (0.5, 0.25, 2.0), (1.0, -2.0, 3.0)


def shown(shape, index):
    field = np.arange(np.prod(shape)).reshape(shape) + index
    return {
        **{name: field + at / 2 for at, name in enumerate(NAMES)},
        **{f"as {at}": field.astype(dtype) for at, dtype in enumerate(DTYPES)},
        "large": (field.astype("u8") << 40).astype(">u8"),
        "flow": np.stack([field, -field, field / 2], -1),
    }


@pytest.fixture(params=[(7,), (3, 4), (2, 5, 4)], ids=str)
def shape(request):
    return request.param


@pytest.fixture
def folder(shared_path, shape):
    path, ndim = shared_path / "a:b <&> 5%b", len(shape)
    hidden = {"energy": 1.5, "wave": np.zeros(shape, complex), "table": np.arange(2)}
    hp.Series(path, spacing=9, origin=ORIGIN[:ndim]).write(2, shown(shape, 2) | hidden, time=TIMES[2])
    series = hp.Series(path, spacing=SPACING[:ndim])
    for index in (0, 1):
        series.write(
            index, shown(shape, index) | hidden, time=TIMES[index], compression="gzip" if index else None
        )
    return path


def test_the_structure(folder, shape):
    grids, padding = ET.parse(folder / "series.xdmf").findall("Domain/Grid/Grid"), 3 - len(shape)
    assert [float(grid.find("Time").get("Value")) for grid in grids] == TIMES
    for index, grid in enumerate(grids):
        assert grid.find("Topology").get("Dimensions").split() == [*"1" * padding, *map(str, shape)]
        origin, spacing = (tuple(map(float, item.text.split()[padding:])) for item in grid.find("Geometry"))
        assert (origin, spacing) == (ORIGIN[: len(shape)], SPACING[: len(shape)])
        expected = shown(shape, index)
        for attribute in grid.findall("Attribute"):
            path, name = attribute[0].text.split(":")
            assert name.isascii()
            assert (attribute.get("AttributeType") == "Vector") == (attribute.get("Name") == "flow")
            with h5py.File(folder / path) as file:
                np.testing.assert_array_equal(file[name], expected.pop(attribute.get("Name")).astype(float))
        assert expected == {}


def test_a_lost_file_is_written_again(world, shared_path):
    series = hp.Series(shared_path)
    series.write(0, {"energy": 1.5})
    on_first(world, (shared_path / "series.xdmf").unlink)
    series.write(1, {"energy": 2.5})
    assert [time.get("Value") for time in ET.parse(shared_path / "series.xdmf").iter("Time")] == [
        "0.0",
        "1.0",
    ]


@pytest.mark.slow
def test_vtk_reads_it(folder, shape):
    reader = pytest.importorskip("vtkmodules.vtkIOXdmf2").vtkXdmfReader()
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkCommonExecutionModel import vtkStreamingDemandDrivenPipeline

    reader.SetFileName(str(folder / "series.xdmf"))
    reader.UpdateInformation()
    assert list(reader.GetOutputInformation(0).Get(vtkStreamingDemandDrivenPipeline.TIME_STEPS())) == TIMES
    for index, time in enumerate(TIMES):
        reader.UpdateTimeStep(time)
        image, ndim = reader.GetOutputDataObject(0), len(shape)
        assert image.GetDimensions() == (*shape[::-1], 1, 1)[:3]
        assert image.GetSpacing()[:ndim] == SPACING[:ndim][::-1]
        assert image.GetOrigin()[:ndim] == ORIGIN[:ndim][::-1]
        for name, values in shown(shape, index).items():
            found = vtk_to_numpy(image.GetPointData().GetArray(name))
            np.testing.assert_array_equal(found.reshape(values.shape), values.astype(float), name)
