"""Draws a trace: what each rank did over time, and the bytes that passed between ranks."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np

from ..dtypes import Array
from ..report import new_figure, one_line, save_figure
from ..report.plan_picture import draw_traffic
from .parts import NOBODY, Part, parts_of
from .summary import TraceSummary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = 900
_COLOURS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#aa3377", "#ee7733", "#332288")
_OTHER, _WAITING = len(_COLOURS), len(_COLOURS) + 1


def draw_trace(summary: TraceSummary, path: str) -> None:
    settings, times = summary.settings, Counter[str]()
    for key, totals in summary.of_kind("call"):
        times[key.name] += totals.time - totals.waited
    names = [name for name, _ in times.most_common(len(_COLOURS))]
    shares = np.zeros((settings.bands, _WAITING + 1, _COLUMNS))
    for part in parts_of(settings):
        band = part.rank // settings.band
        members = min(settings.band, settings.ranks - band * settings.band)
        shares[band] += _shares(part, names, summary.end) / members
    figure = new_figure(13, 4.4)
    timeline, traffic = figure.subplots(1, 2, width_ratios=(3, 1))
    _draw_lanes(timeline, shares, names, summary)
    draw_traffic(traffic, summary.traffic, settings.band)
    save_figure(figure, path)


def _shares(part: Part, names: list[str], end: int) -> Array:
    """Return the share of each column's time that a rank spent in each colour."""
    colours = np.array(
        [
            _WAITING if key.kind == "wait" else names.index(key.name) if key.name in names else _OTHER
            for key in part.keys
        ],
        int,
    )
    is_move = np.array([key.kind == "move" for key in part.keys], bool)
    steps = np.zeros((_WAITING + 1, _COLUMNS + 2))
    for events in part.events():
        events = events[~is_move[events["key"]] & (events["thread"] == 0)]
        stop = np.where(events["duration"] < 0, end, events["start"] + events["duration"])
        is_nested = events["parent"] != NOBODY
        waiting = events["brief"] / np.maximum(stop - events["start"], 1)  # spread over its call
        for times, sign in ((events["start"], 1), (stop, -1)):
            place = np.minimum(times / end, 1) * _COLUMNS
            _add_steps(steps, colours[events["key"]], place, sign * (1 - waiting))
            _add_steps(steps, np.full(len(place), _WAITING), place, sign * waiting)
            _add_steps(steps, colours[events["parent"][is_nested]], place[is_nested], -sign)
    return steps.cumsum(axis=1)[:, :_COLUMNS].clip(0, 1)


def _add_steps(steps: Array, rows: Array, places: Array, height: Array | int) -> None:
    """Add to the differences of each row a step at a place that may lie within a column."""
    columns, within = np.divmod(places, 1)
    np.add.at(steps, (rows, columns.astype(int)), height * (1 - within))
    np.add.at(steps, (rows, columns.astype(int) + 1), height * within)


def _draw_lanes(axes: "Axes", shares: Array, names: list[str], summary: TraceSummary) -> None:
    """Fill each column of each lane from below, with each colour's share of its time."""
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    band, colours = summary.settings.band, [*_COLOURS, "#bbbbbb", "#dd2222", "white"]
    heights = np.linspace(1.1, -0.1, max(6, 384 // len(shares)))[:, None, None]
    lanes = (heights >= shares.cumsum(axis=1)[:, None]).sum(axis=2)
    lanes[:, (heights.ravel() < 0) | (heights.ravel() > 1)] = len(colours) - 1
    extent = 0, summary.end / 1e9, len(shares) * band - 0.5, -0.5
    palette, highest = ListedColormap(colours), len(colours) - 0.5
    image = lanes.reshape(-1, _COLUMNS)
    axes.imshow(
        image, palette, vmin=-0.5, vmax=highest, extent=extent, aspect="auto", interpolation="nearest"
    )
    grouped = f" (a lane is the mean of {band:,} ranks)" if band > 1 else ""
    axes.set_title(f"Share of the time in each call{grouped}", fontsize=10)
    axes.set(xlabel="seconds", ylabel="rank")
    axes.locator_params(axis="y", integer=True, min_n_ticks=1)
    outside = "your own code, or not kept" if summary.dropped else "your own code"
    labels = [
        *zip(names, colours, strict=False),
        *zip(("other calls", "waiting", outside), colours[_OTHER:], strict=True),
    ]
    patches = [Patch(facecolor=colour, edgecolor="0.4", linewidth=0.5) for _, colour in labels]
    texts = [one_line(name) for name, _ in labels]
    legend = axes.legend(
        patches, texts, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=5, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
