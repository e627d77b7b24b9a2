"""Run a model's light copy without the user seeing it.

A light copy still shares its classes, their globals and any object that it doesn't know with the model.
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from torch import nn

from gcu_zoo.compat.torch_internals import GLOBAL_HOOK_TABLES, hook_tables
from gcu_zoo.replace.code_reading import functions_of, names_in, package_of

# Their objects hold none of a model's caches, and other threads may be using them.
_FRAMEWORKS = {"builtins", "torch", "lightning", "pytorch_lightning", "gcu_zoo"}
_ATOMS = {str, int, float, bool, type(None)}
_PLAIN = {dict, OrderedDict, set}
_ABSENT = object()


@contextmanager
def isolated(model: nn.Module, quiet: bool = True) -> Iterator[None]:
    """Afterwards, put back what the model's code stored. `quiet` turns the user's hooks off until then."""
    snapshot = _Snapshot(model)
    try:
        for table, key in users_hooks(model) if quiet else ():
            table.pop(key, None)
        yield
    finally:
        for restore in snapshot.restorers:
            restore()


def users_hooks(model: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """The hooks that are not part of the model, as torch's weight norm and its own classes' hooks are."""
    modules = list(model.modules())
    classes = tuple({f"{kind.__qualname__}." for module in modules for kind in type(module).__mro__})

    def is_part(hook: Any) -> bool:
        hook = hook.func if isinstance(hook, partial) else hook
        return (
            package_of(hook) == "torch"
            or getattr(hook, "__qualname__", "").startswith(classes)
            or type(getattr(hook, "__self__", None)).__module__.startswith("gcu_zoo.replace.")
        )

    tables = [*GLOBAL_HOOK_TABLES, *(table for module in modules for table in hook_tables(module))]
    return [(table, key) for table in tables for key, hook in table.items() if not is_part(hook)]


class _Snapshot:
    """The containers and attributes that a model's code can reach, each with a way to put it back."""

    def __init__(self, model: nn.Module) -> None:
        self.restorers: list[Callable[[], None]] = []
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        self._packages = {package_of(kind) for kind in kinds} - _FRAMEWORKS
        seen: dict[int, Any] = {}
        pending: list[Any] = [model, *GLOBAL_HOOK_TABLES]
        while pending:
            if type(value := pending.pop()) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                pending += self._save(value)

    def _save(self, value: Any) -> list[Any]:
        """Save one value, and return those that it leads to."""
        if isinstance(value, dict | list | set | deque):
            contents = _contents(value)
            # Each module has a dozen empty tables.
            self.restorers.append(
                partial(_refill, value, contents) if contents or type(value) not in _PLAIN else value.clear
            )
            return contents
        if isinstance(value, tuple):
            return list(value)
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, type):
            if package_of(value) not in self._packages:
                return []
            self.restorers.append(partial(_reset_class, value, attributes := _class_attributes(value)))
            return [*value.__bases__, *(v for v in attributes.values() if not isinstance(v, FunctionType))]
        if isinstance(value, FunctionType):
            return self._save_function(value) if package_of(value) in self._packages else []
        if isinstance(value, CellType):
            with suppress(ValueError):  # The cell is empty.
                self.restorers.append(partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        elif hasattr(type(value), "cache_info") and package_of(value) in self._packages:
            self.restorers.append(partial(_clear_if_grown, value, value.cache_info().misses))
        elif isinstance(value, nn.Module):
            return [vars(value), type(value), *functions_of(value)]
        elif isinstance(value, SimpleNamespace) or package_of(type(value)) in self._packages:
            return [getattr(value, "__dict__", None), type(value)]
        return []

    def _save_function(self, function: FunctionType) -> list[Any]:
        named = {name: function.__globals__.get(name, _ABSENT) for name in names_in(function)}
        self.restorers.append(partial(_reset_globals, function.__globals__, named))
        # `functions_of` has chosen the functions to follow. Following all would cover a whole library.
        data = [value for value in named.values() if not isinstance(value, FunctionType)]
        return [*data, function.__defaults__, function.__closure__, vars(function)]


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values alternate. Its subclass's own `items` may compute them, and is not used."""
    if isinstance(container, dict):
        items = OrderedDict.items(container) if isinstance(container, OrderedDict) else dict.items(container)
        return [part for item in items for part in item]
    return list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _class_attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def _reset_class(kind: type, attributes: dict[str, Any]) -> None:
    for name, value in _class_attributes(kind).items():
        if name not in attributes:
            delattr(kind, name)
        elif value is not attributes[name]:
            setattr(kind, name, attributes[name])


def _reset_globals(namespace: dict[str, Any], named: dict[str, Any]) -> None:
    for name, value in named.items():
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _clear_if_grown(cached: Any, misses: int) -> None:
    """A `functools` cache can't drop single entries."""
    if cached.cache_info().misses != misses:
        cached.cache_clear()
