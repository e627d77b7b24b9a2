"""Fit a photo with a coordinate network: which activation is best, when each is tuned alike?

The network maps a pixel's position to its colour. It trains on 70% of the pixels. Its rate and the scales of
its start are chosen on another 15%, and the verdict goes by the PSNR on the last 15%.
"""

import argparse

import torch
from sklearn.datasets import load_sample_image
from torch import nn

import gcu_zoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/photo")
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--tries", type=int, default=32)
parser.add_argument("--max_seeds", type=int, default=30)
parser.add_argument("--jobs", type=int, default=1)


def pixels(size=64):
    """The positions and colours of the training, validation and test pixels."""
    photo = torch.tensor(load_sample_image("china.jpg")[:, :427]).permute(2, 0, 1) / 255
    colours = nn.functional.adaptive_avg_pool2d(photo, size).flatten(1).T
    positions = torch.cartesian_prod(*[torch.linspace(-1, 1, size)] * 2)
    order = torch.randperm(size**2, generator=torch.Generator().manual_seed(0))
    parts = order.tensor_split([int(0.7 * size**2), int(0.85 * size**2)])
    return [(positions[part], colours[part]) for part in parts]


def network(activation, width=64):
    layers = []
    for inputs in 2, width, width:
        layers += [nn.Linear(inputs, width), gcu_zoo.create_activation(activation)]
    return nn.Sequential(*layers, nn.Linear(width, 3))


@torch.no_grad()
def psnr(model, positions, colours):
    return -10 * nn.functional.mse_loss(model(positions), colours).log10()


def train(trial):
    (positions, colours), validation, test = pixels()
    model, params = network(trial.activation), trial.params
    # The first layer's scale sets the frequencies that the network starts with.
    gcu_zoo.calibrate_init(model, positions, scale=params["scale"], first_scale=params["first_scale"])
    optimizer = torch.optim.Adam(model.parameters(), params["lr"], fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, params["steps"])
    for step in range(1, params["steps"] + 1):
        batch = torch.randint(len(positions), (512,))
        optimizer.zero_grad()
        nn.functional.mse_loss(model(positions[batch]), colours[batch]).backward()
        optimizer.step()
        schedule.step()
        if step % 20 == 0:
            trial.log(step, {"val_psnr": psnr(model, *validation)})
    return {
        "psnr": psnr(model, *test),
        "val_psnr": psnr(model, *validation),
        "train_psnr": psnr(model, positions, colours),
    }


if __name__ == "__main__":
    args = parser.parse_args()
    report = gcu_zoo.compare(
        train,
        ["relu", "tanh", "sin", "gcu", "monotone_gcu"],
        out=args.out,
        metric="psnr",
        select="val_psnr",
        tune={"lr": (1e-4, 1e-1), "first_scale": (1, 100), "scale": (0.1, 3)},
        tries=args.tries,
        seeds="auto",
        max_seeds=args.max_seeds,
        detect=0.3,
        baseline=["relu", "sin"],
        grid={"steps": args.steps},
        jobs=args.jobs,
    )
    print(f"\n{report}\n\nOne page to share: {report.page}")
