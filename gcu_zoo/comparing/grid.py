"""From `compare`'s activations, grid and seeds to the trials that are still to run."""

import hashlib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from numbers import Integral
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from torch.nn import Module
from torch.utils.data import DataLoader

from gcu_zoo.comparing.trial import PlannedTrial
from gcu_zoo.errors import InputError
from gcu_zoo.report.groups import NATIVE, show
from gcu_zoo.report.question import TUNING_SEED
from gcu_zoo.reuse.fingerprint import Fingerprint
from gcu_zoo.runs.comparison import PARAMS, TASK, ComparisonRecord
from gcu_zoo.runs.result import FAILED
from gcu_zoo.runs.setting import ACTIVATION_CODE, CONV, canonical, identity
from gcu_zoo.runs.stored import Run

MAX_TRIALS = 100_000

Point = Mapping[str, Any]
Cell = tuple[str, Point]  # A cell is an activation's label, at one point of the grid.


def label_of(activation: Any) -> str:
    """What the report calls an activation."""
    if activation is None or isinstance(activation, str):
        return NATIVE if activation is None else activation
    if isinstance(activation, partial):
        arguments = [*map(repr, activation.args), *(f"{k}={v!r}" for k, v in activation.keywords.items())]
        return f"{label_of(activation.func)}({', '.join(arguments)})"
    if name := getattr(activation, "__name__", None):
        return name.lower()
    text = repr(activation).removesuffix("()").lower()
    return type(activation).__name__.lower() if " at 0x" in text or "\n" in text else text


def labelled(activations: Iterable[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(activations, Mapping):
        pairs = [(str(label), activation) for label, activation in activations.items()]
    elif isinstance(activations, Iterable) and not isinstance(activations, str):
        pairs = [(label_of(activation), activation) for activation in activations]
    else:
        raise InputError(f"activations must be a list, such as ['relu', 'gcu'], not {activations!r}.")
    if not pairs:
        raise InputError("activations is empty.")
    seen = set()
    for label, _ in pairs:
        if label in seen or not label.strip() or "<lambda>" in label:
            raise InputError(
                f"{label!r} doesn't tell an activation from the others. "
                "Give a dict of labels, such as {'relu': 'relu', 'wave': lambda x: x * x.sin()}."
            )
        seen.add(label)
    return dict(pairs)


def seed_list(seeds: object) -> list[int]:
    given: list[Any] = list(seeds) if isinstance(seeds, Iterable) else []
    if isinstance(seeds, Integral) and seeds <= MAX_TRIALS:
        given = list(range(int(seeds)))
    if not given or not all(isinstance(seed, Integral) and 0 <= int(seed) < 2**32 for seed in given):
        raise InputError(
            f"seeds must be 'auto', a count up to {MAX_TRIALS:,} or a list of whole numbers from 0, "
            f"not {seeds!r}."
        )
    if TUNING_SEED in given:
        raise InputError(f"seeds must be others than {TUNING_SEED}, which is kept for tuning.")
    return list(dict.fromkeys(map(int, given)))


def grid_points(grid: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
    """Each point once. Without a grid there is one, which is empty."""
    if grid is None or isinstance(grid, Mapping):
        axes = {key: _values(values) for key, values in (grid or {}).items()}
        check_count(math.prod(map(len, axes.values())))
        points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    elif isinstance(grid, Sequence) and all(isinstance(point, Mapping) for point in grid):
        points = [dict(point) for point in grid]
    else:
        raise InputError(f"grid must be a dict of lists, such as {{'lr': [0.001, 0.01]}}, not {grid!r}.")
    if not points:
        raise InputError("the grid has no points: one of its lists is empty.")
    if any(point.keys() != points[0].keys() for point in points) or not all(
        isinstance(k, str) for k in points[0]
    ):
        raise InputError("every point of the grid needs the same keys, and they must be strings.")
    distinct: dict[str, dict[str, Any]] = {}
    for point in points:
        first = distinct.setdefault(canonical(_stored(point)), point)
        if any(first[key] is not value for key, value in point.items()):
            one, other = Fingerprint(first), Fingerprint(point)
            if one.unknown or one.digest != other.digest:
                raise InputError(
                    f"the grid's points {first} and {point} would be stored as one. "
                    "Give the grid names, and let train look their values up."
                )
    return list(distinct.values())


def plan_trials(
    root: Path,
    stored: Sequence[Run],
    record: ComparisonRecord,
    activations: Mapping[str, Any],
    wanted: Iterable[tuple[Cell, int]],
    needed: Sequence[str],
) -> list[PlannedTrial]:
    """Of the cells at their seeds, those with no result. A trial is known by its setting and its seed."""
    runs = sorted((run.judged_by(needed) for run in stored), key=lambda run: run.status != FAILED)
    known = {(identity(run.setting or {}), run.seed): run for run in runs}
    new, again = list[PlannedTrial](), list[PlannedTrial]()
    for (label, point), seed in wanted:
        setting = trial_setting((label, point), record)
        run = known.get((identity(setting), seed))
        if run is None or run.status == FAILED:
            folder = run.folder if run else root / _folder_name(setting, seed)
            (again if run else new).append(
                PlannedTrial(label, activations[label], seed, point, setting, folder)
            )
    # One that took the whole process with it last time would otherwise keep the rest from ever running.
    return new + again


def trial_setting(cell: Cell, record: ComparisonRecord) -> dict[str, Any]:
    label, point = cell
    return {
        CONV: label,
        **entries_of(point),
        TASK: record.task,
        ACTIVATION_CODE: record.activation_codes[label],
    }


def entries_of(point: Point) -> dict[str, Any]:
    return {f"{PARAMS}{key}": _stored(value) for key, value in point.items()}


def _values(values: Any) -> list[Any]:
    """A single value stands for a list of one. An array gives plain numbers."""
    values = values.tolist() if hasattr(values, "tolist") else values
    is_single = isinstance(values, str | Mapping | DataLoader | Module) or not isinstance(values, Iterable)
    return [values] if is_single else list(values)


def check_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise InputError(f"that makes {count:,} trials or more, and compare takes at most {MAX_TRIALS:,}.")


def _stored(value: Any) -> Any:
    """A value of the grid as JSON. A setting takes null for an entry that is absent, so None is a word."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if value is None or isinstance(value, float | PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return list(map(_stored, value))
    if isinstance(value, Mapping):
        return {str(key): _stored(item) for key, item in value.items()}
    return f"{label_of(value)[:40]} {Fingerprint(value).digest[:8]}"


def _folder_name(setting: Mapping[str, Any], seed: int) -> str:
    words = [f"{key.removeprefix(PARAMS)}-{show(v)}" for key, v in setting.items() if key.startswith(PARAMS)]
    readable = re.sub(r"[^a-z0-9_.-]+", "-", "_".join([setting[CONV], *words]).lower()).lstrip(".-")
    return f"{readable[:80]}_seed{seed}_{hashlib.sha256(identity(setting).encode()).hexdigest()[:8]}"
