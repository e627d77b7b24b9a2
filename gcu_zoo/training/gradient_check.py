"""Warn, before the first step, of activations whose gradients explode or vanish."""

import warnings

import torch

from gcu_zoo.replace.gradients import explosion_warning, initial_gradients
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.network import UNTOUCHED, activation_choice, create_network

IMAGES = 8


def warn_of_gradients(model: Classifier, data: ImageData) -> None:
    """Compare the first gradients with those of the same network under its own activations."""
    config = model.hparams
    if activation_choice(config) == UNTOUCHED or model.original:  # those weights are yet to be converted
        return
    with torch.random.fork_rng([]):
        untouched = create_network({**config, **UNTOUCHED})
    images, labels = data.sample_batch("train", IMAGES)
    images = model.normalise(images)
    warning = explosion_warning(
        *(initial_gradients(net, images, labels) for net in (model.network, untouched))
    )
    # Trained weights may rightly have small gradients.
    if warning and not ("vanish" in warning and config["weights"]):
        warnings.warn(warning, stacklevel=2)
