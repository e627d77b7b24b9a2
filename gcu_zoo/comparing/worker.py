"""What a worker needs to run a trial as the caller would, even on another machine."""

import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import cloudpickle

from gcu_zoo.comparing.trial import PlannedTrial, Trial, cuda_is_broken, run_trial
from gcu_zoo.compat import joblib_internals
from gcu_zoo.errors import InputError
from gcu_zoo.reuse.same_start import set_torch_settings, torch_settings
from gcu_zoo.user_code import files_digest, import_flags, import_user_code

MAX_RETURNED_BYTES = 256 * 2**20
# The key is left out: a worker on another machine logs in by itself.
_WANDB_VARIABLES = "WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_RUN_GROUP", "WANDB_TAGS"
# For each registry: its table, and the function that gives a user's entry, or None for a built-in one.
_REGISTRIES = {
    "gcu_zoo.activations.registry": ("_ACTIVATIONS", "registered_source"),
    "gcu_zoo.models.registry": ("_MODELS", "registered_factory"),
    "gcu_zoo.data.registry": ("_FACTORIES", "dataset_factory"),
}
_broken_in: set[Path] = set()  # It has the marker of each call in which a trial broke CUDA in this process.


@dataclass(frozen=True)
class Returned:
    """A trial that has ended. A worker that can't reach the caller's disk sends the files too."""

    folder: Path
    files: dict[str, bytes] | None = None
    note: str = ""
    lost_to: BaseException | None = None  # If its worker died, this is the error.
    has_run: bool = True  # It is False where an earlier trial had broken CUDA in its process.


@dataclass(frozen=True)
class Worker:
    train: Callable[[Trial], Any]
    needed: Sequence[str]
    marker: Path  # A worker that sees this file shares the caller's disk.
    registered: dict[str, dict[str, Any]]
    environment: dict[str, str]
    torch_settings: list[Any]
    caller: int  # This is the id of the caller's process.
    is_on_a_cluster: bool

    def __call__(self, planned: PlannedTrial) -> Returned:
        if self.is_broken():
            return _not_run(planned.folder, self.caller, self.is_on_a_cluster)
        os.environ.update(self.environment)
        set_torch_settings(self.torch_settings)
        # A worker may have served an earlier call, whose entries `register_activation` would not overwrite.
        for module, entries in self.registered.items():
            getattr(import_module(module), _REGISTRIES[module][0]).update(entries)
        is_remote, here = not self.marker.exists(), planned
        if is_remote:
            here = replace(planned, folder=Path(tempfile.mkdtemp(prefix="gcu-zoo-")) / planned.folder.name)
        if run_trial(self.train, here, self.needed, self.marker.parent.name, own_entries(), is_remote):
            _broken_in.add(self.marker)
        return _sent_back(here.folder, planned.folder) if is_remote else Returned(planned.folder)

    def is_broken(self) -> bool:
        """Whether CUDA is, in the process that asks."""
        return self.marker in _broken_in or cuda_is_broken()


def own_entries() -> list[object]:
    """The user's architectures and data sets, any of which a training function may ask for by name."""
    tables = [entries for module, entries in _registered().items() if "activations" not in module]
    return [entry for entries in tables for _, entry in sorted(entries.items())]


def _registered() -> dict[str, dict[str, Any]]:
    registered = {}
    for name, (table, users_entry) in _REGISTRIES.items():
        if module := sys.modules.get(name):  # Nothing is registered in a module that was never imported.
            entries = getattr(module, table).items()
            if own := {key: entry for key, entry in entries if getattr(module, users_entry)(key)}:
                registered[name] = own
    return registered


@contextmanager
def worker_for(train: Callable[[Trial], Any], needed: Sequence[str], root: Path) -> Iterator[Worker]:
    environment = {name: os.environ[name] for name in _WANDB_VARIABLES if name in os.environ}
    for left_by_a_kill in root.glob(".caller-*"):
        left_by_a_kill.unlink()
    marker = root / f".caller-{uuid.uuid4().hex}"
    marker.touch()
    try:
        facts = environment, torch_settings(), os.getpid(), joblib_internals.is_a_cluster()
        yield Worker(train, needed, marker, _registered(), *facts)
    finally:
        marker.unlink(missing_ok=True)


@dataclass(frozen=True)
class PackedWorker:
    """A worker that was pickled while its tensors could still be read. Unpickled, it is that worker."""

    content: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return cloudpickle.loads, (self.content,)


class _Imports:
    """Unpickled, it runs the files that were given to `--import`, which a worker can't import by name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_again, (import_flags()[1::2], files_digest())


def _import_again(sources: list[str], digest: str | None) -> None:
    for source in sources:
        import_user_code(source)
    if sources and files_digest() != digest:
        raise InputError("an imported file was edited while the trials ran")


def packed(worker: Worker | PackedWorker, trials: Sequence[PlannedTrial]) -> bytes:
    """The pickling is done here, because joblib's Dask backend would wait for ever where it fails."""
    try:
        return cloudpickle.dumps((_Imports(), worker, trials))
    except Exception as error:
        remedy = "Create it inside train, or use jobs=1."
        if isinstance(worker, PackedWorker) or worker.is_broken():
            remedy = "A CUDA error has left this process unable to train, so call compare in a new one."
        raise InputError(
            f"train or an activation uses something that can't be sent to a worker ({error}). {remedy}"
        ) from error


def run_packed(folder: str, content: bytes, caller: int, is_on_a_cluster: bool = False) -> Returned:
    if cuda_is_broken():  # Unpickling a tensor that lies on the GPU would fail too.
        return _not_run(Path(folder), caller, is_on_a_cluster)
    try:
        _, worker, (trial,) = cloudpickle.loads(content)
    except Exception as error:
        raise InputError(
            f"a worker can't load the trial {Path(folder).name} ({type(error).__name__}: {error}). "
            "Workers need every module that train imports."
        ) from error
    return worker(trial)


def _not_run(folder: Path, caller: int, is_on_a_cluster: bool) -> Returned:
    if is_on_a_cluster and os.getpid() != caller:
        os._exit(1)  # The cluster starts another worker, and runs the trial again.
    return Returned(folder, has_run=False)


def _sent_back(scratch: Path, folder: Path) -> Returned:
    """The smallest files first, so that the result always travels."""
    paths = [path for path in scratch.rglob("*") if path.is_file() and not path.is_symlink()]
    files, room = dict[str, bytes](), MAX_RETURNED_BYTES
    for path in sorted(paths, key=lambda path: path.stat().st_size):
        if (room := room - path.stat().st_size) < 0:
            return Returned(folder, files, f"its largest files stay on the worker, in {scratch}")
        files[path.relative_to(scratch).as_posix()] = path.read_bytes()
    shutil.rmtree(scratch.parent, ignore_errors=True)
    return Returned(folder, files)
