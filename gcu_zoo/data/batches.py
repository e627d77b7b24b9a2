"""One process's batches of a split, from pixels on the device or streamed through workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from gcu_zoo.data.augment import Augmentation, AutoAugment, Mixing, to_images
from gcu_zoo.errors import InputError
from gcu_zoo.scores import IGNORED_LABEL

Batch = tuple[torch.Tensor, torch.Tensor]
# Gives the uint8 pixels, on the device, of indices cut into batches of the given sizes.
PixelReader = Callable[[np.ndarray, list[int]], Iterator[torch.Tensor]]


@dataclass
class Batches:
    """Evaluation batches: float images in [0, 1] and labels. All ranks together give each sample once."""

    indices: np.ndarray
    labels: np.ndarray
    read: PixelReader
    batch_size: int
    device: torch.device
    rank: int
    world_size: int

    def __len__(self) -> int:
        return len(self._starts())

    def __iter__(self) -> Iterator[Batch]:
        positions, sizes = self._shard()
        indices, labels = self.indices[positions], self.labels[self.indices[positions]]
        if sizes[-1] == 0:  # The other ranks would wait for this one for ever.
            indices, labels = np.append(indices, self.indices[0]), np.append(labels, IGNORED_LABEL)
            sizes[-1] = 1
        for pixels, batch_labels in zip(self.read(indices, sizes), self._split(labels, sizes), strict=True):
            yield to_images(pixels), batch_labels

    def _starts(self) -> range:
        """Where each step begins. The ranks share a step's samples between them."""
        return range(0, len(self.indices), self.batch_size * self.world_size)

    def _shard(self) -> tuple[slice, list[int]]:
        """This rank's positions in the split, and the sizes of its batches."""
        steps = pairwise([*self._starts(), len(self.indices)])
        sizes = [len(range(start + self.rank, stop, self.world_size)) for start, stop in steps]
        return slice(self.rank, None, self.world_size), sizes

    def _split(self, values: np.ndarray | torch.Tensor, sizes: list[int]) -> Iterator[torch.Tensor]:
        on_device = torch.as_tensor(values).contiguous().to(self.device)
        return (on_device[start:stop] for start, stop in pairwise(np.cumsum([0, *sizes]).tolist()))


@dataclass
class TrainingBatches(Batches):
    """Shuffled and augmented by (seed, epoch) alone, so N ranks see the steps that one process would."""

    augmentation: Augmentation | None
    seed_and_epoch: Callable[[], tuple[int, int]]
    auto_augment: AutoAugment | None = None
    mixing: Mixing | None = None  # With it, the labels are class probabilities.

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so the epoch is read at the first batch: Lightning calls iter() ahead of time.
        seed, epoch = self.seed_and_epoch()
        random = np.random.default_rng([seed, epoch])
        # Each part has a generator of its own, so turning one on leaves the others' choices as they were.
        for_seeds, for_mixing = (np.random.default_rng([seed, epoch, part]) for part in (1, 2))
        count = len(self.indices)
        positions, sizes = self._shard_with_partners() if self.mixing else self._shard()
        indices = random.permutation(self.indices)[positions]
        pixels, labels = self.read(indices, sizes), self._split(self.labels[indices], sizes)
        if self.auto_augment:
            seeds = self.auto_augment.draw(count, for_seeds)[positions]
            pixels = map(self.auto_augment, pixels, np.split(seeds, np.cumsum(sizes)))
        if self.augmentation is None:
            images = map(to_images, pixels)
        else:
            choices = self.augmentation.draw(count, random)[positions]
            images = map(self.augmentation, pixels, self._split(choices, sizes))
        if self.mixing:
            choices = self.mixing.draw(count, for_mixing)[positions]
            yield from map(self.mixing, images, labels, self._split(choices, sizes))
        else:
            yield from zip(images, labels, strict=True)

    def _shard_with_partners(self) -> tuple[np.ndarray, list[int]]:
        """Unbroken runs of positions, each with one more, which is the partner of the run's last image.

        An image's partner is the next in the epoch's order, however the steps are cut into batches.
        """
        steps = pairwise([*self._starts(), len(self.indices)])
        runs = [np.array_split(np.arange(*step), self.world_size)[self.rank] for step in steps]
        runs = [np.append(run, (run[-1] + 1) % len(self.indices)) for run in runs]
        return np.concatenate(runs), [len(run) for run in runs]

    def _starts(self) -> range:
        """A last step too small for batch norm on every rank joins the one before it."""
        least = min(2, self.batch_size) * self.world_size
        if len(self.indices) < least:
            raise InputError(
                f"{len(self.indices)} training images are too few for {self.world_size} processes."
            )
        return range(0, len(self.indices) - least + 1, self.batch_size * self.world_size)
