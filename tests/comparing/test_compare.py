"""`compare` in one process. The trials train nothing: each returns a figure that the test has chosen."""

import csv
import json
import math
import random
import shutil
import signal
import sys
from functools import partial

import numpy as np
import pytest
import torch
from filelock import FileLock
from torch import nn

from gcu_zoo import InputError, create_activation, load_report, register_activation

LEVELS = {"relu": 20, "gcu": 25}


def level(trial):
    return {"psnr": LEVELS.get(trial.label, 22) + trial.seed / 10}


def defined(source, name="train"):
    """As a notebook's cell defines it."""
    namespace = {"__name__": "__main__", "nn": nn}
    exec(source, namespace)
    return namespace[name]


@pytest.mark.slow
def test_each_activation_meets_the_baseline_at_its_own_best_rate(run, out, cli):
    def train(trial):
        best = {"relu": 0.01, "gcu": 0.1}[trial.activation]
        for step in range(3):
            trial.log(step, {"loss": torch.tensor(1.0, requires_grad=True) / (step + 1)})
        # The test figure is highest at the rate that validation likes least.
        psnr = level(trial)["psnr"] + (trial.params["lr"] == 0.001)
        return {"psnr": np.float32(psnr), "val_loss": abs(math.log(trial.params["lr"] / best)), "note": "x"}

    report = run(train, grid={"lr": np.array([0.001, 0.01, 0.1]), "width": 8}, select="val_loss")
    assert "gcu (lr 0.1) is better than relu (lr 0.01): psnr +5.00 (95% interval" in str(report)
    assert "0.1 is the highest tried" in str(report) and report.ran == 18
    relu, gcu = csv.DictReader((out / "summary.csv").read_text().splitlines())
    assert (float(gcu["psnr_mean"]), float(gcu["psnr_sd"])) == pytest.approx((25.1, 0.1), abs=1e-5)
    assert (relu["activation"], relu["lr"], relu["width"], gcu["verdict"]) == ("relu", "0.01", "8", "better")
    names = {f"report_{kind}.{suffix}" for kind in ("curves", "selection") for suffix in ("png", "pdf")}
    assert names | {"report.md", "report.tex"} <= {path.name for path in out.iterdir()}
    assert str(report) in cli("report", out).out


def test_a_second_call_runs_only_what_is_new(run):
    calls = []

    def train(trial):
        calls.append(trial.seed)
        return level(trial)

    assert run(train, grid={"lr": [1]}).ran == 6
    assert run(train, grid={"lr": [1.0]}).ran == 0
    assert run(train, grid={"lr": [1]}, seeds=4).ran == 2
    assert run(train, ["tanh"], grid={"lr": [1]}).ran == 3
    report = run(train, grid={"lr": [1, None]}, seeds=[0, 1])
    assert report.ran == 4 and len(calls) == 15 and "Runs: 15." in report.tally
    assert report.by_label["gcu (lr None)"]["baseline"] == "relu (lr None)"
    assert "from a grid with other keys: 15" in str(run(train))


def test_an_edit_sets_the_earlier_trials_aside_and_undoing_it_brings_them_back(run):
    source = "GAIN = 1\ndef helper(x):\n    return x * GAIN\ndef train(trial):\n    return helper(trial.seed)"
    first = run(defined(source))
    assert run(defined(f"# A comment.\n{source}\ndef unused(): pass")).ran == 0
    for edited in source.replace("GAIN = 1", "GAIN = 2"), source.replace("x * GAIN", "x + x"):
        report = run(defined(edited))
        assert report.ran == 6 and (report.rows[0]["n"], report.rows[0]["psnr_mean"]) == (3, 2)
        assert (
            "Trials left out, from another version of train" in str(report)
            and "pass version=" in report.printed
        )
    back = run(defined(source))
    assert back.ran == 0 and back.rows == first.rows


def test_a_version_of_the_users_decides_in_place_of_the_code(run, out):
    run(level)
    stored = json.loads((out / "comparison.json").read_text())["task"]
    assert run(lambda trial: 1 / 0, version=stored).ran == 0
    assert run(level, version="new data").ran == 6


def test_what_trials_change_as_they_run_is_no_edit(run):
    counts = torch.zeros(1)

    def train(trial):
        counts.add_(1)
        return level(trial)

    assert (run(train).ran, run(train).ran) == (6, 0)


