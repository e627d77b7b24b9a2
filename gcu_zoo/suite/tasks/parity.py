"""Few neurons: eight hidden units must tell the parity of a string's first 2, 4, ... and 16 bits."""

from typing import Any

import torch
from torch import Tensor, nn

import gcu_zoo

COMPARE = {"metric": "accuracy", "select": "val_accuracy", "tune": {"lr": (1e-2, 1), "scale": (0.1, 4)}}
BITS, WIDTH, STEPS, BATCH = 16, 8, 1500, 128


def train(trial: Any) -> dict[str, Tensor]:
    # No string comes twice, so those held out are unseen.
    bits = (torch.randperm(2**BITS)[:8000, None] >> torch.arange(BITS) & 1).float()
    inputs, parities = 2 * bits - 1, bits.cumsum(1)[:, 1::2] % 2
    training, validation, test = torch.arange(8000).split([4000, 2000, 2000])
    model = nn.Sequential(nn.Linear(BITS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 8))
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=inputs)
    gcu_zoo.calibrate_init(model, inputs[training], scale=trial.params["scale"])
    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in training[torch.randint(len(training), (STEPS, BATCH))]:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(inputs[batch]), parities[batch]).backward()
        optimizer.step()
        schedule.step()

    right = 100.0 * (model.eval()(inputs) * (2 * parities - 1) > 0)
    return {"accuracy": right[test].mean(), "val_accuracy": right[validation].mean()}
