"""Keep each activation's best values of some keys, such as its learning rate, by a figure of their own."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.report.groups import Group, short_names, show
from gcu_zoo.report.metrics import Metric
from gcu_zoo.report.question import TUNING_SEED
from gcu_zoo.report.sections import Section
from gcu_zoo.runs.setting import BASIC_KEYS, CONV, DENSE, OPTIONAL_KEYS, identity, value_of

# With 16 tries, two fall this near to each end of a range.
_EDGE = 1 / 8


def keep_best(sections: Sequence[Section]) -> None:
    """Leave in each section that asks for it only the chosen groups, each with its `rivals`."""
    fits = [group for section in sections if not section.has_trials for group in section.groups]
    known = {*BASIC_KEYS, *OPTIONAL_KEYS, *(name for group in fits for name in group.setting)}
    for section in sections:
        keys, chooser = section.question.selected, section.question.chooser
        if not chooser:
            continue
        for key in () if section.has_trials else keys:
            _check(section.groups, key, known, chooser)
        grids = defaultdict(list)
        for group in section.groups:
            grids[identity({k: v for k, v in group.setting.items() if k not in keys})].append(group)
        before = sum(len(group.runs) for group in section.groups)
        section.groups = [_chosen(grid, section, chooser) for grid in grids.values()]
        if unused := before - sum(len(group.tried_runs) for group in section.groups):
            section.notes.append(f"Runs left out, at settings that the tries did not choose: {unused}.")


def _chosen(grid: list[Group], section: Section, chooser: Metric) -> Group:
    """Where there are tries, they alone choose, and only the other seeds count."""
    tries = {group.on_seeds({TUNING_SEED}): group for group in grid if TUNING_SEED in group.seeds}
    best = max(tries or grid, key=lambda group: _merit(group, chooser))
    if not tries:
        best.rivals = grid
        return best
    fresh = tries[best].on_seeds(tries[best].seeds - {TUNING_SEED})
    details = {key: words for key, words in best.details.items() if key not in section.question.ranges}
    return replace(fresh, details=details, rivals=list(tries), is_tuned=True)


def selection_warnings(section: Section) -> list[str]:
    question, lines = section.question, []
    if not question.chooser:
        return []
    for group in (group for group in section.groups if group.finished):
        label = group.label_without(question.selected)
        for key, name in key_names(section).items():
            ends = question.ranges.get(key)
            if note := _range_note(group.setting[key], *ends) if ends else _grid_note(group, key):
                lines.append(f"The {name} chosen for {label} is {note}.")
    if not any(group.rivals[1:] for group in section.groups) and section.groups[1:]:
        return [f"Each row has one {' and '.join(key_names(section).values())}, so nothing was chosen here."]
    if section.fact("split") == "val":
        lines.append(
            "There is no test split. These figures come from the split that chose them, and run high."
        )
    if question.chooser == question.metric:
        lines.append(
            f"The choice went by {question.metric.name} itself, so these figures are too good, and p is too "
            "sure. Select by a figure from other data."
        )
    return lines


def key_names(section: Section) -> dict[str, str]:
    """The selected keys, each as the user wrote it."""
    keys = section.question.selected
    return short_names(keys) if section.has_trials else dict(zip(keys, keys, strict=True))


def _merit(group: Group, chooser: Metric) -> tuple[float, ...]:
    """Highest for the best. In the mean, a run that diverged or failed scores the worst there is."""
    if not group.finished:
        return (0,)
    sign, worst = (-1, chooser.bounds[1]) if chooser.lower_is_better else (1, chooser.bounds[0])
    values = group.values(chooser.name)
    with_lost = values + [worst] * (len(group.runs) - len(values))
    return 1, sign * fmean(with_lost), -group.lost_share, sign * fmean(values)


def _range_note(chosen: float, low: float, high: float) -> str:
    """Says when a better value may lie outside a tuned range."""
    place = math.log(chosen / low) / math.log(high / low) if low > 0 else (chosen - low) / (high - low)
    if _EDGE < place < 1 - _EDGE:
        return ""
    beyond = "lower" if place < 0.5 else "higher"
    return f"at the edge of its range: {show(chosen)}, of {show(low)} to {show(high)}, so try {beyond}"


def _grid_note(group: Group, key: str) -> str:
    """Says when a better value may lie outside the grid."""
    chosen, values = value_of(group.setting, key), [value_of(rival.setting, key) for rival in group.rivals]
    if all(value == chosen for value in values):
        return "the only value tried"
    if not all(type(value) in (int, float) for value in values) or min(values) < chosen < max(values):
        return ""
    side, beyond = ("lowest", "lower") if chosen == min(values) else ("highest", "higher")
    return f"at the edge of the grid: {show(chosen)} is the {side} tried, so try {beyond}"


def _check(groups: Sequence[Group], key: str, known: set[str], chooser: Metric) -> None:
    if key not in known:
        meant = [name for name in sorted(known) if name.endswith(f".{key}")]
        if meant:
            raise InputError(f"--select takes a key's full name, such as {meant[0]}.")
        raise unknown_name("--select key", key, known)
    if key in (CONV, DENSE, "model.arch", "data.dataset", "data.fingerprint"):
        raise InputError(f"--select chooses a value within an activation, model and data set, so not {key}.")
    for run in (run for group in groups for run in group.finished):
        if run.result.get("val_is_test", True):
            raise InputError(
                f"--select needs a validation split that is not the test split, and {run.folder} validated "
                "on its test split. Train with --data.val_fraction 0.1, or report without --select."
            )
        value = run.result.get(chooser.name)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise InputError(f"--select needs {chooser.name}, which the result.json of {run.folder} lacks.")
