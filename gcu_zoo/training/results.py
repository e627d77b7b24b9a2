"""`result.json` and the confusion matrix."""

import platform
from importlib.metadata import version
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from gcu_zoo.files import write_csv, write_figure
from gcu_zoo.hardware import describe_device
from gcu_zoo.training.cli import ZooCLI
from gcu_zoo.training.loggers import log_picture_file
from gcu_zoo.training.run_folder import RunFolder

MAX_NAMED_CLASSES = 40
_FIGURES = "accuracy", "top5_accuracy", "balanced_accuracy", "loss", "samples", "chance_accuracy"


def scored_split(cli: ZooCLI) -> str:
    data = cli.datamodule
    return "test" if data.val_is_test or (data.has_test and cli.trainer.limit_test_batches) else "val"


def run_result(cli: ZooCLI, record: dict[str, Any], status: str, train_seconds: float) -> dict[str, Any]:
    setting, data, trainer = record["setting"], cli.datamodule, cli.trainer
    scores = cli.model.scores if status == "finished" else {}
    split = scored_split(cli)
    return {
        "status": status,
        **{key: setting[f"model.{key}"] for key in ("arch", "conv_activation", "dense_activation", "lr")},
        "dataset": data.dataset,
        "seed": record["seed"],
        "epochs": cli.model.last_epoch + 1,
        "parameters": sum(parameter.numel() for parameter in cli.model.network.parameters()),
        "split": split,
        **{name: getattr(scores.get(split), name, None) for name in _FIGURES},
        "val_is_test": data.val_is_test,
        **{
            f"val_{n}": getattr(scores.get("val"), n, None) for n in ("accuracy", "balanced_accuracy", "loss")
        },
        "train_samples": sum(data.class_counts),
        "train_seconds": round(train_seconds, 3),
        "setting": setting,
        "hardware": describe_device(trainer.strategy.root_device),
        "processes": trainer.world_size,
        "precision": trainer.precision,
        "versions": {
            "python": platform.python_version(),
            **{package: version(package) for package in ("gcu-zoo", "torch", "lightning", "timm")},
        },
    }


def write_confusion(cli: ZooCLI, folder: RunFolder) -> None:
    split, classes = scored_split(cli), cli.datamodule.classes
    counts = getattr(cli.model.scores.get(split), "confusion", None)
    if counts is None:
        return
    rows = ([name, *row] for name, row in zip(classes, counts.tolist(), strict=True))
    write_csv(folder.path / "confusion_matrix.csv", [["true \\ predicted", *classes], *rows])
    picture = folder.path / "confusion_matrix.png"
    write_figure(picture, _confusion_figure(counts, classes, split))
    log_picture_file(cli.trainer, "plots/confusion_matrix", picture)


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
