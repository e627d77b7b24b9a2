"""The rows of summary.csv: one for each setting and baseline, with its figures unrounded."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from gcu_zoo.report.metrics import ratio_from
from gcu_zoo.report.sections import Section
from gcu_zoo.report.verdict import Comparison
from gcu_zoo.runs.comparison import PARAMS
from gcu_zoo.runs.result import DIVERGED, FAILED
from gcu_zoo.runs.setting import CONV, DENSE, differing_keys, value_of


def summary_rows(judged: Mapping[Section, Sequence[Comparison]]) -> list[dict[str, Any]]:
    """All the rows have the same keys."""
    settings = [group.setting for section in judged for group in section.groups]
    keys = [
        key for key in differing_keys(settings) if key not in (CONV, DENSE) and not key.startswith(PARAMS)
    ]
    rows = [
        _row(section, comparison) | {key: value_of(comparison.group.setting, key) for key in keys}
        for section, comparisons in judged.items()
        for comparison in comparisons
    ]
    blank = dict.fromkeys(column for row in rows for column in row)
    return [blank | row for row in rows]


def _row(section: Section, comparison: Comparison) -> dict[str, Any]:
    group, base, test = comparison.group, comparison.baseline, comparison.test

    def for_fits(**columns: object) -> dict[str, object]:
        return {} if section.has_trials else columns

    figures = {
        f"{metric.name}_{part}": getattr(figure, part)
        for metric in section.metrics
        for figure in [group.estimate(metric)]
        for part in ("mean", "sd", "low", "high")
    }
    epochs = group.epochs_to_reach(base) if base else None
    level, swing = group.gradient_figures()
    low, high = test.interval if test and not test.is_ratio else (None, None)
    ratios = map(ratio_from, (test.estimate, *test.interval)) if test and test.is_ratio else [None] * 3
    row = {
        "label": group.label,
        **({"task": section.title, "activation": group.name} if section.has_trials else {}),
        **for_fits(
            arch=group.setting.get("model.arch"),
            dataset=group.setting.get("data.dataset"),
            conv_activation=group.activations[0],
            dense_activation=group.activations[1],
            lr=group.setting.get("model.lr"),
            split=group.fact("split"),
        ),
        "n": len(group.finished),
        "diverged": group.count(DIVERGED),
        "failed": group.count(FAILED),
        **for_fits(at_chance=len(group.at_chance)),
        **figures,
        **for_fits(parameters=group.fact("parameters")),
        "train_seconds_mean": figures.get("train_seconds_mean", group.train_seconds),
        **for_fits(epochs_to_baseline=None if epochs == math.inf else epochs),
        "grad_rms_mean": level.mean,
        "grad_swing_mean": swing.mean,
        "grad_swing_sd": swing.sd,
        "baseline": base and base.label,
        "metric": section.question.metric.name,
        "difference": comparison.difference,
        "difference_low": low,
        "difference_high": high,
        **dict(zip(("ratio", "ratio_low", "ratio_high"), ratios, strict=True)),
        "hedges_g": comparison.tested and comparison.tested.hedges_g,
        "p": test and test.p,
        "p_holm": test and test.p_holm,
        "verdict": comparison.verdict,
        "divergence_p_holm": comparison.divergence and comparison.divergence.p_holm,
        "detect": comparison.detect or section.question.detect,
        "seeds_needed": comparison.seeds_needed,
    }
    for key, value in group.setting.items():
        if key.startswith(PARAMS):
            name = key.removeprefix(PARAMS)
            row[key if name in row else name] = value
    return row
