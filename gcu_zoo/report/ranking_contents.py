"""What a ranking says: its opening sentences, its grid of places, and each task's figures."""

from collections.abc import Sequence
from statistics import stdev
from typing import Any

from gcu_zoo.report.document import Answer, Block, Bullets, Heading, Picture, Table
from gcu_zoo.report.groups import show
from gcu_zoo.report.metrics import BLANK
from gcu_zoo.report.ranking import RESAMPLES, Ranking, Standing, TaskScores
from gcu_zoo.report.verdict import all_of, listed

_BASELINE = "relu"
_METHOD = (
    "On a task, each activation is tested against each rival by Welch's t-test on their seeds, with Holm's "
    "correction over its rivals, at 5%. It ties with those that it can't be told from, which doesn't make "
    "them equal. A seed that diverged or raised counts as the task's worst. Where a task's figures are "
    "positive and span more than tenfold, their logarithms are used, and means are geometric. A rank goes by "
    f"the mean of the seeds, and is averaged over {RESAMPLES:,} resamplings of them, so near ties share "
    "their places. The interval of a mean rank resamples the tasks too. Neither it nor the tests cover the "
    "luck of the search for each activation's settings."
)


def ranking_lines(ranking: Ranking) -> list[str]:
    return [line for label in _subjects(ranking) for line in _sentences(ranking, label)]


def ranking_blocks(ranking: Ranking, plots: Sequence[Picture]) -> list[Block]:
    first, *others = ranking_lines(ranking)
    blocks: list[Block] = [Heading(2, ranking.title), Answer(first)]
    blocks += [Bullets(lines)] if (lines := [*ranking.warnings, *others]) else []
    blocks += [places_table(ranking), _figures_table(ranking), *plots]
    for number, task in enumerate(ranking.tasks):
        if task.description:
            labels = [label for label in _subjects(ranking) if label in ranking.standings]
            lines = [_on_task(task, label, ranking.standings[label][number]) for label in labels]
            blocks += [Heading(3, task.name), task.description, *([Bullets(lines)] if lines else [])]
        if task.picture_caption:
            blocks.append(Picture(f"{task.name}/picture", f"task {task.name}", task.picture_caption))
    return [*blocks, Heading(3, "How the ranking is made"), *filter(None, [ranking.method, _METHOD])]


def places_table(ranking: Ranking) -> Table:
    rows, shades = [], {}
    for row, (label, rank) in enumerate(ranking.mean_ranks.items()):
        places = [standing.places for standing in ranking.standings[label]]
        cost = f"{ranking.costs[label]:.2f}" if label in ranking.costs else BLANK
        spans = [f"{first}–{last}" if first < last else str(first) for first, last in places]
        rows.append([label, f"{rank.value:.1f} ({rank.low:.1f}–{rank.high:.1f})", *spans, cost])
        for column, (first, last) in enumerate(places, 2):
            shades[row, column] = 1 - ((first + last) / 2 - 1) / max(len(ranking.complete) - 1, 1)
    caption = (
        "Each activation's place on each task, where 1 is best. A range is a tie: the seeds can't tell those "
        f"places apart. The mean rank has its 95% interval. {ranking.cost_caption}"
    )
    return Table(["Activation", "Mean rank", *(t.name for t in ranking.tasks), "Cost"], rows, caption, shades)


def ranking_rows(ranking: Ranking) -> list[dict[str, Any]]:
    """Those of ranking.csv, best first. An activation that lacks a task has its figures, and no rank."""
    rows = []
    for label in _in_order(ranking):
        rank = ranking.mean_ranks.get(label)
        row: dict[str, Any] = {
            "activation": label,
            "mean_rank": rank and rank.value,
            "mean_rank_low": rank and rank.low,
            "mean_rank_high": rank and rank.high,
            "cost": ranking.costs.get(label),
        }
        for number, task in enumerate(ranking.tasks):
            entry = task.entries.get(label)
            first, last = ranking.standings[label][number].places if rank else (None, None)
            columns = {
                task.metric_name: entry and task.typical(label),
                "sd": stdev(entry.finished) if entry and entry.finished[1:] else None,
                "seeds": entry and len(entry.values),
                "lost_seeds": entry and entry.values.count(None),
                "rank": rank and rank.by_task[number],
                "first_place": first,
                "last_place": last,
            }
            row |= {f"{task.name}_{name}": value for name, value in columns.items()}
        rows.append(row)
    return rows


def _in_order(ranking: Ranking) -> list[str]:
    return list(dict.fromkeys([*ranking.mean_ranks, *ranking.labels]))


def _subjects(ranking: Ranking) -> list[str]:
    """The user's activations. Where none was named, the leader and GCU."""
    return ranking.own or list(
        dict.fromkeys([*_in_order(ranking)[:1], *{"gcu"}.intersection(ranking.labels)])
    )


def _sentences(ranking: Ranking, label: str) -> list[str]:
    if label not in ranking.mean_ranks:
        missing = [task.name for task in ranking.tasks if label not in task.entries]
        return [f"{label} is not ranked, because it has no result on {all_of(missing)}."]
    rank = ranking.mean_ranks[label]
    standings = list(zip((task.name for task in ranking.tasks), ranking.standings[label], strict=True))

    def clauses(**tasks: list[str]) -> str:
        return "; ".join(f"{w.replace('_', ' ')} on {all_of(names)}" for w, names in tasks.items() if names)

    overall = clauses(
        wins=[name for name, s in standings if not s.ahead and not s.tied],
        ties_for_first=[name for name, s in standings if not s.ahead and s.tied],
        loses_to_a_rival=[name for name, s in standings if s.ahead],
    )
    lines = [
        f"{label} {overall}.",
        f"Among {len(ranking.complete)} activations, {label} has a mean rank of {rank.value:.1f} "
        f"(95% interval {rank.low:.1f} to {rank.high:.1f}).",
    ]
    if label != _BASELINE and _BASELINE in ranking.complete:
        against = clauses(
            better=[name for name, s in standings if _BASELINE in s.behind],
            tied=[name for name, s in standings if _BASELINE in s.tied],
            worse=[name for name, s in standings if _BASELINE in s.ahead],
        )
        lines.append(f"Against {_BASELINE}, {label} is {against}.")
    return lines


def _on_task(task: TaskScores, label: str, standing: Standing) -> str:
    point = ", ".join(f"{key} {show(value)}" for key, value in task.entries[label].point.items())
    sides = {"is behind": standing.ahead, "ties with": standing.tied, "is ahead of": standing.behind}
    relations = "; ".join(f"{words} {listed(rivals)}" for words, rivals in sides.items() if rivals)
    figure = f"{label}: {task.metric_name} {_figure(task, label)}{point and ', at '}{point}."
    return f"{figure} It {relations}." if relations else figure


def _figures_table(ranking: Ranking) -> Table:
    header = [
        f"{t.name}: {t.metric_name} ({'lower' if t.mode == 'min' else 'higher'})" for t in ranking.tasks
    ]
    rows = [[label, *(_figure(task, label) for task in ranking.tasks)] for label in _in_order(ranking)]
    caption = "The mean of the seeds that finished, and which way is better. Only a full row is ranked."
    return Table(["Activation", *header], rows, caption)


def _figure(task: TaskScores, label: str) -> str:
    if label not in task.entries:
        return BLANK
    if (typical := task.typical(label)) is None:
        return "diverged"
    lost = task.entries[label].values.count(None)
    return f"{typical:#.3g}".removesuffix(".") + (f" ({lost} lost)" if lost else "")
