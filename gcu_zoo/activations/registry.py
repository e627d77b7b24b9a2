"""Activations by name."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import torch
import torch.nn.functional as F
from torch import nn

from gcu_zoo.activations import formulas, rivals
from gcu_zoo.activations.growing_cosine import GCU, gcu
from gcu_zoo.activations.monotone import PREFIX, Monotone, MonotoneSource
from gcu_zoo.activations.sources import Source, build, check_source, source_name
from gcu_zoo.errors import InputError, unknown_name

NATIVE = "native"
Choice = str | Source | None  # A choice is a name, a class, a factory or a plain function. None is `native`.
S = TypeVar("S", bound=Source)


@dataclass(frozen=True)
class _Entry:
    source: Source
    functions: tuple[Source, ...] = ()  # These compute the same as the source.
    norm_scale: float = 1.0
    is_built_in: bool = True
    gives_way: bool = False  # If true, a user may register its name or its class anew.


def _rival(source: Source, *functions: Source, norm_scale: float = 1.0) -> _Entry:
    """Users' programs and stored models may have their own meaning for these names and classes."""
    return _Entry(source, functions, norm_scale, gives_way=True)


# The factors are measured: see docs/results/norm-scale.md. None helps squ or asu, and dsu needs none.
_ACTIVATIONS = {
    "gcu": _Entry(GCU, (gcu,), 0.3),
    "cubic": _Entry(formulas.Cubic, (formulas.cubic,), 0.2),
    "squ": _Entry(formulas.SQU, (formulas.squ,)),
    "ncu": _Entry(formulas.NCU, (formulas.ncu,), 0.1),
    "ssu": _Entry(formulas.SSU, (formulas.ssu,), 0.5),
    "dsu": _Entry(formulas.DSU, (formulas.dsu,)),
    "asu": _Entry(formulas.ASU, (formulas.asu,)),
    "relu": _Entry(nn.ReLU, (F.relu, torch.relu)),
    "leaky_relu": _Entry(nn.LeakyReLU, (F.leaky_relu,)),
    "swish": _Entry(nn.SiLU, (F.silu,)),
    "mish": _Entry(nn.Mish, (F.mish,)),
    "sigmoid": _Entry(nn.Sigmoid, (F.sigmoid, torch.sigmoid)),
    "tanh": _Entry(nn.Tanh, (F.tanh, torch.tanh)),
    "gelu": _Entry(nn.GELU, (F.gelu,)),
    "elu": _rival(nn.ELU, F.elu),
    "selu": _rival(nn.SELU, F.selu, torch.selu),
    "softplus": _rival(nn.Softplus, F.softplus),
    "hardswish": _rival(nn.Hardswish, F.hardswish),
    "sin": _rival(rivals.Sin, rivals.sin, torch.sin),
    # These three learn, and their functions don't.
    "prelu": _rival(nn.PReLU),
    "snake": _rival(rivals.Snake),
    "learnable_gcu": _rival(rivals.LearnableGCU, norm_scale=0.3),  # It starts as GCU.
}
_ALIASES = {"silu": "swish", "none": NATIVE}


