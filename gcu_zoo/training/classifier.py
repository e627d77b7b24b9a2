"""The LightningModule."""

import math
from dataclasses import fields
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor
from torch.nn.functional import cross_entropy

from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.distributed import keep_activations_in_sync_batchnorm
from gcu_zoo.training.loggers import log_scalars
from gcu_zoo.training.metrics import Scores, Tally
from gcu_zoo.training.network import build_network, fastest_memory_format
from gcu_zoo.training.optimization import Optimization

Batch = tuple[Tensor, Tensor]
# Reading the loss waits for the device and for the other ranks, so it isn't done at every step.
LOSS_CHECK_INTERVAL = 50


class Diverged(RuntimeError):
    """The loss is NaN or infinite."""


class Classifier(LightningModule):
    mean: Tensor
    std: Tensor
    loss_weights: Tensor | None

    def __init__(
        self,
        arch: str = "compact_cnn",
        *,
        arch_args: dict[str, Any] | None = None,
        conv_activation: str | None = None,
        dense_activation: str | None = None,
        activation_args: dict[str, Any] | None = None,
        sites: Any = None,  # were it typed as int or str, jsonargparse would read the slice 1:3 as 63
        norm_scale: float | str = "auto",
        pretrained: bool = False,
        weights: str | None = None,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        lr_decay: float = 0.0,
        schedule: str = "constant",
        momentum: float | None = None,
        weight_decay: float = 0.0,
        norm_weight_decay: float = 0.0,
        label_smoothing: float = 0.0,
        class_weights: str | list[float] | dict[str | int, float] | None = None,
        compile: bool = False,
        num_classes: int = 10,
        image_size: int | None = None,
        classes: list[str] | None = None,
    ) -> None:
        """An image classifier with a choice of activations. It takes pixels in [0, 1].

        Args:
            arch: A name from `gcu-zoo list models`, or timm/<name>.
            arch_args: Arguments of the architecture, such as {width: 0.5}.
            conv_activation: The activation after convolutions. null keeps the architecture's own.
            dense_activation: The activation in the dense head. null keeps the architecture's own.
            activation_args: Arguments of the activation.
            sites: The sites to replace: name globs, indices or slices. null is all of them.
            norm_scale: A factor on the scale of norm layers that feed replaced sites, or auto.
            pretrained: Start from timm's pretrained weights.
            weights: Start from a checkpoint or a published model.
            optimizer: adamw, sgd or rmsprop.
            lr: The learning rate, at its peak.
            lr_decay: Divides the rate by (1 + lr_decay * step), as in the paper.
            schedule: constant, cosine or one_cycle.
            momentum: null is 0.9 for sgd and adamw (its first beta), and 0 for rmsprop.
            weight_decay: On weights; not on biases, norm scales or activations' parameters.
            norm_weight_decay: On the scales of norm layers.
            label_smoothing: In the training loss only.
            class_weights: balanced, a weight per class, or {class name: weight}. In the training loss only.
            compile: Run the network through torch.compile.
            num_classes: How many classes the data has.
            image_size: The side of the data's images.
            classes: The data's class names. Where given, they set num_classes.
        """
        super().__init__()
        num_classes = len(classes) if classes else num_classes
        optimizer, schedule = optimizer.lower(), schedule.lower().replace("-", "_")
        weights = None if weights is None else str(weights)
        self.save_hyperparameters(logger=False)
        self.optimization = Optimization(**{f.name: self.hparams[f.name] for f in fields(Optimization)})
        if not 0 <= label_smoothing < 1:
            raise InputError(f"model.label_smoothing must be at least 0 and below 1, not {label_smoothing}.")

        self.network, mean, std = build_network(self.hparams)
        self.memory_format = fastest_memory_format(self.network, num_classes, image_size)
        self.network.to(memory_format=self.memory_format)
        self._set_normalisation(mean, std)
        self.register_buffer("loss_weights", None, persistent=False)
        if compile:
            self.network.compile()  # in place, so the state_dict keeps its keys

        self.train_tally = Tally(num_classes, confusion=False)
        self.evaluation_tally = Tally(num_classes)
        self.scores: dict[str, Scores] = {}
        self.last_epoch = 0
        self._total_steps = self._epoch_steps = math.inf
        self._saved_epochs = 0.0
        self._schedule_offset = 0

    def normalise(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self.memory_format)
        return images if self.normalisation == ([0, 0, 0], [1, 1, 1]) else (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ImageData) and data.num_classes != self.hparams["num_classes"]:
            raise InputError(
                f"the data has {data.num_classes} classes and the model {self.hparams['num_classes']}:"
                " build it with Classifier(classes=data.classes, image_size=data.image_size)."
            )
        if stage == "fit":
            self.prepare_fit(data, self.trainer.callbacks)  # type: ignore[attr-defined]
            keep_activations_in_sync_batchnorm(self.trainer)

    def prepare_fit(self, data: object, callbacks: list[Any]) -> None:
        """Take the class weights from the data, and refuse to choose epochs on its test split."""
        if self.hparams["class_weights"] is not None:
            self.loss_weights = _loss_weights(
                self.hparams["class_weights"], self.hparams["num_classes"], data
            )
        for callback in callbacks:
            monitor = str(getattr(callback, "monitor", ""))
            if monitor.startswith("val/") and getattr(data, "val_is_test", False):
                raise InputError(
                    f"{type(callback).__name__} would choose an epoch on the test split, which serves as"
                    " `val` here. Hold out a validation split with --data.val_fraction 0.1."
                )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(self.network)

    def on_train_start(self) -> None:
        trainer = self.trainer
        self._total_steps = trainer.estimated_stepping_batches
        self._epoch_steps = float(np.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches))
        # Continued at another batch size, the schedule goes on from the same epoch, not the same step.
        by_epochs = self._saved_epochs and self.global_step and trainer.max_steps == -1
        self._schedule_offset = (
            round(self._saved_epochs * self._epoch_steps) - self.global_step if by_epochs else 0
        )
        # Resuming has restored the saved momentum and decay, and the present arguments must win.
        groups = self.trainer.optimizers[0].param_groups, self.configure_optimizers().param_groups
        for restored, wanted in zip(*groups, strict=True):
            restored.update(wanted)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.scores.clear()
        self.last_epoch = self.current_epoch
        lr = self.optimization.lr_at(self.global_step + self._schedule_offset, self._total_steps)
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = lr

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch
        logits = self(images).float()
        # Divided by the batch size, not by its weights' sum, so that accumulation and DDP change nothing.
        smoothing = self.hparams["label_smoothing"]
        weights = None if self.loss_weights is None else self.loss_weights.float()
        loss_sum = cross_entropy(logits, labels, weights, label_smoothing=smoothing, reduction="sum")
        self.train_tally.update(logits.detach(), labels, loss_sum.detach())
        return loss_sum / len(labels)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        if batch_idx % LOSS_CHECK_INTERVAL == LOSS_CHECK_INTERVAL - 1:
            running = self.train_tally.loss_sum / self.train_tally.seen.sum()
            loss = float(self.trainer.strategy.reduce(running))
            self._require_finite(loss, "training")
            self.log("train/loss", loss, prog_bar=True, logger=False, on_step=True)

    def on_train_epoch_end(self) -> None:
        if self.train_tally.update_called:
            scores = self.train_tally.take()
            self._require_finite(scores.loss, "training")
            lr = self.trainer.optimizers[0].param_groups[0]["lr"]
            self._log({"lr": lr, "train/loss": scores.loss, "train/acc": scores.accuracy})

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        images, labels = batch
        logits = self(images).float()
        self.evaluation_tally.update(logits, labels, cross_entropy(logits, labels, reduction="sum"))

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._end_evaluation("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint holds the weights now: loading it must not fetch the ones it started from.
        hparams = checkpoint["hyper_parameters"] | {"pretrained": False, "weights": None}
        checkpoint["hyper_parameters"] = hparams
        data = getattr(self.trainer, "datamodule", None)
        described = hparams | (
            {"classes": data.classes, "image_size": data.image_size} if isinstance(data, ImageData) else {}
        )
        mean, std = self.normalisation
        ours = checkpoint.setdefault("gcu_zoo", {})
        ours.setdefault("config", {"model": hparams, "data": _arguments_of(data)})  # `fit` records more
        ours.update(format=FORMAT, mean=mean, std=std, epoch=self.last_epoch)
        ours["schedule_epochs"] = (self.global_step + self._schedule_offset) / self._epoch_steps
        ours["classes"] = described["classes"] or [str(label) for label in range(hparams["num_classes"])]
        ours["image_size"] = described["image_size"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        ours = checkpoint["gcu_zoo"]
        self._set_normalisation(ours["mean"], ours["std"])
        self.last_epoch, self._saved_epochs = ours["epoch"], ours.get("schedule_epochs", 0.0)

    def _set_normalisation(self, mean: Any, std: Any) -> None:
        self.normalisation = list(mean), list(std)
        for name, values in ("mean", mean), ("std", std):
            self.register_buffer(name, torch.tensor(values).float().view(1, -1, 1, 1), persistent=False)

    def _end_evaluation(self, split: str) -> None:
        scores = self.evaluation_tally.take()
        if not self.trainer.sanity_checking:
            self._require_finite(scores.loss, "validation" if split == "val" else split)
            self.scores[split] = scores
            self._log(scores.as_metrics(split))

    def _log(self, metrics: dict[str, float]) -> None:
        if self.trainer.state.fn != "fit":
            self.log_dict(metrics)  # what Trainer.validate and Trainer.test return
            return
        for name, value in metrics.items():
            self.log(name, value, prog_bar=name in ("train/loss", "val/acc"), logger=False)
        log_scalars(self.trainer, metrics, self.last_epoch)

    def _require_finite(self, loss: float, split: str) -> None:
        if not math.isfinite(loss):
            raise Diverged(f"the {split} loss became {'NaN' if math.isnan(loss) else 'infinite'}")


def _arguments_of(data: object) -> dict[str, Any]:
    if not isinstance(data, ImageData):
        return {}
    arguments = {name: getattr(data, name) for name in signature(ImageData).parameters}
    return arguments | {"root": data.root and str(Path(data.root).expanduser().absolute())}


def _loss_weights(choice: Any, num_classes: int, data: object) -> Tensor:
    """Weights scaled to a mean of 1 over the training set, so that the learning rate keeps its meaning."""
    counts = torch.tensor(data.class_counts if isinstance(data, ImageData) else [1] * num_classes)
    if isinstance(choice, list):
        weights = torch.tensor(choice, dtype=torch.float32)
    elif not isinstance(data, ImageData):
        raise InputError("without an ImageData, class_weights must be a list.")
    elif isinstance(choice, dict):
        by_name = {str(name): weight for name, weight in choice.items()}
        if unknown := by_name.keys() - set(data.classes):
            raise InputError(f"model.class_weights names classes that the data lacks: {sorted(unknown)}.")
        weights = torch.tensor([by_name.get(name, 1.0) for name in data.classes], dtype=torch.float32)
    elif choice.lower() == "balanced":
        weights = 1 / counts.clamp(min=1)
    else:
        raise InputError(f"model.class_weights is balanced, a list or {{class: weight}}, not {choice!r}.")
    if len(weights) != num_classes or (weights < 0).any() or not 0 < weights.sum() < math.inf:
        raise InputError(f"model.class_weights needs {num_classes} weights of 0 or more, not {choice}.")
    return weights * counts.sum() / (weights * counts).sum()
