"""Hand the script what its trials wrote to their copies of its variables, once they have all run."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from gcu_zoo.errors import InputError
from gcu_zoo.reuse.fingerprint import Fingerprint, Variable, is_users
from gcu_zoo.reuse.same_start import Copies

_Container = list | set | dict
_earlier: dict[str, "_Writes"] = {}  # The key is the name of the training function.
_running: list["_Call"] = []


@contextmanager
def handing_back(name: str, roots: Sequence[object], grid_keys: Sequence[str]) -> Iterator[None]:
    """For one call of `compare`. As it ends, what `note_writes` has noted reaches the script.

    If nothing that `roots` refer to has changed since the last call ended, this one starts where that one
    started. So the figures that it put into a dict are no edit, and more seeds train only those seeds.
    """
    writes = _earlier.pop(name, None)
    if not writes or writes.digest(roots, grid_keys) != writes.digest_at_the_end:
        writes = _Writes()
    writes.undo.close()
    _running.append(call := _Call(writes, roots))
    try:
        yield
    finally:
        _running.remove(call)
        if writes.assigned or writes.added:
            writes.apply()
            writes.digest_at_the_end = writes.digest(roots, grid_keys)
            _earlier[name] = writes
        for remark in list(call.remarks)[:3]:
            print(remark)


def note_writes(copies: Copies) -> None:
    """For the end of a trial, inside `on_copies`. A worker's process has no script to hand anything to."""
    if _running:
        _running[-1].note(copies)


class _Writes:
    """Those of all the calls that started from one state."""

    def __init__(self) -> None:
        # The key is the holder's id and the name.
        self.assigned: dict[tuple[int, Any], tuple[Variable, Any]] = {}
        self.added: dict[int, tuple[Any, list[Any]]] = {}  # The key is the id of a list or a set.
        self.undo, self.digest_at_the_end = ExitStack(), ""

    def digest(self, roots: Sequence[object], grid_keys: Sequence[str]) -> str:
        # A script that drops a key of its grid may mean the very value that the last trial assigned.
        values = [(place.get(), grid_keys) for place, _ in self.assigned.values()]
        return Fingerprint(*roots, values, [holder for holder, _ in self.added.values()], quick=True).digest

    def add(self, holder: list[Any] | set[Any], items: Any) -> None:
        if items:
            self.added.setdefault(id(holder), (holder, []))[1].extend(items)

    def apply(self) -> None:
        for place, value in self.assigned.values():
            self.undo.callback(place.set, place.get())
            place.set(value)
        for holder, items in self.added.values():
            add = holder.extend if isinstance(holder, list) else holder.update
            self.undo.callback(add, list(holder))
            self.undo.callback(holder.clear)
            add(items)


