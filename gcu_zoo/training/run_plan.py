"""Which folder a `fit` writes to, and whether it starts a run, continues one or branches off one."""

import os
import re
import secrets
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.network import activation_choice
from gcu_zoo.training.run_folder import RunFolder
from gcu_zoo.training.saved_config import Saved
from gcu_zoo.training.setting import differences, run_setting

EPOCHS = "trainer.max_epochs"
# What can change though no flag asked for it: the keys that would have asked, and what to do.
_UNASKED = {
    "code": ([], "Give --import the code that the run had"),
    "data.fingerprint": (
        [("data", name) for name in ("dataset", "root", "val_fraction", "split_seed")],
        "Restore the images that the run had",
    ),
    "global_batch_size": (
        [
            ("data", "batch_size"),
            *(("trainer", n) for n in ("devices", "num_nodes", "accumulate_grad_batches")),
        ],
        "Start as many processes as the run had, by its launcher or --trainer.devices",
    ),
}


@dataclass(frozen=True)
class RunPlan:
    folder: RunFolder
    record: dict[str, Any]  # id, seed and setting: the content of run.json
    is_new: bool
    result: dict[str, Any] | None = None  # where the run has already ended


def plan_run(cli: ZooCLI) -> RunPlan:
    """Reads only, so that every rank can call it."""
    run_dir, setting, saved = cli.settings["run_dir"], run_setting(cli), cli.saved
    folder = RunFolder(Path(run_dir).expanduser()) if run_dir else None
    resuming = folder and cli.settings["resume"] and (folder.record() or folder.result())
    if folder and resuming:
        return _continued(cli, folder, resuming, setting)
    if saved:
        started = saved.ours.get("run", {})
        changes = _changes(cli, started, setting)
        home = saved.home
        if home and (folder.path.resolve() == home.path if folder else not _blocking(changes)):
            return _continued(cli, home, started, setting)
        if cli.trainer.max_epochs not in (None, -1) and cli.trainer.max_epochs <= saved.ours["epoch"] + 1:
            raise InputError(f"{saved.path} has had {saved.ours['epoch'] + 1} epochs: raise --{EPOCHS}.")
        _check_branch(cli, saved, changes if started else {})
        setting = _with_history(cli, started, setting)
    run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)  # a W&B agent hands out the id
    name = "-".join(
        [time.strftime("%Y%m%d-%H%M%S"), setting["model.arch"], setting["model.conv_activation"], run_id]
    )
    folder = folder or RunFolder(Path(cli.trainer.default_root_dir, re.sub(r"[^\w.-]", "_", name)))
    return RunPlan(folder, {"id": run_id, "seed": cli.seed, "setting": setting}, is_new=True)


def _check_branch(cli: ZooCLI, saved: Saved, changes: dict[str, tuple[Any, Any]]) -> None:
    trained, wanted = saved.content["hyper_parameters"], cli.model.hparams
    swapped = activation_choice(wanted) != activation_choice(trained) or "model.norm_scale" in changes
    if swapped or wanted["optimizer"] != trained["optimizer"]:
        what = "other activations or norm_scale" if swapped else "another optimizer"
        raise InputError(f"{what} can't continue this checkpoint: use it as --model.weights.")
    if cli.settings["run_dir"]:
        return
    before = saved.ours["config"]
    for key, (causes, remedy) in _UNASKED.items():
        if key in changes and all(before[part][name] == cli.settings[part][name] for part, name in causes):
            old, new = changes[key]
            raise InputError(f"{key} was {old}, now {new}. {remedy}, or branch off with a new --run_dir.")


def _continued(cli: ZooCLI, folder: RunFolder, started: dict[str, Any], setting: dict[str, Any]) -> RunPlan:
    changes = _changes(cli, started, setting)
    if blocking := _blocking(changes) if cli.saved else changes:
        listed = "; ".join(f"{key} was {old}, now {new}" for key, (old, new) in blocking.items())
        raise InputError(f"{folder.path} holds a run with other settings ({listed}). Choose another run_dir.")
    record = {"id": started.get("id"), "seed": cli.seed, "setting": _with_history(cli, started, setting)}
    return RunPlan(folder, record, is_new=False, result=None if changes else folder.result())


def _changes(cli: ZooCLI, started: dict[str, Any], setting: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old = started.get("setting", {}) | {"seed_everything": started.get("seed")}
    return differences(old, setting | {"seed_everything": cli.seed})


def _blocking(changes: dict[str, tuple[Any, Any]]) -> dict[str, tuple[Any, Any]]:
    """The changes that make it another run: any but more epochs."""
    old, new = changes.get(EPOCHS, (None, None))
    longer = old and new and new > old
    return {key: change for key, change in changes.items() if not (key == EPOCHS and longer)}


def _with_history(cli: ZooCLI, started: dict[str, Any], setting: dict[str, Any]) -> dict[str, Any]:
    """Mark a run whose settings changed on the way, so that no report pools it with an unbroken one."""
    changes = _changes(cli, started, setting)
    if setting["model.schedule"] == "constant":
        changes = _blocking(changes)
    history = [started.get("setting", {}).get("continued_from")]
    if changes and cli.saved:
        before = (
            ", ".join(f"{key}={old}" for key, (old, _) in changes.items()) if started else "unknown settings"
        )
        history.append(f"epoch {cli.saved.ours['epoch']} with {before}")
    return setting | ({"continued_from": "; ".join(filter(None, history))} if any(history) else {})
