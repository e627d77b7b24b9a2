"""Scoring a model: at the end of `fit`, and for `gcu-zoo validate` and `gcu-zoo test`."""

from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from gcu_zoo.errors import InputError
from gcu_zoo.files import write_csv, write_figure
from gcu_zoo.hardware import cpu_by_default, describe_device, keep_freed_memory
from gcu_zoo.runs.folder import CONFUSION_PICTURE, CONFUSION_TABLE, RunFolder
from gcu_zoo.runs.result import make_result
from gcu_zoo.tables import text_table
from gcu_zoo.training.assembly import Assembly, assemble, explained_failures, quiet_lightning
from gcu_zoo.training.classifier import Diverged
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.distributed import require_other_nodes
from gcu_zoo.training.loggers import log_picture_file, log_scalars
from gcu_zoo.training.messages import describe_scores
from gcu_zoo.training.roll_call import starting_together

MAX_NAMED_CLASSES = 40


def scored_split(built: Assembly) -> str:
    data = built.data
    return "test" if data.val_is_test or (data.has_test and built.trainer.limit_test_batches) else "val"


def score_last_epoch(built: Assembly) -> None:
    trainer, model, data = built.trainer, built.model, built.data
    logged = set(model.scores)
    loggers, trainer.loggers = trainer.loggers, []  # Lightning would log under the next epoch's number.
    try:
        if "val" not in model.scores and trainer.limit_val_batches:
            trainer.validate(model, datamodule=data, verbose=False)
        if data.val_is_test and "val" in model.scores:
            model.scores["test"] = model.scores["val"]
        elif scored_split(built) == "test":
            trainer.test(model, datamodule=data, verbose=False)
    finally:
        trainer.loggers = loggers
    for split, scores in model.scores.items():
        if split not in logged:
            log_scalars(trainer, scores.as_metrics(split), model.last_epoch)


def run_result(
    built: Assembly, record: dict[str, Any], finished: bool, train_seconds: float
) -> dict[str, Any]:
    trainer, model, data = built.trainer, built.model, built.data
    return make_result(
        record,
        {split: vars(scores) for split, scores in model.scores.items()} if finished else None,
        split=scored_split(built),
        val_is_test=data.val_is_test,
        epochs=model.last_epoch + 1,
        parameters=sum(parameter.numel() for parameter in model.network.parameters()),
        train_samples=sum(data.class_counts),
        train_seconds=train_seconds,
        hardware=describe_device(trainer.strategy.root_device),
        processes=trainer.world_size,
    )


def write_confusion(built: Assembly, folder: RunFolder) -> None:
    split, classes = scored_split(built), built.model.hparams["classes"]
    counts = getattr(built.model.scores.get(split), "confusion", None)
    if counts is None:
        return
    rows = ([name, *row] for name, row in zip(classes, counts.tolist(), strict=True))
    write_csv(folder.path / CONFUSION_TABLE, [["true \\ predicted", *classes], *rows])
    picture = folder.path / CONFUSION_PICTURE
    write_figure(picture, _confusion_figure(counts, classes, split))
    log_picture_file(built.trainer, "plots/confusion_matrix", picture)


def _confusion_figure(counts: Tensor, classes: list[str], split: str) -> Figure:
    figure = Figure(figsize=(7, 6), layout="constrained")
    axes = figure.subplots()
    shares = (counts / counts.sum(1, keepdim=True)).numpy()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class")
    axes.set(xlabel="predicted", ylabel="true", title=f"Confusion matrix, {split} split")
    if len(classes) <= MAX_NAMED_CLASSES:
        names = [name if len(name) <= 24 else f"{name[:23]}…" for name in classes]
        style: dict[str, Any] = {"parse_math": False, "fontsize": "small"}
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", **style)
        axes.set_yticks(range(len(names)), names, **style)
    if len(classes) <= 12:
        for true, predicted in counts.nonzero().tolist():
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            count = str(int(counts[true, predicted]))
            axes.text(predicted, true, count, color=colour, ha="center", va="center", fontsize="small")
    return figure


@cpu_by_default()
@quiet_lightning()
@explained_failures()
def evaluate(run: RunDescription) -> None:
    keep_freed_memory()
    with starting_together():
        built = assemble(run)
        require_other_nodes(built.trainer)
    trainer, model = built.trainer, built.model
    split, score = ("val", trainer.validate) if run.command == "validate" else ("test", trainer.test)
    try:
        score(model, datamodule=built.data, verbose=False)
    except Diverged as error:
        raise InputError(f"this model's outputs aren't finite: {error}.") from error
    if split not in model.scores:
        raise InputError(f"trainer.limit_{split}_batches leaves nothing to score.")
    if trainer.is_global_zero:
        scores = model.scores[split]
        print(text_table((name, f"{value:.6f}") for name, value in scores.as_metrics(split).items()))
        print(describe_scores(split, {**vars(scores), "dataset": built.data.dataset}))
