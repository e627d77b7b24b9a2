"""Test each setting against its baseline, and say what came out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from gcu_zoo.report.baselines import Pair, check_baselines, find_pairs
from gcu_zoo.report.groups import Group
from gcu_zoo.report.metrics import Metric
from gcu_zoo.report.question import Question
from gcu_zoo.report.sections import Collection, Section
from gcu_zoo.report.selection import key_names
from gcu_zoo.report.statistics import (
    ALPHA,
    FEWEST_SEEDS,
    MOST_SEEDS,
    POWER,
    Difference,
    Test,
    TTest,
    correct_by_holm,
    difference_of,
    fisher,
)
from gcu_zoo.runs.folder import RESULT_FILE
from gcu_zoo.runs.result import DIVERGED, FAILED
from gcu_zoo.runs.setting import canonical

BETTER, WORSE, EQUIVALENT = "better", "worse", "equivalent"
UNDECIDED, WITHHELD = "not distinguishable", "no verdict"
_RELATIONS = {
    BETTER: "{be} better than",
    EQUIVALENT: "{be} equivalent to",
    WORSE: "{be} worse than",
    "diverges less often": "diverge{s} less often than",
    "diverges more often": "diverge{s} more often than",
    UNDECIDED: "{be} not distinguishable from",
    WITHHELD: "get{s} no verdict against",
}
_MOST_NAMED = 6


@dataclass
class Comparison:
    group: Group
    baseline: Group | None  # A baseline has itself here.
    verdict: str
    sentence: str = ""
    # These are the two groups, on the seeds that count. It is empty where there is no pair.
    sides: tuple[Group, ...] = ()
    difference: float | None = None  # This is the difference of their means.
    tested: Difference | None = None
    divergence: Test | None = None
    # Where the two can't be told apart, a difference of this size would be found with so many seeds a side.
    detect: float | None = None
    seeds_needed: int | None = None

    @property
    def test(self) -> TTest | None:
        return self.tested.test if self.tested else None

    @property
    def is_open(self) -> bool:
        return self.verdict in (UNDECIDED, WITHHELD)


def judge(found: Collection) -> dict[Section, list[Comparison]]:
    check_baselines(found.sections)
    judged = {s: [_measure(pair, s.question) for pair in find_pairs(s)] for s in found.sections}
    everything = [comparison for comparisons in judged.values() for comparison in comparisons]
    correct_by_holm([comparison.test for comparison in everything if comparison.test])
    correct_by_holm([comparison.divergence for comparison in everything if comparison.divergence])
    # Such a run may belong to any side, and may be its worst.
    unplaced = [run for run in found.unplaced if run.damaged][:1]
    for section, comparisons in judged.items():
        for comparison in (comparison for comparison in comparisons if comparison.sides):
            damaged = unplaced or [run for side in comparison.sides for run in side.tried_runs if run.damaged]
            _conclude(comparison, section.question, found.name_of(damaged[0]) if damaged else None)
            comparison.sentence += _caveats(comparison.sides, section)
    return judged


def answer(section: Section, comparisons: Sequence[Comparison]) -> str:
    """All the verdicts of a section in one sentence."""
    labels = defaultdict(list)
    for comparison in comparisons:
        if comparison.sides:
            group, base = (side.label_without(section.question.selected) for side in comparison.sides)
            labels[comparison.verdict, base].append(group)
    if not labels:
        return "There is no verdict, because no activation has a baseline to be compared with."
    clauses = []
    for verdict, base in sorted(labels, key=lambda key: list(_RELATIONS).index(key[0])):
        names = labels[verdict, base]
        relation = _RELATIONS[verdict].format(be="are" if names[1:] else "is", s="" if names[1:] else "s")
        clauses.append(f"{listed(names)} {relation} {base}")
    if more := len(clauses[_MOST_NAMED:]):
        clauses[_MOST_NAMED:] = [f"{more} more such findings follow"]
    return f"By {section.question.metric.words}, {'; '.join(clauses)}."


def values_of(sides: Sequence[Group], question: Question) -> list[list[float]]:
    """Each side's figures. Paired ones are those of the seeds that all finished, in the order of seeds."""
    if question.design.paired:
        seeds = set.intersection(*({run.seed for run in side.finished} for side in sides)) - {None}
        sides = [side.on_seeds(seeds) for side in sides]
    return [side.values(question.metric.name) for side in sides]


