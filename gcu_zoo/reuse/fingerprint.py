"""A fingerprint, by value, of the user's code and of all that it refers to.

cloudpickle takes each object apart. Its bytes alone won't do: they hold line numbers, addresses and the
order of sets, and only the name of what another file of the user's defines. So some objects have a stand-in.
"""

import hashlib
import io
import os
import random
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec, resolve_name
from operator import delitem, setitem
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from gcu_zoo.activations.registry import is_registered, registered_norm_scale, registered_source
from gcu_zoo.compat import bytecode
from gcu_zoo.compat.torch_internals import uncompiled
from gcu_zoo.models.registry import registered_factory
from gcu_zoo.user_code import is_own, is_own_module

_PLAIN = {type(None), bool, int, float, bytes, tuple}
# With these, code reaches things that it doesn't name.
_LOOKUPS = "eval", "exec", "globals", "__import__"
# The modules whose objects only hold others, and so can be copied around a lock or a file.
_CONTAINERS = "builtins", "collections", "functools", "types", "argparse"
# Smaller arrays are copied for each trial, and larger ones are checked after it.
_LARGE_BYTES = 64 * 2**20


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Variable:
    """A place from which the user's code takes a value: an item of a dict, or an attribute."""

    label: str
    holder: Any
    name: Any

    def get(self) -> Any:
        """Ellipsis if it is not set."""
        if isinstance(self.holder, dict):
            return self.holder.get(self.name, ...)
        with suppress(ValueError):  # An empty closure cell raises it.
            return getattr(self.holder, self.name, ...)
        return ...

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        is_item = isinstance(self.holder, dict)
        if value is ...:
            (delitem if is_item else delattr)(self.holder, self.name)
        else:
            (setitem if is_item else setattr)(self.holder, self.name, value)


class _ShallowPickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, in_place_of: Callable[[Any, bool], str | None]) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Otherwise the bytes tell equal objects from identical ones.
        self._in_place_of, self._is_top = in_place_of, True

    def persistent_id(self, part: Any) -> str | None:
        is_top, self._is_top = self._is_top, False
        return self._in_place_of(part, is_top)


