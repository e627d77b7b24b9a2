"""Which images are trained on, watched and scored. Copies of an image, and groups, stay on one side."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gcu_zoo.errors import InputError

_NO_GROUPS = "If the groups needn't stay together, set data.group_column to false."


def joined_groups(content_keys: np.ndarray, names: Sequence[Iterable[str]]) -> np.ndarray:
    """A number for each image, shared by all that are linked to it by equal content or a group's name."""
    _, first_copy, copy_of = np.unique(content_keys, return_index=True, return_inverse=True)
    first: dict[str, int] = {}
    links = [(index, first.setdefault(name, index)) for index, its in enumerate(names) for name in its]
    if not links:
        return first_copy[copy_of]
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = np.array([*links, *enumerate(first_copy[copy_of])]).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(copy_of),) * 2)
    return connected_components(graph, directed=False)[1]


def hold_out(
    indices: np.ndarray, labels: np.ndarray, fraction: float, seed: int, groups: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Split indices into (kept, held out), taking `fraction` of each class but never its last image.

    Where that would cut a group, whole groups are taken, which comes only near to the fraction.
    """
    # RandomState, because its stream is frozen: the split must outlive upgrades of numpy.
    shuffled = np.random.RandomState(seed).permutation(indices)
    counts = np.bincount(labels[indices])
    shares = counts * fraction
    taken = np.floor(shares + 1e-9).astype(int)
    can_give = np.flatnonzero(taken < counts - 1)
    by_remainder = can_give[np.argsort((taken - shares)[can_give], kind="stable")]
    taken[by_remainder[: max(1, round(len(indices) * fraction)) - taken.sum()]] += 1
    is_held = _rank_in_class(labels[shuffled]) < np.minimum(taken, counts - 1)[labels[shuffled]]
    if not is_held.any():
        raise InputError("no image can be held out for evaluation: each class has only one.")
    if groups is not None and np.isin(groups[shuffled[is_held]], groups[shuffled[~is_held]]).any():
        is_held = np.isin(groups[shuffled], _whole_groups(groups[indices], labels[indices], taken, seed))
    return np.sort(shuffled[~is_held]), np.sort(shuffled[is_held])


def _whole_groups(groups: np.ndarray, labels: np.ndarray, wanted: np.ndarray, seed: int) -> list[int]:
    """In random order, each group that brings the classes nearer to their `wanted` numbers of images."""
    members: dict[int, Counter[int]] = {}
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        members.setdefault(group, Counter())[label] += 1
    sizes, held, chosen = np.bincount(labels), np.zeros_like(wanted), []
    for group in np.random.RandomState(seed).permutation(list(members)).tolist():
        counts = members[group].items()
        is_nearer = sum(count * (2 * (wanted[label] - held[label]) - count) for label, count in counts) > 0
        adds_class = any(wanted[label] and not held[label] for label, _ in counts)
        if (is_nearer or adds_class) and all(held[label] + count < sizes[label] for label, count in counts):
            chosen.append(group)
            for label, count in counts:
                held[label] += count
    if not chosen:
        raise InputError(
            "no image can be held out for evaluation: those of each class are copies of one image, or are of"
            f" one group. {_NO_GROUPS}"
        )
    return chosen


def without_seen(
    parts: dict[str, np.ndarray], groups: np.ndarray, name: Callable[[int], str], has_groups: bool
) -> dict[str, np.ndarray]:
    """The user's splits, without the held-out images that share a group with an earlier split's."""
    kept = {"train": parts["train"]}
    if "val" in parts and "test" in parts and np.isin(groups[parts["test"]], groups[parts["val"]]).all():
        warnings.warn("all test images are in val too, so the test split serves as val.", stacklevel=1)
        parts = {split: indices for split, indices in parts.items() if split != "val"}
    for split in (split for split in ("val", "test") if split in parts):
        held_out, seen = parts[split], np.concatenate([*kept.values()])
        is_seen = np.isin(groups[held_out], groups[seen])
        if is_seen.any():
            kind = "copies of, or in a group with," if has_groups else "copies of"
            count = f"{is_seen.sum():,} of the {len(held_out):,}"
            found = f"{count} {split} images are {kind} {' or '.join(kept)} images"
            later = held_out[is_seen][0]
            example = f"{name(later)} goes with {name(seen[groups[seen] == groups[later]][0])}"
            advice = f" {_NO_GROUPS}" if has_groups else ""
            if is_seen.all():
                raise InputError(f"{found}, so none is left to score: {example}.{advice}")
            warnings.warn(f"{found}, and are left out of the score: {example}.{advice}", stacklevel=1)
        kept[split] = held_out[~is_seen]
    return kept


def assign_splits(
    parts: dict[str, np.ndarray],
    labels: np.ndarray,
    val_fraction: float | None,
    seed: int,
    groups: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """`train`, `val` and maybe `test`, from a source's parts. `val` may be the very array that `test` is."""
    splits = dict(parts)
    if val_fraction:
        if "val" in parts and "test" in parts:
            warnings.warn("data.val_fraction is set, so the data's own val split is left out.", stacklevel=1)
        elif "val" in parts:
            splits["test"] = parts["val"]
        splits["train"], splits["val"] = hold_out(parts["train"], labels, val_fraction, seed, groups)
    elif "val" not in parts:
        if "test" not in parts:
            raise InputError(
                "data.root has train/ but neither val/ nor test/. Add one, set data.val_fraction,"
                " or point data.root at train/ itself to have a fifth held out."
            )
        splits["val"] = parts["test"]
    return splits


def spread_over_classes(indices: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The indices with the classes taking turns, so that any first few are a fair sample."""
    return indices[np.lexsort((labels[indices], _rank_in_class(labels[indices])))]


def stratified_order(indices: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """The indices shuffled so that any first part has each class in about its share of the whole."""
    random = np.random.RandomState(seed)
    shuffled = random.permutation(indices)
    classes = labels[shuffled]
    counts = np.bincount(classes)
    # A class's images stand at even steps along the order, from a random point within its first step.
    places = (_rank_in_class(classes) + random.random_sample(len(counts))[classes]) / counts[classes]
    return shuffled[np.argsort(places, kind="stable")]


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    """How many earlier entries have the same label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks
