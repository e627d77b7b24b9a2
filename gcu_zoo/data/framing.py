"""All that decides which pixels a model sees of an image: the square's side, how it is filled, the range."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from PIL import Image

from gcu_zoo.data.decoding import PixelRange, square_pixels
from gcu_zoo.errors import InputError, unknown_name

RESIZES = ("crop", "squash", "pad")
INTERPOLATIONS = ("bicubic", "bilinear")
_MAX_ASPECT = 32


@dataclass(frozen=True)
class Framing:
    """The fields after `size` are the `data.*` keys. Their defaults are what a stored model means by none."""

    size: int
    resize: str = "crop"
    pixel_range: PixelRange | None = None
    crop_pct: float | None = None
    interpolation: str = "bicubic"

    def __post_init__(self) -> None:
        """Check the values, and give each its one spelling."""
        vars(self).update(
            resize=resize_name(self.resize),
            pixel_range=parse_pixel_range(self.pixel_range),
            crop_pct=parse_crop_pct(self.crop_pct),
            interpolation=interpolation_name(self.interpolation),
        )

    @property
    def for_training(self) -> "Framing":
        """Only evaluation follows a pretrained model's crop and interpolation."""
        return Framing(self.size, self.resize, self.pixel_range)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """What the model sees of an RGB image: uint8, (size, size, 3)."""
        resampling = Image.Resampling[self.interpolation.upper()]
        if self.crop_pct is None or self.resize == "pad":
            return square_pixels(image, self.size, self.resize, resampling)
        # timm's steps and its rounding, so that both give the same pixels.
        side = max(1, math.floor(self.size / self.crop_pct))
        width = height = side
        if self.resize == "crop":
            longest = _MAX_ASPECT * min(image.size)  # Enlarged whole, a thin strip could fill the memory.
            image = _centre(image, min(image.width, longest), min(image.height, longest))
            width, height = (int(side * length / min(image.size)) for length in image.size)
        return np.array(_centre(image.resize((width, height), resampling), self.size, self.size))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    """Black where the image is too small."""
    spare = image.width - width, image.height - height
    left, top = (round(pixels / 2) if pixels > 0 else int(pixels / 2) for pixels in spare)
    return image.crop((left, top, left + width, top + height))


def interpolation_name(interpolation: object) -> str:
    if (key := str(interpolation).strip().lower()) not in INTERPOLATIONS:
        raise unknown_name("data.interpolation", interpolation, INTERPOLATIONS)
    return key


def parse_crop_pct(value: Any) -> float | None:
    if value is None:
        return None
    # A few of timm's are above 1, which leaves a border.
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0.25 <= value <= 2:
        raise InputError(f"data.crop_pct must be a number from 0.25 to 2, such as 0.875, not {value!r}.")
    return float(value)


def resize_name(resize: object) -> str:
    if (key := str(resize).strip().lower()) not in RESIZES:
        raise unknown_name("data.resize", resize, RESIZES)
    return key


def parse_pixel_range(value: Any) -> PixelRange | None:
    """From `[low, high]`, or from `high` alone. Whole numbers become ints, so that it has one spelling."""
    if value is None:
        return None
    ends = list(value) if isinstance(value, list | tuple) else [0, value]
    are_numbers = all(isinstance(end, Real) and not isinstance(end, bool) for end in ends)
    if len(ends) != 2 or not are_numbers or not 0 < ends[1] - ends[0] < math.inf:
        raise InputError(
            f"data.pixel_range takes the values of black and of white, such as [0, 1023], not {value!r}."
        )
    low, high = (float(end) if end % 1 else int(end) for end in ends)
    return low, high