class Fingerprint:
    """The digest of some objects, and what was met on the way to it.

    Args:
        roots: Any objects. The user's activations and architectures that they name count too.
        portable: Count an absolute path by its last name, so that the digest is the same on another machine.
        quick: Pass over the contents of read-only arrays, which may be files of any size.
    """

    def __init__(self, *roots: object, portable: bool = False, quick: bool = False) -> None:
        self.variables: list[tuple[Variable, str]] = []  # Each comes with the digest of its value.
        self.unknown: list[str] = []  # These words describe what it can't see into.
        self.iterators: list[str] = []  # These variables hold an iterator that can't be copied.
        self.arrays: list[tuple[str, str]] = []  # Each array has its variable and its digest here.
        self.shared: list[object] = []  # These must not be copied.
        self.caches: list[Any] = []  # These functions remember their results.
        self.has_cuda_tensors = False
        self.codes: set[CodeType] = set()  # This is the code of the user's functions.
        self.strings: set[str] = set()
        self._portable, self._quick = portable, quick
        self._label = "an argument"  # This names the variable whose value is being taken apart.
        self._failures = 0  # This counts the values that can't be pickled.
        # Each object's digest, and whether a part of it failed. The object is kept, so that no id is reused.
        self._seen: dict[int, tuple[object, str, bool]] = {}
        parts, named = [self._of(list(roots))], set[str]()
        while names := sorted({text.strip().lower() for text in self.strings} - named):
            named.update(names)
            parts += [self._of(entry) for entry in registered(names)]
        self.digest = digest_of(parts)

    def _of(self, value: Any) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)], before = (value, "itself", False), self._failures
            digest = self._worked_out(value, before)
            self._seen[id(value)] = value, digest, self._failures > before
        _, digest, has_failed = self._seen[id(value)]
        self._failures += has_failed
        return digest

    def _worked_out(self, value: Any, failures_before: int) -> str:
        kind, is_network = type(value), issubclass(type(value), torch.nn.Module)
        try:
            digest = self._pickled(self._stand_in(value))
        except Exception:  # An object may refuse to be pickled with any error.
            self._failures, digest = self._failures + 1, kind.__name__
            self.unknown.append(f"{self._label}, which holds a {kind.__name__}")
            if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
                self.iterators.append(self._label)
            if is_network:
                return self._of(dict(value.state_dict()))
            self.shared.append(value)
        # A library's object with a lock or a thread in it, such as a logger, would not survive a copy.
        is_library = kind.__module__ not in _CONTAINERS
        if self._failures > failures_before and is_library and not (is_network or is_users(kind)):
            self.shared.append(value)
            return kind.__name__
        return digest

    def _pickled(self, value: Any) -> str:
        """The digest of one object's pickle, in which each object that it holds is a digest too."""
        _ShallowPickler(file := io.BytesIO(), self._in_place_of).dump(value)
        return hashlib.sha256(file.getbuffer()).hexdigest()[:16]

    def _in_place_of(self, part: Any, is_top: bool) -> str | None:
        if type(part) is str or issubclass(type(part), PurePath):
            self.strings.add(text := str(part))
            return PurePath(text).name if self._portable and PurePath(text).is_absolute() else text
        return None if is_top or type(part) in _PLAIN else self._of(part)

    def _stand_in(self, value: Any) -> Any:
        kind = type(value)
        if _belongs_to_the_process(value):
            self.shared.append(value)
            return kind.__name__
        if kind in (set, frozenset):
            return "set", *sorted(map(self._of, value))
        if kind in (np.ndarray, np.memmap):
            return self._array(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value) if is_users(value) else _library_name(value)
        if issubclass(kind, ModuleType):
            self.shared.append(value)
            names = sorted(name for name in vars(value) if name[:2] != "__") if is_own(vars(value)) else ()
            return value.__name__, *((name, self._variable(name, vars(value), name)) for name in names)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            raise TypeError("An open file has a position.")
        if hasattr(kind, "cache_clear") and is_users(value):
            self.caches.append(value)
            return (value.__wrapped__,)
        if kind is cached_property:  # It has a lock.
            return (value.func,)
        if kind is torch.utils.hooks.RemovableHandle:  # Its number counts up through the process.
            return kind.__name__
        if kind is torch.jit.ScriptFunction:
            return value.code
        return _network(uncompiled(value)) if issubclass(kind, torch.nn.Module) else value

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if torch.nn.parameter.is_lazy(tensor):
            return "lazy"
        self.has_cuda_tensors |= tensor.is_cuda
        facts = str((tensor.dtype, tensor.requires_grad)), tuple(tensor.shape)
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse().coalesce()
            return facts, sparse.indices(), sparse.values()
        # torch refuses to copy a tensor that was computed from one which learns.
        if not tensor.is_leaf or (tensor.nbytes > _LARGE_BYTES and not tensor.requires_grad):
            self.shared.append(tensor)
        dense = tensor.detach().cpu().resolve_conj().contiguous()
        return facts, self._content(dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy())

    def _array(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return array.shape, array.tolist()
        if array.nbytes > _LARGE_BYTES:
            self.shared.append(array)
            if self._quick and not array.flags.writeable:
                return str(array.dtype), array.shape
        return str(array.dtype), array.shape, self._content(array)

    def _content(self, array: np.ndarray) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
        self.arrays.append((self._label, digest))
        return digest

    def _class(self, cls: type) -> Any:
        members = []
        for name, member in sorted(vars(cls).items()):
            if hasattr(member, "__objclass__") and hasattr(type(member), "__get__"):  # It is a slot.
                continue
            # A dataclass keeps its defaults among its fields.
            if hasattr(type(member), "__get__") or name.endswith("fields__"):
                members.append((name, member))
            elif not (name[0] == name[-1] == "_" or name == "_abc_impl"):
                members.append((name, self._variable(f"{cls.__name__}.{name}", cls, name)))
        return cls.__name__, type(cls), cls.__bases__, tuple(members)

    def _function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_own(namespace):
            # A library's function counts by its name, unless it was made around something of the user's.
            if "<locals>" not in function.__qualname__ and not is_users(function):
                return _library_name(function)
            if "get_compiler_config" in vars(function):  # It comes from torch.compile.
                return (vars(function).get("__wrapped__"),)
            enclosed = [self._variable(self._label, cell, "cell_contents") for cell in cells.values()]
            return code.co_name, *enclosed

        self.codes.update(bytecode.nested(code))
        uses, values = bytecode.uses(code), []
        for name, is_global in sorted(uses):
            if is_global or name in cells:
                holder, key = (namespace, name) if is_global else (cells[name], "cell_contents")
                values += self._used_parts(Variable(name, holder, key), uses[name, is_global])
        words = {word for part in bytecode.nested(code) for word in part.co_names}
        lookups = [name for name in _LOOKUPS if (name, True) in uses and name not in namespace]
        lookups += sorted(words & {"import_module", "__subclasses__"})
        if (bytecode.ATTRIBUTE, "modules") in uses.get(("sys", True), ()):
            lookups.append("sys.modules")
        self.unknown += [f"{code.co_name}, which uses {name}" for name in lookups]
        if words & {"argv", "parse_args", "parse_known_args"} and not self._portable:
            values.append(self._of(sys.argv[1:]))
        for name in "__defaults__", "__kwdefaults__", "__dict__":
            values.append(self._variable(code.co_name, function, name))
        return bytecode.listing(code), *values, *_imported_late(function)

    def _used_parts(self, place: Variable, uses: set[bytecode.Use]) -> list[str]:
        """Code that only reads `args.lr` doesn't depend on `args.seeds`. In doubt, the whole value counts."""
        value = place.get()
        way, parts = (bytecode.ITEM, value) if type(value) is dict else (bytecode.ATTRIBUTE, _fields(value))
        names = sorted(use[1] for use in uses if use and use[0] == way and use[1] in parts)
        if len(names) < len(uses) or any(hasattr(type(value), name) for name in names if parts is not value):
            return [self._variable(place.label, place.holder, place.name)]
        return [self._variable(f"{place.label}.{name}", parts, name) for name in names]

    def _variable(self, label: str, holder: Any, name: str) -> str:
        outer, self._label, variable = self._label, label, Variable(label, holder, name)
        digest = self._of(variable.get())
        self._label = outer
        self.variables.append((variable, digest))
        return digest


def registered(names: Iterable[str]) -> Iterator[object]:
    """The user's own activations and architectures among these names, in lower case."""
    for name in names:
        if is_registered(name) and (source := registered_source(name)):
            yield source, float(registered_norm_scale(name))
        if factory := registered_factory(name):
            yield factory
        timm = sys.modules.get("timm.models")  # Nothing is registered there if it was never imported.
        if timm and timm.is_model(name) and is_users(factory := timm.model_entrypoint(name)):
            yield factory


def patched_into_torch() -> Iterator[tuple[str, FunctionType]]:
    """The user's functions in torch's layers and optimisers, as after `nn.Linear.reset_parameters = mine`."""
    for module in torch.nn, torch.nn.functional, torch.nn.init, torch.optim:
        holders: list[Any] = [module, *(value for value in vars(module).values() if isinstance(value, type))]
        for holder in holders:
            for name, member in vars(holder).items():
                if type(member) is FunctionType and is_own(member.__globals__):
                    yield f"{holder.__name__}.{name}", member


def _belongs_to_the_process(value: Any) -> bool:
    """What says nothing of a trial: where output goes, the device, and the generators seeded for it."""
    if issubclass(type(value), io.IOBase):
        return value.closed or not value.readable()
    generators = random.seed.__self__, np.random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
    is_global = any(value is each for each in (os.environ, sys.argv, *generators))
    return is_global or type(value) is torch.device


def _network(module: torch.nn.Module) -> Any:
    # Hooks are kept under numbers that count up through the process.
    state = dict(module.__getstate__())
    hooks = (key for key in state if "_hooks" in key and type(state[key]) is OrderedDict)
    state |= {key: list(state[key].values()) for key in hooks}
    # The number of parameters tells tied weights from equal ones.
    return type(module), state, len(list(module.parameters()))


def _fields(value: object) -> dict[str, Any]:
    """The attributes of a module of the user's, or of an object that only holds values."""
    is_open = is_own(vars(value)) if issubclass(type(value), ModuleType) else not callable(value)
    fields = getattr(value, "__dict__", {}) if is_open and type(value).__dictoffset__ else {}
    return fields if type(fields) is dict else {}


def is_users(value: type | FunctionType) -> bool:
    """Whether the user's code defines a class or a function."""
    if (name := value.__module__) == "builtins":  # So is a class that was given to exec.
        return any(
            type(member) is FunctionType and is_own(member.__globals__) for member in vars(value).values()
        )
    return is_own_module(name)


def _library_name(value: type | FunctionType) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _imported_late(function: FunctionType) -> Iterator[ModuleType]:
    """The user's modules that a function imports only as it runs."""
    for module, names in bytecode.imports(function.__code__):
        with suppress(Exception):  # It will fail in the trial too, if the trial gets there.
            name = resolve_name(module, function.__globals__.get("__package__"))
            spec = find_spec(name.partition(".")[0])
            if spec and is_own({"__name__": name, "__file__": spec.origin, "__spec__": spec}):
                yield __import__(name, fromlist=names)
