"""A published model's figures, in words."""

from collections.abc import Mapping
from typing import Any

IMAGENET_CLASSES = "imagenet_classes"
"""The `dataset` of figures from any photos of ImageNet's classes, which need not be its validation set."""


def accuracy_text(metrics: Mapping[str, Any]) -> str:
    """An accuracy is never shown without the original's, where there is one."""
    text = f"{metrics['accuracy']:.2%}"
    if "original_accuracy" in metrics:
        text += f" (the original {metrics['original_accuracy']:.2%}, agreement {metrics['agreement']:.2%})"
    return text


def summary(metrics: Mapping[str, Any]) -> str:
    if metrics["dataset"] == IMAGENET_CLASSES:
        parts = [f"{accuracy_text(metrics)} top-1 on {metrics['samples']:,} scoring photos"]
    else:
        parts = [f"{accuracy_text(metrics)} {metrics['split']} accuracy on {metrics['dataset']}"]
    for key in ("parameters", "epochs"):
        if key in metrics:
            parts.append(f"{metrics[key]:,} {key.removesuffix('s') if metrics[key] == 1 else key}")
    return ", ".join(parts)
