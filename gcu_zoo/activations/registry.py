"""Activations by name."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from gcu_zoo.activations.formulas import ASU, DSU, NCU, SQU, SSU, Cubic
from gcu_zoo.activations.growing_cosine import GCU
from gcu_zoo.errors import InputError, unknown_name

NATIVE = "native"


@dataclass(frozen=True)
class _Entry:
    factory: Callable[..., nn.Module]
    norm_scale: float = 1.0


# The factors are measured: see docs/norm-scale.md. None helps squ or asu, and dsu needs none.
_ACTIVATIONS = {
    "gcu": _Entry(GCU, 0.3),
    "cubic": _Entry(Cubic, 0.2),
    "squ": _Entry(SQU),
    "ncu": _Entry(NCU, 0.1),
    "ssu": _Entry(SSU, 0.5),
    "dsu": _Entry(DSU),
    "asu": _Entry(ASU),
    "relu": _Entry(nn.ReLU),
    "leaky_relu": _Entry(nn.LeakyReLU),
    "swish": _Entry(nn.SiLU),
    "mish": _Entry(nn.Mish),
    "sigmoid": _Entry(nn.Sigmoid),
    "tanh": _Entry(nn.Tanh),
    "gelu": _Entry(nn.GELU),
}
_ALIASES = {"silu": "swish", "none": NATIVE}


def register_activation(name: str, factory: Callable[..., nn.Module], *, norm_scale: float = 1.0) -> None:
    """Add an activation. `factory(**kwargs)` is called once per site; `norm_scale` is its `auto` factor."""
    key = name.lower()
    if not re.fullmatch(r"\w[\w.-]*", key):
        raise InputError(f"activation name {name!r} may have only letters, digits, '_', '.' and '-'.")
    if key in (*_ACTIVATIONS, *_ALIASES, NATIVE):
        raise InputError(f"the activation name {name!r} is taken.")
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"activation {name!r} needs a class or a function that returns a new nn.Module.")
    if not 0 < norm_scale < math.inf:
        raise InputError(f"norm_scale of activation {name!r} must be a positive number, not {norm_scale}.")
    _ACTIVATIONS[key] = _Entry(factory, norm_scale)


def list_activations() -> list[str]:
    return sorted(_ACTIVATIONS)


def activation_name(name: str | None) -> str:
    """The one spelling of a name: lower case, no alias, and `native` for the architecture's own."""
    key = str(name).strip().lower()
    key = _ALIASES.get(key, key)
    if key != NATIVE and key not in _ACTIVATIONS:
        error = unknown_name("activation", name, [*_ACTIVATIONS, NATIVE])
        raise InputError(f"{error} One of your own needs --import.")
    return key


def create_activation(name: str, **kwargs: Any) -> nn.Module:
    factory = _entry(name).factory
    try:
        module = factory(**kwargs)
    except TypeError as error:
        raise InputError(f"activation {name!r} can't be built with arguments {kwargs}: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(
            f"the factory of activation {name!r} gave {type(module).__name__}, not an nn.Module."
        )
    return module


def registered_norm_scale(name: str) -> float:
    return _entry(name).norm_scale


def registered_name(module: nn.Module) -> str | None:
    """The name that a module's class is registered under, if it is."""
    return next((name for name, entry in _ACTIVATIONS.items() if entry.factory is type(module)), None)


def _entry(name: str) -> _Entry:
    if (key := activation_name(name)) == NATIVE:
        raise InputError(f"{name!r} stands for an architecture's own activation, so it can't be built alone.")
    return _ACTIVATIONS[key]
