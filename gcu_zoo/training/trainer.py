"""The Trainer, with this package's defaults for what the user left unset."""

import time
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from gcu_zoo.errors import InputError
from gcu_zoo.hardware import has_fast_bf16
from gcu_zoo.training.checkpoints import AtomicCheckpointIO
from gcu_zoo.training.distributed import launched_layout
from gcu_zoo.training.feature_maps import FeatureMaps
from gcu_zoo.training.gradient_rms import GradientRMS

DEFAULT_EPOCHS = 25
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
_PRECISION_NAMES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


class ZooTrainer(Trainer):
    """Declares the attributes that Lightning's connectors set."""

    callbacks: list[Callback]
    fast_dev_run: int | bool


def resolve_trainer_settings(given: Mapping[str, Any]) -> dict[str, Any]:
    """The Trainer arguments whose defaults differ from Lightning's, or depend on the machine."""
    on_cuda = given["accelerator"] in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    on_cpu = given["accelerator"] == "cpu" or not (on_cuda or torch.backends.mps.is_available())
    fast_bf16 = (on_cuda or on_cpu) and has_fast_bf16("cuda" if on_cuda else "cpu")
    precision = str(given["precision"] or ("bf16" if fast_bf16 else "32"))
    resolved: dict[str, Any] = {"precision": _PRECISION_NAMES.get(precision, precision)}
    if layout := launched_layout():
        resolved["num_nodes"] = layout[0]
    if given["devices"] == "auto":  # not every GPU, which would change the batch size unasked
        resolved["devices"] = layout[1] if layout else 1
    if given["max_epochs"] is None and given["max_steps"] == -1 and not given["max_time"]:
        resolved["max_epochs"] = DEFAULT_EPOCHS
    if given["sync_batchnorm"] and not on_cuda:
        warnings.warn("sync_batchnorm needs CUDA, so each process keeps its own statistics.", stacklevel=2)
        resolved["sync_batchnorm"] = False
    for key, default in (
        ("num_sanity_val_steps", 0),
        ("enable_model_summary", False),
        ("default_root_dir", "runs"),
    ):
        if given[key] is None:
            resolved[key] = default
    return resolved


def build_trainer(arguments: dict[str, Any], fit_settings: Mapping[str, Any] | None) -> ZooTrainer:
    """A Trainer without the run folder's logger and checkpoints, which `fit` adds once it has a folder."""
    for key in _POSITIVE:
        if (
            isinstance(arguments[key], int | float)
            and arguments[key] <= 0
            and not (key[:3] == "max" and arguments[key] == -1)
        ):
            raise InputError(f"trainer.{key} must be above 0, not {arguments[key]}.")
    callbacks = _as_list(arguments["callbacks"])
    if fit_settings and not arguments["fast_dev_run"]:
        for section, cls in ("gradient_rms", GradientRMS), ("feature_maps", FeatureMaps):
            if not any(isinstance(callback, cls) for callback in callbacks):
                callbacks.append(cls(**fit_settings[section]))
    if arguments["enable_progress_bar"] is not False and not any(
        isinstance(c, ProgressBar) for c in callbacks
    ):
        callbacks.append(_ProgressBar())
    plugins = _as_list(arguments["plugins"])
    try:
        if SLURMEnvironment.detect() and not plugins:
            # Its requeueing saves in mid-epoch, from where no run resumes exactly.
            plugins.append(SLURMEnvironment(auto_requeue=False))
        trainer = ZooTrainer(**{**arguments, **_ADDED_LATER, "plugins": plugins})
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"trainer: {error}") from error
    if not trainer.fast_dev_run and not isinstance(arguments["logger"], bool | None):
        trainer.loggers = _as_list(arguments["logger"])
    trainer.callbacks[:0] = callbacks
    trainer.strategy.checkpoint_io = AtomicCheckpointIO()
    # With max_steps set, Lightning resumes as if in mid-epoch and loses an epoch. Ours end with one.
    vars(trainer.fit_loop)["_iteration_based_training"] = lambda: False
    _check_launch(trainer)
    return trainer


def _check_launch(trainer: Trainer) -> None:
    if hasattr(trainer.strategy.launcher, "_start_method"):
        raise InputError("trainer.strategy: use ddp, not its spawn or fork forms.")
    nodes, per_node = launched_layout() or (trainer.num_nodes, trainer.num_devices)
    if (nodes, per_node) != (trainer.num_nodes, trainer.num_devices):
        raise InputError(
            f"{per_node} processes were launched on each of {nodes} nodes, but trainer.devices is"
            f" {trainer.num_devices}. Leave it as auto."
        )


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list) else [value]


class _ProgressBar(TQDMProgressBar):
    """Redraws by the clock, so that fast steps don't pay for it and slow ones still move it."""

    _drawn_at = 0.0

    def _should_update(self, current: int, total: int) -> bool:
        due = self.is_enabled and (current == total or time.monotonic() - self._drawn_at > 0.5)
        if due:
            self._drawn_at = time.monotonic()
        return due

    def get_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {key: value for key, value in super().get_metrics(*args, **kwargs).items() if key != "v_num"}
