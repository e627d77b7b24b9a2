"""A data set that a user registered: calling its factory, and reading its Datasets as one set of images."""

import hashlib
import re
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter, signature
from itertools import accumulate
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from gcu_zoo.data.dataset_classes import class_names, have_one_numbering, item_origins
from gcu_zoo.data.dataset_items import Label, as_label, as_picture, item_keys
from gcu_zoo.data.decoding import Picture
from gcu_zoo.data.image_sets import DECODER, ImageSet, pixel_hash
from gcu_zoo.data.label_tables import LabelChoice
from gcu_zoo.data.split_names import SPLITS, split_named
from gcu_zoo.data.workers import in_chunks, workers_are_forked
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path
from gcu_zoo.process_state import private_randomness

_ASKED_AS = {"train": ["train"], "val": ["val", "validation", "valid"], "test": ["test"]}
_NO_SPLIT = "no_such_split"
# These are shown even if their text mentions a split.
_REAL_ERRORS = OSError, NameError, AttributeError, TypeError, KeyError
_ITEMS_READ_TWICE = 8


@dataclass
class _Split:
    """One Dataset, with the hash and the label of each item once it has been read through."""

    name: str
    title: str
    dataset: Any
    image_key: Any = None
    label_key: Any = None
    group_key: str | None = None
    hashes: list[bytes] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    groups: list[Label] = field(default_factory=list)

    @contextmanager
    def item(self, index: int, seed: int = 0) -> Iterator[Any]:
        """An item that is the same at every reading, even through a random transform."""
        with _errors_from(f"item {index} of {self.title}"):
            with private_randomness(seed=2 * index + seed):
                item = self.dataset[index]
            yield item

    def read(self, indices: np.ndarray, seed: int = 0) -> list[tuple[bytes, Label, Label]]:
        """The hash, the label and the group of each of these items."""
        found = []
        for index in indices.tolist():
            with self.item(index, seed) as item, as_picture(item[self.image_key]) as picture:
                group = as_label(item[self.group_key]) if self.group_key else None
                found.append((pixel_hash(picture), as_label(item[self.label_key]), group))
        return found


class DatasetImages(ImageSet):
    def __init__(self, subject: str, splits: list[_Split]) -> None:
        self.subject, self.splits = subject, splits
        self.starts = [0, *accumulate(len(split.hashes) for split in splits)]
        self.hashes = b"".join(digest for split in splits for digest in split.hashes)
        self.group_names = [[] if g is None else [str(g)] for split in splits for g in split.groups]
        self.stamp = hashlib.sha256(DECODER.encode() + self.hashes).hexdigest()[:24]

    def __len__(self) -> int:
        return self.starts[-1]

    @contextmanager
    def original(self, index: int) -> Iterator[Picture]:
        split, position = self._place(index)
        with split.item(position) as item, as_picture(item[split.image_key]) as picture:
            yield picture

    def digest(self) -> bytes:
        return hashlib.sha256(self.hashes).digest()

    def content_keys(self, workers: int) -> np.ndarray:
        return np.frombuffer(self.hashes, np.uint64)[::4]

    def name(self, index: int) -> str:
        split, position = self._place(index)
        return f"item {position} of {split.title}"

    def usable_workers(self, workers: int) -> int:
        return _if_forked(workers)

    def _place(self, index: int) -> tuple[_Split, int]:
        at = bisect_right(self.starts, index) - 1
        return self.splits[at], int(index) - self.starts[at]


def read_datasets(
    name: str, factory: Callable[..., Any], root: str | None, choice: LabelChoice, seed: int, workers: int
) -> tuple[list[str], DatasetImages, np.ndarray, dict[str, np.ndarray]]:
    """The classes, the images, their labels and each split's indices. It reads every item once."""
    if len(choice.label_columns) > 1:
        raise InputError(f"for {name}, data.label_column takes one key, not a list.")
    splits: list[_Split] = []
    for split_name, dataset in _datasets(name, factory, root, seed).items():
        split = _Split(split_name, f"the {split_name} split of {name}", dataset)
        if _read_through(split, choice, splits, workers):
            splits.append(split)
    splits = _without_repeats(splits)
    classes, labels = _classes_and_labels(splits)
    images = DatasetImages(f"{name} {root} {seed} {choice.file_column}", splits)
    parts = {split.name: np.arange(*images.starts[at : at + 2]) for at, split in enumerate(splits)}
    return classes, images, labels, parts


