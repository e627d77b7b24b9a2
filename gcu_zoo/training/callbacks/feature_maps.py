"""Pictures of the feature maps during training: the paper's Figures 10–12."""

import re
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import tree_leaves
from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.feature_maps import capture_feature_maps, draw_feature_maps
from gcu_zoo.replace.trace import TraceError
from gcu_zoo.runs.folder import FEATURES_FOLDER
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.loggers import log_picture


class FeatureMaps(Callback):
    """A Lightning callback that logs the maps after the activation, as `features/<layer>`.

    The images are fixed validation images. On a network without maps it warns once, and draws nothing.

    Args:
        layers: How many evenly spaced layers, or a list of site names, globs and indices.
        images: How many validation images.
        channels: How many channels of each layer.
        every_n_epochs: Epochs between pictures; the last epoch always has them. 0 turns it off.
    """

    def __init__(
        self,
        layers: int | list[Any] = 3,
        images: int = 2,
        channels: int = 8,
        every_n_epochs: int = 5,
    ) -> None:
        if (
            min(images, channels, layers if isinstance(layers, int) else len(layers)) < 1
            or every_n_epochs < 0
        ):
            raise InputError(
                "feature maps need at least one layer, image and channel, and epochs of 0 or more."
            )
        self.layers, self.images, self.channels, self.every_n_epochs = (
            layers,
            images,
            channels,
            every_n_epochs,
        )
        self._inputs: Tensor | None = None
        self._drawn_step = -1
        self._gave_up = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._folder = Path(trainer.log_dir or ".") / FEATURES_FOLDER

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        if self.every_n_epochs and trainer.is_global_zero and isinstance(data, ImageData):
            self._inputs = data.sample_batch("val", self.images)[0]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if not (trainer.enable_validation and any(trainer.num_val_batches)):
            self._keep_images(trainer, batch)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._keep_images(trainer, batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.every_n_epochs and (trainer.current_epoch + 1) % self.every_n_epochs == 0:
            self._draw(trainer, pl_module, trainer.current_epoch)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._draw(trainer, pl_module, trainer.current_epoch - 1)

    def capture(self, pl_module: LightningModule, images: Tensor) -> dict[str, Tensor]:
        images = images.to(*placement(pl_module))
        if isinstance(pl_module, Classifier):
            return capture_feature_maps(pl_module.network, pl_module.normalise(images), self.layers)
        return capture_feature_maps(_network_of(pl_module), images, self.layers)

    def _keep_images(self, trainer: Trainer, batch: Any) -> None:
        if self.every_n_epochs and trainer.is_global_zero and self._inputs is None and not self._gave_up:
            if (images := _images_in(batch)) is None:
                self._give_up("the batches hold no N×C×H×W tensor.")
            else:
                self._inputs = images[: self.images].detach().clone()

    def _give_up(self, why: str) -> None:
        self._inputs, self._gave_up = None, True
        warnings.warn(f"FeatureMaps draws nothing, because {why}", stacklevel=1)

    def _draw(self, trainer: Trainer, pl_module: LightningModule, epoch: int) -> None:
        if self._inputs is None or self._drawn_step == trainer.global_step:
            return
        self._drawn_step = trainer.global_step
        try:
            captured = self.capture(pl_module, self._inputs)
        except TraceError as error:
            return self._give_up(error.summary)
        if not captured:
            return self._give_up("no activation module of this network gives maps.")
        for layer, maps in captured.items():
            picture = draw_feature_maps(self._inputs, maps[:, : self.channels], f"{layer}, epoch {epoch}")
            file_name = re.sub(r"[^\w.-]", "_", f"{layer}_epoch{epoch:03}.png")
            log_picture(trainer, f"features/{layer}", picture, self._folder / file_name)


def _network_of(pl_module: LightningModule) -> nn.Module:
    if type(pl_module).forward is not LightningModule.forward:
        return pl_module
    networks = [child for child in pl_module.children() if any(True for _ in child.parameters())]
    if len(networks) != 1:
        raise TraceError(f"{type(pl_module).__name__} has no forward(images).")
    return networks[0]


def _images_in(batch: Any) -> Tensor | None:
    return next((part for part in tree_leaves(batch) if isinstance(part, Tensor) and part.ndim == 4), None)
