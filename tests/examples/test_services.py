"""The parameter server, and the simulation that streams to analysis ranks."""

import json

import h5py
import numpy as np
import pytest
from jobs import ROOT, python_on, succeeded
from scipy import ndimage

EXAMPLES = ROOT / "scripts" / "examples"


def test_the_parameter_server_finds_the_weights():
    job = succeeded(python_on(3, EXAMPLES / "parameter_server.py", "--steps=80"))
    assert "After 160 updates" in job.stdout
    np.testing.assert_allclose(json.loads(job.stdout.partition("are ")[2]), [3, -1, 0.5, 2], atol=1e-4)


@pytest.mark.exhaustive
def test_every_frame_is_analysed_once_across_a_restart(tmp_path):
    for ranks, steps in ((4, 1), (2, 3)):
        options = ("--size=23", f"--steps={steps}", f"--out={tmp_path}")
        job = succeeded(python_on(ranks, EXAMPLES / "streaming_analysis.py", *options))
    assert "resuming" in job.stderr
    u, expected = np.fromfunction(lambda i, j: i * j % 7, (23, 23)), []
    for _ in range(3 * 8):
        u = ndimage.uniform_filter(u, 3, mode="wrap")
        expected.append(u.std())
    with h5py.File(tmp_path / "analysis.h5") as file:
        np.testing.assert_allclose(file["contrast"], expected, rtol=1e-10)