def test_an_edited_activation_runs_again_alone(run):
    assert run(level, {"relu": "relu", "mine": defined("def f(x): return x.sin()", "f")}).ran == 6
    report = run(level, {"relu": "relu", "mine": defined("def f(x): return x.cos()", "f")})
    assert report.ran == 3 and report.by_label["mine"]["n"] == 3
    assert "another version of the activation mine: 3" in str(report)


@pytest.mark.parametrize(
    "trouble, status, words",
    [
        (lambda: 1 / 0, "failed", "ZeroDivisionError: division by zero"),
        (sys.exit, "failed", "SystemExit"),
        (lambda: None, "failed", "train must return a dict"),
        (lambda: {"pnsr": 1}, "failed", "no number named 'psnr', only: pnsr"),
        (lambda: {"psnr": torch.ones(2)}, "failed", "no number named 'psnr'"),
        (lambda: {"psnr": math.nan}, "diverged", "1 diverged, of 3"),
        (lambda: {"psnr": -math.inf}, "diverged", "1 diverged, of 3"),
    ],
)
def test_a_troubled_trial_is_counted_and_loses_no_other(run, tmp_path, trouble, status, words):
    def train(trial):
        is_troubled = (trial.label, trial.seed) == ("gcu", 1) and not (tmp_path / "mended").exists()
        return trouble() if is_troubled else level(trial)

    report = run(train, version="1")  # Without one, the file that appears would run them all again.
    gcu = report.by_label["gcu"]
    assert (gcu["n"], gcu[status], gcu["verdict"], report.by_label["relu"]["n"]) == (2, 1, "no verdict", 3)
    assert words in report.path.read_text(encoding="utf-8")
    (tmp_path / "mended").touch()
    assert run(train, version="1").ran == (status == "failed")


def test_a_misspelt_metric_costs_no_training(run):
    with pytest.raises(InputError, match="no number named 'pnsr', only: psnr"):
        run(level, metric="pnsr", mode="max")
    assert run(level).ran == 0


def as_lightning_takes_ctrl_c():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(1)


