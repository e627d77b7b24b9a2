"""What a running sweep shows: on a terminal a bar and a line for each job, and otherwise plain lines."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

from gcu_zoo.runs.setting import EPOCHS
from gcu_zoo.sweep.trial import SweepTrial


class Display:
    def __init__(self, trials: Sequence[SweepTrial], jobs: int) -> None:
        self.trials = trials
        self.on_terminal = sys.stdout.isatty()
        shared = {"file": sys.stdout, "disable": not self.on_terminal, "leave": False}
        self.bar = tqdm(total=len(trials), initial=self._done(), unit="trial", smoothing=0, **shared)
        self.lines = [tqdm(bar_format="{desc}", **shared) for _ in range(jobs)]
        self.epochs: dict[SweepTrial, int] = {}

    def say(self, line: str) -> None:
        self.bar.write(line, file=sys.stdout)
        sys.stdout.flush()

    def show_epoch(self, job: int, trial: SweepTrial) -> None:
        done, shown = trial.epochs_done(), self.epochs.get(trial)
        if done == shown:
            return
        self.epochs[trial] = done
        total = trial.setting.get(EPOCHS)
        epoch = f"epoch {done}/{total}" if total not in (None, -1) else f"epoch {done}"
        if self.on_terminal:
            self.lines[job].set_description_str(f"{epoch:<14}{trial.folder.name}")
        elif done:
            self.say(f"{'running':<10}{trial.folder.name}: {epoch}")

    def show_end(self, job: int, trial: SweepTrial) -> None:
        self.lines[job].set_description_str("")
        self.bar.update()
        note = f": {trial.note}" if trial.note else ""
        self.say(f"{trial.status:<10}{trial.folder.name} [{self._done()}/{len(self.trials)}]{note}")

    def close(self) -> None:
        for line in *reversed(self.lines), self.bar:
            line.close()

    def _done(self) -> int:
        return sum(trial.status != "waiting" for trial in self.trials)
