"""`gcu-zoo fit`: train, keep the run folder, and say how it went."""

import os
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any

import wandb
import yaml
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from gcu_zoo import zoo
from gcu_zoo.errors import InputError
from gcu_zoo.files import write_json, write_text
from gcu_zoo.hardware import describe_device
from gcu_zoo.training.classifier import Diverged
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.distributed import is_child_rank, kill_child_ranks
from gcu_zoo.training.feature_maps import FeatureMaps
from gcu_zoo.training.interrupts import Interrupted, interruptible
from gcu_zoo.training.loggers import MetricsCSV, log_scalars, start_wandb, sync_hint
from gcu_zoo.training.network import gradient_warning
from gcu_zoo.training.recorder import RunCheckpoint
from gcu_zoo.training.results import describe_scores, run_result, scored_split, write_confusion
from gcu_zoo.training.run_folder import RunFolder
from gcu_zoo.training.run_plan import RunPlan, plan_run
from gcu_zoo.user_code import import_flags

EXIT_DIVERGED = 3
GRADIENT_CHECK_IMAGES = 8

_remembered_data = lru_cache(maxsize=4)(ImageData)


def check_settings(args: Sequence[str]) -> RunPlan:
    """What `fit` would do with these arguments, or its InputError. Trains and writes nothing."""
    cli = ZooCLI("fit", args, make_data=_remembered_data)
    _check(cli)
    return plan_run(cli)


def fit(argv: Sequence[str]) -> int:
    """Returns the exit code."""
    cli = ZooCLI("fit", argv)
    _check(cli)
    trainer = cli.trainer
    if trainer.fast_dev_run:
        trainer.callbacks = [
            c for c in trainer.callbacks if not type(c).__name__.startswith(("Gradient", "Feature"))
        ]
        trainer.fit(cli.model, datamodule=cli.datamodule)
        return 0
    plan = plan_run(cli)
    if plan.result:
        return (
            _report(cli, plan.folder, plan.result, "This run had already ended.")
            if trainer.is_global_zero
            else 0
        )
    try:
        with ExitStack() as stack:
            stack.enter_context(interruptible(trainer))
            result, note = _run(cli, plan, stack)
    except Interrupted as stop:
        if trainer.is_global_zero:
            print(f"\nInterrupted.{_resume_hint(plan.folder)}", file=sys.stderr)
        return 0 if is_child_rank(trainer) else stop.exit_code
    except BaseException:
        kill_child_ranks(trainer)
        raise
    return _report(cli, plan.folder, result, note) if trainer.is_global_zero else 0


def _check(cli: ZooCLI) -> None:
    """Find now what would otherwise fail after hours of training."""
    cli.model.prepare_fit(cli.datamodule, cli.trainer.callbacks)  # type: ignore[attr-defined]
    if not cli.trainer.limit_val_batches and scored_split(cli) == "val":
        raise InputError("with trainer.limit_val_batches 0, no split is left to score the model on.")
    for callback in cli.trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, FeatureMaps) and isinstance(callback.layers, list):
            callback.capture(cli.model, cli.datamodule.sample_batch("val", 1)[0])


def _run(cli: ZooCLI, plan: RunPlan, stack: ExitStack) -> tuple[dict[str, Any], str | None]:
    trainer, folder = cli.trainer, plan.folder
    metrics = MetricsCSV(folder)
    recorder = RunCheckpoint(plan, cli.settings, metrics)
    trainer.callbacks.append(recorder)  # type: ignore[attr-defined]
    trainer.loggers = [metrics, *trainer.loggers]
    hint = None
    if trainer.is_global_zero:
        if cli.settings["publish_to"]:
            zoo.check_destination(cli.settings["publish_to"])
        _open_folder(cli, plan, stack)
        _announce(cli, plan)
        if cli.settings["trainer"]["logger"] in (None, True) and os.environ.get("WANDB_MODE") != "disabled":
            trainer.loggers.append(start_wandb(folder, plan.record["id"]))
            hint = sync_hint(folder)
        stack.push(lambda kind, *_: wandb.finish(exit_code=int(kind is not None or status != "finished")))
        for logger in trainer.loggers:
            logger.log_hyperparams({**plan.record["setting"], "seed_everything": cli.seed})
    status = "diverged"
    try:
        _train_and_score(cli)
        status = "finished"
    except Diverged as error:
        hint = (
            f"error: training diverged: {error} in epoch {cli.model.last_epoch}. Lower model.lr or"
            " model.norm_scale, or set trainer.gradient_clip_val."
            " `gcu-zoo inspect` shows the initial gradients."
        )
    except MisconfigurationException as error:
        raise InputError(f"trainer: {error}") from error
    recorder.timer.collect()
    result = run_result(cli, plan.record, status, recorder.timer.seconds)
    if trainer.is_global_zero:
        metrics.write()
        if status == "finished":
            write_confusion(cli, folder)
        write_json(folder.result_file, result)
    return result, hint


