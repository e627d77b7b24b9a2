"""A folder's images by split and class, from its class folders, its tables or both.

The folders are the classes unless a table gives other labels. Splits and groups come from any table.
"""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from gcu_zoo.data import folders
from gcu_zoo.data.folders import Entry, Layout
from gcu_zoo.data.image_names import ImageNames
from gcu_zoo.data.label_tables import LabelChoice, LabelTable, could_be_labels, is_like_label_name
from gcu_zoo.data.split_names import SPLITS, split_named, split_within, words_of
from gcu_zoo.data.table_search import SET_LABELS, read_tables
from gcu_zoo.errors import InputError

# Words in the name of a folder that only stores images.
_STORAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "photos", "pictures", "pics", "scans", "files", "data", "dataset"}
    | {"set", "part", "batch", "shard", "fold", "jpg", "jpeg", "png", "masks", "thumbnails"}
)
_LIST_SEPARATOR = re.compile(r"[|;,]|(?<=\d) (?=\d)")


def read_layout(root: Path, choice: LabelChoice) -> Layout:
    """Its entries all have a split and a training class, and are in the order that numbers the images."""
    tables, strangers = read_tables(root, choice)
    if layout := _class_folders(root, choice, tables, strangers):
        _label_loose_splits(layout, tables)
        _follow_splits(layout, tables)
    else:
        layout, labelling = _from_tables(root, choice, tables)
        layout.notes += strangers
        _follow_splits(layout, [table for table in tables if table not in labelling])
    if folder := layout.unlabelled.get("val"):
        raise InputError(f"{folder} has no class folders of the training classes, and no table labels it.")
    if folder := layout.unlabelled.get("test"):
        layout.notes.append(f"{folder} has no labels, so its images are left out.")
    _put_in_classes(layout, root)
    _find_groups(layout, choice, tables)
    for note in layout.notes:
        warnings.warn(note, stacklevel=1)
    return layout


def _class_folders(
    root: Path, choice: LabelChoice, tables: list[LabelTable], strangers: list[str]
) -> Layout | None:
    """None where a table gives the classes. Raises where either could be meant."""
    if choice.from_folders:
        return folders.scan_layout(root)
    has_labels = bool(_training_tables(tables))
    if has_labels and choice.asks_for_table:
        return None
    try:
        layout = folders.scan_layout(root)
    except InputError as error:
        if has_labels:
            return None
        lacking = [f"No column of {table.path} holds labels: set data.label_column." for table in tables]
        raise InputError(" ".join([str(error), *strangers[:3], *lacking[:1]])) from error
    storage = _storage_folders(layout.classes)
    if dispute := _other_labels(layout, tables):
        table, column, covered = dispute
        if has_labels and covered <= storage:
            return None
        raise InputError(
            f"{table.path} gives the images other labels than their folders do, under {column}. Set"
            f" data.labels to {os.path.relpath(table.path, root)} to use the table, or to folders if the"
            " folders are the classes. Then only data.split_column and data.group_column read the table."
        )
    if strangers:
        raise InputError(f"{strangers[0]} Correct its names, or {SET_LABELS}")
    flat = {split_within(name): name for name in storage}
    held_out = flat.get("test") or flat.get("val")
    if "train" in flat and held_out and Path(layout.entries[0].path).parents[1] == root:
        fault = f"{root / flat['train']} and {held_out}/ look like splits, but have no class folders."
        raise InputError(f"{fault} For their labels, {SET_LABELS}")
    return layout


