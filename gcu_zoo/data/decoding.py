"""From an image file to 8-bit RGB, the same way for training and prediction."""

import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from gcu_zoo.errors import InputError

MAX_PIXELS = 150_000_000
READABLE_SUFFIXES = frozenset(
    {"jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "bmp", "gif", "tif", "tiff", "webp", "avif", "jp2"}
    | {"ppm", "pgm", "pbm", "pnm", "tga"}
)
UNREADABLE_SUFFIXES = frozenset(
    {"heic", "heif", "hif", "jxl", "svg", "eps", "psd", "pcx", "exr", "dcm", "fits"}
    | {"dng", "cr2", "cr3", "nef", "arw", "raf", "orf", "rw2"}
)
# Named, because some of Pillow's other plug-ins start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "JPEG2000", "PPM", "TGA")
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def suffix_of(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


def unsupported_format(path: str | Path) -> InputError:
    return InputError(
        f"can't read image {path}: convert {suffix_of(str(path)).upper()} files to JPEG or PNG."
    )


def read_image(path: str | Path) -> Image.Image:
    """The file's picture, upright and in RGB. Any failure is an InputError with the path."""
    too_large = InputError(f"image {path} is past the limit of {MAX_PIXELS:,} pixels.")
    try:
        # Pillow warns of damaged metadata, and of sizes below our own limit.
        # Given a name and not a file, it maps a TIFF into memory, and scrambles a rotated one.
        with (
            warnings.catch_warnings(action="ignore"),
            Path(path).open("rb") as file,
            Image.open(file, formats=_FORMATS) as image,
        ):
            if image.width * image.height <= MAX_PIXELS:
                return to_rgb(image)
    except Image.DecompressionBombError:
        pass
    except UnidentifiedImageError:
        if suffix_of(str(path)) in UNREADABLE_SUFFIXES:
            raise unsupported_format(path) from None
        raise InputError(f"can't read image {path}: it is damaged, or not an image.") from None
    except Exception as error:  # a damaged file can raise nearly anything inside a decoder
        raise InputError(f"can't read image {path}: {getattr(error, 'strerror', None) or error}") from error
    raise too_large


def to_rgb(image: Image.Image) -> Image.Image:
    """A copy in RGB. Pillow's `convert` alone clips 16-bit images, and ignores alpha and orientation."""
    image.load()  # turns a TIFF, and drops its tag
    turn = None
    with suppress(Exception):  # damaged metadata, on which ImageOps.exif_transpose fails too
        turn = _TURNS[image.getexif()[ExifTags.Base.Orientation]]
    image = image.copy() if turn is None else image.transpose(turn)
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}  # no second turn
    if image.mode.startswith(("I", "F")):
        values, top = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise InputError(f"its pixel values lie outside 0 to {top}, so their scale is unknown.")
        image = Image.fromarray((values >> 8 if top > 1 else np.rint(values * 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def square_pixels(image: Image.Image, size: int) -> np.ndarray:
    """The largest centred square of an RGB image, resized: uint8, (size, size, 3)."""
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    if image.size != (size, size):
        box = (left, top, left + side, top + side)
        image = image.resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    return np.array(image)
