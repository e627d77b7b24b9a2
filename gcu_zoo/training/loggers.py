"""Where metrics and pictures go: `metrics.csv`, PNG files and W&B."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from shlex import quote
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only
from PIL.Image import Image

from gcu_zoo.files import replacing, write_csv
from gcu_zoo.runs.folder import WANDB_FOLDER, RunFolder
from gcu_zoo.wandb_start import start_wandb

Row = dict[str, float]
_STEP = "trainer/global_step"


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

    def __init__(self, folder: RunFolder, current_epoch: Callable[[], int]) -> None:
        """`current_epoch` is for metrics that come without one, as LearningRateMonitor's do."""
        super().__init__()
        self.folder, self._current_epoch = folder, current_epoch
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

    def latest_of(self, epoch: int) -> Row:
        """The last value of each metric in the present epoch."""
        rows = list(takewhile(lambda row: row["epoch"] == epoch, reversed(self._rows.values())))
        return {name: value for row in reversed(rows) for name, value in row.items()}

    def restore(self, rows: list[Row]) -> None:
        self._rows = {(row["epoch"], int(row["step"])): dict(row) for row in rows}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        epoch, step = metrics.get("epoch", self._current_epoch()), step or 0
        self._rows.setdefault((epoch, step), {"epoch": epoch, "step": step}).update(metrics)

    @rank_zero_only
    def write(self) -> None:
        columns = list(dict.fromkeys(["epoch", "step", *(key for row in self.rows for key in row)]))
        write_csv(self.folder.metrics_file, [columns, *([row.get(c) for c in columns] for row in self.rows)])


@contextmanager
def wandb_run(trainer: Trainer, folder: RunFolder, run_id: str) -> Iterator[None]:
    """Log to W&B too, until the block ends."""
    run = start_wandb(folder.path, run_id)
    if run is None:
        yield
        return
    offline, exit_code = run.offline, 1
    try:
        # WandbLogger makes this the x axis only of a run that it starts itself.
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP, step_sync=True)
        trainer.loggers.append(WandbLogger(experiment=run, save_dir=folder.path))
        yield
        exit_code = 0
    finally:
        run.finish(exit_code)
    if offline:
        logs = quote(str(folder.path / WANDB_FOLDER))
        print(f"W&B logged offline. To upload: wandb sync {logs}/offline-run-*")
