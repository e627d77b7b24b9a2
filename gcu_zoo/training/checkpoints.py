"""Writing checkpoints: whole or not at all, and with all that rebuilds their model."""

from collections.abc import Mapping
from inspect import signature
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.files import FORMAT, replacing
from gcu_zoo.runs.checkpoint import About
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.zoo.weight_format import framing_in


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages its file in the temporary folder, which isn't atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


def describe_model(about: About, arguments: Mapping[str, Any], data: ImageData | None) -> None:
    """Fill in what Classifier's arguments and its data tell."""
    # `fit` has put its whole config there already.
    about.setdefault("config", {"model": arguments, "data": _arguments_of(data) if data else {}})
    about["format"] = FORMAT
    numbers = [str(label) for label in range(arguments["num_classes"])]
    is_labelled = data and data.dataset != UNLABELLED
    about["classes"] = data.classes if data and is_labelled else arguments["classes"] or numbers
    about["image_size"] = data.image_size if data else arguments["image_size"]
    if data:
        about.update(cast(About, framing_in(vars(data.framing))))


def _arguments_of(data: ImageData) -> dict[str, Any]:
    arguments = {name: getattr(data, name) for name in signature(ImageData).parameters}
    return arguments | {"root": data.root and str(Path(data.root).expanduser().absolute())}
