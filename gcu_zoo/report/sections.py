"""Sort the runs under a folder into sections, each with its groups and its question."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.report.groups import Group, group_runs, label_and_sort
from gcu_zoo.report.metrics import IMAGE_METRICS, Metric
from gcu_zoo.report.question import (
    TUNING_SEED,
    Question,
    ReportOptions,
    question_for_fits,
    question_for_trials,
    trial_metric,
)
from gcu_zoo.runs.comparison import TASK, ComparisonRecord, comparison_folder
from gcu_zoo.runs.folder import RESULT_FILE
from gcu_zoo.runs.result import FAILED
from gcu_zoo.runs.stored import Run, find_runs, with_current_code_entries

_SECTION_KEYS = ("data.dataset", "model.arch", "data.fingerprint")


@dataclass(eq=False)
class Section:
    """The settings that share tables and plots: those of one network and data set, or of one `compare`."""

    title: str
    groups: list[Group]
    question: Question
    metrics: list[Metric]  # These are all the figures that its runs have.
    notes: list[str] = field(default_factory=list)
    folder: str = ""  # A `compare` ran in this folder, within the report's.

    @property
    def has_trials(self) -> bool:
        return TASK in self.groups[0].setting

    def fact(self, name: str) -> Any:
        return next((value for group in self.groups if (value := group.fact(name)) is not None), None)


@dataclass
class Collection:
    root: Path
    sections: list[Section]
    unplaced: list[Run]  # The setting of these runs is unknown.
    repeats: list[tuple[Run, Run]]  # Each repeat comes with the run that counts in its place.

    @property
    def groups(self) -> list[Group]:
        """Those that a selection passed over too."""
        return list(dict.fromkeys(rival for s in self.sections for g in s.groups for rival in (g, *g.rivals)))

    @property
    def runs(self) -> list[Run]:
        return [*(run for group in self.groups for run in group.runs), *self.unplaced]

    def name_of(self, run: Run) -> str:
        return run.folder.relative_to(self.root).as_posix()


def collect(root: Path, options: ReportOptions) -> Collection:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder. Give the folder that holds the runs.")
    if not (runs := find_runs(root)):
        raise InputError(f"no runs under {root}: no folder there has a {RESULT_FILE}.")
    found = Collection(root, [], [run for run in runs if run.setting is None], [])
    _add_fits(found, [run for run in runs if not run.is_trial], options)
    by_folder = defaultdict(list)
    for run in runs:
        if run.is_trial:
            by_folder[comparison_folder(run.folder)].append(run)
    for folder, trials in by_folder.items():
        _add_trials(found, folder, trials, options)
    if not (runs := found.runs):
        raise InputError(f"all the trials under {root} are of earlier code. Call compare() again.")
    if all(run.status == FAILED for run in runs):
        raise InputError(
            f"no run under {root} has a result. Of {len(runs)}, {runs[0].folder}: {runs[0].problem}."
        )
    for section in found.sections:
        label_and_sort(section.groups, section.question.selected)
    return found


def _add_fits(found: Collection, runs: Sequence[Run], options: ReportOptions) -> None:
    groups, repeats = group_runs(with_current_code_entries(runs))
    found.repeats += repeats
    members = defaultdict(list)
    for group in groups:
        members[tuple(str(group.setting.get(key)) for key in _SECTION_KEYS)].append(group)
    alike = Counter(key[:2] for key in members)
    for (data, arch, digest), part in sorted(members.items()):
        title = f"{arch} on {data}" + (f" (data {digest[:8]})" if alike[data, arch] > 1 else "")
        question = question_for_fits(options, [run for group in part for run in group.runs])
        found.sections.append(Section(title, part, question, list(IMAGE_METRICS.values())))


def _add_trials(found: Collection, folder: Path, runs: Sequence[Run], options: ReportOptions) -> None:
    stored = ComparisonRecord.read(folder)
    reasons = [stored and _why_left_out(run, stored) for run in runs]
    if not (runs := [run for run, reason in zip(runs, reasons, strict=True) if not reason]):
        return
    record = stored or ComparisonRecord("trials")
    question = question_for_trials(options, record, runs)
    asked = {metric.name: metric for metric in (question.metric, question.chooser) if metric}
    # Asking about another metric must not change which try was the best.
    of_tries = [record.metric, question.chooser.name] if question.chooser else [record.metric]
    groups, repeats = group_runs(
        run.judged_by(of_tries if record.tried_points and run.seed == TUNING_SEED else list(asked))
        for run in runs
    )
    found.repeats += repeats
    others = dict.fromkeys(name for run in runs for name in run.figures if name not in asked)
    metrics = [*asked.values(), *(trial_metric(name, "max", runs) for name in others)]
    notes = [f"Trials left out, {reason}: {count}." for reason, count in Counter(reasons).items() if reason]
    place = folder.relative_to(found.root).as_posix() if found.root in folder.parents else ""
    title = f"{question.metric.name} of {record.name}{place and ' in '}{place}"
    found.sections.append(Section(title, groups, question, metrics, notes, place))


def _why_left_out(run: Run, record: ComparisonRecord) -> str | None:
    is_old_try = run.seed == TUNING_SEED and not record.tried_points
    return record.why_outdated(run.setting or {}) or ("as tries of an earlier search" if is_old_try else None)
