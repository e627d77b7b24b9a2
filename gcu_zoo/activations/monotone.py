"""An activation held at its first turning points: the control that shows what oscillation adds."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.sources import Source, build

PREFIX = "monotone_"
# Turning points are sought at these distances from 0: first on a log scale, then closely around each find.
_NEAREST, _FARTHEST, _STEPS = 1e-4, 1e4, 1024


class Monotone(nn.Module):
    """f(clamp(z, low, high)), where f is monotone from low to high, the widest such interval around 0."""

    def __init__(self, name: str, activation: nn.Module) -> None:
        super().__init__()
        self.name, self.activation = name, activation
        # An activation that has tensors may learn or load other turning points, so each call finds them.
        self.interval: tuple[float, float] | None = None
        if _first_tensor(activation) is None:
            low, high = turning_points(activation.eval(), torch.zeros((), dtype=torch.float64, device="cpu"))
            self.interval = float(low), float(high)
        self.train()

    def forward(self, x: Tensor) -> Tensor:
        if self.interval:
            return self.activation(x.clamp(*self.interval))
        low, high = turning_points(self.activation, x)
        return self.activation(x.clamp(low.to(x.dtype), high.to(x.dtype)))

    def extra_repr(self) -> str:
        return "from {:.4g} to {:.4g}".format(*self.interval) if self.interval else ""


@dataclass(frozen=True)
class MonotoneSource:
    """Builds the twins of one registered activation."""

    name: str
    __wrapped__: Source  # Under this name, `inspect.signature` shows what the source asks to know of a site.

    def __call__(self, **arguments: Any) -> Monotone:
        return Monotone(PREFIX + self.name, build(self.name, self.__wrapped__, arguments))


@torch.no_grad()
def turning_points(activation: nn.Module, like: Tensor, axis: int | None = None) -> tuple[Tensor, Tensor]:
    """The ends of the widest interval around 0 on which an activation is monotone. They may be infinite.

    They broadcast against `like`, an input of the activation, so each channel can have its own. `axis` is
    that of the channels, for an activation that must be given all of them, as PReLU must.
    Where the activation turns at 0 itself and both sides are as wide, the rising side is taken.
    """
    own = _first_tensor(activation)
    dtype = torch.promote_types(like.dtype, torch.float32) if own is None else own.dtype
    steps = torch.linspace(0, 1, _STEPS, device=like.device).to(dtype).view(-1, *[1] * max(like.ndim - 1, 0))
    distances = (_NEAREST * (_FARTHEST / _NEAREST) ** steps).masked_fill(steps == 0, 0)
    if own is not None and axis is not None and like.ndim > 1:
        distances = distances.repeat_interleave(like.shape[axis], axis)

    def reach(side: int, slope: int) -> Tensor:
        """How far from 0 the activation keeps a slope of that sign, on that side."""

        def height(distance: Tensor) -> Tensor:
            return side * slope * activation.forward(side * distance)

        def at(grid: Tensor, index: Tensor) -> Tensor:
            return grid.expand(heights.shape).gather(0, index.clamp(0, _STEPS - 1))

        heights = height(distances)
        highest = heights.cummax(0).values
        rounding = 16 * torch.finfo(heights.dtype).eps * (1 + highest.abs())
        has_turned = (heights < highest - rounding).cumsum(0) > 0
        peak = heights.masked_fill(has_turned, -math.inf).argmax(0, keepdim=True)
        around = torch.lerp(at(distances, peak - 1), at(distances, peak + 1), steps)
        found = at(around, height(around).argmax(0, keepdim=True))
        return found.masked_fill(~has_turned[-1:], math.inf)

    def width(ends: Tensor) -> Tensor:
        return ends.clamp(max=_FARTHEST).sum(0)

    rising, falling = (torch.stack([reach(-1, slope), reach(1, slope)]) for slope in (1, -1))
    left, right = rising.where(width(rising) >= 0.999 * width(falling), falling)
    return (-left, right) if like.ndim else (-left[0], right[0])


def _first_tensor(activation: nn.Module) -> Tensor | None:
    tensors = chain(activation.parameters(), activation.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), None)
