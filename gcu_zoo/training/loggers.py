"""Where metrics and pictures go: `metrics.csv`, PNG files and W&B."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shlex import quote
from typing import Any

import wandb
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL.Image import Image

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import replacing, write_csv
from gcu_zoo.training.run_folder import RunFolder

Row = dict[str, float]
_WANDB_MODES = "online", "offline", "disabled", "shared", "dryrun", "run"


def log_scalars(trainer: Trainer, scalars: Mapping[str, float], epoch: int) -> None:
    """Log at once. `self.log` at an epoch's end would reach the loggers only after the checkpoint."""
    for logger in trainer.loggers:
        logger.log_metrics({"epoch": epoch, **scalars}, step=trainer.global_step)


def log_picture(trainer: Trainer, key: str, picture: Image, path: Path) -> None:
    with replacing(path) as partial:
        picture.save(partial, format="png", compress_level=1)
    log_picture_file(trainer, key, path)


def log_picture_file(trainer: Trainer, key: str, path: Path) -> None:
    for logger in trainer.loggers:
        if isinstance(logger, WandbLogger):
            logger.log_image(key, [str(path)], step=trainer.global_step)


class MetricsCSV(Logger):
    """`metrics.csv`, a row per step. The rows travel in the checkpoint, so a resumed run has each once."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder
        self._rows: dict[tuple[float, int], Row] = {}

    @property
    def name(self) -> str:
        return "lightning"

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder.path)

    @property
    def rows(self) -> list[Row]:
        return list(self._rows.values())

    def restore(self, rows: list[Row]) -> None:
        self._rows = {(row["epoch"], int(row["step"])): dict(row) for row in rows}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        epoch, step = metrics.get("epoch", 0), step or 0
        self._rows.setdefault((epoch, step), {"epoch": epoch, "step": step}).update(metrics)

    @rank_zero_only
    def write(self) -> None:
        columns = list(dict.fromkeys(["epoch", "step", *(key for row in self.rows for key in row)]))
        write_csv(self.folder.metrics_file, [columns, *([row.get(c) for c in columns] for row in self.rows)])


def check_wandb_mode() -> None:
    if mode := os.environ.get("WANDB_MODE"):
        if (name := mode.strip().lower()) not in _WANDB_MODES:
            raise unknown_name("WANDB_MODE", mode, _WANDB_MODES)
        os.environ["WANDB_MODE"] = name


@contextmanager
def wandb_run(trainer: Trainer, folder: RunFolder, run_id: str) -> Iterator[None]:
    """Log to W&B too, until the block ends."""
    if os.environ.get("WANDB_MODE") == "disabled":
        yield
        return
    logger = _start_wandb(folder, run_id)
    trainer.loggers.append(logger)
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        offline = logger.experiment.offline
        logger.experiment.finish(exit_code)
    if offline:
        print(f"W&B logged offline. To upload: wandb sync {quote(str(folder.path / 'wandb'))}/offline-run-*")


def _start_wandb(folder: RunFolder, run_id: str) -> WandbLogger:
    """Online where the user is logged in, else offline. It never prompts."""
    mode: str = wandb.setup().settings.mode
    if mode in ("online", "shared") and not wandb.login(prompt=False, verify=False):
        if os.environ.get("WANDB_MODE"):
            raise InputError(f"WANDB_MODE is {mode}, but you aren't logged in. Run `wandb login`.")
        mode = "offline"
    try:
        return _wandb_logger(folder, run_id, mode)
    except wandb.Error as error:
        if os.environ.get("WANDB_MODE") or mode == "offline":
            raise InputError(f"W&B could not start a run: {error}") from error
        print(f"warning: logging offline, because W&B could not start a run: {error}", file=sys.stderr)
        return _wandb_logger(folder, run_id, "offline")


def _wandb_logger(folder: RunFolder, run_id: str, mode: str) -> WandbLogger:
    offline = mode in ("offline", "dryrun")
    logger = WandbLogger(
        name=os.environ.get("WANDB_NAME", folder.path.resolve().name),
        project=os.environ.get("WANDB_PROJECT", "gcu-zoo"),
        save_dir=folder.path,
        id=run_id,
        mode=mode,
        resume=None if offline else "allow",
        settings=wandb.Settings(console="off", quiet=True, silent=offline),
    )
    _ = logger.experiment  # starts the run
    return logger
