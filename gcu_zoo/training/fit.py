"""`fit`: train, keep the run folder, and say how it went."""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from gcu_zoo import zoo
from gcu_zoo.errors import InputError
from gcu_zoo.files import write_json
from gcu_zoo.flags import as_flags
from gcu_zoo.hardware import cpu_by_default, keep_freed_memory
from gcu_zoo.runs.result import FINISHED
from gcu_zoo.training.assembly import Assembly, assemble, explained_failures, quiet_lightning
from gcu_zoo.training.callbacks.bookkeeping import (
    EpochCheckpoint,
    EpochLines,
    EpochSeeds,
    KeptWeights,
    OnceAccepted,
    StepTimer,
)
from gcu_zoo.training.callbacks.mistakes import MISTAKES_PICTURE, Mistakes
from gcu_zoo.training.callbacks.stochastic_averaging import AveragingSupport, averaging_of
from gcu_zoo.training.classifier import Diverged
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.config.layers import Config, config_layer
from gcu_zoo.training.config.parsing import describe_run
from gcu_zoo.training.distributed import is_child_rank, ranks_fail_together, require_other_nodes
from gcu_zoo.training.interrupts import interruptible
from gcu_zoo.training.loggers import MetricsCSV, log_picture, wandb_run
from gcu_zoo.training.messages import DIVERGENCE_ADVICE, describe_scores, describe_start, resume_hint
from gcu_zoo.training.preflight import checked_plan, warn_of_gradients
from gcu_zoo.training.results import run_result, score_last_epoch, scored_split, write_confusion
from gcu_zoo.training.roll_call import starting_together
from gcu_zoo.training.run_plan import RunPlan
from gcu_zoo.training.run_warnings import RunWarnings
from gcu_zoo.training.trainer import LOST_DEFAULT


