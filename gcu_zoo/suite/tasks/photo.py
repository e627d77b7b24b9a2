"""A photo: an MLP maps a pixel's position to its colour, and is scored on pixels that it hasn't seen."""

from functools import cache
from typing import Any

import torch
from sklearn.datasets import load_sample_image
from torch import Tensor, nn

import gcu_zoo

COMPARE = {
    "metric": "psnr",
    "select": "val_psnr",
    "tune": {"lr": (1e-3, 1e-1), "first_scale": (0.5, 30), "scale": (0.2, 3)},
}
SIDE, WIDTH, STEPS, BATCH = 48, 48, 1000, 384


@cache
def pixels() -> tuple[Tensor, Tensor, list[Tensor]]:
    """All positions and colours, and which pixels are for training, validation and the test."""
    photo = torch.tensor(load_sample_image("china.jpg")[:, :427]).permute(2, 0, 1) / 255
    colours = nn.functional.adaptive_avg_pool2d(photo, SIDE).flatten(1).T
    order = torch.randperm(SIDE**2, generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([int(0.7 * SIDE**2), int(0.85 * SIDE**2)])
    return torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2), colours, list(parts)


def train(trial: Any) -> dict[str, Tensor]:
    positions, colours, (training, validation, test) = pixels()
    hidden = [layer for inputs in (2, WIDTH, WIDTH) for layer in (nn.Linear(inputs, WIDTH), nn.ReLU())]
    model, params = nn.Sequential(*hidden, nn.Linear(WIDTH, 3)), trial.params
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=positions)
    # The first layer's scale sets the frequencies that the network starts with.
    gcu_zoo.calibrate_init(model, positions, scale=params["scale"], first_scale=params["first_scale"])
    optimizer = torch.optim.Adam(model.parameters(), params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for batch in training[torch.randint(len(training), (STEPS, BATCH))]:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(positions[batch]), colours[batch]).backward()
        optimizer.step()
        schedule.step()

    fitted = model.eval()(positions).detach()
    torch.save(fitted.view(SIDE, SIDE, 3), trial.folder / "picture.pt")
    errors = (fitted - colours).square()
    return {"psnr": -10 * errors[test].mean().log10(), "val_psnr": -10 * errors[validation].mean().log10()}


def draw(axes: Any, picture: Tensor) -> None:
    """The fitted photo."""
    axes.imshow(picture.nan_to_num().clamp(0, 1).numpy())
    axes.set_axis_off()
