"""Which trials to run next, for `compare` and `sweep`. It reads the folder as a later report will."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

from gcu_zoo.errors import InputError
from gcu_zoo.report.baselines import check_baselines, find_pairs
from gcu_zoo.report.groups import Group, label_and_sort
from gcu_zoo.report.question import ReportOptions, question_for_fits
from gcu_zoo.report.sections import Collection, Section, collect
from gcu_zoo.report.selection import keep_best
from gcu_zoo.report.statistics import FEWEST_SEEDS
from gcu_zoo.report.verdict import Comparison, change_text, judge
from gcu_zoo.runs.result import FAILED
from gcu_zoo.runs.setting import Setting
from gcu_zoo.tables import printable

FIRST_SEEDS = range(FEWEST_SEEDS)
MOST_AUTOMATIC_SEEDS = 1000
Plan = TypeVar("Plan")  # A plan is what the caller needs to run a setting.


def check_max_seeds(max_seeds: object) -> None:
    if not (type(max_seeds) is int and FEWEST_SEEDS <= max_seeds <= MOST_AUTOMATIC_SEEDS):
        raise InputError(
            f"max_seeds must be a whole number from {FEWEST_SEEDS} to {MOST_AUTOMATIC_SEEDS:,}, "
            f"not {max_seeds!r}."
        )


def rival_settings(settings: Sequence[Setting], options: ReportOptions) -> list[Setting]:
    """Those of a sweep's settings that `--select` will choose among. It refuses a sweep with no verdict."""
    section = Section("", [Group(setting, []) for setting in settings], question_for_fits(options), [])
    label_and_sort(section.groups, section.question.selected)
    keep_best([section])
    check_baselines([section])
    pairs = find_pairs(section)
    if all(pair.baseline in (None, pair.group) for pair in pairs):
        why = next((f"{p.group.label} has no baseline: {p.why_none}" for p in pairs if p.why_none), None)
        raise InputError(f"--seeds auto has nothing to decide, as {why or 'the sweep has only a baseline'}.")
    return [rival.setting for group in section.groups if group.rivals[1:] for rival in group.rivals]


def chosen_by_tries(root: Path, plan_of: Callable[[Group], Plan | None]) -> list[Plan]:
    """The settings that are to run on fresh seeds. An activation whose every try was lost has none."""
    plans = []
    for group in (group for section in _read(root).sections for group in section.groups):
        if group.is_tuned and any(rival.finished for rival in group.rivals) and (plan := plan_of(group)):
            print(printable(f"The tries chose {group.best_try.label}."), flush=True)
            plans.append(plan)
    return plans


def further_seeds(
    root: Path, plan_of: Callable[[Group], Plan | None], max_seeds: int, jobs: int
) -> Iterator[list[tuple[Plan, int]]]:
    """Batches of trials, until every pair is decided or has `max_seeds`. Run each before taking the next.

    The first seeds have been run by then. `plan_of` gives None for a setting that the caller can't run.
    """
    asked, shown = set[tuple[str, str, int]](), set[str]()
    while True:
        wanted, open_pairs = dict[tuple[str, str, int], tuple[Group, int]](), []
        for section, comparisons in judge(_read(root)).items():
            for pair in (comparison for comparison in comparisons if comparison.sides):
                if (line := _progress(pair, section)) not in shown:
                    shown.add(line)
                    print(printable(line), flush=True)
                if pair.is_open and not _is_hopeless(pair.sides):
                    open_pairs.append((section, pair))
            # What an earlier call left unfinished goes on, whatever the verdict, because it counts as lost.
            for group in section.groups:
                for run in group.runs:
                    if run.status == FAILED and run.seed is not None and run.seed not in FIRST_SEEDS:
                        wanted[section.title, group.label, run.seed] = group, run.seed
        if wanted.keys() <= asked:
            step = max(1, jobs // (len(open_pairs) + 1))  # A batch has enough seeds that no job stands idle.
            for section, pair in open_pairs:
                shared = pair.sides[0].seeds
                room = max(0, min(step, max_seeds - len(shared)))
                for seed in islice((seed for seed in count() if seed not in shared), room):
                    lacking = [g for g in (pair.group, pair.baseline) if g and seed not in g.seeds]
                    if all(map(plan_of, lacking)):
                        wanted |= {(section.title, g.label, seed): (g, seed) for g in lacking}
        new = [trial for key, trial in wanted.items() if key not in asked]
        asked.update(wanted)
        if not new:
            return
        if batch := [(plan, seed) for group, seed in new if (plan := plan_of(group))]:
            yield sorted(batch, key=lambda trial: trial[1])


def _read(root: Path) -> Collection:
    found = collect(root, ReportOptions())
    keep_best(found.sections)
    return found


def _is_hopeless(sides: Sequence[Group]) -> bool:
    """More seeds can't help where a side mostly fails, or where neither side learns anything."""
    fails = any(2 * side.count(FAILED) >= len(side.runs) for side in sides)
    return fails or all(len(side.finished) == len(side.at_chance) for side in sides)


def _progress(pair: Comparison, section: Section) -> str:
    (group, base), metric = pair.sides, section.question.metric
    figure = f"{metric.words} {change}, " if (change := change_text(pair, metric)) else ""
    interval = f"95% interval {metric.change_interval(pair.test)}, " if pair.test else ""
    state = "undecided" if pair.is_open else pair.verdict
    return f"After {len(group.runs)} seeds, {group.label} against {base.label}: {figure}{interval}{state}."
