"""One item of a user's Dataset, in whichever usual form it comes, as a picture and a label."""

import io
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from gcu_zoo.data.decoding import Picture, opened_image, readable_formats
from gcu_zoo.data.label_tables import NO_COLUMN, LabelChoice, is_group_name, is_label_name
from gcu_zoo.errors import InputError

Label = int | str | None
_IMAGE_KEYS = ("image", "img", "pixel_values")
_CHANNELS = (1, 3, 4)


def item_keys(item: Any, choice: LabelChoice, label_key: str | None) -> tuple[Any, Any, Any]:
    """Where items like this one hold the image, the label and the group. The last two may be None."""
    keys = list(item) if isinstance(item, Mapping) else []
    group = choice.group_column or next((k for k in keys if is_group_name(str(k)) and k != label_key), None)
    if group not in (*keys, None, NO_COLUMN):
        raise InputError(f"data.group_column is {group!r}, so it must be a dict with that key.")
    if isinstance(item, tuple | list):
        return 0, 1 if len(item) > 1 else None, None
    if not isinstance(item, Mapping):
        raise InputError(f"an item must be an (image, label) pair or a dict, not a {type(item).__name__}.")
    usual = [key for key in keys if str(key).lower() in _IMAGE_KEYS]
    pictures = usual or [key for key in keys if _is_picture(item[key])] or keys
    image = _one_key("data.file_column", choice.file_column or None, pictures, item)
    others = [key for key in keys if key not in (image, group)]
    if not others or (label_key and label_key not in item):
        return image, None, None
    labels = [key for key in others if is_label_name(str(key))] or others
    return image, _one_key("data.label_column", label_key, labels, item), group if group in keys else None


def as_label(value: Any) -> Label:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic) and value.reshape(-1).shape[0] == 1:
        value = value.item()
    if value is None or isinstance(value, str):
        return value or None
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise InputError(f"a label must be one whole number or a name, not {str(value)[:60]}.")


@contextmanager
def as_picture(image: Any) -> Iterator[Picture]:
    if isinstance(image, Mapping):  # Hugging Face stores an image so until it is decoded.
        image = image.get("bytes") or image.get("path")
    if isinstance(image, str | os.PathLike):
        with opened_image(os.fspath(image)) as opened:
            yield opened
    elif isinstance(image, bytes):
        with Image.open(io.BytesIO(image), formats=readable_formats()) as opened:
            yield opened
    else:
        yield image if isinstance(image, Image.Image) else _as_array(image)


def _as_array(image: Any) -> Picture:
    is_tensor = isinstance(image, torch.Tensor)
    if is_tensor:
        image = (image.float() if image.dtype == torch.bfloat16 else image).numpy(force=True)
    values = np.asarray(image)
    if values.ndim == 3 and values.shape[0] in _CHANNELS and (is_tensor or values.shape[2] not in _CHANNELS):
        values = values.transpose(1, 2, 0)
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or channels not in _CHANNELS or values.dtype.kind not in "buif":
        raise InputError(
            "an image must be a PIL image, a path, or an array or a tensor with 1, 3 or 4 channels,"
            f" not {values.dtype} of shape {values.shape}."
        )
    return values.reshape(values.shape[:2]) if channels == 1 else values


def _is_picture(value: Any) -> bool:
    is_stored = isinstance(value, bytes) or (isinstance(value, Mapping) and "bytes" in value)
    return is_stored or isinstance(value, Image.Image) or getattr(value, "ndim", 0) >= 2


def _one_key(config_key: str, given: str | None, likely: Sequence[Any], item: Mapping[Any, Any]) -> Any:
    if given is None and len(likely) == 1:
        return likely[0]
    if given is None:
        what = "image" if config_key == "data.file_column" else "label"
        listed = ", ".join(map(repr, likely))
        raise InputError(f"several keys could hold the {what}: {listed}. Set {config_key} to one.")
    if given not in item:
        raise InputError(f"{config_key} is {given!r}, but the keys are {', '.join(map(repr, item))}.")
    return given
