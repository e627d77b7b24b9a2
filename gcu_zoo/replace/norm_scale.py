"""Start the normalisation layers in front of an oscillating activation at a lower scale."""

import math
from contextlib import suppress

import torch
from torch import nn

from gcu_zoo.activations.registry import is_registered, registered_norm_scale
from gcu_zoo.errors import InputError

APPLIED_MARK = "_gcu_zoo_norm_scale"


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
        setattr(norm, APPLIED_MARK, norm_scale or auto_factor(new_activation))


def remaining_factor(
    norm: nn.Module, norm_scale: float | None, old_activation: str, new_activation: str
) -> float:
    """What `scale_norm` would multiply the layer's scale by."""
    if not isinstance(norm.weight, nn.Parameter):  # It has no scale, or is frozen and so doesn't normalise.
        return 1.0
    factor = norm_scale or auto_factor(new_activation)
    is_fresh = norm_scale is not None and not norm.weight.is_meta and bool((norm.weight == 1).all())
    # Weights that were loaded carry no mark, but the activation that they were trained with tells.
    applied = 1.0 if is_fresh else getattr(norm, APPLIED_MARK, auto_factor(old_activation))
    return 1.0 if factor == 1 or (applied != 1 and factor >= applied) else factor / applied
