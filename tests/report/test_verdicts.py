"""Evidence on which a verdict could mislead."""

import json
import math
import shutil

import pytest
from made_up_runs import HIGH, LOW, make_run, make_runs, verdicts

TEN = [0.80 + seed / 1000 for seed in range(10)]


@pytest.mark.parametrize(
    "relu, gcu, verdict, words",
    [
        (LOW, [0.42], "no verdict", "too few seeds"),
        (TEN[:5], [0.42, 0.421], "no verdict", "a test needs three finished runs a side: accuracy -38.15"),
        (TEN[:2], HIGH, "no verdict", "use sweep --seeds auto"),
        ([0.8] * 3, [0.9] * 3, "no verdict", "no seed differs"),
        ([1.0] * 3, [1.0] * 3, "not distinguishable", "accuracy 0.00 points"),
        ([0.8] * 3, HIGH, "better", "gcu is better"),
        (LOW, ["diverged"] * 3, "no verdict", "Runs of gcu: 3 diverged, of 3"),
        (LOW, [*HIGH, "diverged"], "no verdict", "gcu leads only among the runs that finished"),
        (LOW, [*HIGH, "failed"], "no verdict", "1 failed or unfinished, of 4"),
        ([*HIGH, "diverged"], LOW, "no verdict", "relu leads only among the runs that finished"),
        ([*LOW, "diverged"], HIGH, "better", "Runs of relu: 1 diverged, of 4"),
        ([*LOW, "failed", "failed"], [*HIGH, "diverged", "diverged"], "no verdict", "gcu leads only among"),
        (TEN, TEN[4:6] + ["diverged"] * 8, "diverges more often", "than relu: 8 of 10 against 0 of 10"),
        (
            TEN,
            HIGH[:2] + ["diverged"] * 8,
            "diverges more often",
            "Among the runs that finished: accuracy +10",
        ),
        (TEN[:5], ["diverged"] * 5, "diverges more often", "5 of 5 against 0 of 5 (p = 0.008)"),
        (TEN[4:6] + ["diverged"] * 8, TEN, "diverges less often", "Fisher's two-sided exact test"),
        (TEN, [0.5, 0.501, 0.502] + ["diverged"] * 7, "worse", "gcu diverges more often"),
        (TEN[:6], TEN[:3] + ["diverged"] * 3, "no verdict", "half or more of the runs of gcu diverged"),
        (TEN, [*TEN[:9], "diverged"], "not distinguishable", "1 diverged, of 10"),
        (LOW, [*HIGH, 0.1], "not distinguishable", "1 at chance, of 4"),
        ([0.090, 0.091, 0.092], [0.110, 0.111, 0.112], "no verdict", "neither does better than chance"),
        ([0.090, 0.11, 0.1], [0.1, 0.11, 0.09], "no verdict", "neither does better than chance"),
        (["diverged"], ["diverged"], "no verdict", "Diverged: 2"),
    ],
)
def test_thin_or_troubled_evidence(runs, report, relu, gcu, verdict, words):
    make_runs(runs, "relu", relu)
    make_runs(runs, "gcu", gcu)
    written = report(plots=relu == ["diverged"])
    assert verdicts(written)["gcu"] == verdict and words in written.text
    assert "nan" not in written.text and "None" not in written.text


@pytest.mark.parametrize(
    "gcu, detect, verdict, words",
    [
        (TEN, "1", "equivalent", "gcu is equivalent to relu, within ±1 point: accuracy 0.00 points"),
        (TEN, "0.2", "not distinguishable", "would detect a difference of 0.2 points"),
        ([value + 0.005 for value in TEN], "1", "equivalent", "They do differ, but by less than that."),
        ([value + 0.009 for value in TEN], "1", "better", "gcu is better than relu"),
        ([*TEN, "diverged"], "1", "no verdict", "gcu keeps up only among the runs that finished"),
    ],
)
def test_equivalence_is_an_interval_within_the_difference_that_matters(
    runs, report, gcu, detect, verdict, words
):
    make_runs(runs, "relu", TEN)
    make_runs(runs, "gcu", gcu)
    written = report("--detect", detect)
    assert verdicts(written)["gcu"] == verdict and words in written.text
    assert verdicts(report())["gcu"] != "equivalent"


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_steady_gain_on_shared_folds_is_found_by_pairing(runs, report, noise):
    folds = [0.8 + 0.03 * math.sin(fold) for fold in range(10)]
    make_runs(runs, "relu", ["diverged", *folds[1:], 0.99])
    make_runs(runs, "gcu", [value + 0.005 + noise * (fold % 3 - 1) for fold, value in enumerate(folds)])
    assert verdicts(report())["gcu"] == "not distinguishable"
    text = report("--paired").text
    assert "gcu is better than relu: accuracy +0.50 points" in text and "n = 9 pairs" in text


