"""What a report says, in order: each section, the runs that went wrong, and the method."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from gcu_zoo.report import tables
from gcu_zoo.report.controls import control_lines
from gcu_zoo.report.document import Answer, Block, Bullets, Heading, Picture, Table
from gcu_zoo.report.metrics import certain_mode
from gcu_zoo.report.paper_tables import paper_comparison
from gcu_zoo.report.sections import Collection, Section
from gcu_zoo.report.selection import selection_warnings
from gcu_zoo.report.statistics import FEWEST_SEEDS, POWER
from gcu_zoo.report.verdict import UNDECIDED, Comparison, answer
from gcu_zoo.runs.result import DIVERGED, FAILED, FINISHED


def report_blocks(
    found: Collection,
    judged: Mapping[Section, Sequence[Comparison]],
    pictures: Mapping[Section, Sequence[Picture]],
) -> list[Block]:
    blocks: list[Block] = []
    for section, comparisons in judged.items():
        blocks += [Heading(2, section.title), Answer(answer(section, comparisons))]
        blocks += [*tables.intervals(section, comparisons), Bullets(verdict_lines(section, comparisons))]
        blocks += tables.results(section, comparisons) + tables.differences(section, comparisons)
        blocks += tables.tuning(section) + tables.selection(section)
        blocks += paper_comparison(section) + tables.gradients(section)
        blocks += [*pictures[section], *tables.shared_setting(section)]
    blocks += [Heading(2, "Runs"), tally(found)]
    if rows := _troubled_runs(found):
        caption = "Runs that gave no figure, or a doubtful one."
        blocks.append(Table(["Folder", "Setting", "What happened"], rows, caption))
    return blocks + _method(judged)


def verdict_lines(section: Section, comparisons: Sequence[Comparison]) -> list[str]:
    question, metric = section.question, section.question.metric
    lines = [comparison.sentence for comparison in comparisons if comparison.sentence]
    lines = lines or ["Only the baseline was run, so there is nothing to compare."]
    lines += control_lines(question, comparisons) + _advice(section, comparisons)
    way, mode, other = ("lower", "min", "max") if metric.lower_is_better else ("higher", "max", "min")
    if certain_mode(metric.name) == other:
        lines.append(
            f"A {way} {metric.name} counts as better here, as mode is {mode!r}. Did you mean {other!r}?"
        )
    return lines + selection_warnings(section) + section.notes + _stored_warnings(section)


def _advice(section: Section, comparisons: Sequence[Comparison]) -> list[str]:
    """How to settle what more seeds could settle."""
    if not any(
        comparison.verdict == UNDECIDED or any(len(side.runs) < FEWEST_SEEDS for side in comparison.sides)
        for comparison in comparisons
    ):
        return []
    auto, flag = ('seeds="auto"', "") if section.has_trials else ("sweep --seeds auto", "--")
    if section.question.design.anytime:
        advice = f"To go on, use {auto} again with a higher {flag}max_seeds."
    else:
        advice = f"To add seeds, use {auto}: adding them by hand and asking again gives false verdicts."
    if not section.question.detect:
        advice += f" With {flag}detect, the difference that matters, a pair can also be found to be alike."
    return [advice]


def _stored_warnings(section: Section) -> list[str]:
    """What the runs warned of as they trained, each warning once."""
    warned = defaultdict(list)
    for group in section.groups:
        for run in group.runs:
            for warning in run.result.get("warnings") or ():
                warned[str(warning)].append(group.label)
    return [
        f"Warning from {len(labels)} of the runs of {', '.join(dict.fromkeys(labels))}: {warning}"
        for warning, labels in warned.items()
    ]


def tally(found: Collection) -> str:
    counts = Counter(run.status for run in found.runs)
    finished = f"Finished: {counts[FINISHED]}"
    if not all(section.has_trials for section in found.sections):
        finished += f", of which at chance: {sum(len(group.at_chance) for group in found.groups)}"
    return (
        f"Runs: {counts.total()}. {finished}. Diverged: {counts[DIVERGED]}. "
        f"Failed or unfinished: {counts[FAILED]}."
        + (f" Repeats of a seed, left out: {len(found.repeats)}." if found.repeats else "")
    )


def _troubled_runs(found: Collection) -> list[tuple[str, str, str]]:
    name = found.name_of
    rows = [(name(run), "unknown", run.problem) for run in found.unplaced]
    rows += [(name(run), "", f"same setting and seed as {name(kept)}") for run, kept in found.repeats]
    for group in found.groups:
        rows += [(name(run), group.label, "ended at chance") for run in group.at_chance]
        for run in group.runs:
            if run.status != FINISHED:
                rows.append((name(run), group.label, run.problem or run.status))
            elif run.problem:
                rows.append((name(run), group.label, f"counted, but left out of the curves: {run.problem}"))
    return sorted(rows)


def _method(judged: Mapping[Section, Sequence[Comparison]]) -> list[Block]:
    comparisons = [comparison for part in judged.values() for comparison in part]
    t_tests = [comparison.test for comparison in comparisons if comparison.test]
    designs = {section.question.design for section in judged}
    names = {"a paired t-test" if design.paired else "Welch's t-test" for design in designs}
    blocks: list[Block] = [
        Heading(2, "Method"),
        "Each seed of a setting is one sample, and settings are never pooled. n and every figure cover the "
        "runs that finished. Intervals of means use Student's t. A setting is compared with a baseline of "
        f"the same data, architecture and recipe by {' or '.join(sorted(names))}, two-sided, and p is "
        f"corrected by Holm's method for the number of tests in this report ({len(t_tests)}). The "
        "interval of a difference is widened by the same correction, so it leaves out zero exactly when "
        "p < 0.05. Intervals are cut where the figure's known range ends. They cover the variation between "
        "seeds, not between test sets. “Not distinguishable” does not mean equal: any difference within the "
        "interval remains possible.",
    ]
    if any(design.anytime for design in designs):
        blocks.append(
            "Seeds were added until each pair was decided. So p and the interval of a difference are "
            "anytime-valid, by a normal mixture of t likelihood ratios (Wang and Ramdas, arXiv:2310.03722): "
            "they hold whenever one stops. Each pair is compared on the seeds that both sides have."
        )
    if any(section.question.detect for section in judged):
        blocks.append("Equivalence is an interval that lies wholly within the difference said to matter.")
    if any(test.is_ratio for test in t_tests):
        blocks.append(
            "Where a pair's figures are all positive and span more than tenfold, their logarithms are "
            "tested, which gives the ratio of their geometric means."
        )
    if any(control_lines(section.question, part) for section, part in judged.items()):
        blocks.append(
            "The share of a lead that remains has Fieller's interval. It and the part that a control "
            "accounts for use all the seeds of their rows, and are not corrected by Holm's method."
        )
    if any(comparison.detect for comparison in comparisons):
        blocks.append(
            "The seeds needed are the fewest a side at which the t-test, at the level that Holm's method "
            f"held it to, has {POWER:.0%} power against a true difference of the given size, by the "
            "noncentral t distribution. The SDs seen here stand for the true ones, so with few seeds the "
            "number is rough."
        )
    if tests := sum(comparison.divergence is not None for comparison in comparisons):
        blocks.append(
            "Where runs diverged, their share of the runs that ended is compared by Fisher's two-sided exact "
            f"test. Holm's method corrects these tests ({tests}) as a family of their own."
        )
    if not all(section.has_trials for section in judged):
        blocks.append(
            "Runs at chance count as finished. “Epochs to baseline” is when the mean validation accuracy "
            "first reaches the baseline's final one. Training time counts the training steps alone."
        )
    return blocks
