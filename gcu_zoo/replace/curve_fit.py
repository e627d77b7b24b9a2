"""Choose a, b, c and d so that c·f(a·z + b) + d follows another activation, by least squares."""

from collections.abc import Callable

import torch
from torch import Tensor

from gcu_zoo.errors import InputError

# A channel's inputs are described by a weight at each of these points, in standard deviations from its mean.
POINTS = torch.linspace(-12, 12, 145, device="cpu")
_SLOPES = torch.logspace(-1.3, 0.3, 41, device="cpu")  # of f's argument, for each standard deviation
_PHASES = torch.linspace(-5, 5, 126, device="cpu")  # f's argument at the mean
# Without a cost on c, a nearly straight target gets a huge c on a flat stretch of f, with a d to cancel it.
_RIDGE = 1e-4
_CHANNELS_AT_ONCE = 128


def normal_weights(spread: float = 1.0) -> Tensor:
    return torch.softmax(-((POINTS / spread) ** 2) / 2, 0)


class CurveGrid:
    """f at every slope and phase of a grid. Searching it needs no gradient, and finds the best half-wave."""

    def __init__(self, f: Callable[[Tensor], Tensor]) -> None:
        slopes, phases = torch.cartesian_prod(torch.cat([_SLOPES, -_SLOPES]), _PHASES).unbind(1)
        curves = f(slopes[:, None] * POINTS + phases[:, None]).double()
        if not (finite := curves.isfinite().all(1)).any():
            raise InputError("the new activation can't be matched, because its values aren't finite.")
        self._slopes, self._phases, self._curves = slopes[finite], phases[finite], curves[finite].T
        self._squares = self._curves.square()

    def fit(self, mean: Tensor, std: Tensor, weights: Tensor, targets: Tensor) -> Tensor:
        """The rows a, b, c and d, with a column for each channel.

        `weights` and `targets` have a row for each channel, and a column for each of `mean + std * POINTS`.
        """
        weights = weights.double() / weights.sum(1, keepdim=True)
        parts = (table.split(_CHANNELS_AT_ONCE) for table in (weights, targets.double()))
        best, c, d = map(torch.cat, zip(*map(self._best_curves, *parts), strict=True))
        a = self._slopes[best] / std
        return torch.stack([a, self._phases[best] - a * mean, c.float(), d.float()])

    def _best_curves(self, weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel, the curve that explains most of its target, with c and d in closed form."""
        target_mean = (weights * targets).sum(1, keepdim=True)
        curve_mean = weights @ self._curves
        variance = (weights @ self._squares - curve_mean.square()).clamp_(min=0)
        covariance = (weights * (targets - target_mean)) @ self._curves
        c = covariance / (variance + _RIDGE * (1 + curve_mean.square()))
        best = (c * covariance).argmax(1, keepdim=True)
        c = c.gather(1, best)
        return best[:, 0], c[:, 0], (target_mean - c * curve_mean.gather(1, best))[:, 0]
