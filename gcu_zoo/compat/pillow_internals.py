"""What Pillow has no call for. These rest on how its image files load themselves."""

import re
import sys
from typing import Any

import numpy as np
from PIL import Image

# Pillow keeps the high byte of 16-bit colour. Told the opposite byte order, it keeps the low one.
_OPPOSITE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def load_without_mapping(image: Any) -> None:
    """Pillow maps an uncompressed file into memory if it knows its name, which scrambles a turned TIFF."""
    if not (name := getattr(image, "filename", None)) or image.format != "TIFF":
        image.load()
        return
    image.filename = ""
    try:
        image.load()
    finally:
        image.filename = name


def has_16_bit_colour(image: Image.Image) -> bool:
    """Only an image that is yet to be loaded can tell."""
    tiles = getattr(image, "tile", None)
    return bool(tiles and re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", str(_arguments(tiles[0])[0])))


def read_16_bit_colour(image: Any) -> np.ndarray:
    """uint16 (height, width, 3), of an image that `has_16_bit_colour`. It leaves the image unloaded."""
    raw_mode = _arguments(image.tile[0])[0]
    high = _decoded_as(image, raw_mode)[..., :3]
    if raw_mode.startswith("LA"):  # Its four bytes begin with the two of the grey.
        low = _decoded_as(image, "RGBA")[..., 1:2]
    else:
        low = _decoded_as(image, raw_mode[:-1] + _OPPOSITE_ORDER[raw_mode[-1]])[..., :3]
    return high.astype(np.uint16) << 8 | low


def _decoded_as(image: Any, raw_mode: str) -> np.ndarray:
    second: Any = Image.open(image.fp, formats=[image.format])
    second.seek(image.tell())
    for index, tile in enumerate(second.tile):
        fields = (*tile[:3], raw_mode if isinstance(tile[3], str) else (raw_mode, *tile[3][1:]))
        second.tile[index] = fields if type(tile) is tuple else type(tile)(*fields)
    return np.asarray(second)


def _arguments(tile: Any) -> tuple[Any, ...]:
    return tile[3] if isinstance(tile[3], tuple) and tile[3] else (tile[3],)
