"""A folder's images by split and class, from its class folders, its tables or both.

The folders are the classes unless a table gives other labels. Splits and groups come from any table.
"""

import os
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gcu_zoo.data import folders
from gcu_zoo.data.folders import ClassFiles, Layout
from gcu_zoo.data.label_tables import FOLDERS, Entry, LabelChoice, LabelTable, could_be_labels, is_label_name
from gcu_zoo.data.split_names import SPLITS, UNSPLIT, split_named, split_within, words_of
from gcu_zoo.data.table_search import CHOICES, read_tables
from gcu_zoo.errors import InputError

# Words in the name of a folder that only stores images.
_STORAGE_WORDS = frozenset(
    {"image", "images", "img", "imgs", "photos", "pictures", "pics", "scans", "files", "data", "dataset"}
    | {"set", "part", "batch", "shard", "fold", "jpg", "jpeg", "png", "masks", "thumbnails"}
)


def read_layout(root: Path, choice: LabelChoice) -> Layout:
    """The training split, or UNSPLIT, comes first and has every class."""
    tables, strangers = read_tables(root, choice)
    for key, name in choice.named_columns:
        if all(table.column(name) is None for table in tables):
            has = "; ".join(f"{table.path} has {table.listed()}" for table in tables[:3])
            fault = (
                f"{key} is {name!r}, but the columns lack it: {has or f'no table in {root} names images'}."
            )
            raise InputError(" ".join([fault, *strangers, "data.labels can list the tables."]))
    if layout := _class_folders(root, choice, tables, strangers):
        _label_loose_splits(layout, tables)
        _follow_splits(layout, tables)
    else:
        layout, labelling = _from_tables(root, choice, tables)
        layout.notes += strangers
        _follow_splits(layout, [table for table in tables if table not in labelling])
    for split, folder in layout.unlabelled.items():
        if split == "val":
            fault = f"{folder} has no class folders of the training classes, and no table labels its images."
            raise InputError(fault)
        layout.notes.append(f"{folder} has no labels, so its images are left out.")
    if list(layout.splits) == ["train"] and layout.unlabelled:
        layout.splits = {UNSPLIT: layout.training}
    _find_groups(layout, choice, tables)
    for note in layout.notes:
        warnings.warn(note, stacklevel=1)
    return layout


def _class_folders(
    root: Path, choice: LabelChoice, tables: list[LabelTable], strangers: list[str]
) -> Layout | None:
    """None where a table gives the classes. Raises where either could be meant."""
    if choice.labels == FOLDERS:
        return folders.scan_layout(root)
    has_labels = any("train" in table.splits and table.label_choices for table in tables)
    if has_labels and choice.asks_for_table:
        return None
    try:
        layout = folders.scan_layout(root)
    except InputError as error:
        if has_labels:
            return None
        lacking = [f"No column of {table.path} holds labels: set data.label_column." for table in tables]
        raise InputError(" ".join([str(error), *strangers[:3], *lacking[:1]])) from error
    if dispute := _other_labels(layout, tables):
        table, column, names = dispute
        if has_labels and _only_store_images(names, layout.training):
            return None
        raise InputError(
            f"{table.path} gives the images other labels than their folders do, under {column}. Set"
            f" data.labels to {os.path.relpath(table.path, root)} to use the table, or to {FOLDERS} if the"
            " folders are the classes. Then only data.split_column and data.group_column read the table."
        )
    if strangers:
        raise InputError(f"{strangers[0]} Correct its names. If it has no labels, set data.labels {CHOICES}.")
    flat = {
        split_within(name): name
        for name, paths in layout.training.items()
        if Path(paths[0]).parent.parent == root and _only_store_images([name], layout.training)
    }
    if "train" in flat and (other := flat.get("test") or flat.get("val")):
        fault = f"{root / flat['train']} and {other}/ look like splits, but have no class folders."
        raise InputError(f"{fault} For their labels, set data.labels {CHOICES}.")
    return layout


