"""Distil any converted network with Lightning, by the loss and the schedule that `fit` uses for images."""

import random
import sys
from collections.abc import Iterator, Sequence
from operator import length_hint
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from gcu_zoo.convert.batch_inputs import BatchReader
from gcu_zoo.convert.calibration import Sample, as_batches, keys_of, reshuffled
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.convert.running import count_of, rows_of
from gcu_zoo.replace.trace import Call
from gcu_zoo.training.assembly import quiet_lightning
from gcu_zoo.training.optimization import Optimization, Schedule


@quiet_lightning()
def distil(
    student: nn.Module,
    reader: BatchReader,
    calls: list[Call],
    batches: Any,
    sample: Sample,
    *,
    epochs: int,
    lr: float,
) -> None:
    """Train `student` in place towards the reader's model, on `batches` if they can be gone through again."""
    optimization = Optimization("adamw", lr, 0.0, "one_cycle", None, 0.0, 0.0)
    optimization.check()
    is_loader = as_batches(batches) is batches and not isinstance(batches, Iterator) and length_hint(batches)
    trainer = Trainer(
        accelerator="cpu",  # It moves nothing, so the networks stay on their device, whichever that is.
        plugins=[LightningEnvironment()],  # This keeps it to one process, in a SLURM job too.
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )
    module = _Distiller(student.requires_grad_(), Teacher(reader.model, calls, student), optimization)
    trainer.fit(
        module, _WithoutHeldOut(batches, sample.held_out.keys, reader) if is_loader else sample.fitting
    )


class _Distiller(LightningModule):
    def __init__(self, student: nn.Module, teacher: Teacher, optimization: Optimization) -> None:
        super().__init__()
        self.teacher, self.optimization, self.schedule = teacher, optimization, Schedule()
        self.optimizer = optimization.build(student)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def on_train_start(self) -> None:
        self.schedule.start(self.trainer, self.optimization, self.optimizer)

    def training_step(self, inputs: Any, batch_idx: int) -> Tensor:
        return self.teacher.loss(inputs)[0]

    def on_train_batch_end(self, *_: Any) -> None:
        self.schedule.set_next_rate(self.trainer)


class _WithoutHeldOut:
    """The batches' inputs without the held-out ones, in a new order each epoch where they allow that."""

    def __init__(self, batches: Any, held_out: set[int], reader: BatchReader) -> None:
        self._batches, self._held_out, self._reader = batches, held_out, reader

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        batches = reshuffled(self._batches)
        if isinstance(batches, Sequence):
            batches = map(batches.__getitem__, random.sample(range(len(batches)), len(batches)))
        for inputs in filter(count_of, map(self._reader.inputs_of, batches)):
            keys = keys_of(inputs, self._reader)
            if kept := [row for row, key in enumerate(keys) if key not in self._held_out]:
                yield inputs if len(kept) == len(keys) else rows_of(inputs, kept)
