"""Smooth a volume that no rank holds whole, and take its radial spectrum. Copy this to start your own job."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

import hpcparallel as hp

SIGMA = 2
RADIUS = 4 * SIGMA  # where gaussian_filter cuts off its kernel
BUILT_IN_SHAPE = (160, 192, 144)


def main(workdir: Path, source: tuple[str, str | None] | None = None) -> None:
    """Run the demo in `workdir`. `source` is a file and the name of a volume in it."""
    world = hp.world()
    slabs = hp.Layout(world.mesh("x"), "x")
    pipe = hp.Pipeline(workdir, params={"sigma": SIGMA, "input": source and identify(*source)})
    result = workdir / "result.h5"
    if source and Path(source[0]).resolve() == result.resolve():
        raise hp.ArgumentError(f"The result would replace the input, {result}. Use another work directory.")

    @pipe.stage
    def read(state: hp.State) -> dict[str, Any]:
        if source:
            return {"volume": hp.load(*source, slabs, dtype="float32")}
        return {"volume": hp.fromfunction(shells, BUILT_IN_SHAPE, slabs, "float32")}

    @pipe.stage(layouts={"volume": slabs})
    def smooth(state: hp.State) -> dict[str, Any]:
        volume = state["volume"]
        smoothed = volume.map(lambda block: ndimage.gaussian_filter(block, SIGMA), halo=RADIUS)
        return {"smoothed": smoothed, "before": middle_slice(volume), "volume": hp.DROP}

    @pipe.stage(layouts={"smoothed": slabs})
    def transform(state: hp.State) -> dict[str, Any]:
        # The spectrum spans more decades than single precision resolves.
        return {"spectrum": radial_spectrum(hp.fft.fftn(state["smoothed"].astype("float64")))}

    state = pipe.run()
    hp.save(result, {"smoothed": state["smoothed"], "spectrum": state["spectrum"]})
    after = middle_slice(state["smoothed"])
    if world.rank == 0:
        print(f"{'stage':<10}{'seconds':>9}{'bytes moved':>16}")
        for report in pipe.reports:
            print(f"{report.name:<10}{report.seconds:>9.2f}{report.bytes_moved:>16,}")
        print(f"Wrote {result}")
        draw(state["before"], after, state["spectrum"], workdir / "result.png")


def identify(path: str, name: str | None) -> dict[str, Any]:
    """Return what identifies this input, so that a checkpoint is never resumed for a changed one."""
    volume = hp.info(path, name)
    if len(volume.shape) != 3 or 0 in volume.shape:
        raise hp.ArgumentError(f"The demo needs a 3-D volume, but {volume.name!r} has shape {volume.shape}.")
    file = Path(path).resolve()
    status = file.stat()
    return {"path": file, "name": volume.name.strip("/"), "size": status.st_size, "time": status.st_mtime_ns}


def shells(i: Any, j: Any, k: Any) -> Any:
    """Return the built-in volume: nested shells under a fine texture, which smoothing removes."""
    x, y, z = (index / extent - 0.5 for index, extent in zip((i, j, k), BUILT_IN_SHAPE, strict=True))
    distance = np.sqrt(x**2 + y**2 + z**2)
    return (distance < 0.45) * (1.0 + (np.cos(50 * distance) > 0)) + 0.5 * np.sin(i * j + j * k + k * i)


def radial_spectrum(modes: hp.ShardedTensor) -> Any:
    """Return the mean power over the frequency vectors whose length rounds to 0, 1, 2 and so on."""
    count = min(modes.shape) // 2 + 1
    frequencies = [np.minimum(modes.coords(dim), n - modes.coords(dim)) for dim, n in enumerate(modes.shape)]
    radius = np.rint(np.sqrt(sum(k**2 for k in np.ix_(*frequencies)))).astype(int).ravel()
    power = np.abs(modes.local).ravel() ** 2
    mine = [np.bincount(radius, weights, count)[:count] for weights in (power, None)]
    total, vectors = modes.group.allreduce(np.array(mine, float))
    return total / vectors


def middle_slice(volume: hp.ShardedTensor) -> Any:
    return volume[:, :, volume.shape[2] // 2].gather()


def draw(before: Any, after: Any, spectrum: Any, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        path.unlink(missing_ok=True)
        print("Skipped the picture, which needs the plot extra: pip install '.[plot]' in the checkout")
        return
    figure = Figure(figsize=(12, 4), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, values, title in ((left, before, "Input"), (middle, after, f"Smoothed, sigma {SIGMA}")):
        axes.imshow(values.T, origin="lower", cmap="gray", vmin=before.min(), vmax=before.max())
        axes.set(title=title, xlabel="dimension 0", ylabel="dimension 1")
    right.plot(spectrum)
    right.set(title="Radial spectrum", xlabel="frequency r", ylabel="mean $|F|^2$")
    right.set_yscale("log" if (spectrum > 0).any() else "linear")
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")
