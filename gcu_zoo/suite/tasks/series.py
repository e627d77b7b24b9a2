"""A periodic series: an MLP sees five noisy periods, and must continue them for two more."""

from typing import Any

import torch
from torch import Tensor, nn

import gcu_zoo

COMPARE = {
    "metric": "rmse",
    "select": "val_rmse",
    "tune": {"lr": (3e-3, 5e-1), "first_scale": (1, 40)},
}
WIDTH, STEPS = 64, 1000
PAST, FUTURE = torch.linspace(-1, 1, 200)[:, None], torch.linspace(1, 1.8, 81)[1:, None]


def series(times: Tensor) -> Tensor:
    phase = 5 * torch.pi * times
    return phase.sin() + 0.4 * (2 * phase + 1).sin()


def train(trial: Any) -> dict[str, Tensor]:
    seen = series(PAST) + 0.1 * torch.randn(PAST.shape)
    model = nn.Sequential(nn.Linear(1, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=PAST)
    gcu_zoo.calibrate_init(model, PAST, first_scale=trial.params["first_scale"])
    optimizer = torch.optim.Adam(model.parameters(), trial.params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        # The penalty favours few units. With many, any activation fits the past and says nothing beyond it.
        penalty = 1e-2 * model.get_parameter("2.weight").abs().sum()
        (nn.functional.mse_loss(model(PAST), seen) + penalty).backward()
        optimizer.step()
        schedule.step()

    predicted = model.eval()(torch.cat([PAST, FUTURE])).detach()
    torch.save(predicted, trial.folder / "picture.pt")
    # The next period is for validation, and the one after it is the test.
    validation, test = (predicted[len(PAST) :] - series(FUTURE)).square().view(2, -1).mean(1).sqrt()
    return {"rmse": test, "val_rmse": validation}


def draw(axes: Any, picture: Tensor) -> None:
    """The true series in grey, and the network's. The shaded part was not trained on."""
    times = torch.cat([PAST, FUTURE])
    axes.axvspan(1, 1.8, color="#eeeeee")
    axes.plot(times, series(times), color="grey", linewidth=1)
    axes.plot(times, picture)
    axes.set(ylim=(-2.5, 2.5), xticks=[], yticks=[])