def test_losses_far_apart_are_compared_as_a_ratio_and_accuracies_never(runs, report):
    for seed, loss in enumerate([2e-3, 8e-3, 5e-2, 3e-3, 2e-2]):
        make_run(runs, "relu", seed, 0.05 + loss, loss=loss)
        make_run(runs, "gcu", seed, 0.9 + loss, loss=loss / 1000)
    written = report("--metric", "loss", "--detect", "0.5")
    gcu = written.rows["gcu"]
    assert "gcu is better than relu: loss ×0.00100, a ratio on a log scale" in written.text
    assert float(gcu["ratio_low"]) < float(gcu["ratio"]) == pytest.approx(1e-3) and not gcu["difference_low"]
    assert "accuracy +85.00 points" in report().text


def test_what_the_runs_warned_of_is_shown_once(runs, report):
    make_runs(runs, "relu", LOW, warnings=[])
    make_runs(runs, "gcu", HIGH, warnings=["Two classes have no test image."])
    assert report().text.count("3 of the runs of gcu: Two classes have no test image.") == 1


@pytest.mark.parametrize("side", ["gcu", "relu"])
@pytest.mark.parametrize("damage", ["cut", "emptied", "newer", "no number", "cut, with its record"])
def test_a_damaged_result_withholds_the_verdict_until_it_is_resolved(runs, report, side, damage):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    file = make_run(runs, side, 3, 0.5) / "result.json"
    content = json.loads(file.read_text())
    if "record" in damage:
        shutil.copy(file, file.with_name("run.json"))
    changed = {
        "emptied": {},
        "newer": content | {"format": 2},
        "no number": content | {"chance_accuracy": "x"},
    }
    file.write_text(json.dumps(changed[damage]) if damage in changed else '{"format": 1, "sta')
    written = report()
    assert verdicts(written)["gcu"] == "no verdict" and "result.json of run006 can't be read" in written.text
    shutil.rmtree(file.parent)
    assert verdicts(report())["gcu"] == "better"


def test_a_damaged_result_of_a_known_setting_leaves_the_other_verdicts(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    make_runs(runs, "tanh", HIGH, loss=-1)
    assert verdicts(report()) == {"relu": "baseline", "gcu": "better", "tanh": "no verdict"}


@pytest.mark.parametrize("told_by", ["classes_scored", "top5_accuracy", "confusion matrix", "nothing"])
def test_guessing_among_ten_classes_gives_a_tenth_whatever_the_largest_class(runs, report, told_by):
    fields = {"classes_scored": {told_by: 10}, "top5_accuracy": {told_by: 0.9}}.get(told_by, {})
    for conv, balanced in ("relu", 0.40), ("gcu", 0.50):
        for seed in range(3):
            score = {"balanced_accuracy": balanced + seed / 1000, "chance_accuracy": 0.6}
            folder = make_run(runs, conv, seed, 0.55, **score, **fields)
            if told_by == "confusion matrix":
                (folder / "confusion_matrix.csv").write_text(("name" + ",1" * 10 + "\n") * 11)
    written = report("--metric", "balanced_accuracy")
    assert verdicts(written)["gcu"] == "better"
    assert told_by == "nothing" or "at chance: 0" in written.text


def test_always_naming_the_largest_class_is_at_chance(runs, report):
    make_runs(runs, "relu", [0.6, 0.6], balanced_accuracy=0.1, chance_accuracy=0.6, classes_scored=10)
    assert report().rows["relu"]["at_chance"] == "2"


def test_no_interval_reaches_past_what_is_possible(runs, report):
    make_runs(runs, "relu", [0.2, 0.2001, 0.2002])
    make_runs(runs, "gcu", [0.15, 0.6, 0.99])
    written = report()
    gcu = written.rows["gcu"]
    assert "to +100.00; p" in written.text
    columns = "difference_high", "accuracy_low", "accuracy_high", "loss_low"
    assert [float(gcu[column]) for column in columns] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "name, content",
    [
        ("config.yaml", "date: 2024-02-30"),
        ("config.yaml", "model: resnet\ndate: !!timestamp 2024-02-30"),
        ("config.yaml", "date: !!timestamp soon"),
        ("config.yaml", "ok: !!bool perhaps"),
        ("config.yaml", "model: {name: bert}"),
        ("config.yaml", "a: " + "[" * 600),
        ("result.json", '{"bleu": 31.2}'),
    ],
    ids=range(7),
)
def test_a_strangers_file_is_skipped(runs, report, name, content):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    (runs / "stranger").mkdir()
    (runs / "stranger" / name).write_text(content)
    written = report()
    assert verdicts(written)["gcu"] == "better" and "Runs: 6." in written.text and not written.err
