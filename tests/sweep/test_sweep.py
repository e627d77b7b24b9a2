import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import yaml
from made_up_runs import make_run
from tiny_runs import rows_of, same_weights

from gcu_zoo import user_code
from gcu_zoo.activations import registry
from gcu_zoo.report.question import TUNING_SEED
from gcu_zoo.sweep.display import Display
from gcu_zoo.sweep.planning import plan_sweep
from gcu_zoo.sweep.runner import Runner

TINY = ["--model.arch_args.width=0.1", "--trainer={limit_train_batches: 2, max_epochs: 2, accelerator: cpu}"]
# `held` stops in the second epoch for as long as a file named hold exists. `broken` passes the check.
USER_CODE = """
import glob, json, os, pathlib, sys, time
import torch, gcu_zoo

class Held(torch.nn.Tanh):
    def forward(self, x):
        while self.training and os.path.exists("hold") and glob.glob("out/held*/*/last.ckpt"):
            pathlib.Path("holding").write_text(json.dumps({"pid": os.getpid(), **os.environ}))
            time.sleep(0.5)
        return x.tanh()

def broken():
    if "fit" in sys.argv:
        raise SystemExit("error: out of luck")
    return torch.nn.Tanh()

class Crash(torch.nn.Tanh):
    def forward(self, x):
        if self.training and "fit" in sys.argv:
            torch.nn.functional.dropout = None  # this would fail the next trial, were it in the same process
            os.kill(os.getpid(), 9)
        return x.tanh()

gcu_zoo.register_activation("crash", Crash)
gcu_zoo.register_activation("held", Held)
gcu_zoo.register_activation("broken", broken)
"""


@pytest.fixture(autouse=True)
def own_folder_and_registry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_code, "_imported", {})
    monkeypatch.setattr(registry, "_ACTIVATIONS", dict(registry._ACTIVATIONS))
    Path("mine.py").write_text(USER_CODE)


def sweep_file(**axes):
    command = ["${env}", "gcu-zoo", "fit", "--config", "quickstart", *TINY, "${args}"]
    parameters = {name.replace("__", "."): {"values": values} for name, values in axes.items()}
    Path("sweep.yaml").write_text(
        yaml.safe_dump({"method": "grid", "command": command, "parameters": parameters})
    )
    return Path("sweep.yaml")


def plan(file, *flags):
    return plan_sweep(file, flags, Path("out"), jobs=1)


def keep_result(trial, **changes):
    """A folder as it is kept in a repository: under another name, with the result and the curves alone."""
    folder = make_run(Path("out/kept"), "relu", trial.seed, 0.9)
    result = json.loads((folder / "result.json").read_text()) | {"setting": trial.setting | changes}
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def wait_for(condition, what):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def held_process():
    wait_for(lambda: Path("holding").exists() and Path("holding").stat().st_size, "the second epoch")
    return json.loads(Path("holding").read_text())


@pytest.mark.slow
def test_a_bad_setting_stops_the_sweep_before_any_training(cli):
    done = cli("sweep", sweep_file(model__conv_activation=["relu", "gcuu"]), "--out", "out")
    assert done.code == 2 and "gcuu" in done.err and "Did you mean gcu" in done.err
    done = cli("sweep", sweep_file(seed_everything=[0, -1]), "--out", "out")
    assert done.code == 2 and "seed_everything must be" in done.err
    assert not Path("out").exists()


@pytest.mark.slow
def test_spellings_of_one_setting_are_one_trial_with_a_readable_name():
    planned = plan(sweep_file(model__conv_activation=["SiLU", "swish"], model__lr=["1e-3", 0.01]))
    names = [trial.folder.name.rpartition("_")[0] for trial in planned.trials]
    assert names == ["swish_lr-0.001_seed0", "swish_lr-0.01_seed0"]
    assert len(planned.notes) == 2 and "conv_activation=swish --model.lr=0.01" in planned.notes[1]


@pytest.mark.slow
def test_matched_trials_say_so_in_their_names():
    planned = plan(sweep_file(model__conv_activation=["gcu"], model__match=[False, True]))
    assert [t.folder.name.rpartition("_")[0] for t in planned.trials] == ["gcu_seed0", "gcu_matched_seed0"]


def test_seeds_take_the_place_of_the_files(cli):
    file = sweep_file(seed_everything=[7, 8])
    done = cli("sweep", "--seeds", "3", file, "--out", "out", "--dry_run")
    assert [line.split("_")[-2] for line in done.out.splitlines()[1:]] == ["seed0", "seed1", "seed2"]
    for flags, words in (
        (["--seeds=0"], "from 1 to 2,000"),
        (["--seeds=1", "--seed_everything=4"], "not both"),
    ):
        done = cli("sweep", file, "--out", "out", *flags)
        assert done.code == 2 and words in done.err


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="trials fork on Linux only")
def test_a_trial_forks_unless_it_has_ranks_or_the_users_file_patches_a_library():
    file = sweep_file(trainer__devices=[1, 2])
    assert [trial.forks for trial in plan(file, "--import", "mine.py").trials] == [True, False]
    Path("patch.py").write_text("import torch\ntorch.backends.cudnn.benchmark = False")
    planned = plan(file, "--import", "patch.py")
    assert not planned.trials[0].forks and "line 2 of patch.py" in planned.notes[0]


