"""One trial of a sweep: the `fit` that it runs, and what its folder says about it."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.setting import USER_CODE, Setting, identity
from gcu_zoo.runs.stored import Run, read_run
from gcu_zoo.runs.upgrade import with_code_of

_LONGEST_ROW = 100_000  # A row of metrics.csv has at most so many bytes.


@dataclass(eq=False)
class SweepTrial:
    folder: Path
    args: list[str]  # These go to `fit`.
    setting: Setting
    seed: int
    status: str = "waiting"  # It later becomes finished, diverged or failed.
    note: str = ""
    warnings: Sequence[str] = ()
    user_code: dict[str, Any] = field(default_factory=dict)  # This is as in the record of a run.
    forks: bool = False  # If true, it may start from a process that has the libraries loaded.

    @property
    def arguments(self) -> list[str]:
        return ["fit", *self.args, f"--run_dir={self.folder}", "--resume=true"]

    @property
    def command(self) -> list[str]:
        return [sys.executable, "-m", "gcu_zoo", *self.arguments]

    def is_same_as(self, run: Run | None) -> bool:
        if run is None or run.setting is None or run.seed != self.seed:
            return False
        own = {"setting": self.setting, USER_CODE: self.user_code}
        return identity(with_code_of(run.record, [own])) == identity(self.setting)

    def read_outcome(self) -> bool:
        """Take the status from the folder, if the run there has ended."""
        run = read_run(self.folder)
        if run is None or run.status == "failed":
            return False
        if self.is_same_as(run):
            self.take_outcome(run)
        else:
            self.status = "failed"
            self.note = "it trained another setting: a config, the data or the code changed during the sweep"
        return True

    def take_outcome(self, run: Run) -> None:
        self.status, self.warnings = run.status, run.result.get("warnings") or ()
        if run.status == "finished":
            self.note = f"{run.result.get('split')} accuracy {run.result['accuracy']:.2%}"

    def epochs_done(self) -> int:
        """From the last row of its metrics, which are written as each epoch ends."""
        with (
            suppress(OSError, ValueError, IndexError),
            RunFolder(self.folder).metrics_file.open("rb") as file,
        ):
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LONGEST_ROW))
            return int(float(file.read().splitlines()[-1].partition(b",")[0])) + 1
        return 0

    def last_job(self) -> int | None:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return int((RunFolder(self.folder).trial() or {})["job"])
        return None
