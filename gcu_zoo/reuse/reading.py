"""What the user's code reads as it runs: files, the lists of folders, and environment variables."""

import hashlib
import json
import os
import pkgutil
import re
import sys
import sysconfig
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, wraps
from importlib.util import source_from_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from gcu_zoo.reuse.fingerprint import Fingerprint, digest_of
from gcu_zoo.reuse.named_files import named_files
from gcu_zoo.user_code import is_own, is_own_module

# A reading is a dict from "<kind> <name>" to the digest of what was read. These are the kinds.
FILE, FOLDER, VARIABLE = "file", "folder", "variable"
CLASS = "class"  # A loaded pickle names this class of the user's.
UNSEEN = "unseen"  # Its name says why more may have been read.
# These are noted on the way too.
_WRITTEN, _IMPORTED, _LOOKED_FOR, _MISSING = "written", "imported", "looked for", "missing"

_PACKAGE = Path(__file__).parents[1]
_SYSTEM = "/proc", "/sys", "/etc", "/usr/lib", "/usr/share", sysconfig.get_path("stdlib"), _PACKAGE
_LIBRARIES_FILES = re.compile(
    r"/((site|dist)-packages|\.cache/(huggingface|torch|matplotlib|gcu-zoo)|\.triton|torchinductor_[^/]*|wandb)/"
)
_CACHE_VARIABLES = "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "GCU_ZOO_CACHE", "TORCHINDUCTOR_CACHE_DIR"
# What these read serves imports, tracebacks and the like, and never the user's figures.
_MACHINERY = re.compile(
    r"(importlib(?!.resources)(_metadata)?|linecache|zipimport|platform|tempfile|ctypes)\b"
)
_UNSEEN_AFTER = {
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.posix_spawn"], "another program that it starts"),
    "urllib.Request": "what it downloads",
}
_FILE_CLOCK_TICK = 0.016  # The clock that dates files lags the exact one by up to this many seconds.
_watching: list["Reading"] = []


class Reading:
    """Notes what is read inside its `with` block, in this process and in those forked from it.

    Args:
        strings: Those in the user's code, which may name files that a library opens without Python.
        ignored: A folder whose files don't count.
        codes: If given, only what is opened while one of them runs counts.
    """

    def __init__(
        self,
        strings: Iterable[str] = (),
        ignored: Path | None = None,
        codes: Collection[CodeType] | None = None,
    ) -> None:
        # Both are filled as the block ends.
        self.read: dict[str, str | None] = {}
        self.guessed: set[str] = set()  # These keys weren't seen being read, but the strings hint at them.
        self._strings, self._output, self._codes = set(strings), ignored, codes
        self._noted = set[tuple[str, str]]()
        folders = *_SYSTEM, ignored, *map(os.environ.get, _CACHE_VARIABLES)
        self._ignored = tuple(f"{Path(folder).absolute().as_posix()}/" for folder in folders if folder)

    def __enter__(self) -> "Reading":
        self._start, self._folder, self._environment = time.time_ns(), Path.cwd(), dict(os.environ)
        time.sleep(_FILE_CLOCK_TICK)  # Otherwise a file written at once could be dated before the start.
        # A DataLoader's workers inherit this file, which is how their reading gets back.
        self._log = tempfile.TemporaryFile("a+b", buffering=0)
        _listen()
        _watching.append(self)
        os.environ.__class__, os.stat = _WatchedEnvironment, _watched_stat
        return self

    def __exit__(self, *_: object) -> None:
        _watching.remove(self)
        if not _watching:
            os.environ.__class__, os.stat = _WatchedEnvironment.__base__, _watched_stat.__wrapped__
        with self._log:
            self._log.seek(0)
            noted = {(kind, name) for kind, name in map(json.loads, self._log.read().splitlines())}
        for kind, name in sorted(noted):
            path = self._folder / name
            is_a_librarys = kind == CLASS and not is_own_module(name.partition(":")[0])
            if is_a_librarys or kind == _WRITTEN or (_WRITTEN, os.path.normpath(path)) in noted:
                continue
            if kind == _MISSING:
                self.read |= {} if os.path.lexists(path) else {f"{FILE} {name}": None}
            elif kind not in (FILE, FOLDER) or self._is_older(path):
                self.read[f"{kind} {name}"] = _digest(kind, name, self._folder, self._environment)
            elif kind == FILE and path.exists():
                self.read[f"{kind} {name}"] = "changed after it was read"
        self._guess(noted)

    def _guess(self, noted: set[tuple[str, str]]) -> None:
        def names(*kinds: str) -> set[str]:
            return {name for kind, name in noted if kind in kinds}

        strings = self._strings | {self._environment.get(name, "") for name in names(VARIABLE)}
        seen = names(FILE, _WRITTEN) | set(map(str, self._output.rglob("*") if self._output else ()))
        for name in named_files(strings, self._folder, names(FOLDER), seen, self._is_older):
            kind = FOLDER if (path := self._folder / name).is_dir() else FILE
            if (key := f"{kind} {name}") not in self.read and not self._is_ignored(path):
                self.read[key] = _digest(kind, name, self._folder, self._environment)
                self.guessed.add(key)

    def note(self, kind: str, name: str, caller: FrameType) -> None:
        """`caller` is the nearest frame outside Python's own library."""
        if self._codes is not None:
            # A module is imported only once, so what its import reads would count for one run alone.
            frames = takewhile(lambda frame: "importlib" not in frame.f_code.co_filename, _frames(caller))
            if kind in (_IMPORTED, _LOOKED_FOR) or not any(frame.f_code in self._codes for frame in frames):
                return
        # Libraries do these three all the time, for their own ends.
        if kind in (VARIABLE, UNSEEN, _LOOKED_FOR) and not is_own(caller.f_globals):
            return
        if kind in (VARIABLE, UNSEEN, CLASS):
            self._write(kind, name)
        else:
            with suppress(OSError, ValueError):
                self._note_path(FILE if kind in (_IMPORTED, _LOOKED_FOR) else kind, name)

    def _note_path(self, kind: str, name: str) -> None:
        path = Path(os.path.abspath(name))  # noqa: PTH100
        if self._is_ignored(path):
            return
        stored = str(path) if Path(name).is_absolute() else os.path.relpath(path, self._folder)
        if kind == _WRITTEN:
            self._write(kind, str(path))
        elif not path.exists():
            self._write(_MISSING, stored)
        # What was made since the block began is its own output.
        elif (path.is_dir() if kind == FOLDER else path.is_file()) and self._is_older(path):
            self._write(kind, stored)

    def _is_ignored(self, path: Path) -> bool:
        text = f"{path.as_posix()}/"
        return text.startswith(self._ignored) or bool(_LIBRARIES_FILES.search(text))

    def _is_older(self, path: Path) -> bool:
        with suppress(OSError):
            return not self._start < path.stat().st_mtime_ns <= time.time_ns()
        return False

    def _write(self, kind: str, name: str) -> None:
        if (kind, name) not in self._noted:
            self._noted.add((kind, name))
            self._log.write(f"{json.dumps([kind, name])}\n".encode())


