"""A quick form of the simulation whose table is in docs/report.md."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from gcu_zoo.report.statistics import Design, difference_of

pytestmark = pytest.mark.slow
SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/simulate_verdicts.py"))
simulate, share = SCRIPT["simulate"], SCRIPT["share"]


@pytest.mark.parametrize("noise", ["normal", "skewed", "unequal"])
def test_false_verdicts_stay_rare_with_fixed_and_automatic_seeds(noise):
    assert share(simulate(noise, "auto", 300), "higher", "lower") <= 0.05
    assert share(simulate(noise, "auto", 100, gain=1, detect=1), "within") <= 0.05
    # A true rate of 5% stays under this in 1,000 repeats, 99 times in 100.
    assert share(simulate(noise, "5", 1000, activations=2), "higher", "lower") <= 0.067


def test_turning_to_ratios_on_the_way_adds_no_false_verdicts():
    false = ratios = 0
    # Such errors seldom span tenfold at three seeds, and mostly do at thirty.
    for ours, theirs in np.random.default_rng(0).lognormal(0, 0.6, (300, 2, 30)).tolist():
        tests = [difference_of(ours[:n], theirs[:n], Design(anytime=True)).test for n in range(3, 31)]
        false += min(test.p for test in tests) < 0.05
        ratios += tests[-1].is_ratio and not tests[0].is_ratio
    assert false / 300 <= 0.05 and ratios > 200


def test_the_same_stopping_with_a_plain_t_test_gives_many():
    assert share(simulate("normal", "added by hand", 200), "higher", "lower") > 0.15


def test_automatic_seeds_find_what_is_there_and_stop_early():
    outcomes = simulate("normal", "auto", 200, gain=2)
    assert share(outcomes, "higher") > 0.98 and sum(seeds for _, seeds in outcomes) / 200 < 9
    assert share(simulate("normal", "auto", 100, detect=2), "within") > 0.95
