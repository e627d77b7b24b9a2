"""The optimiser and the learning rate at each step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import nn

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.replace.replace import activation_parameters
from gcu_zoo.training.muon import ORTHOGONAL, Muon
from gcu_zoo.training.rmsprop import RMSprop

OPTIMIZERS = ("adamw", "muon", "rmsprop", "sgd")
SCHEDULES = ("constant", "cosine", "one_cycle")
LR_SCALE = "lr_scale"  # Under this key, a parameter group has its factor on the rate.
WARM_UP_FRACTION = 0.3
WARM_UP_START = 1 / 25


@dataclass(frozen=True)
class Optimization:
    optimizer: str
    lr: float
    lr_decay: float
    schedule: str
    momentum: float | None
    weight_decay: float
    norm_weight_decay: float
    backbone_lr_scale: float = 1.0

    def check(self) -> None:
        if self.optimizer not in OPTIMIZERS:
            raise unknown_name("optimizer", self.optimizer, OPTIMIZERS)
        if self.schedule not in SCHEDULES:
            raise unknown_name("schedule", self.schedule, SCHEDULES)
        if not 0 < self.lr < math.inf:
            raise InputError(f"model.lr must be above 0, not {self.lr}.")
        for name in "lr_decay", "weight_decay", "norm_weight_decay":
            if not 0 <= getattr(self, name) < math.inf:
                raise InputError(f"model.{name} must be 0 or more, not {getattr(self, name)}.")
        if not 0 < self.backbone_lr_scale <= 1:
            raise InputError(
                f"model.backbone_lr_scale must be above 0 and at most 1, not {self.backbone_lr_scale}."
            )
        if not 0 <= (self.momentum or 0) < 1:
            raise InputError(f"model.momentum must be at least 0 and below 1, not {self.momentum}.")

    def lr_at(self, step: int, total_steps: float) -> float:
        """A function of the step alone, so that a resumed run has no scheduler state to restore."""
        lr = self.lr / (1 + self.lr_decay * step)
        if self.schedule == "constant":
            return lr
        if not 0 < total_steps < math.inf:
            raise InputError(f"the {self.schedule} schedule needs trainer.max_epochs or trainer.max_steps.")
        progress = min(step / total_steps, 1)
        if self.schedule == "one_cycle":
            if progress < WARM_UP_FRACTION:
                return lr * (1 - (1 - WARM_UP_START) * _cosine_fall(progress / WARM_UP_FRACTION))
            progress = (progress - WARM_UP_FRACTION) / (1 - WARM_UP_FRACTION)
        return lr * _cosine_fall(progress)

    def build(self, network: nn.Module, backbone: Iterable[nn.Parameter] = ()) -> torch.optim.Optimizer:
        groups = self._parameter_groups(network)
        if self.backbone_lr_scale != 1:
            groups = _with_slower_backbone(groups, set(backbone), self.backbone_lr_scale)
        if self.optimizer == "rmsprop":  # It has Keras's constants, as in the paper.
            momentum = self.momentum or 0
            return RMSprop(groups, self.lr, alpha=0.9, eps=1e-7, momentum=momentum, foreach=True)
        momentum = 0.9 if self.momentum is None else self.momentum
        if self.optimizer == "sgd":
            return torch.optim.SGD(groups, self.lr, momentum=momentum, nesterov=momentum > 0, foreach=True)
        if self.optimizer == "muon":
            return Muon(groups, self.lr, betas=(momentum, 0.999), foreach=True)
        return torch.optim.AdamW(groups, self.lr, betas=(momentum, 0.999), foreach=True)

    def _parameter_groups(self, network: nn.Module) -> list[dict[str, Any]]:
        of_activations = set(activation_parameters(network))
        weights, norm_scales, undecayed = [], [], []
        for name, parameter in network.named_parameters():
            if parameter in of_activations:
                undecayed.append(parameter)
            elif parameter.ndim > 1:
                weights.append(parameter)
            elif name.endswith("weight"):
                norm_scales.append(parameter)
            else:
                undecayed.append(parameter)
        groups: list[dict[str, Any]] = [
            {"params": weights, "weight_decay": self.weight_decay, ORTHOGONAL: self.optimizer == "muon"},
            {"params": norm_scales, "weight_decay": self.norm_weight_decay},
            {"params": undecayed, "weight_decay": 0.0},
        ]
        return [group for group in groups if group["params"]]


def _with_slower_backbone(
    groups: list[dict[str, Any]], backbone: set[nn.Parameter], scale: float
) -> list[dict[str, Any]]:
    """The head's groups come first, because the first group's rate is the one that is logged."""
    split = [
        group
        | {
            "params": [p for p in group["params"] if (p in backbone) == slower],
            LR_SCALE: scale if slower else 1,
        }
        for slower in (False, True)
        for group in groups
    ]
    return [group for group in split if group["params"]]


def _cosine_fall(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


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
