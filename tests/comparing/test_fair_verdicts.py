"""Equal tuning and seeds until decided. The trials train nothing, so the truth is known."""

import json
import math
import random
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from gcu_zoo import load_report
from gcu_zoo.comparing.tuning import tuning_points
from gcu_zoo.report.question import TUNING_SEED
from gcu_zoo.runs.comparison import ComparisonRecord

TUNE = {"tune": {"lr": (1e-4, 1e-1), "shift": (-1, 1)}, "select": "val_psnr"}
BEST_RATES = {"relu": 3e-3, "gcu": 1.0, "sin": 1e-3}


def noise(trial, size):
    return random.Random(f"{trial.label} {trial.seed} {trial.params}").gauss(0, size)


def peaked(trial):
    score = {"gcu": 30}.get(trial.label, 20) - abs(math.log10(trial.params["lr"] / BEST_RATES[trial.label]))
    # The test figure of a try is absurd, so it shows if one is counted or chooses.
    return {
        "psnr": -1000 * score if trial.seed == TUNING_SEED else score + noise(trial, 0.1),
        "val_psnr": score,
    }


def apart(trial):
    gain, size = {"relu": (0, 0.02), "gcu": (5, 0.02), "same": (0, 0.02), "noisy": (0.3, 3)}[trial.label]
    return 20 + gain + noise(trial, size)


def stored(out):
    """By label, each trial's seed and params."""
    trials = defaultdict(list)
    for record in (json.loads(file.read_text()) for file in out.glob("*/trial.json")):
        params = {key[7:]: value for key, value in record["setting"].items() if key.startswith("params.")}
        trials[record["setting"]["model.conv_activation"]].append((record["seed"], params))
    return trials


def test_the_points_cover_each_range_evenly_and_more_tries_keep_them():
    ranges = {"lr": (1e-5, 1e-1), "shift": (-2, 2), "decay": (0.999, 0.9999)}
    points = tuning_points(ranges, 16)
    assert Counter(math.floor(math.log10(point["lr"])) for point in points) == {-5: 4, -4: 4, -3: 4, -2: 4}
    assert Counter(math.floor(point["shift"]) for point in points) == {-2: 4, -1: 4, 0: 4, 1: 4}
    assert len({point["decay"] for point in points}) == 16
    assert tuning_points(dict(reversed(ranges.items())), 21)[:16] == points


@pytest.mark.slow
def test_every_activation_tries_the_same_points_and_only_fresh_seeds_count(run, out, cli):
    report = run(peaked, **TUNE, tries=8)
    tries = {
        label: sorted((params for seed, params in trials if seed == TUNING_SEED), key=str)
        for label, trials in stored(out).items()
    }
    assert tries["relu"] == tries["gcu"] and len(tries["gcu"]) == 8 and report.ran == 2 * (8 + 3)
    relu, gcu = report.rows
    assert gcu["lr"] == max(params["lr"] for params in tries["gcu"]) and 1e-3 < relu["lr"] < 1e-2
    assert (gcu["n"], gcu["verdict"]) == (3, "better") and 28 < gcu["psnr_mean"] < 30
    assert "gcu is better than relu: psnr +" in str(report)
    assert "The lr chosen for gcu is at the edge" in str(report) and "lr chosen for relu" not in str(report)
    assert "(report_selection.png)" in report.path.read_text(encoding="utf-8")
    assert str(report) in cli("report", out).out


def test_tuning_resumes_and_another_search_leaves_the_old_tries_out(run):
    first = run(peaked, **TUNE, tries=4)
    again = run(peaked, **TUNE, tries=4)
    assert again.ran == 0 and again.rows == first.rows
    assert "Trials: 16. To run: 8." in run(peaked, **TUNE, tries=8).printed
    narrow = run(peaked, tune={"lr": (1e-6, 1e-5), "shift": (0, 1)}, select="val_psnr", tries=2)
    assert all(row["lr"] <= 1e-5 and row["n"] == 3 for row in narrow.rows) and "Runs: 10." in narrow.tally
    by_grid = run(peaked, grid={"lr": [1e-3, 1.0], "shift": 0}, select="val_psnr")
    assert [(row["n"], row["psnr_mean"] > 15) for row in by_grid.rows] == [(3, True)] * 2


@pytest.mark.parametrize("trouble", [lambda: 1 / 0, lambda: {"psnr": math.nan, "val_psnr": 99}])
def test_a_lost_try_scores_worst_and_blocks_no_verdict(run, trouble):
    def train(trial):
        return trouble() if trial.label == "sin" or trial.params["lr"] > 1e-2 else peaked(trial)

    relu, gcu, sin = run(train, ["relu", "gcu", "sin"], **TUNE, tries=8, seeds="auto").rows
    assert gcu["verdict"] == "better" and gcu["lr"] <= 1e-2 and gcu["failed"] == gcu["diverged"] == 0
    assert (sin["verdict"], sin["n"], sin["failed"], relu["n"]) == ("no verdict", 0, 0, gcu["n"])


