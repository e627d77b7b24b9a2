"""The files of one run, and the lock that keeps a second process out of them."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from gcu_zoo.errors import InputError
from gcu_zoo.files import PARTIAL_SUFFIX, check_format, read_json, replacing, write_text
from gcu_zoo.runs.result import check_result
from gcu_zoo.runs.upgrade import upgraded_record
from gcu_zoo.yaml_files import read_yaml

CONFIG_FILE = "config.yaml"
RECORD_FILE = "run.json"  # It has the id, the seed and the setting, and is written when the run starts.
RESULT_FILE = "result.json"  # It is written last, so its presence means that the run has ended.
TRIAL_FILE = "trial.json"  # It has the seed and the setting that a sweep expects here.
METRICS_FILE = "metrics.csv"
CHECKPOINT_FILE = "checkpoints/last.ckpt"
CONFUSION_TABLE, CONFUSION_PICTURE = "confusion_matrix.csv", "confusion_matrix.png"
GRADIENT_PICTURE, FEATURES_FOLDER, WANDB_FOLDER = "grad_rms.png", "features", "wandb"
LOG_FILE = "output.log"
# A killed run's data workers inherit its lock, and take up to 5 s to notice that it is gone.
LOCK_WAIT_SECONDS = 8


class ForeignFileError(InputError):
    """The file has the name of one of ours, but another program wrote it."""


def read_record(path: Path) -> dict[str, Any]:
    """The content of a file that has a format, a setting and a seed."""
    record = read_json(path)
    if record and not {"format", "setting"} & record.keys():
        raise ForeignFileError(f"{path} was not written by gcu-zoo.")
    check_format(record.get("format"), path)
    if not isinstance(record.get("setting"), dict) or not isinstance(record.get("seed", ""), int | None):
        raise InputError(f"{path} is damaged: it has no setting or no seed.")
    return record


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunFolder | None":
        """The folder that a file is the last checkpoint of, going by its place alone."""
        folder = cls(checkpoint.parent.parent)
        return folder if folder.checkpoint_file == checkpoint else None

    @property
    def config_file(self) -> Path:
        return self.path / CONFIG_FILE

    @property
    def record_file(self) -> Path:
        return self.path / RECORD_FILE

    @property
    def result_file(self) -> Path:
        return self.path / RESULT_FILE

    @property
    def trial_file(self) -> Path:
        return self.path / TRIAL_FILE

    @property
    def metrics_file(self) -> Path:
        return self.path / METRICS_FILE

    @property
    def checkpoint_file(self) -> Path:
        return self.path / CHECKPOINT_FILE

    @property
    def log_file(self) -> Path:
        return self.path / LOG_FILE

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    def record(self, has_batch_norm: bool | None = None) -> dict[str, Any] | None:
        """The id, seed and setting of the run that was started here.

        A caller that has built the network says whether it has batch norm, which an old run may not show.
        """
        return self._read(self.record_file, has_batch_norm)

    def result(self, has_batch_norm: bool | None = None) -> dict[str, Any] | None:
        if result := self._read(self.result_file, has_batch_norm):
            check_result(result, self.result_file)
        return result

    def trial(self) -> dict[str, Any] | None:
        return self._read(self.trial_file, None)

    def config(self) -> dict[str, Any] | None:
        return read_yaml(self.config_file) if self.config_file.exists() else None

    def write_config(self, config: Mapping[str, Any]) -> None:
        # Without what names this folder, the file starts an equal run elsewhere.
        portable = {**config, "run_dir": None, "resume": False, "ckpt_path": None}
        write_text(self.config_file, yaml.safe_dump(portable, sort_keys=False, allow_unicode=True))

    def is_taken(self) -> bool:
        """Whether a run started here would overwrite anything."""
        files = self.config_file, self.record_file, self.result_file, self.metrics_file, self.checkpoint_file
        return any(file.exists() for file in files)

    def is_busy(self) -> bool:
        """Whether some process is training here, such as the orphan of a killed sweep."""
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. If the block refuses its input before it saves an epoch, nothing has changed."""
        missing = [path for path in (self.lock_file, self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.lock_file).acquire(timeout=LOCK_WAIT_SECONDS)
        except Timeout:
            raise InputError(f"another process is training in {self.path}.") from None
        with held:
            for folder in self.path, self.checkpoint_file.parent:
                for left_by_a_kill in folder.glob(f".*{PARTIAL_SUFFIX}"):
                    left_by_a_kill.unlink()
            outputs, epochs_saved = self._outputs(), self._metrics_stamp()
            replaced = self.config_file, self.record_file, self.result_file, self.path / GRADIENT_PICTURE
            contents = {file: file.read_bytes() for file in replaced if file.exists()}
            try:
                yield
            except InputError:
                if self._metrics_stamp() == epochs_saved:
                    self._restore(outputs, contents, missing)
                raise

    def _outputs(self) -> set[Path]:
        """What a run has written, and so nothing that a user or a sweep keeps in the same folder."""
        names = CONFIG_FILE, RECORD_FILE, GRADIENT_PICTURE, CHECKPOINT_FILE, "checkpoints", WANDB_FOLDER
        return {path for name in (*names, f"{WANDB_FOLDER}/*") for path in self.path.glob(name)}

    def _metrics_stamp(self) -> tuple[int, int] | None:
        """It changes with every epoch, even in a run that keeps no checkpoint."""
        stat = self.metrics_file.stat() if self.metrics_file.exists() else None
        return stat and (stat.st_mtime_ns, stat.st_size)

    def _restore(self, outputs: set[Path], contents: dict[Path, bytes], missing: list[Path]) -> None:
        for path in sorted(self._outputs() - outputs, reverse=True):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        for file, content in contents.items():
            if not file.exists() or file.read_bytes() != content:
                with replacing(file) as partial:
                    partial.write_bytes(content)
        for path in missing:
            with suppress(OSError):  # A folder that another run has begun to use stays.
                path.rmdir() if path.is_dir() else path.unlink()

    def _read(self, file: Path, has_batch_norm: bool | None) -> dict[str, Any] | None:
        if not file.exists():
            return None
        return upgraded_record(read_record(file), self.config_file, self.checkpoint_file, has_batch_norm)
