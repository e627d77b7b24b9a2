"""The training loss: cross-entropy, with class weights and label smoothing."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gcu_zoo.errors import InputError
from gcu_zoo.training.datamodule import ImageData


def summed_loss(
    logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float, weighted_smoothing: bool
) -> Tensor:
    """The sum of each image's loss times its own class's weight. `targets` are labels, or mixed classes.

    torch weights each class's share of the smoothing by that class, so a rare class attracts every image.
    """
    if weights is None or not smoothing or weighted_smoothing:
        return cross_entropy(logits, targets, weights, label_smoothing=smoothing, reduction="sum")
    own_weights = (targets * weights).sum(1) if targets.ndim > 1 else weights[targets]
    to_all_classes = -(own_weights * logits.log_softmax(1).mean(1)).sum()
    return torch.lerp(cross_entropy(logits, targets, weights, reduction="sum"), to_all_classes, smoothing)


def loss_weights(choice: Any, num_classes: int, data: object) -> Tensor:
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
