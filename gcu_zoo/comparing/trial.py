"""One trial of `compare`: what the training function is given, and what is kept of it."""

import os
import random
import signal
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gcu_zoo.files import write_csv, write_json, write_text
from gcu_zoo.hardware import describe_device
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.result import make_trial_result
from gcu_zoo.runs.setting import CONV

if TYPE_CHECKING:
    import wandb
    from lightning.pytorch.loggers import Logger

_STEP = "step"
# The random generators and the current W&B run belong to the process, so its threads take turns.
_ONE_AT_A_TIME = threading.RLock()


@dataclass(frozen=True)
class PlannedTrial:
    label: str
    activation: Any
    seed: int
    params: Mapping[str, Any]
    setting: Mapping[str, Any]
    folder: Path

    def write_record(self, error: str | None = None) -> None:
        """Say that it has started, or how it failed. A result from before no longer stands."""
        folder = RunFolder(self.folder)
        write_json(folder.trial_file, {"setting": self.setting, "seed": self.seed, "error": error})
        folder.result_file.unlink(missing_ok=True)


class Trial:
    """What `compare` gives a training function.

    Attributes:
        activation: One of `activations`, as it was given. A module is a fresh copy.
        label: What the report calls it.
        seed: The random generators of Python, NumPy and torch have just been seeded with it.
        params: One point of the grid. Without a grid it is empty.
        folder: This trial's own, for checkpoints and pictures.
    """

    def __init__(self, planned: PlannedTrial, wandb_run: "wandb.Run | None" = None) -> None:
        self.activation, self.label = _unshared(planned.activation), planned.label
        self.params = {key: _unshared(value) for key, value in planned.params.items()}
        self.seed, self.folder = planned.seed, planned.folder
        self._wandb_run = wandb_run
        self._rows: dict[float, dict[str, float]] = {}

    def __repr__(self) -> str:
        return f"Trial({self.label}, seed={self.seed}, params={self.params})"

    def log(self, step: float, values: Mapping[str, Any]) -> None:
        """Add a point to some curves, for the report's plot and for W&B.

        Args:
            step: Where the point lies, such as the number of the step or the epoch.
            values: Numbers by name. A tensor with one element will do.
        """
        if not isinstance(values, Mapping):
            raise TypeError("log takes a step and a dict, as in trial.log(10, {'loss': 0.5}).")
        step = int(step) if float(step).is_integer() else float(step)
        numbers = {name: value for name, value in _numbers(values).items() if name != _STEP}
        self._rows.setdefault(step, {}).update(numbers)
        if self._wandb_run:
            self._wandb_run.log({**values, **numbers, _STEP: step})

    @cached_property
    def logger(self) -> "Logger":
        """For `Trainer(logger=trial.logger)`. What the module and the callbacks log then goes to `log`."""
        from gcu_zoo.comparing.logger import TrialLogger

        return TrialLogger(self)

    def _write_curves(self) -> None:
        if names := list(dict.fromkeys(name for row in self._rows.values() for name in row)):
            rows = ([step, *map(row.get, names)] for step, row in self._rows.items())
            write_csv(RunFolder(self.folder).metrics_file, [[_STEP, *names], *rows])


def run_trial(
    train: Callable[[Trial], Any], planned: PlannedTrial, needed: Sequence[str], group: str
) -> None:
    """Leave in the trial's folder its result, or the error that it raised. W&B puts it in `group`."""
    folder = RunFolder(planned.folder)
    with _ONE_AT_A_TIME, _wandb_run(planned, group) as wandb_run, _keeping_ctrl_c():
        planned.write_record()
        folder.metrics_file.unlink(missing_ok=True)
        trial = Trial(planned, wandb_run)
        for seed_with in random.seed, np.random.seed, torch.manual_seed:
            seed_with(planned.seed)
        start = time.perf_counter()
        try:
            figures = _figures(train(trial), needed)
        except (Exception, SystemExit) as error:
            if _asks_to_stop(error):
                raise
            write_text(folder.log_file, traceback.format_exc())
            message = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
            planned.write_record(f"{message} (see its {folder.log_file.name})")
            if wandb_run:
                wandb_run.finish(1)
            return
        finally:
            seconds = time.perf_counter() - start
            trial._write_curves()
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
        record = {"setting": planned.setting, "seed": planned.seed}
        write_json(
            folder.result_file, make_trial_result(record, figures, needed, seconds, describe_device(device))
        )
        if wandb_run:
            with suppress(Exception):  # The training function may have finished the run itself.
                wandb_run.summary.update(figures)


def _unshared(value: Any) -> Any:
    """A copy of what one trial could change for the next, such as a module's learnt parameters."""
    return deepcopy(value) if isinstance(value, torch.nn.Module | list | dict | set) else value


def _figures(returned: object, needed: Sequence[str]) -> dict[str, float]:
    if isinstance(returned, Mapping):
        return _numbers(returned)
    if figures := _numbers({needed[0]: returned}):
        return figures
    raise TypeError(f"train must return a dict such as {{{needed[0]!r}: 0.5}}, not {type(returned).__name__}")


def _numbers(values: Mapping[Any, Any]) -> dict[str, float]:
    """The items that are one number each."""
    numbers = {}
    for name, value in values.items():
        if not isinstance(value, str | bytes):
            with suppress(TypeError, ValueError, RuntimeError):
                numbers[str(name)] = float(value.item() if hasattr(value, "item") else value)
    return numbers


def _asks_to_stop(error: BaseException) -> bool:
    """Lightning answers Ctrl-C with a plain SystemExit, and SIGTERM with a subclass of it."""
    if not isinstance(error, SystemExit):
        return False
    return type(error) is not SystemExit or isinstance(error.__context__, KeyboardInterrupt)


@contextmanager
def _keeping_ctrl_c() -> Iterator[None]:
    """Undo what Lightning does on Ctrl-C: it ignores the key from then on, and exits."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as error:
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


@contextmanager
def _wandb_run(planned: PlannedTrial, group: str) -> Iterator["wandb.Run | None"]:
    run = None
    if os.environ.get("WANDB_MODE") != "disabled":  # The import takes seconds.
        from gcu_zoo.wandb_start import start_wandb

        config = {"activation": planned.label, "seed": planned.seed, **planned.setting}
        del config[CONV]
        # A trial that runs again starts from its first step, so it is a new run.
        run = start_wandb(
            planned.folder,
            uuid.uuid4().hex[:12],
            name=planned.folder.name,
            group=os.environ.get("WANDB_RUN_GROUP", group),
            config=config,
        )
    if run is None:
        yield None
        return
    exit_code = 1
    try:
        run.define_metric(_STEP)
        run.define_metric("*", step_metric=_STEP)
        yield run
        exit_code = 0
    finally:
        run.finish(exit_code)
