"""Distil any converted network with Lightning, by the loss and the schedule that `fit` uses for images."""

import sys
from collections.abc import Iterable, Iterator, Sized
from operator import itemgetter
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import tree_leaves, tree_map_only
from gcu_zoo.convert.batch_inputs import as_batches, has_rows, inputs_of
from gcu_zoo.convert.calibration import StoredBatches
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.trace import Call
from gcu_zoo.training.assembly import quiet_lightning
from gcu_zoo.training.optimization import Optimization
from gcu_zoo.training.schedule import Schedule


@quiet_lightning()
def distil(
    student: nn.Module,
    original: nn.Module,
    calls: list[Call],
    batches: Any,
    fitting: StoredBatches,
    held_out: StoredBatches,
    *,
    epochs: int,
    lr: float,
) -> None:
    """Train `student` in place on `batches`, or on `fitting` where those can't be gone through again."""
    optimization = Optimization("adamw", lr, 0.0, "one_cycle", None, 0.0, 0.0)
    optimization.check()
    is_loader = isinstance(batches, Sized) and as_batches(batches) is batches
    device = placement(student)[0]
    trainer = Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        plugins=[LightningEnvironment()],  # one process, in a SLURM job too
        max_epochs=epochs,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=sys.stdout.isatty(),
    )
    module = _Distiller(student.requires_grad_(), Teacher(original, calls, student), optimization)
    trainer.fit(module, _WithoutHeldOut(batches if is_loader else fitting, held_out, student))
    student.to(device)  # Lightning leaves it on the CPU


class _Distiller(LightningModule):
    def __init__(self, student: nn.Module, teacher: Teacher, optimization: Optimization) -> None:
        super().__init__()
        self.student, self.teacher = student, teacher
        self.optimization, self.schedule = optimization, Schedule()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(self.student)

    def on_train_start(self) -> None:
        self.schedule.start(self.trainer, self.optimization, self.configure_optimizers())

    def training_step(self, inputs: Any, batch_idx: int) -> Tensor:
        return self.teacher.loss(inputs)[0]

    def on_train_batch_end(self, *_: Any) -> None:
        self.schedule.set_next_rate(self.trainer)


class _WithoutHeldOut:
    """The batches' inputs without the held-out ones, which a shuffling loader may put anywhere."""

    def __init__(self, batches: Any, held_out: Iterable[Any], model: nn.Module) -> None:
        self._batches, self._model = batches, model
        self._held_out = {digest for inputs in held_out for digest in _digests(inputs)}

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:
            inputs = inputs_of(batch, self._model)
            kept = [digest not in self._held_out for digest in _digests(inputs)]
            if any(kept):
                yield inputs if all(kept) else tree_map_only(Tensor, itemgetter(kept), inputs)


def _digests(inputs: Any) -> list[int]:
    """One for each input, or one for a batch that can't be cut."""
    tensor = next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)).detach().cpu().float()
    return [hash(row.numpy().tobytes()) for row in (tensor if has_rows(inputs) else [tensor])]
