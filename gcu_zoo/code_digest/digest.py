"""A digest of the user's code that some objects use.

What a file defines is read from its source, which is the same in every process. What has no source to go by,
such as a closure's contents or a notebook's cell, is read from the objects themselves.
"""

import hashlib
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial, partialmethod
from inspect import ismemberdescriptor
from pathlib import PurePath
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from gcu_zoo.code_digest import bytecode
from gcu_zoo.code_digest.bytecode import Chain
from gcu_zoo.code_digest.entries import digest_of
from gcu_zoo.code_digest.source_files import SourceFile, file_of, find_file, is_own
from gcu_zoo.code_digest.used_source import UsedSource, imported_files, patches_in

# The objects that only pass on to others, with the attributes that hold those.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    partial | partialmethod: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    staticmethod | classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
}


@dataclass(frozen=True)
class UsedCode:
    digest: str
    strings: set[str]  # the literals in it
    files: set[SourceFile]


def used_code(objects: Iterable[object]) -> UsedCode:
    # The first pass finds what the code changes as it runs, so that the second can leave that out.
    objects, first = list(objects), _Describer(set())
    try:
        first.describe(objects)
        second = _Describer(first.state)
        text, source = second.describe(objects), second.source
    except Exception:  # the user's objects may refuse to be looked into, and that is no reason not to train
        text, source = "", first.source
        source.add_whole(imported_files())
    return UsedCode(digest_of([text, *sorted(source.texts)]), source.strings, source.files)


def patch_digest(files: Iterable[SourceFile]) -> str | None:
    """Of what these files, and those given to `--import`, may change for every run as they are imported."""
    source = UsedSource()
    for file, statement in patches_in([*imported_files(), *files]):
        source.add_statement(file, statement)
    return digest_of(sorted(source.texts)) if source.texts else None


def imports_patch_things() -> str | None:
    """The place of the first such change in the files given to `--import`."""
    places = (
        f"line {statement.node.lineno} of {file.path.name}"
        for file, statement in patches_in(imported_files())
    )
    return next(places, None)


def is_users(value: type | FunctionType) -> bool:
    if isinstance(value, FunctionType):
        return _is_own(value.__globals__)
    if value.__module__ == "builtins":  # as is a class that was given to exec
        return any(isinstance(member, FunctionType) and is_users(member) for member in vars(value).values())
    return _is_own(getattr(sys.modules.get(value.__module__), "__dict__", {"__name__": value.__module__}))


def _is_own(namespace: Mapping[str, Any]) -> bool:
    return is_own(str(namespace.get("__name__")), namespace.get("__file__"))


@lru_cache(maxsize=1)  # thousands of modules are loaded, and they seldom change
def _own_modules(*loaded: str) -> list[str]:
    return [
        name for name in loaded if type(module := sys.modules[name]) is ModuleType and _is_own(vars(module))
    ]