def _other_labels(layout: Layout, tables: list[LabelTable]) -> tuple[LabelTable, str, set[str]] | None:
    """A table and a column that could hold other classes than the folders, and the folders it covers."""
    class_of = {entry.path: entry.label for entry in layout.entries}
    by_column: dict[str, tuple[LabelTable, list[tuple[str, str]]]] = {}
    for table in tables:
        for columns in table.label_choices:
            labels = table.by_image(table.labels(columns))
            _, pairs = by_column.setdefault(table.listed(columns), (table, []))
            pairs += [(class_of[path], label) for path, label in labels if path in class_of]
    agreeing = {column for column, (_, pairs) in by_column.items() if pairs and _are_same_classes(set(pairs))}
    if any(map(is_like_label_name, agreeing)):
        return None
    for column, (table, pairs) in by_column.items():
        holds_labels = is_like_label_name(column) or could_be_labels([label for _, label in pairs])
        if pairs and holds_labels and column not in agreeing:
            return table, column, {name for name, _ in pairs}
    return None


def _are_same_classes(pairs: set[tuple[str, str]]) -> bool:
    """Whether each folder has a label of its own, which is not the name of another folder."""
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    renamed = {label for name, label in pairs if name.casefold() != label.casefold()}
    return not renamed or (len(pairs) == len(names) == len(labels) > 1 and not renamed & names)


def _storage_folders(names: Iterable[str]) -> set[str]:
    """Those named like `train_images` or `skin_part_2`, and not for what their images show."""
    words = {name: set(words_of(name)) for name in names}
    shared = set.intersection(*words.values())
    storage = _STORAGE_WORDS | {word for its in words.values() for word in its if split_named(word)}
    return {name for name, its in words.items() if its & storage and its <= storage | shared}


def _label_loose_splits(layout: Layout, tables: list[LabelTable]) -> None:
    """Label the split folders that have no class folders, as Tiny-ImageNet's val/."""
    for split, folder in list(layout.unlabelled.items()):
        inside = set(folders.all_images(folder))
        naming = [t for t in tables if t.label_choices and not all(map(inside.isdisjoint, t.row_images))]
        _check_one_table(naming, split)
        entries = [entry for table in naming for entry in table.entries(table.label_columns())]
        if entries := _each_once(entry._replace(split=split) for entry in entries if entry.path in inside):
            del layout.unlabelled[split]
            layout.entries += entries
            _note_left_out(layout, inside, "label")


def _from_tables(
    root: Path, choice: LabelChoice, tables: list[LabelTable]
) -> tuple[Layout, list[LabelTable]]:
    """The layout, and the tables whose labels it has. A held-out split may have class folders instead."""
    training = _training_tables(tables)
    _check_one_table(training, "train")
    held_out = {t: _held_out_labels(t, training[0]) for t in tables if "train" not in t.splits}
    columns = {table: table.label_columns() for table in training} | held_out
    by_table = {table: table.entries(its_columns) for table, its_columns in columns.items() if its_columns}
    for split in "val", "test":
        _check_one_table([table for table in by_table if by_table[table] and table.splits == {split}], split)
    images = training[0].images
    entries = _with_folder_splits([entry for found in by_table.values() for entry in found], images)
    layout = Layout(_each_once(entries))
    if not choice.exact_labels:
        _check_classes([entry for entry in entries if entry.split == "train"])
    lacking, used = {"val", "test"} - {entry.split for entry in entries}, {entry.path for entry in entries}
    for folder in (folder for folder in folders.subfolders(root) if split_named(folder.name) in lacking):
        if folders.has_class_folders(folder, layout.classes) and used.isdisjoint(folders.all_images(folder)):
            layout.entries += folders.scan_held_out(folder, layout.classes, training[0].path, layout.notes)
    _note_left_out(layout, images.paths, "label")
    return layout, list(by_table)


def _training_tables(tables: list[LabelTable]) -> list[LabelTable]:
    labelled = [table for table in tables if "train" in table.splits and table.label_choices]
    return [table for table in labelled if table.is_named] or labelled


