"""One call of `compare`: which stored trials still stand, and running the others, a batch at a time."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from shlex import quote
from typing import Any

from gcu_zoo.comparing.dispatch import Dispatcher
from gcu_zoo.comparing.grid import Cell, Point, plan_trials
from gcu_zoo.comparing.trial import Trial
from gcu_zoo.comparing.worker import own_entries, worker_for
from gcu_zoo.errors import InputError
from gcu_zoo.files import claimed
from gcu_zoo.reuse.fingerprint import Fingerprint, digest_of, patched_into_torch, registered
from gcu_zoo.reuse.reading import UNSEEN, first_change
from gcu_zoo.reuse.same_start import torch_settings
from gcu_zoo.reuse.writes import handing_back
from gcu_zoo.runs.comparison import READ, TASK, ComparisonRecord, comparison_folder
from gcu_zoo.runs.folder import WANDB_FOLDER
from gcu_zoo.runs.stored import Run, find_runs
from gcu_zoo.runs.upgrade import former_code_of


class Batches:
    """Inside `open`, `run` may be called any number of times.

    Args:
        root: The comparison's folder.
        record: What `compare` was asked. `open` fills in what it says of the code.
        activations: By their labels.
        needed: The figures that a trial must return.
    """

    def __init__(
        self, root: Path, record: ComparisonRecord, activations: Mapping[str, Any], needed: Sequence[str]
    ) -> None:
        self.root, self.record, self.activations, self.needed = root, record, activations, needed
        self._news = ""  # This says why earlier trials are left out, and is printed once.
        self._checks_reading = True

    @contextmanager
    def open(
        self, train: Callable[[Trial], Any], points: Sequence[Point], jobs: int, version: str | None
    ) -> Iterator[None]:
        """Hold the folder, and settle which of its trials stand. `points` are those of the grid."""
        given = Fingerprint(self.activations, points, quick=True)
        named = registered(sorted({text.lower() for text in Fingerprint(points, quick=True).strings}))
        roots = train, *named, *own_entries(), *patched_into_torch()
        found = Fingerprint(*roots, quick=True)
        if iterators := found.iterators + given.iterators:
            raise InputError(
                f"{iterators[0]} holds an iterator, which each trial would go on with where the last one "
                "stopped. Make it inside train."
            )
        with (
            handing_back(self.record.name, roots, self.record.grid_keys),
            claimed(self.root / ".compare.lock", "call of compare"),
        ):
            earlier = ComparisonRecord.read(self.root) or ComparisonRecord("")
            self._settle(earlier, roots, given.unknown, version)
            # Where the number of seeds once depended on the figures, a plain t-test is no longer valid.
            self.record.anytime |= earlier.anytime and earlier.task == self.record.task
            with worker_for(train, self.needed, self.root) as worker:
                self._dispatcher = Dispatcher(worker, jobs, found.has_cuda_tensors)
                with closing(self._dispatcher):
                    yield
        if any(self.root.glob(f"*/{WANDB_FOLDER}/offline-run-*")):
            runs = f"{quote(str(self.root))}/*/{WANDB_FOLDER}/offline-run-*"
            print(f"W&B logged offline. To upload: wandb sync {runs}")

    def run(self, wanted: Sequence[tuple[Cell, int]]) -> None:
        """Run each cell at its seed, unless the folder has that trial."""
        trials = plan_trials(
            self.root, stored_trials(self.root), self.record, self.activations, wanted, self.needed
        )
        self.record.write(self.root)
        print(f"Trials: {len(wanted)}. To run: {len(trials)}.", flush=True)
        if trials and self._news:
            print(self._news, flush=True)
            self._news = ""
        self._dispatcher.run(trials)
        if not (trials and self._checks_reading):
            return
        if changed := first_change(_read_by(stored_trials(self.root), self.record.task)):
            warnings.warn(
                f"{changed} changed while the trials ran, so they may not be comparable. "
                "The next call runs them again.",
                stacklevel=4,
            )

    def _settle(
        self, earlier: ComparisonRecord, roots: Sequence[object], unknown: Sequence[str], version: str | None
    ) -> None:
        record, runs = self.record, stored_trials(self.root)
        codes = {
            label: _code_of(activation, earlier.activation_codes.get(label))
            for label, activation in self.activations.items()
        }
        record.activation_codes = earlier.activation_codes | codes
        self._checks_reading = version is None
        if version is not None:
            record.task = str(version)
            return
        found = Fingerprint(*roots)
        digest = digest_of([found.digest, torch_settings()])
        record.variables = {variable.label: value for variable, value in found.variables}
        # The same code has a version for each state of what it reads, so undoing a change brings trials back.
        tasks = (digest if number == 1 else f"{digest}-{number}" for number in count(1))
        record.task = next(task for task in tasks if not first_change(_read_by(runs, task)))

        read = _read_by(runs, record.task)
        unknown = [*found.unknown, *unknown, *(k.partition(" ")[2] for k, _ in read if k.startswith(UNSEEN))]
        if unknown and any(run.result and run.result["setting"][TASK] == record.task for run in runs):
            raise InputError(
                f"compare can't tell whether the trials in {self.root} would come out the same, as it can't "
                f"see into {unknown[0]}. If they would, pass version={record.task!r}. "
                "Any other version runs them again."
            )
        if runs and earlier.task not in ("", record.task):
            edited = (
                name
                for name, value in record.variables.items()
                if earlier.variables.get(name, value) != value
            )
            changed = first_change(_read_by(runs, earlier.task))
            changed = changed or next(edited, f"{record.name}, or something that it uses,")
            self._news = (
                f"{changed} has changed, so the earlier trials "
                f"are left out. If the change can't affect them, pass version={earlier.task!r}."
            )


def stored_trials(root: Path) -> list[Run]:
    return [run for run in find_runs(root) if run.is_trial and comparison_folder(run.folder) == root]


def _code_of(activation: Any, stored: str | None) -> str | None:
    """None for a built-in activation's name, and for a label that only the training function understands."""
    if stored == former_code_of(activation):
        return stored
    is_name = activation is None or isinstance(activation, str)
    roots = list(registered([str(activation).strip().lower()])) if is_name else [activation]
    return Fingerprint(*roots).digest if roots else None


def _read_by(runs: Sequence[Run], task: str) -> list[tuple[str, str | None]]:
    results = (run.result for run in runs if run.result and run.result["setting"][TASK] == task)
    return list(dict.fromkeys(item for result in results for item in result.get(READ, {}).items()))
