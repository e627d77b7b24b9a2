"""Print the table of docs/results/verdicts.md: how often the tests err, and how often they find a real gap.

The figures are made up, so the truth is known. The tests, the correction and the rule for a verdict are the
report's own.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from statistics import fmean

import numpy as np

from gcu_zoo.report.statistics import FEWEST_SEEDS, FIXED, Design, correct_by_holm, difference_of
from gcu_zoo.tables import markdown_table

MAX_SEEDS = 30
LEVEL = 50  # the baseline's mean, far enough from zero that no pair is compared as a ratio
Draw = Callable[[np.random.Generator], np.ndarray]


def normal(random: np.random.Generator) -> np.ndarray:
    return random.normal(size=MAX_SEEDS)


def skewed(random: np.random.Generator) -> np.ndarray:
    """Most runs are alike, and a few are much worse: an exponential tail, with mean 0 and SD 1."""
    return 1 - random.exponential(size=MAX_SEEDS)


# Each noise, with the activations' SD over the baseline's.
NOISES: dict[str, tuple[Draw, float]] = {
    "normal": (normal, 1),
    "skewed": (skewed, 1),
    "unequal": (normal, 3),
    "skewed and unequal": (skewed, 3),
}
# The numbers of seeds at which the verdict is asked for, and the design that the report is told of.
PLANS: dict[str, tuple[Sequence[int], Design]] = {
    "3": ([3], FIXED),
    "5": ([5], FIXED),
    "30": ([MAX_SEEDS], FIXED),
    "added by hand": (range(FEWEST_SEEDS, MAX_SEEDS + 1), FIXED),
    "auto": (range(FEWEST_SEEDS, MAX_SEEDS + 1), Design(anytime=True)),
}


def simulate(
    noise: str, plan: str, repeats: int, gain: float = 0, detect: float | None = None, activations: int = 1
) -> list[tuple[list[str | None], int]]:
    """Each repeat's findings, and the seeds that its baseline used.

    `gain` and `detect` are in SDs: the root of the two sides' mean variance.
    """
    (draw, ratio), (looks, design) = NOISES[noise], PLANS[plan]
    random, unit, outcomes = np.random.default_rng(0), math.sqrt((1 + ratio**2) / 2), []
    for _ in range(repeats):
        baseline = (LEVEL + draw(random) / unit).tolist()
        sides = [(LEVEL + gain + ratio * draw(random) / unit).tolist() for _ in range(activations)]
        tested, findings = {}, dict.fromkeys(range(activations))
        for seeds in looks:
            for index in (index for index, finding in findings.items() if not finding):
                tested[index] = difference_of(sides[index][:seeds], baseline[:seeds], design)
            correct_by_holm([difference.test for difference in tested.values()])
            findings = {index: difference.finding(detect) for index, difference in tested.items()}
            if all(findings.values()):
                break
        outcomes.append((list(findings.values()), seeds))
    return outcomes


def share(outcomes: Sequence[tuple[list[str | None], int]], *wanted: str) -> float:
    """Of the repeats, those with any of these findings."""
    return fmean(any(finding in wanted for finding in findings) for findings, _ in outcomes)


def table_row(noise: str, plan: str, repeats: int) -> list[str]:
    false = [
        share(simulate(noise, plan, repeats), "higher", "lower"),
        share(simulate(noise, plan, repeats, activations=4), "higher", "lower"),
        share(simulate(noise, plan, repeats, gain=1, detect=1), "within"),
    ]
    found = [(simulate(noise, plan, repeats, gain=gain), "higher") for gain in (1, 2)]
    found.append((simulate(noise, plan, repeats, detect=1), "within"))
    powers = [
        f"{share(outcomes, finding):.0%}"
        + f" ({fmean(n for _, n in outcomes):.0f})" * (len(PLANS[plan][0]) > 1)
        for outcomes, finding in found
    ]
    return [noise, plan, *(f"{rate:.1%}" for rate in false), *powers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=2000)
    repeats = parser.parse_args().repeats
    header = ["noise", "seeds", "false difference", "any false, of four", "false equivalence"]
    header += ["finds 1 SD", "finds 2 SD", "finds equivalence"]
    cells = [
        (noise, plan) for noise in NOISES for plan in PLANS if noise == "normal" or plan in ("5", "auto")
    ]
    print(markdown_table(header, [table_row(noise, plan, repeats) for noise, plan in cells]))


if __name__ == "__main__":
    main()