def _datasets(name: str, factory: Callable[..., Any], root: str | None, seed: int) -> dict[str, Any]:
    """What the factory gives, by split. It is seeded alike for each, so that a random split holds."""
    parameters = signature(factory).parameters
    if root is not None and "root" not in parameters:
        raise InputError(f"data.root is set, but the factory of {name} has no parameter named root.")
    given = {} if root is None else {"root": str(user_path(root).absolute())}
    if root is None and "root" in parameters and parameters["root"].default is Parameter.empty:
        raise InputError(f"the factory of {name} needs data.root.")
    required = [key for key, p in parameters.items() if p.default is p.empty and key != "root"]
    split_key = next(iter([key for key in ("split", "train") if key in parameters] or required), None)

    def call(split: str) -> Any:
        with private_randomness(seed=seed):
            if split_key is None or parameters[split_key].kind is Parameter.VAR_KEYWORD:
                return factory(**given)
            if parameters[split_key].kind in (Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL):
                return factory(split, **given)
            # Many of torchvision's classes take `train`, True or False, in place of a split's name.
            return factory(**{split_key: split == "train" if split_key == "train" else split}, **given)

    with _errors_from(f"the factory of {name}"):
        first = call("train")
    if isinstance(first, Mapping):
        return _by_split(name, first)
    if first is None:
        raise InputError(f"the factory of {name} returned None for the train split.")
    found = {"train": first}
    for split in ("val", "test") if split_key else ():
        for spelling in _ASKED_AS[split]:
            try:
                if (dataset := call(spelling)) is not None:
                    found[split] = dataset
                    break
            except Exception as error:
                if not _says_it_lacks(call, spelling, error):
                    raise InputError(
                        f"the factory of {name}, asked for {spelling!r}: {type(error).__name__}: {error}."
                        " If it has no such split, let it return None."
                    ) from error
    return found


def _says_it_lacks(call: Callable[[str], Any], split: str, error: Exception) -> bool:
    """Whether an error says only that there is no such split: in those words, or as for a made-up name."""
    says_so = re.search(rf"\bno (such|{split}\w*) (split|set)\b", str(error).replace("'", ""), re.IGNORECASE)
    if says_so or error.args == (split,) or isinstance(error, NotImplementedError):
        return True
    try:
        call(_NO_SPLIT)
    except Exception as usual:
        text = str(usual)
        if type(usual) is not type(error) or text.replace(_NO_SPLIT, split) != str(error):
            return False
        # A factory that treats every name but train alike would give a real error for both.
        is_about_names = not isinstance(error, _REAL_ERRORS) and re.search("split|train", text, re.IGNORECASE)
        return bool(_NO_SPLIT in text or not text or is_about_names or isinstance(error, UnboundLocalError))
    return False