@pytest.mark.parametrize("ctrl_c", [partial(signal.raise_signal, signal.SIGINT), as_lightning_takes_ctrl_c])
def test_ctrl_c_stops_it_and_keeps_what_has_ended(run, tmp_path, ctrl_c, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(partial(signal.signal, signal.SIGINT, before))

    def train(trial):
        if trial.seed == 2 and not (tmp_path / "pressed").exists():
            (tmp_path / "pressed").touch()
            ctrl_c()
        return level(trial)

    with pytest.raises(KeyboardInterrupt):
        run(train)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    report = run(train)
    assert report.ran == 2 and report.by_label["gcu"]["verdict"] == "better"


def test_the_mode_says_which_way_is_better(run, out, cli):
    def train(trial):
        return {"mse": 1e-14 * level(trial)["psnr"], "sharpness": -level(trial)["psnr"]}

    assert "Did you mean 'min'?" in str(run(train, metric="mse", mode="max"))
    assert run(train, metric="mse").by_label["gcu"]["verdict"] == "worse"
    assert "--mode" in cli("report", out, "--metric", "sharpness").err
    assert (
        "gcu is worse than relu: sharpness -5.00"
        in cli("report", out, "--metric", "sharpness", "--mode", "max").out
    )


@pytest.mark.slow
def test_choosing_by_the_reported_figure_is_flagged(run):
    report = run(lambda trial: level(trial)["psnr"] * trial.params["lr"], grid={"lr": [1, 2]}, select="psnr")
    assert "these figures are too good" in str(report) and list(report.by_label) == [
        "relu (lr 2)",
        "gcu (lr 2)",
    ]


def test_a_point_that_diverged_is_not_chosen_among_several_keys(run):
    def train(trial):
        diverges = trial.params == {"lr": 2, "width": 20} and trial.seed == 0
        return level(trial) | {"val": math.nan if diverges else trial.params["lr"] + trial.params["width"]}

    report = run(train, grid={"lr": [1, 2], "width": [10, 20]}, select="val")
    assert list(report.by_label) == ["relu (lr 1, width 20)", "gcu (lr 1, width 20)"]


@pytest.mark.parametrize("name, bounds, widest", [("accuracy", None, 1), ("recall", (0, 1.05), 1.05)])
def test_intervals_stay_within_the_metrics_range(run, name, bounds, widest):
    values = {"relu": [0.5, 0.5, 0.51], "gcu": [0.1, 0.5, 0.99]}
    gcu = run(lambda trial: values[trial.label][trial.seed], metric=name, bounds=bounds).rows[1]
    assert (gcu["difference_low"], gcu["difference_high"], gcu[f"{name}_low"]) == (-widest, widest, 0)


def test_activations_of_every_kind_arrive_as_given(run):
    register_activation("double", lambda x: 2 * x)
    given = [nn.Tanh, torch.sin, partial(nn.ELU, alpha=2), nn.PReLU(init=0.5), "double", "SIREN w0=30/1"]

    def train(trial):
        if trial.label == "double":
            return create_activation(trial.activation)(torch.tensor(3.0))
        if isinstance(trial.activation, nn.PReLU):
            return trial.activation.weight.data.add_(1)
        return given.index(trial.activation)

    report = run(train, given, seeds=2)
    means = {
        "tanh": 0,
        "sin": 1,
        "elu(alpha=2)": 2,
        "prelu(num_parameters=1)": 1.5,
        "double": 6,
        given[-1]: 5,
    }
    assert {label: row["psnr_mean"] for label, row in report.by_label.items()} == means
    assert {row["baseline"] for row in report.rows} == {"tanh"}
    several = run(train, given, seeds=2, baseline=[torch.sin, given[-1]])
    assert {row["baseline"] for row in several.rows} == {"sin", given[-1]}


def test_the_generators_are_seeded_for_each_trial(run):
    relu, gcu = run(lambda trial: random.random() + np.random.rand() + torch.rand(())).rows
    assert relu["psnr_mean"] == gcu["psnr_mean"] and relu["psnr_sd"] > 0 and gcu["seeds_needed"] > 3


def test_trials_may_move_and_two_comparisons_share_a_report(run, out, tmp_path):
    run(level, version="1")
    shutil.move(next(out.glob("gcu_seed0*")), out / "old" / "renamed")
    assert run(level, version="1").ran == 0
    run(lambda trial: -level(trial)["psnr"], out=tmp_path / "other", version="1")
    verdicts = load_report(tmp_path).verdicts
    assert (
        "better" in verdicts["psnr of level in out"][0]
        and "worse" in verdicts["psnr of <lambda> in other"][0]
    )


@pytest.mark.parametrize(
    "arguments, words",
    [
        ({"activations": "gcu"}, "must be a list"),
        ({"activations": []}, "empty"),
        ({"activations": ["relu", nn.ReLU]}, "a dict of labels"),
        ({"activations": [lambda x: x]}, "a dict of labels"),
        ({"mode": "minimize"}, "unknown mode"),
        ({"metric": "score"}, "Give mode 'max' or 'min'"),
        ({"metric": "accuracy_drop"}, "Give mode 'max' or 'min'"),
        ({"grid": {"lr": [1, 2]}, "select": "val_cost"}, "Give select_mode"),
        ({"seeds": "all"}, "seeds must be 'auto'"),
        ({"seeds": "auto", "max_seeds": 2}, "max_seeds must be"),
        ({"paired": "yes"}, "paired must be"),
        ({"tune": {"lr": (1, 2)}}, "tune needs select"),
        ({"tune": {"lr": (2, 1)}, "select": "val"}, "its least and its greatest"),
        ({"tune": {"lr": [1, 2, 3]}, "select": "val"}, "belongs in grid"),
        ({"tune": {"lr": (1, 2)}, "select": "val", "grid": {"lr": 1}}, "both tune and grid"),
        ({"tune": {"lr": (1, 2)}, "select": "val", "tries": 0}, "tries must be"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": 2.5}, "seeds must be"),
        ({"jobs": 0}, "jobs must be"),
        ({"grid": {"lr": []}}, "no points"),
        ({"grid": [0.1, 0.2]}, "dict of lists"),
        ({"grid": [{"a": 1}, {"b": 1}]}, "same keys"),
        ({"grid": dict.fromkeys("abcdefghi", range(10))}, "at most 100,000"),
        ({"grid": {"lr": [1, 2]}, "select": "lr"}, "not the key 'lr'"),
        ({"baseline": "rleu"}, "Did you mean relu"),
        ({"bounds": (1, 0)}, "bounds must be"),
        ({"detect": -1}, "detect must be"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_written(run, out, arguments, words):
    with pytest.raises(InputError, match=words):
        run(level, **arguments)
    assert not out.exists()


def test_two_calls_do_not_share_a_folder_at_once(run, out):
    out.mkdir()
    with FileLock(out / ".compare.lock"), pytest.raises(InputError, match="another call"):
        run(level)
