"""The files of one run, and the lock that keeps a second process out of them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT, PARTIAL_SUFFIX

# A killed run's data workers inherit its lock, and take up to 5 s to notice that it is gone.
LOCK_WAIT_SECONDS = 8


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def result_file(self) -> Path:
        return self.path / "result.json"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    def record(self) -> dict[str, Any] | None:
        """The id, seed and setting of the run that was started here."""
        return _read_json(self.record_file)

    def result(self) -> dict[str, Any] | None:
        return _read_json(self.result_file)

    def is_taken(self) -> bool:
        """Whether a run started here would overwrite anything."""
        files = self.config_file, self.record_file, self.result_file, self.metrics_file, self.checkpoint_file
        return any(file.exists() for file in files)

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.lock_file).acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(f"another process is training in {self.path}.") from None
        with held:
            for folder in self.path, self.checkpoint_file.parent:
                for left_by_a_kill in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    left_by_a_kill.unlink()
            yield


def _read_json(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT or "setting" not in content:
        raise InputError(f"{path} is from another program, or from a newer gcu-zoo.")
    return content
