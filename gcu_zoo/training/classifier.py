"""The LightningModule."""

import math
from dataclasses import fields
from functools import partial
from typing import Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor

from gcu_zoo.compat.torch_internals import tree_leaves
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.equal_start import calibrate_init, check_scale
from gcu_zoo.replace.selection import parse_sites
from gcu_zoo.runs.checkpoint import about
from gcu_zoo.scores import IGNORED_LABEL, ScoreCounter, Scores
from gcu_zoo.training.checkpoints import describe_model
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.distributed import keep_activations_in_sync_batchnorm
from gcu_zoo.training.freezing import (
    Backbone,
    freeze_parameters,
    frozen_norms,
    keep_statistics,
    require_backbone_epochs,
)
from gcu_zoo.training.loggers import log_scalars
from gcu_zoo.training.loss import loss_weights, summed_loss
from gcu_zoo.training.network import fastest_memory_format, head_keys
from gcu_zoo.training.optimization import Optimization, Schedule
from gcu_zoo.training.original import Original
from gcu_zoo.training.starting_weights import default_match, starting_network
from gcu_zoo.training.weight_average import WeightAverage

Batch = tuple[Tensor, Tensor]
# Reading the loss waits for the device and for the other ranks, so it isn't done at every step.
LOSS_CHECK_INTERVAL = 50
EQUAL_START_IMAGES = 32
AUXILIARY_WEIGHT = 0.3  # GoogLeNet and Inception run extra heads in training, and GoogLeNet weights them so.


class Diverged(RuntimeError):
    """The loss is NaN or infinite."""


