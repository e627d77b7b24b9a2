"""How close a converted network's outputs are to the original's."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.convert.padding import masks_of, without_padding
from gcu_zoo.convert.running import repeatable, run_on
from gcu_zoo.errors import InputError

# ResNet-18 and a small ViT agree with their originals on two photos in three, at errors of 0.3 to 0.55.
MAX_ERROR = 0.5
_CONSTANT = 1e-10  # An output that varies by less than this share of its variance is itself a constant.


@dataclass(frozen=True)
class Closeness:
    """How close an output of the converted network is to the original's. Padding doesn't count.

    Attributes:
        agreement: The share of answers with the same top class. None where an answer is one number.
        error: The mean squared difference, as a share of the variance of the original's output.
        beats_constant: Whether it is closer than the original's mean answer is. Where the channels' means
            lie far apart, even a network that ignores its input has a small error.
    """

    agreement: float | None
    error: float
    beats_constant: bool = True


@torch.no_grad()
def closeness(converted: nn.Module, original: nn.Module, batches: Iterable[Any]) -> list[Closeness]:
    """For each of the network's outputs."""
    tallies: dict[int, _Tally] = defaultdict(_Tally)
    for inputs in batches:
        with repeatable(original):
            theirs = run_on(original, inputs)
        ours, masks = run_on(converted, inputs), masks_of(original, inputs)
        if not all(output.isfinite().all() for output in theirs):
            raise InputError("the original network's output isn't finite, so there is nothing to convert to.")
        if [x.shape for x in ours] != [x.shape for x in theirs] or not all(x.isfinite().all() for x in ours):
            raise InputError(
                "the conversion failed: the converted network's output isn't finite, or has another shape."
                " The model is unchanged. Convert fewer sites, or to an activation that grows more slowly."
            )
        for number, pair in enumerate(zip(ours, theirs, strict=True)):
            tallies[number].add(*(without_padding(output, masks) for output in pair))
    return [tally.closeness() for tally in tallies.values()]


def worst(outputs: list[Closeness]) -> Closeness:
    agreements = (output.agreement for output in outputs if output.agreement is not None)
    error, beats_constant = max(x.error for x in outputs), all(x.beats_constant for x in outputs)
    return Closeness(min(agreements, default=None), error, beats_constant)


def check_max_error(max_error: Any, name: str) -> None:
    if isinstance(max_error, bool) or not isinstance(max_error, int | float) or not max_error > 0:
        raise InputError(f"{name} must be a number above 0, not {max_error!r}.")


def shortfall(reached: Closeness, max_error: float) -> str | None:
    """Why that is too far from the original, if it is. A limit of 1 or more asks for no more than itself."""
    if not math.isfinite(reached.error) or reached.error > max_error:
        return f"its relative error is {reached.error:.3g}, and the limit {max_error:g}"
    if max_error < 1 and not reached.beats_constant:
        return "a constant answer would be closer, which only a limit of 1 or more accepts"
    return None


def require_close(reached: Closeness, max_error: float, name: str) -> None:
    """`name` is what the caller knows the limit by."""
    if reason := shortfall(reached, max_error):
        raise InputError(
            f"the converted network is too far from the original: {reason}. The model is unchanged. Give"
            f" more inputs, convert fewer sites, distil (at a lower rate, if you did), or raise {name}."
        )


class Moments:
    """The mean and variance of each column, over the tables that are added."""

    def __init__(self) -> None:
        self.count = 0
        self._sum = self._squares = torch.zeros(1, dtype=torch.float64, device="cpu")

    def add(self, table: Tensor) -> None:
        centre = table.mean(0)  # torch.var_mean is several times slower along this axis.
        variance, mean = (x.cpu().double() for x in ((table - centre).square_().mean(0), centre))
        self.count += len(table)
        self._sum = self._sum + len(table) * mean
        self._squares = self._squares + len(table) * (variance + mean.square())

    def mean(self) -> Tensor:
        return self._sum / max(self.count, 1)

    def variance(self) -> Tensor:
        return (self._squares / max(self.count, 1) - self.mean().square()).clamp(min=0)

    def scatter(self) -> float:
        """The summed squares of all values' distances from their column's mean."""
        return float(self.variance().sum()) * self.count


class _Tally:
    def __init__(self) -> None:
        self._same = self._answers = 0
        self._error = 0.0
        self._overall = Moments()
        self._by_channel: dict[int, Moments] = defaultdict(Moments)  # The key is the number of channels.

    def add(self, ours: Tensor, theirs: Tensor) -> None:
        if not theirs.numel():
            return
        classes = 1 if ours.ndim > 3 else -1  # Maps have their classes first, and tokens last.
        channels = ours.shape[classes] if ours.ndim > 1 else 1
        ours, theirs = (output.movedim(classes, -1).reshape(-1, channels) for output in (ours, theirs))
        if channels > 1:
            self._same += int((ours.argmax(1) == theirs.argmax(1)).sum())
            self._answers += len(ours)
        self._overall.add(theirs.reshape(-1, 1))
        self._by_channel[channels].add(theirs)
        self._error += float(nn.functional.mse_loss(ours, theirs, reduction="sum"))

    def closeness(self) -> Closeness:
        overall = max(self._overall.scatter(), 1e-30)
        of_constant = sum(moments.scatter() for moments in self._by_channel.values())
        beats_constant = self._error < of_constant or of_constant < _CONSTANT * overall
        agreement = self._same / self._answers if self._answers else None
        return Closeness(agreement, self._error / overall, beats_constant)
