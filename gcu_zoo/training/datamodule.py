"""The one DataModule."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from statistics import median_low
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule

from gcu_zoo.data.augment import (
    AutoAugment,
    Mixing,
    augmentation_name,
    auto_augment_name,
    create_augmentation,
    to_images,
)
from gcu_zoo.data.batches import Batch, Batches, TrainingBatches
from gcu_zoo.data.checks import crop_fault, even_sample, range_fault, sides_of
from gcu_zoo.data.framing import Framing, interpolation_name, parse_crop_pct, parse_pixel_range, resize_name
from gcu_zoo.data.label_tables import LabelChoice
from gcu_zoo.data.registry import dataset_defaults, dataset_name
from gcu_zoo.data.sources import Source, load_source
from gcu_zoo.data.splits import assign_splits, spread_over_classes, stratified_order
from gcu_zoo.data.table_search import parse_labels
from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError
from gcu_zoo.hardware import usable_cores

MAX_IMAGE_SIZE = 4096
# A data set whose uint8 pixels fit these budgets is kept on the device. Any other is streamed.
SMALL_IMAGE_SIZE = 64
RESIDENT_BYTES_SMALL_IMAGES = 2**30
RESIDENT_BYTES_LARGE_IMAGES = 2**26


class ImageData(LightningDataModule):
    """Labelled images, as batches of float32 in [0, 1] (channels-last) and int64 labels.

    Args:
        dataset: digits, cifar10, cifar100, imagenette, folder for your own images, a registered name, or
            unlabelled for `model.distil`.
        root: The folder with the images. Without it, CIFAR and Imagenette are downloaded.
        batch_size: Images per step and process.
        image_size: The side of the square that the model sees. By default the data set's own.
        augment: none, shift, shift_flip, crop_flip or resized_crop; true for the data set's usual one.
        val_fraction: The share of each training class to hold out for validation.
        split_seed: Decides which images are held out. The run's seed does not.
        num_workers: Processes that decode images. By default one per core, at most 8.
        resize: How an image becomes square: crop its centre, squash it, or pad it with black.
            By default it is cropped, and long images are refused.
        pixel_range: The values of black and of white in images of more than 8 bits, such as [0, 1023].
        crop_pct: In evaluation, the share of the shorter side that is kept, as in timm. null is all of it.
        interpolation: In evaluation, the filter that resizes: bicubic or bilinear.
        labels: A CSV, TSV, JSON Lines or .xlsx table of labels, or a list of them; or folders, for the
            class folders whatever a table says. By default a table beside the images is used or refused.
        file_column: The table's column with the images' names, or the image's key in a Dataset's dicts.
        label_column: The table's column with the labels, or a list of one-hot columns; or the label's key
            in a Dataset's dicts.
        auto_augment: trivial_augment or rand_augment, from torchvision, ahead of `augment`.
        mixup: Mixup's alpha, such as 0.2. With it or cutmix, training labels are class probabilities.
        cutmix: CutMix's alpha, such as 1. With both, each image gets one of the two.
        split_column: The table's column that says train, val or test; false if it has none.
        group_column: The column, or a Dataset's key, such as a patient's id, whose images stay on one side
            of each split; false if there is none.
        exact_labels: Take every text in the label column as a class, even `Cat` beside `cat`, one
            that looks like several labels, or the 0 and 1 of a single one-hot column.
    """

    def __init__(
        self,
        dataset: str = "digits",
        root: str | None = None,
        batch_size: int = 32,
        image_size: int | None = None,
        augment: bool | str | None = True,
        val_fraction: float | None = None,
        split_seed: int = 0,
        num_workers: int | None = None,
        resize: str | None = None,
        pixel_range: Sequence[float] | float | None = None,
        crop_pct: float | None = None,
        interpolation: str = "bicubic",
        labels: str | Sequence[str] | None = None,
        file_column: str | int | None = None,
        label_column: str | int | Sequence[str | int] | None = None,
        auto_augment: str | None = None,
        mixup: float | None = 0.0,
        cutmix: float | None = 0.0,
        split_column: str | int | bool | None = None,
        group_column: str | int | bool | None = None,
        exact_labels: bool = False,
    ) -> None:
        super().__init__()
        self.dataset, self.root = dataset_name(dataset), root
        self._defaults = dataset_defaults(self.dataset)
        self.augment = augmentation_name(augment, self._defaults.augment)
        self.batch_size = _whole("batch_size", batch_size, 1, 2**20)
        self.split_seed = _whole("split_seed", split_seed, 0, 2**32 - 1)
        self.num_workers = None if num_workers is None else _whole("num_workers", num_workers, 0, 256)
        if image_size is not None:
            self.image_size = _whole("image_size", image_size, 1, MAX_IMAGE_SIZE)
        if val_fraction is not None and not 0 <= val_fraction < 1:
            raise InputError(f"data.val_fraction must be at least 0 and below 1, not {val_fraction}.")
        self.val_fraction = val_fraction
        self.resize, self._is_resize_chosen = resize_name("crop" if resize is None else resize), bool(resize)
        self.crop_pct, self.interpolation = parse_crop_pct(crop_pct), interpolation_name(interpolation)
        self.pixel_range = list(ends) if (ends := parse_pixel_range(pixel_range)) else None
        self.labels = parse_labels(labels, root)
        self.file_column, self.label_column, self.exact_labels = file_column, label_column, exact_labels
        self.split_column, self.group_column = split_column, group_column
        self.auto_augment = auto_augment_name(auto_augment)
        self.mixup, self.cutmix = _alpha("mixup", mixup), _alpha("cutmix", cutmix)
        self._is_framing_checked = False
        self._seed: int | None = None
        self._resident: torch.Tensor | None = None

    @property
    def seed(self) -> int:
        """With the epoch, it decides the order and the augmentation. By default `seed_everything`'s."""
        return int(os.environ.get("PL_GLOBAL_SEED", 0)) if self._seed is None else self._seed

    @seed.setter
    def seed(self, seed: int) -> None:
        self._seed = seed

    @property
    def classes(self) -> list[str]:
        return self._source.classes

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def class_counts(self) -> list[int]:
        """The training images of each class."""
        return np.bincount(self._source.labels[self._splits["train"]], minlength=self.num_classes).tolist()

    @property
    def has_test(self) -> bool:
        return "test" in self._splits

    @property
    def val_is_test(self) -> bool:
        return self._splits["val"] is self._splits.get("test")

    @cached_property
    def image_size(self) -> int:
        """For a folder, its typical image's shorter side, kept within 32 to 224."""
        if self._defaults.image_size:
            return self._defaults.image_size
        sides = []
        for index in even_sample(self._source.images, 15):
            with self._source.images.original(index) as picture:
                sides.append(min(sides_of(picture)))
        return min(224, max(32, median_low(sides)))

    @property
    def framing(self) -> Framing:
        """All that decides which pixels of an image the model sees."""
        pixel_range = parse_pixel_range(self.pixel_range)
        return Framing(self.image_size, self.resize, pixel_range, self.crop_pct, self.interpolation)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the images, labels and splits, the same on any machine and path."""
        return self._source.fingerprint(self._splits)

    @property
    def is_streamed(self) -> bool:
        small = self.image_size <= SMALL_IMAGE_SIZE
        budget = RESIDENT_BYTES_SMALL_IMAGES if small else RESIDENT_BYTES_LARGE_IMAGES
        return len(self._source.images) * self.image_size**2 * 3 > budget

    def image_name(self, index: int) -> str:
        """What to call the image at one of a loader's `indices`. A file is named from the root."""
        return self._source.images.short_name(index)

    def sample_batch(self, split: str, count: int) -> Batch:
        """Up to `count` fixed, unaugmented images spread over the classes, on the CPU."""
        indices = spread_over_classes(self._indices(split), self._source.labels)[:count]
        pixels = self._source.images.pixels(indices, self.framing)
        return to_images(pixels), torch.from_numpy(self._source.labels[indices])

    def check_framing(self, is_new_run: bool = True) -> None:
        """Refuse images that a default would crop by half or turn black. A started run is only warned."""
        images, faults = self._source.images, []
        # Without labels, cropping can't cut off what one depends on.
        if not self._is_resize_chosen and self.dataset != UNLABELLED:
            faults.append((crop_fault(images), is_new_run))
        faults.append((range_fault(images, self.framing.pixel_range), is_new_run and not self.pixel_range))
        for fault, is_refused in faults:
            if fault and is_refused:
                raise InputError(fault)
            if fault:
                warnings.warn(fault, stacklevel=1)
        self._is_framing_checked = True

    def setup(self, stage: str | None = None) -> None:
        if not self._is_framing_checked:
            self.check_framing(is_new_run=stage in ("fit", None))
        if not self.is_streamed:
            self._resident_pixels()
        elif stage in ("fit", None):
            # A bad training image shows in the first epoch, but a held-out one only after it.
            held_out = [indices for split, indices in self._splits.items() if split != "train"]
            self._source.images.check_readable(
                np.unique(np.concatenate(held_out)), self.framing, self._workers
            )

    def train_dataloader(self) -> TrainingBatches:
        mixes = self.mixup or self.cutmix
        return TrainingBatches(
            **self._batch_arguments(self._indices("train"), self.framing.for_training),
            augmentation=create_augmentation(self.augment, self.image_size, self._defaults.may_flip),
            seed_and_epoch=lambda: (self.seed, self.trainer.current_epoch if self.trainer else 0),
            auto_augment=AutoAugment(self.auto_augment) if self.auto_augment else None,
            mixing=Mixing(self.mixup, self.cutmix, self.image_size, self.num_classes) if mixes else None,
        )

    def val_dataloader(self) -> Batches:
        return self._evaluation_batches("val")

    def test_dataloader(self) -> Batches:
        return self._evaluation_batches("test")

    @cached_property
    def _source(self) -> Source:
        choice = LabelChoice.of(vars(self))
        return load_source(self.dataset, self.root, self.split_seed, choice, self._workers)

    @cached_property
    def _splits(self) -> dict[str, np.ndarray]:
        source = self._source
        return assign_splits(source.parts, source.labels, self.val_fraction, self.split_seed, source.groups)

    @property
    def _device(self) -> torch.device:
        return self.trainer.strategy.root_device if self.trainer else torch.device("cpu")

    @property
    def _workers(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        return min(8, usable_cores() // (self.trainer.num_devices if self.trainer else 1))

    def _indices(self, split: str) -> np.ndarray:
        if split not in self._splits:
            name = self.root or self.dataset
            raise InputError(f"{name} has no {split} split. `gcu-zoo validate` scores its val split.")
        return self._splits[split]

    def _evaluation_batches(self, split: str) -> Batches:
        return Batches(**self._batch_arguments(self._evaluation_order(split), self.framing))

    def _evaluation_order(self, split: str) -> np.ndarray:
        """A limit takes the first batches, so under one they are a fixed sample of all the classes."""
        indices = self._indices(split)
        if not self.trainer:
            return indices
        limit = self.trainer.limit_val_batches if split == "val" else self.trainer.limit_test_batches
        step = self.batch_size * self.trainer.world_size
        # With no limit the order stays, since another one would change the last digits of the loss.
        is_limited = limit < 1 if isinstance(limit, float) else limit * step < len(indices)
        return stratified_order(indices, self._source.labels, self.split_seed) if is_limited else indices

    def _batch_arguments(self, indices: np.ndarray, framing: Framing) -> dict[str, Any]:
        return {
            "indices": indices,
            "labels": self._source.labels,
            "read": partial(self._read, framing),
            "batch_size": self.batch_size,
            "device": self._device,
            "rank": self.trainer.global_rank if self.trainer else 0,
            "world_size": self.trainer.world_size if self.trainer else 1,
        }

    def _resident_pixels(self) -> torch.Tensor:
        if self._resident is None:
            pixels = self._source.images.all_pixels(self.framing.for_training, self._workers)
            self._resident = torch.from_numpy(pixels)
        self._resident = self._resident.to(self._device)
        return self._resident

    def _read(self, framing: Framing, indices: np.ndarray, sizes: list[int]) -> Iterator[torch.Tensor]:
        device = self._device
        if self.is_streamed or framing != framing.for_training:
            batches = np.split(indices, np.cumsum(sizes[:-1], dtype=int))
            streamed = self._source.images.stream(batches, framing, self._workers, device.type == "cuda")
            return (pixels.to(device, non_blocking=device.type == "cuda") for pixels in streamed)
        resident = self._resident_pixels()
        return (
            resident.index_select(0, batch) for batch in torch.tensor(indices, device=device).split(sizes)
        )


def _alpha(key: str, value: float | None) -> float:
    if not 0 <= (value or 0) < math.inf:
        raise InputError(f"data.{key} must be 0 or more, not {value}.")
    return float(value or 0)


def _whole(key: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value <= most
        or value % 1
    ):
        raise InputError(f"data.{key} must be a whole number from {least} to {most}, not {value!r}.")
    return int(value)
