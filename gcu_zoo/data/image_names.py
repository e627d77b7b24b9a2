"""Which file a label table means by a name."""

import os
import posixpath
import re
import unicodedata
from pathlib import Path

from gcu_zoo.data.decoding import READABLE_SUFFIXES, suffix_of
from gcu_zoo.data.split_names import split_within


class ImageNames:
    """The images under a root, by every end of their paths, with and without the extension."""

    def __init__(self, root: Path, paths: list[str]) -> None:
        self.root, self.paths = root, paths
        self._prefix = _plain(f"{os.path.normpath(root)}/")
        self._real_root = root.resolve()
        self._by_path: dict[str, list[str]] = {}
        self._by_end: dict[str, list[str]] = {}
        self._folders: set[str] = set()
        self._splits: dict[str, str | None] = {}
        for path in paths:
            whole = _plain(os.path.normpath(path))
            *folders, name = whole.removeprefix(self._prefix).split("/")
            self._folders.update(folders)
            for key in whole, whole.rpartition(".")[0]:
                self._by_path.setdefault(key, []).append(path)
            for start in range(len(folders) + 1):
                end = "/".join([*folders[start:], name])
                for key in end, end.rpartition(".")[0]:
                    self._by_end.setdefault(key, []).append(path)

    def at_path(self, name: str, folder: Path) -> list[str]:
        """The images that `name` leads to as a path, from a table's folder or from the root."""
        name = name.replace("\\", "/")
        for start in folder, self.root:
            path = posixpath.normpath(posixpath.join(start, name))
            if found := self._by_path.get(plain := _plain(path)):
                return found
            is_outside = not plain.startswith(self._prefix) and suffix_of(name) in READABLE_SUFFIXES
            if is_outside and "/" in name and os.path.isfile(path):  # noqa: PTH113 (Path's raises on a long name)
                real = Path(path).parent.resolve() / Path(path).name
                if not real.is_relative_to(self._real_root):
                    return [path]
                return self._by_path.get(self._prefix + _plain(str(real.relative_to(self._real_root))), [])
        return []

    def ending_in(self, name: str, exactly: bool = False) -> list[str]:
        """The images whose paths end in `name`, after any folders that only its author's machine had."""
        parts = _plain(name).split("/")
        for start in range(1 if exactly else len(parts)):
            # If the folder is here, or is a split, then a file of that name elsewhere is another image.
            if start and (parts[start - 1] in self._folders or split_within(parts[start - 1])):
                continue
            if found := self._by_end.get("/".join(parts[start:])):
                return found
        return []

    def named(self, name: str, folder: Path) -> list[str]:
        return (self.at_path(name, folder) or self.ending_in(name)) if name else []

    def of_split(
        self, listed: list[tuple[str, list[str]]], folder: Path, split: str | None
    ) -> list[list[str]]:
        """The images that each of one split's names could mean. A name comes with its possible labels."""
        found = {name: self.at_path(name, folder) for name, _ in listed if name}
        by_ends = {name: self.ending_in(name) for name, paths in found.items() if not paths}
        # Each split's folder may have its own 7.png. The names keep to one kind of folder, so that one
        # that is missing there isn't silently taken from another.
        kinds = [set(map(self.split_of, paths)) for paths in by_ends.values()]
        homes = [home for home in (split or "train", None, "train") if any(home in kind for kind in kinds)]
        is_confined = bool(homes) and (bool(split) or any(len(kind) > 1 for kind in kinds))

        def at_home(paths: list[str]) -> list[str]:
            return [path for path in paths if not is_confined or self.split_of(path) == homes[0]]

        def meant(name: str, labels: list[str]) -> list[str]:
            paths = found.get(name, [])
            if len(paths) > 1:  # Each class's folder may have its own 001.png.
                in_class = (at_home(self.ending_in(f"{label}/{name}", exactly=True)) for label in labels)
                paths = next(filter(None, in_class), paths)
            if len(paths) == 2:  # Names may differ only in their letter case.
                spelt = re.split(r"[/\\]", name)[-1]
                paths = [path for path in paths if spelt in (Path(path).name, Path(path).stem)] or paths
            return paths

        found |= {name: at_home(paths) for name, paths in by_ends.items()}
        return [meant(name, labels) for name, labels in listed]

    def split_of(self, path: str) -> str | None:
        """The split that the folders between the root and a file mention."""
        folder = path.rpartition(os.sep)[0]
        if folder not in self._splits:
            names = (
                Path(folder).relative_to(self.root).parts if Path(folder).is_relative_to(self.root) else ()
            )
            self._splits[folder] = next(filter(None, map(split_within, names)), None)
        return self._splits[folder]


def _plain(path: str) -> str:
    """The same for a path as Windows, macOS and Linux would each accept it."""
    return unicodedata.normalize("NFC", path).casefold().replace("\\", "/")
