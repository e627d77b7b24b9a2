"""Run the user's code on copies of what it refers to, so that it starts from the same state every time."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

from gcu_zoo.runs.fingerprint import Fingerprint

_collected: dict[int, list[Any]] = {}  # by the id of a list of the user's, what it gets when the call ends
_filled: set[tuple[object, ...]] = set()  # the lists that earlier calls filled, as they left them


@contextmanager
def on_copies(found: Fingerprint) -> Iterator[Callable[[Any], Any]]:
    """Inside the block, every variable in `found` holds a copy. Yields what copies further objects alike."""
    memo: dict[int, Any] = {id(value): value for value in found.shared}

    def copy(value: Any) -> Any:
        known = len(memo)
        try:
            return deepcopy(value, memo)
        except Exception:  # It stays shared, and `first_difference` tells whether that matters.
            while len(memo) > known:
                memo.popitem()
            return value

    originals = [(variable, variable.get()) for variable, _ in found.variables]
    copies = [copy(value) for _, value in originals]
    with ExitStack() as undo:
        undo.callback(set_environment, dict(os.environ))
        undo.callback(set_torch_settings, torch_settings())
        for function in found.caches:
            function.cache_clear()
            undo.callback(function.cache_clear)
        for (variable, original), own in zip(originals, copies, strict=True):
            undo.callback(variable.set, original)
            variable.set(own)
        for key in _collected.keys() & memo.keys():
            undo.callback(_collected[key].extend, memo[key])
        yield copy


def first_difference(before: Fingerprint, after: Fingerprint) -> str | None:
    """Words for what changed although the code ran on copies."""
    if (before.digest, before.arrays) == (after.digest, after.arrays):
        return None
    old, new = (
        [*found.arrays, *((v.label, digest) for v, digest in found.variables)] for found in (before, after)
    )
    return next((one[0] for one, other in zip(old, new, strict=False) if one != other), "an object")


@contextmanager
def collecting(found: Fingerprint, caller: str) -> Iterator[None]:
    """A list that is empty as the block starts gets, as it ends, what was appended to its copies.

    While it holds just that, it counts as empty for the same `caller` again.
    """

    def state(label: str, items: list[Any]) -> tuple[object, ...]:
        return caller, label, id(items), *map(id, items)

    values = ((variable.label, variable.get()) for variable, _ in found.variables)
    lists = {
        id(items): (label, items)
        for label, items in values
        if type(items) is list
        and id(items) not in _collected
        and (not items or state(label, items) in _filled)
    }
    for key, (_, items) in lists.items():
        _collected[key] = items.copy()
        items.clear()
    try:
        yield
    finally:
        for key, (label, items) in lists.items():
            items += _collected.pop(key)
            _filled.add(state(label, items))


def set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def torch_settings() -> list[Any]:
    """Those of the whole process, which a script may have changed for its trials."""
    import torch

    return [torch.get_default_dtype(), torch.get_default_device().type, torch.is_grad_enabled()]


def set_torch_settings(settings: list[Any]) -> None:
    import torch

    setters: Any = torch.set_default_dtype, torch.set_default_device, torch.set_grad_enabled
    for change, now, wanted in zip(setters, torch_settings(), settings, strict=True):
        if now != wanted:
            change(wanted)
