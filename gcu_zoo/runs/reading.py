"""What the user's code reads as it runs: files, the lists of folders, and environment variables."""

import hashlib
import json
import os
import re
import sys
import sysconfig
import tempfile
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from importlib.util import source_from_cache
from itertools import takewhile
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from gcu_zoo.runs.fingerprint import digest_of
from gcu_zoo.user_code import is_own

# A reading is a dict from "<kind> <name>" to the digest of what was read. These are the kinds.
FILE, FOLDER, VARIABLE = "file", "folder", "variable"
NAMED = "named"  # a file that the code names, which a library may have read without Python's `open`
UNSEEN = "unseen"  # why there may be more that was read
_WRITTEN, _IMPORTED = "written", "imported"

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
_watching: list["Reading"] = []


class Reading:
    """Notes what is read inside its `with` block, in this process and in those forked from it.

    Args:
        strings: Those in the user's code, which may name files.
        ignored: A folder whose files don't count.
        codes: If given, only what is read while one of them runs counts.
    """

    def __init__(
        self,
        strings: Iterable[str] = (),
        ignored: Path | None = None,
        codes: Collection[CodeType] | None = None,
    ) -> None:
        self.read: dict[str, str | None] = {}  # It is filled as the block ends.
        self._strings, self._codes, self._noted = set(strings), codes, set[tuple[str, str]]()
        folders = *_SYSTEM, ignored, *map(os.environ.get, _CACHE_VARIABLES)
        self._ignored = tuple(f"{Path(folder).absolute().as_posix()}/" for folder in folders if folder)

    def __enter__(self) -> "Reading":
        self._start, self._folder, self._environment = time.time_ns(), Path.cwd(), dict(os.environ)
        # A DataLoader's workers inherit this file, which is how their reading gets back.
        self._log = tempfile.TemporaryFile("a+b", buffering=0)
        folders = [text for text in self._strings if text and os.path.isdir(text)][:20]  # noqa: PTH112
        for name in (text for text in self._strings if "." in text and not text.endswith(".py")):
            for path in name, *(f"{folder}/{name}" for folder in folders):
                self._note_path(NAMED, path)
        _listen()
        _watching.append(self)
        os.environ.__class__ = _WatchedEnvironment
        return self

    def __exit__(self, *_: object) -> None:
        _watching.remove(self)
        if not _watching:
            os.environ.__class__ = _WatchedEnvironment.__base__
        with self._log:
            self._log.seek(0)
            noted = {(kind, name) for kind, name in map(json.loads, self._log.read().splitlines())}
        for kind, name in sorted(noted):
            path = self._folder / name
            if (
                kind == _WRITTEN
                or (_WRITTEN, os.path.normpath(path)) in noted
                or (kind == NAMED and (FILE, name) in noted)
            ):
                continue
            if kind in (VARIABLE, UNSEEN) or self._is_older(path):
                self.read[f"{kind} {name}"] = _digest(kind, name, self._folder, self._environment)
            elif kind == FILE and path.exists():
                self.read[f"{kind} {name}"] = "changed after it was read"

    def note(self, kind: str, name: str, caller: FrameType) -> None:
        """`caller` is the nearest frame outside Python's own library."""
        if self._codes is not None:
            # A module is imported only once, so what its import reads would count for one run alone.
            frames = takewhile(lambda frame: "importlib" not in frame.f_code.co_filename, _frames(caller))
            if kind == _IMPORTED or not any(frame.f_code in self._codes for frame in frames):
                return
        if kind not in (VARIABLE, UNSEEN):
            self._note_path(FILE if kind == _IMPORTED else kind, name)
        elif is_own(caller.f_globals):
            self._write(kind, name)

    def _note_path(self, kind: str, name: str) -> None:
        with suppress(OSError, ValueError):
            path = Path(os.path.abspath(name))  # noqa: PTH100
            if (text := f"{path.as_posix()}/").startswith(self._ignored) or _LIBRARIES_FILES.search(text):
                return
            # What was made since the block began is its own output.
            if (
                kind == _WRITTEN
                or (path.is_dir() if kind == FOLDER else path.is_file())
                and self._is_older(path)
            ):
                is_relative = kind != _WRITTEN and not Path(name).is_absolute()
                self._write(kind, os.path.relpath(path, self._folder) if is_relative else str(path))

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
        now = _digest(kind, name, Path.cwd(), os.environ)
        if now != digest and (now or kind != NAMED):  # Code that can do without a file hasn't read it.
            return f"the {FILE if kind == NAMED else kind} {name}"
    return None


def _digest(kind: str, name: str, folder: Path, environment: Mapping[str, str]) -> str | None:
    """None for what isn't there."""
    if kind in (VARIABLE, UNSEEN):
        return digest_of([environment[name]]) if name in environment else None
    with suppress(OSError):
        if kind == FOLDER:
            return digest_of(
                sorted(p.name for p in (folder / name).iterdir() if not p.name.startswith((".", "__")))
            )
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
        elif event in ("subprocess.Popen", "os.system"):
            _tell(UNSEEN, "another program that it starts")

    sys.addaudithook(hook)


class _WatchedEnvironment(type(os.environ)):  # type: ignore[misc]
    def __getitem__(self, name: str) -> str:
        _tell(VARIABLE, name)
        return super().__getitem__(name)
