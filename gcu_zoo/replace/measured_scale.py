"""The remedy where a fixed factor can't work: measure each site's input, and scale it down.

That is where no normalisation layer feeds the site, where many are summed, or where training has moved
their scales away from 1.
"""

import math
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.replace.copies import light_copy, placement, private_randomness
from gcu_zoo.replace.gradients import MAX_RATIO, initial_gradients
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.trace import Call, native_size

_MAX_SUMMED_NORMS = 2  # a branch and its shortcut
_TRIGGER = MAX_RATIO / 2  # a margin, because the ratio differs from batch to batch


class MeasuredScale:
    """Made before the replacement, to measure the untouched network, and applied after it."""

    def __init__(
        self, model: nn.Module, targets: dict[Call, float], trained: bool, example_inputs: Any
    ) -> None:
        self._model, self._trained = model, trained
        self._targets = {call: rms for call, rms in targets.items() if rms < 1 and self._feeders(call)}
        self._noise: Tensor | None = None
        size = native_size(model)
        shapes: list[tuple[int, ...]] = [(4, 3, 64, 64), (2, 3, size, size), (4, 3, 32, 32)]
        if example_inputs is not None:
            shapes = [(2, *example_inputs.shape[1:])] if isinstance(example_inputs, Tensor) else []
        for shape in shapes if self._targets else []:
            with suppress(Exception):  # the model takes another size, or none that can be guessed
                noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
                self._untouched, self._noise = _gradient_norm(model, noise), noise
                break

    def apply(self) -> None:
        """Change nothing unless the gradients explode and scaling makes them smaller."""
        if self._noise is None or not self._untouched > 0:
            return
        try:
            before = _gradient_norm(self._model, self._noise)
        except RuntimeError:  # it can't train as it is, which its first training step will say
            return
        if before <= _TRIGGER * self._untouched:
            return
        factors = self._measure_factors(self._noise)
        twin = light_copy(self._model, torch.clone)
        _scale(twin, factors)
        after = _gradient_norm(twin, self._noise)
        if math.isfinite(after) and not before <= after:
            _scale(self._model, factors)
            warnings.warn(
                f"norm_scale auto also scaled down {len(factors)} layers by measurement, because the"
                f" gradients exploded. That took their norm from {before / self._untouched:.2g} to"
                f" {after / self._untouched:.2g} times the untouched network's.",
                stacklevel=4,
            )

    def _feeders(self, call: Call) -> set[str]:
        if call.norms:
            return call.norms if self._trained or len(call.norms) > _MAX_SUMMED_NORMS else set()
        return call.convolutions

    def _measure_factors(self, noise: Tensor) -> dict[str, float]:
        """In one pass, hold each site's input to its target RMS, so that later sites see the effect."""
        factors: dict[str, float] = {}
        sites, made = {(call.path, call.index): call for call in self._targets}, Counter[str]()

        def hold(path: str, module: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
            call = sites.get((path, made[path]))
            made[path] += 1
            if not call or not (rms := inputs[0].float().square().mean().sqrt().item()) > self._targets[call]:
                return None
            for feeder in self._feeders(call):
                factors.setdefault(feeder, self._targets[call] / rms)
            return inputs[0] * (self._targets[call] / rms)

        device, dtype = placement(self._model)
        with isolated(self._model), torch.enable_grad(), private_randomness(device):  # `forward` may need it.
            twin = light_copy(self._model, torch.clone).train()
            for path in {call.path for call in self._targets}:
                twin.get_submodule(path).register_forward_pre_hook(partial(hold, path))
            twin(noise.to(device, dtype, copy=True))
        return factors


def _gradient_norm(model: nn.Module, noise: Tensor) -> float:
    with isolated(model):
        return initial_gradients(model, noise).norm


@torch.no_grad()
def _scale(model: nn.Module, factors: dict[str, float]) -> None:
    for path, factor in factors.items():
        for name, parameter in model.get_submodule(path).named_parameters(recurse=False):
            if name in ("weight", "bias"):
                parameter.mul_(factor)
