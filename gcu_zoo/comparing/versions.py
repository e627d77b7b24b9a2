"""Digests that tell `compare` when a training function or an activation has been edited."""

import sys
from collections.abc import Iterable
from typing import Any

from gcu_zoo.activations.registry import list_activations, registered_norm_scale, registered_source
from gcu_zoo.code_digest.digest import used_code


def code_version(value: object) -> str:
    """Of an object, the user's code that it uses, and the architectures that this code names."""
    used = used_code([value])
    models = sys.modules.get("gcu_zoo.models.registry")
    names = sorted({text.lower() for text in used.strings})
    named = [factory for name in names if models and (factory := models.registered_factory(name))]
    named += _registered(names)
    return used_code([value, *named]).digest if named else used.digest


def activation_version(activation: Any) -> str | None:
    """None for a built-in activation's name, and for a label that only the training function understands."""
    if activation is None or isinstance(activation, str):
        entries = _registered([str(activation).strip().lower()])
        return code_version(entries) if entries else None
    return code_version(activation)


def _registered(names: Iterable[str]) -> list[object]:
    known = set(list_activations())
    sources = ((name, registered_source(name)) for name in names if name in known)
    return [(source, registered_norm_scale(name)) for name, source in sources if source]
