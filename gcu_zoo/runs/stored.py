"""Find the runs under a folder and read them, whatever state they are in."""

import csv
import math
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.runs.comparison import TASK
from gcu_zoo.runs.folder import (
    CONFIG_FILE,
    CONFUSION_TABLE,
    METRICS_FILE,
    RECORD_FILE,
    RESULT_FILE,
    TRIAL_FILE,
    WANDB_FOLDER,
    ForeignFileError,
    RunFolder,
    read_record,
)
from gcu_zoo.runs.result import DIVERGED, FAILED, FINISHED
from gcu_zoo.runs.setting import USER_CODE, Setting, comparable, identity
from gcu_zoo.runs.upgrade import classes_in_confusion_table, with_code_of

GRADIENT = "grad_rms/"
_RECORD_FILES = (RESULT_FILE, RECORD_FILE, TRIAL_FILE)

Curve = dict[float, float]


@dataclass
class Run:
    folder: Path
    status: str  # It is finished, diverged or failed. Any run without a readable result has failed.
    setting: Setting | None = None  # It is in its comparable form.
    seed: int | None = None
    result: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""
    # A curve goes by step, but a validation curve by epoch, from 1.
    curves: dict[str, Curve] = field(default_factory=dict)
    damaged: bool = False  # It has ended, and its result can't be read.
    crashed: bool = False  # It is known to have ended in an error, and so isn't just unfinished.
    # This is the content of the file that gave its setting.
    record: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_trial(self) -> bool:
        """Whether it comes from `compare`, and not from `fit`."""
        return TASK in (self.setting or {})

    @property
    def figures(self) -> Mapping[str, Any]:
        return self.result.get("metrics", {}) if self.is_trial else self.result

    def judged_by(self, names: Sequence[str]) -> "Run":
        """A trial, with the status that it has for someone who needs these figures."""
        if not self.result:
            return self
        if missing := [name for name in names if name not in self.figures]:
            problem = f"it returned no number named {missing[0]!r}, only: {', '.join(self.figures) or 'none'}"
            return replace(self, status=FAILED, problem=problem, crashed=True)
        return replace(self, status=DIVERGED if any(self.figures[n] is None for n in names) else FINISHED)


def find_runs(root: Path) -> list[Run]:
    """Every run at or below `root`, in the order of their paths."""
    runs, seen = [], set()
    for path, children, files in os.walk(root, followlinks=True):
        folder = Path(path)
        if (real := folder.resolve()) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not _is_foreign(folder / name))
        if {CONFIG_FILE, *_RECORD_FILES}.intersection(files) and (run := read_run(folder)):
            runs.append(run)
            if run.is_trial:  # What lies below is the training function's own.
                children.clear()
    # A config kept beside a set of runs is not itself a run.
    parents = {parent for run in runs for parent in run.folder.parents}
    return [
        run for run in runs if run.setting or run.folder not in parents or (run.folder / RESULT_FILE).exists()
    ]


def _is_foreign(folder: Path) -> bool:
    """Hidden and system folders, and W&B's own, whose runs have a config.yaml too."""
    if folder.name == WANDB_FOLDER:
        return any(folder.with_name(name).exists() for name in _RECORD_FILES) or any(folder.glob("*/*.wandb"))
    return folder.name == "__MACOSX" or folder.name[0] == "."


def read_run(path: Path) -> Run | None:
    folder, damage = RunFolder(path), ""
    try:
        if result := folder.result():
            setting = comparable(result["setting"])
            return Run(path, result["status"], setting, result["seed"], result, record=result)
    except ForeignFileError:
        pass
    except (OSError, InputError) as error:
        damage = str(error).replace(str(folder.result_file), RESULT_FILE).rstrip(".")
    run = Run(path, FAILED, problem=damage or f"failed or not yet finished: it has no {RESULT_FILE}")
    run.damaged = bool(damage)
    # The first two are written when a run starts, so they give the setting of one that never ended.
    for read in folder.record, folder.trial, lambda: read_record(folder.result_file):
        with suppress(OSError, InputError):
            if record := read():
                run.setting, run.seed, run.record = comparable(record["setting"]), record["seed"], record
                if record.get("error") and not damage:
                    run.problem, run.crashed = str(record["error"]), True
                return run
    return run if damage or _is_run_config(folder) else None


def with_current_code_entries(runs: Sequence[Run]) -> list[Run]:
    """Runs of earlier releases pool with newer ones from the same `--import` files."""
    with_code = (run for run in runs if USER_CODE in run.record)
    newer = {identity(run.setting or {}) + str(run.record[USER_CODE]): run.record for run in with_code}
    return [
        replace(run, setting=comparable(with_code_of(run.record, newer.values()))) if run.setting else run
        for run in runs
    ]


def classes_scored(run: Run) -> int | None:
    """How many classes the scored split has."""
    return run.result.get("classes_scored") or classes_in_confusion_table(run.folder / CONFUSION_TABLE)


def read_curves(run: Run) -> None:
    """Fill `run.curves`, or say in `run.problem` why there are none."""
    try:
        with (run.folder / METRICS_FILE).open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        curves = _trial_curves(rows) if run.is_trial else _fit_curves(rows, run.result["epochs"])
    except FileNotFoundError:
        run.problem = "" if run.is_trial else f"it has no {METRICS_FILE}"  # A trial need not log.
    except InputError as error:
        run.problem = str(error)
    except (OSError, ValueError, KeyError, TypeError, OverflowError, csv.Error) as error:
        run.problem = f"{METRICS_FILE} can't be read ({type(error).__name__}: {error})"
    else:
        run.curves = {
            name: {x: y for x, y in sorted(curve.items()) if math.isfinite(y)}
            for name, curve in curves.items()
        }


def _fit_curves(rows: Sequence[Mapping[str, str]], epochs: int) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(dict)
    last_epoch = 0
    for row in rows:
        epoch = int(float(row["epoch"] or -1)) + 1
        last_epoch = max(last_epoch, epoch)
        for name, cell in row.items():
            if cell and name in ("val/acc", "val/loss") and epoch:
                curves[name][epoch] = float(cell)
            elif cell and str(name).startswith(GRADIENT):
                curves[name][int(float(row["step"]))] = float(cell)
    if last_epoch < epochs:
        raise InputError(f"{METRICS_FILE} stops at epoch {last_epoch} of {epochs}")
    return curves


def _trial_curves(rows: Sequence[Mapping[str, str]]) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(dict)
    for row in rows:
        for name, cell in row.items():
            if cell and name != "step":
                curves[name][float(row["step"])] = float(cell)
    return curves


def _is_run_config(folder: RunFolder) -> bool:
    """Many programs write a config.yaml, and one that isn't ours can raise nearly anything."""
    with suppress(Exception):
        return "conv_activation" in dict((folder.config() or {})["model"])
    return False
