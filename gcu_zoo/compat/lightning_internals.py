"""Lightning's private names."""

import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, TQDMProgressBar
from lightning.pytorch.plugins import LayerSync


def syncs_batch_norm(trainer: Trainer) -> bool:
    return getattr(trainer.strategy, "_layer_sync", None) is not None


def set_layer_sync(trainer: Trainer, layer_sync: LayerSync) -> None:
    trainer.strategy._layer_sync = layer_sync  # type: ignore[attr-defined]


def spawns_its_processes(trainer: Trainer) -> bool:
    """Whether the strategy is one of DDP's spawn and fork forms."""
    return hasattr(trainer.strategy.launcher, "_start_method")


def resume_at_epoch_ends(trainer: Trainer) -> None:
    """With max_steps set, Lightning resumes as if in mid-epoch and loses an epoch. Ours end with one."""
    vars(trainer.fit_loop)["_iteration_based_training"] = lambda: False


def first_averaged_epoch(averaging: StochasticWeightAveraging, epochs: int) -> int:
    """The epoch, from 0, whose starting weights open the average. `swa_start` tells only during `fit`."""
    start = averaging._swa_epoch_start
    return max((int(epochs * start) if isinstance(start, float) else start) - 1, 0)


class ClockedProgressBar(TQDMProgressBar):
    """Redraws by the clock, so that fast steps don't pay for it and slow ones still move it."""

    drawn_at = 0.0

    def _should_update(self, current: int, total: int) -> bool:
        due = self.is_enabled and (current == total or time.monotonic() - self.drawn_at > 0.5)
        if due:
            self.drawn_at = time.monotonic()
        return due

    def get_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {key: value for key, value in super().get_metrics(*args, **kwargs).items() if key != "v_num"}