def _other_labels(layout: Layout, tables: list[LabelTable]) -> tuple[LabelTable, str, set[str]] | None:
    """A table and a column that could hold other classes than the folders, and the folders it covers."""
    class_of = layout.class_of if tables else {}
    by_column: dict[str, list[tuple[str, str]]] = {}
    first_table: dict[str, LabelTable] = {}
    for table in tables:
        for columns in table.label_choices:
            column = table.listed(columns)
            for row, paths in zip(table.rows, table.row_images, strict=True):
                label = table.label_in(row, columns)
                if pairs := [(class_of[path], label) for path in paths if label and path in class_of]:
                    by_column.setdefault(column, []).extend(pairs)
                    first_table.setdefault(column, table)
    agreeing = {column for column, pairs in by_column.items() if _are_same_classes(set(pairs))}
    if any(map(is_label_name, agreeing)):
        return None
    for column, pairs in by_column.items():
        names, labels = zip(*pairs, strict=True)
        if column not in agreeing and (is_label_name(column) or could_be_labels(list(labels))):
            return first_table[column], column, set(names)
    return None


def _are_same_classes(pairs: set[tuple[str, str]]) -> bool:
    """Whether each folder has a label of its own, which is not the name of another folder."""
    names, labels = {name for name, _ in pairs}, {label for _, label in pairs}
    renamed = {label for name, label in pairs if name.casefold() != label.casefold()}
    return not renamed or (len(pairs) == len(names) == len(labels) > 1 and not renamed & names)


def _only_store_images(names: Iterable[str], neighbours: Iterable[str]) -> bool:
    """Whether folders are named like `train_images` or `skin_part_2`, and not for what their images show."""
    shared = set.intersection(*(set(words_of(name)) for name in neighbours))
    for name in names:
        words = set(words_of(name))
        storage = {word for word in words if word in _STORAGE_WORDS or split_named(word)}
        if not storage or words - storage - shared:
            return False
    return True


def _label_loose_splits(layout: Layout, tables: list[LabelTable]) -> None:
    """Label the split folders that have no class folders, as Tiny-ImageNet's val/."""
    for split, folder in list(layout.unlabelled.items()):
        inside = set(paths := folders.all_images(folder))
        naming = [t for t in tables if t.label_choices and not all(map(inside.isdisjoint, t.row_images))]
        _check_one_table(naming, split)
        entries = [entry for table in naming for entry in table.entries(table.label_columns())]
        if entries := _each_once(entry for entry in entries if entry.path in inside):
            layout.splits[split] = _by_class(entries, list(layout.training))
            del layout.unlabelled[split]
            _note_left_out(layout, folder, paths, "label")
    layout.put_in_order()


def _from_tables(
    root: Path, choice: LabelChoice, tables: list[LabelTable]
) -> tuple[Layout, list[LabelTable]]:
    """The layout, and the tables whose labels it has."""
    training = [table for table in tables if "train" in table.splits and table.label_choices]
    _check_one_table(training, "train")
    columns = {table: table.label_columns() for table in training}
    columns |= {table: _held_out_labels(table, training[0]) for table in tables if table not in training}
    by_table = {table: table.entries(found) for table, found in columns.items() if found}
    for split in "val", "test":
        _check_one_table([table for table in by_table if by_table[table] and table.splits == {split}], split)
    entries = _each_once(_with_splits([entry for found in by_table.values() for entry in found]))
    first = {entry.label: entry for entry in reversed(entries) if entry.split == "train"}
    if len(classes := sorted(first)) < 2:
        fault = f"{training[0].path} gives the training images the classes {classes}, and 2 are needed."
        raise InputError(fault)
    if not choice.exact_labels:
        _check_classes(first)
    layout, used = Layout({}), {entry.path for entry in entries}
    for split in SPLITS:
        if its_entries := [entry for entry in entries if entry.split == split]:
            layout.splits[split] = _by_class(its_entries, classes)
            continue
        folder = folders.labelled_split_folder(root, split, classes)
        if folder and used.isdisjoint(folders.all_images(folder)):
            layout.splits[split] = folders.scan_held_out(folder, classes, training[0].path, layout.notes)
    _note_left_out(layout, root, training[0].images.paths, "label")
    if list(layout.splits) == ["train"]:
        layout.splits = {UNSPLIT: layout.training}
    return layout, list(by_table)


