import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
from filelock import FileLock
from tiny_runs import TINY, checkpoint_of, column_of, files_of, result_of, rows_of, same_weights

RUN = [*TINY, "--trainer.max_epochs=3", "--gradient_rms.every_n_steps=7"]

# The real command, sent a signal at the n-th call of a torch function.
BREAK_OFF = """
import itertools, os, sys, torch
from gcu_zoo.commands import main

name, at, number = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
owner = torch if name == "save" else torch.autograd
real, calls = getattr(owner, name), itertools.count(1)

def breaking(*args, **kwargs):
    if next(calls) == at:
        if name == "save":
            args[1].write(b"half a checkpoint")
            args[1].flush()
        os.kill(os.getpid(), number)
    return real(*args, **kwargs)

setattr(owner, name, breaking)
main(sys.argv[4:])
"""


def break_off(folder, function, at, number, *flags):
    command = [
        sys.executable,
        "-c",
        BREAK_OFF,
        function,
        str(at),
        str(number),
        "fit",
        *RUN,
        *flags,
        "--run_dir=a run",
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)


def assert_same_as_unbroken(cli, run, *flags):
    unbroken = run.parent / "unbroken"
    assert cli("fit", *RUN, *flags, "--run_dir", unbroken).code == 0
    assert same_weights(run, unbroken)
    assert rows_of(run) == rows_of(unbroken)
    assert result_of(run) | {"train_seconds": 0} == result_of(unbroken) | {"train_seconds": 0}


@pytest.mark.slow
@pytest.mark.parametrize(("function", "at"), [("backward", 33), ("save", 2)], ids=["mid-epoch", "mid-save"])
def test_a_killed_run_ends_as_an_unbroken_one(cli, tmp_path, function, at):
    assert break_off(tmp_path, function, at, signal.SIGKILL).returncode == -signal.SIGKILL
    run = tmp_path / "a run"
    assert checkpoint_of(run)["epoch"] == 0
    record = (run / "run.json").read_text()
    assert cli("fit", "--ckpt_path", "a run/checkpoints/last.ckpt").code == 0
    assert (run / "run.json").read_text() == record
    assert os.listdir(run / "checkpoints") == ["last.ckpt"]  # noqa: PTH208
    assert_same_as_unbroken(cli, run)


@pytest.mark.slow
def test_muon_goes_on_with_its_momentum(cli, tmp_path):
    flags = "--model.optimizer=muon", "--model.backbone_lr_scale=0.5"
    assert break_off(tmp_path, "backward", 33, signal.SIGKILL, *flags).returncode == -signal.SIGKILL
    assert cli("fit", "--ckpt_path", "a run/checkpoints/last.ckpt").code == 0
    assert_same_as_unbroken(cli, tmp_path / "a run", *flags)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "at"), [(signal.SIGTERM, 50), (signal.SIGINT, 5)])
def test_a_signal_prints_the_command_that_resumes(cli, tmp_path, number, at):
    done = break_off(tmp_path, "backward", at, number)
    assert done.returncode == 128 + number
    assert "Traceback" not in done.stderr
    program, *args = shlex.split(done.stderr.splitlines()[-1])
    assert program == "gcu-zoo"
    assert cli(*args).code == 0
    assert_same_as_unbroken(cli, tmp_path / "a run")


@pytest.mark.slow
def test_resume_true_starts_a_run_and_leaves_an_ended_one_alone(cli, tmp_path):
    command = "fit", *RUN, "--run_dir=run", "--resume=true"
    assert cli(*command).code == 0
    before = files_of(tmp_path / "run")
    again = cli(*command)
    assert (again.code, files_of(tmp_path / "run")) == (0, before)
    assert "already ended" in again.out
    (tmp_path / "run/result.json").unlink()  # as after a kill during the last evaluation
    assert cli(*command).code == 0
    assert_same_as_unbroken(cli, tmp_path / "run")


@pytest.mark.slow
def test_more_epochs_extend_a_moved_run_in_its_folder(cli, tmp_path):
    constant = "--model.schedule=constant"
    cli("fit", *RUN, constant, "--trainer.max_epochs=1", "--run_dir=old")
    (tmp_path / "old").rename(tmp_path / "run")
    assert cli("fit", "--ckpt_path=run/checkpoints/last.ckpt", "--trainer.max_epochs=3").code == 0
    assert_same_as_unbroken(cli, tmp_path / "run", constant)


@pytest.mark.slow
def test_a_stretched_schedule_is_another_setting(cli, tmp_path):
    cli("fit", *TINY, "--run_dir=run")
    cli("fit", "--ckpt_path=run", "--trainer.max_epochs=3")
    assert result_of(tmp_path / "run")["setting"]["continued_from"] == "epoch 1 with trainer.max_epochs=2"


