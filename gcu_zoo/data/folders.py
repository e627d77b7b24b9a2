"""Finding the images, classes and splits in a folder, as people really have them."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gcu_zoo.data.decoding import READABLE_SUFFIXES, UNREADABLE_SUFFIXES, suffix_of, unsupported_format
from gcu_zoo.data.split_names import SPLITS, split_named
from gcu_zoo.errors import InputError
from gcu_zoo.runs.folder import RECORD_FILE, RunFolder

DirEntry = os.DirEntry[str]

_SYSTEM_NAMES = frozenset(
    {
        "__macosx",
        "__pycache__",
        "@eadir",
        "#recycle",
        "$recycle.bin",
        "lost+found",
        "system volume information",
    }
)
_LAYOUTS = (
    "data.root needs train/ with val/, test/ or both, each with a folder per class; or class folders alone;"
    " or a table of labels"
)


class Entry(NamedTuple):
    """An image's label and split, with the table and the row that give them, unless its folder does."""

    path: str
    label: str
    split: str | None
    table: Path | None = None
    row: int | None = None

    @property
    def where(self) -> str:
        return f"{self.table}, row {self.row}" if self.table else self.path


@dataclass
class Layout:
    entries: list[Entry] = field(default_factory=list)
    has_train_folder: bool = False
    unlabelled: dict[str, Path] = field(default_factory=dict)  # These split folders have no class folders.
    notes: list[str] = field(default_factory=list)  # These are warned of, if this layout is the one used.
    # Each image's path has its groups, such as its patient.
    groups: dict[str, list[str]] = field(default_factory=dict)

    @property
    def classes(self) -> list[str]:
        return sorted({entry.label for entry in self.entries if entry.split == "train"})

    @property
    def is_unsplit(self) -> bool:
        """Whether a fifth is to be held out. A train/ with nothing beside it is more likely a mistake."""
        is_alone = self.has_train_folder and not self.unlabelled
        return not is_alone and all(entry.split == "train" for entry in self.entries)


def walk_images(
    folder: str | Path, _parents: tuple[Path, ...] = (), on_error: Callable[[OSError], None] | None = None
) -> Iterator[DirEntry]:
    """Every image at any depth, in name order, with those in formats that we can't read. Follows links."""
    real = Path(folder).resolve()
    if any(parent.is_relative_to(real) for parent in _parents):  # This link leads back up the tree.
        return
    entries = visible_entries(folder)
    readable = {entry.name.rpartition(".")[0] for entry in entries if _is_readable(entry)}
    for entry in entries:
        try:
            if entry.is_dir():
                yield from walk_images(entry.path, (*_parents, real), on_error)
            elif _is_readable(entry):
                yield entry
            elif (
                suffix_of(entry.name) in UNREADABLE_SUFFIXES and entry.name.rpartition(".")[0] not in readable
            ):
                yield entry  # A camera's raw file beside its JPEG is left out, as it is the same picture.
        except OSError as error:
            if not on_error:
                raise
            on_error(error)


def has_images(folder: str | Path) -> bool:
    return any(walk_images(folder))


def all_images(folder: Path) -> list[str]:
    """As `walk_images`, without the pictures of any runs that lie in the folder."""
    runs = tuple(f"{entry.path}{os.sep}" for entry in visible_entries(folder) if _holds_runs(entry))
    return [entry.path for entry in walk_images(folder) if not entry.path.startswith(runs)]


def scan_layout(root: Path) -> Layout:
    """The images by their class folders. Class folders alone are all for training."""
    layout = Layout()
    (_, first), *held_out = _split_folders(root, layout.notes).items()
    training = _scan_classes(first, layout.notes)
    if len(training) < 2:
        raise InputError(f"{first} has {len(training)} class folders, and training needs 2: {_LAYOUTS}.")
    for name, files in training.items():
        if not files:
            raise InputError(f"class folder {first / name} has no images.")
        layout.entries += [Entry(path, name, "train") for path in files]
    for split, folder in held_out:
        # Its images may lie loose, or in one folder such as `images`.
        if len(subfolders(folder)) <= 1 and not has_class_folders(folder, [*training]) and has_images(folder):
            layout.unlabelled[split] = folder
        else:
            layout.entries += scan_held_out(folder, [*training], first, layout.notes)
    layout.has_train_folder = first != root
    return layout


def class_matcher(classes: list[str]) -> Callable[[str], str | None]:
    """Gives the training class that a held-out split means by a name, which may differ in letter case."""
    by_folded: dict[str, list[str]] = {}
    for name in classes:
        by_folded.setdefault(name.casefold(), []).append(name)

    def class_named(name: str) -> str | None:
        matches = by_folded.get(name.casefold(), [])
        return name if name in matches else matches[0] if len(matches) == 1 else None

    return class_named


