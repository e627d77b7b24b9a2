"""Which folder a `fit` writes to, and whether it starts a run, continues one or branches off one."""

import os
import re
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.runs.checkpoint import Checkpoint
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.setting import (
    ACTIVATION_CODE,
    CODE,
    CONV,
    EPOCHS,
    GLOBAL_BATCH,
    HISTORY,
    USER_CODE,
    Setting,
    differences,
    keys_that_decide,
)
from gcu_zoo.runs.upgrade import as_started
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.config.inherited import home_of
from gcu_zoo.training.network import activation_choice
from gcu_zoo.training.run_code import user_code_record
from gcu_zoo.training.trainer import RUNS_FOLDER

Record = Mapping[str, Any]  # A record has a run's id, seed and setting. It is empty where they are unknown.
Changes = dict[str, tuple[Any, Any]]

# What can change though no flag asked for it: the keys that would have asked, and what to do.
_UNASKED = {
    CODE: ((), "Give --import the code that the run had, with the files and variables that it read"),
    ACTIVATION_CODE: ((), "Give --import the activation as the run had it"),
    "data.fingerprint": (
        ("data.dataset", "data.val_fraction", "data.split_seed", *keys_that_decide("data.fingerprint")),
        "Restore the images that the run had",
    ),
    GLOBAL_BATCH: (
        keys_that_decide(GLOBAL_BATCH),
        "Start as many processes as the run had, by its launcher or --trainer.devices",
    ),
}


@dataclass(frozen=True)
class RunPlan:
    folder: RunFolder
    record: dict[str, Any]  # This is the content of run.json.
    is_new: bool
    result: dict[str, Any] | None = None  # It is set where the run has already ended.


def plan_run(run: RunDescription, setting: Setting, has_batch_norm: bool, parameters: int) -> RunPlan:
    """Reads only, so that every rank can call it."""
    folder, checkpoint = run.folder, run.checkpoint
    now: dict[str, Any] = {"seed": run.seed, "setting": setting}
    if user_code := user_code_record(setting, parameters):
        now[USER_CODE] = user_code
    if folder and run.config["resume"]:
        result = folder.result(has_batch_norm)
        if started := (result or {}) | (folder.record(has_batch_norm) or {}):
            return _continued(run, folder, started, now, result)
    if checkpoint:
        started, home = checkpoint.record(has_batch_norm), home_of(checkpoint)
        if started and home and USER_CODE in (at_home := home.record(has_batch_norm) or {}):
            started[USER_CODE] = at_home[USER_CODE]
        changes = _changes(started, as_started(started, now, trains_on=True))
        if home and (folder.path.resolve() == home.path if folder else not _blocking(changes)):
            return _continued(run, home, started, now, home.result(has_batch_norm))
        if setting[EPOCHS] not in (None, -1) and setting[EPOCHS] <= (epochs := checkpoint.about["epoch"] + 1):
            raise InputError(f"{checkpoint.path} has had {epochs} epochs: raise --{EPOCHS}.")
        _check_branch(run, checkpoint, setting, changes if started else {})
        now["setting"] = _with_history(run, started, setting, changes)
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)  # A W&B agent hands out the id.
    name = "-".join([time.strftime("%Y%m%d-%H%M%S"), setting["model.arch"], setting[CONV], run_id])
    root = user_path(run.config["trainer"]["default_root_dir"] or RUNS_FOLDER)
    folder = folder or RunFolder(root / re.sub(r"[^\w.-]", "_", name))
    return RunPlan(folder, {"id": run_id, **now}, is_new=True)


def _check_branch(run: RunDescription, checkpoint: Checkpoint, setting: Setting, changes: Changes) -> None:
    trained = checkpoint.model_arguments
    replaced = activation_choice(run.config["model"]) != activation_choice(trained)
    if replaced or "model.norm_scale" in changes:
        raise InputError(
            "other activations or norm_scale can't continue this checkpoint: use it as --model.weights."
        )
    if setting["model.optimizer"] != trained["optimizer"]:
        raise InputError("another optimizer can't continue this checkpoint: use it as --model.weights.")
    if run.folder:
        return
    before = checkpoint.about["config"]
    for key, (causes, remedy) in _UNASKED.items():
        if key in changes and all(_lookup(before, cause) == _lookup(run.config, cause) for cause in causes):
            old, new = changes[key]
            raise InputError(f"{key} was {old}, now {new}. {remedy}, or branch off with a new --run_dir.")


def _lookup(config: Mapping[str, Any], key: str) -> Any:
    section, name = key.split(".")
    return config[section].get(name)


def _continued(
    run: RunDescription, folder: RunFolder, started: Record, now: Record, result: dict[str, Any] | None
) -> RunPlan:
    trains_on = not result or started.get("setting", {}).get(EPOCHS) != now["setting"][EPOCHS]
    record = {"id": started.get("id"), **as_started(started, now, trains_on)}
    changes = _changes(started, record)
    if changes and not _changes(started, as_started(started, now, trains_on=True)):
        raise InputError(
            f"{folder.path} ended under an earlier release, with code from the calling script, and nothing "
            f"tells whether that code has changed since. If it hasn't, {folder.result_file.name} there still "
            "holds. Otherwise choose another run_dir."
        )
    if blocking := _blocking(changes) if run.checkpoint else changes:
        listed = "; ".join(f"{key} was {old}, now {new}" for key, (old, new) in blocking.items())
        raise InputError(f"{folder.path} holds a run with other settings ({listed}). Choose another run_dir.")
    record["setting"] = _with_history(run, started, record["setting"], changes)
    return RunPlan(folder, record, is_new=False, result=None if changes else result)


def _changes(started: Record, now: Record) -> Changes:
    return differences(*({**r.get("setting", {}), "seed_everything": r.get("seed")} for r in (started, now)))


def _blocking(changes: Changes) -> Changes:
    """The changes that make it another run: any but more epochs."""
    old, new = changes.get(EPOCHS, (None, None))
    longer = old and new and new > old
    return {key: change for key, change in changes.items() if not (key == EPOCHS and longer)}


def _with_history(run: RunDescription, started: Record, setting: Setting, changes: Changes) -> dict[str, Any]:
    """Mark a run whose setting changed on the way, so that no report pools it with an unbroken one."""
    if setting["model.schedule"] == "constant":
        changes = _blocking(changes)
    history = [started.get("setting", {}).get(HISTORY)]
    if changes and run.checkpoint:
        before = ", ".join(f"{key}={old}" for key, (old, _) in changes.items())
        history.append(
            f"epoch {run.checkpoint.about['epoch']} with {before if started else 'unknown settings'}"
        )
    return {**setting, **({HISTORY: "; ".join(filter(None, history))} if any(history) else {})}
