"""The tables of a report. Each function gives its blocks, or none where it has nothing to show."""

import math
from collections.abc import Sequence

from gcu_zoo.report.document import Block, Heading, Interval, Intervals, Table
from gcu_zoo.report.groups import Group, show
from gcu_zoo.report.metrics import ACCURACY, BLANK, LOSS
from gcu_zoo.report.sections import Section
from gcu_zoo.report.selection import key_names
from gcu_zoo.report.statistics import Estimate
from gcu_zoo.report.verdict import Comparison, change_text, format_p
from gcu_zoo.runs.setting import DENSE, differing_keys

MAX_TRIAL_METRICS = 3


def split_name(section: Section) -> str:
    return "test" if section.fact("split") == "test" or section.fact("val_is_test") else "validation"


def results(section: Section, comparisons: Sequence[Comparison]) -> list[Block]:
    asked, fits = section.question.metric, not section.has_trials
    metrics = list(dict.fromkeys([ACCURACY, asked, LOSS])) if fits else section.metrics[:MAX_TRIAL_METRICS]
    troubled = any(group.troubles() for group in section.groups)
    header = [_first_column(section), "n", *(["Of all its runs"] if troubled else [])]
    header += [title for metric in metrics for title in (metric.title, "95% interval")]
    header += ["Parameters", "Training time (s)", "Epochs to baseline"] if fits else ["Time (s)"]
    first_baselines = {comparison.group: comparison.baseline for comparison in reversed(comparisons)}
    rows = []
    for group in section.groups:
        row = [group.label, len(group.finished), *([group.troubles() or BLANK] if troubled else [])]
        for metric in metrics:
            figure = group.estimate(metric)
            row += [metric.mean_and_sd(figure), metric.interval(figure)]
        size = f"{count:,}" if (count := group.fact("parameters")) else BLANK
        row += [size, _seconds(group), _epochs(group, first_baselines[group])] if fits else [_seconds(group)]
        rows.append(row)
    caption = "Mean ± SD over n seeds" + (", after the last epoch" if fits else "")
    if samples := section.fact("samples"):
        caption += f", on the {samples:,} images of the {split_name(section)} split"
    machines = sorted({_machine(run.result.get("hardware")) for g in section.groups for run in g.finished})
    caption += f". Trained on {'; '.join(machines)}" if machines else ""
    caption += ", so the times are not comparable." if len(machines) > 1 else "."
    return [Table(header, rows, caption)]


def intervals(section: Section, comparisons: Sequence[Comparison]) -> list[Block]:
    """Differences and ratios have an axis each."""
    question, metric, plots = section.question, section.question.metric, list[Block]()
    for is_ratio in False, True:
        scale, rows = 1 / math.log(10) if is_ratio else metric.scale, []
        for comparison in comparisons:
            test = comparison.test
            value = test.estimate if test else comparison.difference
            if value is None or is_ratio != bool(test and test.is_ratio):
                continue
            low, high = test.interval if test else (value, value)
            label = " against ".join(side.label_without(question.selected) for side in comparison.sides)
            ends = metric.change_interval(test) if test else "no interval"
            text = f"{change_text(comparison, metric)} ({ends})"
            rows.append(Interval(label, comparison.verdict, text, low * scale, value * scale, high * scale))
        margin = 0 if is_ratio else (question.detect or 0)
        if is_ratio:
            what = f"The ratio of each {metric.words} to its baseline's, on a log scale"
        else:
            what = f"The difference in {metric.words} from the baseline" + ", in points" * metric.is_percent
        caption = (
            f"{what}, with its 95% interval. {'Lower' if metric.lower_is_better else 'Higher'} is better."
        )
        caption += f" The band marks equivalence: ±{metric.amount(margin)}." if margin else ""
        plots += [Intervals(rows, is_ratio, margin * scale, caption)] if rows else []
    return plots


def differences(section: Section, comparisons: Sequence[Comparison]) -> list[Block]:
    metric, rows = section.question.metric, []
    for comparison in (comparison for comparison in comparisons if comparison.sides):
        group, base = comparison.sides
        figures = [change_text(comparison, metric) or BLANK, BLANK, BLANK, BLANK]
        if tested := comparison.tested:
            effect = BLANK if tested.hedges_g is None else f"{tested.hedges_g:+.2f}"
            figures[1:] = metric.change_interval(tested.test), effect, format_p(tested.test.p_holm)
        rows.append([group.label, base.replacement_label, *figures, comparison.verdict])
    change = f"Difference in {metric.words}{' (points)' if metric.is_percent else ''}"
    header = ["Activation", "Baseline", change, "95% interval", "Hedges' g", "p (Holm)", "Verdict"]
    has_ratios = any(comparison.test and comparison.test.is_ratio for comparison in comparisons)
    caption = (
        f"Each activation less its baseline{', or as a ratio (×) to it' if has_ratios else ''}; "
        f"{'lower' if metric.lower_is_better else 'higher'} is better. "
        "Each p and interval is corrected by Holm's method."
    )
    return [Table(header, rows, caption)] if rows else []


