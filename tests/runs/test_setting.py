import json
import shutil

import pytest
import torch
import yaml
from tiny_runs import TINY, checkpoint_of, files_of, result_of

from gcu_zoo.runs import setting
from gcu_zoo.runs.stored import read_run
from gcu_zoo.training.config.parser import config_keys
from gcu_zoo.training.preflight import check_settings

RESNET = [*TINY, "--model.arch=resnet20", "--trainer.limit_train_batches=2", "--trainer.max_epochs=1"]
ACCUMULATED = "--data.batch_size=32", "--trainer.accumulate_grad_batches=2"


def setting_for(*args):
    return check_settings(args).record["setting"]


def test_every_config_key_is_declared_once_as_part_of_the_setting_or_outside_it():
    tables = setting.BASIC_KEYS, setting.OPTIONAL_KEYS, setting.MAPPING_KEYS, setting.INDIRECT_KEYS
    declared = [key for table in (*tables, setting.OUTSIDE_KEYS) for key in table]
    assert not config_keys() - set(declared)
    assert len(declared) == len(set(declared))
    # Lightning's own keys vary with its version.
    assert not {key for key in declared if not key.startswith("trainer.")} - config_keys()


def test_the_default_run_has_every_optional_feature_off():
    assert not setting_for("--data.dataset=digits").keys() & setting.OPTIONAL_KEYS.keys()


@pytest.mark.parametrize("key", ["overfit_batches", "limit_train_batches", "val_check_interval"])
def test_one_batch_is_not_all_of_them(key):
    one, whole, none = (setting.identity({f"trainer.{key}": value}) for value in (1, 1.0, None))
    assert one not in (whole, none) and (whole == none) == (key != "overfit_batches")


def test_only_the_libraries_own_callbacks_are_taken_to_watch():
    paths = "lightning.pytorch.callbacks.LearningRateMonitor", "gcu_zoo.GradientRMS", "mine.LossMonitor"
    trainer = {"callbacks": [{"class_path": path} for path in paths]}
    entries = setting.callback_entries(trainer | {"check_val_every_n_epoch": 2, "val_check_interval": None})
    assert setting.comparable(entries) == {
        "trainer.callbacks": ["LossMonitor()"],
        "trainer.check_val_every_n_epoch": 2,
    }


def test_a_key_that_a_setting_lacks_reads_as_the_old_behaviour():
    old = {"model.lr": 0.1}
    for said in {"model.mixup": None}, {"data.resize": "crop"}, {"model.match": False}, {"model.lr": 1e-1}:
        assert setting.identity(old | said) == setting.identity(old)
    assert setting.differences(old, old | {"data.resize": "pad"}) == {"data.resize": ("crop", "pad")}
    assert setting.identity(old | {"model.arch_args.pool": None}) != setting.identity(old)


@pytest.mark.slow
def test_the_batch_that_batch_norm_sees_is_part_of_the_setting():
    whole = setting_for(*RESNET)
    assert setting.differences(whole, setting_for(*RESNET, *ACCUMULATED)) == {"norm_batch_size": (None, 32)}
    assert setting_for(*RESNET, *ACCUMULATED) == setting_for(
        *RESNET, "--data.batch_size=32", "--trainer.devices=2"
    )
    assert setting_for(*TINY, *ACCUMULATED) == setting_for(*TINY)


def without_the_norm_batch(run):
    """Make a run as the first release wrote it."""
    for name in "run.json", "result.json":
        record = json.loads((run / name).read_text())
        del record["setting"]["norm_batch_size"]
        (run / name).write_text(json.dumps(record))
    checkpoint = checkpoint_of(run)
    del checkpoint["gcu_zoo"]["run"]["setting"]["norm_batch_size"]
    torch.save(checkpoint, run / "checkpoints/last.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "seen"), [("resnet20", 32), ("timm/test_convnext", None)])
def test_an_older_runs_norm_batch_is_worked_out_from_its_folder(cli, tmp_path, arch, seen):
    flags = *RESNET, *ACCUMULATED, f"--model.arch={arch}", "--model.arch_args=null", "--data.image_size=32"
    run, command = (
        tmp_path / "run",
        ("fit", *flags, "--model.schedule=constant", "--run_dir=run", "--resume=true"),
    )
    assert cli(*command).code == 0
    written = result_of(run)["setting"]
    without_the_norm_batch(run)
    assert read_run(run).setting == setting.comparable(written) and written["norm_batch_size"] == seen
    assert "already ended" in cli(*command).out
    assert cli("fit", "--ckpt_path=run", "--trainer.max_epochs=2").code == 0
    assert result_of(run)["setting"] == written | {"trainer.max_epochs": 2}


@pytest.mark.slow
def test_a_format_1_run_with_a_later_key_is_done_pools_and_resumes(cli, tmp_path, request):
    run = shutil.copytree(request.config.rootpath / "tests/samples/run_format_1", tmp_path / "runs/old")
    for name in "run.json", "result.json":
        record = json.loads((run / name).read_text())
        (run / name).write_text(json.dumps(record | {"setting": record["setting"] | {"model.mixup": None}}))
    config = "--config", str(run / "config.yaml")
    grid = {"seed_everything": {"values": [0, 1]}}
    sweep = {"method": "grid", "command": ["gcu-zoo", "fit", *config, "${args}"], "parameters": grid}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    assert "Already done: 1. To run: 1." in cli("sweep", "sweep.yaml", "--out=runs", "--dry_run").out
    assert "already ended" in cli("fit", *config, "--run_dir", run, "--resume=true").out
    assert cli("fit", *config, "--seed_everything=1", "--run_dir=runs/new").code == 0
    assert read_run(run).setting == read_run(tmp_path / "runs/new").setting


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ["--trainer.val_check_interval=500"],
        ["--trainer.val_check_interval=500", "--run_dir=deep/branch", "--model.lr=1e-4"],
        ["--publish_to=run/config.yaml/model"],
    ],
)
def test_a_refused_command_changes_nothing(cli, tmp_path, monkeypatch, flags):
    cli("fit", *TINY, "--trainer.max_epochs=1", "--run_dir=run")
    before = files_of(tmp_path), sorted(tmp_path.rglob("*"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert cli("fit", "--ckpt_path=run", "--trainer.max_epochs=2", *flags).code == 2
    assert (files_of(tmp_path), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.slow
def test_a_refusal_after_the_first_writes_undoes_them(cli, tmp_path, monkeypatch):
    cli("fit", *TINY, "--trainer.max_epochs=1", "--run_dir=run")
    before = files_of(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "online")  # and not logged in
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    assert "aren't logged in" in cli("fit", "--ckpt_path=run", "--trainer.max_epochs=2").err
    assert files_of(tmp_path) == before
