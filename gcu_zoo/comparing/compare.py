"""`compare`: a verdict on any task, from the user's own training function."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gcu_zoo.comparing.batches import Batches, stored_trials
from gcu_zoo.comparing.grid import grid_points, label_of, labelled, seed_list
from gcu_zoo.comparing.trial import Trial
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import user_path
from gcu_zoo.report.baselines import plain_name
from gcu_zoo.report.groups import NATIVE
from gcu_zoo.report.question import MODES, Request
from gcu_zoo.report.writing import Report, load_report
from gcu_zoo.runs.comparison import ComparisonRecord
from gcu_zoo.runs.setting import CONV


def compare(
    train: Callable[[Trial], Mapping[str, Any]],
    activations: Iterable[Any] | Mapping[str, Any],
    *,
    out: str | Path,
    metric: str,
    mode: str = "max",
    seeds: int | Iterable[int] = 5,
    grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    select: str | None = None,
    baseline: Any = None,
    jobs: int = 1,
    select_mode: str | None = None,
    bounds: tuple[float | None, float | None] | None = None,
    detect: float | None = None,
    version: str | None = None,
) -> Report:
    """Train with each activation, seed and point of a grid, and say which activation is better.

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
        mode: "max" if a higher `metric` is better, and "min" if a lower one is.
        seeds: How many, counted from 0, or the seeds themselves.
        grid: Lists of values, such as `{"lr": [1e-3, 1e-2]}`, of which every combination is tried. A list of
            dicts gives the points one by one.
        select: A returned figure, from validation data, by which each activation keeps its best point of the
            grid. Without it, the activations are compared at each point.
        baseline: The activation to compare with, or a list of several. By default "native" or "relu" where
            one is there, and else the first.
        jobs: How many trials run at once, through joblib. -1 uses every core, or all of a cluster.
        select_mode: As `mode`, for `select`. By default a name such as `val_loss` or `val_acc` tells, and
            for any other it is `mode`.
        bounds: The least and the most that `metric` can be, at which intervals are cut. None is no limit.
        detect: Where two activations aren't distinguishable, the report counts the seeds that would detect
            a difference of this size. By default about 1% of the baseline's mean.
        version: Your own name for the state of `train` and its data. Trials then run again when it changes,
            and not when the code or the data does.

    Returns:
        The report on all the current trials in `out`. Print it, or let a notebook show it.
    """
    _check(train, metric, mode, select, select_mode, jobs, detect)
    named, points, seeds = labelled(activations), grid_points(grid), seed_list(seeds)
    if select in points[0]:
        raise InputError(
            f"select names a figure that train returns, such as 'val_loss', not the key {select!r}."
        )
    needed = [metric, *([select] if select and points[1:] else [])]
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
        grid_keys=list(points[0]),
    )
    stored = [run.setting for run in stored_trials(root) if run.setting]
    _baselines(
        baseline, named, [setting[CONV] for setting in stored]
    )  # It refuses before anything is written.

    batches = Batches(root, record, named, needed)
    with batches.open(train, points, jobs, version):
        kept = [setting[CONV] for setting in stored if not record.why_outdated(setting)]
        record.baselines = _baselines(baseline, named, kept)
        batches.run(points, seeds)
        return load_report(root)


def _check(
    train: object,
    metric: object,
    mode: str,
    select: object,
    select_mode: str | None,
    jobs: object,
    detect: float | None,
) -> None:
    if not callable(train):
        raise InputError(f"train must be a function that takes a trial, not {type(train).__name__}.")
    if not (metric and isinstance(metric, str) and isinstance(select, str | None)):
        raise InputError("metric and select each name one figure that train returns, such as 'psnr'.")
    for name, value in ("mode", mode), ("select_mode", select_mode or MODES[0]):
        if value not in MODES:
            raise unknown_name(name, value, MODES)
    if not isinstance(jobs, int) or not jobs:
        raise InputError(f"jobs must be a whole number other than 0, not {jobs!r}.")
    Request(detect=detect)  # It refuses what the report would refuse after the training.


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
