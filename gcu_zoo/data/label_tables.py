"""A table about images: which columns hold the file, the label, the split and the group of each."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gcu_zoo.data.decoding import READABLE_SUFFIXES, UNREADABLE_SUFFIXES, suffix_of
from gcu_zoo.data.image_names import ImageNames
from gcu_zoo.data.split_names import split_named, split_within, words_of
from gcu_zoo.data.table_files import NOT_UTF8, SEVERAL_VALUES, Row, read_sheets
from gcu_zoo.errors import InputError

FOLDERS = "folders"  # the value of `data.labels` that takes the classes from the folders
NO_COLUMN = "false"  # the value of `data.split_column` or `data.group_column` that says there is none

_LABEL_NAME = re.compile(r"(label|class|category|target)(e?s|name|id|idx|index)?")
_GROUP_NAME = re.compile(r"(patient|participant)(id)?|(subject|lesion|group)id")
_NEVER_LABELS = ("id", "index", "idx", "imageid", "unnamed0", "width", "height")
_SPLIT_WORDS = {"split", "partition", "holdout", "heldout", "held", "eval", "set", "subset"}
_FLAGS = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class LabelChoice:
    """What the config's keys of these names say."""

    labels: str | Sequence[str] | None = None
    file_column: str | None = None
    label_column: str | tuple[str, ...] | None = None
    split_column: str | None = None
    group_column: str | None = None
    exact_labels: bool = False

    @classmethod
    def of(cls, data: Mapping[str, Any]) -> "LabelChoice":
        """From a config's `data` section, where a column may be a number, and false may be text."""

        def column(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return tuple(map(str, value)) or None
            return None if value is None else NO_COLUMN if str(value).lower() == NO_COLUMN else str(value)

        columns = {key: column(data.get(key)) for key in cls.__annotations__ if key.endswith("_column")}
        return cls(data.get("labels"), exact_labels=bool(data.get("exact_labels")), **columns)

    @property
    def tables(self) -> list[str]:
        if self.labels in (None, FOLDERS):
            return []
        return [self.labels] if isinstance(self.labels, str) else list(self.labels or [])

    @property
    def label_columns(self) -> Sequence[str]:
        return [self.label_column] if isinstance(self.label_column, str) else self.label_column or []

    @property
    def named_columns(self) -> list[tuple[str, str]]:
        """Each key that names a column of labels, splits or groups, with that name."""
        named = [("data.split_column", self.split_column), ("data.group_column", self.group_column)]
        named += [("data.label_column", name) for name in self.label_columns if self.labels != FOLDERS]
        return [(key, name) for key, name in named if name and name != NO_COLUMN]

    @property
    def asks_for_table(self) -> bool:
        return self.labels != FOLDERS and bool(self.labels or self.file_column or self.label_column)


@dataclass(frozen=True, slots=True)
class Entry:
    """What one row says of its image."""

    path: str
    label: str
    split: str | None
    table: "LabelTable"
    row: Row

    @property
    def where(self) -> str:
        return f"{self.table.path}, row {self.row.number}"


@dataclass(frozen=True, eq=False)
class LabelTable:
    """Without a header, its columns are named by their numbers, from 1."""

    path: Path
    columns: list[str]
    rows: list[Row]
    has_header: bool
    images: ImageNames
    choice: LabelChoice
    is_named: bool  # by `data.labels`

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

    def column(self, name: str) -> int | None:
        """The position of a column that is given by its name, in any case, or by its number."""
        for found in (
            [at for at, column in enumerate(self.columns) if column == name],
            [at for at, column in enumerate(self.columns) if _plain(column) == _plain(name)],
            [at for at in range(len(self.columns)) if str(at + 1) == name],
        ):
            if len(found) == 1:
                return found[0]
        return None

    def columns_named(self, names: Sequence[str]) -> list[int]:
        """Their positions, if it has them all."""
        found = [at for name in names if (at := self.column(name)) is not None]
        return found if len(found) == len(names) else []

    def listed(self, columns: Sequence[int] | None = None) -> str:
        return ", ".join(repr(self.columns[at]) for at in (columns or range(len(self.columns)))[:30])

    @cached_property
    def file_columns(self) -> list[int]:
        """The columns that could hold the images' names, told by what they hold."""
        sample, found = self.rows[:_SAMPLE_ROWS], {}
        for at, column in enumerate(self.columns):
            # The label 1 would name the image 1.png, and so would the row numbers in a column without a name.
            if not is_label_name(column) and (column or any(has_image_suffix(r.cells[at]) for r in sample)):
                named = (self.images.named(row.cells[at], self.path.parent) for row in sample)
                found[at] = [paths[0] if paths else None for paths in named]
        counts = {at: len(set(paths) - {None}) for at, paths in found.items()}
        likely = [at for at, count in counts.items() if count and 2 * count > max(counts.values())]
        likely = [at for at in likely if any(has_image_suffix(row.cells[at]) for row in sample)] or likely
        if likely and (not self.has_header or all(found[at] == found[likely[0]] for at in likely)):
            return likely[:1]
        return likely

    @cached_property
    def file_column(self) -> int:
        """The one that `data.file_column` names, or else the first that could be it."""
        given = self.choice.file_column
        if found := self.columns_named([given]) if given else self.file_columns:
            return found[0]
        if given:
            raise InputError(f"data.file_column is {given!r}, but {self.path} has {self.listed()}.")
        raise InputError(
            f"no column of {self.path} holds the images' names: it has {self.listed()}."
            f" Its images must lie under {self.images.root}. Set data.file_column."
        )

    @cached_property
    def split_column(self) -> int | None:
        """Whichever column looks like it. `row_splits` refuses one whose meaning isn't certain."""
        if given := self.choice.split_column:
            return None if given == NO_COLUMN else self.column(given)
        others = [at for at in self._other_columns if not is_label_name(self.columns[at])]
        likely = [at for at in others if self._looks_like_splits(at)]
        if len(likely) > 1:
            raise self._several("the splits", likely, "data.split_column to one, or to false")
        return likely[0] if likely else None

    @cached_property
    def group_columns(self) -> list[int]:
        if given := self.choice.group_column:
            return [] if given == NO_COLUMN else self.columns_named([given])
        return [at for at in self._other_columns if _GROUP_NAME.fullmatch(_plain(self.columns[at]))]

    @cached_property
    def id_columns(self) -> list[int]:
        """The other columns that number something, as `plant_id` does."""
        others = [at for at in self._other_columns if not is_label_name(self.columns[at])]
        return [at for at in others if words_of(self.columns[at])[1:][-1:] == ["id"]]

    @cached_property
    def label_choices(self) -> list[list[int]]:
        """What could hold the labels: one column each, or a set of one-hot columns."""
        if names := self.choice.label_columns:
            return [found] if (found := self.columns_named(names)) else []
        others = [at for at in self._other_columns if at not in (self.split_column, *self.group_columns)]
        others = [at for at in others if _plain(self.columns[at]) not in _NEVER_LABELS]
        if not self.has_header:  # numbers beside a column of names are a box or a size, as in Tiny-ImageNet
            others = [at for at in others if self._values(at)]
            others = [at for at in others if not all(map(_is_number, self._values(at)))] or others
        elif named := [at for at in others if is_label_name(self.columns[at])]:
            others = named
        elif len(flags := [at for at in others if self._holds_flags(at)]) > 1:
            rest = ([row.cells[at] for row in self.rows] for at in others if at not in flags)
            if not any(map(could_be_labels, rest)):
                return [flags]
        return [[at] for at in others]

    def label_columns(self) -> list[int]:
        """The one choice, or none."""
        self._check_one_file_column()
        if len(self.label_choices) > 1:
            likely = [columns[0] for columns in self.label_choices]
            raise self._several(
                "the labels", likely, "data.label_column to one, or to a list of one-hot ones"
            )
        return self.label_choices[0] if self.label_choices else []

    def label_in(self, row: Row, columns: list[int]) -> str:
        """Empty where the row has none."""
        if len(columns) == 1:
            return " ".join(row.cells[columns[0]].split())  # a no-break space looks like any other
        if not all(row.cells[at].lower() in (*_FLAGS, "") for at in columns):
            raise self._fault(row, f"the one-hot columns {self.listed(columns)} must hold 0 or 1.")
        marked = [self.columns[at] for at in columns if _FLAGS.get(row.cells[at].lower())]
        return SEVERAL_VALUES if len(marked) > 1 else "".join(marked)

    @cached_property
    def row_splits(self) -> list[str | None]:
        """By its column, or else by the table's name or folder."""
        if self.split_column is None:
            return [split_within(self.path.stem) or self.images.split_of(str(self.path))] * len(self.rows)
        return [self._split_in(row, self.split_column) for row in self.rows]

    @property
    def splits(self) -> set[str]:
        """A table that mentions none gives the training images."""
        return {split or "train" for split in self.row_splits}

    @cached_property
    def row_images(self) -> list[list[str]]:
        """For each row, the images that it could mean."""
        found: dict[int, list[str]] = {}
        for split in set(self.row_splits):
            rows = [row for row, its in zip(self.rows, self.row_splits, strict=True) if its == split]
            names = [row.cells[self.file_column] for row in rows]
            labels = [[self.label_in(row, columns) for columns in self.label_choices] for row in rows]
            paths = self.images.of_split(names, labels, self.path.parent, split)
            found |= dict(zip((row.number for row in rows), paths, strict=True))
        return [found[row.number] for row in self.rows]

    def entries(self, label_columns: list[int]) -> list[Entry]:
        """Each row's, but for a test split without labels. With no labels to give, it may lack images."""
        self._check_one_file_column()
        labels = [self.label_in(row, label_columns) for row in self.rows]
        has_test_labels = ("test", True) in zip(self.row_splits, map(bool, labels), strict=True)
        found = []
        for row, paths, label, split in zip(self.rows, self.row_images, labels, self.row_splits, strict=True):
            if label_columns and (split != "test" or has_test_labels):
                self._check(row, paths, label)
            elif label_columns or not paths:
                continue
            if len(paths) > 1:
                both = " and ".join(os.path.relpath(path, self.images.root) for path in paths[:2])
                name = row.cells[self.file_column]
                raise self._fault(row, f"{name!r} names both {both}. Give its path in full.")
            found.append(Entry(paths[0], label, split, self, row))
        return found

    @cached_property
    def _other_columns(self) -> list[int]:
        taken = {self.file_column, *self.file_columns, *self.columns_named(self.choice.label_columns)}
        return [at for at, column in enumerate(self.columns) if column and at not in taken]

    def _values(self, at: int) -> set[str]:
        return {row.cells[at].lower() for row in self.rows} - {""}

    def _holds_flags(self, at: int) -> bool:
        return bool(values := self._values(at)) and values <= _FLAGS.keys()

    def _looks_like_splits(self, at: int) -> bool:
        values, words = self._values(at), set(words_of(self.columns[at]))
        splits = set(map(split_named, values)) - {None}
        if self._holds_flags(at) and (_flagged_split(self.columns[at]) or any(map(split_named, words))):
            return True
        if words & _SPLIT_WORDS:
            return bool(splits) or 2 <= len(values) <= 5
        if len(splits) == 1 and words.isdisjoint(("dataset", "phase", "usage")):
            # `train` may be the vehicle, in the only column that is left for the labels.
            return 2 <= len(values) <= 3 and (len(self._other_columns) > 1 or bool(self.choice.label_column))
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

    def _check(self, row: Row, paths: list[str], label: str) -> None:
        name = row.cells[self.file_column]
        later_lines = "\n".join(cell.partition("\n")[2] for cell in row.cells if "\n" in cell)
        if any(row.cells[len(self.columns) :]):
            advice = "An image has one label, and a value that holds the separator needs quotation marks."
            fault = f"it has more cells than the {len(self.columns)} columns. {advice}"
        elif any(
            self.images.named(part.strip(), self.path.parent) for part in re.split("[\n,;\t|]", later_lines)
        ):
            fault = "a quotation mark is left open, so that a cell takes in the next rows."
        elif re.search(f"[{NOT_UTF8}\ud800-\udfff]", name + label):
            fault = "it is not UTF-8 text. Save the table as CSV UTF-8."
        elif not name:
            fault = "it names no image."
        elif not label:
            fault = f"the label of {name!r} is empty."
        elif re.fullmatch(r"#(N/A|[A-Z/0]+[!?])", label):
            fault = f"the label of {name!r} is a spreadsheet's error, {label}."
        elif SEVERAL_VALUES in label:
            advice = "To learn one column, set data.label_column."
            fault = f"{name!r} has several labels, and an image can have only one. {advice}"
        elif not paths:
            more = f" {count:,} rows name a missing file." if (count := self.row_images.count([])) > 1 else ""
            fault = f"the image {name!r} is missing from {self.images.root}.{more}"
        else:
            return
        raise self._fault(row, fault)

    def _check_one_file_column(self) -> None:
        if len(self.file_columns) > 1 and not self.choice.file_column:
            raise self._several("the images' names", self.file_columns, "data.file_column to one")

    def _several(self, what: str, likely: list[int], setting: str) -> InputError:
        return InputError(
            f"several columns of {self.path} could hold {what}: {self.listed(likely)}. Set {setting}."
        )

    def _fault(self, row: Row, message: str) -> InputError:
        return InputError(f"{self.path}, row {row.number}: {message}")


def is_label_name(column: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(_plain(column)))


def could_be_labels(cells: list[str]) -> bool:
    """Whether they repeat as classes do, and unlike captions or measurements."""
    values = set(cells) - {""}
    return 2 <= len(values) <= min(len(cells) / 2, 10 if all(map(_is_number, values)) else len(cells))


def has_image_suffix(name: str) -> bool:
    return suffix_of(name) in READABLE_SUFFIXES or suffix_of(name) in UNREADABLE_SUFFIXES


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
    if rows and rows[0].number == 0:  # the keys of JSON Lines
        return rows[0] if any(rows[0].cells) else None
    naming = (any(has_image_suffix(cell) or images.named(cell, folder) for cell in row.cells) for row in rows)
    first = next((at for at, names_image in zip(range(20), naming, strict=False) if names_image), None)
    above = rows[: 20 if first is None else first]
    above = [row for row in above if any(row.cells[1:])] or above[-1:]
    if first is None:
        return above[0] if above else None
    # A row whose image is missing is no header, and shows it by a label that later rows have too.
    later = [row for row in rows[first:_SAMPLE_ROWS] if row.cells not in [other.cells for other in above]]
    seen = {(at, cell) for row in later for at, cell in enumerate(row.cells) if cell}
    above = [row for row in above if seen.isdisjoint(enumerate(row.cells))] or above
    # Nor is a row of units under a header that names the labels.
    others = [at for at, cell in enumerate(rows[first].cells) if not images.named(cell, folder)]
    with_label = [
        row for row in above if any(is_label_name(c) for at, c in enumerate(row.cells) if at in others)
    ]
    return (with_label or above)[-1] if above else None


def _flagged_split(column: str) -> str | None:
    """The split that a column of flags such as `is_train` marks."""
    return split_within(column) or split_named(_plain(column).removeprefix("is"))


def _is_number(cell: str) -> bool:
    return not re.search(r"[^\d.,-]", cell)


def _plain(column: str) -> str:
    return re.sub(r"[\W_]", "", column.casefold())
