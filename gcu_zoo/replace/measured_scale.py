"""The remedy where a fixed factor can't work: measure each site's input, and scale it down.

That is where no normalisation layer feeds the site, as in SqueezeNet, or where many are summed, as in
MobileOne. It is only for fresh weights.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import light_copy, placement, private_randomness
from gcu_zoo.replace.gradients import MAX_RATIO, initial_gradients
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.norm_scale import auto_factor
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.trace import Call, native_size

_MAX_SUMMED_NORMS = 2  # a branch and its shortcut
_TRIGGER = MAX_RATIO / 2  # a margin, because the ratio differs from batch to batch


def measured_factors(
    model: nn.Module,
    calls: list[Call],
    replacements: Mapping[Call, nn.Module],
    scale_norms: Callable[[nn.Module], None],
    example_inputs: Any,
) -> dict[str, float]:
    """Factors by layer, found on a copy. There are none unless they tame gradients that explode."""
    targets = {call: auto_factor(activation_label(new)) for call, new in replacements.items()}
    targets = {call: rms for call, rms in targets.items() if rms < 1 and _feeders(call)}
    if not targets or not (found := _noise_and_gradient(model, example_inputs)) or not found[1] > 0:
        return {}
    noise, untouched = found
    twin = light_copy(model, torch.clone)
    # Each has a name of its own, or `install` would make them one module.
    sites = {call: _Named(call.name, light_copy(new, torch.clone)) for call, new in replacements.items()}
    with isolated(model):
        install(twin, calls, sites)
        scale_norms(twin)
        try:
            before = initial_gradients(twin, noise).norm
        except (RuntimeError, InputError):  # If it can't train as it is, its first step will say so.
            return {}
        if before <= _TRIGGER * untouched:
            return {}
        factors = _hold_inputs(twin, {sites[call]: (call, rms) for call, rms in targets.items()}, noise)
        scale_layers(twin, factors)
        after = initial_gradients(twin, noise).norm
    if not math.isfinite(after) or before <= after:
        return {}
    warnings.warn(
        f"norm_scale auto also scaled down {len(factors)} layers by measurement, because the gradients"
        f" exploded. That took their norm from {before / untouched:.2g} to {after / untouched:.2g} times the"
        " untouched network's.",
        stacklevel=4,
    )
    return factors


@torch.no_grad()
def scale_layers(model: nn.Module, factors: dict[str, float]) -> None:
    for path, factor in factors.items():
        for name, parameter in model.get_submodule(path).named_parameters(recurse=False):
            if name in ("weight", "bias"):
                parameter.mul_(factor)


class _Named(nn.Sequential):
    def __init__(self, name: str, activation: nn.Module) -> None:
        super().__init__()
        self.add_module(name.replace(".", " "), activation)


def _feeders(call: Call) -> set[str]:
    if call.norms:
        return call.norms if len(call.norms) > _MAX_SUMMED_NORMS else set()
    return call.convolutions


def _noise_and_gradient(model: nn.Module, example_inputs: Any) -> tuple[Tensor, float] | None:
    """Noise that the untouched model takes, and its gradient's norm."""
    size = native_size(model)
    shapes: list[tuple[int, ...]] = [(4, 3, 64, 64), (2, 3, size, size), (4, 3, 32, 32)]
    if example_inputs is not None:
        shapes = [(2, *example_inputs.shape[1:])] if isinstance(example_inputs, Tensor) else []
    for shape in shapes:
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")
        with suppress(Exception), isolated(model):  # The model may take another size, or no floats.
            return noise, initial_gradients(model, noise).norm
    return None


def _hold_inputs(
    twin: nn.Module, targets: Mapping[_Named, tuple[Call, float]], noise: Tensor
) -> dict[str, float]:
    """In one pass, hold each site's input to its target RMS, so that later sites see the effect."""
    factors: dict[str, float] = {}

    def hold(call: Call, target: float, site: nn.Module, inputs: tuple[Tensor]) -> Tensor | None:
        if not (rms := inputs[0].float().square().mean().sqrt().item()) > target:
            return None
        for feeder in _feeders(call):
            factors.setdefault(feeder, target / rms)
        return inputs[0] * (target / rms)

    handles = [site.register_forward_pre_hook(partial(hold, *target)) for site, target in targets.items()]
    device, dtype = placement(twin)
    with torch.enable_grad(), private_randomness(device):  # `forward` may take a derivative.
        light_copy(twin, torch.clone).train()(noise.to(device, dtype, copy=True))
    for handle in handles:
        handle.remove()
    return factors
