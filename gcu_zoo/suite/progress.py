"""One line for the whole suite, with the time left, in place of `compare`'s line for each trial."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from tqdm import tqdm

from gcu_zoo.runs.result import DIVERGED, FAILED, FINISHED

LOG_FILE = "suite.log"
_BAR = "{desc}{percentage:3.0f}% |{bar:20}| {elapsed} so far, {remaining} left"


class Progress(io.TextIOBase):
    """It stands in for the standard output: it logs what `compare` prints, and counts the trials that end.

    Args:
        out: The suite's folder.
        work: By task, its number of trials and how long one takes, in any unit.
    """

    def __init__(self, out: Path, work: Mapping[str, tuple[int, float]]) -> None:
        self._work, self._log = work, (out / LOG_FILE).open("w", encoding="utf-8", buffering=1)
        self._left, self._weight = 0, 0.0
        total = sum(trials * weight for trials, weight in work.values())
        interval = 0.5 if sys.stderr.isatty() else 20  # A log file keeps every update.
        self._bar = tqdm(
            total=total, bar_format=_BAR, smoothing=0, mininterval=interval, miniters=0, disable=not total
        )

    @contextmanager
    def of_task(self, name: str) -> Iterator[None]:
        self._left, self._weight = self._work[name]
        self._bar.set_description_str(f"{name:<12}")
        with redirect_stdout(self):
            yield
        # The trials that didn't run had been kept from before, and say nothing about the speed.
        self._bar.total = max(self._bar.total - self._left * self._weight, self._bar.n, 1e-9)

    def write(self, text: str) -> int:
        if self._left and text.startswith((FINISHED, DIVERGED, FAILED)):
            self._left -= 1
            self._bar.update(min(self._weight, self._bar.total - self._bar.n))
        return self._log.write(text)

    def close(self) -> None:
        self._bar.close()
        self._log.close()