@overload
def register_activation(name: str, factory: S, *, norm_scale: float = 1.0) -> S: ...
@overload
def register_activation(name: str, *, norm_scale: float = 1.0) -> Callable[[S], S]: ...
@overload
def register_activation(name: S, *, norm_scale: float = 1.0) -> S: ...
def register_activation(name: str | Source, factory: Source | None = None, *, norm_scale: float = 1.0) -> Any:
    """Add an activation. It also works as a decorator: `@register_activation("name")`, or with no name.

    Args:
        name: What to call it. Letter case doesn't count. A bare decorator uses the name of what it decorates.
        factory: A module class, a function that returns a new module, or a plain function of a tensor.
            It gets `activation_args` as keywords. If it has a parameter `channels` without a default, that
            gets the site's channel count, and likewise `axis` their axis, counted from the end.
        norm_scale: The factor that `norm_scale="auto"` applies to the normalisation layers before it.

    Returns:
        The factory as it was given, or the decorator if none was.
    """
    if not isinstance(name, str):
        return register_activation(source_name(name), name, norm_scale=norm_scale)
    if factory is None:
        return lambda factory: register_activation(name, factory, norm_scale=norm_scale)
    key = name.lower()
    if not re.fullmatch(r"\w[\w.-]*", key):
        raise InputError(f"activation name {name!r} may have only letters, digits, '_', '.' and '-'.")
    if key in (*_ALIASES, NATIVE) or (key in _ACTIVATIONS and not _ACTIVATIONS[key].gives_way):
        raise InputError(f"the activation name {name!r} is taken.")
    check_source(name, factory)
    if not 0 < norm_scale < math.inf:
        raise InputError(f"norm_scale of activation {name!r} must be a positive number, not {norm_scale}.")
    _ACTIVATIONS.pop(key, None)  # A class goes by the first name that it was registered under.
    _ACTIVATIONS[key] = _Entry(factory, norm_scale=norm_scale, is_built_in=False)
    return factory


def list_activations() -> list[str]:
    """The names of the built-in and registered activations, sorted. Each also has a `monotone_<name>`."""
    return sorted(_ACTIVATIONS)


def is_registered(name: str) -> bool:
    """Whether a name, in its one spelling, is listed or is the monotone twin of one that is."""
    return _listed_name(name) in _ACTIVATIONS


def _listed_name(name: str) -> str:
    return name if name in _ACTIVATIONS else name.removeprefix(PREFIX)


def activation_name(name: str | None) -> str:
    """The one spelling of a name: lower case, no alias, and `native` for the architecture's own."""
    key = str(name).strip().lower()
    listed = _listed_name(key)
    key = key.removesuffix(listed) + _ALIASES.get(listed, listed)
    if key != NATIVE and not is_registered(key):
        error = unknown_name("activation", name, [*_ACTIVATIONS, NATIVE])
        raise InputError(f"{error} One of your own needs --import.")
    return key


def resolve(choice: Choice) -> tuple[str, Source | None]:
    """An activation's name, and what builds it. None builds `native`.

    A class or function that the registry knows stands for its entry. Another gets a name that no entry has.
    """
    if not callable(choice):
        name = activation_name(choice)
        return name, None if name == NATIVE else _entry(name).source
    check_source(name := source_name(choice), choice)
    if known := _name_of(choice):
        return resolve(known)
    return f"<{name}>" if is_registered(name) or name in (*_ALIASES, NATIVE) else name, choice


def create_activation(name: str, **kwargs: Any) -> nn.Module:
    """Build one activation. A factory that asks for its site's `channels` gets 1, unless that is given.

    Args:
        name: A name from `list_activations()`, or `monotone_<name>` for it held at its first turning points.
        **kwargs: The activation's arguments.

    Returns:
        A new module.
    """
    return build(name, _entry(name).source, kwargs)


def registered_norm_scale(name: str) -> float:
    return _entry(name).norm_scale


def registered_source(name: str) -> Source | None:
    """The very object that a user registered under a name or its twin's. None for a built-in one."""
    entry = _ACTIVATIONS.get(_listed_name(activation_name(name)))
    return None if entry is None or entry.is_built_in else entry.source


def registered_name(module: nn.Module) -> str | None:
    """The name that a module's class is registered under, if it is."""
    return module.name if isinstance(module, Monotone) else _name_of(type(module))


def _name_of(source: Source) -> str | None:
    names = [
        name
        for name, entry in _ACTIVATIONS.items()
        if any(source is known for known in (entry.source, *entry.functions))
    ]
    return min(names, key=lambda name: _ACTIVATIONS[name].gives_way, default=None)


def _entry(name: str) -> _Entry:
    if (key := activation_name(name)) == NATIVE:
        raise InputError(f"{name!r} stands for an architecture's own activation, so it can't be built alone.")
    entry = _ACTIVATIONS[listed := _listed_name(key)]
    # A twin keeps the norm scale, so that it differs from its original in one thing only.
    return entry if key == listed else _Entry(MonotoneSource(listed, entry.source), (), entry.norm_scale)
