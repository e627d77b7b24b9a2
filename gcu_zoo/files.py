"""Files written whole and by one program at a time, and the format version that the JSON ones carry."""

import csv
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from gcu_zoo.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = 1
PARTIAL_SUFFIX = ".partial"
_RENAME_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 3)  # These are in seconds.


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds.

    A failure to write it is an OSError that names `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        _rename(partial, path)
    except Exception as error:
        # When a write fails, torch.save goes on to raise an error of its own.
        cause = error.__context__ if isinstance(error, RuntimeError) else error
        if isinstance(cause, OSError) and cause.errno and str(cause.filename or partial) == str(partial):
            raise OSError(cause.errno, os.strerror(cause.errno), str(path)) from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def claimed(lock_file: Path, holder: str) -> Iterator[None]:
    """Make the lock file's folder and hold it, or refuse at once if another `holder` does."""
    from filelock import FileLock, Timeout  # It is slow to import, and most callers lock nothing.

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock_file).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another {holder} is running in {lock_file.parent}.") from None
    with held:
        yield


def _rename(partial: Path, path: Path) -> None:
    """Windows renames no file that is open, nor onto one, so this waits for a reader or a virus scanner."""
    for pause in _RENAME_PAUSES:
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(pause)
    try:
        partial.replace(path)
    except PermissionError as error:
        raise PermissionError(
            error.errno, "Can't replace a file that is in use or protected", str(path)
        ) from error


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False) + "\n")


def read_json(path: Path, name: object = None) -> dict[str, Any]:
    """The object in a JSON file, which messages call `name` where that is given."""
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name or path} is damaged: it is not JSON ({error}).") from error
    if not isinstance(content, dict):
        raise InputError(f"{name or path} is damaged: it is not a JSON object.")
    return content


def check_format(version: object, source: object, newest: int = FORMAT) -> None:
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{source} has format {version}, newer than this gcu-zoo's {newest}. Upgrade gcu-zoo."
        )
    if version not in range(FORMAT, newest + 1):
        raise InputError(f"{source} is damaged: its format is {version!r}.")


def write_figure(path: Path, figure: "Figure") -> None:
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=120)


def write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        print_csv(file, rows)


def print_csv(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write rows, with an apostrophe before text that a spreadsheet would run as a formula."""
    csv.writer(file).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )


def user_path(path: str | Path) -> Path:
    """With `~` expanded. `Path.expanduser` raises on a file named `~tmp.png`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
