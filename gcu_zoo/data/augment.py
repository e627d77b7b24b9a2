"""Augmentation of a whole uint8 batch at once, on its device."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gcu_zoo.errors import unknown_name

AUGMENTATIONS = ("none", "shift", "shift_flip", "crop_flip", "resized_crop")
_AUTO_AUGMENTS = {"trivial_augment": "TrivialAugmentWide", "rand_augment": "RandAugment"}


def to_images(pixels: Tensor) -> Tensor:
    """uint8 (B, H, W, 3) -> float32 (B, 3, H, W) in [0, 1], channels-last."""
    return pixels.float().div_(255).permute(0, 3, 1, 2)


class Augmentation(ABC):
    """Random choices are drawn for a whole epoch at once, which leaves a batch only a few kernels."""

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """The choices for `count` images, a row each."""

    @abstractmethod
    def __call__(self, pixels: Tensor, choices: Tensor) -> Tensor:
        """As `to_images`, with each image changed by its row of choices."""


class Shift(Augmentation):
    """Whole-pixel shifts of up to `reach`, and flips. `border` is a mode of numpy's `pad`."""

    def __init__(self, size: int, reach: int, border: Literal["edge", "reflect"], flip: bool) -> None:
        # For each shift, where each row comes from; and the same for each byte within a row.
        self.rows = torch.from_numpy(np.pad(np.arange(size), reach, border)).unfold(0, size, 1).contiguous()
        columns = torch.cat([self.rows, self.rows.flip(1)]) if flip else self.rows
        self.bytes = (columns[:, :, None] * 3 + torch.arange(3)).flatten(1)

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        return torch.from_numpy(random.integers([len(self.rows), len(self.bytes)], size=(count, 2)))

    def __call__(self, pixels: Tensor, choices: Tensor) -> Tensor:
        count, size, device = len(pixels), pixels.shape[1], pixels.device
        self.rows, self.bytes = self.rows.to(device), self.bytes.to(device)
        vertical, horizontal = choices.unbind(1)
        # Whole rows first, then bytes within them: a quarter of the time of one indexing by pixel.
        rows = (
            self.rows.index_select(0, vertical) + torch.arange(0, count * size, size, device=device)[:, None]
        )
        moved = pixels.view(count * size, -1).index_select(0, rows.view(-1)).view(count, size, -1)
        within_rows = self.bytes.index_select(0, horizontal)[:, None].expand_as(moved)
        return to_images(moved.gather(2, within_rows).view_as(pixels))


class ResizedCrop(Augmentation):
    """A random box of 35% to 100% of the area, with sides from 3:4 to 4:3, stretched to the full size."""

    def __init__(self, flip: bool) -> None:
        self.flip = flip

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        area = random.uniform(0.35, 1, (count, 1))
        aspect = np.exp(random.uniform(-1, 1, (count, 1)) * math.log(4 / 3))
        sides = np.sqrt(area * np.hstack([aspect, 1 / aspect])).clip(max=1)
        affine = np.zeros((count, 2, 3), np.float32)
        affine[:, :, 2] = random.uniform(-1, 1, (count, 2)) * (1 - sides)
        affine[:, 0, 0] = sides[:, 0] * (random.choice([-1, 1], count) if self.flip else 1)
        affine[:, 1, 1] = sides[:, 1]
        return torch.from_numpy(affine)

    def __call__(self, pixels: Tensor, choices: Tensor) -> Tensor:
        images = to_images(pixels)
        grid = functional.affine_grid(choices, list(images.shape), align_corners=False)
        # This does what the "border" padding mode would, which older torch lacks on Apple's GPUs.
        edge = 1 - 1 / pixels.shape[1]
        crops = functional.grid_sample(images, grid.clamp_(-edge, edge), align_corners=False)
        return crops.contiguous(memory_format=torch.channels_last).clamp_(0, 1)


