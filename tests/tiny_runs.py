"""A run that takes a fraction of a second an epoch, and ways to read what it left."""

import csv
import json

import torch

TINY = [
    *("--config", "quickstart", "--model.arch_args.width=0.25", "--data.image_size=12"),
    *("--data.batch_size=64", "--trainer.max_epochs=2", "--trainer.precision=32"),
    *("--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"),
]


def result_of(run):
    return json.loads((run / "result.json").read_text())


def rows_of(run):
    with (run / "metrics.csv").open(newline="") as file:
        return [{key: float(cell) for key, cell in row.items() if cell} for row in csv.DictReader(file)]


def column_of(run, name):
    return [row[name] for row in rows_of(run) if name in row]


def checkpoint_of(run):
    return torch.load(run / "checkpoints" / "last.ckpt", weights_only=True)


def same_weights(run, other):
    first, second = (checkpoint_of(folder)["state_dict"] for folder in (run, other))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def files_of(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def printed(outcome, metric):
    return next(float(line.split()[1]) for line in outcome.out.splitlines() if line.startswith(f"{metric} "))
