"""A real table: an MLP fills in the hidden half of each row of the Wisconsin breast cancer measurements."""

from functools import cache
from typing import Any

import torch
from sklearn.datasets import load_breast_cancer
from torch import Tensor, nn

import gcu_zoo

COMPARE = {"metric": "rmse", "select": "val_rmse", "tune": {"lr": (5e-4, 5e-2), "scale": (0.05, 2)}}
WIDTH, STEPS, BATCH = 96, 800, 64


@cache
def rows() -> list[Tensor]:
    """For training, validation and the test, in units of the training rows' standard deviations."""
    table = torch.tensor(load_breast_cancer().data, dtype=torch.float32)
    parts = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(0))].tensor_split(
        [369, 469]
    )
    return [(part - parts[0].mean(0)) / parts[0].std(0) for part in parts]


def with_gaps(table: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """The network's input, which has the cells that are left and marks the gaps, and the gaps."""
    gaps = torch.rand(table.shape, generator=generator) < 0.5
    return torch.cat([table * ~gaps, gaps.float() - 0.5], 1), gaps


def train(trial: Any) -> dict[str, Tensor]:
    training, validation, test = rows()
    model = nn.Sequential(
        nn.Linear(60, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 30)
    )
    example = with_gaps(training)[0]
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=example)
    gcu_zoo.calibrate_init(model, example, scale=trial.params["scale"])

    def squared_error(table: Tensor, generator: torch.Generator | None = None) -> Tensor:
        inputs, gaps = with_gaps(table, generator)
        return ((model(inputs) - table).square() * gaps).sum() / gaps.sum()

    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.randint(len(training), (STEPS, BATCH)):
        optimizer.zero_grad()
        squared_error(training[batch]).backward()
        optimizer.step()
        schedule.step()

    model.eval()
    # Every trial is scored on the same 20 ways of hiding each row.
    same_gaps = torch.Generator().manual_seed(0)
    errors = [squared_error(part.repeat(20, 1), same_gaps).sqrt() for part in (test, validation)]
    return {"rmse": errors[0], "val_rmse": errors[1]}
