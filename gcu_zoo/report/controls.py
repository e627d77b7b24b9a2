"""Why an activation leads: how much of its lead remains without oscillation, and with an equal start."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gcu_zoo.report.baselines import plain_name
from gcu_zoo.report.groups import Group
from gcu_zoo.report.metrics import Metric
from gcu_zoo.report.question import INIT_SCALE_KEYS, Question, has_equal_start
from gcu_zoo.report.statistics import FEWEST_SEEDS, TTest, logarithms, share_of, spans_tenfold, welch
from gcu_zoo.report.verdict import BETTER, EQUIVALENT, UNDECIDED, WORSE, Comparison, change_text, values_of
from gcu_zoo.runs.setting import ACTIVATION_CODE, CODE, CONV, DENSE, identity

_TWIN = "monotone_"


@dataclass(frozen=True)
class _Control:
    condition: str  # The lead is measured again under this condition.
    cause: str  # That condition takes this away.
    before: Comparison
    after: Comparison


def control_lines(question: Question, comparisons: Sequence[Comparison]) -> list[str]:
    pairs = [comparison for comparison in comparisons if comparison.sides]
    controls = [*_twins(pairs, question.selected), *_equal_starts(pairs, question.selected)]
    return [_sentence(control, question) for control in controls]


def _twins(pairs: Sequence[Comparison], selected: Sequence[str]) -> Iterator[_Control]:
    """A twin has the same baseline, and is monotone wherever the original has that activation."""
    originals = defaultdict(list)
    free = (CONV, DENSE, ACTIVATION_CODE, CODE, *selected)
    for pair in pairs:
        names = tuple(map(plain_name, pair.group.activations))
        originals[pair.baseline, names, _apart_from(pair.group, free)].append(pair)
    for pair in pairs:
        given = list(map(plain_name, pair.group.activations))
        names = tuple(plain_name(name.removeprefix(_TWIN)) for name in given)
        held = {name for name, own in zip(names, given, strict=True) if name != own}
        if held and not held.intersection(given):
            for original in originals.get((pair.baseline, names, _apart_from(pair.group, free)), ()):
                yield _Control("without oscillation", "Oscillation", original, pair)


def _equal_starts(pairs: Sequence[Comparison], selected: Sequence[str]) -> Iterator[_Control]:
    """Both sides have to be there with an equal start and without one."""

    def sides(pair: Comparison) -> tuple[str, ...]:
        return tuple(_apart_from(side, (*INIT_SCALE_KEYS, *selected)) for side in pair.sides)

    usual = {sides(pair): pair for pair in pairs if not has_equal_start(pair.group.setting)}
    for pair in pairs:
        if has_equal_start(pair.group.setting) and (before := usual.get(sides(pair))):
            yield _Control("with an equal start", "The unequal start", before, pair)


def _apart_from(group: Group, keys: Sequence[str]) -> str:
    return identity({key: value for key, value in group.setting.items() if key not in keys})


def _sentence(control: _Control, question: Question) -> str:
    before, after, metric = control.before, control.after, question.metric
    ours, theirs, new, new_base = (
        side.label_without(question.selected) for side in (*before.sides, *after.sides)
    )
    groups = [g for g in (before.group, before.baseline, after.group, after.baseline) if g]
    distinct = list(dict.fromkeys(groups))  # A twin shares the original's baseline.
    samples = values_of(distinct, question)
    is_judged = {before.verdict, after.verdict} <= {BETTER, WORSE, EQUIVALENT, UNDECIDED}
    if not (is_judged and before.test and after.test) or min(map(len, samples)) < FEWEST_SEEDS:
        return (
            f"How much of a lead of {ours} over {theirs} remains {control.condition} is unknown, "
            "because too few of the runs finished, or they gave no verdict."
        )
    if is_ratio := metric.allows_ratio and spans_tenfold(samples):
        samples = logarithms(samples)
    whole, part = (
        [float(group is pair.group) - (group is pair.baseline) for group in distinct]
        for pair in (before, after)
    )
    if (before.verdict, after.verdict) == (BETTER, WORSE):
        finding = f"None of the lead of {ours} over {theirs} remains {control.condition}"
    elif before.verdict == BETTER and (share := share_of(samples, part, whole, question.design)):
        finding = (
            f"{share[0]:.0%} of the lead of {ours} over {theirs} remains {control.condition}"
            f"{', on a log scale' if is_ratio else ''} (95% interval {share[1]:.0%} to {share[2]:.0%})"
        )
    else:
        lead = "only an imprecise lead" if before.verdict == BETTER else "no proven lead"
        finding = f"{ours} has {lead} over {theirs}, so no share is given of what remains {control.condition}"
    taken = [a - b for a, b in zip(whole, part, strict=True)]
    gap = replace(welch(*samples, weights=taken, design=question.design), is_ratio=is_ratio)
    return (
        f"{finding}: {metric.words} {_figure(after.test, metric)} for {new} against {new_base}, where "
        f"{ours} has {change_text(before, metric)}. {control.cause} accounts for {_figure(gap, metric)}."
    )


def _figure(test: TTest, metric: Metric) -> str:
    unit = " points" if metric.is_percent else ""
    return (
        f"{metric.change(test.estimate, test.is_ratio)}{unit} (95% interval {metric.change_interval(test)})"
    )