def first_change(read: Iterable[tuple[str, str | None]]) -> str | None:
    """Words for the first item of some readings that is no longer as it was."""
    for key, digest in read:
        kind, _, name = key.partition(" ")
        if _digest(kind, name, Path.cwd(), os.environ) != digest:
            return f"the {kind} {name}"
    return None


def _digest(kind: str, name: str, folder: Path, environment: Mapping[str, str]) -> str | None:
    """None for what isn't there."""
    if kind in (VARIABLE, UNSEEN):
        return digest_of([environment[name]]) if name in environment else None
    if kind == CLASS:
        with suppress(Exception):  # Importing it runs the user's code.
            return Fingerprint(pkgutil.resolve_name(name)).digest
        return None
    with suppress(OSError):
        if (folder / name).is_dir():
            names = (path.name for path in (folder / name).iterdir())
            return digest_of(sorted(name for name in names if not name.startswith((".", "__"))))
        stat = (folder / name).stat()
        # A file that was only just written could be written again within the same tick of its clock.
        is_fresh = time.time_ns() - stat.st_mtime_ns < 2e9
        return _file_digest(folder / name, stat.st_size, stat.st_ctime_ns, is_fresh and time.time_ns())
    return None


@lru_cache(maxsize=2**20)
def _file_digest(path: Path, *state: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _tell(kind: str, name: str) -> None:
    for frame in _frames(sys._getframe(2)):
        module = str(frame.f_globals.get("__name__"))
        if module == __name__ or (kind not in (_WRITTEN, _IMPORTED) and _MACHINERY.match(module)):
            return
        if module.partition(".")[0] not in sys.stdlib_module_names:
            for reading in _watching:
                reading.note(kind, name, frame)
            return


@cache  # Python has no way to remove such a hook.
def _listen() -> None:
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watching:
            return
        if event == "open" and not isinstance(arguments[0], int):
            name = os.fsdecode(arguments[0])
            if arguments[2] & (os.O_WRONLY | os.O_CREAT):
                _tell(_WRITTEN, name)
            elif name.endswith(".pyc"):  # An import looks for this first.
                with suppress(ValueError):
                    _tell(_IMPORTED, source_from_cache(name))
            else:
                _tell(FILE, name)
        elif event in ("os.listdir", "os.scandir") and not isinstance(arguments[0], int):
            _tell(FOLDER, os.fsdecode(arguments[0] or "."))
        elif event == "os.remove" and arguments[1] == -1:  # Otherwise the name is inside another folder.
            _tell(_WRITTEN, os.fsdecode(arguments[0]))
        elif event == "pickle.find_class":
            _tell(CLASS, ":".join(arguments))
        elif event in _UNSEEN_AFTER:
            _tell(UNSEEN, _UNSEEN_AFTER[event])

    sys.addaudithook(hook)
    for functions in os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks:
        if os.stat in functions:  # shutil asks them.
            functions.add(_watched_stat)


@wraps(os.stat)
def _watched_stat(path: Any, **options: Any) -> os.stat_result:
    """Python has no audit event for it, and it is how code asks whether a file is there."""
    name = "" if isinstance(path, int) or options.get("dir_fd") else os.fsdecode(path)
    if name and not name.endswith(".py"):  # `Path(__file__).resolve()` comes here too.
        _tell(_LOOKED_FOR, name)
    return _watched_stat.__wrapped__(path, **options)


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> str:
        _tell(VARIABLE, name)
        return super().__getitem__(name)
