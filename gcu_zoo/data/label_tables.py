"""A table about images: which columns hold the file, the label, the split and the group of each."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import filterfalse, takewhile
from pathlib import Path
from typing import Any

from gcu_zoo.data.decoding import READABLE_SUFFIXES, UNREADABLE_SUFFIXES, suffix_of
from gcu_zoo.data.folders import Entry
from gcu_zoo.data.image_names import ImageNames
from gcu_zoo.data.split_names import split_named, split_within, words_of
from gcu_zoo.data.table_files import NOT_UTF8, SEVERAL_VALUES, Row, read_sheets
from gcu_zoo.errors import InputError

FOLDERS = "folders"  # As `data.labels`, this takes the classes from the folders.
NO_COLUMN = "false"  # As `data.split_column` or `data.group_column`, this says that there is none.
SAMPLE_ROWS = 1000  # So many first rows tell whether a table names images, and in which column.

_HEADER_ROWS = 20  # The header is among so many first rows.
_LABEL_NAME = re.compile(r"labels?|class(es)?|category|targets?")
_LIKE_LABEL_NAME = re.compile(r"(label|class|category|target)(e?s|name|id|idx|index)?")
_GROUP_NAME = re.compile(r"(patient|participant)(id|no|nr|num|number|name|code)?|(subject|lesion|group)id")
# It is matched against the words of a column's name.
_ID_NAME = re.compile(r".+ u?id|pid|(subject|case|person|video|slide)(id)?")
_NEVER_LABELS = ("id", "index", "idx", "imageid", "unnamed0", "width", "height")
_SPLIT_WORD = re.compile(r"\w*split|partition|holdout|held(out)?|eval|dev|(sub|train|val|test)?set")
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


@dataclass(frozen=True)
class LabelChoice:
    """What the config's `data` section says about labels. A key that isn't set is empty."""

    tables: Sequence[str] = ()
    from_folders: bool = False
    file_column: str = ""
    label_columns: Sequence[str] = ()
    split_column: str = ""
    group_column: str = ""
    exact_labels: bool = False

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "LabelChoice":
        def texts(key: str) -> list[str]:
            values = data[key] if isinstance(data.get(key), list | tuple) else [data.get(key)]
            return [NO_COLUMN if str(v).lower() == NO_COLUMN else str(v) for v in values if v is not None]

        from_folders = data.get("labels") == FOLDERS
        return cls(
            tables=[] if from_folders else texts("labels"),
            from_folders=from_folders,
            label_columns=[] if from_folders else texts("label_column"),
            exact_labels=bool(data.get("exact_labels")),
            **{key: "".join(texts(key)) for key in ("file_column", "split_column", "group_column")},
        )

    @property
    def named_columns(self) -> list[tuple[str, str]]:
        """Each key that names a column of labels, splits or groups, with that name."""
        named = [("data.split_column", self.split_column), ("data.group_column", self.group_column)]
        named += [("data.label_column", name) for name in self.label_columns]
        return [(key, name) for key, name in named if name and name != NO_COLUMN]

    @property
    def asks_for_table(self) -> bool:
        return not self.from_folders and bool(self.tables or self.file_column or self.label_columns)


@dataclass(frozen=True, eq=False)
class LabelTable:
    """Columns are known by their positions. Without a header, their names are their numbers, from 1."""

    path: Path
    columns: list[str]
    rows: list[Row]
    has_header: bool
    images: ImageNames
    choice: LabelChoice
    is_named: bool  # If true, `data.labels` names this table.

    @classmethod
    def read(
        cls,
        path: Path,
        images: ImageNames,
        choice: LabelChoice,
        is_named: bool = False,
        limit: int | None = None,
    ) -> "LabelTable":
        """The file's one sheet that names images, or else its longest."""
        sheets = [
            cls(path, *_columns_and_rows(rows, images, path.parent), images, choice, is_named)
            for rows in read_sheets(path, limit) or [[]]
        ]
        naming = [sheet for sheet in sheets if sheet.file_columns]
        if len(naming) > 1:
            raise InputError(f"{len(naming)} sheets of {path} name images. Save each as a file of its own.")
        return max(naming or sheets, key=lambda sheet: len(sheet.rows))

    def columns_named(self, *names: str) -> list[int]:
        """The columns with these names, in any letter case, or these numbers. None unless it has them all."""
        positions = {str(at + 1): at for at in range(len(self.columns))}
        plain = [_plain(column) for column in self.columns]
        positions |= {name: plain.index(_plain(name)) for name in names if plain.count(_plain(name)) == 1}
        positions |= {name: self.columns.index(name) for name in names if self.columns.count(name) == 1}
        return [positions[name] for name in names] if positions.keys() >= set(names) else []

    def listed(self, columns: Sequence[int] | None = None) -> str:
        return ", ".join(repr(self.columns[at]) for at in (columns or range(len(self.columns)))[:30])

    def cells(self, at: int) -> list[str]:
        return [row.cells[at] for row in self.rows]

    @cached_property
    def file_columns(self) -> list[int]:
        """The columns that could hold the images' names, told by what they hold."""
        sample, found = self.rows[:SAMPLE_ROWS], {}
        with_suffix = {at for row in sample for at, cell in enumerate(row.cells) if has_image_suffix(cell)}
        for at, column in enumerate(self.columns):
            # The label 1 would name the image 1.png, and so would the row numbers in a column without a name.
            if not is_like_label_name(column) and (column or at in with_suffix):
                named = (self.images.named(row.cells[at], self.path.parent) for row in sample)
                found[at] = [paths[0] if paths else None for paths in named]
        counts = {at: len(set(paths) - {None}) for at, paths in found.items()}
        likely = [at for at, count in counts.items() if count and 2 * count > max(counts.values())]
        likely = [at for at in likely if at in with_suffix] or likely
        are_alike = not self.has_header or all(found[at] == found[likely[0]] for at in likely)
        return likely[:1] if are_alike else likely

    @cached_property
    def file_column(self) -> int:
        """The one that `data.file_column` names, or else the first that could be it."""
        given = self.choice.file_column
        if found := self.columns_named(given) if given else self.file_columns:
            return found[0]
        raise InputError(
            f"no column of {self.path} {f'is named {given!r}' if given else 'names images'}: it has"
            f" {self.listed()}. Set data.file_column to one that names images under {self.images.root}."
        )

    @cached_property
    def split_column(self) -> int | None:
        """Whichever column looks like it. `row_splits` refuses one whose meaning isn't certain."""
        likely = self._given_or(self.choice.split_column, self._looks_like_splits)
        if len(likely) > 1:
            raise self._several("the splits", likely, "data.split_column to one, or to false")
        return likely[0] if likely else None

    @cached_property
    def group_columns(self) -> list[int]:
        return self._given_or(self.choice.group_column, lambda at: is_group_name(self.columns[at]))

    @cached_property
    def id_columns(self) -> list[int]:
        """Those that number something else than the class, as `plant_id` does, and so may hold groups."""
        return self._given_or("", lambda at: _ID_NAME.fullmatch(" ".join(words_of(self.columns[at]))))

    @cached_property
    def label_choices(self) -> list[list[int]]:
        """What could hold the labels: one column each, or a set of one-hot columns."""
        if self.choice.label_columns:
            return [found] if (found := self.columns_named(*self.choice.label_columns)) else []
        others = [at for at in self._other_columns if at not in (self.split_column, *self.group_columns)]
        others = [at for at in others if _plain(self.columns[at]) not in _NEVER_LABELS]
        if not self.has_header:  # Numbers beside a column of names are a box or a size, as in Tiny-ImageNet.
            others = [at for at in others if any(self.cells(at))]
            return [[at] for at in [at for at in others if not _are_numbers(self.cells(at))] or others]
        if named := [[at] for at in others if is_label_name(self.columns[at])]:
            return named
        # A name like `class_id`, or one-hot columns, settle it only if no other column could hold classes.
        similar = [at for at in others if is_like_label_name(self.columns[at])]
        flags = [at for at in others if self._holds_flags(at)]
        if any(could_be_labels(self.cells(at)) for at in others if at not in (similar or flags)):
            return [[at] for at in others]
        return [flags] if len(flags) > 1 and not similar else [[at] for at in similar or others]

    def label_columns(self) -> list[int]:
        """The one choice, or none."""
        self._check_one_file_column()
        if len(self.label_choices) > 1:
            likely = [columns[0] for columns in self.label_choices]
            raise self._several("the labels", likely, "data.label_column to one, or a list of one-hot ones")
        columns = self.label_choices[0] if self.label_choices else []
        if len(columns) == 1 and not self.choice.exact_labels and self._is_among_one_hot(columns[0]):
            raise InputError(
                f"{self.listed(columns)} is one of the one-hot columns of {self.path}. For their names as the"
                " classes, leave data.label_column unset or list them all there. To learn this one against"
                " the rest, set data.exact_labels to true."
            )
        return columns

    def labels(self, columns: list[int]) -> list[str]:
        """Each row's, from one column or from one-hot ones. It is empty where the row has none."""
        if len(columns) == 1:  # A no-break space looks like any other.
            return [" ".join(cell.split()) for cell in self.cells(columns[0])]
        labels = []
        for row in self.rows:
            if not all(row.cells[at].lower() in (*_FLAGS, "") for at in columns):
                raise self._fault(row, f"the one-hot columns {self.listed(columns)} must hold 0 or 1.")
            marked = [self.columns[at] for at in columns if _FLAGS.get(row.cells[at].lower())]
            labels.append(SEVERAL_VALUES if len(marked) > 1 else "".join(marked))
        return labels

    @cached_property
    def row_splits(self) -> list[str | None]:
        """By its column, or else by the table's name or folder."""
        if self.split_column is None:
            return [split_of_table(self.path, self.images)] * len(self.rows)
        return [self._split_in(row, self.split_column) for row in self.rows]

    @property
    def splits(self) -> set[str]:
        """A table that mentions none gives the training images."""
        return {split or "train" for split in self.row_splits}

    @cached_property
    def row_images(self) -> list[list[str]]:
        """For each row, the images that it could mean."""
        names, labels = self.cells(self.file_column), [self.labels(columns) for columns in self.label_choices]
        found: dict[int, list[str]] = {}
        for split in set(self.row_splits):
            rows = [at for at, its_split in enumerate(self.row_splits) if its_split == split]
            listed = [(names[at], [choice[at] for choice in labels]) for at in rows]
            found.update(zip(rows, self.images.of_split(listed, self.path.parent, split), strict=True))
        return [found[at] for at in range(len(self.rows))]

    def by_image(self, values: list[str]) -> list[tuple[str, str]]:
        """Each image that a row could mean, with that row's value, unless it is empty."""
        rows = zip(self.row_images, values, strict=True)
        return [(path, value) for paths, value in rows if value for path in paths]

    def entries(self, label_columns: list[int]) -> list[Entry]:
        """Each row's, but for a test split without labels. With no labels to give, it may lack images."""
        self._check_one_file_column()
        labels = self.labels(label_columns)
        has_test_labels = ("test", True) in zip(self.row_splits, map(bool, labels), strict=True)
        found = []
        for row, paths, label, split in zip(self.rows, self.row_images, labels, self.row_splits, strict=True):
            if label_columns and split == "test" and not has_test_labels:
                continue
            if label_columns and (fault := self._fault_in(row, paths, label)):
                raise self._fault(row, fault)
            if len(paths) > 1:
                both = " and ".join(os.path.relpath(path, self.images.root) for path in paths[:2])
                name = row.cells[self.file_column]
                raise self._fault(row, f"{name!r} names both {both}. Give its path in full.")
            found += [Entry(path, label, split, self.path, row.number) for path in paths]
        return found

    @cached_property
    def _other_columns(self) -> list[int]:
        taken = {self.file_column, *self.file_columns, *self.columns_named(*self.choice.label_columns)}
        return [at for at, column in enumerate(self.columns) if column and at not in taken]

    def _given_or(self, given: str, is_likely: Callable[[int], object]) -> list[int]:
        """The column that a key names, or else the likely ones that aren't named like labels."""
        if given:
            return [] if given == NO_COLUMN else self.columns_named(given)
        return [
            at for at in self._other_columns if not is_like_label_name(self.columns[at]) and is_likely(at)
        ]

    def _holds_flags(self, at: int) -> bool:
        return any(cells := self.cells(at)) and all(cell.lower() in _FLAGS for cell in cells if cell)

    def _is_among_one_hot(self, column: int) -> bool:
        """Of three or more. One of two tells the same classes apart as both."""
        flags = [at for at in range(len(self.columns)) if at != self.split_column and self._holds_flags(at)]
        marks = (sum(_FLAGS.get(row.cells[at].lower(), False) for at in flags) for row in self.rows)
        return column in flags and len(flags) > 2 and all(count == 1 for count in marks)

    def _looks_like_splits(self, at: int) -> bool:
        values, words = set(map(str.lower, self.cells(at))) - {""}, set(words_of(self.columns[at]))
        splits, is_few = set(map(split_named, values)) - {None}, 2 <= len(values) <= 5
        if self._holds_flags(at) and (_flagged_split(self.columns[at]) or any(map(split_named, words))):
            return True
        if any(map(_SPLIT_WORD.fullmatch, words)):
            return bool(splits) or is_few
        if len(splits) == 1 and words.isdisjoint(("dataset", "phase", "usage")):
            # `train` may be the vehicle, in the only column that is left for the labels.
            return is_few and len(self._other_columns) + len(self.choice.label_columns) > 1
        return bool(splits)

    def _split_in(self, row: Row, at: int) -> str:
        cell, name = row.cells[at], self.columns[at]
        if split := split_named(cell):
            return split
        advice = "Write train, val or test there"
        if cell.lower() in _FLAGS and (flagged := _flagged_split(name)):
            # A column named `test` or `valid` may as well hold a result.
            if self.choice.split_column or _plain(name).startswith("is"):
                return flagged if _FLAGS[cell.lower()] else "test" if flagged == "train" else "train"
            advice = f"If {name!r} marks the {flagged} images, set data.split_column to it"
        raise self._fault(
            row,
            f"its split, {cell!r}, is not train, val or test. {advice}."
            f" If the column {name!r} holds no splits, set data.split_column to false.",
        )

    def _fault_in(self, row: Row, paths: list[str], label: str) -> str | None:
        name = row.cells[self.file_column]
        later_lines = "\n".join(cell.partition("\n")[2] for cell in row.cells if "\n" in cell)
        if any(row.cells[len(self.columns) :]):
            advice = "An image has one label, and a value that holds the separator needs quotation marks."
            return f"it has more cells than the {len(self.columns)} columns. {advice}"
        if any(self.images.named(s.strip(), self.path.parent) for s in re.split("[\n,;\t|]", later_lines)):
            return "a quotation mark is left open, so that a cell takes in the next rows."
        if re.search(f"[{NOT_UTF8}\ud800-\udfff]", name + label):
            return "it is not UTF-8 text. Save the table as CSV UTF-8."
        if not name:
            return "it names no image."
        if not label:
            return f"the label of {name!r} is empty."
        if re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", label):
            return f"the label of {name!r} is a spreadsheet's error, {label}."
        if SEVERAL_VALUES in label:
            advice = "To learn one column, set data.label_column."
            return f"{name!r} has several labels, and an image can have only one. {advice}"
        if not paths:
            more = f" {count:,} rows name a missing file." if (count := self.row_images.count([])) > 1 else ""
            return f"the image {name!r} is missing from {self.images.root}.{more}"
        return None

    def _check_one_file_column(self) -> None:
        if len(self.file_columns) > 1 and not self.choice.file_column:
            raise self._several("the images' names", self.file_columns, "data.file_column to one")

    def _several(self, what: str, likely: list[int], setting: str) -> InputError:
        found = f"several columns of {self.path} could hold {what}"
        return InputError(f"{found}: {self.listed(likely)}. Set {setting}.")

    def _fault(self, row: Row, message: str) -> InputError:
        return InputError(f"{self.path}, row {row.number}: {message}")


