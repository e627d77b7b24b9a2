"""Burgers' equation, ∂u/∂t + u·∂u/∂x = ν·∂²u/∂x²: an MLP learns from it how a sine wave steepens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import gcu_zoo

COMPARE = {
    "metric": "rel_l2",
    "select": "val_rel_l2",
    "tune": {"lr": (5e-3, 2e-1), "first_scale": (0.5, 10), "scale": (0.2, 3)},
}
VISCOSITY, WIDTH, STEPS, BATCH, SIDE = 0.05, 32, 600, 128, 40


def solution(points: Tensor) -> Tensor:
    """By the Cole–Hopf transform, whose two integrals are taken by Gauss–Hermite quadrature."""
    nodes, weights = map(torch.tensor, np.polynomial.hermite.hermgauss(80))
    angles = torch.pi * (points[:, :1] - (4 * VISCOSITY * points[:, 1:]).sqrt() * nodes)
    heat = weights * (-angles.cos() / (2 * torch.pi * VISCOSITY)).exp()
    return (-(angles.sin() * heat).sum(1) / heat.sum(1)).float()


def random_points(count: int) -> Tensor:
    """x from −1 to 1, and t from 0 to 1."""
    return torch.rand(count, 2) * torch.tensor([2.0, 1.0]) - torch.tensor([1.0, 0.0])


def gradient(values: Tensor, points: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def train(trial: Any) -> dict[str, Tensor]:
    grid, params = torch.cartesian_prod(torch.linspace(-1, 1, SIDE), torch.linspace(0, 1, SIDE)), trial.params
    model = nn.Sequential(
        nn.Linear(2, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)
    )
    gcu_zoo.replace_activations(model, trial.activation, example_inputs=grid)
    gcu_zoo.calibrate_init(model, grid, scale=params["scale"], first_scale=params["first_scale"])

    def u(points: Tensor) -> Tensor:
        """It is −sin πx at the start, and 0 at both ends."""
        x, t = points.unbind(1)
        return t * (1 - x.square()) * model(points)[:, 0] - (torch.pi * x).sin()

    optimizer = torch.optim.Adam(model.parameters(), params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        points = random_points(BATCH).requires_grad_()
        by_x, by_t = gradient(values := u(points), points).unbind(1)
        optimizer.zero_grad()
        (by_t + values * by_x - VISCOSITY * gradient(by_x, points)[:, 0]).square().mean().backward()
        optimizer.step()
        schedule.step()

    model.eval()
    others = random_points(1000)
    test, validation = (
        (u(x).detach() - solution(x)) / solution(x).square().mean().sqrt() for x in (grid, others)
    )
    torch.save(test.view(SIDE, SIDE), trial.folder / "picture.pt")
    return {"rel_l2": test.square().mean().sqrt(), "val_rel_l2": validation.square().mean().sqrt()}


def draw(axes: Any, picture: Tensor) -> None:
    """The error, with time running to the right, from 0.001 (dark) to 1 (bright) of the solution's RMS."""
    axes.imshow(picture.abs().clamp(1e-3, 1).log10().numpy(), vmin=-3, vmax=0, cmap="magma")
    axes.set_axis_off()
