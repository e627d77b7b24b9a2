"""Where a report may write. It replaces or deletes a file only if it wrote those very bytes."""

from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from gcu_zoo.errors import InputError
from gcu_zoo.files import read_json, write_json

_DIGESTS_FILE = ".gcu-zoo-report.json"
_EARLIER_FOLDER = "earlier_reports"
# Users have files of these names too. A report's own, from any release, holds these words.
_MARKS = {
    "report.md": b"# Activation report",
    "report.tex": b"{Activation report}",
    "report.html": b">Activation report<",
    "summary.csv": b",p_holm,",
    "ranking.csv": b"activation,mean_rank,mean_rank_low,",
}


class OwnFiles:
    """The files of one report. `notes` says what was done to spare any that are the user's."""

    def __init__(self, root: Path) -> None:
        self.root, self.notes = root, list[str]()
        self._claimed, self._earlier = list[Path](), dict[str, str]()
        with suppress(OSError, InputError):  # Without the digests, every file is spared.
            self._earlier = read_json(root / _DIGESTS_FILE)

    def claim(self, name: str) -> Path:
        """A path that is safe to write. A user's own file stays, and an edited report is moved aside."""
        path = self.root / name
        if name in _MARKS and path.exists() and not (path.is_file() and _MARKS[name] in path.read_bytes()):
            path = self.root / f"gcu-zoo_{name}"
            self.notes.append(f"{name} is not this report's, so it stays. The report's is {path.name}.")
        if path.is_file() and (digest := _digest(path)) != self._earlier.get(path.name):
            (self.root / _EARLIER_FOLDER).mkdir(exist_ok=True)
            path.replace(self.root / _EARLIER_FOLDER / f"{path.stem}_{digest[:8]}{path.suffix}")
            note = f"Files of an earlier report that may hold your edits were moved to {_EARLIER_FOLDER}/."
            self.notes = list(dict.fromkeys([*self.notes, note]))
        self._claimed.append(path)
        return path

    def close(self) -> None:
        """Delete what the last report wrote and this one didn't, and record what is now the report's."""
        for path in self.root.iterdir():
            is_stale = path.name in self._earlier and path not in self._claimed and path.is_file()
            if is_stale and _digest(path) == self._earlier[path.name]:
                path.unlink()
        write_json(self.root / _DIGESTS_FILE, {path.name: _digest(path) for path in self._claimed})


def _digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()
