"""Activations ranked over several tasks, by the figures of their seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from zlib import crc32

import numpy as np
from scipy.stats import rankdata

from gcu_zoo.errors import InputError
from gcu_zoo.files import check_format, read_json, write_json
from gcu_zoo.report.groups import Group
from gcu_zoo.report.metrics import Metric
from gcu_zoo.report.question import trial_metric
from gcu_zoo.report.sections import Section
from gcu_zoo.report.statistics import FEWEST_SEEDS, Design, correct_by_holm, spans_tenfold, welch
from gcu_zoo.runs.comparison import PARAMS
from gcu_zoo.runs.result import DIVERGED, FINISHED

SUITE_FILE = "suite.json"
RESAMPLES = 4000


@dataclass
class Entry:
    """What one activation scored on one task."""

    values: list[float | None]  # There is one for each seed, which is None if it diverged or raised.
    point: dict[str, Any] = field(default_factory=dict)  # The tuning chose these values.
    seconds: float | None = None  # A trial took this long.

    @classmethod
    def of(cls, group: Group, metric: Metric) -> "Entry | None":
        """None with too few seeds, or if it only raised errors, which says nothing of the activation."""
        ended = [run for run in group.runs if run.status in (FINISHED, DIVERGED) or run.crashed]
        values = [run.figures.get(metric.name) if run.status == FINISHED else None for run in ended]
        if not any(run.status == FINISHED for run in group.tried_runs):
            if not any(run.status == DIVERGED for run in group.tried_runs):
                return None
            values = values or [None] * FEWEST_SEEDS  # No try was left to run on fresh seeds.
        point = {key.removeprefix(PARAMS): v for key, v in group.setting.items() if key.startswith(PARAMS)}
        return cls(values, point, group.train_seconds) if len(values) >= FEWEST_SEEDS else None

    @property
    def finished(self) -> list[float]:
        return [value for value in self.values if value is not None]


@dataclass(frozen=True)
class Standing:
    """The rivals of one activation on one task, by how they compare with it."""

    ahead: list[str]
    tied: list[str]
    behind: list[str]

    @property
    def places(self) -> tuple[int, int]:
        """The first and the last place that it may have."""
        return len(self.ahead) + 1, len(self.ahead) + len(self.tied) + 1


@dataclass
class TaskScores:
    name: str
    metric_name: str
    mode: str
    entries: dict[str, Entry]
    anytime: bool = False  # Seeds were added until a verdict was decided.
    description: str = ""
    picture_caption: str = ""  # If it has one, its pictures are `<name>/picture.png` and `.pdf`.

    @property
    def metric(self) -> Metric:
        return trial_metric(self.metric_name, self.mode, [])

    @cached_property
    def is_logarithmic(self) -> bool:
        values = [value for entry in self.entries.values() for value in entry.finished]
        return bool(values) and self.metric.allows_ratio and spans_tenfold([values])

    @cached_property
    def merits(self) -> dict[str, list[float]]:
        """The seeds' figures, turned so that higher is better. A lost seed lies just below the worst."""
        scale = np.log if self.is_logarithmic else float
        turned = {
            label: [(-1 if self.mode == "min" else 1) * float(scale(value)) for value in entry.finished]
            for label, entry in self.entries.items()
        }
        known = [merit for merits in turned.values() for merit in merits] or [0.0]
        lost = min(known) - 1e-6 * (max(map(abs, known)) or 1)
        return {label: turned[label] + [lost] * e.values.count(None) for label, e in self.entries.items()}

    def typical(self, label: str) -> float | None:
        """The mean of the seeds that finished, which is geometric on a log scale."""
        if not (values := self.entries[label].finished):
            return None
        return geometric_mean(values) if self.is_logarithmic else float(np.mean(values))

    def resampled_means(self, label: str) -> np.ndarray:
        # The figures seed the draws. Equal figures then get equal ranks, and others are drawn apart.
        # With shared draws, a difference in rounding that all the seeds had would win every resampling.
        generator = np.random.default_rng(crc32(repr(self.entries[label].values).encode()))
        return generator.choice(self.merits[label], (RESAMPLES, len(self.merits[label]))).mean(1)

    def standing(self, label: str, among: Sequence[str]) -> Standing:
        ours, design = self.merits[label], Design(anytime=self.anytime)
        tests = {rival: welch(self.merits[rival], ours, design=design) for rival in among if rival != label}
        correct_by_holm(list(tests.values()))
        standing = Standing([], [], [])
        for rival, test in sorted(tests.items(), key=lambda item: -item[1].estimate):
            side = standing.ahead if test.estimate > 0 else standing.behind
            (side if test.is_significant else standing.tied).append(rival)
        return standing


