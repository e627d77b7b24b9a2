"""Where a data set's images and labels come from."""

import hashlib
import json
import sys
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock

from gcu_zoo.data.cache import cache_folder
from gcu_zoo.data.folders import has_images
from gcu_zoo.data.image_sets import ArrayImages, FileImages, ImageSet
from gcu_zoo.data.label_tables import LabelChoice
from gcu_zoo.data.layout import read_layout
from gcu_zoo.data.registry import dataset_defaults, dataset_factory
from gcu_zoo.data.split_names import UNSPLIT
from gcu_zoo.data.splits import hold_out, joined_groups, without_seen
from gcu_zoo.data.table_search import table_path
from gcu_zoo.data.unlabelled import UNLABELLED, unlabelled_images
from gcu_zoo.data.user_datasets import read_datasets
from gcu_zoo.errors import InputError

HELD_OUT_FRACTION = 0.2
_USERS_OWN = "folder", UNLABELLED
_UNLABELLED_FRACTION, _MOST_UNLABELLED_HELD_OUT = 0.05, 1000


@dataclass(frozen=True)
class Source:
    """All of a data set's images. `parts` has the indices of `train`, and of `val` and `test` if any."""

    classes: list[str]
    images: ImageSet
    labels: np.ndarray
    parts: dict[str, np.ndarray]
    # Images with one number stay on one side of a split. A benchmark has none, so that its splits are fixed.
    groups: np.ndarray | None = None

    def fingerprint(self, splits: dict[str, np.ndarray]) -> str:
        digest = hashlib.sha256(self.images.digest() + json.dumps(self.classes).encode())
        for name, values in [("labels", self.labels), *sorted(splits.items())]:
            digest.update(name.encode() + values.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def load_source(
    dataset: str, root: str | Path | None, split_seed: int, choice: LabelChoice, workers: int = 0
) -> Source:
    if factory := dataset_factory(dataset):
        if choice.tables or choice.from_folders or choice.split_column:
            key = "split_column" if choice.split_column else "labels"
            raise InputError(f"{dataset} has its own labels and splits, so data.{key} can't be set.")
        given = None if root is None else str(root)
        classes, items, labels, parts = read_datasets(dataset, factory, given, choice, split_seed, workers)
        parts = {UNSPLIT: parts["train"]} if list(parts) == ["train"] else parts
        return _kept_apart(Source(classes, items, labels, parts), items.group_names, split_seed, workers)
    if dataset != "folder" and (choice.asks_for_table or choice.named_columns):
        raise InputError(f"{dataset} takes no table of labels. For your own, set data.dataset to folder.")
    if root is None and choice.tables:
        root = table_path(choice.tables[0], None).parent
    if dataset == "digits":
        if root is not None:
            raise InputError(
                f"digits has no data.root. For the images in {root}, set data.dataset to folder."
            )
        return _digits()
    if root is None:
        if dataset in _USERS_OWN:
            raise InputError(f"data.dataset {dataset} needs data.root, the folder with your images.")
        return _from_torchvision(dataset, cache_folder() / "downloads", workers)
    folder = Path(root).expanduser().absolute()
    if not folder.is_dir():
        hint = "" if dataset in _USERS_OWN else f" To download {dataset}, create it or leave data.root unset."
        raise InputError(f"data.root {folder} is not a folder.{hint}")
    if dataset == UNLABELLED:
        return _unlabelled(folder, split_seed, workers)
    if dataset == "folder":
        return _kept_apart(*_read_folder(folder, choice), split_seed, workers)
    if dataset.startswith("cifar") and folder.name in dataset_defaults(dataset).torchvision_folders:
        return _from_torchvision(dataset, folder.parent, workers)
    downloaded = any((folder / name).is_dir() for name in dataset_defaults(dataset).torchvision_folders)
    has_splits = any(path.name.lower() in ("train", "val", "test") for path in folder.iterdir())
    if has_splits or (not downloaded and has_images(folder)):
        return _benchmark_folder(dataset, folder, split_seed, workers)
    return _from_torchvision(dataset, folder, workers)


def _digits() -> Source:
    from sklearn.datasets import load_digits

    digits = load_digits()
    grey = np.rint(digits.images * 255 / 16).astype(np.uint8)
    labels = digits.target.astype(np.int64)
    train, test = hold_out(np.arange(len(labels)), labels, HELD_OUT_FRACTION, seed=0)
    images = ArrayImages(np.repeat(grey[..., None], 3, axis=-1))
    return Source([str(digit) for digit in range(10)], images, labels, {"train": train, "test": test})


def _unlabelled(root: Path, split_seed: int, workers: int) -> Source:
    """One class. Few images are held out, since a distillation needs no more to watch its progress by."""
    images = FileImages(root, unlabelled_images(root))
    labels, groups = np.zeros(len(images), np.int64), joined_groups(images.content_keys(workers), [])
    fraction = min(_UNLABELLED_FRACTION, _MOST_UNLABELLED_HELD_OUT / len(images))
    train, val = hold_out(np.arange(len(images)), labels, fraction, split_seed, groups)
    return Source([UNLABELLED], images, labels, {"train": train, "val": val}, groups)


def _read_folder(root: Path, choice: LabelChoice) -> tuple[Source, list[list[str]]]:
    """The images in the splits that the folder has, and the names of each one's groups."""
    layout = read_layout(root, choice)
    paths, classes = [entry.path for entry in layout.entries], layout.classes
    number_of = {name: number for number, name in enumerate(classes)}
    labels = np.array([number_of[entry.label] for entry in layout.entries], np.int64)
    splits = [UNSPLIT] * len(paths) if layout.is_unsplit else [entry.split for entry in layout.entries]
    parts = {str(split): np.flatnonzero(np.array(splits) == split) for split in dict.fromkeys(splits)}
    return Source(classes, FileImages(root, paths), labels, parts), [layout.groups.get(p, []) for p in paths]


def _kept_apart(
    source: Source, group_names: Sequence[Iterable[str]], split_seed: int, workers: int
) -> Source:
    """With no copy of an image, and no group, in two splits. Of unsplit images, a fifth is held out."""
    groups = joined_groups(source.images.content_keys(workers), group_names)
    if UNSPLIT in source.parts:
        train, test = hold_out(source.parts[UNSPLIT], source.labels, HELD_OUT_FRACTION, split_seed, groups)
        parts = {"train": train, "test": test}
    else:
        parts = without_seen(source.parts, groups, source.images.name, any(group_names))
    return replace(source, parts=parts, groups=groups)


def _benchmark_folder(dataset: str, root: Path, split_seed: int, workers: int) -> Source:
    """Its official splits stay whole, so that scores compare with the published ones."""
    source, _ = _read_folder(root, LabelChoice(from_folders=True))
    splits, found, expected = list(source.parts), len(source.classes), dataset_defaults(dataset).num_classes
    advice = "For other images, set data.dataset to folder."
    if splits == ["train"] or (splits == [UNSPLIT] and found != expected):
        raise InputError(f"{root} lacks the train/ and test/ (or val/) folders of {dataset}. {advice}")
    if found != expected:
        warnings.warn(f"{root} has {found} classes, but {dataset} has {expected}. {advice}", stacklevel=1)
    if splits == [UNSPLIT]:
        warnings.warn(f"{root} has no splits: a fifth stands in for {dataset}'s test split.", stacklevel=1)
        return _kept_apart(source, [], split_seed, workers)
    if "test" not in splits:  # Imagenette's official test split is named val.
        source.parts["test"] = source.parts.pop("val")
    return source


def _from_torchvision(dataset: str, root: Path, workers: int) -> Source:
    from torchvision.datasets import CIFAR10, CIFAR100, Imagenette

    folders = [root / name for name in dataset_defaults(dataset).torchvision_folders]
    if dataset == "imagenette":
        if not any(folder.is_dir() for folder in folders):
            with _downloading(dataset, root):
                if not folders[-1].is_dir():  # Another process may have held the lock.
                    # torchvision takes a half-unpacked folder for a whole one, so unpack elsewhere.
                    with tempfile.TemporaryDirectory(dir=root, prefix=".") as staging:
                        Imagenette(staging, size="320px", download=True)
                        (Path(staging) / folders[-1].name).rename(folders[-1])
        return _benchmark_folder(dataset, next(folder for folder in folders if folder.is_dir()), 0, workers)

    cifar = CIFAR10 if dataset == "cifar10" else CIFAR100
    train = None
    with suppress(RuntimeError):  # The files may be absent, or not the official ones.
        train = cifar(root)
    if train is None:
        with _downloading(dataset, root):
            train = cifar(root, download=True)
    test = cifar(root, train=False)
    classes = sorted(train.classes)
    labels = np.array([classes.index(name) for name in train.classes], np.int64)[train.targets + test.targets]
    parts = {"train": np.arange(len(train)), "test": np.arange(len(train), len(labels))}
    return Source(classes, ArrayImages(np.concatenate([train.data, test.data])), labels, parts)


@contextmanager
def _downloading(dataset: str, root: Path) -> Iterator[None]:
    print(f"Downloading {dataset} to {root}", file=sys.stderr)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f".{dataset}.lock"):
            yield
    except (OSError, RuntimeError, HTTPException) as error:
        advice = "If you have it as class folders, set data.root."
        raise InputError(f"can't download {dataset} to {root}: {error}. {advice}") from error
