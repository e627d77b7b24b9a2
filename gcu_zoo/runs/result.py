"""What `result.json` holds."""

import math
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT
from gcu_zoo.runs.comparison import READ, TASK
from gcu_zoo.runs.setting import PRECISION, USER_CODE, value_of

FINISHED, DIVERGED = "finished", "diverged"
FAILED = "failed"  # No result has this status: it is that of a run without one.
FIGURES = "accuracy", "top5_accuracy", "balanced_accuracy", "loss", "samples", "chance_accuracy"
_VALIDATION_FIGURES = "accuracy", "balanced_accuracy", "loss"
_REQUIRED = "accuracy", "balanced_accuracy", "loss", "samples", "epochs", "parameters", "train_seconds"
_OPTIONAL = "chance_accuracy", "classes_scored", "parameters", "samples"


def make_result(
    record: Mapping[str, Any],
    scores: Mapping[str, Mapping[str, Any]] | None,
    *,
    split: str,
    val_is_test: bool,
    epochs: int,
    parameters: int,
    train_samples: int,
    train_seconds: float,
    hardware: str,
    processes: int,
) -> dict[str, Any]:
    """`scores` has each split's figures, and is None for a run that diverged. `split` is the one to list."""
    setting = record["setting"]
    listed, validation = ((scores or {}).get(name, {}) for name in (split, "val"))
    return {
        "format": FORMAT,
        "status": DIVERGED if scores is None else FINISHED,
        **{key: setting[f"model.{key}"] for key in ("arch", "conv_activation", "dense_activation", "lr")},
        "matched": value_of(setting, "model.match"),
        "dataset": setting["data.dataset"],
        "seed": record["seed"],
        "epochs": epochs,
        "parameters": parameters,
        "split": split,
        **{name: listed.get(name) for name in FIGURES},
        "classes_scored": _classes_scored(listed.get("confusion")),
        "val_is_test": val_is_test,
        **{f"val_{name}": validation.get(name) for name in _VALIDATION_FIGURES},
        "train_samples": train_samples,
        "train_seconds": round(train_seconds, 3),
        "setting": setting,
        **({USER_CODE: record[USER_CODE]} if USER_CODE in record else {}),
        "hardware": hardware,
        "processes": processes,
        "precision": setting[PRECISION],
        "versions": _versions("gcu-zoo", "torch", "lightning", "timm"),
    }


def make_trial_result(
    record: Mapping[str, Any],
    figures: Mapping[str, float],
    needed: Sequence[str],
    seconds: float,
    hardware: str,
) -> dict[str, Any]:
    """The result of a trial of `compare`. JSON has no NaN, so a figure that isn't finite is null."""
    metrics = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    return {
        "status": DIVERGED if any(metrics.get(name, 0) is None for name in needed) else FINISHED,
        "seed": record["seed"],
        "metrics": metrics,
        "train_seconds": round(seconds, 3),
        "setting": record["setting"],
        READ: record[READ],
        "hardware": hardware,
        "versions": _versions("gcu-zoo", "torch"),
    }


def check_result(result: Mapping[str, Any], path: Path) -> None:
    """Raise InputError unless the status and the figures are ones that a run can have written."""
    if result.get("status") not in (FINISHED, DIVERGED):
        raise InputError(f"{path} is damaged: its status is {result.get('status')!r}.")
    if TASK in result["setting"]:
        metrics = result.get("metrics")
        if not isinstance(metrics, dict) or not all(v is None or _is_number(v) for v in metrics.values()):
            raise InputError(f"{path} is damaged: its metrics are {metrics!r}.")
        if not isinstance(result.get(READ, {}), dict):
            raise InputError(f"{path} is damaged: it has no list of what the trial read.")
        required = ["train_seconds"]
    else:
        required = list(_REQUIRED) if result["status"] == FINISHED else []
    for name in (*required, *(name for name in _OPTIONAL if result.get(name) is not None)):
        value, most = result.get(name), 1 if name.endswith("accuracy") else math.inf
        if not _is_number(value) or not 0 <= result[name] <= most:
            raise InputError(f"{path} is damaged: its {name} is {value!r}.")


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _classes_scored(confusion: Any) -> int | None:
    """How many classes the scored split has. Guessing gives a balanced accuracy of one in so many."""
    return None if confusion is None else int((confusion.sum(1) > 0).sum())


def _versions(*packages: str) -> dict[str, str]:
    return {"python": platform.python_version(), **{package: version(package) for package in packages}}
