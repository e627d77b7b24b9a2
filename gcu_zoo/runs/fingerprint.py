"""A fingerprint, by value, of the user's code and of all that it refers to.

cloudpickle takes each object apart. Its bytes alone won't do: they hold line numbers, addresses and the
order of sets, and only the name of what another file of the user's defines. So some objects have a stand-in.
"""

import dis
import hashlib
import io
import os
import random
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec, resolve_name
from itertools import pairwise
from operator import attrgetter
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from gcu_zoo.user_code import is_own

_PLAIN = {type(None), bool, int, float, bytes, tuple}
_ACTIVATIONS, _MODELS = "gcu_zoo.activations.registry", "gcu_zoo.models.registry"
# Smaller arrays are copied for each trial, and larger ones are checked after it.
_LARGE_BYTES = 64 * 2**20


def digest_of(parts: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Variable:
    """A place from which the user's code takes a value: an item of a dict, or an attribute."""

    label: str
    holder: Any
    name: str

    def get(self) -> Any:
        """Ellipsis if it is not set."""
        with suppress(KeyError, AttributeError, ValueError):  # The last is for an empty closure cell.
            return self.holder[self.name] if type(self.holder) is dict else getattr(self.holder, self.name)
        return ...

    def set(self, value: Any) -> None:
        if value is self.get():
            return
        if type(self.holder) is dict:
            self.holder.pop(self.name) if value is ... else self.holder.update({self.name: value})
        else:
            delattr(self.holder, self.name) if value is ... else setattr(self.holder, self.name, value)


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
        self.variables: list[tuple[Variable, str]] = []  # with the digest of each one's value
        self.unknown: list[str] = []  # words for what it can't see into
        self.iterators: list[str] = []  # the variables that hold an iterator which can't be copied
        self.arrays: list[tuple[str, str]] = []  # each one's variable and digest
        self.shared: list[object] = []  # what must not be copied
        self.caches: list[Any] = []  # the functions that remember their results
        self.has_cuda_tensors = False
        self.codes: set[CodeType] = set()
        self.strings: set[str] = set()
        self._portable, self._quick, self._label, self._failures = portable, quick, "an argument", 0
        self._seen: dict[int, tuple[object, str, bool]] = {}  # It keeps each object, so that no id is reused.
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
        kind, is_network = type(value), _is_torch(type(value), "nn.Module")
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
        is_library = kind.__module__ not in ("builtins", "collections", "functools", "types", "argparse")
        if self._failures > failures_before and is_library and not (is_network or _is_own(kind)):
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
        if kind in (np.ndarray, np.memmap) or _is_torch(kind, "Tensor"):
            return self._array(value)
        if kind is FunctionType:
            return self._function(value)
        if issubclass(kind, type):
            return self._class(value) if _is_own(value) else _library_name(value)
        if issubclass(kind, ModuleType):
            self.shared.append(value)
            names = sorted(name for name in vars(value) if name[:2] != "__") if is_own(vars(value)) else ()
            return value.__name__, *((name, self._variable(name, vars(value), name)) for name in names)
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            raise TypeError("An open file has a position.")
        if hasattr(kind, "cache_clear") and _is_own(value):
            self.caches.append(value)
            return (value.__wrapped__,)
        if kind is cached_property:  # It has a lock.
            return (value.func,)
        if _is_torch(kind, "jit.ScriptFunction"):
            return value.code
        if _is_torch(kind, "nn.Module"):
            if kind.__name__ == "OptimizedModule":  # from torch.compile
                return tuple(value.children())
            # Hooks are kept under numbers that count up through the process.
            state = dict(value.__getstate__())
            hooks = (key for key in state if "_hooks" in key and type(state[key]) is OrderedDict)
            return kind, state | {key: list(state[key].values()) for key in hooks}
        if _is_torch(kind, "utils.hooks.RemovableHandle"):
            return kind.__name__
        return value

    def _array(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return value.shape, value.tolist()
            facts, content, is_shared = (str(value.dtype), value.shape), value, value.nbytes > _LARGE_BYTES
            if is_shared and self._quick and not value.flags.writeable:
                content = np.empty(0)
        elif (torch := sys.modules["torch"]).nn.parameter.is_lazy(value):
            return "lazy"
        else:
            facts = str((value.dtype, value.requires_grad)), tuple(value.shape)
            self.has_cuda_tensors |= value.is_cuda
            dense = value.detach() if value.layout == torch.strided else value.detach().to_sparse().coalesce()
            if dense.is_sparse:
                return facts, dense.indices(), dense.values()
            flat = dense.cpu().resolve_conj().contiguous()
            content = flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy()
            # torch refuses to copy a tensor that was computed from one which learns.
            is_shared = not value.is_leaf or (content.nbytes > _LARGE_BYTES and not value.requires_grad)
        digest = hashlib.sha256(np.ascontiguousarray(content).reshape(-1).view(np.uint8).data).hexdigest()
        self.arrays.append((self._label, digest))
        self.shared += [value] * is_shared
        return facts, digest

    def _class(self, cls: type) -> Any:
        members = []
        for name, member in sorted(vars(cls).items()):
            if hasattr(type(member), "__get__") or name.endswith(
                "fields__"
            ):  # A dataclass has its defaults there.
                members += [] if hasattr(member, "__objclass__") else [(name, member)]
            elif not (name[0] == name[-1] == "_" or name == "_abc_impl"):
                members.append((name, self._variable(f"{cls.__name__}.{name}", cls, name)))
        return cls.__name__, cls.__bases__, tuple(members)

    def _function(self, function: FunctionType) -> Any:
        code, namespace = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if not is_own(namespace):
            # A library's function counts by its name, unless it was made around something of the user's.
            if "<locals>" not in function.__qualname__ and not _is_own(function):
                return _library_name(function)
            if "get_compiler_config" in vars(function):  # from torch.compile
                return (vars(function).get("__wrapped__"),)
            return code.co_name, *(
                self._variable(self._label, cell, "cell_contents") for cell in cells.values()
            )

        self.codes.update(codes := list(_nested(code)))
        places = {(name, False): Variable(name, cell, "cell_contents") for name, cell in cells.items()}
        values = []
        for (name, is_global), fields in sorted(_uses(codes).items()):
            if place := Variable(name, namespace, name) if is_global else places.get((name, False)):
                values += self._fields(place, fields)
            if is_global and name in ("eval", "exec", "globals", "__import__") and name not in namespace:
                self.unknown.append(f"{code.co_name}, which calls {name}")
        words = {word for part in codes for word in part.co_names}
        if "import_module" in words:
            self.unknown.append(f"{code.co_name}, which calls import_module")
        if words & {"argv", "parse_args", "parse_known_args"} and not self._portable:
            values.append(self._of(sys.argv[1:]))
        own = (self._variable(code.co_name, function, f"__{x}__") for x in ("defaults", "kwdefaults", "dict"))
        return _instructions(code), tuple(values), *own, *_imported(codes, namespace)

    def _fields(self, place: Variable, fields: set[tuple[str, Any] | None]) -> list[str]:
        """Code that only reads `args.lr` doesn't depend on `args.seeds`. In doubt, the whole value counts."""
        value = place.get()
        if type(value) is dict:
            way, items = "[]", value
        else:
            is_open = is_own(vars(value)) if issubclass(type(value), ModuleType) else not callable(value)
            way, items = ".", getattr(value, "__dict__", {}) if is_open and type(value).__dictoffset__ else {}
        names = sorted(field[1] for field in fields if field and field[0] == way and field[1] in items)
        if len(names) < len(fields) or type(items) is not dict or any(hasattr(type(value), n) for n in names):
            return [self._variable(place.label, place.holder, place.name)]
        return [self._variable(f"{place.label}.{name}", items, name) for name in names]

    def _variable(self, label: str, holder: Any, name: str) -> str:
        outer, self._label, variable = self._label, label, Variable(label, holder, name)
        digest = self._of(variable.get())
        self._label = outer
        self.variables.append((variable, digest))
        return digest


def registered(names: Iterable[str]) -> Iterator[object]:
    """The user's own activations and architectures among these names, in lower case."""
    # Nothing is registered in a module that was never imported.
    activations, models = sys.modules.get(_ACTIVATIONS), sys.modules.get(_MODELS)
    for name in names:
        if (
            activations
            and activations.is_registered(name)
            and (source := activations.registered_source(name))
        ):
            yield source, float(activations.registered_norm_scale(name))
        if models and (factory := models.registered_factory(name)):
            yield factory


def _belongs_to_the_process(value: object) -> bool:
    """What says nothing of a trial: where output goes, the device, and the generators seeded for it."""
    generators = random.seed, np.random.random
    shared = [os.environ, sys.argv, *(method.__self__ for method in generators)]  # type: ignore[union-attr]
    shared.append(getattr(sys.modules.get("torch"), "default_generator", os.environ))
    if issubclass(type(value), io.IOBase) and isinstance(value, io.IOBase):
        return value.closed or not value.readable()
    return any(value is each for each in shared) or _is_torch(type(value), "device")


def _is_torch(kind: type, name: str) -> bool:
    return "torch" in sys.modules and issubclass(kind, attrgetter(name)(sys.modules["torch"]))


def _is_own(value: type | FunctionType) -> bool:
    if (name := value.__module__) == "builtins":  # So is a class that was given to exec.
        return any(
            type(member) is FunctionType and is_own(member.__globals__) for member in vars(value).values()
        )
    return is_own(getattr(sys.modules.get(name), "__dict__", {"__name__": name}))


def _library_name(value: type | FunctionType) -> str:
    return f"{value.__module__}.{value.__qualname__}"


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """What the code does, without its docstring or its place in the file."""
    listed: list[Any] = [ascii((code.co_varnames, code.co_argcount)).encode()]
    for step in _steps(code):
        if step.opname == "STORE_NAME" and step.argval in ("__doc__", "__firstlineno__"):  # in a class's body
            listed.pop()
        elif step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg or 0]
            listed.append((step.opcode, _instructions(constant) if type(constant) is CodeType else constant))
        else:  # As bytes, a name isn't taken for a string of the user's.
            listed.append(ascii((step.opname, step.argval)).encode())
    return tuple(listed)


def _uses(codes: Iterable[CodeType]) -> dict[tuple[str, bool], set[tuple[str, Any] | None]]:
    """For each global or enclosed name, the attribute or item that each use takes. None is any other use."""
    uses = defaultdict(set)
    for code in codes:
        steps = _steps(code)
        for step, (first, second) in zip(steps, pairwise([*steps[1:], steps[0], steps[0]]), strict=True):
            is_global = "GLOBAL" in step.opname or step.opname == "LOAD_NAME"
            if is_global or "DEREF" in step.opname:
                field = None
                if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                    field = ".", first.argval
                elif first.opname == "LOAD_CONST" and (
                    second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
                ):
                    field = ("[]", first.argval) if isinstance(first.argval, str) else None
                uses[step.argval, is_global].add(field)
    return dict(uses)


def _imported(codes: Iterable[CodeType], namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """The user's modules that a function imports only as it runs."""
    for steps in map(_steps, codes):
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                with suppress(Exception):  # It will fail in the trial too, if the trial gets there.
                    name = resolve_name("." * level.argval + step.argval, namespace.get("__package__"))
                    spec = find_spec(name.partition(".")[0])
                    if spec and is_own({"__name__": name, "__file__": spec.origin, "__spec__": spec}):
                        yield __import__(name, fromlist=members.argval or ())
