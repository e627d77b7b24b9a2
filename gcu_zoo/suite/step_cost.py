"""What each activation costs in a training step, on this machine."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch
from torch import nn

from gcu_zoo.bench.timing import interleave, timed
from gcu_zoo.replace import replace_activations

CAPTION = "Cost is the time of a training step over ReLU's, in an MLP 128 wide and 3 deep, on this machine."


def training_step(activation: Any) -> Callable[[], None]:
    inputs, targets = torch.randn(256, 128), torch.randn(256, 1)
    hidden = [layer for _ in range(3) for layer in (nn.Linear(128, 128), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(128, 1))
    replace_activations(model, activation, example_inputs=inputs)
    # At a rate of 0 the weights stay ordinary numbers, on which the time depends.
    optimizer = torch.optim.Adam(model.parameters(), 0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()

    return step


def step_costs(activations: Mapping[str, Any]) -> dict[str, float]:
    steps = {label: training_step(choice) for label, choice in {"relu": nn.ReLU, **activations}.items()}
    seconds = interleave({label: timed(step, 4, torch.device("cpu")) for label, step in steps.items()}, 15)
    return {
        label: median(ours / relus for ours, relus in zip(seconds[label], seconds["relu"], strict=True))
        for label in activations
    }
