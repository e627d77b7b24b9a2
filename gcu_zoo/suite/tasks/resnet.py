"""A small ResNet, with batch norm, classifies scikit-learn's digits, shifted and with noise."""

from functools import cache
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import gcu_zoo

COMPARE = {"metric": "accuracy", "select": "val_accuracy", "tune": {"lr": (5e-3, 2e-1), "scale": (0.15, 4)}}
WIDTH, STEPS, BATCH = 16, 250, 32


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


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.branch = nn.Sequential(*normed_convolution(WIDTH), nn.ReLU(), *normed_convolution(WIDTH))
        self.activation = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(x + self.branch(x))


def normed_convolution(inputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, WIDTH, 3, stride, padding=1, bias=False), nn.BatchNorm2d(WIDTH)]


def train(trial: Any) -> dict[str, Tensor]:
    (images, labels), validation, test = digits()
    model = nn.Sequential(
        *(*normed_convolution(1, stride=2), nn.ReLU(), Block(), Block()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 10)),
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
