"""Config values from Python, written as the command line takes them."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from gcu_zoo.errors import InputError


def as_flags(values: Mapping[str, Any]) -> list[str]:
    plain = as_plain(values)
    return [
        f"--{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in plain.items()
    ]


def as_plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """With paths as text and numpy's numbers as Python's. A config can hold no other object."""
    return json.loads(json.dumps(dict(values), default=_plain_value))


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under their dotted names."""
    for name, value in values.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _plain_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InputError(
        f"a config holds names, numbers, lists and mappings, not {value!r}. Name a callback or a logger as"
        " {'class_path': ..., 'init_args': {...}}, and register an activation or a network to use its name."
    )
