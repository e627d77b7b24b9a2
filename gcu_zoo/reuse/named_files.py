"""The files that a library may have read without Python, as h5py, pyarrow, SQLite and OpenCV do.

Nothing reports those, so they are found from the strings in the user's code. One too many costs only time.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from string import digits

# What parts one word of a path from the next: a slash, or a blank as in "fold{}.h5", "%d.png" and "*.png".
_BETWEEN_WORDS = re.compile(r"[/\\*?]|\{[^{}]*\}|%\d*[sd]")
_ELSEWHERE = re.compile(r"[~/\\]|\.\.|[A-Za-z]:")  # A path that starts so leaves the working folder.
_SHARDS = ".parquet", ".arrow", ".mdb"  # Their readers are given a folder.
_CODE = ".py", ".pyc", ".ipynb"  # It counts by its fingerprint.


def named_files(
    strings: Collection[str],
    here: Path,
    listed: Collection[str],
    seen: Collection[str],
    is_older: Callable[[Path], bool],
) -> Iterator[str]:
    """The files whose names end with a word that has a suffix, in the folders that the words lead to.

    Where the code lists a folder, or names one of shards, and no file accounts for that, all of it counts.

    Args:
        strings: Those in the code, and in the values that it uses.
        here: The working folder.
        listed: The folders that the code listed.
        seen: The files that it is known to have opened, or written.
        is_older: Whether a file was last written before the code began.
    """
    words = {word for text in strings for word in _BETWEEN_WORDS.split(text) if word}

    def endings(name: str) -> set[str]:
        return words & {name[start:] for start in range(name.rfind(".") + 1)}

    folders = dict(_folders(strings, words, here, listed))
    files = [folder / name for folder, names in folders.items() for name in names]
    matching = [file for file in files if endings(file.name)]
    # The ".png" of a picture that the code saves, or opens with Python, says nothing of the others beside it,
    # or of those in the working folder, where a script keeps its own output.
    known = [*map(Path, seen), *(file for file in matching if not is_older(here / file))]
    explained = defaultdict(set)
    for file in known:
        for folder in here, (here / file).parent:
            explained[folder].add(max(endings(file.name), key=len, default=""))
    yield from (str(file) for file in matching if endings(file.name) - explained[(here / file).parent])

    accounted_for = {here, *((here / file).parent for file in (*known, *matching))}
    for folder, names in folders.items():
        if here / folder not in accounted_for:
            whole = [folder / name for name in names if str(folder) in listed or name.endswith(_SHARDS)]
            if whole and all(is_older(here / file) for file in whole):
                yield from map(str, [folder, *whole])


def _folders(
    strings: Iterable[str], words: set[str], here: Path, listed: Iterable[str]
) -> Iterator[tuple[Path, list[str]]]:
    """Each with the names of its files. A word leads into a subfolder of that name, or that and a number."""
    far = set(map(os.path.expanduser, filter(_ELSEWHERE.match, strings)))
    waiting = [Path(), *map(Path, sorted({*listed, *far, *map(os.path.dirname, far)}))]
    visited = set()
    for folder in waiting:  # It grows on the way.
        with suppress(OSError, ValueError, RuntimeError), os.scandir(here / folder) as listing:
            if (real := (here / folder).resolve()) in visited:
                continue
            visited.add(real)
            entries = sorted(listing, key=lambda entry: entry.name)
            named = (e for e in entries if e.name in words or e.name.rstrip(digits) in words)
            waiting += [folder / entry.name for entry in named if entry.is_dir()]
            yield folder, [e.name for e in entries if e.is_file() and not e.name.endswith(_CODE)]
