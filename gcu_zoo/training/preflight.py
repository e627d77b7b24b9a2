"""Find before a run starts what would otherwise fail after hours of training."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import torch
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.hardware import cpu_by_default
from gcu_zoo.replace.equal_start import calibrate_init
from gcu_zoo.replace.gradients import explosion_warning, initial_gradients
from gcu_zoo.runs.setting import differences
from gcu_zoo.scores import METRICS
from gcu_zoo.training.assembly import Assembly, assemble, quiet_lightning
from gcu_zoo.training.callbacks.feature_maps import FeatureMaps
from gcu_zoo.training.callbacks.gradient_rms import GradientRMS
from gcu_zoo.training.callbacks.stochastic_averaging import check_averaging, check_not_yet_averaged
from gcu_zoo.training.classifier import Classifier
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.config.parsing import describe_run
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.freezing import require_backbone_epochs
from gcu_zoo.training.network import UNTOUCHED, activation_choice, create_network, has_batch_norm
from gcu_zoo.training.run_code import OwnCode
from gcu_zoo.training.run_plan import RunPlan, plan_run
from gcu_zoo.training.setting import run_setting
from gcu_zoo.wandb_start import check_wandb_mode

_MONITORS = "train/loss", "train/acc", *(f"val/{name}" for name in METRICS.values())

_remembered_data = lru_cache(maxsize=4)(ImageData)  # A sweep checks many runs on the same images.
_GRADIENT_IMAGES = 8


def check_settings(run: RunDescription | Sequence[str]) -> RunPlan:
    """What `fit` would do with a description or its arguments, or its InputError. Writes nothing."""
    run = run if isinstance(run, RunDescription) else describe_run("fit", run)
    code = OwnCode(run)
    with cpu_by_default(), quiet_lightning(), code.on_copies():
        return checked_plan(run, assemble(run, _remembered_data, code))


def checked_plan(run: RunDescription, built: Assembly) -> RunPlan:
    data, model, trainer = built.data, built.model, built.trainer
    check_wandb_mode()
    model.prepare_fit(data, trainer.callbacks)
    if not (trainer.limit_val_batches or (data.has_test and trainer.limit_test_batches)):
        raise InputError("with trainer.limit_val_batches 0, no split is left to score the model on.")
    check_averaging(trainer, model.hparams["ema"])
    for callback in trainer.callbacks:
        if isinstance(callback, BatchSizeFinder | LearningRateFinder):
            raise InputError(
                f"{type(callback).__name__} would train with another value than the run lists. Find the value"
                " with Lightning's Tuner and gcu_zoo.Classifier, and then give it to `fit`."
            )
        monitor = str(getattr(callback, "monitor", ""))
        if monitor.startswith(("val", "train")) and monitor not in _MONITORS:
            raise InputError(f"{type(callback).__name__}: {unknown_name('metric', monitor, _MONITORS)}")
        if isinstance(callback, GradientRMS):
            callback.chosen_layers(model)
        if isinstance(callback, FeatureMaps) and isinstance(callback.layers, list):
            callback.capture(model, data.sample_batch("val", 1)[0])
    parameters = sum(parameter.numel() for parameter in model.network.parameters())
    with_batch_norm = has_batch_norm(model.network)
    plan = plan_run(run, run_setting(run, built), with_batch_norm, parameters)
    data.check_framing(plan.is_new)
    if plan.is_new:
        require_backbone_epochs(model.hparams["freeze_epochs"], _planned_epochs(built))
    if run.checkpoint:
        before = run.checkpoint.record(with_batch_norm).get("setting", {})
        if differences(before, plan.record["setting"]):
            check_not_yet_averaged(run.checkpoint)
    return plan


def _planned_epochs(built: Assembly) -> float:
    """How many epochs the trainer's limits allow. Lightning can tell only once it is training."""
    trainer, epochs = built.trainer, math.inf
    if trainer.fast_dev_run:
        return epochs
    if trainer.max_steps > 0:
        batches = len(replace(built.data.train_dataloader(), world_size=trainer.world_size))
        limit = trainer.limit_train_batches
        batches = max(1, int(batches * limit)) if isinstance(limit, float) else min(batches, limit)
        epochs = trainer.max_steps / math.ceil(batches / trainer.accumulate_grad_batches)
    return min(epochs, trainer.max_epochs) if trainer.max_epochs and trainer.max_epochs > 0 else epochs


def warn_of_gradients(model: Classifier, data: ImageData) -> None:
    """Compare the first gradients with those of the same network under its own activations."""
    config = model.hparams
    if activation_choice(config) == UNTOUCHED or model.original:  # Those weights are yet to be converted.
        return
    with torch.random.fork_rng([]):
        untouched = create_network({**config, **UNTOUCHED})
    images, labels = data.sample_batch("train", _GRADIENT_IMAGES)
    images = model.normalise(images)
    if config["init_scale"]:
        calibrate_init(untouched, images, scale=config["init_scale"])
    warning = explosion_warning(
        *(initial_gradients(net, images, labels) for net in (model.network, untouched))
    )
    # Trained weights may rightly have small gradients.
    if warning and not ("vanish" in warning and config["weights"]):
        warnings.warn(warning, stacklevel=2)
