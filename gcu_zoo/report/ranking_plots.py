"""The plots of a ranking: the mean ranks, and every seed of every task."""

import math
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from gcu_zoo.report.plots import STYLE, Plot, plain_text
from gcu_zoo.report.ranking import Ranking

_COLUMNS, _MOST_TASKS = 3, 24


def ranking_plots(ranking: Ranking) -> list[Plot]:
    if not ranking.complete:
        return []
    with rc_context(STYLE):
        return [
            ("ranks", "Mean ranks, with their 95% intervals over tasks and seeds.", _mean_ranks(ranking)),
            ("seeds", "Each dot is a seed that finished. Further right is better.", _seeds(ranking)),
        ]


def _mean_ranks(ranking: Ranking) -> Figure:
    figure = Figure(figsize=(6.4, 0.9 + 0.24 * len(ranking.complete)), layout="constrained")
    axes = figure.subplots()
    for row, (label, rank) in enumerate(ranking.mean_ranks.items()):
        axes.plot([rank.low, rank.high], [row, row], color=_colour(ranking, label))
        axes.plot(rank.value, row, "o", color=_colour(ranking, label))
    axes.set_xlabel("mean rank (1 is best)")
    _label_rows(axes, ranking)
    return figure


def _seeds(ranking: Ranking) -> Figure:
    tasks = ranking.tasks[:_MOST_TASKS]
    columns = min(_COLUMNS, len(tasks))
    rows = math.ceil(len(tasks) / columns)
    size = 1.2 + 3 * columns, rows * (0.8 + 0.17 * len(ranking.complete))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False).flatten()
    for axes, task in zip(grid, tasks, strict=False):
        for row, label in enumerate(ranking.mean_ranks):
            values = task.entries[label].finished
            axes.plot(values, [row] * len(values), ".", color=_colour(ranking, label), alpha=0.6)
        axes.set_title(plain_text(f"{task.name}: {task.metric_name}"))
        axes.set_xscale("log" if task.is_logarithmic else "linear")
        axes.xaxis.set_inverted(task.mode == "min")
    for axes in grid[len(tasks) :]:
        axes.set_axis_off()
    _label_rows(grid[0], ranking)
    return figure


def _label_rows(axes: Any, ranking: Ranking) -> None:
    axes.set_yticks(range(len(ranking.complete)), list(map(plain_text, ranking.mean_ranks)))
    axes.set_ylim(len(ranking.complete) - 0.5, -0.5)


def _colour(ranking: Ranking, label: str) -> str:
    return "#D55E00" if label in ranking.own else "#0072B2"
