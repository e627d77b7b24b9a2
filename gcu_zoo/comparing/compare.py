"""`compare`: a verdict on any task, from the user's own training function."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from joblib import effective_n_jobs

from gcu_zoo.comparing.batches import Batches, stored_trials
from gcu_zoo.comparing.grid import (
    Cell,
    Point,
    check_count,
    entries_of,
    grid_points,
    label_of,
    labelled,
    seed_list,
    trial_setting,
)
from gcu_zoo.comparing.trial import Trial
from gcu_zoo.comparing.tuning import tuning_points, tuning_ranges
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import user_path
from gcu_zoo.report.baselines import plain_name
from gcu_zoo.report.groups import NATIVE, Group
from gcu_zoo.report.question import TUNING_SEED, ReportOptions, keys_to_choose, metric_mode, selecting_mode
from gcu_zoo.report.stopping import FIRST_SEEDS, check_max_seeds, chosen_by_tries, further_seeds
from gcu_zoo.report.writing import Report, load_report
from gcu_zoo.runs.comparison import ComparisonRecord
from gcu_zoo.runs.setting import CONV, identity


def compare(
    train: Callable[[Trial], Mapping[str, Any]],
    activations: Iterable[Any] | Mapping[str, Any],
    *,
    out: str | Path,
    metric: str,
    mode: str | None = None,
    seeds: int | Iterable[int] | Literal["auto"] = 5,
    max_seeds: int = 30,
    tune: Mapping[str, tuple[float, float]] | None = None,
    tries: int = 16,
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    select: str | None = None,
    baseline: Any = None,
    jobs: int = 1,
    select_mode: str | None = None,
    bounds: tuple[float | None, float | None] | None = None,
    detect: float | None = None,
    paired: bool = False,
    version: str | None = None,
) -> Report:
    """Train with each activation, tuned alike and on several seeds, and say which is better.

    A trial that has ended is kept in `out`. It runs again only if its code, a value that the code uses, or a
    file or an environment variable that it read has changed. Each trial has its own copies of the variables
    that `train` uses, so a network built outside `train` starts every trial the same.

    Args:
        train: Takes a trial, which has `activation`, `seed`, `params`, `folder` and `log(step, values)`.
            Returns a dict of numbers. Python's, NumPy's and torch's generators are seeded before the call.
        activations: Names, classes, functions or any labels that `train` understands. Each reaches it as
            given. A dict gives each a label, as in `{"wave": lambda x: x * x.sin()}`.
        out: The folder for the trials and the report.
        metric: The returned figure that the verdict goes by.
        mode: "max" if a higher `metric` is better, and "min" if a lower one is. It is needed unless the name
            is a certain one, such as `mse` or `test_accuracy`.
        seeds: How many, counted from 0, or the seeds themselves. "auto" adds seeds until each activation is
            better than, worse than or equivalent to the baseline.
        max_seeds: Where "auto" gives up.
        tune: Ranges, such as `{"lr": (1e-4, 1e-1)}`. Every activation tries the same points in them, at one
            seed, and its best by `select` then runs on fresh seeds. Positive ranges are on a log scale.
        tries: How many such points.
        grid: Lists of values, such as `{"lr": [1e-3, 1e-2]}`, of which every combination is tried. A list of
            dicts gives the points one by one. With `tune`, each point is tuned and compared on its own.
        select: A returned figure, from validation data, by which each activation keeps its best point.
            Without it, the activations are compared at each point of the grid.
        baseline: The activation to compare with, or a list of several. By default "native" or "relu" where
            one is there, and else the first.
        jobs: How many trials run at once, through joblib. -1 uses every core, or all of a cluster.
        select_mode: As `mode`, for `select`. It is needed unless that is the metric on another split, such as
            `val_score`, or has a certain name.
        bounds: The least and the most that `metric` can be, at which intervals are cut. None is no limit.
        detect: The difference that matters. An activation whose interval lies within it is equivalent to the
            baseline.
        paired: Whether a seed means the same split or fold for every activation. They are then compared seed
            by seed.
        version: Your own name for the state of `train` and its data. Trials then run again when it changes,
            and not when the code or the data does.

    Returns:
        The report on all the current trials in `out`. Print it, or let a notebook show it.
    """
    _check(train, metric, select, jobs)
    ReportOptions(mode=mode, select_mode=select_mode, detect=detect, paired=paired)  # It refuses bad ones.
    mode = metric_mode(metric, mode)
    named, ranges = labelled(activations), tuning_ranges(tune)
    points = _points(grid_points(grid), ranges, tries, select)
    is_automatic = isinstance(seeds, str) and seeds == "auto"
    first_seeds = FIRST_SEEDS if is_automatic else seed_list(seeds)
    check_max_seeds(max_seeds)
    check_count(len(named) * len(points) * (1 if ranges else len(first_seeds)))
    needed = [metric, *([select] if select and (ranges or points[1:]) else [])]
    if select and needed[1:]:
        selecting_mode(select, select_mode, metric, mode)  # The report would refuse only after the training.
    root = user_path(out).resolve()
    if root.exists() and not root.is_dir():
        raise InputError(f"out must be a folder, and {root} is a file.")

    record = ComparisonRecord(
        name=getattr(getattr(train, "func", train), "__name__", type(train).__name__),
        metric=metric,
        mode=mode,
        select=select,
        select_mode=select_mode,
        bounds=_stored_bounds(bounds),
        detect=detect,
        paired=bool(paired),
        anytime=is_automatic,
        ranges=ranges,
        # Automatic seeds need a choice that stays, so a grid's points are then tried as tuned ones are.
        tried_points=[identity(entries_of(p)) for p in points] if select and (ranges or is_automatic) else [],
        grid_keys=list(points[0]),
    )
    stored = [run.setting for run in stored_trials(root) if run.setting]
    # An unknown baseline is refused before anything is written.
    _baselines(baseline, named, [setting[CONV] for setting in stored])

    batches = Batches(root, record, named, needed)
    with batches.open(train, points, jobs, version):
        kept = [setting[CONV] for setting in stored if not record.why_outdated(setting)]
        record.baselines = _baselines(baseline, named, kept)
        _run(batches, points, first_seeds, max_seeds if is_automatic else None, jobs)
        return load_report(root)


def _run(
    batches: Batches, points: Sequence[Point], seeds: Sequence[int], max_seeds: int | None, jobs: int
) -> None:
    """The tries, then the first seeds, and with `max_seeds` as many more as it takes."""
    root, record = batches.root, batches.record
    cells: list[Cell] = [(label, point) for point in points for label in batches.activations]
    by_setting = {identity(trial_setting(cell, record)): cell for cell in cells}

    def cell_of(group: Group) -> Cell | None:
        return by_setting.get(identity(group.setting))

    if record.ranges or (record.tried_points and keys_to_choose(list(map(entries_of, points)))):
        batches.run([(cell, TUNING_SEED) for cell in cells])
        cells = chosen_by_tries(root, cell_of)
    # Seed by seed, so that a comparison that is stopped has about as many of each activation.
    batches.run([(cell, seed) for seed in seeds for cell in cells])
    for batch in further_seeds(root, cell_of, max_seeds, effective_n_jobs(jobs)) if max_seeds else ():
        batches.run(batch)


def _points(
    grid: list[dict[str, Any]], ranges: Mapping[str, Sequence[float]], tries: int, select: str | None
) -> list[dict[str, Any]]:
    if select in (*grid[0], *ranges):
        raise InputError(
            f"select names a figure that train returns, such as 'val_loss', not the key {select!r}."
        )
    if not ranges:
        return grid
    if not select:
        raise InputError(
            "tune needs select: a figure from validation data, such as 'val_loss', to choose by."
        )
    if both := ranges.keys() & grid[0].keys():
        raise InputError(f"{min(both)} is in both tune and grid. Give it in one of them.")
    tuned = tuning_points(ranges, tries)
    check_count(len(grid) * len(tuned))
    return grid_points([point | values for point in grid for values in tuned])


def _check(train: object, metric: object, select: object, jobs: object) -> None:
    if not callable(train):
        raise InputError(f"train must be a function that takes a trial, not {type(train).__name__}.")
    if not (metric and isinstance(metric, str) and isinstance(select, str | None)):
        raise InputError("metric and select each name one figure that train returns, such as 'psnr'.")
    if not isinstance(jobs, int) or not jobs:
        raise InputError(f"jobs must be a whole number other than 0, not {jobs!r}.")


def _stored_bounds(bounds: tuple[float | None, float | None] | None) -> list[float | None] | None:
    match bounds:
        case None:
            return None
        case [int() | float() | None as low, int() | float() | None as high] if (
            low is None or high is None or low < high
        ):
            return [end if end is not None and math.isfinite(end) else None for end in (low, high)]
    raise InputError(
        f"bounds must be the least and the most that the metric can be, such as (0, 1), not {bounds!r}."
    )


def _baselines(baseline: Any, named: Mapping[str, Any], kept: Sequence[str]) -> list[str]:
    """Their labels. With none, the report takes its own default."""
    known = {plain_name(label) for label in (*named, *kept)}
    if baseline is None:
        return [] if known & {NATIVE, "relu"} else list(named)[:1]
    labels = []
    for choice in baseline if isinstance(baseline, list | tuple) else [baseline]:
        same = (label for label, given in named.items() if given is choice and not isinstance(choice, str))
        if plain_name(label := next(same, None) or label_of(choice)) not in known:
            raise unknown_name("baseline", label, {*named, *kept})
        labels.append(label)
    return labels