def checked_image(image: DirEntry | str) -> str:
    """The path, if it is that of a file in a format that we read."""
    path = os.fspath(image)
    if suffix_of(path) not in READABLE_SUFFIXES:
        raise unsupported_format(path)
    if not (Path(image) if isinstance(image, str) else image).is_file():
        raise InputError(f"can't read image {path}: it is a broken link, or not a plain file.")
    return path


def has_class_folders(folder: Path, classes: list[str]) -> bool:
    class_named = class_matcher(classes)
    return any(class_named(composed(inner.name)) for inner in subfolders(folder))


def _split_folders(root: Path, notes: list[str]) -> dict[str, Path]:
    """The training split comes first."""
    folders = subfolders(root)
    named = [folder for folder in folders if split_named(folder.name)]
    others = [folder for folder in folders if folder not in named and has_images(folder)]
    # A folder named `train` beside `car` may be a class.
    is_class = len(named) == 1 and others and not any(map(has_images, subfolders(named[0])))
    if not named or is_class:
        for folder in others:
            inner = {split_named(inner.name) for inner in subfolders(folder)}
            if "train" in inner and inner & {"val", "test"}:
                raise InputError(f"{folder} holds splits, so it isn't a class of {root}: {_LAYOUTS}.")
        _note_split_like_classes(others, notes)
        return {"train": root}
    splits: dict[str, Path] = {}
    for folder in named:
        if (other := splits.setdefault(str(split_named(folder.name)), folder)) != folder:
            raise InputError(f"{other} and {folder} name the same split. Rename or move one.")
        if not subfolders(folder) and (splits.get("train") == folder or not has_images(folder)):
            raise InputError(f"{folder} has no class folders: {_LAYOUTS}.")
    if others and not ("train" in splits and len(splits) > 1):
        raise InputError(f"{named[0]} looks like a split, but {others[0]} like a class: {_LAYOUTS}.")
    if "train" not in splits:
        raise InputError(f"{root} has {named[0].name}/ but no train/: {_LAYOUTS}.")
    for folder in others:
        notes.append(f"{folder} is not a split, so its images are left out.")
    return {split: splits[split] for split in SPLITS if split in splits}


def _note_split_like_classes(folders: list[Path], notes: list[str]) -> None:
    inner = {tuple(subfolder.name for subfolder in subfolders(folder)) for folder in folders}
    if len(folders) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1:
        notes.append(
            f"{folders[0]} and its neighbours are taken as the classes, though each holds the same folders"
            f" ({', '.join(names[:3])}). If they are splits, name them train, val or test."
        )


def _scan_classes(folder: Path, notes: list[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for subfolder in subfolders(folder):
        name = composed(subfolder.name)
        if any("\ud800" <= letter <= "\udfff" for letter in name):
            raise InputError(f"the name of class folder {str(subfolder)!a} is not UTF-8. Rename it.")
        classes.setdefault(name, []).extend(map(checked_image, walk_images(subfolder, (folder.resolve(),))))
    if classes and (loose := [entry for entry in visible_entries(folder) if _is_readable(entry)]):
        notes.append(f"images in no class folder are left out: {loose[0].path} ({len(loose)} in all).")
    return classes


def scan_held_out(folder: Path, classes: list[str], origin: Path, notes: list[str]) -> list[Entry]:
    """The images in a split's class folders. `origin` is the folder or the table that has the classes."""
    found, class_named = [], class_matcher(classes)
    for name, files in _scan_classes(folder, notes).items():
        if not files:
            notes.append(f"class folder {folder / name} has no images.")
        elif (known := class_named(name)) is None:
            raise InputError(f"class {folder / name} is not in {origin}, so it can't be learnt.")
        else:
            found += [Entry(path, known, split_named(folder.name)) for path in files]
    if not found:
        raise InputError(f"{folder} has no images.")
    return found


def subfolders(folder: Path) -> list[Path]:
    entries = visible_entries(folder)
    for entry in entries:
        if entry.is_symlink() and "." not in entry.name and not Path(entry.path).exists():
            raise InputError(f"{entry.path} is a broken link.")
    return [Path(entry.path) for entry in entries if entry.is_dir() and not _holds_runs(entry)]


def _holds_runs(entry: DirEntry) -> bool:
    """Training from inside the data's folder leaves its runs, with their pictures, beside the classes."""
    if not entry.is_dir():
        return False
    folder = Path(entry.path)
    records = folder.rglob(RECORD_FILE) if folder.name == "runs" else folder.glob(RECORD_FILE)
    return any(RunFolder(record.parent).config_file.exists() for record in records)


def visible_entries(folder: str | Path) -> list[DirEntry]:
    with os.scandir(folder) as entries:
        visible = [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES
        ]
    return sorted(visible, key=lambda entry: composed(entry.name))


def _is_readable(entry: DirEntry) -> bool:
    return suffix_of(entry.name) in READABLE_SUFFIXES


def composed(name: str) -> str:
    """macOS and Linux spell accented letters with different code points."""
    return unicodedata.normalize("NFC", name)
