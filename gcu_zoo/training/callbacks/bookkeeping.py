"""The callbacks that `fit` adds to every run, to seed, time, save and show each epoch."""

import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from gcu_zoo.runs.checkpoint import Progress, about
from gcu_zoo.runs.setting import identity
from gcu_zoo.runs.upgrade import upgraded_setting
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.loggers import MetricsCSV
from gcu_zoo.training.network import has_batch_norm
from gcu_zoo.training.run_plan import RunPlan
from gcu_zoo.zoo.checkpoints import load_checkpoint

_SHOWN = {"train/loss": ".4f", "train/acc": ".2%", "val/loss": ".4f", "val/acc": ".2%"}


class OnceAccepted(Callback):
    """Puts off a run's first writes until training starts, as Lightning checks some arguments only then."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._pending = [action]

    def call(self) -> None:
        """Run the action, unless it has run."""
        while self._pending:
            self._pending.pop()()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.call()


class EpochSeeds(Callback):
    """Seeds each epoch, so that dropout draws the same masks whether or not the run was broken off."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        entropy = self.seed, trainer.current_epoch, trainer.global_rank
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class StepTimer(Callback):
    """Adds up the time inside training steps. On a GPU it uses events, so that no step waits."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._marks: list[Any] = []

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._mark(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._mark(pl_module.device)

    def collect(self) -> float:
        """The seconds so far. It waits for the GPU, so call it between epochs."""
        for start, end in zip(self._marks[::2], self._marks[1::2], strict=False):
            if isinstance(start, float):
                self.seconds += end - start
            else:
                end.synchronize()
                self.seconds += start.elapsed_time(end) / 1000
        self._marks.clear()
        return self.seconds

    def _mark(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())


class KeptWeights(Callback):
    """Sees that a run scores and keeps the weights that it ends with.

    A callback that averages or prunes may change them after they were last validated, or last saved.
    """

    def __init__(self) -> None:
        self._validated: int | None = None
        self._saved: int | None = None
        self._restored: Mapping[str, Any] | None = None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._restored = checkpoint["state_dict"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restored = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved = _checksum(pl_module.state_dict())

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = _checksum(pl_module.state_dict())

    def note_saved(self, model: LightningModule) -> None:
        self._saved = _checksum(model.state_dict())

    def settle(self, trainer: Trainer, model: Classifier, checkpoint_file: Path | None) -> None:
        """After training, drop the scores of other weights, and put these weights into the checkpoint."""
        if self._restored and _checksum(model.state_dict()) == self._saved:
            # Only the scoring was left, and a callback may have restored other weights to train on.
            model.load_state_dict(self._restored)
            self.note_saved(model)
        state = model.state_dict()
        final = _checksum(state)
        if trainer.strategy.broadcast(final != self._validated):  # The ranks validate together or not at all.
            model.scores.clear()
        if trainer.is_global_zero and final != self._saved and checkpoint_file:
            # Saved afresh, it would also hold the loops' state after training, from which no run continues.
            content = load_checkpoint(checkpoint_file).content | {"state_dict": state}
            trainer.strategy.checkpoint_io.save_checkpoint(content, checkpoint_file)


def _checksum(state: Mapping[str, Any]) -> int:
    checksum = 0
    for value in state.values():
        if isinstance(value, torch.Tensor):
            content = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            checksum = zlib.crc32(content.numpy().data, checksum)
    return checksum


class EpochCheckpoint(Checkpoint):
    """Saves each epoch when it ends, and restores the run's progress from a checkpoint.

    Lightning calls a Checkpoint last, after the epoch's metrics.
    """

    def __init__(
        self, plan: RunPlan, config: dict[str, Any], metrics: MetricsCSV, timer: StepTimer, kept: KeptWeights
    ) -> None:
        self.plan, self.config, self.metrics, self.timer = plan, config, metrics, timer
        self.kept = kept

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.timer.collect()
        if self.config["trainer"]["enable_checkpointing"] is not False:
            trainer.save_checkpoint(self.plan.folder.checkpoint_file, weights_only=False)
            self.kept.note_saved(pl_module)
        # On Windows a spreadsheet may hold the file open. The next write has these rows too.
        with suppress(PermissionError):
            self.metrics.write()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        record = self.plan.record
        about(checkpoint)["config"] = self.config
        about(checkpoint)["run"] = Progress(
            id=record["id"],
            seed=record["seed"],
            setting=record["setting"],
            rows=self.metrics.rows,
            train_seconds=self.timer.seconds,
            stopped=trainer.should_stop,
        )

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if progress := about(checkpoint).get("run"):
            self.metrics.restore(progress["rows"])
            self.timer.seconds = progress["train_seconds"]
            stored = upgraded_setting(
                progress["setting"], about(checkpoint)["config"], None, has_batch_norm(pl_module)
            )
            trainer.should_stop = progress["stopped"] and identity(stored) == identity(
                self.plan.record["setting"]
            )


class EpochLines(Checkpoint):
    """A line an epoch, for a pipe or a file, where a progress bar would leave every redraw.

    It saves nothing, and is a Checkpoint only so that Lightning calls it after the epoch's metrics.
    """

    def __init__(self, metrics: MetricsCSV) -> None:
        self._metrics, self._started_at = metrics, 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._started_at = time.monotonic()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        epoch, total = trainer.current_epoch, trainer.max_epochs or -1
        latest = self._metrics.latest_of(epoch)
        figures = [f"{name} {latest[name]:{style}}" for name, style in _SHOWN.items() if name in latest]
        figures.append(f"{time.monotonic() - self._started_at:.1f} s")
        progress = f" ({epoch + 1} of {total})" if total > 0 else ""
        print(f"Epoch {epoch}{progress}: {', '.join(figures)}", flush=True)