def is_label_name(column: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(_plain(column)))


def is_like_label_name(column: str) -> bool:
    """Also true of `class_id` and `label_name`."""
    return bool(_LIKE_LABEL_NAME.fullmatch(_plain(column)))


def is_group_name(column: str) -> bool:
    return bool(_GROUP_NAME.fullmatch(_plain(column)))


def could_be_labels(cells: Sequence[str]) -> bool:
    """Whether they repeat as classes do, and unlike captions or measurements."""
    return 2 <= len(set(cells) - {""}) <= len(cells) / 2


def has_image_suffix(name: str) -> bool:
    return suffix_of(name) in READABLE_SUFFIXES or suffix_of(name) in UNREADABLE_SUFFIXES


def split_of_table(path: Path, images: ImageNames) -> str | None:
    """The split that its name or its folder mentions."""
    return split_within(path.stem) or images.split_of(str(path))


def _columns_and_rows(rows: list[Row], images: ImageNames, folder: Path) -> tuple[list[str], list[Row], bool]:
    """The columns' names, the rows under them, and whether there was a header."""
    if header := _header(rows, images, folder):
        columns = header.cells[: max(at for at, name in enumerate(header.cells) if name) + 1]
        rows = [row for row in rows if row.number > header.number and row.cells != header.cells]
    else:
        width = Counter(len(row.cells) for row in rows).most_common(1)[0][0] if rows else 0
        columns = [str(number) for number in range(1, width + 1)]
    for row in rows:
        row.cells.extend([""] * (len(columns) - len(row.cells)))
    return columns, rows, bool(header)


