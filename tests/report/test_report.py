import cProfile
import json
import pstats
import shutil
import subprocess
import sys
from itertools import product
from pathlib import Path
from statistics import stdev

import pytest
from made_up_runs import HIGH, LOW, make_run, make_runs, verdicts
from PIL import Image

from gcu_zoo.report.paper_tables import PAPER_TABLES


@pytest.mark.slow
def test_the_three_verdicts_and_their_figures(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    make_runs(runs, "tanh", [0.60, 0.61, 0.63])
    make_runs(runs, "mish", [0.79, 0.83, 0.82])
    written = report(plots=True)
    assert verdicts(written) == {
        "relu": "baseline",
        "gcu": "better",
        "mish": "not distinguishable",
        "tanh": "worse",
    }
    gcu = written.rows["gcu"]
    assert (gcu["n"], float(gcu["accuracy_sd"])) == ("3", stdev(HIGH))
    assert float(gcu["p_holm"]) == pytest.approx(2 * float(gcu["p"]))
    assert float(gcu["grad_swing_mean"]) == pytest.approx(0.5)
    assert "gcu is better than relu: accuracy +10.33 points" in written.text
    assert "mish is not distinguishable from relu with this many seeds" in written.text
    assert "| gcu | 3 | 91.33 ± 1.53 | 87.54 to 95.13 |" in written.text
    assert "| gcu | 3 | 10 | 0.0109 | 50.0 ± 0.0 |" in written.text
    assert "paper" not in written.text
    for name in "report_curves.png", "report_gradients.png":
        assert f"({name})" in written.text and Image.open(runs / name).width > 800
        assert (runs / name).with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_metric_decides_the_verdict(runs, report):
    for seed in range(3):
        make_run(runs, "relu", seed, LOW[seed], balanced_accuracy=HIGH[seed])
        make_run(runs, "gcu", seed, HIGH[seed], balanced_accuracy=LOW[seed])
    assert verdicts(report("--metric", "loss"))["gcu"] == "better"
    assert verdicts(report("--metric", "balanced_accuracy"))["gcu"] == "worse"


def test_epochs_to_the_baselines_final_accuracy(runs, report):
    make_run(runs, "relu", 0, 0.8, curve=[0.2, 0.4, 0.6, 0.7, 0.8])
    make_run(runs, "gcu", 0, 0.9, curve=[0.5, 0.8, 0.7, 0.9, 0.9])
    make_run(runs, "tanh", 0, 0.7)
    written = report()
    assert [row["epochs_to_baseline"] for row in written.rows.values()] == ["5", "2", ""]
    assert "not reached" in written.text


def test_the_untouched_network_is_the_baseline_unless_another_is_named(runs, report, cli):
    for conv in "native", "relu", "swish":
        make_runs(runs, conv, LOW)
    make_runs(runs, "swish", HIGH, {"model.sites": ["layer4.*"]})
    assert {row["baseline"] for row in report().rows.values()} == {"native"}
    written = report("--baseline", "SiLU")
    assert {row["baseline"] for row in written.rows.values()} == {"swish"}
    assert verdicts(written)["swish (sites layer4.*)"] == "better"
    refused = cli("report", runs, "--baseline", "mish")
    assert refused.code == 2 and "swish/native" in refused.err


def test_only_like_is_compared_with_like(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH)
    make_runs(runs, "relu", HIGH, {"model.lr": 0.01})
    make_runs(runs, "gcu", LOW, {"model.lr": 0.01})
    make_runs(runs, "gcu", HIGH, {"model.lr": 0.1})
    make_runs(runs, "gcu", HIGH, {"data.dataset": "cifar10"})
    written = report()
    assert verdicts(written) == {
        "cifar10 gcu": "no baseline",
        "digits relu (lr 0.001)": "baseline",
        "digits gcu (lr 0.001)": "better",
        "digits relu (lr 0.01)": "baseline",
        "digits gcu (lr 0.01)": "worse",
        "digits gcu (lr 0.1)": "no baseline",
    }
    assert "the nearest one differs in model.lr" in written.text


def test_two_data_sets_of_one_name_stay_apart(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", HIGH, {"data.fingerprint": "fedcba9876543210"})
    written = report()
    assert verdicts(written)["gcu"] == "no baseline" and "(data fedcba98)" in written.text


def test_a_baseline_without_imported_code_serves_a_users_activation(runs, report):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "mine", HIGH, {"code": "abc"})
    assert verdicts(report())["mine (code abc)"] == "better"


def test_a_matched_run_says_so_and_meets_the_plain_baseline(runs, report):
    for conv, accuracies in ("relu", LOW), ("gcu", HIGH):
        make_runs(runs, conv, accuracies, {"model.match": True})
        make_runs(runs, conv, accuracies)
    written = report()
    assert list(written.rows) == ["relu", "matched relu", "gcu", "matched gcu"]
    assert {row["baseline"] for row in written.rows.values()} == {"relu"}
    assert "matched gcu is better than relu" in written.text
    assert {row["baseline"] for row in report("--baseline", "gcu").rows.values()} == {"gcu"}


def test_a_users_activation_in_a_users_architecture_meets_its_baseline(runs, report):
    make_runs(runs, "relu", LOW, {"code": "net"})
    make_runs(runs, "mine", HIGH, {"code": "net", "activation_code": "one"})
    assert verdicts(report()) == {"relu": "baseline", "mine": "better"}
    make_runs(runs, "mine", LOW, {"code": "net", "activation_code": "two"})
    assert verdicts(report())["mine (activation_code two)"] == "not distinguishable"


def test_an_unset_key_of_a_later_release_splits_no_group(runs, report):
    for seed in range(5):
        make_run(runs, "relu", seed, 0.8, {"model.mixup": None} if seed < 2 else {})
    assert {label: row["n"] for label, row in report().rows.items()} == {"relu": "5"}


def test_a_copied_folder_is_not_another_sample(runs, report):
    first, *_ = make_runs(runs, "relu", LOW)
    shutil.copytree(first, runs / "zz copy")
    make_run(runs, "relu", 3, 0.8, {"trainer.max_epochs": 5, "model.lr": 1e-3})
    make_run(runs, "relu", 3, "failed")
    written = report()
    assert written.rows["relu"]["n"] == "4" and written.rows["relu"]["failed"] == "0"
    assert "| zz copy |  | same setting and seed as run000 |" in written.text


def test_unreadable_runs_are_counted_and_stray_files_are_not(runs, report):
    cut, newer, no_number, with_bom, cut_curve, _ = make_runs(runs, "relu", LOW + HIGH)
    (cut / "result.json").write_text('{"format": 1, "sta')
    for folder, change in (newer, {"format": 2}), (no_number, {"accuracy": float("nan")}), (with_bom, {}):
        content = json.loads((folder / "result.json").read_text()) | change
        (folder / "result.json").write_text(json.dumps(content), encoding="utf-8-sig")
    (cut_curve / "metrics.csv").write_text("epoch,step,val/acc\n0,9,0.5\n")
    for name in "config.yaml", "crashed/config.yaml", "run005/wandb/files/config.yaml", ".trash/result.json":
        (runs / name).parent.mkdir(parents=True, exist_ok=True)
        (runs / name).write_text("model: {conv_activation: gcu}")
    (runs / "loop").symlink_to(runs)
    written = report()
    assert "Runs: 7. Finished: 3," in written.text and "Failed or unfinished: 4." in written.text
    for words in "format 2", "its accuracy is nan", "stops at epoch 1 of 5", "crashed":
        assert words in written.text and words in written.err


def test_nothing_to_report(runs, cli):
    assert "not a folder" in cli("report", runs).err
    runs.mkdir()
    assert "no runs" in cli("report", runs).err
    make_run(runs, "relu", 0, "failed")
    done = cli("report", runs)
    assert done.code == 2 and "no run under" in done.err


def rates(runs, conv, **by_rate):
    for lr, (val, test) in zip((0.001, 0.01, 0.1), by_rate.values(), strict=False):
        for seed, accuracy in enumerate(test):
            make_run(runs, conv, seed, accuracy, {"model.lr": lr}, val_accuracy=val)


@pytest.mark.slow
def test_select_goes_by_validation_and_reports_the_test_figure(runs, report):
    rates(runs, "relu", a=(0.7, HIGH), b=(0.8, LOW), c=(0.6, HIGH))
    rates(runs, "gcu", a=(0.9, HIGH), b=(0.8, [0.99] * 3), c=(0.99, [0.99, 0.99, "diverged"]))
    written = report("--select", "model.lr", plots=True)
    assert verdicts(written) == {"relu (lr 0.01)": "baseline", "gcu (lr 0.001)": "better"}
    assert written.text.count("at the edge of the grid") == 1 and "0.001 is the lowest tried" in written.text
    assert "Diverged: 1" in written.text and "99.00 ± 0.00 | 99.00" not in written.text
    assert (runs / "report_selection.png").exists()
    assert list(report("--select", "model.lr", "--metric", "loss").rows) == list(written.rows)
    assert not list(runs.glob("report_selection.*"))


def test_select_takes_several_keys(runs, report):
    for conv, accuracies, best in ("relu", LOW, (0.1, 0)), ("gcu", HIGH, (0.01, 0.5)):
        for point in product((0.01, 0.1), (0, 0.5)):
            setting = dict(zip(("model.lr", "model.momentum"), point, strict=True))
            make_runs(runs, conv, accuracies, setting, val_accuracy=0.9 if point == best else 0.5)
    chosen = {"relu (lr 0.1, momentum 0)": "baseline", "gcu (lr 0.01, momentum 0.5)": "better"}
    assert verdicts(report("--select", "model.lr,model.momentum")) == chosen
    assert verdicts(report("--select", "model.lr", "--select", "model.momentum")) == chosen


def test_select_gives_no_verdict_while_the_baselines_best_rate_may_be_missing(runs, report):
    rates(runs, "relu", a=(0.8, LOW), b=(0.99, [0.99, "failed", "failed"]))
    rates(runs, "gcu", a=(0.9, HIGH))
    written = report("--select", "model.lr")
    assert verdicts(written)["gcu (lr 0.001)"] == "no verdict"
    assert "not tried at the same values" in written.text


@pytest.mark.parametrize(
    "key, words",
    [("model.lr", "validated on its test split"), ("lr", "model.lr"), ("model.conv_activation", "so not")],
)
def test_select_refusals(runs, cli, key, words):
    make_runs(runs, "relu", LOW, val_is_test=True)
    done = cli("report", runs, "--select", key)
    assert done.code == 2 and words in done.err and not (runs / "report.md").exists()


@pytest.mark.slow
def test_widths_are_plotted_against_parameters_and_names_stay_text(runs, report):
    for width in 0.5, 1:
        for conv in "relu", r"=$\x$|*":
            make_runs(runs, conv, LOW, {"model.arch_args.width": width}, parameters=int(4000 * width))
    written = report(plots=True)
    assert "(report_parameters.png)" in written.text and (runs / "report_parameters.png").exists()
    assert r"| =\$\\x\$\|\* (width 0.5) |" in written.text and r"'=$\x$|* (width 1)" in written.rows


@pytest.mark.parametrize(
    "change, fields, shown",
    [({}, {}, True), ({"trainer.max_epochs": 5}, {}, False), ({}, {"train_samples": 10_000}, False)],
)
def test_the_papers_figures_stand_only_beside_its_exact_recipe(runs, report, change, fields, shown):
    setting = {"model.dense_activation": "relu", **PAPER_TABLES[0].recipe, **change}
    make_runs(runs, "gcu", LOW, setting, **{"train_samples": 50_000, "samples": 10_000, **fields})
    text = report().text
    assert ("| gcu/relu | 75.64 ± 0.47 | 81.00 ± 1.00 |" in text) == shown == ("inferred" in text)
    assert ("| mish/relu | 73.20 ± 0.74 | not run |" in text) == shown


@pytest.mark.slow
def test_report_loads_neither_torch_nor_lightning(runs):
    make_run(runs, "relu", 0, 0.8)
    code = (
        "import sys; from gcu_zoo.commands import main; main(['report', sys.argv[1]]);"
        "assert not {'torch', 'lightning', 'wandb'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, runs], check=True)
    assert (runs / "report.md").exists()


def test_runs_gathered_in_a_folder_named_wandb_count(runs, report):
    make_run(runs, "relu", 0, 0.8)
    (runs / "wandb").mkdir()
    make_run(runs / "wandb", "gcu", 0, 0.8)
    assert "Runs: 2." in report().text


@pytest.mark.parametrize(
    "flags", [("--baseline", "relu,swish"), ("--baseline", "relu", "--baseline", "SiLU")]
)
def test_several_baselines_meet_each_other_once_and_share_one_correction(runs, report, flags):
    for conv, accuracies in ("relu", LOW), ("swish", [0.97, 0.98, 0.99]), ("gcu", HIGH):
        make_runs(runs, conv, accuracies)
    text = report(*flags).text
    for words in "gcu is better than relu", "gcu is worse than swish", "swish is better than relu":
        assert words in text
    assert "relu is worse" not in text and "tests in this report (3)" in text
    assert (runs / "summary.csv").read_text().count("\ngcu,") == 2 and text.count("| gcu | 3 | 91.33") == 1


def test_an_undecided_verdict_says_how_many_seeds_would_settle_it(runs, report, cli):
    make_runs(runs, "relu", LOW)
    make_runs(runs, "gcu", [0.805, 0.815, 0.825])
    written = report()
    assert "About 17 seeds a side would detect a difference of 1 point" in written.text
    assert "noncentral t" in written.text
    assert report("--detect", "0.5").rows["gcu"]["seeds_needed"] == "64"
    assert cli("report", runs, "--detect", "0").code == 2


def test_the_baseline_is_the_one_that_differs_least(runs, report):
    for conv in "leaky_relu", "gcu":
        for scale in range(1, 41):
            make_run(runs, conv, 0, 0.8, {"model.norm_scale": scale})
    make_run(runs, "tanh", 0, 0.8)
    written = report("--baseline", "leaky_relu")
    assert written.rows["gcu (norm_scale 39)"]["baseline"] == "leaky_relu (norm_scale 39)"
    assert verdicts(written)["tanh"] == "no baseline" and "would serve equally" in written.text


@pytest.mark.slow
def test_the_work_grows_linearly_with_the_settings(runs, report):
    def calls(first, last):
        for rate in range(first, last):
            make_run(runs, ("relu", "gcu")[rate % 2], 0, 0.8, {"model.lr": rate})
        with cProfile.Profile() as profile:
            report()
        return pstats.Stats(profile).total_calls

    calls(0, 2)  # The first report also imports.
    few = calls(2, 50)
    assert calls(50, 200) < 4.4 * few


@pytest.mark.slow
def test_released_runs_with_imported_code_pool_with_new_ones(cli, runs, report, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "samples/imported_code_0_1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "mine.py.txt").rename(tmp_path / "mine.py")
    (tmp_path / "out").rename(runs)
    flags = "--import=mine.py", "--config=tiny.yaml", "--model.conv_activation=wave", "--seed_everything=7"
    assert cli("fit", *flags, "--run_dir=runs/new").code == 0
    assert {label: (row["n"], row["baseline"]) for label, row in report().rows.items()} == {
        "relu": ("1", "relu"),
        "wave": ("2", "relu"),
    }
    assert json.loads((runs / "new/result.json").read_text())["classes_scored"] == 10