def test_a_decided_pair_gets_no_more_seeds_and_a_later_report_agrees(run, out):
    labels = ["relu", "gcu", "same", "noisy"]
    report = run(apart, labels, seeds="auto", detect=0.3, max_seeds=9)
    verdicts = {label: row["verdict"] for label, row in report.by_label.items()}
    assert verdicts == {
        "relu": "baseline",
        "gcu": "better",
        "same": "equivalent",
        "noisy": "not distinguishable",
    }
    counts = {label: len(trials) for label, trials in stored(out).items()}
    assert counts["relu"] == counts["noisy"] == 9 and max(counts["gcu"], counts["same"]) <= 5
    assert f"After {counts['gcu']} seeds, gcu against relu: psnr +" in report.printed
    assert "same is equivalent to relu, within ±0.3" in str(report) and "higher max_seeds" in str(report)
    assert load_report(out).rows == report.rows
    assert run(apart, labels, seeds="auto", detect=0.3, max_seeds=9).ran == 0
    assert run(apart, labels, seeds="auto", detect=0.3, max_seeds=10).ran == 2


def test_the_intervals_stay_anytime_valid_once_seeds_were_automatic(run, tmp_path):
    automatic = run(apart, ["relu", "noisy"], seeds="auto", max_seeds=8).rows[1]
    assert run(apart, ["relu", "noisy"], seeds=8).rows[1] == automatic
    fixed = run(apart, ["relu", "noisy"], seeds=8, out=tmp_path / "fixed").rows[1]
    assert (
        fixed["difference"] == automatic["difference"]
        and fixed["difference_high"] < automatic["difference_high"]
    )


def test_automatic_seeds_retry_a_failure_once_a_call_and_give_up_on_a_broken_activation(run, tmp_path, out):
    def train(trial):
        if (
            trial.label == "gcu"
            or (trial.label, trial.seed) == ("noisy", 4)
            and not (tmp_path / "ok").exists()
        ):
            raise RuntimeError("out of luck")
        return apart(trial)

    arguments = {"seeds": "auto", "max_seeds": 6, "version": "1"}
    assert run(train, ["relu", "gcu", "noisy"], **arguments).ran == 6 + 3 + 6
    (tmp_path / "ok").touch()
    report = run(train, ["relu", "noisy"], **arguments)
    assert report.ran == 1 and report.by_label["noisy"]["n"] == 6


def test_with_automatic_seeds_a_grids_points_are_tried_once(run, out):
    report = run(peaked, grid={"lr": [1e-3, 1e-2, 1.0]}, select="val_psnr", seeds="auto")
    assert (
        list(report.by_label) == ["relu (lr 0.001)", "gcu (lr 1)"] and report.rows[1]["verdict"] == "better"
    )
    assert {params["lr"] for seed, params in stored(out)["gcu"] if seed != TUNING_SEED} == {1}


@pytest.mark.parametrize("seeds", [10, "auto"])
def test_pairing_finds_a_steady_gain_and_is_remembered(run, out, seeds):
    def train(trial):
        return random.Random(trial.seed).gauss(80, 3) + 0.5 * (trial.label == "gcu") + noise(trial, 0.03)

    assert run(train, seeds=seeds, paired=True).rows[1]["verdict"] == "better"
    assert load_report(out).rows[1]["verdict"] == "better"
    assert load_report(out, paired=False).rows[1]["verdict"] == "not distinguishable"


@pytest.mark.parametrize("metric, mode", [("mse", None), ("fid", None), ("wer", None), ("cost", "min")])
def test_the_lowest_error_is_chosen_and_is_better(run, out, metric, mode):
    def train(trial):
        error = {"relu": 1, "gcu": 5}[trial.label] * trial.params["lr"] + noise(trial, 0.01)
        return {metric: error, f"val_{metric}": error, "psnr": -error}

    report = run(train, metric=metric, mode=mode, grid={"lr": [3, 1, 20]}, select=f"val_{metric}")
    for rows in report.rows, load_report(out, metric="psnr").rows:
        assert [(row["lr"], row["verdict"]) for row in rows] == [(1, "baseline"), (1, "worse")]


@pytest.mark.parametrize("search", [{"grid": {"lr": [1, 2]}}, {"tune": {"lr": (1, 2)}, "tries": 2}])
def test_the_controls_outlive_the_choice_of_a_rate(run, search):
    def train(trial):
        gain = {"relu": 0, "gcu": 4, "monotone_gcu": 3}[trial.label] / (
            2 if trial.params["init_scale"] else 1
        )
        return {"psnr": 20 + gain + noise(trial, 1e-3), "val_psnr": trial.params["lr"]}

    grid = search.get("grid", {}) | {"init_scale": [None, 1.0]}
    text = str(run(train, ["relu", "gcu", "monotone_gcu"], **search | {"grid": grid}, select="val_psnr"))
    assert "75% of the lead of gcu over relu remains without oscillation" in text
    assert "50% of the lead of gcu over relu remains with an equal start" in text


def test_a_comparison_of_version_0_2_chooses_as_it_did(out):
    sample = next((Path(__file__).parents[1] / "samples/trials_0_2").rglob("comparison.json"))
    shutil.copytree(sample.parent, out)
    record = json.loads(sample.read_text()) | {
        "metric": "score",
        "select": "val_recon_loss",
        "select_mode": None,
    }
    (out / "comparison.json").write_text(json.dumps(record))
    assert ComparisonRecord.read(out).select_mode == "min"