def tuning(section: Section) -> list[Block]:
    chooser, names, ranges = section.question.chooser, key_names(section), section.question.ranges
    if not (chooser and ranges):
        return []
    rows = []
    for group in section.groups:
        tries = Group(group.setting, [run for rival in group.rivals for run in rival.runs])
        point = [show(group.setting[key]) if tries.finished else BLANK for key in ranges]
        score = chooser.mean_and_sd(group.best_try.estimate(chooser))
        rows.append([group.label, *point, score, len(tries.runs), tries.troubles() or BLANK])
    header = [
        "Activation",
        *(f"{names[key]} ({' to '.join(map(show, ends))})" for key, ends in ranges.items()),
    ]
    caption = (
        f"Each activation tried the same points, at one seed, and kept that with the best {chooser.words}. "
        "A try that diverged or failed scored worst. All other figures come from fresh seeds."
    )
    return [Heading(3, "Tuning"), Table([*header, chooser.title, "Tries", "Of all its tries"], rows, caption)]


def selection(section: Section) -> list[Block]:
    if not (chooser := section.question.chooser) or section.question.ranges:
        return []
    rows = [
        [
            rival.label,
            len(rival.finished),
            rival.troubles() or BLANK,
            chooser.mean_and_sd(rival.estimate(chooser)),
            "chosen" if rival is group.best_try and rival.finished else "",
        ]
        for group in section.groups
        for rival in group.rivals
    ]
    caption = (
        f"The choice went by the {'lowest' if chooser.lower_is_better else 'highest'} mean {chooser.words} "
        "alone, and gave a diverged or failed run the worst score."
    )
    if any(group.is_tuned for group in section.groups):
        caption += " All other figures come from fresh seeds."
    elif any(group.rivals[1:] for group in section.groups):
        caption += " The seeds that chose a setting also score it, which flatters it a little."
    return [
        Heading(3, f"Choice of {' and '.join(key_names(section).values())}"),
        Table([_first_column(section), "n", "Of all its runs", chooser.title, "Choice"], rows, caption),
    ]


def gradients(section: Section) -> list[Block]:
    rows = []
    for group in section.groups:
        level, swing = group.gradient_figures()
        if swing.n:
            steps = " or ".join(map(show, group.gradient_intervals()))
            rows.append([group.label, swing.n, steps, f"{level.mean:.3g}", _percent(swing)])
    header = [_first_column(section), "n", "Steps between readings", "Mean gradient RMS", "Swing (%)"]
    caption = (
        "Swing is how much a layer's gradient RMS oscillates: the typical change from one reading to the "
        "next, averaged over the layers. At 100% a reading is typically twice or half the one before."
    )
    return [Heading(3, "Gradient flow"), Table(header, rows, caption)] if rows else []


def shared_setting(section: Section) -> list[Block]:
    setting, differing = section.groups[0].setting, differing_keys(g.setting for g in section.groups)
    shared = [f"{k} = {show(v)}" for k, v in sorted(setting.items()) if k not in differing and v is not None]
    return [f"Common to these rows: {'; '.join(shared)}."] if shared else []


def _first_column(section: Section) -> str:
    differing = differing_keys(group.setting for group in section.groups)
    return "Activation (conv/dense)" if DENSE in differing else "Activation"


def _seconds(group: Group) -> str:
    seconds = group.train_seconds
    return BLANK if seconds is None else f"{seconds:,.{1 if seconds < 100 else 0}f}"


def _epochs(group: Group, baseline: Group | None) -> object:
    epochs = group.epochs_to_reach(baseline) if baseline else None
    return "not reached" if epochs == math.inf else epochs or BLANK


def _percent(figure: Estimate) -> str:
    return " ± ".join(f"{value * 100:.1f}" for value in (figure.mean, figure.sd) if value is not None)


def _machine(hardware: object) -> str:
    return ", ".join(f"{k} {v}" for k, v in hardware.items()) if isinstance(hardware, dict) else str(hardware)
