"""The Trainer, with this package's defaults for what the user left unset."""

import sys
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from gcu_zoo.compat.lightning_internals import ClockedProgressBar, resume_at_epoch_ends
from gcu_zoo.errors import InputError
from gcu_zoo.training.checkpoints import AtomicCheckpointIO
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.config.parser import DIAGNOSTICS, with_objects
from gcu_zoo.training.devices import device_arguments
from gcu_zoo.training.distributed import check_launch, cluster_environment

RUNS_FOLDER = "runs"
DEFAULT_EPOCHS = 25
# jsonargparse writes this in place of a default that is an object, such as a callback's `torch.device`.
LOST_DEFAULT = "Unable to serialize instance"
_ADDED_LATER: dict[str, Any] = {
    "callbacks": None,
    "logger": False,
    "enable_autolog_hparams": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
}
_POSITIVE = (
    "max_epochs",
    "max_steps",
    "limit_train_batches",
    "accumulate_grad_batches",
    "check_val_every_n_epoch",
    "val_check_interval",
)
_DEFAULTS = {"num_sanity_val_steps": 0, "enable_model_summary": False, "default_root_dir": RUNS_FOLDER}


class ZooTrainer(Trainer):
    """Declares the attributes that Lightning's connectors set."""

    callbacks: list[Callback]
    fast_dev_run: int | bool


def build_trainer(run: RunDescription) -> ZooTrainer:
    """A Trainer without the run folder's logger and checkpoints, which `fit` adds once it has a folder."""
    given = run.config["trainer"]
    arguments = with_objects(_without_lost_defaults(given)) | device_arguments(given)
    arguments |= {key: default for key, default in _DEFAULTS.items() if given[key] is None}
    if given["max_epochs"] is None and given["max_steps"] == -1 and not given["max_time"]:
        arguments["max_epochs"] = DEFAULT_EPOCHS
    for key in _POSITIVE:
        if (
            isinstance(arguments[key], int | float)
            and arguments[key] <= 0
            and not (key[:3] == "max" and arguments[key] == -1)
        ):
            raise InputError(f"trainer.{key} must be above 0, not {arguments[key]}.")
    callbacks = _as_list(arguments["callbacks"])
    if run.command == "fit" and not arguments["fast_dev_run"]:
        for section, cls in DIAGNOSTICS.items():
            if not any(isinstance(callback, cls) for callback in callbacks):
                callbacks.append(cls(**run.config[section]))
    wants_bar = _can_redraw() if given["enable_progress_bar"] is None else given["enable_progress_bar"]
    if wants_bar and not any(isinstance(callback, ProgressBar) for callback in callbacks):
        callbacks.append(ClockedProgressBar())
    plugins = _as_list(arguments["plugins"])
    chosen = [*plugins, getattr(arguments["strategy"], "cluster_environment", None)]
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in chosen):
        plugins += _as_list(cluster_environment())
    try:
        trainer = ZooTrainer(**{**arguments, **_ADDED_LATER, "plugins": plugins})
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from error
    if not trainer.fast_dev_run and not isinstance(arguments["logger"], bool | None):
        trainer.loggers = _as_list(arguments["logger"])
    trainer.callbacks[:0] = callbacks
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    resume_at_epoch_ends(trainer)
    check_launch(trainer)
    # At import Lightning took this from SLURM_PROCID, also in a task that is a run of its own.
    rank_zero_only.rank = trainer.global_rank  # type: ignore[attr-defined]
    return trainer


def _can_redraw() -> bool:
    """Whether standard output is a terminal or a notebook's cell."""
    return sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")


def _without_lost_defaults(value: Any) -> Any:
    """Left out, those arguments get their defaults again."""
    if isinstance(value, list):
        return [*map(_without_lost_defaults, value)]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_lost_defaults(entry)
        for key, entry in value.items()
        if not (isinstance(entry, str) and entry.startswith(LOST_DEFAULT))
    }


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]
