import os

import h5py
import numpy as np
import pytest
from jobs import cli, only_exhaustive, python_on, succeeded
from scipy import ndimage

import hpcparallel as hp


def expected_from(volume):
    smoothed = ndimage.gaussian_filter(volume.astype("f4"), 2)
    power = np.abs(np.fft.fftn(smoothed.astype("f8"))) ** 2
    k = np.meshgrid(*(np.fft.fftfreq(n, 1 / n) for n in volume.shape), indexing="ij", sparse=True)
    radius = np.rint(np.sqrt(sum(part**2 for part in k))).astype(int)
    return smoothed, ndimage.mean(power, radius, range(min(volume.shape) // 2 + 1))


def assert_result(folder, smoothed, spectrum):
    with h5py.File(folder / "result.h5") as file:
        np.testing.assert_array_equal(file["smoothed"][...], smoothed, strict=True)
        np.testing.assert_allclose(file["spectrum"][...], spectrum, rtol=1e-7)


@pytest.fixture(scope="module")
def brain(test_data):
    with h5py.File(test_data / "mni152_t1.h5") as file:
        return expected_from(file["t1"][...])


@pytest.fixture
def small(tmp_path):
    with h5py.File(tmp_path / "a: b.h5", "w") as file:
        file["g/v"] = np.random.default_rng(0).random((5, 9, 6))
        file["flat"] = np.zeros((4, 4))
        file["text"] = np.full((2, 2, 2), b"ab")
    return tmp_path / "a: b.h5"


@pytest.mark.parametrize("ranks", [3, *map(only_exhaustive, (1, 2, 4, 7))])
def test_the_mri_volume_matches_scipy_and_numpy(ranks, brain, test_data, tmp_path):
    succeeded(cli("demo", "-n", ranks, "--input", f"{test_data}/mni152_t1.h5:t1", "--workdir", tmp_path))
    assert_result(tmp_path, *brain)


def test_the_built_in_volume_in_the_default_folder(tmp_path):
    from hpcparallel import demo

    job = succeeded(cli("demo", "-n", 2, cwd=tmp_path))
    assert_result(
        tmp_path / "hpcparallel-demo", *expected_from(np.fromfunction(demo.shells, demo.BUILT_IN_SHAPE))
    )
    assert (tmp_path / "hpcparallel-demo/result.png").read_bytes().startswith(b"\x89PNG")
    halos = 2 * 8 * 192 * 144 * 4
    moved = {line.split()[0]: line.split()[-1] for line in job.stdout.splitlines()}
    assert moved["read"] == "0"
    assert halos <= int(moved["smooth"].replace(",", "")) < 2 * halos


def test_it_resumes_on_other_ranks_but_never_for_a_changed_input(small, tmp_path, exhaustive):
    arguments = ("demo", "--input", f"{small}:g/v", "--workdir", tmp_path / "w")
    succeeded(cli(*arguments, "-n", 7 if exhaustive else 1))
    (tmp_path / "w/result.h5").unlink()
    (tmp_path / "w/checkpoint-000003.h5").unlink()
    resumed = succeeded(python_on(2, "-m", "hpcparallel", *arguments))
    assert "resuming after smooth" in resumed.stderr
    with h5py.File(small) as file:
        assert_result(tmp_path / "w", *expected_from(file["g/v"][...]))
    os.utime(small, ns=(0, small.stat().st_mtime_ns + 1000))
    stale = cli(*arguments)
    assert stale.returncode == 1
    assert "other params" in stale.stderr


@pytest.mark.mpi
def test_the_result_never_replaces_the_input(shared_path):
    from hpcparallel import demo

    hp.save(shared_path / "result.h5", {"v": np.ones((2, 2, 2))})
    with pytest.raises(hp.ArgumentError, match="would replace the input"):
        demo.main(shared_path, (str(shared_path / "result.h5"), "v"))


def test_without_the_plot_extra_it_skips_the_picture(small, tmp_path):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    job = succeeded(
        cli("demo", "--input", f"{small}:g/v", "--workdir", tmp_path, env={"PYTHONPATH": tmp_path})
    )
    assert "Skipped the picture" in job.stdout
    assert not (tmp_path / "result.png").exists()


@pytest.mark.parametrize(
    ("given", "workdir", "message"),
    [
        ("absent.h5:v", "w", "absent.h5: No such file"),
        only_exhaustive("a: b.h5:v", "w", "has no dataset 'v'"),
        only_exhaustive("a: b.h5", "w", "name the one you mean"),
        only_exhaustive(f"{__file__}:v", "w", "is not an HDF5 file"),
        only_exhaustive("a: b.h5:flat", "w", "needs a 3-D volume"),
        only_exhaustive("a: b.h5:text", "w", "can't be converted to float32"),
        ("a: b.h5:g/v", "a: b.h5/w", "Can't use the work directory"),
    ],
)
def test_bad_input_gives_one_error(small, given, workdir, message):
    job = cli("demo", "-n", 2, "--input", given, "--workdir", workdir, cwd=small.parent)
    assert (job.returncode, job.stderr.count(message)) == (1, 1), job.stderr
    assert "Traceback" not in job.stderr