def augmentation_name(augment: bool | str | None, usual: str) -> str:
    key = str(augment).strip().lower().replace("-", "_")
    key = {"true": usual, "false": "none"}.get(key, key)
    if key not in AUGMENTATIONS:
        raise unknown_name("data.augment", augment, [*AUGMENTATIONS, "true", "false"])
    return key


def create_augmentation(name: str, size: int, may_flip: bool) -> Augmentation | None:
    if name == "none":
        return None
    if name == "resized_crop":
        return ResizedCrop(may_flip)
    if name == "crop_flip":
        return Shift(size, size // 8, "reflect", may_flip)
    return Shift(size, size // 10, "edge", may_flip and name == "shift_flip")


def auto_augment_name(name: str | None) -> str | None:
    """The one spelling of a name such as RandAugment, rand-augment or rand."""
    letters = "".join(filter(str.isalpha, str(name).lower())).removesuffix("wide").removesuffix("augment")
    if letters == "none":
        return None
    if f"{letters}_augment" not in _AUTO_AUGMENTS:
        raise unknown_name("data.auto_augment", name, [*_AUTO_AUGMENTS, "none"])
    return f"{letters}_augment"


class AutoAugment:
    """torchvision's TrivialAugment or RandAugment, made repeatable by a seed for each image."""

    def __init__(self, name: str) -> None:
        from torchvision.transforms import v2  # It is slow to import.

        self._transform = getattr(v2, _AUTO_AUGMENTS[name])()

    def draw(self, count: int, random: np.random.Generator) -> np.ndarray:
        """A seed for each of `count` images."""
        return random.integers(2**32, size=count)

    def __call__(self, pixels: Tensor, seeds: np.ndarray) -> Tensor:
        """uint8 (B, H, W, 3), in and out."""
        changed = []
        # torchvision draws from the global generator, whose state dropout needs back.
        with torch.random.fork_rng([]):
            for image, seed in zip(pixels.permute(0, 3, 1, 2).contiguous(), seeds.tolist(), strict=True):
                torch.default_generator.manual_seed(seed)
                changed.append(self._transform(image))
        return torch.stack(changed).permute(0, 2, 3, 1).contiguous()


@dataclass(frozen=True)
class Mixing:
    """Mixup (Zhang et al., 2018) and CutMix (Yun et al., 2019): each image is mixed with the one after it.

    `mixup` and `cutmix` are the alphas of Beta distributions. With both, an image gets one of the two.
    """

    mixup: float
    cutmix: float
    size: int
    num_classes: int

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """A row for each image: its partner's share, then the pasted box's top, left and side, or zeros."""
        is_cut = random.random(count) < (0.5 if self.mixup and self.cutmix else bool(self.cutmix))
        alphas = np.where(is_cut, self.cutmix, self.mixup)
        shares = random.beta(alphas, alphas)
        sides = np.round(self.size * np.sqrt(shares)) * is_cut
        corners = np.floor(random.random((2, count)) * (self.size - sides + 1))
        shares = np.where(is_cut, (sides / self.size) ** 2, shares)
        return torch.from_numpy(np.stack([shares, *corners, sides], 1)).float()

    def __call__(self, images: Tensor, labels: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
        """Mixed images and class probabilities. The last image given serves only as a partner."""
        shares, tops, lefts, sides = choices[:-1, :, None].unbind(1)
        pixel_shares = (shares * (sides == 0))[:, :, None]
        if self.cutmix:
            places = torch.arange(self.size, device=images.device)
            rows, columns = ((places >= start) & (places < start + sides) for start in (tops, lefts))
            pixel_shares = pixel_shares + (rows[:, :, None] & columns[:, None, :])
        mixed = images[:-1].lerp(images[1:], pixel_shares[:, None])
        classes = (labels[:, None] == torch.arange(self.num_classes, device=labels.device)).float()
        return mixed.contiguous(memory_format=torch.channels_last), classes[:-1].lerp(classes[1:], shares)
