"""The ranking over several calls of `compare`."""

import csv
import random

import pytest

from gcu_zoo import compare, load_report
from gcu_zoo.report.ranking import Entry, Ranking, TaskScores

NOISE = [0.0, 0.1, -0.1, 0.05, -0.05]


def task(name="t", mode="max", **means):
    return TaskScores(name, "score", mode, {k: Entry([mean + e for e in NOISE]) for k, mean in means.items()})


def test_places_are_ranges_over_ties_and_equal_figures_get_equal_ranks():
    ranking = Ranking([task(a=9, b=5, c=5, d=5.01, e=2), task("u", "min", a=9, b=5, c=5, d=5.01, e=2)])
    places = {label: [standing.places for standing in both] for label, both in ranking.standings.items()}
    assert places["a"] == [(1, 1), (5, 5)] and places["b"] == places["d"] == [(2, 4), (2, 4)]
    ranks = ranking.mean_ranks
    assert ranks["b"] == ranks["c"] and (ranks["a"].value, ranks["a"].low, ranks["a"].high) == (3, 1, 5)


def test_a_lost_seed_counts_as_the_worst():
    scores = task(steady=5, poor=1)
    scores.entries["lucky"] = Entry([9, None, None, None, None])
    scores.entries["hopeless"] = Entry([None] * 5)
    assert list(Ranking([scores]).mean_ranks)[::3] == ["steady", "hopeless"]


def test_a_difference_in_rounding_that_every_seed_has_decides_no_rank():
    values = [5.0, 5.3, 4.6, 5.1, 4.9]
    entries = {"fused": Entry(values), "formula": Entry([value + 1e-7 for value in values])}
    ranks = Ranking([TaskScores("t", "psnr", "max", entries)]).mean_ranks
    assert [rank.value for rank in ranks.values()] == pytest.approx([1.5, 1.5], abs=0.06)


def test_errors_far_apart_are_ranked_by_their_logarithms():
    entries = {"a": Entry([1e-6, 2e-6, 1e-3, 3e-6, 1e-6]), "b": Entry([1e-4, 2e-4, 1e-4, 1e-4, 2e-4])}
    assert next(iter(Ranking([TaskScores("t", "mse", "min", entries)]).mean_ranks)) == "a"


def test_alike_activations_are_rarely_told_apart():
    draw, labels, false = random.Random(0), list("abcdef"), 0
    for _ in range(300):
        entries = {label: Entry([draw.gauss(50, 1) for _ in range(8)]) for label in labels}
        false += TaskScores("t", "score", "max", entries).standing("a", labels).places != (1, 6)
    assert false <= 0.07 * 300


@pytest.mark.slow
def test_a_report_on_several_comparisons_opens_with_their_ranking(tmp_path):
    def train(trial):
        return {"score": {"relu": 20, "gcu": 30, "=sin": 40, "extra": 50}[trial.activation] + random.random()}

    for name, mode, more in ("up", "max", ["extra"]), ("up_too", "max", []), ("down", "min", []):
        single = compare(
            train, ["relu", "gcu", "=sin", *more], out=tmp_path / name, metric="score", mode=mode
        )
        assert not (single.path.parent / "ranking.csv").exists()
    (tmp_path / "ranking.csv").write_text("mine")
    report = load_report(tmp_path)
    assert "=sin wins on up and up_too; loses to a rival on down." in str(report)
    assert (tmp_path / "ranking.csv").read_text() == "mine" and len(report.rows) == 10
    rows = list(csv.DictReader((tmp_path / "gcu-zoo_ranking.csv").read_text().splitlines()))
    assert [(row["activation"], row["mean_rank"][:4]) for row in rows] == [
        ("'=sin", "1.66"),
        ("gcu", "2.0"),
        ("relu", "2.33"),
        ("extra", ""),
    ]
