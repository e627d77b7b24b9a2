"""Scheduling, with a script in place of `fit` so that the timing is in the test's hands."""

import os
import sys
import threading
from pathlib import Path

import pytest
from filelock import FileLock
from made_up_runs import SETTING, make_run

from gcu_zoo.hardware import core_ids
from gcu_zoo.sweep.display import Display
from gcu_zoo.sweep.jobs import share_out
from gcu_zoo.sweep.runner import Runner
from gcu_zoo.sweep.trial import SweepTrial

PRELUDE = """
import os, pathlib, shutil, sys, time
folder, made = map(pathlib.Path, sys.argv[1:])
def finish(): shutil.copy(made / "result.json", folder)
"""


@pytest.fixture
def trial(tmp_path, monkeypatch):
    monkeypatch.setattr(SweepTrial, "command", property(lambda self: [sys.executable, "-c", *self.args]))

    def make(seed, script, accuracy=0.9):
        folder, made = tmp_path / f"out/{seed}", make_run(tmp_path / "made", "gcu", seed, accuracy)
        setting = {**SETTING, "model.conv_activation": "gcu"}
        return SweepTrial(folder, [PRELUDE + script, str(folder), str(made)], setting, seed)

    return make


def run(trials, jobs=1):
    Runner(trials, share_out(jobs, core_ids(), ["3", "5"], 1), os.environ).run()
    return [trial.status for trial in trials]


def test_jobs_run_at_once_each_on_its_own_gpu(trial):
    meet = """
(folder / "gpu").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
for _ in range(600):
    if len(list(folder.parent.glob("*/gpu"))) == 2: finish(); break
    time.sleep(0.1)
"""
    trials = [trial(0, meet), trial(1, meet)]
    assert run(trials, jobs=2) == ["finished", "finished"]
    assert [(t.folder / "gpu").read_text() for t in trials] == ["3", "5"]


@pytest.mark.slow
def test_only_a_result_makes_a_trial_finished(trial):
    trials = [
        trial(0, "pass"),
        trial(1, "os.kill(os.getpid(), 9)"),
        trial(2, "raise MemoryError('no room')"),
        trial(3, "finish(); sys.exit(3)", "diverged"),
        trial(4, "finish()"),
    ]
    assert run(trials) == ["failed", "failed", "failed", "diverged", "finished"]
    assert "signal 9" in trials[1].note and "MemoryError: no room" in trials[2].note


def test_losing_the_folder_to_an_orphan_is_no_failure(trial):
    script = """
if not (folder / "tried").exists():
    (folder / "tried").touch()
    print(f"error: another process is training in {folder}.")
    sys.exit(2)
finish()
"""
    assert run([trial(0, script)]) == ["finished"]


@pytest.mark.slow
def test_a_trial_claimed_by_another_sweep_is_put_off(trial, capsys):
    claimed, free = trial(0, "finish()"), trial(1, "finish()")
    claimed.folder.mkdir(parents=True)
    lock = FileLock(Path(claimed.folder, ".sweep.lock"), thread_local=False)
    lock.acquire()
    threading.Timer(2, lock.release).start()
    assert run([claimed, free]) == ["finished", "finished"]
    assert capsys.readouterr().out.startswith("starting  1")


EPOCHS_ONE_BY_ONE = """
for epoch in 0, 1:
    (folder / "metrics.csv").write_text(f"epoch,step\\n{epoch},5\\n")
    while not (folder / f"seen{epoch + 1}").exists(): time.sleep(0.02)
finish()
"""


@pytest.mark.parametrize(
    ("terminal", "shown"), [(False, "running   0: epoch {}/5\n"), (True, "epoch {}/5     0")]
)
def test_a_running_trial_shows_its_epoch(trial, capsys, monkeypatch, terminal, shown):
    show_epoch = Display.show_epoch

    def show_and_let_it_go_on(progress, job, trial):
        show_epoch(progress, job, trial)
        (trial.folder / f"seen{progress.epochs[trial]}").touch()

    monkeypatch.setattr(Display, "show_epoch", show_and_let_it_go_on)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert run([trial(0, EPOCHS_ONE_BY_ONE)]) == ["finished"]
    out = capsys.readouterr().out
    assert shown.format(1) in out and shown.format(2) in out
    assert ("\r" in out) == terminal
