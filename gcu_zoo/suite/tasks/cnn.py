"""A plain CNN, with no normalisation, classifies scikit-learn's digits, shifted and with noise."""

from functools import cache
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import gcu_zoo

COMPARE = {"metric": "accuracy", "select": "val_accuracy", "tune": {"lr": (2e-3, 5e-2), "scale": (0.2, 6)}}
STEPS, BATCH = 400, 32


@cache
def digits() -> list[tuple[Tensor, Tensor]]:
    """For training, validation and the test. Each digit comes four times, shifted and with noise."""
    data, generator = load_digits(), torch.Generator().manual_seed(0)
    images, labels = torch.tensor(data.images, dtype=torch.float32) / 8, torch.tensor(data.target)
    parts = []
    for part in torch.randperm(len(images), generator=generator).tensor_split([1097, 1447]):
        rows = part.repeat(4)
        canvas = 0.4 * torch.randn(len(rows), 1, 12, 12, generator=generator)
        for index, (top, left) in enumerate(torch.randint(5, (len(rows), 2), generator=generator).tolist()):
            canvas[index, 0, top : top + 8, left : left + 8] += images[rows[index]]
        parts.append((canvas, labels[rows]))
    return parts


def train(trial: Any) -> dict[str, Tensor]:
    (images, labels), validation, test = digits()
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, stride=2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=images[:64], norm_scale=1)
    gcu_zoo.calibrate_init(model, images[:64], scale=trial.params["scale"])
    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in torch.randint(len(images), (STEPS, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        scores = [100 * (model.eval()(x).argmax(1) == y).float().mean() for x, y in (test, validation)]
    return {"accuracy": scores[0], "val_accuracy": scores[1]}