def _header(rows: list[Row], images: ImageNames, folder: Path) -> Row | None:
    """The row above the first that names an image. Whatever stands above that is a title."""
    if rows and rows[0].number == 0:  # Row 0 holds the keys of a JSON Lines file.
        return rows[0]

    def names_no_image(row: Row) -> bool:
        return not any(has_image_suffix(cell) or images.named(cell, folder) for cell in row.cells)

    first = len(list(takewhile(names_no_image, rows[:_HEADER_ROWS])))
    above = [row for row in rows[:first] if any(row.cells[1:])] or rows[:first][-1:]
    if first in (0, len(rows), _HEADER_ROWS):
        return above[0] if above else None
    # A row whose image is missing is no header, and shows it by a label that later rows have too.
    later = filterfalse(names_no_image, rows[first:SAMPLE_ROWS])
    seen = {(at, cell) for row in later for at, cell in enumerate(row.cells) if cell}
    return ([row for row in above if seen.isdisjoint(enumerate(row.cells))] or above)[-1]


def _flagged_split(column: str) -> str | None:
    """The split that a column of flags such as `is_train` marks."""
    return split_within(column) or split_named(_plain(column).removeprefix("is"))


def _are_numbers(cells: list[str]) -> bool:
    return not re.search(r"[^\d.,-]", "".join(cells))


def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())