@dataclass(frozen=True)
class MeanRank:
    value: float
    low: float
    high: float
    by_task: list[float]


@dataclass
class Ranking:
    """Only the activations that have a result on every task are ranked, so that their ranks mean the same."""

    tasks: list[TaskScores]
    own: list[str] = field(default_factory=list)  # The user asked about these activations.
    costs: dict[str, float] = field(default_factory=dict)
    cost_caption: str = ""
    method: str = ""
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of_sections(cls, sections: Sequence[Section]) -> "Ranking | None":
        """None unless several calls of `compare` have two activations in common."""
        compared = [section for section in sections if section.has_trials]
        ranking = cls([task for section in compared for task in tasks_of(section)])
        if len(compared) < 2 or not ranking.tasks or len(ranking.complete) < 2:
            return None
        shares = defaultdict(list)
        for task in ranking.tasks:
            seconds = {label: time for label in ranking.complete if (time := task.entries[label].seconds)}
            for label, time in seconds.items():
                shares[label].append(time / min(seconds.values()))
        ranking.costs = {label: geometric_mean(ratios) for label, ratios in shares.items()}
        ranking.cost_caption = (
            "Cost is a trial's time over the fastest activation's, averaged over the tasks."
        )
        return ranking

    @classmethod
    def read(cls, folder: Path) -> "Ranking | None":
        """What `gcu-zoo suite` left there, if it did. A file of that name without a format is not ours."""
        if not (file := folder / SUITE_FILE).is_file() or "format" not in (content := read_json(file)):
            return None
        check_format(content.pop("format"), file)
        try:
            for task in content["tasks"]:
                task["entries"] = {label: Entry(**entry) for label, entry in task["entries"].items()}
            content["tasks"] = [TaskScores(**task) for task in content["tasks"]]
            return cls(**content)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged ({error!r}). Delete it, and run the suite again.") from error

    def write(self, folder: Path) -> None:
        write_json(folder / SUITE_FILE, asdict(self))

    @property
    def title(self) -> str:
        return f"Ranking over {len(self.tasks)} task{'s' * (len(self.tasks) > 1)}"

    @cached_property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for task in self.tasks for label in task.entries))

    @cached_property
    def complete(self) -> list[str]:
        return [label for label in self.labels if all(label in task.entries for task in self.tasks)]

    @cached_property
    def standings(self) -> dict[str, list[Standing]]:
        """On each task, for each activation that is ranked."""
        return {a: [task.standing(a, self.complete) for task in self.tasks] for a in self.complete}

    @cached_property
    def mean_ranks(self) -> dict[str, MeanRank]:
        """Best first. Ranks are averaged over resampled seeds, so near ties share their places."""
        if not self.complete:
            return {}
        means = np.array([[task.resampled_means(label) for label in self.complete] for task in self.tasks])
        # Its axes are the tasks, the resamplings and the activations.
        table = rankdata(-means, axis=1).swapaxes(1, 2)
        drawn_tasks = np.random.default_rng(0).integers(len(table), size=(len(table), RESAMPLES))
        lows, highs = np.quantile(table[drawn_tasks, np.arange(RESAMPLES)].mean(0), [0.025, 0.975], axis=0)
        found = {
            label: MeanRank(float(by_task.mean()), float(low), float(high), by_task.tolist())
            for label, by_task, low, high in zip(self.complete, table.mean(1).T, lows, highs, strict=True)
        }
        return dict(sorted(found.items(), key=lambda item: item[1].value))


def tasks_of(section: Section) -> list[TaskScores]:
    """One for each point of a grid at which the activations are compared. The best tries are chosen."""
    question, entries = section.question, defaultdict[str, dict[str, Entry]](dict)
    for group in section.groups:
        if entry := Entry.of(group, question.metric):
            label = group.label_without([*question.selected, *group.recipe_keys])
            entries[group.recipe_label][label] = entry
    name, mode = section.folder or section.title, "min" if question.metric.lower_is_better else "max"
    return [
        TaskScores(
            f"{name} ({recipe})" if recipe else name,
            question.metric.name,
            mode,
            some,
            question.design.anytime,
        )
        for recipe, some in entries.items()
    ]
