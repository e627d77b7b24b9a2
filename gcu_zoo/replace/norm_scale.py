"""Start the layers in front of an oscillating activation at a lower scale.

A fixed factor lowers the normalisation layers. It can't work where none feeds a site, as in SqueezeNet, where
many are summed, as in MobileOne, or where training has moved their scales. There the factor is measured.
"""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.registry import is_registered, registered_norm_scale
from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.copies import light_copy, placement
from gcu_zoo.replace.gradients import MAX_RATIO, initial_gradients
from gcu_zoo.replace.installing import install
from gcu_zoo.replace.isolation import isolated
from gcu_zoo.replace.matching import watching_inputs
from gcu_zoo.replace.recognise import activation_label
from gcu_zoo.replace.trace import Call, native_size
from gcu_zoo.replace.trained import is_trained

_APPLIED_MARK = "_gcu_zoo_norm_scale"
_MAX_SUMMED_NORMS = 2  # A branch and its shortcut make two.
_TRIGGER = MAX_RATIO / 2  # This leaves a margin, because the ratio differs from batch to batch.


def parse_norm_scale(norm_scale: float | str) -> float | None:
    """A positive number, or None for `auto`."""
    if str(norm_scale).strip().lower() == "auto":
        return None
    with suppress(TypeError, ValueError):
        if 0 < float(norm_scale) < math.inf and not isinstance(norm_scale, bool):
            return float(norm_scale)
    raise InputError(f"norm_scale must be auto or a positive number (1.0 turns it off), not {norm_scale!r}.")


def auto_factor(activation: str) -> float:
    return registered_norm_scale(activation) if is_registered(activation) else 1.0


def scale_norm(norm: nn.Module, norm_scale: float | None, old_activation: str, new_activation: str) -> None:
    """Bring a layer's scale to the factor times what it was before any replacement, but never back up."""
    if (step := remaining_factor(norm, norm_scale, old_activation, new_activation)) != 1:
        with torch.no_grad():
            norm.get_parameter("weight").mul_(step)
        setattr(norm, _APPLIED_MARK, norm_scale or auto_factor(new_activation))


def remaining_factor(
    norm: nn.Module, norm_scale: float | None, old_activation: str, new_activation: str
) -> float:
    """What `scale_norm` would multiply the layer's scale by."""
    if not isinstance(norm.weight, nn.Parameter):  # It has no scale, or is frozen and so doesn't normalise.
        return 1.0
    factor = norm_scale or auto_factor(new_activation)
    is_fresh = norm_scale is not None and not norm.weight.is_meta and bool((norm.weight == 1).all())
    # Weights that were loaded carry no mark, but the activation that they were trained with tells.
    applied = 1.0 if is_fresh else getattr(norm, _APPLIED_MARK, auto_factor(old_activation))
    return 1.0 if factor == 1 or (applied != 1 and factor >= applied) else factor / applied


def measured_factors(
    model: nn.Module,
    calls: list[Call],
    replacements: Mapping[Call, nn.Module],
    scale_norms: Callable[[nn.Module], None],
    example_inputs: Any,
    trained: bool,
) -> dict[str, float]:
    """Factors by layer, found on a copy. There are none unless they tame gradients that explode.

    `trained` says that the weights are trained, and may be rescaled all the same.
    """
    targets = {call: auto_factor(activation_label(new)) for call, new in replacements.items()}
    targets = {call: rms for call, rms in targets.items() if rms < 1 and _feeders(call, trained)}
    if not targets or not (found := _noise_and_gradient(model, example_inputs)) or not found[1] > 0:
        return {}
    noise, untouched = found
    replica = light_copy(model, torch.clone)
    sites = {call: light_copy(new, torch.clone) for call, new in replacements.items()}
    with isolated(model):
        install(replica, calls, sites, apart=True)
        scale_norms(replica)
        try:
            before = initial_gradients(replica, noise).norm
        except (RuntimeError, InputError):  # If it can't train as it is, its first step will say so.
            return {}
        if before <= _TRIGGER * untouched:
            return {}
        factors = _hold_inputs(replica, {call: sites[call] for call in targets}, targets, noise, trained)
        if not trained and is_trained(nn.ModuleList(map(model.get_submodule, factors))):
            return {}  # It is a trained backbone, under a head whose fresh normalisation layers hid that.
        scale_layers(replica, factors)
        after = initial_gradients(replica, noise).norm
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


def _feeders(call: Call, trained: bool) -> set[str]:
    if call.norms:
        return call.norms if trained or len(call.norms) > _MAX_SUMMED_NORMS else set()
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
    replica: nn.Module,
    sites: Mapping[Call, nn.Module],
    targets: Mapping[Call, float],
    noise: Tensor,
    trained: bool,
) -> dict[str, float]:
    """In one pass, hold each site's input to its target RMS, so that later sites see the effect."""
    factors: dict[str, float] = {}

    def hold(call: Call, x: Tensor) -> Tensor | None:
        if not (rms := x.float().square().mean().sqrt().item()) > targets[call]:
            return None
        for feeder in _feeders(call, trained):
            factors.setdefault(feeder, targets[call] / rms)
        return x * (targets[call] / rms)

    device, dtype = placement(replica)
    # `forward` may take a derivative.
    with torch.enable_grad(), private_randomness(device), watching_inputs(sites, hold):
        light_copy(replica, torch.clone).train()(noise.to(device, dtype, copy=True))
    return factors
