"""What a replaced function call, such as `F.relu(x)`, costs beside a replaced module."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from gcu_zoo.bench.kernels import CPU, train_step
from gcu_zoo.bench.timing import Measurement, interleave, timed
from gcu_zoo.replace import replace_activations

_WIDTH = 32


class _MLP(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(3))
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = functional.relu(layer(x))
        return self.head(x)


def measure_calls(quick: bool) -> Measurement:
    rounds = 2 if quick else 60
    result = Measurement(f"an MLP {_WIDTH} wide and 3 deep, batch 32, bare SGD; {rounds} rounds of 30 steps")
    x, labels, turns = torch.randn(32, _WIDTH), torch.randint(10, (32,)), {}
    # Where only some of the calls are replaced, hooks on the layers have to tell them apart.
    for which, sites in ("all", None), ("two of three", ":2"):
        hidden = (layer for _ in range(3) for layer in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU()))
        for kind, network in ("calls", _MLP()), ("modules", nn.Sequential(*hidden, nn.Linear(_WIDTH, 10))):
            replace_activations(network, "gcu", sites=sites, example_inputs=x)
            step = partial(train_step, network, torch.optim.SGD(network.parameters(), 0), x, labels)
            turns[f"{kind}, {which}"] = timed(step, 30, CPU)
    result.seconds = interleave(turns, rounds)
    for which in "all", "two of three":
        result.compare(f"calls ÷ modules, {which} replaced", f"calls, {which}", f"modules, {which}", 1.3)
    return result
