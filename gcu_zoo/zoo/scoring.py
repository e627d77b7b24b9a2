"""Scoring trained weights on their own data again, as a user of `load_pretrained` would."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

from gcu_zoo.data.image_sets import FileImages, ImageSet
from gcu_zoo.data.label_tables import LabelChoice
from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.data.registry import dataset_factory, dataset_name
from gcu_zoo.data.sources import Source, load_source
from gcu_zoo.data.splits import assign_splits
from gcu_zoo.data.wordnet_photos import wordnet_folder, wordnet_photos
from gcu_zoo.errors import InputError
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import input_normalisation, model_name
from gcu_zoo.scores import ScoreCounter
from gcu_zoo.zoo.base_model import BaseModel, resembles
from gcu_zoo.zoo.loading import build_model
from gcu_zoo.zoo.model_card import IMAGENET_CLASSES
from gcu_zoo.zoo.weight_format import Weights

_BATCH_PIXELS = 2**17


def score(weights: Weights, name: object, root: str | None) -> dict[str, Any]:
    """The figures in fp32 on the CPU, on the split that `weights.metrics` came from. `root` has the data.

    A model with ImageNet's classes is scored on any photos of those, beside the original that it came from.
    """
    if ids := timm_models.imagenet_ids(weights.classes):
        if folder := wordnet_folder(root):
            return _beside_original(weights, name, folder, ids)
        if "accuracy" not in weights.metrics or weights.metrics.get("dataset") == IMAGENET_CLASSES:
            raise InputError(
                f"{name} has ImageNet's classes. To score it, give --data.root a folder whose class folders,"
                " or whose files, are named by WordNet id, such as n01440764."
            )
    source, indices = _listed_split(weights, name, root)
    model = build_model(weights, name)
    return _figures(model, model.preprocess, source.images, indices, source.labels, len(weights.classes))[0]


def is_data_for(metrics: Mapping[str, Any], root: str | None) -> bool:
    """Whether `root` holds the kind of data that a shipped model's figures came from."""
    return (metrics.get("dataset") == IMAGENET_CLASSES) == bool(wordnet_folder(root))


def _figures(
    model: nn.Module,
    preprocess: Preprocess,
    images: ImageSet,
    indices: np.ndarray,
    labels: np.ndarray,
    classes: int,
) -> tuple[dict[str, Any], torch.Tensor]:
    """The figures, and the top class of each image."""
    size = max(1, _BATCH_PIXELS // preprocess.image_size**2)
    batches = tqdm(np.split(indices, range(size, len(indices), size)), "Scoring", leave=False, disable=None)
    counter, answers = ScoreCounter(classes, confusion=False), []
    with torch.no_grad():
        for batch in batches:
            logits = model(preprocess.normalise(images.pixels(batch, preprocess.framing)))
            counter.update(logits, torch.from_numpy(labels[batch]))
            answers.append(logits.argmax(1))
    return counter.take().figures, torch.cat(answers)


def _beside_original(weights: Weights, name: object, folder: Path, ids: list[str]) -> dict[str, Any]:
    paths, labels = wordnet_photos(folder, ids)
    images = FileImages(folder, paths)
    photos = images, np.arange(len(paths)), np.array(labels), len(ids)
    model, original = build_model(weights, name), _original(weights, name)
    figures, answers = _figures(model, model.preprocess, *photos)
    if original:
        theirs, their_answers = _figures(original[0], original[1], *photos)
        figures["original_accuracy"] = theirs["accuracy"]
        figures["agreement"] = int((answers == their_answers).sum()) / len(paths)
    fingerprint = hashlib.sha256(images.digest() + repr(labels).encode()).hexdigest()[:16]
    return figures | {
        "dataset": IMAGENET_CLASSES,
        "split": "scoring",
        "samples": len(paths),
        "data_fingerprint": fingerprint,
    }


def _original(weights: Weights, name: object) -> tuple[nn.Module, Preprocess] | None:
    """The timm model that the weights started from, with its own preprocessing."""
    base = weights.base_model or BaseModel.of(weights.model_args["arch"])
    if not base:
        return None
    network, arch = base.network(name), model_name(base.name)
    is_related = weights.base_model or resembles(network.state_dict(), weights.state_dict)
    if not is_related or network.num_classes != len(weights.classes):
        return None
    size, framing = timm_models.pretrained_size(arch), timm_models.pretrained_framing(arch)
    return network, Preprocess(size, *input_normalisation(network), **framing)


def _listed_split(weights: Weights, name: object, root: str | None) -> tuple[Source, np.ndarray]:
    data, listed = weights.recipe.get("data", {}), weights.metrics
    if "dataset" not in data or not {"accuracy", "split", "samples"} <= listed.keys():
        raise InputError(f"{name} lists no figures. Score it with `gcu-zoo test --model.weights`.")
    dataset, seed, split = dataset_name(data["dataset"]), data.get("split_seed", 0), listed["split"]
    choice = LabelChoice.of(data | {"exact_labels": True})  # The classes are checked below.
    source = load_source(dataset, root, seed, choice)
    splits = assign_splits(source.parts, source.labels, data.get("val_fraction"), seed, source.groups)
    indices = splits.get(split, np.empty(0))
    if source.classes != weights.classes:
        raise InputError(f"{root or dataset} has other classes than the data that {name} was trained on.")
    if len(indices) != listed["samples"]:
        raise InputError(
            f"{name} was scored on {listed['samples']:,} {split} images of {dataset},"
            f" and {root or dataset} has {len(indices):,}."
        )
    # A built-in data set has many equal copies, whose files differ.
    is_own = dataset == "folder" or dataset_factory(dataset)
    trained_on = weights.recipe.get("run", {}).get("data_fingerprint") if is_own else None
    if trained_on and trained_on != source.fingerprint(splits):
        raise InputError(f"{root or dataset} has other images than the data that {name} was trained on.")
    return source, indices
