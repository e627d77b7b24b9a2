"""What Lightning's StochasticWeightAveraging needs to give the average, in a resumed run too."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, Timer
from torch.optim.swa_utils import update_bn

from gcu_zoo.compat.lightning_internals import first_averaged_epoch
from gcu_zoo.errors import InputError
from gcu_zoo.runs.checkpoint import Checkpoint
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.network import has_batch_norm

_NAME = StochasticWeightAveraging.__name__


def averaging_of(trainer: Trainer) -> StochasticWeightAveraging | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((callback for callback in callbacks if isinstance(callback, StochasticWeightAveraging)), None)


def check_averaging(trainer: Trainer, ema: float) -> None:
    """Refuse a run that would end with no average, or with the weights that it started from."""
    if not (averaging := averaging_of(trainer)):
        return
    if ema:
        raise InputError(f"model.ema and {_NAME} both average the weights. Use one of them.")
    epochs = trainer.max_epochs or -1
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if epochs < 0 or trainer.max_steps != -1 or any(isinstance(c, EarlyStopping | Timer) for c in callbacks):
        raise InputError(
            f"{_NAME} gives its average only after trainer.max_epochs. Set that, and leave out max_steps,"
            " max_time and EarlyStopping."
        )
    first = first_averaged_epoch(averaging, epochs)
    if first >= epochs or epochs == 1:
        raise InputError(f"{_NAME} would average no trained weights. Raise trainer.max_epochs.")
    if first == 0:
        warnings.warn(
            f"{_NAME} averages the initial weights in too. Raise its swa_epoch_start.", stacklevel=2
        )


def check_not_yet_averaged(checkpoint: Checkpoint) -> None:
    """For a run that changes its setting: the averaged epochs and their rates belong to the old one."""
    if checkpoint.content.get("callbacks", {}).get(_NAME, {}).get("n_averaged"):
        raise InputError(
            f"{_NAME} has begun in {checkpoint.path}, so that run continues only as it was set up."
            " To train on from it, use it as --model.weights."
        )


class AveragingSupport(Callback):
    """It goes after the averaging callback."""

    def __init__(self, averaging: StochasticWeightAveraging) -> None:
        self._averaging = averaging
        self._saved_rates: list[float] = []
        # For batch norm Lightning would add an epoch, which would count as trained, and whose one optimiser
        # step moves the average by stale gradients. `finish` measures the statistics in its place.
        vars(averaging)["pl_module_contains_batch_norm"] = lambda _: False

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        own = checkpoint["callbacks"][self._averaging.state_key]["scheduler_state"]
        for state in filter(None, [own, *checkpoint.get("lr_schedulers", [])]):
            state.pop("anneal_func", None)  # Older torch saves this function, which no safe loader reads.

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if checkpoint["lr_schedulers"]:
            self._saved_rates = [group["lr"] for group in checkpoint["optimizer_states"][0]["param_groups"]]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """On resuming, the averaging callback builds its scheduler anew, which resets the rates."""
        for group, rate in zip(trainer.optimizers[0].param_groups, self._saved_rates, strict=False):
            group["lr"] = rate
        self._saved_rates = []

    def finish(self, trainer: Trainer, model: LightningModule, data: ImageData, seed: int) -> None:
        """Give the model the averaged weights, with batch norm's statistics measured for them."""
        self._averaging.on_train_end(trainer, model)  # Lightning skips it where no epoch was left to train.
        if has_batch_norm(model):
            torch.manual_seed(seed)  # Dropout stays on during the pass.
            precision = trainer.precision_plugin
            with precision.forward_context():
                batches = map(precision.convert_input, data.train_dataloader())
                update_bn(batches, model.to(trainer.strategy.root_device))
