"""Run the user's code on copies of what it refers to, so that it starts from the same state every time."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch

from gcu_zoo.process_state import using_environment
from gcu_zoo.reuse.fingerprint import Fingerprint


class Copies:
    """Copies each object once, so that the copies refer to one another as the originals do."""

    def __init__(self, found: Fingerprint) -> None:
        self.originals = [(variable, variable.get()) for variable, _ in found.variables]
        self._memo: dict[int, Any] = {id(value): value for value in found.shared}

    def __call__(self, value: Any) -> Any:
        known = len(self._memo)
        try:
            return deepcopy(value, self._memo)
        except Exception:  # It stays shared, and `first_difference` tells whether that matters.
            while len(self._memo) > known:
                self._memo.popitem()
            return value

    def made_of(self, value: Any) -> Any:
        """The copy that has been made, or else the value itself."""
        return self._memo.get(id(value), value)


@contextmanager
def on_copies(found: Fingerprint) -> Iterator[Copies]:
    """Inside the block, every variable in `found` holds a copy. Yields what copies further objects alike."""
    copy = Copies(found)
    copies = [copy(value) for _, value in copy.originals]
    with using_environment(os.environ), ExitStack() as undo:
        undo.callback(set_torch_settings, torch_settings())
        for function in found.caches:
            function.cache_clear()
            undo.callback(function.cache_clear)
        for (variable, original), own in zip(copy.originals, copies, strict=True):
            undo.callback(variable.set, original)
            variable.set(own)
        yield copy


def first_difference(before: Fingerprint, after: Fingerprint) -> str | None:
    """Words for what changed although the code ran on copies."""
    if (before.digest, before.arrays) == (after.digest, after.arrays):
        return None
    old, new = (
        [*found.arrays, *((v.label, digest) for v, digest in found.variables)] for found in (before, after)
    )
    return next((one[0] for one, other in zip(old, new, strict=False) if one != other), "an object")


def torch_settings() -> list[Any]:
    """Those of the whole process, which a script may have changed for its trials."""
    return [torch.get_default_dtype(), torch.get_default_device().type, torch.is_grad_enabled()]


def set_torch_settings(settings: list[Any]) -> None:
    setters: Any = torch.set_default_dtype, torch.set_default_device, torch.set_grad_enabled
    for change, now, wanted in zip(setters, torch_settings(), settings, strict=True):
        if now != wanted:
            change(wanted)
