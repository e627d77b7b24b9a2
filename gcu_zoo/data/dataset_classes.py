"""The class names behind a Dataset's numbers. Each ImageFolder numbers its own classes from 0."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from gcu_zoo.data.dataset_items import Label


class Origin(NamedTuple):
    """An item's class, in the innermost Dataset that it comes from."""

    name: str
    is_unchanged: bool  # If true, the item's label is still that Dataset's number for it.


def class_names(dataset: Any, label_key: Any) -> list[str] | None:
    """The names that Hugging Face or torchvision keep for the labels that a Dataset gives."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return None if getattr(dataset, "target_transform", None) else _own_names(dataset, label_key)


def have_one_numbering(datasets: list[Any], label_key: Any) -> bool:
    """Whether a number means the same class in all of these Datasets, and in all that they hold."""

    def numbered(dataset: Any) -> set[tuple[int, str]]:
        names = _own_names(dataset, label_key)
        return set(enumerate(names)) if names else set().union(*map(numbered, _held_by(dataset)))

    pairs = set().union(*map(numbered, datasets))
    return len(pairs) == len(dict(pairs)) == len({name for _, name in pairs})


def item_origins(dataset: Any, label_key: Any, labels: Sequence[Label]) -> list[Origin | None]:
    """Of each item, or None where no Dataset names its class."""

    def trace(dataset: Any, items: dict[int, int], is_wrapped: bool) -> dict[int, Origin]:
        """`items` has each item's index in this Dataset, by its place in the outermost one."""
        if isinstance(dataset, Subset):
            inner = {place: int(dataset.indices[index]) for place, index in items.items()}
            return trace(dataset.dataset, inner, is_wrapped)
        found: dict[int, Origin] = {}
        if isinstance(dataset, ConcatDataset):
            for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
                start = end - len(part)  # type: ignore[arg-type]
                inner = {place: index - start for place, index in items.items() if start <= index < end}
                found |= trace(part, inner, is_wrapped)
            return found
        names = _own_names(dataset, label_key)
        if names is None:  # This is a user's wrapper, such as one that adds a transform.
            held = _held_by(dataset)
            is_wrapper = len(held) == 1 and hasattr(held[0], "__len__") and len(held[0]) == len(dataset)
            return trace(held[0], items, True) if is_wrapper else {}
        may_change = is_wrapped or getattr(dataset, "target_transform", None)
        numbers = getattr(dataset, "targets", None) if may_change else None
        for place, index in items.items():
            number = labels[place] if numbers is None else int(numbers[index])
            if isinstance(number, int) and 0 <= number < len(names):
                is_unchanged = number == labels[place] and not (may_change and numbers is None)
                found[place] = Origin(names[number], is_unchanged)
        return found

    origins = trace(dataset, {place: place for place in range(len(labels))}, False)
    return [origins.get(place) for place in range(len(labels))]


def _held_by(dataset: Any) -> list[Any]:
    values = [v if isinstance(v, list | tuple) else [v] for v in getattr(dataset, "__dict__", {}).values()]
    return [value for its_values in values for value in its_values if isinstance(value, Dataset)]


def _own_names(dataset: Any, label_key: Any) -> list[str] | None:
    features = getattr(dataset, "features", None)
    if isinstance(features, Mapping):
        names = getattr(features.get(label_key), "names", None)
    else:
        names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple | np.ndarray):
        return None
    # ImageNet's classes have synonyms.
    names = [str(name[0] if isinstance(name, tuple) else name) for name in names]
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