def _held_out_labels(table: LabelTable, training: LabelTable) -> list[int]:
    """No columns for a table that lacks the training table's labels, as a competition's test.csv does."""
    if table.has_header and training.has_header and not table.is_named:
        if same := table.columns_named([training.columns[at] for at in training.label_columns()]):
            return same
        is_one_hot = len(training.label_columns()) > 1 and [len(c) > 1 for c in table.label_choices] == [True]
        if not is_one_hot and not any(map(is_label_name, table.columns)):
            return []
    return table.label_columns()


def _check_one_table(tables: list[LabelTable], split: str) -> None:
    """Tables of one name in several folders are the parts of one, and so are those that the user lists."""
    if len({table.path.name for table in tables if not table.is_named}) > 1:
        root = tables[0].images.root
        listed = ", ".join(os.path.relpath(table.path, root) for table in tables)
        raise InputError(
            f"several tables in {root} could give the {split} split: {listed}."
            " Set data.labels to the one to use, or to a list with one for each split."
        )


def _with_splits(entries: list[Entry]) -> Iterable[Entry]:
    """A row that names no split has the one that another table or its folder gives it, or else is train."""
    given = {entry.path: entry.split for entry in entries if entry.split}
    by_folder = {entry.path: entry.table.images.split_of(entry.path) for entry in entries if not entry.split}
    if "train" not in by_folder.values() or None in by_folder.values():  # `train` may be a class beside `car`
        by_folder = {}
    for entry in entries:
        yield replace(entry, split=entry.split or given.get(entry.path) or by_folder.get(entry.path, "train"))


def _each_once(entries: Iterable[Entry]) -> list[Entry]:
    first: dict[str, Entry] = {}
    kept: dict[tuple[str, str | None], Entry] = {}
    for entry in entries:
        if (earlier := first.setdefault(entry.path, entry)).label != entry.label:
            place = f"row {earlier.row.number}" if earlier.table == entry.table else earlier.where
            raise InputError(
                f"{entry.where}: {Path(entry.path).name!r} has the label {entry.label!r}, but"
                f" {earlier.label!r} in {place}. An image can have only one."
            )
        kept.setdefault((entry.path, entry.split), entry)
    return list(kept.values())


def _check_classes(first: dict[str, Entry]) -> None:
    """Refuse two spellings of a class, and labels that list several. `first` has each label's first row."""
    advice = "If each of these texts is a class of its own, set data.exact_labels to true."
    spellings: dict[str, str] = {}
    for label in sorted(first, key=lambda label: first[label].row.number):
        plain = re.sub(r"[ _]|\.0?$", "", unicodedata.normalize("NFKC", label).casefold())
        if (twin := spellings.setdefault(plain, label)) != label:
            raise InputError(f"{first[label].where}: {label!r} is {twin!r} spelt another way. {advice}")
    items = {label: set(re.findall(r"[^\s|;,\[\]'\"][^|;,\[\]'\"]*", label)) for label in first}
    words = {label: set(re.findall(r"[^\s/+&]+", label)) - {"and"} for label in first}
    labels_with = Counter(item.strip() for parts in items.values() for item in parts)
    are_combinations = len(first) > len(set().union(*words.values()))
    for label, entry in first.items():
        is_list = re.search("[|;,]", label) and any(labels_with[item.strip()] > 1 for item in items[label])
        if is_list or (len(words[label]) > 1 and (are_combinations or words[label] <= first.keys())):
            fault = f"{label!r} seems to be several labels, and an image can have only one."
            raise InputError(f"{entry.where}: {fault} {advice}")


def _by_class(entries: list[Entry], classes: list[str]) -> ClassFiles:
    """In the order that class folders would have, so the order of the rows doesn't count."""
    files: ClassFiles = {name: [] for name in classes}
    class_named = folders.class_matcher(classes)
    for entry in sorted(entries, key=lambda entry: folders.composed(entry.path).split(os.sep)):  # noqa: PTH206
        if (name := class_named(entry.label)) is None:
            raise InputError(
                f"{entry.where}: no training image has the label {entry.label!r}, so it can't be learnt."
            )
        files[name].append(folders.checked_image(entry.path))
    return files


