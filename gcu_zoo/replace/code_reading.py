"""What a module's code could do on the paths that a traced pass didn't take.

Only a trace reads code. What it finds can make a replacement more careful, and never picks an activation.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from gcu_zoo.compat.bytecode import nested

# A place is the code, line and column at which an expression starts.
Place = tuple[CodeType, int | None, int | None]
SELF, ANY = "<self>", "<any>"
# What follows `self.act` in `if self.act is not None` and in `self.act.inplace = False`.
_LOOKS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT", "STORE_ATTR")
_PADDING = ("EXTENDED_ARG", "PUSH_NULL")


@dataclass
class Use:
    """An expression such as `self.acts[0]` or `F.relu`, which code calls or hands on."""

    names: tuple[str, ...]  # It starts with SELF, a global's name or ANY. A computed index is ANY too.
    place: Place | None = None  # It is None in a loop that may make the call on other turns than it did.
    # These names make up its argument, as `self.a` does in `F.relu(self.a(x))`.
    argument: tuple[str, ...] = ()


def package_of(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def functions_of(module: nn.Module) -> list[FunctionType]:
    """`forward`, the methods and functions that it names, and so on. torch's own are left out."""
    given = tuple(value for value in vars(module).values() if isinstance(value, FunctionType))
    kind: type = type(module)
    return _named_functions(kind, given)


def other_methods(module: nn.Module) -> list[FunctionType]:
    """The methods that `forward` doesn't lead to, such as `training_step`."""
    kind: type = type(module)
    used = functions_of(module)
    return [method for method in _methods(kind) if method not in used]


@lru_cache(maxsize=4096)
def names_in(function: FunctionType) -> set[str]:
    """The attributes and globals that a function's code names."""
    return {name for code in nested(function.__code__) for name in code.co_names}


def uses_in(function: FunctionType) -> list[Use]:
    own_name = function.__code__.co_varnames[:1]
    return [use for code in nested(function.__code__) for use in _uses(code, own_name)]


@lru_cache(maxsize=512)
def _uses(code: CodeType, own_name: tuple[str, ...]) -> list[Use]:
    """An attribute or an index lengthens an expression, and any other step of the bytecode begins one."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _PADDING]
    found: list[tuple[dis.Instruction, Use]] = []
    for step, is_optional in zip(steps, _are_optional(steps), strict=True):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            name = step.argval
        elif step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
            key = found[-1][0]
            name = str(key.argval) if key.opname in ("LOAD_CONST", "LOAD_SMALL_INT") else ANY
            starts = [at for at, (first, _) in enumerate(found[:-1]) if _start(first) == _start(step)]
            # The container's expression began before the key's, and goes on after it.
            found.append(found.pop(starts[-1]) if starts else (step, Use((ANY,))))
        else:
            found.append((step, Use(())))
            name = _first_name(step, own_name)
        use = found[-1][1]
        use.names, use.place = (*use.names, name), None if is_optional else (code, *_start(step))
    return [
        Use(use.names, use.place, () if after.is_jump_target else following.names)
        for (_, use), (after, following) in pairwise(found)
        if use.names != (ANY,) and not after.opname.startswith(_LOOKS) and after.argrepr != "None"
    ]


def _are_optional(steps: list[dis.Instruction]) -> Iterator[bool]:
    """Whether a loop may skip each step, and has several conditions before it.

    One condition spares the last layer. With a second, as in `if i < last or self.clamp`, it may not.
    """
    loop_end = skipped_until = conditions = 0
    for step in steps:
        if step.opname == "FOR_ITER" and step.offset > loop_end:
            loop_end, skipped_until, conditions = step.argval, 0, 0
        elif "JUMP" in step.opname:
            conditions += "IF" in step.opname
            skipped_until = max(skipped_until, step.argval if step.argval > step.offset else loop_end)
        yield conditions > 1 and step.offset < min(skipped_until, loop_end)


def _start(step: dis.Instruction) -> tuple[int | None, int | None]:
    at = step.positions or dis.Positions()
    return at.lineno, at.col_offset


def _first_name(step: dis.Instruction, own_name: tuple[str, ...]) -> str:
    if step.opname == "LOAD_GLOBAL":
        return step.argval
    loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Newer Pythons load two.
    return SELF if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and loaded[-1:] == own_name else ANY


@lru_cache(maxsize=512)
def _methods(kind: type) -> list[FunctionType]:
    names = dict.fromkeys(name for base in kind.__mro__ for name in vars(base) if not name.startswith("__"))
    return [function for name in names for function in _definitions(kind, name)]


@lru_cache(maxsize=512)
def _named_functions(kind: type, given: tuple[FunctionType, ...]) -> list[FunctionType]:
    found: dict[FunctionType, None] = {}
    pending = [*_definitions(kind, "forward"), *_own_functions(given)]
    while pending:
        if (function := pending.pop()) not in found:
            found[function] = None
            for name in names_in(function):
                named = function.__globals__.get(name)
                pending += _definitions(kind, name)
                pending += _own_functions([named] if package_of(named) == package_of(function) else [])
    return list(found)


def _definitions(kind: type, name: str) -> Iterator[FunctionType]:
    """A method, and those that it overrides for as long as each calls the next."""
    for function in _own_functions(vars(base)[name] for base in kind.__mro__ if name in vars(base)):
        yield function
        if name not in names_in(function):
            return


def _own_functions(values: Iterable[Any]) -> Iterator[FunctionType]:
    for value in values:
        function: Any = value.fget if isinstance(value, property) else value
        if inspect.isroutine(function) or hasattr(type(function), "cache_info"):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and package_of(function) != "torch":
            yield function
