"""Runs grouped by their setting, and the labels that tell the groups apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean, mode
from typing import Any

from gcu_zoo.report.metrics import Metric
from gcu_zoo.report.question import INIT_SCALE_KEYS, has_equal_start
from gcu_zoo.report.statistics import Estimate, estimate, is_at_chance, is_within_luck, swing
from gcu_zoo.runs.comparison import PARAMS
from gcu_zoo.runs.result import DIVERGED, FAILED, FINISHED
from gcu_zoo.runs.setting import (
    ACTIVATION_CODE,
    CONV,
    DENSE,
    Setting,
    canonical,
    differing_keys,
    identity,
    value_of,
)
from gcu_zoo.runs.stored import GRADIENT, Curve, Run, classes_scored

NATIVE = "native"
MATCH = "model.match"
# The keys that say how activations are replaced. All the others must agree for a comparison.
_REPLACEMENT_KEYS = (
    CONV,
    DENSE,
    MATCH,
    ACTIVATION_CODE,
    "model.sites",
    "model.norm_scale",
    "model.activation_args",
)


@dataclass(eq=False)
class Group:
    """The runs of one setting, one to a seed."""

    setting: Setting
    runs: list[Run]
    name: str = ""
    details: dict[str, str] = field(default_factory=dict)  # For each key, these words set this group apart.
    recipe_keys: Sequence[str] = ()  # Its baseline shares the details of these keys.
    rivals: list["Group"] = field(default_factory=list)  # --select chose this setting from among these.
    is_tuned: bool = False  # Its rivals hold the tries that chose it, and its own runs are on fresh seeds.

    @property
    def label(self) -> str:
        return self.label_without(())

    @property
    def replacement_label(self) -> str:
        return self.label_without(self.recipe_keys)

    @property
    def recipe_label(self) -> str:
        return ", ".join(self.details[key] for key in self.recipe_keys if key in self.details)

    def label_without(self, keys: Sequence[str]) -> str:
        words = ", ".join(word for key, word in self.details.items() if key not in keys)
        return f"{self.name} ({words})" if words else self.name

    @property
    def activations(self) -> tuple[str, str]:
        return str(self.setting.get(CONV) or NATIVE), str(self.setting.get(DENSE) or NATIVE)

    @property
    def matched(self) -> bool:
        return bool(value_of(self.setting, MATCH)) and self.activations != (NATIVE, NATIVE)

    @property
    def seeds(self) -> set[int | None]:
        return {run.seed for run in self.runs}

    @property
    def best_try(self) -> "Group":
        """Among its rivals, the one with its own setting."""
        return next(rival for rival in self.rivals if rival.setting is self.setting)

    def on_seeds(self, seeds: Container[int | None]) -> "Group":
        return replace(self, runs=[run for run in self.runs if run.seed in seeds])

    @cached_property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == FINISHED]

    @cached_property
    def at_chance(self) -> list[Run]:
        return [run for run in self.finished if _is_at_chance(run)]

    @property
    def lost_share(self) -> float:
        """Of all its runs, those that gave no figure."""
        return 1 - len(self.finished) / len(self.runs) if self.runs else 1

    @property
    def broken_share(self) -> float:
        """Of the runs that have ended, those that diverged or crashed. One that is under way says nothing."""
        broken = sum(run.status == DIVERGED or run.crashed for run in self.runs)
        return broken and broken / (broken + len(self.finished))

    @cached_property
    def tried_runs(self) -> list[Run]:
        """Its own runs, and those that it was chosen over."""
        return [run for group in dict.fromkeys([self, *self.rivals]) for run in group.runs]

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)

    def troubles(self) -> str:
        counts = {
            "diverged": self.count(DIVERGED),
            "failed or unfinished": self.count(FAILED),
            "at chance": len(self.at_chance),
        }
        return ", ".join(f"{count} {what}" for what, count in counts.items() if count)

    def values(self, name: str) -> list[float]:
        return [value for run in self.finished if (value := run.figures.get(name)) is not None]

    def estimate(self, metric: Metric) -> Estimate:
        return estimate(self.values(metric.name), metric.bounds)

    @property
    def train_seconds(self) -> float | None:
        return fmean(run.result["train_seconds"] for run in self.finished) if self.finished else None

    def fact(self, name: str) -> Any:
        """A field of result.json that the setting decides."""
        return next((run.result[name] for run in self.runs if run.result.get(name) is not None), None)

    def curves(self, name: str) -> list[Curve]:
        return [run.curves[name] for run in self.finished if run.curves.get(name)]

    def across_seeds(self, name: str) -> dict[float, list[float]]:
        points = defaultdict(list)
        for curve in self.curves(name):
            for x, y in curve.items():
                points[x].append(y)
        return dict(sorted(points.items()))

    def epochs_to_reach(self, baseline: "Group") -> float | None:
        """When the mean curve first reaches the baseline's last value: inf if never, None without curves."""
        ours, theirs = self.across_seeds("val/acc"), baseline.curves("val/acc")
        if not ours or not theirs:
            return None
        target = fmean(curve[max(curve)] for curve in theirs)
        return next((epoch for epoch, ys in ours.items() if fmean(ys) >= target - 1e-7), float("inf"))

    def gradient_intervals(self) -> list[float]:
        """The steps between readings. It is no part of the setting, and the swing depends on it."""
        curves = (c for run in self.finished for name, c in run.curves.items() if name.startswith(GRADIENT))
        return sorted({mode(b - a for a, b in pairwise(curve)) for curve in curves if len(curve) > 2})

    def gradient_figures(self) -> tuple[Estimate, Estimate]:
        """The level and the swing of the gradient RMS: the mean over a run's layers, then over runs."""
        levels, swings = [], []
        for run in self.finished:
            layers = [list(c.values()) for name, c in run.curves.items() if name.startswith(GRADIENT) and c]
            if known := [value for layer in layers if (value := swing(layer)) is not None]:
                levels.append(fmean(map(fmean, layers)))
                swings.append(fmean(known))
        return estimate(levels), estimate(swings)