def fit(config: Config | Sequence[Config], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Train a model, as `gcu-zoo fit` does.

    Args:
        config: A shipped config's name, a file or a mapping; or a list of those, where later ones win.
        overrides: Values by dotted key, such as `{"model.lr": 0.01}`. Like flags, they beat `config`.

    Returns:
        The content of `result.json`, whose `status` is "finished" or "diverged".

    Raises:
        InputError: For a config or data that can't be used. Nothing on disk has changed then.
    """
    configs = [config] if isinstance(config, str | os.PathLike | Mapping) else config
    return fit_described(describe_fit(as_flags(overrides or {}), configs))


@cpu_by_default()
def describe_fit(flags: Sequence[str], configs: Sequence[Config] = ()) -> RunDescription:
    """Where one rank can't read its config, the others hear of it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", rf"\s*{LOST_DEFAULT}")  # `build_trainer` restores it.
            return describe_run("fit", flags, [*map(config_layer, configs)])
    except Exception:
        with starting_together():
            raise


def fit_described(run: RunDescription) -> dict[str, Any]:
    """Returns the result on every rank. That of a `fast_dev_run` is empty."""
    heard = RunWarnings([run.config["data"]["root"], run.config["run_dir"]])
    with cpu_by_default(), heard.listening(), quiet_lightning():
        return _fit(run, heard)


def _fit(run: RunDescription, heard: RunWarnings) -> dict[str, Any]:
    keep_freed_memory()
    with starting_together() as facts, explained_failures():
        built = assemble(run)
        plan, trainer = checked_plan(run, built), built.trainer
        require_other_nodes(trainer)
        facts.update(_same_on_every_rank(run, plan))
    if trainer.fast_dev_run:
        with explained_failures():
            trainer.fit(built.model, datamodule=built.data)
        return {}
    hint = partial(resume_hint, plan.folder)
    with interruptible(trainer, hint), ranks_fail_together(trainer), built.code.running():
        result = plan.result or _run(run, built, plan, heard)
    if trainer.is_global_zero:
        _conclude(plan, result, run.config["publish_to"])
    elif result["status"] != FINISHED and is_child_rank(trainer):
        # Otherwise Lightning's launcher would kill rank 0 before it has written the result.
        raise SystemExit(0)
    return result


def _same_on_every_rank(run: RunDescription, plan: RunPlan) -> dict[str, Any]:
    return {
        **plan.record["setting"],
        "seed_everything": run.seed,
        "the checkpoint's epoch": run.checkpoint.about["epoch"] if run.checkpoint else None,
        "the run's status": (plan.result or {}).get("status"),
    }


def _run(run: RunDescription, built: Assembly, plan: RunPlan, heard: RunWarnings) -> dict[str, Any]:
    """Rank 0 alone writes, so there is one run folder and one W&B run."""
    trainer, folder = built.trainer, plan.folder
    metrics, timer, kept = MetricsCSV(folder, lambda: trainer.current_epoch), StepTimer(), KeptWeights()
    trainer.loggers = [metrics, *trainer.loggers]
    with ExitStack() as held, explained_failures():
        with starting_together():
            if trainer.is_global_zero:
                _claim_folder(run, built, plan, held)
        opening = OnceAccepted(partial(_open_run, run, built, plan, held))
        trainer.callbacks.insert(0, opening)  # It must come before any callback that logs.
        saving = EpochCheckpoint(plan, run.config, metrics, timer, kept)
        mistakes = Mistakes()
        trainer.callbacks += [EpochSeeds(run.seed), heard, mistakes, timer, kept, saving]
        if run.config["trainer"]["enable_progress_bar"] is None and not trainer.progress_bar_callback:
            trainer.callbacks.append(EpochLines(metrics))
        finished = _train_and_score(run, built, plan, opening, kept)
        if finished and (sheet := mistakes.sheet(trainer, built.data, scored_split(built))):
            log_picture(trainer, "plots/mistakes", sheet, folder.path / MISTAKES_PICTURE)
        result = run_result(built, plan.record, finished, timer.collect()) | {"warnings": heard.messages}
        if trainer.is_global_zero:
            metrics.write()
            if finished:
                write_confusion(built, folder)
            for logger in trainer.loggers:
                logger.log_hyperparams({"status": result["status"]})
            write_json(folder.result_file, result)
    return result


def _claim_folder(run: RunDescription, built: Assembly, plan: RunPlan, held: ExitStack) -> None:
    if run.config["publish_to"]:
        zoo.check_destination(run.config["publish_to"])
    built.data.setup("fit")
    held.enter_context(plan.folder.claimed())
    if plan.is_new and plan.folder.is_taken():
        raise InputError(
            f"{plan.folder.path} already holds a run. Add --resume true, or choose another run_dir."
        )
    print(describe_start(run, built, plan), flush=True)
    if not run.checkpoint:
        warn_of_gradients(built.model, built.data)


def _open_run(run: RunDescription, built: Assembly, plan: RunPlan, held: ExitStack) -> None:
    with starting_together():  # W&B may refuse.
        if built.trainer.is_global_zero:
            _write_first_files(run, built, plan, held)


def _write_first_files(run: RunDescription, built: Assembly, plan: RunPlan, held: ExitStack) -> None:
    """The first writes to the folder and to W&B."""
    folder, trainer, given = plan.folder, built.trainer, run.config["trainer"]
    # A shorter run, which this one extends, may have left its result.
    folder.result_file.unlink(missing_ok=True)
    write_json(folder.record_file, plan.record)
    if plan.is_new and run.checkpoint and given["enable_checkpointing"] is not False:
        # A branch that is stopped in its first epoch resumes from this.
        start = run.checkpoint.as_start_of(plan.record, run.config)
        trainer.strategy.checkpoint_io.save_checkpoint(start, folder.checkpoint_file)
    folder.write_config(run.config)
    if given["logger"] in (None, True):
        held.enter_context(wandb_run(trainer, folder, plan.record["id"]))
    for logger in trainer.loggers:
        logger.log_hyperparams({**plan.record["setting"], "seed_everything": run.seed})


def _train_and_score(
    run: RunDescription, built: Assembly, plan: RunPlan, opening: OnceAccepted, kept: KeptWeights
) -> bool:
    """Returns whether the run finished. If not, it diverged."""
    trainer, model = built.trainer, built.model
    averaging = averaging_of(trainer)
    if support := averaging and AveragingSupport(averaging):
        trainer.callbacks.append(support)
    try:
        start = run.checkpoint.path if run.checkpoint else None
        trainer.fit(model, datamodule=built.data, ckpt_path=start, weights_only=True)
        opening.call()  # This is needed where every epoch was trained already, and only the scoring is left.
        if support:
            support.finish(trainer, model, built.data, run.seed)
        file = plan.folder.checkpoint_file
        saves = run.config["trainer"]["enable_checkpointing"] is not False and file.exists()
        kept.settle(trainer, model, file if saves else None)
        score_last_epoch(built)
        if model.last_epoch < model.hparams["freeze_epochs"]:
            warnings.warn("only the head trained: the run stopped within model.freeze_epochs.", stacklevel=1)
    except Diverged as error:
        if trainer.is_global_zero:
            print(f"\nerror: training diverged: {error} in epoch {model.last_epoch}.", file=sys.stderr)
        return False
    return True


def _conclude(plan: RunPlan, result: dict[str, Any], destination: str | None) -> None:
    finished = result["status"] == FINISHED
    if plan.result:
        unpublished = " If it isn't published yet, use `gcu-zoo publish`." if finished and destination else ""
        print(f"This run had already ended.{unpublished}")
    print(describe_scores(result["split"], result) if finished else f"The run diverged. {DIVERGENCE_ADVICE}")
    print(f"Files: {plan.folder.path.resolve()}", flush=True)
    if finished and destination and not plan.result:
        print(f"Published: {zoo.publish(plan.folder.path, destination)}")
