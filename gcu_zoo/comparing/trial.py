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
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gcu_zoo.errors import InputError
from gcu_zoo.files import write_csv, write_json, write_text
from gcu_zoo.hardware import describe_device
from gcu_zoo.reuse.fingerprint import Fingerprint
from gcu_zoo.reuse.reading import UNSEEN, Reading
from gcu_zoo.reuse.same_start import first_difference, on_copies
from gcu_zoo.reuse.writes import note_writes
from gcu_zoo.runs.comparison import READ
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
        activation: One of `activations`, as it was given. An object, such as a module, is a fresh copy.
        label: What the report calls it.
        seed: The random generators of Python, NumPy and torch have just been seeded with it.
        params: One point of the grid. Without a grid it is empty.
        folder: This trial's own, for checkpoints and pictures.
    """

    def __init__(self, planned: PlannedTrial, wandb_run: "wandb.Run | None" = None) -> None:
        self.activation, self.label, self.params = planned.activation, planned.label, dict(planned.params)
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
    train: Callable[[Trial], Any],
    planned: PlannedTrial,
    needed: Sequence[str],
    group: str,
    registered: Sequence[object],
    is_remote: bool,
) -> bool:
    """Leave in the trial's folder its result, or the error that it raised.

    W&B puts it in `group`. `registered` has the user's code that `train` can ask for by name.

    Returns:
        Whether it left CUDA unusable in this process.
    """
    folder, roots = RunFolder(planned.folder), (train, planned.activation, planned.params, registered)
    with _ONE_AT_A_TIME, _wandb_run(planned, group) as wandb_run, _keeping_ctrl_c():
        planned.write_record()
        folder.metrics_file.unlink(missing_ok=True)
        found = Fingerprint(*roots, quick=True)
        with on_copies(found) as copy:
            own = replace(planned, activation=copy(planned.activation), params=copy(planned.params))
            trial, start = Trial(own, wandb_run), time.perf_counter()
            try:
                figures, read = _trained(copy(train), trial, needed, found.strings)
            except (Exception, SystemExit) as error:
                if _asks_to_stop(error):
                    raise
                write_text(folder.log_file, traceback.format_exc())
                message = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
                planned.write_record(f"{message} (see its {folder.log_file.name})")
                if wandb_run:
                    wandb_run.finish(1)
                if "CUDA error" in str(error) or cuda_is_broken():
                    return True
                figures = None
            finally:
                seconds = time.perf_counter() - start
                trial._write_curves()
            note_writes(copy)
        if changed := first_difference(found, Fingerprint(*roots, quick=True)):
            planned.write_record(f"it changed {changed}, which the trials share")
            raise InputError(
                f"train changes {changed}, which compare can't copy for each trial, so the trials would not "
                "start from the same state. Make it or copy it inside train."
            )
        if figures is not None:
            device = describe_device(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))
            read = {f"{UNSEEN} the files of another machine": None} if is_remote else read
            record = {"setting": planned.setting, "seed": planned.seed, READ: read}
            write_json(folder.result_file, make_trial_result(record, figures, needed, seconds, device))
            if wandb_run:
                with suppress(Exception):  # The training function may have finished the run itself.
                    wandb_run.summary.update(figures)
    return False


def cuda_is_broken() -> bool:
    """After a device-side assert, every CUDA call of the process fails."""
    try:
        _wait_for_cuda()
    except RuntimeError:
        return True
    return False


def _wait_for_cuda() -> None:
    for device in range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ():
        if torch.cuda.memory_reserved(device):  # Waiting for an unused GPU would take some of its memory.
            torch.cuda.synchronize(device)


def _trained(
    train: Callable[[Trial], Any], trial: Trial, needed: Sequence[str], strings: set[str]
) -> tuple[dict[str, float], dict[str, str | None]]:
    """Its figures, and what it read."""
    for seed_with in random.seed, np.random.seed, torch.manual_seed:
        seed_with(trial.seed)
    with Reading(strings, ignored=trial.folder) as reading:
        returned = train(trial)
    _wait_for_cuda()  # CUDA reports an assert only at a later call, which must not be another trial's.
    return _figures(returned, needed), reading.read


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
