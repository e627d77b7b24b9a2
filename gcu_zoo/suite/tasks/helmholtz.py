"""The Helmholtz equation, ∇²u + u = f on a square: an MLP learns u from the equation alone."""

from typing import Any

import torch
from torch import Tensor, nn

import gcu_zoo

COMPARE = {
    "metric": "rel_l2",
    "select": "val_rel_l2",
    "tune": {"lr": (5e-3, 2e-1), "first_scale": (0.5, 10), "scale": (0.2, 3)},
}
WIDTH, STEPS, BATCH, SIDE = 32, 500, 128, 40


def solution(points: Tensor) -> Tensor:
    return (torch.pi * points[:, 0]).sin() * (3 * torch.pi * points[:, 1]).sin()


def gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def train(trial: Any) -> dict[str, Tensor]:
    grid, params = torch.cartesian_prod(*[torch.linspace(-1, 1, SIDE)] * 2), trial.params
    model = nn.Sequential(
        nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)
    )
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=grid)
    gcu_zoo.calibrate_init(model, grid, scale=params["scale"], first_scale=params["first_scale"])

    def u(points: Tensor) -> Tensor:
        """The factors make it 0 on the boundary."""
        across, down = (1 - points.square()).unbind(1)
        return model(points)[:, 0] * across * down

    optimizer = torch.optim.Adam(model.parameters(), params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        points = (2 * torch.rand(BATCH, 2) - 1).requires_grad_()
        slopes = gradient(values := u(points), points)
        laplacian = sum(gradient(slopes[:, axis], points)[:, axis] for axis in (0, 1))
        source = (1 - 10 * torch.pi**2) * solution(points.detach())
        optimizer.zero_grad()
        nn.functional.mse_loss(laplacian + values, source).backward()
        optimizer.step()
        schedule.step()

    model.eval()
    others = 2 * torch.rand(1000, 2) - 1
    test, validation = (
        (u(x).detach() - solution(x)) / solution(x).square().mean().sqrt() for x in (grid, others)
    )
    torch.save(test.view(SIDE, SIDE), trial.folder / "picture.pt")
    return {"rel_l2": test.square().mean().sqrt(), "val_rel_l2": validation.square().mean().sqrt()}


def draw(axes: Any, picture: Tensor) -> None:
    """The error over the square, as a share of the solution's RMS, from 0.001 (dark) to 1 (bright)."""
    axes.imshow(picture.abs().clamp(1e-3, 1).log10().T.numpy(), vmin=-3, vmax=0, cmap="magma")
    axes.set_axis_off()
