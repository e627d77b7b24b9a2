"""Solve a Helmholtz equation with a physics-informed network: tanh, sine or GCU, each tuned alike?

The equation is ∇²u + u = f on [−1, 1]², with u = 0 on the boundary. The network sees only f. Its settings are
chosen by what is left of the equation on new points, and the verdict goes by its error against the solution.
"""

import argparse

import torch
from torch import nn

import gcu_zoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/pinn")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--tries", type=int, default=16)
parser.add_argument("--seeds", type=int, default=8)
parser.add_argument("--jobs", type=int, default=1)


def solution(points):
    return (torch.pi * points[:, 0]).sin() * (4 * torch.pi * points[:, 1]).sin()


def gradient(values, points):
    return torch.autograd.grad(values.sum(), points, create_graph=True)[0]


def train(trial):
    params, grid = trial.params, torch.cartesian_prod(*[torch.linspace(-1, 1, 64)] * 2)
    first, second = (gcu_zoo.create_activation(trial.activation) for _ in range(2))
    model = nn.Sequential(nn.Linear(2, 48), first, nn.Linear(48, 48), second, nn.Linear(48, 1))
    gcu_zoo.calibrate_init(model, grid, scale=params["scale"], first_scale=params["first_scale"])

    def u(points):  # The two factors make it 0 on the boundary.
        return model(points)[:, 0] * (1 - points[:, 0] ** 2) * (1 - points[:, 1] ** 2)

    def residual(count):
        points = (2 * torch.rand(count, 2) - 1).requires_grad_()
        slopes = gradient(values := u(points), points)
        laplacian = sum(gradient(slopes[:, axis], points)[:, axis] for axis in (0, 1))
        return nn.functional.mse_loss(laplacian + values, (1 - 17 * torch.pi**2) * solution(points.detach()))

    optimizer = torch.optim.Adam(model.parameters(), params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, params["steps"])
    for _ in range(params["steps"]):
        optimizer.zero_grad()
        residual(192).backward()
        optimizer.step()
        schedule.step()
    return {"rel_l2": (u(grid) - solution(grid)).norm() / solution(grid).norm(), "val_loss": residual(4000)}


if __name__ == "__main__":
    args = parser.parse_args()
    report = gcu_zoo.compare(
        train,
        ["tanh", "sin", "gcu"],
        out=args.out,
        metric="rel_l2",
        select="val_loss",
        tune={"lr": (2e-3, 2e-1), "first_scale": (0.5, 15), "scale": (0.1, 3)},
        tries=args.tries,
        seeds=args.seeds,
        baseline=["tanh", "sin"],
        grid={"steps": args.steps},
        jobs=args.jobs,
    )
    print(f"\n{report}\n\nOne page to share: {report.page}")
