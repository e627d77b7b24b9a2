"""Framing that would train without an error, on images that have lost what tells their classes apart."""

import math

import numpy as np

from gcu_zoo.data.decoding import Picture, PixelRange, deep_values, full_range
from gcu_zoo.data.image_sets import ImageSet

_SAMPLE_SIZE = 32
_LONG_ASPECT = 2  # A 16:9 photo loses its margins, but an image this long loses half of itself.
_MANY = 0.25
_LITTLE_OF_RANGE = 0.25


def even_sample(images: ImageSet, count: int) -> list[int]:
    return np.unique(np.linspace(0, len(images) - 1, count).astype(int)).tolist()


def sides_of(picture: Picture) -> tuple[int, ...]:
    return picture.shape[:2] if isinstance(picture, np.ndarray) else picture.size


def crop_fault(images: ImageSet) -> str | None:
    """A sentence on it, if the centre crop drops half or more of many images in a sample."""
    aspects = {}
    for index in even_sample(images, _SAMPLE_SIZE):
        with images.original(index) as picture:
            aspects[index] = max(sides_of(picture)) / min(sides_of(picture))
    long = [index for index, aspect in aspects.items() if aspect >= _LONG_ASPECT]
    if len(long) < _MANY * len(aspects):
        return None
    return (
        f"the centre crop drops {1 - 1 / aspects[long[0]]:.0%} of {images.name(long[0])}, and half or more"
        f" of {len(long)} of {len(aspects)} sampled images. Set data.resize to pad or squash to keep all,"
        " or to crop if the centre is enough."
    )


def range_fault(images: ImageSet, pixel_range: PixelRange | None) -> str | None:
    """A sentence on it, if a sample's values use little of the range that is given or assumed."""
    ends, assumed = [], None
    for index in even_sample(images, _SAMPLE_SIZE):
        with images.original(index) as picture:
            if (values := deep_values(picture)) is not None:
                ends += [float(values.min()), float(values.max())]
                assumed = full_range(values)
    if not assumed:
        return "data.pixel_range has no effect on images of 8 bits, as these are." if pixel_range else None
    least, most, (low, high) = min(ends), max(ends), pixel_range or assumed
    used = max(0, min(most, high) - max(least, low)) / (high - low)
    if used > _LITTLE_OF_RANGE or not math.isfinite(most - least):
        return None
    # A sample's largest value is seldom the sensor's, which the next power of two usually is.
    top = 2 ** int(most).bit_length() - 1 if most >= 1 and most.is_integer() else most
    example = [0, top] if least >= 0 and most - least > _LITTLE_OF_RANGE * top else [least, most]
    return (
        f"the sampled images' values, {least:g} to {most:g}, use only {used:.1%} of the"
        f" range {low:g} to {high:g}, so they lose their contrast. Set data.pixel_range to their range, such"
        f" as [{example[0]:g}, {example[1]:g}]."
    )