def _held_out_labels(table: LabelTable, training: LabelTable) -> list[int]:
    """The columns with the training labels' names. A competition's test.csv has only the other columns."""
    if table.is_named or not (table.has_header and training.has_header):
        return table.label_columns()
    names = [training.columns[at] for at in training.label_columns()]
    if same := table.columns_named(*names):
        return same
    if any(is_like_label_name(name) or name in names for name in table.columns):
        return table.label_columns()
    if new := [at for at, *_ in table.label_choices if not training.columns_named(table.columns[at])]:
        raise InputError(
            f"{table.path} has {table.listed(new)}, but not the labels' column, {names[0]!r}. Rename the one"
            f" that has its labels. If it has none, set data.label_column to {names[0]!r}."
        )
    return []


def _check_one_table(tables: list[LabelTable], split: str) -> None:
    """Tables of one name in several folders are the parts of one, and so are those that the user lists."""
    if len({table.path.name for table in tables if not table.is_named}) > 1:
        root = tables[0].images.root
        listed = ", ".join(os.path.relpath(table.path, root) for table in tables)
        raise InputError(
            f"several tables in {root} could give the {split} split: {listed}."
            " Set data.labels to the one to use, or to a list with one for each split."
        )


def _with_folder_splits(entries: list[Entry], images: ImageNames) -> list[Entry]:
    """A row that names no split has the one that another row or its folder gives it, or else is train."""
    unsplit = [entry for entry in entries if not entry.split]
    splits = {entry.path: images.split_of(entry.path) for entry in unsplit}
    trained = {entry.label for entry in unsplit if splits[entry.path] in ("train", None)}
    # A folder that holds a whole class, as `test_tube` beside `flask` does, is no split.
    if trained != {entry.label for entry in unsplit} and (None in splits.values() or not trained):
        splits = {}
    splits |= {entry.path: entry.split for entry in entries if entry.split}
    return [entry._replace(split=entry.split or splits.get(entry.path) or "train") for entry in entries]


def _each_once(entries: Iterable[Entry]) -> list[Entry]:
    """In the order that class folders would have, so that the order of the rows doesn't count."""
    first: dict[str, Entry] = {}
    kept: dict[tuple[str, str | None], Entry] = {}
    for entry in entries:
        if (earlier := first.setdefault(entry.path, entry)).label != entry.label:
            place = f"row {earlier.row}" if earlier.table == entry.table else earlier.where
            raise InputError(
                f"{entry.where}: {Path(entry.path).name!r} has the label {entry.label!r}, but"
                f" {earlier.label!r} in {place}. An image can have only one."
            )
        folders.checked_image(entry.path)
        kept.setdefault((entry.path, entry.split), entry)
    return sorted(kept.values(), key=lambda entry: folders.composed(entry.path).split(os.sep))  # noqa: PTH206


def _check_classes(entries: list[Entry]) -> None:
    """Refuse two spellings of a class, and labels that list several."""
    advice = "If each of these texts is a class of its own, set data.exact_labels to true."
    first: dict[str, Entry] = {}
    for entry in entries:
        plain = re.sub(r"[ _]|\.0?$", "", unicodedata.normalize("NFKC", entry.label).casefold())
        if (other := first.setdefault(plain, entry).label) != entry.label:
            raise InputError(f"{entry.where}: {entry.label!r} is {other!r} spelt another way. {advice}")
    where = {entry.label: entry.where for entry in first.values()}
    items = {label: {item.strip(" []'\"") for item in _LIST_SEPARATOR.split(label)} for label in where}
    words = {label: set(re.findall(r"[^\s/+&]+", label)) - {"and"} for label in where}
    labels_with = Counter(item for its_items in items.values() for item in its_items)
    are_combinations = len(where) > len(set().union(*words.values()))
    for label in where:
        # `mass|nodule` shares an item with other labels, and `tench, Tinca tinca` doesn't.
        is_list = len(items[label]) > 1 and any(labels_with[item] > 1 for item in items[label])
        if is_list or (len(words[label]) > 1 and (are_combinations or words[label] <= where.keys())):
            fault = f"{label!r} seems to be several labels, and an image can have only one."
            raise InputError(f"{where[label]}: {fault} {advice}")