def format_p(p: float) -> str:
    """With enough digits to show which side of 0.05 it lies on."""
    digits = next((d for d in range(3, 12) if (round(p, d) < ALPHA) == (p < ALPHA)), 12)
    return "< 0.001" if p < 0.001 else f"{p:.{digits}f}"


def change_text(comparison: Comparison, metric: Metric) -> str | None:
    if test := comparison.test:
        return metric.change(test.estimate, test.is_ratio)
    return None if comparison.difference is None else metric.difference(comparison.difference)


def listed(names: Sequence[str]) -> str:
    if names[_MOST_NAMED:]:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} others"]
    return all_of(names)


def all_of(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _measure(pair: Pair, question: Question) -> Comparison:
    group, base, why_none = pair
    if base is None:
        return Comparison(group, None, "no baseline", f"{group.label} has no baseline: {why_none}.")
    if base is group:
        return Comparison(group, base, "baseline")
    metric, design, sides = question.metric, question.design, (group, base)
    # A pair that was decided stays so, while its baseline gains seeds for the sake of other pairs.
    if design.paired or design.anytime:
        sides = group.on_seeds(base.seeds), base.on_seeds(group.seeds)
    ours, theirs = values_of(sides, question)
    our_counts, their_counts = ((side.count(DIVERGED), len(side.finished)) for side in sides)
    return Comparison(
        group,
        base,
        WITHHELD,
        sides=sides,
        difference=fmean(ours) - fmean(theirs) if ours and theirs else None,
        tested=difference_of(ours, theirs, design, metric.bounds, metric.allows_ratio),
        divergence=fisher(our_counts, their_counts, design),
    )


def _conclude(comparison: Comparison, question: Question, damaged: str | None) -> None:
    """Set the verdict and its sentence. `damaged` names a run whose unreadable result may bear on it."""
    group, base = comparison.sides
    figures, test = _figures(comparison, question), comparison.test
    verdict, why = _by_metric(comparison, question)
    if damaged:
        verdict = WITHHELD
        why = f"the {RESULT_FILE} of {damaged} can't be read (restore it, or delete the folder)"
    if not damaged and comparison.divergence and comparison.divergence.is_significant:
        ended = [(side.count(DIVERGED), side.count(DIVERGED) + len(side.finished)) for side in (group, base)]
        more = ended[0][0] / ended[0][1] > ended[1][0] / ended[1][1]
        finding = f"diverges {'more' if more else 'less'} often"
        counts = " against ".join(f"{diverged} of {total}" for diverged, total in ended)
        sentence = f"{group.label} {finding} than {base.label}: {counts} ({_p_text(comparison.divergence)})."
        if verdict == (WORSE if more else BETTER):
            sentence += f" It is also {verdict} where it finished: {figures}."
        else:
            verdict = finding
            sentence += f" Among the runs that finished: {figures}." if figures else ""
    elif verdict == WITHHELD:
        sentence = (
            f"No verdict on {group.label} against {base.label}, because {why}{figures and ': '}{figures}."
        )
    elif verdict == UNDECIDED:
        sentence = f"{group.label} is {UNDECIDED} from {base.label} with this many seeds: {figures}."
        if test and not test.is_ratio and not question.design.anytime:
            sentence += _seeds_needed(comparison, test, question)
    elif verdict == EQUIVALENT:
        margin = question.metric.amount(question.detect or 0)
        sentence = f"{group.label} is {EQUIVALENT} to {base.label}, within ±{margin}: {figures}."
        if test and test.is_significant:
            sentence += " They do differ, but by less than that."
    else:
        sentence = f"{group.label} is {verdict} than {base.label}: {figures}."
    comparison.verdict, comparison.sentence = verdict, sentence


def _by_metric(comparison: Comparison, question: Question) -> tuple[str, str]:
    """The verdict on the runs that finished, and the reason if there is none."""
    group, base = sides = comparison.sides
    whole = [side for side in (comparison.group, comparison.baseline) if side]
    if empty := [side.label for side in whole if not side.finished]:
        return WITHHELD, f"no run of {' or '.join(empty)} finished"
    if min(map(len, values_of(sides, question))) < FEWEST_SEEDS:
        on_shared = (
            " on the seeds that both have" if question.design.paired or question.design.anytime else ""
        )
        return WITHHELD, f"there are too few seeds, as a test needs three finished runs a side{on_shared}"
    if all(len(side.at_chance) == len(side.finished) for side in sides):
        return WITHHELD, "neither does better than chance"
    if comparison.tested is None:
        return WITHHELD, "no seed differs from another, so no test is possible"
    if (finding := comparison.tested.finding(question.detect)) is None:
        if broken := [side.label for side in sides if side.broken_share >= 0.5]:
            return WITHHELD, f"half or more of the runs of {' and '.join(broken)} diverged or failed"
        return UNDECIDED, ""
    if finding == "within":
        verdict, flattered, claim = EQUIVALENT, [(group, base), (base, group)], "keeps up"
    elif (finding == "lower") == question.metric.lower_is_better:
        verdict, flattered, claim = BETTER, [(group, base)], "leads"
    else:
        verdict, flattered, claim = WORSE, [(base, group)], "leads"
    for one, other in flattered:
        if one.broken_share > other.broken_share or one.lost_share > other.lost_share:
            return (
                WITHHELD,
                f"{one.label} {claim} only among the runs that finished, and lost more of its runs",
            )
    chosen = [side for side in sides if len(side.rivals) > 1 and not side.is_tuned]
    if any(run.status == FAILED for side in chosen for run in side.tried_runs):
        return WITHHELD, "runs that failed or are unfinished may have changed which setting was chosen"
    return verdict, ""


def _figures(comparison: Comparison, question: Question) -> str:
    metric, test = question.metric, comparison.test
    if (change := change_text(comparison, metric)) is None:
        return ""
    ours, theirs = map(len, values_of(comparison.sides, question))
    facts = [f"n = {ours} pairs" if question.design.paired else f"n = {ours} and {theirs}"]
    if test:
        facts[:0] = f"95% interval {metric.change_interval(test)}", _p_text(test)
    unit = ", a ratio on a log scale" if test and test.is_ratio else " points" if metric.is_percent else ""
    return f"{metric.words} {change}{unit} ({'; '.join(facts)})"


def _p_text(test: Test) -> str:
    p = format_p(test.p_holm)
    return f"p {p}" if "<" in p else f"p = {p}"


def _seeds_needed(comparison: Comparison, test: TTest, question: Question) -> str:
    metric = question.metric
    hundredth = 0.01 if metric.is_percent else abs(fmean(comparison.sides[1].values(metric.name))) / 100
    size = comparison.detect = question.detect or float(f"{hundredth or max(test.sds) or 1:.1g}")
    comparison.seeds_needed = test.seeds_to_detect(size)
    seeds = f"About {comparison.seeds_needed:,}" if comparison.seeds_needed else f"More than {MOST_SEEDS:,}"
    return (
        f" {seeds} seeds a side would detect a difference of {metric.amount(size)} "
        f"({POWER:.0%} power, for a t-test at these SDs)."
    )


def _caveats(sides: Sequence[Group], section: Section) -> str:
    notes = [f" Runs of {s.label}: {s.troubles()}, of {len(s.runs)}." for s in sides if s.troubles()]
    for key, name in key_names(section).items():
        ours, theirs = ({canonical(rival.setting.get(key)) for rival in side.rivals} for side in sides)
        if ours != theirs:
            notes.append(f" The two were not tried at the same values of {name}.")
    return "".join(notes)