def _by_split(name: str, datasets: Mapping[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, dataset in datasets.items():
        if (split := split_named(str(key))) and split not in found:
            found[split] = dataset
        else:
            warnings.warn(f"the {str(key)!r} split of {name} is left out.", stacklevel=1)
    if found.get("train") is None:
        raise InputError(f"the factory of {name} gives no train split, only {[*map(str, datasets)]}.")
    return {split: found[split] for split in SPLITS if found.get(split) is not None}


def _read_through(split: _Split, choice: LabelChoice, earlier: list[_Split], workers: int) -> bool:
    """Fill in the split. Returns whether it is of use, which a held-out one without labels is not."""
    dataset = split.dataset
    if isinstance(dataset, IterableDataset | str) or not all(
        hasattr(dataset, a) for a in ("__len__", "__getitem__")
    ):
        raise InputError(
            f"{split.title} is a {type(dataset).__name__}, not a Dataset with a length and indices."
        )
    if len(dataset):
        with split.item(0) as item:
            label_key = earlier[0].label_key if earlier else next(iter(choice.label_columns), None)
            split.image_key, split.label_key, split.group_key = item_keys(item, choice, label_key)
            if split.label_key is None and not earlier:
                keys = f", and its keys are {', '.join(map(repr, item))}" if isinstance(item, Mapping) else ""
                raise InputError(f"it has no label{f' under {label_key!r}' if label_key else ''}{keys}.")
    if split.label_key is not None:
        _check_randomness(split)
        indices = np.arange(len(dataset))
        for _, found in in_chunks(split.read, indices, 128, _if_forked(workers), "Reading"):
            for digest, label, group in found:
                split.hashes.append(digest)
                split.labels.append(label)
                split.groups.append(group)
    # Hugging Face's test splits have -1 for a label that is kept secret.
    if earlier and set(split.labels) <= {None, -1} and (-1 not in earlier[0].labels or not split.labels):
        warnings.warn(f"{split.title} has no labels, so it is left out.", stacklevel=1)
        return False
    if not split.labels:
        raise InputError(f"{split.title} is empty.")
    return True


def _check_randomness(split: _Split) -> None:
    read = partial(split.read, np.arange(min(_ITEMS_READ_TWICE, len(split.dataset))))
    advice = "Leave random transforms out of the Dataset, and choose data.augment."
    if (first := read()) != read():
        raise InputError(f"{split.title} gives other items each time, so no run could resume. {advice}")
    if first != read(seed=1):
        warnings.warn(
            f"{split.title} has a random transform, which is drawn only once. {advice}", stacklevel=1
        )


def _without_repeats(splits: list[_Split]) -> list[_Split]:
    """`MNIST(train=split == "train")` gives its test split for val too, and so has no val split."""
    kept = {split.name: split for split in splits}
    content = {split.name: (split.hashes, split.labels) for split in splits}
    if content.get("val") in (content["train"], content.get("test")):
        kept.pop("val", None)
    if content.get("test") == content["train"]:
        test = kept.pop("test")
        count = f"all {len(test.hashes):,} images"
        warnings.warn(f"{count} of {test.title} are those of train, so it is left out.", stacklevel=1)
    return list(kept.values())


def _classes_and_labels(splits: list[_Split]) -> tuple[list[str], np.ndarray]:
    """Classes are matched by name wherever the Datasets, or those inside them, number them differently."""
    if have_one_numbering([split.dataset for split in splits], splits[0].label_key):
        return _numbered(splits)
    fault = "the Datasets number their classes differently"
    advice = "Let each Dataset give its classes' names as the labels."
    origins = [item_origins(split.dataset, split.label_key, split.labels) for split in splits]
    are_unchanged = all(origin.is_unchanged for its in origins for origin in its if origin)
    for split, its in zip(splits, origins, strict=True):
        if any(not o and isinstance(label, int) for o, label in zip(its, split.labels, strict=True)):
            raise InputError(f"{fault}, and {split.title} doesn't show which class is which. {advice}")
        if are_unchanged:
            split.labels = [o.name if o else label for o, label in zip(its, split.labels, strict=True)]
    classes, labels = _numbered(splits)
    first: dict[str, int] = {}
    for origin, label in zip((origin for its in origins for origin in its), labels.tolist(), strict=True):
        if origin and first.setdefault(origin.name, label) != label:
            both = f"{classes[first[origin.name]]} and {classes[label]}"
            raise InputError(f"{fault}, so that images of {origin.name!r} have the labels {both}. {advice}")
    return classes, labels


def _numbered(splits: list[_Split]) -> tuple[list[str], np.ndarray]:
    train = splits[0]
    classes = class_names(train.dataset, train.label_key)
    is_named = classes is not None
    if classes is None:
        present = {label for label in train.labels if label is not None}
        classes = list(
            dict.fromkeys(map(str, sorted(present, key=lambda label: (isinstance(label, str), label))))
        )
    if len(classes) < 2:
        raise InputError(f"{train.title} has the classes {classes}, and training needs 2 or more.")
    numbers, labels = {name: number for number, name in enumerate(classes)}, []
    for split in splits:
        names = dict(enumerate(class_names(split.dataset, split.label_key) or classes)) if is_named else {}
        for index, label in enumerate(split.labels):
            name = names.get(label) if is_named and isinstance(label, int) else str(label)
            if label is None:
                raise InputError(f"item {index} of {split.title}: it has no label.")
            if name not in numbers:
                fault = f"its label, {name or label!r}, is no training class"
                raise InputError(f"item {index} of {split.title}: {fault}.")
            labels.append(numbers[name])
    return classes, np.array(labels, np.int64)


def _if_forked(workers: int) -> int:
    """A worker that isn't forked would need the Dataset pickled, and couldn't import the user's file."""
    return workers if workers_are_forked() else 0


@contextmanager
def _errors_from(origin: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The user's code can raise anything.
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{origin}: {kind}{error}") from error
