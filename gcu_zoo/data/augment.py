"""Augmentation of a whole uint8 batch at once, on its device."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch.nn import functional

from gcu_zoo.errors import unknown_name

AUGMENTATIONS = ("none", "shift", "shift_flip", "crop_flip", "resized_crop")


def to_images(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 (B, H, W, 3) -> float32 (B, 3, H, W) in [0, 1], channels-last."""
    return pixels.float().div_(255).permute(0, 3, 1, 2)


class Augmentation(ABC):
    """Random choices are drawn for a whole epoch at once, which leaves a batch only a few kernels."""

    @abstractmethod
    def draw(self, count: int, random: np.random.Generator) -> torch.Tensor:
        """The choices for `count` images, a row each."""

    @abstractmethod
    def __call__(self, pixels: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """As `to_images`, with each image changed by its row of choices."""


class Shift(Augmentation):
    """Whole-pixel shifts of up to `reach`, and flips, as one gather. `border` is a mode of numpy's `pad`."""

    def __init__(self, size: int, reach: int, border: str, flip: bool) -> None:
        padded = np.pad(np.arange(size), reach, border)  # type: ignore[call-overload]
        lines = torch.from_numpy(padded).unfold(
            0, size, 1
        )  # for each shift, where each row or column is from
        self.shifts, self.flip = len(lines), flip
        self.lines = torch.cat([lines, lines.flip(1)])

    def draw(self, count: int, random: np.random.Generator) -> torch.Tensor:
        return torch.from_numpy(
            random.integers([self.shifts, self.shifts * (1 + self.flip)], size=(count, 2))
        )

    def __call__(self, pixels: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        self.lines = self.lines.to(pixels.device)
        rows, columns = self.lines[choices].unbind(1)
        which = torch.arange(len(pixels), device=pixels.device)
        return to_images(pixels[which[:, None, None], rows[:, :, None], columns[:, None, :]])


class ResizedCrop(Augmentation):
    """A random box of 35% to 100% of the area, with sides from 3:4 to 4:3, stretched to the full size."""

    def __init__(self, flip: bool) -> None:
        self.flip = flip

    def draw(self, count: int, random: np.random.Generator) -> torch.Tensor:
        area = random.uniform(0.35, 1, (count, 1))
        aspect = np.exp(random.uniform(-1, 1, (count, 1)) * math.log(4 / 3))
        sides = np.sqrt(area * np.hstack([aspect, 1 / aspect])).clip(max=1)
        affine = np.zeros((count, 2, 3), np.float32)
        affine[:, :, 2] = random.uniform(-1, 1, (count, 2)) * (1 - sides)
        affine[:, 0, 0] = sides[:, 0] * (random.choice([-1, 1], count) if self.flip else 1)
        affine[:, 1, 1] = sides[:, 1]
        return torch.from_numpy(affine)

    def __call__(self, pixels: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        images = to_images(pixels)
        grid = functional.affine_grid(choices, list(images.shape), align_corners=False)
        crops = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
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
