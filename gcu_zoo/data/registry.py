"""The data sets by name: the built-in ones, and those that users register."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.errors import InputError, unknown_name


@dataclass(frozen=True)
class DatasetDefaults:
    image_size: int | None
    augment: str
    num_classes: int | None = None
    may_flip: bool = True
    torchvision_folders: tuple[str, ...] = ()


_OWN_IMAGES = DatasetDefaults(None, "shift")  # A mirror image may be of another class.
_BUILT_IN = {
    "digits": DatasetDefaults(32, "shift", 10, may_flip=False),
    "cifar10": DatasetDefaults(32, "shift_flip", 10, torchvision_folders=("cifar-10-batches-py",)),
    "cifar100": DatasetDefaults(32, "shift_flip", 100, torchvision_folders=("cifar-100-python",)),
    "imagenette": DatasetDefaults(
        224, "shift_flip", 10, torchvision_folders=("imagenette2", "imagenette2-320")
    ),
    "folder": _OWN_IMAGES,
    UNLABELLED: _OWN_IMAGES,
}
_FACTORIES: dict[str, Callable[..., Any]] = {}


def register_dataset(name: str, factory: Callable[..., Any]) -> None:
    """Add a data set, for `data.dataset`.

    Args:
        name: What to call it. Letter case, `-` and `_` don't count.
        factory: Gives its torch Datasets. `factory(split)` is called with "train", "val" and "test", and
            returns None for a split that it lacks, or raises as it does for an unknown name. Or it returns
            all the splits, as a mapping. One that has a parameter named `root` is given `data.root`. An item
            is an `(image, label)` pair, or a dict as Hugging Face's are; an image is a PIL image, an array,
            a tensor or a path.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
        raise InputError(f"data set name {name!r} may have only letters, digits, '_', '.' and '-'.")
    if _known_name(name):
        raise InputError(f"the data set name {name!r} is taken.")
    if not callable(factory):
        raise InputError(f"data set {name!r} needs a function that takes a split and returns its Dataset.")
    _FACTORIES[name.lower()] = factory


def dataset_factory(name: str) -> Callable[..., Any] | None:
    """What a user registered under a name. None for any other name."""
    return _FACTORIES.get(_known_name(name) or "")


def dataset_name(name: str) -> str:
    """The one spelling of a data set's name."""
    if known := _known_name(name):
        return known
    error = unknown_name("data.dataset", name, [*_BUILT_IN, *_FACTORIES])
    raise InputError(f"{error} One that you register needs --import.")


def dataset_defaults(name: str) -> DatasetDefaults:
    return _BUILT_IN.get(name, _OWN_IMAGES)


def _known_name(name: str) -> str | None:
    def plain(text: str) -> str:
        return re.sub("[-_]", "", str(text).strip().lower())

    return next((known for known in [*_BUILT_IN, *_FACTORIES] if plain(known) == plain(name)), None)