@pytest.mark.slow
def test_forked_trials_have_the_bits_of_a_fit_and_a_crash_costs_only_its_own(cli, monkeypatch):
    file = sweep_file(model__conv_activation=["relu", "crash", "gcu"])
    with monkeypatch.context() as environment:
        environment.setenv("WANDB_MODE", "offline")
        done = cli("sweep", file, "--out", "out", "--import", "mine.py")
    assert done.code == 1 and "Finished: 2. Diverged: 0. Failed: 1." in done.out and "signal 9" in done.err
    assert cli("fit", "--config=quickstart", *TINY, "--run_dir=alone").code == 0
    [last] = Path("out").glob("gcu*")
    assert same_weights(last, Path("alone")) and rows_of(last) == rows_of(Path("alone"))
    assert f"running   {last.name}: epoch 2/2" in done.out
    log = (last / "output.log").read_bytes()
    assert b"test accuracy" in log and b"wandb sync" in log and b"Traceback" not in log
    assert b"enable_progress_bar" not in log


@pytest.mark.slow
def test_a_kept_result_counts_only_for_its_own_setting_and_seed(cli):
    file = sweep_file(seed_everything=[0, 1])
    first, second = plan(file).trials
    kept = keep_result(first)
    assert [(t.folder, t.status) for t in plan(file).trials] == [
        (kept, "finished"),
        (second.folder, "waiting"),
    ]

    Path("mine.yaml").write_text("model: {weight_decay: 0.1}\nseed_everything: 7")
    changed = plan(file, "--config", "mine.yaml")
    assert [(t.seed, t.status) for t in changed.trials] == [(0, "waiting"), (1, "waiting")]
    assert changed.trials[1].folder != second.folder and changed.other_runs == 1

    keep_result(second)
    done = cli("sweep", file, "--out", "out")
    assert done.code == 0 and "Already done: 2. To run: 0." in done.out


@pytest.mark.slow
def test_a_sweep_continued_on_another_machine_keeps_its_precision():
    file = sweep_file(seed_everything=[0, 1])
    first, _ = plan(file).trials
    (other,) = {"32-true", "bf16-mixed"} - {first.setting["trainer.precision"]}
    keep_result(first, **{"trainer.precision": other})
    first, second = plan(file).trials
    assert first.status == "finished" and f"--trainer.precision={other}" in second.command
    assert plan(file, "--trainer.precision=64").trials[0].status == "waiting"


@pytest.mark.slow
def test_a_run_of_another_setting_is_never_taken_for_the_trial():
    (trial,) = plan(sweep_file(seed_everything=[0])).trials
    shutil.move(keep_result(trial, **{"model.lr": 5}), trial.folder)
    assert plan(Path("sweep.yaml")).trials[0].folder.name == f"{trial.folder.name}-2"
    Runner([trial], plan(Path("sweep.yaml")).jobs, {}).run()  # as if it had appeared after the plan was made
    assert trial.status == "failed" and "another setting" in trial.note


@pytest.mark.slow
def test_sigterm_stops_the_trial_and_the_next_sweep_resumes_it_past_a_failure(cli, monkeypatch):
    for name, value in {
        "SLURM_NTASKS": "4",
        "SLURM_STEP_NUM_TASKS": "4",
        "SLURM_PROCID": "1",
        "RANK": "1",
    }.items():
        monkeypatch.setenv(name, value)
    flags = "--out", "out", "--import", "mine.py"
    Path("hold").touch()
    seen = {}

    def stop():
        seen.update(held_process())
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(2)
        Path("hold").unlink()

    stopper = threading.Thread(target=stop, daemon=True)
    stopper.start()
    done = cli("sweep", sweep_file(model__conv_activation=["held"]), *flags)
    stopper.join()
    assert done.code == 143 and "continues the sweep" in done.err
    assert not {"SLURM_NTASKS", "SLURM_PROCID", "RANK"} & set(seen)
    with pytest.raises(ProcessLookupError):
        os.kill(seen["pid"], 0)
    assert not list(Path("out").glob("*/result.json"))

    done = cli("sweep", sweep_file(model__conv_activation=["broken", "held"]), *flags)
    assert done.code == 1 and "resuming  held_seed0" in done.out and "Finished: 1." in done.out
    assert "out of luck" in done.err and "output.log" in done.err
    assert "last.ckpt" in next(Path("out").glob("held*/output.log")).read_text().split("$ gcu-zoo")[2]
    done = cli("report", "out", "--baseline", "held")
    assert "Finished: 1," in done.out and "no run of broken finished" in done.out
    assert "metrics.csv" not in done.err and Path("out/report_curves.png").exists()


