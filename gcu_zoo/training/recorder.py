"""The callback that keeps a run resumable: seeds each epoch, times it, and saves it when it ends."""

import time
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from gcu_zoo.training.loggers import MetricsCSV
from gcu_zoo.training.run_plan import RunPlan


class StepTimer:
    """Adds up the time inside training steps. On a GPU it uses events, so that no step waits."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._marks: list[Any] = []

    def mark(self, device: torch.device) -> None:
        """Call at the start of a step and at its end."""
        if device.type == "cuda":
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def collect(self) -> None:
        for start, end in zip(self._marks[::2], self._marks[1::2], strict=False):
            if isinstance(start, float):
                self.seconds += end - start
            else:
                end.synchronize()
                self.seconds += start.elapsed_time(end) / 1000
        self._marks.clear()


class RunCheckpoint(Checkpoint):
    """Lightning calls callbacks with "Checkpoint" in their name last, after the epoch's metrics."""

    def __init__(self, plan: RunPlan, settings: dict[str, Any], metrics: MetricsCSV) -> None:
        self.plan, self.settings, self.metrics = plan, settings, metrics
        self.timer = StepTimer()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Dropout then draws the same masks whether or not the run was broken off.
        entropy = self.plan.record["seed"], trainer.current_epoch, trainer.global_rank
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.timer.mark(pl_module.device)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.timer.mark(pl_module.device)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.timer.collect()
        if self.settings["trainer"]["enable_checkpointing"] is not False:
            trainer.save_checkpoint(self.plan.folder.checkpoint_file, weights_only=False)
        self.metrics.write()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        progress = {
            "rows": self.metrics.rows,
            "train_seconds": self.timer.seconds,
            "stopped": trainer.should_stop,
        }
        checkpoint.setdefault("gcu_zoo", {}).update(config=self.settings, run=self.plan.record | progress)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if run := checkpoint["gcu_zoo"].get("run"):
            self.metrics.restore(run["rows"])
            self.timer.seconds = run["train_seconds"]
            trainer.should_stop = run["stopped"] and run["setting"] == self.plan.record["setting"]
