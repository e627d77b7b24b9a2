"""Where a run stands in its learning-rate schedule."""

import math

import numpy as np
import torch
from lightning.pytorch import Trainer

from gcu_zoo.training.optimization import LR_SCALE, Optimization


class Schedule:
    """Gives the optimiser each step's rate ahead of that step, as a torch scheduler would, but has no state
    to save. It steps aside for a scheduler that Lightning runs, as in `lr_find`."""

    def __init__(self, resumed_at_epochs: float = 0.0) -> None:
        self._resumed_at_epochs = resumed_at_epochs
        self._total_steps = self._epoch_steps = math.inf
        self._offset = 0

    def start(self, trainer: Trainer, optimization: Optimization, fresh: torch.optim.Optimizer) -> None:
        """`fresh` is an optimiser built from the present arguments."""
        self._optimization = optimization
        self._total_steps = trainer.estimated_stepping_batches
        self._epoch_steps = float(np.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        # Continued at another batch size, the schedule goes on from the same epoch, not the same step.
        by_epochs = self._resumed_at_epochs and trainer.global_step and trainer.max_steps == -1
        self._offset = (
            round(self._resumed_at_epochs * self._epoch_steps) - trainer.global_step if by_epochs else 0
        )
        if not trainer.lr_scheduler_configs:
            # Resuming has restored the saved momentum and decay, and the present arguments must win.
            for restored, wanted in zip(trainer.optimizers[0].param_groups, fresh.param_groups, strict=True):
                restored.update(wanted)
        self.set_next_rate(trainer)

    def set_next_rate(self, trainer: Trainer) -> None:
        if not trainer.lr_scheduler_configs:
            lr = self._optimization.lr_at(trainer.global_step + self._offset, self._total_steps)
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = lr * group.get(LR_SCALE, 1)

    def epochs(self, step: int) -> float:
        """How far along the schedule is after that many steps."""
        return (step + self._offset) / self._epoch_steps