def _is_at_chance(run: Run) -> bool:
    result = run.result
    if not (chance := result.get("chance_accuracy")) or not (samples := result["samples"]):
        return False
    if not is_within_luck(result["accuracy"], chance, samples):  # Most runs stop here, and read no file.
        return False
    # Only a run with six classes or more has a top-5 accuracy.
    classes = classes_scored(run) or (max(6, round(1 / chance)) if result.get("top5_accuracy") else None)
    return is_at_chance(result["accuracy"], result["balanced_accuracy"], chance, samples, classes)


def group_runs(runs: Iterable[Run]) -> tuple[list[Group], list[tuple[Run, Run]]]:
    """The groups, and each repeat of a setting and seed with the run that counts in its place."""
    by_setting: dict[str, dict[object, Run]] = defaultdict(dict)
    repeats = []
    # Of two runs with one seed, a divergence is never hidden, and the choice never looks at a score.
    for run in sorted(
        runs, key=lambda run: ((DIVERGED, FINISHED, FAILED).index(run.status), not run.damaged)
    ):
        if run.setting is not None:
            sample = run.seed if run.seed is not None else canonical(run.result or str(run.folder))
            kept = by_setting[identity(run.setting)].setdefault(sample, run)
            if kept is not run:
                repeats.append((run, kept))
    by_seed = (sorted(seeds.values(), key=lambda run: run.seed or 0) for seeds in by_setting.values())
    return [Group(members[0].setting or {}, members) for members in by_seed], repeats


def label_and_sort(groups: list[Group], selected: Sequence[str] = ()) -> None:
    """Name each group by its activations and by what else differs. Rows of one recipe come together."""
    keys = differing_keys(group.setting for group in groups)
    keys += [key for key in selected if key not in keys]
    names = short_names(keys)
    recipe = [key for key in keys if not is_replacement_key(key) and key not in selected]
    replacement = [key for key in keys if key not in (*recipe, CONV, DENSE, MATCH)]
    formulas = defaultdict(set)
    for group in groups:
        formulas[group.activations].add(group.setting.get(ACTIVATION_CODE))
    for group in groups:
        conv, dense = group.activations
        given = [
            key for key in replacement if key in selected or group.setting.get(key) not in (None, "auto")
        ]
        if len(formulas[conv, dense]) == 1:  # The name alone says which formula it is.
            given = [key for key in given if key != ACTIVATION_CODE]
        group.name = ("matched " if group.matched else "") + (f"{conv}/{dense}" if DENSE in keys else conv)
        group.recipe_keys = recipe
        named = [k for k in (*given, *recipe) if k not in INIT_SCALE_KEYS or has_equal_start(group.setting)]
        group.details = {key: f"{names[key]} {show(value_of(group.setting, key))}" for key in named}
    groups.sort(
        key=lambda group: (
            [value_order(value_of(group.setting, key)) for key in recipe],
            [(name != NATIVE, name != "relu", name) for name in group.activations],
            group.matched,
            [value_order(value_of(group.setting, key)) for key in replacement],
        )
    )


def is_replacement_key(key: str) -> bool:
    return ".".join(key.split(".")[:2]) in _REPLACEMENT_KEYS


def short_names(keys: Sequence[str]) -> dict[str, str]:
    """Each key's last word, where no other key has the same."""
    last = {
        key: key.removeprefix(PARAMS) if key.startswith(PARAMS) else key.rpartition(".")[2] for key in keys
    }
    counts = Counter(last.values())
    return {key: word if counts[word] == 1 else key for key, word in last.items()}


def show(value: object) -> str:
    if isinstance(value, list):
        return " ".join(map(show, value)) or "[]"
    if isinstance(value, str):
        return value[:8] if re.fullmatch(r"[0-9a-f]{16,}", value) else value
    return "default" if value is None else json.dumps(value, ensure_ascii=False).removesuffix(".0")


def value_order(value: object) -> tuple[int, float, str]:
    return (1, value, "") if isinstance(value, int | float) else (2, 0, "" if value is None else show(value))