@pytest.mark.slow
def test_a_changed_flag_wins_in_a_folder_of_its_own(cli, tmp_path):
    cli("fit", *TINY, "--model.schedule=constant", "--run_dir=run")
    before = files_of(tmp_path / "run")
    flags = "--model.lr=1e-4", "--model.weight_decay=0.3", "--trainer.max_epochs=3"
    assert cli("fit", "--ckpt_path=run", *flags).code == 0
    [branch] = (tmp_path / "runs").iterdir()
    assert files_of(tmp_path / "run") == before
    assert column_of(branch, "lr") == [2e-3, 2e-3, 1e-4]
    assert checkpoint_of(branch)["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.3
    assert "model.lr=0.002" in result_of(branch)["setting"]["continued_from"]


def stop_in(cli, method, *args):
    with patch(f"gcu_zoo.training.{method}", side_effect=SystemExit(9)):
        assert cli("fit", *args).code == 9


def first_epoch_only(cli, *flags):
    stop_in(cli, "loggers.MetricsCSV.write", *RUN, *flags, "--run_dir=run")


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "steps"), [("null", 50), (3, 1000)])
def test_a_run_counted_in_steps_resumes(cli, tmp_path, epochs, steps):
    flags = f"--trainer.max_epochs={epochs}", f"--trainer.max_steps={steps}"
    first_epoch_only(cli, *flags)
    assert cli("fit", "--ckpt_path=run").code == 0
    assert_same_as_unbroken(cli, tmp_path / "run", *flags)


@pytest.mark.slow
def test_a_branch_with_larger_batches_keeps_its_place_in_the_schedule(cli, tmp_path):
    first_epoch_only(cli)
    outcome = cli("fit", "--ckpt_path=run", "--data.batch_size=128", "--run_dir=branch")
    assert "branches off epoch 0 with global_batch_size=64" in outcome.out
    assert cli("fit", *RUN, "--data.batch_size=128", "--run_dir=large").code == 0
    assert column_of(tmp_path / "branch", "lr")[1:] == column_of(tmp_path / "large", "lr")[1:]


@pytest.mark.slow
def test_a_branch_stopped_in_its_first_epoch_resumes_from_its_parents_weights(cli, tmp_path):
    first_epoch_only(cli)
    branch = "--ckpt_path=run", "--model.lr=1e-3"
    stop_in(cli, "classifier.Classifier.on_train_batch_end", *branch, "--run_dir=stopped")
    assert cli("fit", "--run_dir=stopped", "--resume=true").code == 0
    assert cli("fit", *branch, "--run_dir=whole").code == 0
    stopped, whole = tmp_path / "stopped", tmp_path / "whole"
    assert same_weights(stopped, whole) and result_of(stopped)["setting"] == result_of(whole)["setting"]


@pytest.mark.slow
def test_what_cannot_continue_a_checkpoint_is_refused(cli, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos.environ['A_PATCH'] = 'counts for every run'")
    first_epoch_only(cli)
    for flag, named in {
        "--import=mine.py": "Give --import the code that the run had",
        "--model.conv_activation=mish": "use it as --model.weights",
        "--model.weights=run/checkpoints/last.ckpt": "both name weights",
    }.items():
        outcome = cli("fit", "--ckpt_path=run", flag)
        assert outcome.code == 2 and named in outcome.err
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_published_run_is_extended_without_publishing_again(cli, tmp_path):
    assert cli("fit", *TINY, "--run_dir=run", "--publish_to=published").code == 0
    before = files_of(tmp_path / "published")
    assert cli("fit", "--ckpt_path=run", "--trainer.max_epochs=3").code == 0
    assert files_of(tmp_path / "published") == before


def test_a_folder_in_use_is_refused(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("gcu_zoo.runs.folder.LOCK_WAIT_SECONDS", 0)
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.lock"):
        assert "another process" in cli("fit", *TINY, "--run_dir=run", "--resume=true").err


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_and_kept(cli, tmp_path):
    cli("fit", *TINY, "--run_dir=run")
    checkpoint = tmp_path / "run/checkpoints/last.ckpt"
    checkpoint.write_bytes(checkpoint.read_bytes()[:5000])
    outcome = cli("fit", *TINY, "--run_dir=run", "--resume=true")
    assert (outcome.code, checkpoint.stat().st_size) == (2, 5000)
    assert "last.ckpt is damaged" in outcome.err


@pytest.mark.slow
def test_a_format_1_run_folder_opens(cli, tmp_path, request):
    run = shutil.copytree(request.config.rootpath / "tests/samples/run_format_1", tmp_path / "run")
    result = json.loads((run / "result.json").read_text())
    assert f"loss {result['loss']:.4f}" in cli("test", "--ckpt_path", run).out
    assert cli("report", run).code == 0
    rows = column_of(run, "train/loss")
    assert cli("fit", "--ckpt_path", run, "--trainer.max_epochs", len(rows) + 1).code == 0
    assert column_of(run, "train/loss")[:-1] == rows