class Classifier(LightningModule):
    """A LightningModule that classifies images, with a choice of activations. It takes pixels in [0, 1].

    Args:
        arch: A name from `gcu-zoo list models`, or timm/<name>.
        arch_args: Arguments of the architecture, such as {width: 0.5}.
        conv_activation: The activation after convolutions. null keeps the architecture's own.
        dense_activation: The activation in the dense head. null keeps the architecture's own.
        activation_args: Arguments of the activation.
        sites: The sites to replace: name globs, indices or slices. null is all of them.
        norm_scale: A factor on the scale of norm layers that feed replaced sites, or auto.
        match: Fit each new activation to the one it replaces. Trained weights are converted. null is
            true where trained weights get other activations.
        init_scale: Start each hidden layer's output at this RMS, such as 1, whatever the activation.
        pretrained: Start from timm's pretrained weights.
        weights: Start from a checkpoint or a published model.
        distil: Train converted weights towards the original's outputs, not towards the labels.
        optimizer: adamw, muon, sgd or rmsprop.
        lr: The learning rate, at its peak.
        lr_decay: Divides the rate by (1 + lr_decay * step), as in the paper.
        schedule: constant, cosine or one_cycle.
        backbone_lr_scale: A factor on the rate of all but the head.
        freeze: Layers or parameters that never train, as name globs.
        freeze_epochs: Epochs at the start in which only the head trains.
        freeze_norm_statistics: Which norm layers keep their running statistics: frozen ones, all or none.
        momentum: null is 0.9, or 0 for rmsprop. For adamw it is the first beta.
        weight_decay: On weights; not on biases, norm scales or activations' parameters.
        norm_weight_decay: On the scales of norm layers.
        label_smoothing: In the training loss only.
        class_weights: balanced, a weight per class, or {class name: weight}. In the training loss only.
        weighted_smoothing: Weight the smoothed labels by class, as torch does, and not each image by its own.
        ema: The decay per step, such as 0.999, of an average of the weights, which is scored and kept.
        compile: Run the network through torch.compile.
        num_classes: How many classes the data has.
        image_size: The side of the data's images.
        classes: The data's class names. Where given, they set num_classes.
    """

    mean: Tensor
    std: Tensor
    loss_weights: Tensor | None
    _is_unlabelled = False

    def __init__(
        self,
        arch: str = "compact_cnn",
        *,
        arch_args: dict[str, Any] | None = None,
        conv_activation: str | None = None,
        dense_activation: str | None = None,
        activation_args: dict[str, Any] | None = None,
        sites: Any = None,  # Were it typed as int or str, jsonargparse would read the slice 1:3 as 63.
        norm_scale: float | str = "auto",
        match: bool | None = None,
        init_scale: float | None = None,
        pretrained: bool = False,
        weights: str | None = None,
        distil: bool = False,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        lr_decay: float = 0.0,
        schedule: str = "constant",
        backbone_lr_scale: float = 1.0,
        freeze: str | list[str] | None = None,
        freeze_epochs: int = 0,
        freeze_norm_statistics: bool | Literal["frozen"] = "frozen",
        momentum: float | None = None,
        weight_decay: float = 0.0,
        norm_weight_decay: float = 0.0,
        label_smoothing: float = 0.0,
        class_weights: str | list[float] | dict[str | int, float] | None = None,
        weighted_smoothing: bool = False,
        ema: float | None = 0.0,
        compile: bool = False,
        num_classes: int = 10,
        image_size: int | None = None,
        classes: list[str] | None = None,
    ) -> None:
        super().__init__()
        num_classes = len(classes) if classes else num_classes
        optimizer, schedule = optimizer.lower(), schedule.lower().replace("-", "_")
        weights = None if weights is None else str(weights)
        ema, freeze = float(ema or 0), parse_sites(freeze or None)
        self.save_hyperparameters(logger=False)
        self.optimization.check()
        if not 0 <= label_smoothing < 1:
            raise InputError(f"model.label_smoothing must be at least 0 and below 1, not {label_smoothing}.")
        if not 0 <= ema < 1:
            raise InputError(f"model.ema is a decay such as 0.999, at least 0 and below 1, not {ema}.")
        if freeze_epochs < 0:
            raise InputError(f"model.freeze_epochs must be 0 or more, not {freeze_epochs}.")
        if init_scale is not None:
            check_scale("model.init_scale", init_scale)
            if pretrained or weights:
                raise InputError("model.init_scale would wreck trained weights. It is for a fresh network.")
        self._awaits_equal_start = init_scale is not None

        if match is None:
            self.hparams["match"] = default_match(self.hparams)
        start = starting_network(self.hparams)
        self.network, self.original = start.network, start.original
        self.origin = start.origin
        freeze_parameters(self.network, freeze or [])
        self._frozen_norms = frozen_norms(self.network, freeze or []) if freeze_norm_statistics else []
        has_backbone = freeze_epochs or backbone_lr_scale != 1
        self._backbone = Backbone(self.network, head_keys(self.network, self.hparams) if has_backbone else ())
        self._teacher: Teacher | None = None
        self._average = WeightAverage(ema) if ema else None
        self.memory_format = fastest_memory_format(self.network, num_classes, image_size)
        self.network.to(memory_format=self.memory_format)
        self._set_normalisation(start.mean, start.std)
        self.register_buffer("loss_weights", None, persistent=False)
        if compile:
            self.network.compile()  # It compiles in place, so the state_dict keeps its keys.

        self.train_counter = ScoreCounter(num_classes, confusion=False)
        self.evaluation_counter = ScoreCounter(num_classes)
        self.scores: dict[str, Scores] = {}
        self.last_epoch = 0
        self._schedule, self._last_lr = Schedule(), lr

    @property
    def optimization(self) -> Optimization:
        """From the present hyperparameters, which Lightning's Tuner may have changed."""
        return Optimization(**{field.name: self.hparams[field.name] for field in fields(Optimization)})

    def keys_in_effect(self) -> dict[str, Any]:
        """For a run's setting. Where these two keys make no difference, they have their former default."""
        config, on_labels = self.hparams, not self.hparams["distil"]
        mixes_both = on_labels and config["class_weights"] is not None and config["label_smoothing"] > 0
        statistics = config["freeze_norm_statistics"]
        is_idle = statistics == "frozen" and not (on_labels and self._frozen_norms)
        return {
            "weighted_smoothing": config["weighted_smoothing"] or not mixes_both,
            "freeze_norm_statistics": False if is_idle else statistics,
        }

    def normalise(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self.memory_format)
        return images if self.normalisation == ([0, 0, 0], [1, 1, 1]) else (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.normalise(images))

    def setup(self, stage: str) -> None:
        data = getattr(self.trainer, "datamodule", None)
        self._is_unlabelled = getattr(data, "dataset", None) == UNLABELLED
        if (
            isinstance(data, ImageData)
            and not self._is_unlabelled
            and data.num_classes != self.hparams["num_classes"]
        ):
            raise InputError(
                f"the data has {data.num_classes} classes and the model {self.hparams['num_classes']}:"
                " build it with Classifier(classes=data.classes, image_size=data.image_size)."
            )
        self._teacher = None  # The network may move to another device, or get new norm layers.
        if (
            self.trainer.strategy.root_device.type == "mps"
        ):  # Its channels-last batch norm has wrong gradients.
            self.memory_format = torch.contiguous_format
            self.network.to(memory_format=self.memory_format)
        if stage == "fit":
            self.prepare_fit(data, self.trainer.callbacks)  # type: ignore[attr-defined]
            keep_activations_in_sync_batchnorm(self.trainer)

    def prepare_fit(self, data: object, callbacks: list[Any]) -> None:
        """Take the start and the class weights from the data, and let no test split choose an epoch."""
        if self._awaits_equal_start:
            if not isinstance(data, ImageData):
                raise InputError(
                    "init_scale needs an ImageData. On other data, call calibrate_init yourself."
                )
            images = self.normalise(data.sample_batch("train", EQUAL_START_IMAGES)[0].to(self.device))
            calibrate_init(self.network, images, scale=self.hparams["init_scale"])
            self._awaits_equal_start = False
        if self.hparams["distil"] and not self.original:
            raise InputError(
                "there is nothing to convert or distil. That takes model.match, and trained weights with"
                " other activations than the run's."
            )
        if self.hparams["class_weights"] is not None:
            self.loss_weights = loss_weights(self.hparams["class_weights"], self.hparams["num_classes"], data)
        for callback in callbacks:
            monitor = str(getattr(callback, "monitor", ""))
            if monitor.startswith("val/") and getattr(data, "val_is_test", False):
                raise InputError(
                    f"{type(callback).__name__} would choose an epoch on the test split, which serves as"
                    " `val` here. Hold out a validation split with --data.val_fraction 0.1."
                )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimization.build(self.network, self._backbone.parameters())

    def on_train_start(self) -> None:
        self._schedule.start(self.trainer, self.optimization, self.configure_optimizers())
        if not (self.global_step or self.trainer.fast_dev_run):  # type: ignore[attr-defined]
            require_backbone_epochs(self.hparams["freeze_epochs"], self.trainer.max_epochs or 0)
        if self.original and not self.global_step:
            batches = (
                self.normalise(images.to(self.device)) for images, _ in self.trainer.train_dataloader or ()
            )
            self.original.convert_on_rank_zero(self.network, batches, self.trainer)
        if self._average:
            self._average.start(self.network, self.global_step)

    def on_train_epoch_start(self) -> None:
        alone = isinstance(self.trainer.strategy, SingleDeviceStrategy)
        self._backbone.set_frozen(self.current_epoch < self.hparams["freeze_epochs"], skip_gradients=alone)
        keep_statistics(self.network, self._frozen_norms, self.hparams["freeze_norm_statistics"] is True)
        if self.hparams["distil"]:
            self.network.eval()  # As in the original, there is no dropout, and batch norm's statistics stay.

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._backbone.drop_gradients_if_frozen()

    def on_train_end(self) -> None:
        self._backbone.set_frozen(False, skip_gradients=False)
        if self._average:
            self._average.stop()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        if self._average:
            self._average.use_trained()
        self.scores.clear()
        self.last_epoch = self.current_epoch
        self._last_lr = self.trainer.optimizers[0].param_groups[0]["lr"]

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, targets = batch
        # A mixed image counts as its larger part.
        labels = targets.argmax(1) if targets.ndim > 1 else targets
        if self.hparams["distil"]:
            return self._distillation_step((images, labels), self.train_counter)
        logits, *auxiliary = (output.float() for output in tree_leaves(self(images)) if output is not None)
        # Divided by the batch size, not by its weights' sum, so that accumulation and DDP change nothing.
        loss_of = partial(
            summed_loss,
            targets=targets,
            weights=None if self.loss_weights is None else self.loss_weights.float(),
            smoothing=self.hparams["label_smoothing"],
            weighted_smoothing=self.hparams["weighted_smoothing"],
        )
        loss_sum = loss_of(logits)
        self.train_counter.update(logits.detach(), labels, loss_sum.detach())
        for output in auxiliary:
            loss_sum = loss_sum + AUXILIARY_WEIGHT * loss_of(output)
        return loss_sum / len(labels)

    def on_train_batch_end(self, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self._schedule.set_next_rate(self.trainer)
        if self._average:
            self._average.update(self.global_step)
        if batch_idx % LOSS_CHECK_INTERVAL == LOSS_CHECK_INTERVAL - 1:
            running = self.train_counter.loss_sum / self.train_counter.seen.sum()
            loss = float(self.trainer.strategy.reduce(running))
            self._require_finite(loss, "training")
            self._show("train/loss", loss)

    def on_train_epoch_end(self) -> None:
        if self._average:
            self._average.use_average()
        if self.train_counter.update_called:
            scores = self.train_counter.take()
            self._require_finite(scores.loss, "training")
            self._log({"lr": self._last_lr, "train/loss": scores.loss, "train/acc": scores.accuracy})

    def on_validation_start(self) -> None:
        if self._average:
            self._average.use_average()

    def validation_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        """Returns the logits, where there are labels to hold them against."""
        images, labels = batch
        if self._is_unlabelled:
            self._distillation_step(batch, self.evaluation_counter)
            return None
        logits = self(images).float()
        self.evaluation_counter.update(logits, labels)
        return logits

    def test_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        return self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._end_evaluation("val")

    def on_test_epoch_end(self) -> None:
        self._end_evaluation("test")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint holds the weights now: loading it must not fetch the ones it started from.
        hparams = checkpoint["hyper_parameters"] | {"pretrained": False, "weights": None}
        checkpoint["hyper_parameters"] = hparams
        about(checkpoint).update(self.origin)
        data = getattr(self.trainer, "datamodule", None)
        describe_model(about(checkpoint), hparams, data if isinstance(data, ImageData) else None)
        if self.hparams["distil"] and self.original:
            about(checkpoint)["original"] = self.original.saved()
        if self._average:
            self._average.save(checkpoint, self.global_step)
        mean, std = self.normalisation
        epochs = self._schedule.epochs(self.global_step)
        about(checkpoint).update(
            {"mean": mean, "std": std, "epoch": self.last_epoch, "schedule_epochs": epochs}
        )

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved, self._awaits_equal_start = about(checkpoint), False
        self.origin = {key: value for key, value in saved.items() if key in ("base_model", "started_from")}
        self._set_normalisation(saved["mean"], saved["std"])
        if "original" in saved and self.hparams["distil"]:
            self.original = self.original or Original.restored(saved["original"], self.hparams)
        if self._average:
            self._average.restore(checkpoint)
        self.last_epoch, self._schedule = saved["epoch"], Schedule(saved.get("schedule_epochs", 0.0))

    def _distillation_step(self, batch: Batch, counter: ScoreCounter) -> Tensor:
        """Without labels, the original's answers are scored against, so accuracy is agreement."""
        images, labels = batch
        if not self.original:
            raise InputError("unlabelled data serves only model.distil, which scores against the original.")
        self._teacher = self._teacher or self.original.teacher_of(self.network)
        loss, logits, answers = self._teacher.loss(self.normalise(images))
        if self._is_unlabelled:
            labels = answers.argmax(1).where(labels != IGNORED_LABEL, labels)
        counter.update(logits.detach().float(), labels, loss.detach() * (labels != IGNORED_LABEL).sum())
        return loss

    def _set_normalisation(self, mean: Any, std: Any) -> None:
        self.normalisation = list(mean), list(std)
        for name, values in ("mean", mean), ("std", std):
            # Lightning's Tuner loads a checkpoint into a model that is already on its device.
            buffer = torch.tensor(values).view(1, -1, 1, 1).to(*placement(self.network))
            self.register_buffer(name, buffer, persistent=False)

    def _end_evaluation(self, split: str) -> None:
        scores = self.evaluation_counter.take()
        if not self.trainer.sanity_checking:
            self._require_finite(scores.loss, "validation" if split == "val" else split)
            self.scores[split] = scores
            self._log(scores.as_metrics(split))

    def _log(self, metrics: dict[str, float]) -> None:
        if self.trainer.state.fn != "fit":
            self.log_dict(metrics)  # Trainer.validate and Trainer.test return these.
            return
        for name, value in metrics.items():
            self.log(name, value, logger=False)  # A callback may monitor it.
            if name in ("train/loss", "val/acc"):
                self._show(name, value)
        log_scalars(self.trainer, metrics, self.last_epoch)

    def _show(self, name: str, value: float) -> None:
        """`self.log(prog_bar=True)` would keep a tensor, and wait for the GPU to read it at every step."""
        self.trainer.progress_bar_metrics[name] = value

    def _require_finite(self, loss: float, split: str) -> None:
        if not math.isfinite(loss):
            raise Diverged(f"the {split} loss became {'NaN' if math.isnan(loss) else 'infinite'}")
