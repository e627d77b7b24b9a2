"""Find the runs under a folder and read them, without torch."""

import csv
import json
import math
import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from gcu_zoo.files import FORMAT

RESULT, METRICS, CONFIG, TRIAL = "result.json", "metrics.csv", "config.yaml", "trial.json"
CONV, DENSE = "model.conv_activation", "model.dense_activation"
GRADIENT = "grad_rms/"
# Written when a run starts, so they give the setting of one that never ended.
_START_RECORDS = ("run.json", TRIAL)

Setting = Mapping[str, Any]
Curve = dict[int, float]


@dataclass
class Run:
    folder: Path
    status: str  # finished, diverged or failed; "failed" is any run without a readable result
    setting: Setting | None = None
    seed: int | None = None
    result: Mapping[str, Any] = field(default_factory=dict)
    problem: str = ""
    curves: dict[str, Curve] = field(default_factory=dict)  # by epoch from 1; gradients by step


def canonical(value: object) -> str:
    """Text that is the same for equal settings, whatever the order of keys or the spelling of numbers."""

    def number(text: str) -> float:
        return int(float(text)) if float(text).is_integer() else float(text)

    return json.dumps(json.loads(json.dumps(value), parse_float=number), sort_keys=True)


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
        if {RESULT, CONFIG, *_START_RECORDS}.intersection(files) and (run := read_run(folder)):
            runs.append(run)
    # A config kept beside a set of runs is not itself a run.
    parents = {parent for run in runs for parent in run.folder.parents}
    return [run for run in runs if run.setting or run.folder not in parents or (run.folder / RESULT).exists()]


def _is_foreign(folder: Path) -> bool:
    """Hidden and system folders, and W&B's own, whose runs have a config.yaml too."""
    if folder.name == "wandb":
        return any(folder.with_name(name).exists() for name in (RESULT, *_START_RECORDS)) or any(
            folder.glob("*/*.wandb")
        )
    return folder.name == "__MACOSX" or folder.name[0] == "."


def read_run(folder: Path) -> Run | None:
    problem = ""
    if (folder / RESULT).exists():
        try:
            result = _read_record(folder / RESULT)
            _check_result(result)
            return Run(folder, result["status"], result["setting"], result["seed"], result)
        except (OSError, ValueError) as error:
            problem = f"{RESULT} can't be read: {error}"
    unfinished = f"failed or not yet finished: it has no {RESULT}"
    for name in _START_RECORDS:
        try:
            record = _read_record(folder / name)
        except (OSError, ValueError):
            continue
        return Run(folder, "failed", record["setting"], record["seed"], problem=problem or unfinished)
    if problem or _is_run_config(folder / CONFIG):
        return Run(folder, "failed", problem=problem or unfinished)
    return None


def read_curves(run: Run) -> None:
    """Fill `run.curves`, or say in `run.problem` why there are none."""
    curves: dict[str, Curve] = defaultdict(dict)
    last_epoch = 0
    try:
        with (run.folder / METRICS).open(encoding="utf-8-sig", newline="") as file:
            for row in csv.DictReader(file):
                epoch = int(float(row["epoch"] or -1)) + 1
                last_epoch = max(last_epoch, epoch)
                for name, cell in row.items():
                    if cell and name in ("val/acc", "val/loss") and epoch:
                        curves[name][epoch] = float(cell)
                    elif cell and str(name).startswith(GRADIENT):
                        curves[name][int(float(row["step"]))] = float(cell)
    except FileNotFoundError:
        run.problem = f"it has no {METRICS}"
    except (OSError, ValueError, KeyError, TypeError, csv.Error) as error:
        run.problem = f"{METRICS} can't be read ({type(error).__name__}: {error})"
    else:
        if last_epoch < run.result["epochs"]:
            run.problem = f"{METRICS} stops at epoch {last_epoch} of {run.result['epochs']}"
        else:
            run.curves = {
                name: {x: y for x, y in sorted(curve.items()) if math.isfinite(y)}
                for name, curve in curves.items()
            }


def _read_record(path: Path) -> dict[str, Any]:
    record = json.loads(path.read_text(encoding="utf-8-sig"))
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError("gcu-zoo did not write it")
    if record["format"] != FORMAT:
        raise ValueError(f"it has format {record['format']}, and this gcu-zoo reads {FORMAT}; upgrade it")
    if not isinstance(record.get("setting"), dict) or not isinstance(record.get("seed", ""), int | None):
        raise ValueError("it has no setting or no seed")
    return record


def _check_result(result: Mapping[str, Any]) -> None:
    if result.get("status") not in ("finished", "diverged"):
        raise ValueError(f"its status is {result.get('status')!r}")
    if result["status"] == "diverged":
        return
    for name in ("accuracy", "balanced_accuracy", "loss", "samples", "epochs", "parameters", "train_seconds"):
        value, most = result.get(name), 1 if name.endswith("accuracy") else math.inf
        if not isinstance(value, int | float) or not math.isfinite(value) or not 0 <= value <= most:
            raise ValueError(f"its {name} is {value!r}")


def _is_run_config(path: Path) -> bool:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError):
        return False
    return isinstance(config, dict) and "model" in config
