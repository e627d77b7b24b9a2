"""How much of a lead remains without oscillation, and with an equal start."""

import re

import pytest
from made_up_runs import make_runs
from scipy import stats

from gcu_zoo import load_report

pytestmark = pytest.mark.usefixtures("without_plots")


def around(mean):
    return [mean - 0.004, mean - 0.001, mean + 0.001, mean + 0.004]


def row(runs, conv, mean, lr=0.001, dense="relu", init_scale=None):
    setting = {"model.dense_activation": dense, "model.lr": lr, "model.init_scale": init_scale}
    make_runs(runs, conv, around(mean), setting)


def controls(runs, **arguments):
    (lines,) = load_report(runs, **arguments).verdicts.values()
    return [line for line in lines if "remains" in line]


def test_both_controls_with_a_rate_for_each_row(runs):
    row(runs, "relu", 0.50, lr=0.001)
    row(runs, "gcu", 0.60, lr=0.002)
    row(runs, "monotone_gcu", 0.59, lr=0.003)
    row(runs, "tanh", 0.58, lr=0.004)
    row(runs, "relu", 0.59, lr=0.005, init_scale=1.0)
    row(runs, "gcu", 0.61, lr=0.006, init_scale=1.0)
    twin, start = controls(runs, select="model.lr")
    assert twin.startswith("90% of the lead of gcu over relu remains")
    assert "remains without oscillation" in twin and "Oscillation accounts for +1.00 points" in twin
    assert start.startswith("20% of the lead") and "remains with an equal start" in start
    assert "+2.00 points (95% interval" in start and "start accounts for +8.00 points" in start
    low, high = map(int, re.search(r"\(95% interval (\d+)% to (\d+)%\)", twin).groups())
    assert 80 < low < 90 < high < 100


def test_the_remaining_lead_has_the_interval_of_its_own_verdict(runs):
    for conv, mean in ("relu", 0.5), ("gcu", 0.6), ("monotone_gcu", 0.55):
        row(runs, conv, mean)
    low, high = stats.ttest_ind(around(55 / 100), around(0.5), equal_var=False).confidence_interval()
    assert f"+5.00 points (95% interval {100 * low:+.2f} to {100 * high:+.2f})" in controls(runs)[0]


def test_a_twin_is_monotone_wherever_the_original_oscillates(runs):
    for conv, dense, mean in [
        ("relu", "relu", 0.5),
        ("gcu", "relu", 0.6),
        ("gcu", "gcu", 0.7),
        ("monotone_gcu", "relu", 0.55),
        ("monotone_gcu", "gcu", 0.4),
        ("monotone_gcu", "monotone_gcu", 0.55),
        ("monotone_sin", "relu", 0.55),
    ]:
        row(runs, conv, mean, dense=dense)
    assert [line.partition(" over ")[0] for line in controls(runs)] == [
        "50% of the lead of gcu/relu",
        "25% of the lead of gcu/gcu",
    ]


def test_no_share_is_given_of_a_lead_that_is_not_there(runs):
    for conv, mean in ("relu", 0.5), ("gcu", 0.501), ("monotone_gcu", 0.52):
        row(runs, conv, mean)
    (line,) = controls(runs)
    assert line.startswith("gcu has no proven lead over relu") and "+2.00 points (95% interval" in line


def test_nothing_remains_where_the_twin_is_worse_than_the_baseline(runs):
    for conv, mean in ("relu", 0.5), ("gcu", 0.52), ("monotone_gcu", 0.3):
        row(runs, conv, mean)
    assert controls(runs)[0].startswith("None of the lead of gcu over relu remains without oscillation")


def test_two_seeds_of_the_twin_explain_nothing(runs):
    make_runs(runs, "relu", around(0.5))
    make_runs(runs, "gcu", around(0.6))
    make_runs(runs, "monotone_gcu", [0.55, 0.56])
    assert "remains without oscillation is unknown" in controls(runs)[0]
