"""What each site's activation is given, and what it makes of it: why a network learns, or doesn't."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.activations.monotone import Monotone, turning_points
from gcu_zoo.replace.adapters import unwrapped
from gcu_zoo.replace.matching import watched_copy
from gcu_zoo.replace.trace import Call, trace

FLAT_SLOPE = 0.01  # Under this, a slope counts as nearly zero. Leaky ReLU's is just enough.


class Signal:
    """Counts over the inputs of one site. A unit is a channel, or one neuron of a dense layer."""

    def __init__(self, activation: nn.Module, axis: int = -1) -> None:
        self.activation, self.axis = activation, axis
        self._count = 0
        self._sums = torch.zeros(3, dtype=torch.float64, device="cpu")
        self._is_alive: Tensor | None = None

    def add(self, x: Tensor) -> None:
        is_flat = _slope(self.activation, x).abs() < FLAT_SLOPE
        is_alive = ~is_flat.movedim(self.axis, 0).reshape(x.shape[self.axis], -1).all(1)
        self._is_alive = is_alive if self._is_alive is None else self._is_alive | is_alive
        curve, z = curve_and_argument(self.activation, x)
        low, high = turning_points(curve.activation if isinstance(curve, Monotone) else curve, z, self.axis)
        sums = is_flat.sum(), ((z < low) | (z > high)).sum(), x.float().square().sum()
        self._sums += torch.stack([part.cpu().double() for part in sums])
        self._count += x.numel()

    def figures(self) -> dict[str, float]:
        """The shares of dead units, of inputs with a flat slope and beyond a turning point, and their RMS."""
        assert self._is_alive is not None
        flat, beyond, square = (self._sums / self._count).tolist()
        dead = (~self._is_alive).float().mean().item()
        return {"dead": dead, "flat": flat, "beyond_turn": beyond, "rms": square**0.5}


def curve_and_argument(activation: nn.Module, x: Tensor) -> tuple[nn.Module, Tensor]:
    """f and z, where a site computes f(z), or c·f(z) + d if it is matched."""
    if not isinstance(activation, Matched):
        return activation, x
    a, b = activation.matched_constants[:2]
    return activation.activation, (x.movedim(activation.axis, -1) * a + b).movedim(-1, activation.axis)


def with_signals(
    model: nn.Module, example_inputs: Any, also: Callable[[str, nn.Module, Tensor], None] | None = None
) -> tuple[nn.Module, dict[str, Signal]]:
    """A copy of a model in eval mode, and by each site's name a Signal of all that the copy is then run on.

    `also` is shown each site's name, activation and input.
    """
    calls = trace(model, example_inputs)
    sites = [call for call in calls if call.kind and call.reachable]
    signals: dict[str, Signal] = {}

    def watch(call: Call, x: Tensor, y: Tensor) -> None:
        activation = unwrapped(call.activation(model))
        signals.setdefault(call.name, Signal(activation, call.axis)).add(x)
        if also:
            also(call.name, activation, x)

    return watched_copy(model, calls, sites, watch).eval(), signals


def _slope(activation: nn.Module, x: Tensor) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        x = x.detach().clone().requires_grad_()
        y = activation.forward(x.clone())  # It may work in place.
        return torch.autograd.grad(y.sum(), x)[0] if y.requires_grad else torch.zeros_like(x)