def _follow_splits(layout: Layout, tables: list[LabelTable]) -> None:
    """Move training images to the splits that these tables give them."""
    tables = [table for table in tables if any(table.row_splits)]
    if all(table.splits == {"train"} for table in tables):
        return
    split_of = {entry.path: entry.split for entry in layout.entries}
    stated: dict[str, set[str | None]] = {}
    givers: dict[str | None, set[LabelTable]] = {split: set() for split in SPLITS}
    for table in tables:
        for entry in table.entries([]):
            if (split := split_of.get(entry.path, entry.split)) == "train" and entry.path in split_of:
                stated.setdefault(entry.path, set()).add(entry.split)
                givers[entry.split].add(table)
            elif split != entry.split and table.split_column is not None:
                raise InputError(
                    f"{entry.where}: its split is {entry.split}, but {entry.path} is in {split}."
                    " Correct one of them, or set data.split_column to false."
                )
    for split in "val", "test":
        _check_one_table([table for table in tables if table in givers[split]], split)
    # Where tables list both sides, a training image that they don't list is on neither.
    unlisted = set() if givers["train"] and (givers["val"] or givers["test"]) else {"train"}
    layout.entries = [
        entry._replace(split=split)
        for entry in layout.entries
        for split in (stated.get(entry.path, unlisted) if entry.split == "train" else [entry.split])
    ]
    _note_left_out(layout, split_of, "split")


def _put_in_classes(layout: Layout, root: Path) -> None:
    """Give each held-out image its training class, and sort the images by split and class."""
    if len(classes := layout.classes) < 2:
        raise InputError(f"the tables in {root} give the training classes {classes}, and 2 are needed.")
    class_named = folders.class_matcher(classes)
    for at, entry in enumerate(layout.entries):
        if (name := class_named(entry.label)) is None:
            fault = f"no training image has the label {entry.label!r}, so it can't be learnt."
            raise InputError(f"{entry.where}: {fault}")
        if name != entry.label:
            layout.entries[at] = entry._replace(label=name)
    layout.entries.sort(key=lambda entry: (SPLITS.index(entry.split), entry.label))


def _find_groups(layout: Layout, choice: LabelChoice, tables: list[LabelTable]) -> None:
    """Note each image's groups. Before we split the images, a column that may hold groups is asked about."""
    for table in tables:
        for at in table.group_columns:
            column = "".join(words_of(table.columns[at]))
            for path, group in table.by_image(table.cells(at)):
                layout.groups.setdefault(path, []).append(f"{column} {group.casefold().removesuffix('.0')}")
    class_of = {entry.path: entry.label for entry in layout.entries}
    if layout.groups and (alone := [path for path in class_of if path not in layout.groups]):
        layout.notes.append(f"images with no group are split one by one: {alone[0]} ({len(alone):,} in all).")
    if layout.groups or choice.group_column or not layout.is_unsplit:
        return
    for table in tables:
        for at in table.id_columns:
            ids = {path: cell for path, cell in table.by_image(table.cells(at)) if path in class_of}
            pairs = {(class_of[path], cell) for path, cell in ids.items()}
            # An id that follows from the class, as a species' does, is no group.
            if len(set(ids.values())) < len(ids) and len(pairs) > len(dict(pairs)):
                raise InputError(
                    f"in {table.path}, several images share a {table.columns[at]!r}, and a split at random"
                    " would put them on both sides. Set data.group_column to it to keep them together, or to"
                    " false if they have nothing in common."
                )


def _note_left_out(layout: Layout, paths: Iterable[str], lacking: str) -> None:
    if left := sorted(set(paths) - {entry.path for entry in layout.entries}):
        folder = os.path.commonpath([Path(path).parent for path in left])
        example = f"{left[0]} ({len(left):,} in all)"
        layout.notes.append(f"images in {folder} that have no {lacking} are left out: {example}.")