class _Describer:
    def __init__(self, state: set[Chain]) -> None:
        self.source = UsedSource()
        self.state = state  # counters and caches, whose values say how far the process has come
        self._described: dict[int, tuple[object, str]] = {}  # it keeps each object, so that no id is reused

    def describe(self, value: Any) -> str:
        if isinstance(value, PurePath | str) and PurePath(value).is_absolute():
            return repr(PurePath(value).name)  # a setting is the same on every machine
        if isinstance(value, PurePath):
            return repr(value.as_posix())
        if isinstance(value, str):
            self.source.strings.add(value)
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(value)
        if id(value) not in self._described:
            self._described[id(value)] = value, "itself"
            self._described[id(value)] = (
                value,
                digest_of([self._by_its_name(value) or self._by_its_parts(value)]),
            )
        return self._described[id(value)][1]

    def _by_its_name(self, value: object) -> str | None:
        """For what a statement of the user's files has made."""
        if isinstance(value, tuple | ModuleType):
            return None
        for namespace, name in self._globals.get(id(value), []):
            # Another name for a function or class, such as a loop's variable, has no bearing on it.
            if isinstance(value, type | FunctionType) and not (value.__name__ == name and is_users(value)):
                continue
            if (file := file_of(namespace)) and any(name in statement.binds for statement in file.statements):
                self.source.add_name(file, (name,))
                return name
        return None

    @cached_property
    def _globals(self) -> dict[int, list[tuple[dict[str, Any], str]]]:
        """By the id of an object, the user's modules that hold it, and under which names."""
        found: dict[int, list[tuple[dict[str, Any], str]]] = {}
        for namespace in (vars(sys.modules[name]) for name in _own_modules(*sys.modules)):
            for name, value in namespace.items():
                found.setdefault(id(value), []).append((namespace, name))
        return found

    def _by_its_parts(self, value: Any) -> str:
        for kind, attributes in _WRAPPERS.items():
            if isinstance(value, kind):
                return self.describe([getattr(value, name) for name in attributes])
        match value:
            case list() | tuple():
                return ",".join(map(self.describe, value)) + type(value).__name__
            case set() | frozenset():
                return ",".join(sorted(map(self.describe, value))) + "set"
            case dict():
                return self.describe(list(value.items())) + "dict"
            case torch.Tensor():
                flat = value.detach().to_dense().cpu().contiguous().view(-1)
                return f"{value.dtype}{value.shape}{self.describe(flat.view(torch.uint8).numpy())}"
            case np.ndarray() if value.dtype.kind in "biufcSU":
                content = hashlib.sha256(np.ascontiguousarray(value).data)
                return f"{value.dtype}{value.shape}{content.hexdigest()}"
            case ModuleType():
                if file := file_of(vars(value)):
                    self.source.add_whole([file])
                return value.__name__
            case FunctionType() if is_users(value):
                return self._function(value)
            case type() if is_users(value):
                return self._class(value)
            case BuiltinMethodType() if isinstance(value.__self__, type):  # an autograd function's `apply`
                return self.describe([value.__self__, value.__name__])
        return self._instance(value) if is_users(type(value)) else self._from_a_library(value)

    def _function(self, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        if code.co_name != "__init__":
            self.state |= bytecode.writes(code)
        enclosed = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it isn't set yet
                enclosed[name] = cell.cell_contents
        parts = [
            function.__defaults__,
            function.__kwdefaults__,
            self._values(bytecode.reads(code, bytecode.ENCLOSED), enclosed),
        ]
        if (file := file_of(namespace)) and (nodes := file.functions_at(code)):
            texts = [self.source.add_node(file, node, bytecode.reads(code)) for node in nodes]
            return self.describe([texts, parts])
        for module, chain in bytecode.imports(code):
            if source := find_file(module):
                self.source.add_name(source, chain)
        self.source.strings |= {
            c for part in bytecode.nested(code) for c in part.co_consts if isinstance(c, str)
        }
        return self.describe(
            [repr(bytecode.listing(code)), parts, self._values(bytecode.reads(code), namespace)]
        )

    def _values(self, chains: set[Chain], namespace: Mapping[str, Any]) -> list[object]:
        """Each chain's value. Reading `args.slope` makes no other field of `args` count."""
        values: list[object] = []
        for chain in sorted(chains, key=repr):
            if chain[0] in namespace and not any(chain[: end + 1] in self.state for end in range(len(chain))):
                value = namespace[chain[0]]
                for step in chain[1:]:
                    key, fields = (step[0], value) if isinstance(step, tuple) else (step, _fields(value))
                    if not (isinstance(fields, dict) and key in fields):
                        break
                    value = fields[key]
                values.append((chain[0], value))
        return values

    def _class(self, cls: type) -> str:
        changing = {chain[1] for chain in self.state if len(chain) > 1 and chain[0] != "self"}
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in changing and (callable(member) or not name.startswith(("__", "_abc_")))
        }
        return self.describe([cls.__name__, cls.__bases__, members])

    def _instance(self, value: object) -> str:
        changing = {chain[1] for chain in self.state if len(chain) > 1}
        slots = (name for name in dir(type(value)) if ismemberdescriptor(getattr(type(value), name, None)))
        fields = getattr(value, "__dict__", {}) | {name: getattr(value, name, None) for name in slots}
        return self.describe([type(value), {name: fields[name] for name in fields if name not in changing}])

    def _from_a_library(self, value: Any) -> str:
        if wrapped := getattr(value, "__dict__", {}).get("__wrapped__"):
            return self.describe([type(value).__name__, wrapped])
        if isinstance(value, type | FunctionType | BuiltinMethodType):
            # A library may move its classes between its modules, and may wrap the user's in a closure.
            name = f"{str(value.__module__).partition('.')[0]}.{value.__qualname__}"
            return self.describe(
                [name, [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]]
            )
        if isinstance(value, torch.nn.Module):
            return self.describe([repr(value), list(map(type, value.modules())), dict(value.state_dict())])
        if isinstance(value, torch.jit.ScriptFunction):
            return str(value.code)
        if " at 0x" not in (text := repr(value)):
            return text
        self.source.add_whole(imported_files())  # nothing tells what it holds
        return type(value).__name__


def _fields(value: object) -> dict[str, Any] | None:
    """The attributes of an object that holds values, or of a module of the user's."""
    if isinstance(value, ModuleType):
        return vars(value) if _is_own(vars(value)) else None
    return None if callable(value) else getattr(value, "__dict__", None)
