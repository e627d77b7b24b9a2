"""Finding the tables that are about a folder's images. None is passed over for being hard to read."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from gcu_zoo.data.folders import all_images, subfolders, visible_entries
from gcu_zoo.data.image_names import ImageNames
from gcu_zoo.data.label_tables import (
    FOLDERS,
    NO_COLUMN,
    SAMPLE_ROWS,
    LabelChoice,
    LabelTable,
    has_image_suffix,
    split_of_table,
)
from gcu_zoo.data.split_names import split_within, words_of
from gcu_zoo.data.table_files import TABLE_SUFFIXES
from gcu_zoo.errors import InputError
from gcu_zoo.files import user_path

_TEXT_SUFFIXES = (".txt", ".json")  # Such a file is more often something else than a table.
_NOT_LABELS = {"submission", "submissions", "prediction", "predictions", "readme", "license", "licence"}
_PREDICT_COLUMNS = ["path", "rank", "class", "probability"]  # `gcu-zoo predict` writes these.
SET_LABELS = f"set data.labels to the table of labels, or to {FOLDERS} if the folders are the classes."


def read_tables(root: Path, choice: LabelChoice) -> tuple[list[LabelTable], list[str]]:
    """The tables that name images, and a sentence on each that seems to list images but names none."""
    if choice.from_folders and not choice.named_columns:
        return [], []
    paths = [table_path(name, root) for name in choice.tables]
    beside = [path for path in _files_beside(root) if not any(map(path.samefile, paths))]
    images = ImageNames(root, all_images(root) if paths or beside else [])
    named = [LabelTable.read(path, images, choice, is_named=True) for path in paths]
    given = {split for table in named for split in table.splits}
    tables, strangers = [*named], []
    for path in _likely_tables(beside, images):
        try:
            start = LabelTable.read(path, images, choice, limit=SAMPLE_ROWS)  # Some other table may be huge.
            if start.file_columns and start.columns != _PREDICT_COLUMNS:
                if _adds_to(table := LabelTable.read(path, images, choice), named):
                    tables.append(table)
            elif not start.file_columns and _seems_to_list_images(start):
                strangers.append(f"{path} seems to list images, but names none of those under {root}.")
        except InputError as error:
            # Naming a table settles that an unreadable one isn't meant, unless it is another split's.
            if (split_of_table(path, images) or "train") not in given:
                raise InputError(f"{error} If it has no labels, {SET_LABELS}") from error
    for key, name in choice.named_columns:
        if not any(table.columns_named(name) for table in tables):
            has = "; ".join(f"{table.path} has {table.listed()}" for table in tables[:3])
            fault = (
                f"{key} is {name!r}, but the columns lack it: {has or f'no table in {root} names images'}."
            )
            raise InputError(" ".join([fault, *strangers, "data.labels can list the tables."]))
    return tables, strangers


def _adds_to(table: LabelTable, named: list[LabelTable]) -> bool:
    """Beside the named tables, another counts only for groups, or for a new split of images without one."""
    if named and table.group_columns and not any(table.row_splits):
        return True
    has_all_splits = table.choice.split_column == NO_COLUMN
    for other in named:
        rows = zip(other.row_images, other.row_splits, strict=True)
        settled = {path for paths, split in rows if split or has_all_splits for path in paths}
        if table.splits <= other.splits or not all(map(settled.isdisjoint, table.row_images)):
            return False
    return True


def table_path(name: str, root: Path | None) -> Path:
    """A name counts from the root, or else from the working folder. `./` means the latter alone."""
    here = user_path(name).absolute()
    beside = root / user_path(name) if root and not name.startswith(("./", ".\\")) else here
    for path in beside, here:
        if path.is_file():
            real = path.parent.resolve() / path.name  # Either of the two may be spelt through a link.
            is_inside = root and real.is_relative_to(root.resolve())
            return root / real.relative_to(root.resolve()) if root and is_inside else path
    places = " or ".join(dict.fromkeys(map(str, [beside, here])))
    raise InputError(f"data.labels names no file: there is no {places}.")


def parse_labels(labels: Any, root: str | Path | None) -> str | list[str] | None:
    """`data.labels` in its one spelling: from the root for a table under it, and else in full."""
    if labels is None or str(labels).strip().lower() == FOLDERS:
        return labels and FOLDERS
    names = [str(name) for name in labels] if isinstance(labels, list | tuple) else [str(labels)]
    folder = None if root is None else user_path(root).absolute()
    # Reading the data will raise this again, unless it first finds that the root is wrong.
    with suppress(InputError):
        paths = [table_path(name, folder) for name in names]
        names = [
            p.relative_to(folder).as_posix() if folder and folder in p.parents else str(p) for p in paths
        ]
    return names[0] if len(names) == 1 else names or None


def _files_beside(root: Path) -> list[Path]:
    """What may be tables, in the root and in the folders directly under it."""
    return [
        Path(entry.path)
        for folder in (root, *subfolders(root))
        for entry in visible_entries(folder)
        if entry.name.lower().endswith((*TABLE_SUFFIXES, *_TEXT_SUFFIXES))
        and not entry.name.startswith("~$")  # Excel locks an open workbook with such a file.
        and _NOT_LABELS.isdisjoint(words_of(entry.name))
        and entry.is_file()
    ]


def _likely_tables(paths: list[Path], images: ImageNames) -> list[Path]:
    """Without text that names no images, and without files of notes on each image, such as its boxes."""
    namesakes = [path for path in paths if images.ending_in(path.stem)]
    in_folder = Counter(path.parent for path in namesakes)
    notes = {path for path in namesakes if in_folder[path.parent] > 2}
    others = [path for path in paths if path not in notes]
    return [p for p in others if p.suffix.lower() not in _TEXT_SUFFIXES or _lists_images(p, images)]


def _lists_images(path: Path, images: ImageNames) -> bool:
    """Whether text names images, however it is laid out: ten, or half of them, or one if it is a split's."""
    with path.open(encoding="utf-8", errors="ignore") as file:
        text = file.read(2**16).replace("\0", "")  # UTF-16 is to be refused, not overlooked.
    names = {*re.split(r"""[\n\t,;|"'\ufeff]""", text), *text.split()}
    count = len({tuple(images.named(name.strip(), path.parent)) for name in names} - {()})
    return count >= (1 if split_within(path.stem) else max(1, min(10, len(images.paths) // 2)))


def _seems_to_list_images(start: LabelTable) -> bool:
    """It has file names, or a row for every other image, as when a spreadsheet has made 7 of 007."""
    cells = [*start.columns, *(cell for row in start.rows for cell in row.cells)]
    is_long = 2 * len(start.rows) > min(len(start.images.paths), SAMPLE_ROWS) and len(start.columns) > 1
    return is_long or any(map(has_image_suffix, cells))
