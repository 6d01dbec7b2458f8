"""Five whole programs on NumPy, Dask, Heat and hpcparallel. Run it through `scripts/bench/peers programs`.

Each library has two cores, and the settings of programs/best.json. Every run's results must match NumPy's.
"""

import argparse
import contextlib
import json
import random
import statistics
import tempfile
from pathlib import Path

import numpy as np
from programs import PROGRAMS, trial
from programs.libraries import CORES, LIBRARIES, NUMPY, OURS
from timing import Targets, show_time

from hpcparallel.report import new_figure, print_table, save_figure

BEST = Path(__file__).parent / "programs" / "best.json"
# In seconds: the search stops a trial at the first, and repeats one under the second, as those are noisy.
PATIENCE, SHORT = 90, 3


def choices_of(program, library):
    return {"cores": CORES[library]} | PROGRAMS[program].CHOICES[library]


def best_settings(program, library):
    """Return the last search's settings, or else the first of each choice."""
    first = {name: values[0] for name, values in choices_of(program, library).items()}
    return first | json.loads(BEST.read_text()).get(program, {}).get(library, {})


def describe(settings):
    return ", ".join(f"{name}: {value}" for name, value in settings.items())


@contextlib.contextmanager
def prepared(program):
    """Give a folder with the inputs, and with NumPy's results."""
    with tempfile.TemporaryDirectory(dir=".") as name:
        trial.write_inputs(program, folder := Path(name))
        trial.run(program, NUMPY, best_settings(program, NUMPY), folder)
        yield folder


def checked(program, library, settings, folder, limit=900):
    found, tolerance = trial.run(program, library, settings, folder, limit), PROGRAMS[program].TOLERANCE
    if not found.error <= tolerance:
        raise SystemExit(
            f"{program} on {library} ({describe(settings)}) differs from NumPy by {found.error:.1e}, "
            f"where {tolerance:g} is allowed."
        )
    return found


def search(program, library, folder):
    """Try every value of one setting at a time, until no single change is faster. Store the best."""
    times = {}

    def once(settings):
        try:
            return checked(program, library, settings, folder, PATIENCE).seconds
        except TimeoutError:
            return np.inf

    def seconds(settings):
        if (text := describe(settings)) not in times:
            first = once(settings)
            times[text] = min(first, once(settings)) if first < SHORT else first
            outcome = show_time(times[text]) if first < np.inf else f"stopped after {PATIENCE} s"
            print(f"{program}, {library}, {text}: {outcome}", flush=True)
        return times[text]

    best, last = best_settings(program, library), None
    while best != last:
        last = best
        for name, values in choices_of(program, library).items():
            best = min((best | {name: value} for value in values), key=seconds)
    stored = json.loads(BEST.read_text())
    stored.setdefault(program, {})[library] = best
    BEST.write_text(json.dumps(stored, indent=2) + "\n")


def measure(program, libraries, repeats):
    """Return each library's median figures, and its largest error. They take turns in a shuffled order."""
    trials, rng = {library: [] for library in libraries}, random.Random(0)
    with prepared(program) as folder:
        for _ in range(repeats):
            for library in rng.sample(libraries, len(libraries)):
                trials[library].append(checked(program, library, best_settings(program, library), folder))
    return {
        library: trial.Trial(*np.median(each, axis=0))._replace(error=max(one.error for one in each))
        for library, each in trials.items()
    }


def speed_up(figures, seconds=lambda each: each.seconds):
    """Return our speed-up over the fastest of the others."""
    return min(seconds(each) for name, each in figures.items() if name != OURS) / seconds(figures[OURS])


def show(results):
    rows = [
        (
            PROGRAMS[program].TITLE,
            library,
            show_time(each.seconds),
            show_time(each.warm_up),
            f"{each.peak_mib:,.0f} MiB",
            f"{each.error:.0e}",
            describe(best_settings(program, library)),
        )
        for program, figures in results.items()
        for library, each in figures.items()
    ]
    print_table(("Program", "Library", "Time", "Warm-up", "Peak of a process", "Error", "Settings"), rows)


def judge(results):
    def with_warm_up(each):
        return each.seconds + each.warm_up

    targets, gains = Targets(), list(map(speed_up, results.values()))
    cold = [speed_up(figures, with_warm_up) for figures in results.values()]
    rows = [(PROGRAMS[name].TITLE, *pair, 1) for name, *pair in zip(results, gains, cold, strict=True)]
    if len(results) == len(PROGRAMS):
        rows.append(("Geometric mean", *map(statistics.geometric_mean, (gains, cold)), 3))
    for work, gain, cold_gain, bound in rows:
        detail = f"{cold_gain:.2f} with everyone's warm-up"
        targets.at_least(f"{work}: speed-up over the best peer", gain, bound, detail)
    targets.show()


def draw(results, path):
    figure = new_figure(2.4 * len(results) + 1, 2.8)
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (program, figures) in zip(panels, results.items(), strict=True):
        seconds = [each.seconds for each in figures.values()]
        bars = axes.barh(list(figures), seconds, color=["C0" if name == OURS else "0.7" for name in figures])
        axes.bar_label(bars, [f"{each:.3g}" for each in seconds], padding=3)
        axes.set(xlim=(0, 1.3 * max(seconds)), xticks=[])
        axes.set_title(f"{PROGRAMS[program].TITLE}\nspeed-up {speed_up(figures):.1f}", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.yaxis.set_inverted(True)
    note = "Seconds on two cores, after a warm-up, at the best settings. Speed-ups are over the best peer."
    figure.supxlabel(note, fontsize=10, wrap=True)
    save_figure(figure, path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--search", action="store_true", help="look for the best settings, and store them")
    parser.add_argument("--plot", help="the picture to write")
    options = parser.parse_args()
    if options.search:
        for program in options.programs:
            with prepared(program) as folder:
                for library in options.libraries:
                    search(program, library, folder)
        return
    results = {program: measure(program, options.libraries, options.repeats) for program in options.programs}
    show(results)
    if OURS in options.libraries and len(options.libraries) > 1:
        judge(results)
        if options.plot:
            draw(results, options.plot)
            print(f"Wrote {options.plot}")


if __name__ == "__main__":
    main()