@pytest.mark.slow
def test_a_rerun_waits_for_the_orphan_of_a_killed_sweep(cli, monkeypatch):
    args = ["sweep", str(sweep_file(model__conv_activation=["held"])), "--out", "out", "--import", "mine.py"]
    Path("hold").touch()
    killed = subprocess.Popen([sys.executable, "-m", "gcu_zoo", *args])
    try:
        wait_for(lambda: killed.poll() is not None or Path("holding").exists(), "the trial")
        assert killed.poll() is None
        killed.kill()
        say = Display.say

        def release_once_it_waits(display, line):
            say(display, line)
            Path("hold").unlink(missing_ok=True)

        monkeypatch.setattr(Display, "say", release_once_it_waits)
        done = cli(*args)
    finally:
        killed.kill()
        killed.wait()
        Path("hold").unlink(missing_ok=True)
    assert done.code == 0 and "waiting   held_seed0" in done.out and "Finished: 1." in done.out
    assert next(Path("out").glob("*/output.log")).read_text().count("$ gcu-zoo fit") == 1


@pytest.fixture
def made_up_training(monkeypatch):
    """In place of each `fit`, a result that the test chooses. It gives the trials that ran."""
    ran = []

    def run(runner):
        for trial in (trial for trial in runner.trials if trial.status == "waiting"):
            conv, lr = trial.setting["model.conv_activation"], trial.setting["model.lr"]
            assert trial.args[-1] == f"--seed_everything={trial.seed}"
            level, spread = {"relu": (0.5, 0.001), "gcu": (0.7, 0.001), "tanh": (0.5, 0.1)}[conv]
            accuracy = level + spread * (-1) ** trial.seed * (1 + trial.seed % 3) / 3
            val = 0.9 if lr == {"gcu": 0.01}.get(conv, 0.001) else 0.1
            fields = {"val_accuracy": val, "warnings": ["Few images."] * (conv == "gcu")}
            folder = make_run(Path("out"), conv, trial.seed, accuracy, trial.setting, **fields)
            result = json.loads((folder / "result.json").read_text()) | {"setting": trial.setting}
            (folder / "result.json").write_text(json.dumps(result))
            trial.folder = folder
            assert trial.read_outcome()
            ran.append((conv, lr, trial.seed))

    monkeypatch.setattr(Runner, "run", run)
    monkeypatch.setattr("gcu_zoo.report.writing.section_plots", lambda *_: [])
    return ran


@pytest.mark.slow
def test_automatic_seeds_choose_rates_by_a_try_and_stop_for_each_pair(cli, made_up_training):
    file = sweep_file(model__conv_activation=["relu", "gcu", "tanh"], model__lr=[0.001, 0.01])
    command = "sweep", file, "--out=out", "--seeds=auto", "--max_seeds=7", "--select=model.lr", "--detect=0.5"
    done = cli(*command)
    counts = Counter((conv, lr) for conv, lr, seed in made_up_training if seed != TUNING_SEED)
    assert counts.pop(("gcu", 0.01)) <= 5 and counts == {("relu", 0.001): 7, ("tanh", 0.001): 7}
    assert done.code == 0 and "gcu (lr 0.01) is better than relu (lr 0.001)" in done.out
    assert done.err.count("more: Few images.") == 1
    assert done.out.endswith(cli("report", "out").out)
    assert "anytime-valid" in Path("out/report.md").read_text(encoding="utf-8")
    made_up_training.clear()
    assert cli(*command).code == 0 and not made_up_training


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--seeds=auto", "--baseline=mish"], "no run has the baseline"),
        (["--seeds=auto", "--baseline=gcu", "--select=lr"], "such as model.lr"),
        (["--seeds=auto"], "nothing to decide, as gcu has no baseline"),
        (["--seeds=auto", "--max_seeds=0"], "max_seeds must be"),
        (["--seeds=3", "--detect=1"], "--detect needs --seeds auto"),
    ],
)
def test_automatic_seeds_are_refused_before_any_training(cli, flags, words):
    done = cli("sweep", sweep_file(model__conv_activation=["gcu", "tanh"]), "--out=out", *flags)
    assert done.code == 2 and words in done.err and not Path("out").exists()


@pytest.mark.slow
def test_automatic_seeds_train_each_seed_that_they_ask_for(cli):
    file = sweep_file(model__conv_activation=["relu", "gcu"])
    assert cli("sweep", file, "--out=out", "--seeds=auto", "--max_seeds=3").code == 0
    seeds = sorted(json.loads(result.read_text())["seed"] for result in Path("out").glob("*/result.json"))
    assert seeds == [0, 0, 1, 1, 2, 2] and Path("out/report.html").exists()
