import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gcu_zoo.report.metrics import ACCURACY, Metric, certain_mode
from gcu_zoo.report.statistics import (
    Design,
    correct_by_holm,
    estimate,
    fisher,
    hedges_g,
    is_at_chance,
    share_of,
    swing,
    welch,
)
from gcu_zoo.report.verdict import format_p

samples = st.lists(st.integers(0, 30), min_size=2, max_size=6)


def test_estimate_and_welch_agree_with_scipy():
    ours, theirs = [0.91, 0.93, 0.96, 0.92], [0.90, 0.89, 0.905]
    figure, test = estimate(ours), welch(ours, theirs)
    assert (figure.low, figure.high) == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    reference = stats.ttest_ind(ours, theirs, equal_var=False)
    assert test.p == pytest.approx(reference.pvalue)
    assert test.interval == pytest.approx(reference.confidence_interval())


def test_the_paired_test_agrees_with_scipy():
    ours, theirs = [0.91, 0.93, 0.96, 0.92], [0.90, 0.89, 0.95, 0.925]
    test, reference = welch(ours, theirs, design=Design(paired=True)), stats.ttest_rel(ours, theirs)
    assert (test.p, *test.interval) == pytest.approx((reference.pvalue, *reference.confidence_interval()))


def test_the_anytime_p_is_one_over_the_mixed_likelihood_ratio():
    gains = [1.2, 0.4, 2.0, 1.1, 0.9, 1.6]
    t, effects = stats.ttest_1samp(gains, 0).statistic, np.linspace(-9, 9, 721)
    densities = stats.nct.pdf(t, 5, effects * math.sqrt(6)) * stats.norm.pdf(effects, scale=math.sqrt(2))
    ratio = densities.sum() * (effects[1] - effects[0]) / stats.t.pdf(t, 5)
    assert welch(gains, [0] * 6, design=Design(True, True)).p == pytest.approx(1 / ratio, rel=1e-4)


def test_divergence_needs_more_evidence_when_seeds_are_added_until_it_shows():
    def is_found(seeds, anytime):
        return fisher((seeds, 0), (0, seeds), Design(anytime=anytime)).p < 0.05

    assert (is_found(4, False), is_found(5, True), is_found(6, True)) == (True, False, True)


def test_the_interval_of_a_share_covers_the_true_one_as_often_as_it_says():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        base, full, twin = (random.normal(mean, sd, 5).tolist() for mean, sd in ((0, 1), (10, 2), (6, 0.5)))
        _, low, high = share_of([base, full, twin], (-1, 0, 1), (-1, 1, 0), Design())
        covered += low < 0.6 < high
    assert covered / 300 == pytest.approx(0.95, abs=0.03)
    assert share_of([[0, 1, 2], [1, 2, 3], [5, 6, 7]], (-1, 0, 1), (-1, 1, 0), Design()) is None


@pytest.mark.parametrize(
    "mode, names",
    [
        ("min", ["mse", "FID", "wer", "val/loss", "test_rmse", "val-loss"]),
        ("max", ["accuracy", "val_psnr", "Test Acc", "f1"]),
        (
            None,
            ["score", "neg_mse", "-mse", "accuracy_drop", "error_reduction", "1-error", "loss_gap", "val"],
        ),
    ],
)
def test_only_a_whole_name_tells_the_direction(mode, names):
    assert {name: certain_mode(name) for name in names} == dict.fromkeys(names, mode)


def test_hedges_g_is_cohens_d_shrunk_by_the_tabulated_factor():
    assert hedges_g([2, 3, 4], [0, 1, 2]) == pytest.approx(2 * 0.7979, abs=1e-3)


def test_holm_on_a_worked_example():
    tests = [welch([1, 2], [3, 5]) for _ in range(4)]
    for test, p in zip(tests, [0.01, 0.04, 0.03, 0.005], strict=True):
        test.p = p
    correct_by_holm(tests)
    assert [test.p_holm for test in tests] == pytest.approx([0.03, 0.06, 0.06, 0.02])


@given(st.lists(st.tuples(samples, st.integers(-60, 60)), min_size=1, max_size=6), samples, st.booleans())
def test_the_interval_leaves_out_zero_exactly_when_p_is_significant(sides, baseline, anytime):
    tests = [
        welch([v + shift for v in side], baseline, design=Design(anytime=anytime)) for side, shift in sides
    ]
    correct_by_holm(tests)
    for test in tests:
        low, high = test.interval
        assert (low > 0 or high < 0) == (test.p_holm < 0.05)


def test_rounding_never_crosses_the_threshold():
    assert [format_p(p) for p in (0.04996, 0.0504, 0.2, 1e-9)] == ["0.04996", "0.050", "0.200", "< 0.001"]
    assert [ACCURACY.difference(d) for d in (2e-5, -0.0123, 1e-17)] == ["+0.002", "-1.23", "0.00"]


def test_chance_allows_for_luck_and_for_class_weights():
    assert is_at_chance(0.11, 0.11, chance=0.1, samples=1000)
    assert not is_at_chance(0.13, 0.13, chance=0.1, samples=1000)
    assert is_at_chance(0.9, 0.5, chance=0.9, samples=1000)
    assert not is_at_chance(0.85, 0.85, chance=0.9, samples=1000)


def test_swing_ignores_scale_and_dead_readings():
    assert swing([1, 2, 1, 2]) == pytest.approx(1) == swing([1e-6, 2e-6, 1e-6, 2e-6])
    assert swing([3, 3, 3]) == 0
    assert swing([1, 2]) is None and swing([0, 0, 0, 0]) is None
    assert math.isfinite(swing([1, 2, 1, 0]))


@pytest.mark.parametrize("effect, seeds", [(0.2, 394), (0.5, 64), (0.8, 26), (1.0, 17), (2.0, 6), (1e9, 3)])
def test_the_seeds_needed_are_those_of_the_standard_power_tables(effect, seeds):
    assert welch([0, 1, 2], [1, 2, 3]).seeds_to_detect(effect) == seeds


def test_the_seeds_needed_give_that_power_in_a_simulation():
    test = welch([0, 3, 6], [1, 2, 3])
    seeds, random = test.seeds_to_detect(2), np.random.default_rng(0)
    ours, theirs = random.normal(2, 3, (4000, seeds)), random.normal(0, 1, (4000, seeds))
    found = stats.ttest_ind(ours, theirs, axis=1, equal_var=False).pvalue < 0.05
    assert found.mean() == pytest.approx(0.81, abs=0.025)
    assert test.seeds_to_detect(1e-300) is None


@pytest.mark.parametrize("scale", [1e-20, 1e200])
def test_the_test_does_not_depend_on_a_metrics_scale(scale):
    ours, theirs = [1, 2, 4], [5, 7, 8]
    assert welch([v * scale for v in ours], [v * scale for v in theirs]).p == pytest.approx(
        welch(ours, theirs).p
    )


def test_a_users_metric_keeps_the_digits_that_its_spread_needs():
    metric = Metric("x", "x")
    assert metric.mean_and_sd(estimate([1234.51, 1234.53])) == "1234.520 ± 0.014"
    assert metric.mean_and_sd(estimate([1e-7, 3e-7])) == "2.000e-07 ± 1.4e-07"