def _follow_splits(layout: Layout, tables: list[LabelTable]) -> None:
    """Move training images to the splits that these tables give them."""
    tables = [table for table in tables if any(table.row_splits)]
    if all(table.splits == {"train"} and table.split_column is None for table in tables):
        return
    held_out = {path: split for split, _, path in layout.files() if split in ("val", "test")}
    training = {path for paths in layout.training.values() for path in paths}
    stated: dict[str, list[Entry]] = {}
    for entry in (entry for table in tables for entry in table.entries([])):
        if entry.path in training:
            stated.setdefault(entry.path, []).append(entry)
        elif entry.table.split_column is not None and held_out.get(entry.path, entry.split) != entry.split:
            raise InputError(
                f"{entry.where}: its split is {entry.split}, but {entry.path} is in {held_out[entry.path]}."
                " Correct one of them, or set data.split_column to false."
            )
    givers = {(entry.split, entry.table): None for entries in stated.values() for entry in entries}
    if all(split == "train" for split, _ in givers):
        return
    for split in "val", "test":
        _check_one_table([table for its_split, table in givers if its_split == split], split)
    unlisted = [] if any(split == "train" for split, _ in givers) else ["train"]
    before = layout.splits.pop(next(iter(layout.splits)))
    for name, paths in before.items():
        for path in paths:
            for split in {str(entry.split) for entry in stated.get(path, [])} or unlisted:
                if split not in layout.splits:
                    layout.splits[split] = {name: [] for name in before}
                layout.splits[split][name].append(path)
        if not layout.splits.get("train", {}).get(name):
            raise InputError(f"{tables[0].path} leaves {name!r} no training image, so it can't be learnt.")
    layout.put_in_order()
    _note_left_out(layout, tables[0].images.root, sorted(training), "split")


def _find_groups(layout: Layout, choice: LabelChoice, tables: list[LabelTable]) -> None:
    """Note each image's groups. Before we split the images, a column that may hold groups is asked about."""
    grouping = [table for table in tables if table.group_columns]
    for table in grouping:
        for entry in table.entries([]):
            for at in (at for at in table.group_columns if entry.row.cells[at]):
                column = "".join(words_of(table.columns[at]))
                group = entry.row.cells[at].casefold().removesuffix(".0")
                layout.groups.setdefault(entry.path, []).append(f"{column} {group}")
    if grouping:
        if alone := [path for _, _, path in layout.files() if path not in layout.groups]:
            layout.notes.append(
                f"images with no group are split one by one: {alone[0]} ({len(alone):,} in all)."
            )
    elif UNSPLIT in layout.splits and not choice.group_column:
        id_columns = [(table, at) for table in tables for at in table.id_columns]
        for table, at in id_columns:
            class_of, rows = layout.class_of, zip(table.rows, table.row_images, strict=True)
            ids = {found[0]: row.cells[at] for row, found in rows if found and found[0] in class_of}
            pairs = [(class_of[path], cell) for path, cell in ids.items() if cell]
            # An id that follows from the class, as a species' does, is no group.
            if len({cell for _, cell in pairs}) < len(pairs) and len(set(pairs)) > len(dict(pairs)):
                raise InputError(
                    f"in {table.path}, several images share a {table.columns[at]!r}, and a split at random"
                    " would put them on both sides. Set data.group_column to it to keep them together, or to"
                    " false if they have nothing in common."
                )


def _note_left_out(layout: Layout, root: Path, paths: list[str], lacking: str) -> None:
    used = layout.class_of
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        if path not in used:
            top, separator, _ = path[len(str(root)) + 1 :].partition(os.sep)
            by_folder.setdefault(top if separator else "", []).append(path)
    for name, left in list(by_folder.items())[:5]:
        example = f"{left[0]} ({len(left):,} in all)"
        layout.notes.append(f"images in {root / name} that have no {lacking} are left out: {example}.")