def _open_folder(cli: ZooCLI, plan: RunPlan, stack: ExitStack) -> None:
    folder = plan.folder
    if plan.is_new and not folder.is_taken():
        cli.datamodule.setup("fit")  # so that an unreadable image leaves no run folder behind
    stack.enter_context(folder.locked())
    if plan.is_new and folder.is_taken():
        raise InputError(f"{folder.path} already holds a run. Add --resume true, or choose another run_dir.")
    folder.result_file.unlink(missing_ok=True)  # that of a shorter run, which this one extends
    write_json(folder.record_file, plan.record)
    # Without what names this folder, the file starts an equal run elsewhere.
    config = cli.settings | {"run_dir": None, "resume": False, "ckpt_path": None}
    write_text(folder.config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _announce(cli: ZooCLI, plan: RunPlan) -> None:
    setting, data, trainer = plan.record["setting"], cli.datamodule, cli.trainer
    start = (
        f"from epoch {cli.saved.ours['epoch'] + 1} of {cli.saved.path}" if cli.saved else f"seed {cli.seed}"
    )
    processes = f"{trainer.world_size} processes, " if trainer.world_size > 1 else ""
    print(
        f"Training {setting['model.arch']} (conv {setting['model.conv_activation']}, dense"
        f" {setting['model.dense_activation']}) on {data.dataset}, {start}\n"
        f"  data: {sum(data.class_counts):,} training images of {data.image_size} px,"
        f" {data.num_classes} classes{'; val is the test split' if data.val_is_test else ''}\n"
        f"  on: {processes}{describe_device(trainer.strategy.root_device)}, {trainer.precision}\n"
        f"  into: {os.path.relpath(plan.folder.path)}",
        flush=True,
    )
    if not cli.saved:
        images, labels = data.sample_batch("train", GRADIENT_CHECK_IMAGES)
        if problem := gradient_warning(
            cli.model.network, cli.model.hparams, cli.model.normalise(images), labels
        ):
            warnings.warn(problem, stacklevel=2)


def _train_and_score(cli: ZooCLI) -> None:
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    trainer.fit(model, datamodule=data, ckpt_path=cli.saved and cli.saved.path, weights_only=True)
    if "val" not in model.scores and trainer.limit_val_batches:
        trainer.validate(model, datamodule=data, verbose=False)
    if scored_split(cli) == "test":
        if data.val_is_test and "val" in model.scores:
            model.scores["test"] = model.scores["val"]
            log_scalars(trainer, model.scores["test"].as_metrics("test"), model.last_epoch)
        else:
            trainer.test(model, datamodule=data, verbose=False)


def _report(cli: ZooCLI, folder: RunFolder, result: dict[str, Any], note: str | None) -> int:
    finished = result["status"] == "finished"
    if note:
        print(note, file=sys.stdout if finished else sys.stderr)
    print(describe_scores(result["split"], result) if finished else "The run diverged.")
    print(f"Files: {folder.path.resolve()}", flush=True)
    if finished and cli.settings["publish_to"]:
        print(f"Published: {zoo.publish(folder.path, cli.settings['publish_to'])}")
    return 0 if finished else EXIT_DIVERGED


def _resume_hint(folder: RunFolder) -> str:
    if folder.checkpoint_file.exists():
        flags = ["--ckpt_path", str(folder.checkpoint_file.resolve())]
    elif folder.config_file.exists():
        flags = ["--run_dir", str(folder.path.resolve()), "--resume", "true"]
    else:
        return ""
    return f" To resume:\n  {shlex.join(['gcu-zoo', 'fit', *flags, *import_flags()])}"
