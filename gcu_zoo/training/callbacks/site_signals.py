"""The figures of `inspect --images`, logged during training."""

import warnings

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.signals import with_signals
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.loggers import log_scalars


class SiteSignals(Callback):
    """Log `dead/<site>`, `flat/<site>`, `beyond_turn/<site>` and `rms/<site>`, on fixed training images.

    Args:
        every_n_epochs: Epochs between readings, which start after the first. 0 turns it off.
        images: How many images. A unit counts as dead if none of them wakes it.
    """

    def __init__(self, every_n_epochs: int = 4, images: int = 32) -> None:
        if images < 1 or every_n_epochs < 0:
            raise InputError("site_signals needs at least one image, and epochs of 0 or more.")
        self.every_n_epochs, self.images = every_n_epochs, images
        self._inputs: Tensor | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = getattr(trainer, "datamodule", None)
        if self.every_n_epochs and trainer.is_global_zero and isinstance(data, ImageData):
            self._inputs = data.sample_batch("train", self.images)[0]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._inputs is None or trainer.current_epoch % self.every_n_epochs:
            return
        assert isinstance(pl_module, Classifier)
        images = pl_module.normalise(self._inputs.to(*placement(pl_module)))
        try:
            watched, signals = with_signals(pl_module.network, images[:2])
        except InputError as error:  # A network that can't be traced can still be trained.
            self._inputs = None
            warnings.warn(f"site_signals logs nothing, because {error}", stacklevel=1)
            return
        with torch.no_grad(), private_randomness(images.device):
            watched(images)
        scalars = {
            f"{figure}/{site}": value
            for site, signal in signals.items()
            for figure, value in signal.figures().items()
        }
        log_scalars(trainer, scalars, trainer.current_epoch)
