"""`trial.logger`. It has a file of its own so that `compare` needs no Lightning."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from gcu_zoo.comparing.trial import Trial


class TrialLogger(Logger):
    """Passes a Trainer's metrics to `Trial.log`, and keeps the Trainer's files in the trial's folder."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self.trial = trial

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.trial.folder)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Those that differ between trials are in the trial's setting."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.trial.log(step or 0, metrics)
