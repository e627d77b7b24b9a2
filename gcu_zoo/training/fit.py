"""`gcu-zoo fit`: train, keep the run folder, and say how it went."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import yaml
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from gcu_zoo import zoo
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.files import write_json, write_text
from gcu_zoo.hardware import keep_freed_memory
from gcu_zoo.training.classifier import Diverged
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.datamodule import ImageData
from gcu_zoo.training.distributed import is_child_rank, ranks_fail_together
from gcu_zoo.training.feature_maps import FeatureMaps
from gcu_zoo.training.interrupts import Interrupted, interruptible
from gcu_zoo.training.loggers import MetricsCSV, check_wandb_mode, log_scalars, wandb_run
from gcu_zoo.training.messages import DIVERGENCE_ADVICE, describe_scores, describe_start, resume_hint
from gcu_zoo.training.network import gradient_warning
from gcu_zoo.training.recorder import RunCheckpoint
from gcu_zoo.training.results import run_result, scored_split, write_confusion
from gcu_zoo.training.run_plan import RunPlan, plan_run

EXIT_DIVERGED = 3
GRADIENT_CHECK_IMAGES = 8
_MONITORS = "train/loss", "train/acc", "val/loss", "val/acc", "val/acc_top5", "val/balanced_acc"

_remembered_data = lru_cache(maxsize=4)(ImageData)


def check_settings(args: Sequence[str]) -> RunPlan:
    """What `fit` would do with these arguments, or its InputError. Trains and writes nothing."""
    return _checked_plan(ZooCLI("fit", args, make_data=_remembered_data))


def fit(argv: Sequence[str]) -> int:
    """Returns the exit code."""
    keep_freed_memory()
    cli = ZooCLI("fit", argv)
    plan, trainer = _checked_plan(cli), cli.trainer
    if trainer.fast_dev_run:
        trainer.fit(cli.model, datamodule=cli.datamodule)
        return 0
    try:
        with interruptible(trainer), ranks_fail_together(trainer):
            result = plan.result or _run(cli, plan)
    except Interrupted as stop:
        if trainer.is_global_zero:
            print(f"\nInterrupted. {resume_hint(plan.folder)}", file=sys.stderr)
        return 0 if is_child_rank(trainer) else stop.exit_code
    if not trainer.is_global_zero:
        return 0
    return _conclude(cli, plan, result)


def _checked_plan(cli: ZooCLI) -> RunPlan:
    """Find now what would otherwise fail after hours of training."""
    check_wandb_mode()
    cli.model.prepare_fit(cli.datamodule, cli.trainer.callbacks)
    if not (cli.trainer.limit_val_batches or (cli.datamodule.has_test and cli.trainer.limit_test_batches)):
        raise InputError("with trainer.limit_val_batches 0, no split is left to score the model on.")
    for callback in cli.trainer.callbacks:
        monitor = str(getattr(callback, "monitor", ""))
        if monitor.startswith(("val", "train")) and monitor not in _MONITORS:
            raise InputError(f"{type(callback).__name__}: {unknown_name('metric', monitor, _MONITORS)}")
        if isinstance(callback, FeatureMaps) and isinstance(callback.layers, list):
            callback.capture(cli.model, cli.datamodule.sample_batch("val", 1)[0])
    return plan_run(cli)


def _run(cli: ZooCLI, plan: RunPlan) -> dict[str, Any]:
    trainer = cli.trainer
    metrics = MetricsCSV(plan.folder)
    recorder = RunCheckpoint(plan, cli.settings, metrics)
    trainer.callbacks.append(recorder)
    trainer.loggers = [metrics, *trainer.loggers]
    with _opened(cli, plan) if trainer.is_global_zero else nullcontext():
        status = _train_and_score(cli)
        recorder.timer.collect()
        result = run_result(cli, plan.record, status, recorder.timer.seconds)
        if trainer.is_global_zero:
            metrics.write()
            if status == "finished":
                write_confusion(cli, plan.folder)
            for logger in trainer.loggers:
                logger.log_hyperparams({"status": status})
            write_json(plan.folder.result_file, result)
    return result


@contextmanager
def _opened(cli: ZooCLI, plan: RunPlan) -> Iterator[None]:
    """Rank 0's part: it alone writes, so there is one run folder and one W&B run."""
    folder, trainer = plan.folder, cli.trainer
    if cli.settings["publish_to"]:
        zoo.check_destination(cli.settings["publish_to"])
    cli.datamodule.setup("fit")  # so that an unreadable image leaves no run folder behind
    with folder.locked():
        if plan.is_new and folder.is_taken():
            raise InputError(
                f"{folder.path} already holds a run. Add --resume true, or choose another run_dir."
            )
        folder.result_file.unlink(missing_ok=True)  # that of a shorter run, which this one extends
        write_json(folder.record_file, plan.record)
        if plan.is_new and cli.saved and cli.settings["trainer"]["enable_checkpointing"] is not False:
            # A branch that is stopped in its first epoch resumes from this.
            branched = cli.saved.as_start_of(plan.record, cli.settings)
            trainer.strategy.checkpoint_io.save_checkpoint(branched, folder.checkpoint_file)
        # Without what names this folder, the file starts an equal run elsewhere.
        config = cli.settings | {"run_dir": None, "resume": False, "ckpt_path": None}
        write_text(folder.config_file, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        print(describe_start(cli, plan), flush=True)
        if not cli.saved:
            _warn_of_gradients(cli)
        wanted = cli.settings["trainer"]["logger"] in (None, True)
        with wandb_run(trainer, folder, plan.record["id"]) if wanted else nullcontext():
            for logger in trainer.loggers:
                logger.log_hyperparams({**plan.record["setting"], "seed_everything": cli.seed})
            yield


def _warn_of_gradients(cli: ZooCLI) -> None:
    model = cli.model
    images, labels = cli.datamodule.sample_batch("train", GRADIENT_CHECK_IMAGES)
    if problem := gradient_warning(model.network, model.hparams, model.normalise(images), labels):
        warnings.warn(problem, stacklevel=2)


def _train_and_score(cli: ZooCLI) -> str:
    """Returns the run's status."""
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    try:
        trainer.fit(
            model, datamodule=data, ckpt_path=cli.saved.path if cli.saved else None, weights_only=True
        )
        _score_last_epoch(cli)
    except Diverged as error:
        if trainer.is_global_zero:
            print(f"\nerror: training diverged: {error} in epoch {model.last_epoch}.", file=sys.stderr)
        return "diverged"
    except (MisconfigurationException, ValueError) as error:
        if isinstance(error, ValueError) and "val_check_interval" not in str(error):
            raise
        raise InputError(f"trainer: {error}") from error
    return "finished"


def _score_last_epoch(cli: ZooCLI) -> None:
    trainer, model, data = cli.trainer, cli.model, cli.datamodule
    logged = set(model.scores)
    loggers, trainer.loggers = trainer.loggers, []  # Lightning would log under the next epoch's number
    try:
        if "val" not in model.scores and trainer.limit_val_batches:
            trainer.validate(model, datamodule=data, verbose=False)
        if data.val_is_test and "val" in model.scores:
            model.scores["test"] = model.scores["val"]
        elif scored_split(cli) == "test":
            trainer.test(model, datamodule=data, verbose=False)
    finally:
        trainer.loggers = loggers
    for split, scores in model.scores.items():
        if split not in logged:
            log_scalars(trainer, scores.as_metrics(split), model.last_epoch)


def _conclude(cli: ZooCLI, plan: RunPlan, result: dict[str, Any]) -> int:
    finished, destination = result["status"] == "finished", cli.settings["publish_to"]
    if plan.result:
        unpublished = " If it isn't published yet, use `gcu-zoo publish`." if finished and destination else ""
        print(f"This run had already ended.{unpublished}")
    print(describe_scores(result["split"], result) if finished else f"The run diverged. {DIVERGENCE_ADVICE}")
    print(f"Files: {plan.folder.path.resolve()}", flush=True)
    if finished and destination and not plan.result:
        print(f"Published: {zoo.publish(plan.folder.path, destination)}")
    return 0 if finished else EXIT_DIVERGED
