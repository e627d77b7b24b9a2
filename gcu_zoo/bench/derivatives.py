"""What an activation costs in a physics-informed step, which differentiates the network three times."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gcu_zoo.activations import create_activation
from gcu_zoo.bench.timing import Measurement, interleave, timed
from gcu_zoo.hardware import keep_freed_memory

# The highest ratio to tanh's step that the project aims to allow, for each activation and type.
TARGETS = {
    ("gcu", "fp32"): 1.15,
    ("gcu", "fp64"): 1.25,
    ("snake", "fp32"): 1.5,
    ("dsu", "fp32"): 2.5,
    ("sin", "fp32"): None,
    ("learnable_gcu", "fp32"): None,
}
DTYPES = {"fp32": torch.float32, "fp64": torch.float64}


def measure_pinn(quick: bool) -> Measurement:
    width, count, rounds = (8, 20, 2) if quick else (96, 1500, 30)
    result = Measurement(
        f"an MLP {width} wide and 3 deep, a Laplacian at {count:,} points, Adam; {rounds} rounds of 3 steps"
    )
    keep_freed_memory()
    cpu, contenders = torch.device("cpu"), [*TARGETS, *(("tanh", kind) for kind in DTYPES)]
    steps = {f"{name} {kind}": _step(name, DTYPES[kind], width, count) for name, kind in contenders}
    result.seconds = interleave({name: timed(step, 3, cpu) for name, step in steps.items()}, rounds)
    for (name, kind), target in TARGETS.items():
        result.compare(f"{name} ÷ tanh, {kind}", f"{name} {kind}", f"tanh {kind}", target)
    return result


def _step(activation: str, dtype: torch.dtype, width: int, count: int) -> Callable[[], None]:
    hidden = [(nn.Linear(inputs, width), create_activation(activation)) for inputs in (2, width, width)]
    network = nn.Sequential(*(layer for pair in hidden for layer in pair), nn.Linear(width, 1)).to(dtype)
    optimizer = torch.optim.Adam(network.parameters(), 1e-4)
    points = torch.empty(count, 2, dtype=dtype).uniform_(-1, 1)

    def step() -> None:
        x = points.detach().requires_grad_()
        u = network(x)
        slopes = _gradient(u, x)
        laplacian = sum(_gradient(slopes[:, axis], x)[:, axis] for axis in range(2))
        optimizer.zero_grad()
        (laplacian + u[:, 0] - points.prod(1)).square().mean().backward()
        optimizer.step()

    return step


def _gradient(values: Tensor, x: Tensor) -> Tensor:
    return torch.autograd.grad(values.sum(), x, create_graph=True)[0]