class _Call:
    """Walks the script's data beside each trial's copy of it. Networks and the like are left as they are."""

    def __init__(self, writes: _Writes, roots: Sequence[object]) -> None:
        self._writes, self._roots = writes, roots
        self._assigned: set[tuple[int, Any]] = set()  # A trial of this call has set these places.
        # By a list's or an array's id, this has the first trial's items.
        self._changed: dict[int, np.ndarray] = {}
        self.remarks: dict[str, None] = {}

    def note(self, copies: Copies) -> None:
        self._copy_of, self._visited = copies.made_of, set[object]()
        for variable, old in copies.originals:
            if type(old) in (int, float) and variable.label.isidentifier() and variable.get() is not old:
                raise _refusal(f"changes {variable.label}, a number outside it", "Make it a local variable")
            self._at(variable, old, variable.get())
        for root in self._roots:
            self._within("an argument", root, copies.made_of(root))
        del self._copy_of  # It would keep this trial's network in memory during the next.

    def _at(self, place: Variable, old: Any, new: Any) -> None:
        assigned, key = self._writes.assigned, (id(place.holder), place.name)
        make = place.holder.default_factory if isinstance(place.holder, defaultdict) else None
        if new is self._copy_of(old):
            self._within(place.label, old, new)
        elif old is ... and make and isinstance(new, _Container) and type(empty := make()) is type(new):
            self._within(place.label, assigned.setdefault(key, (place, empty))[1], new)
        elif key not in self._visited:
            self._visited.add(key)
            if key in self._assigned:
                self._assigned_again(place, assigned[key][1], new)
            self._assigned.add(key)
            assigned[key] = place, new

    def _within(self, label: str, old: Any, new: Any) -> None:
        if new is old or id(new) in self._visited:
            return
        self._visited.add(id(new))
        if isinstance(old, dict):
            keys = {self._copy_of(key): key for key in old}
            for key in {**keys, **new}:
                place = Variable(f"{label}[{key!r}]", old, keys.get(key, key))
                self._at(place, place.get(), new.get(key, ...))
        elif isinstance(old, list | tuple):
            moved = [i >= len(new) or new[i] is not self._copy_of(item) for i, item in enumerate(old)]
            if any(moved):
                self._changed_in_place(label, old, np.array(moved))
                return
            for item, copied in zip(old, new, strict=False):
                self._within(label, item, copied)
            if isinstance(old, list):
                self._writes.add(old, new[len(old) :])
        elif isinstance(old, set):
            self._writes.add(old, new - set(map(self._copy_of, old)))
        elif isinstance(old, partial):
            self._within(label, old.args, new.args)
            self._within(label, old.keywords, new.keywords)
        elif isinstance(old, MethodType):
            self._within("self", old.__self__, new.__self__)
        elif _holds_plain_attributes(old):
            self._within(label, vars(old), vars(new))
        elif (changed := _changed_numbers(label, old, new)).any():
            self._changed_in_place(label, old, changed)

    def _assigned_again(self, place: Variable, first: Any, second: Any) -> None:
        # With `results.setdefault(key, []).append(x)`, every trial starts a list of its own.
        is_started = place.holder == {} and isinstance(second, _Container)
        if is_started and Fingerprint(first).digest != Fingerprint(second).digest:
            raise _refusal(f"fills {place.label} in several trials", "Use a defaultdict, or a key for each")
        self.remarks[f"Each trial set its own copy of {place.label}. Yours keeps only the last value."] = None

    def _changed_in_place(self, label: str, old: Any, changed: np.ndarray) -> None:
        """Trials that change the same items, as by shuffling, do so for themselves. Others fill a table."""
        if not (self._changed.setdefault(id(old), changed) & changed).any():
            raise _refusal(f"fills {label} item by item", "Append to a list, or use a dict")
        self.remarks[f"Each trial changed its own copy of {label}. Yours is as it was."] = None


def _holds_plain_attributes(value: object) -> bool:
    """An object that says how it is copied, as a network does, is state that each trial has for itself."""
    if (kind := type(value)) in (Namespace, SimpleNamespace):
        return True
    is_plain = kind.__getstate__ is object.__getstate__ and not hasattr(kind, "__deepcopy__")
    return is_plain and hasattr(value, "__dict__") and is_users(kind)


def _changed_numbers(label: str, old: Any, new: Any) -> np.ndarray:
    """Where an array, a tensor or one of pandas' tables differs from its copy."""
    is_table, is_tensor = hasattr(type(old), "iloc"), isinstance(old, torch.Tensor)
    if not (is_table or isinstance(old, np.ndarray) or (is_tensor and not new.requires_grad)):
        return np.array(False)
    if is_table and len(new) > len(old):
        raise _refusal(f"adds rows to {label}", "Append to a list")
    try:
        changed = (old != new) & (new == new)  # NaN differs from itself.
        return np.asarray(changed.cpu() if is_tensor else changed, bool)
    except (RuntimeError, TypeError, ValueError):  # It has other columns, or is sparse.
        return np.array(is_table and not old.equals(new))


def _refusal(what: str, remedy: str) -> InputError:
    return InputError(
        f"train {what}. Every trial starts from the same state, so that would be lost. {remedy}. "
        "The report has every figure that train returns."
    )
