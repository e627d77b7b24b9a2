"""What a module's code could do on the paths that a traced pass didn't take.

Only a trace reads code. What it finds can make a replacement more careful, and never picks an activation.
"""

import dis
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from gcu_zoo.replace.adapters import function_name

# What follows `self.act` in `if self.act is not None` and in `self.act.inplace`, neither of which calls it.
_LOOKS = ("POP_JUMP", "TO_BOOL", "UNARY_NOT", "LOAD_ATTR", "STORE_ATTR")
Counter = Callable[[FunctionType, CodeType], float]  # how many calls a piece of a function's code may make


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


def names_in(function: FunctionType) -> set[str]:
    """The attributes and globals that a function's code names."""
    return {name for code in with_inner_code(function.__code__) for name in code.co_names}


def with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_inner_code(constant)


def attribute_calls(name: str, holder: str | None = None) -> Counter:
    """Counts `self.<name>(...)`, or else `<holder>.<name>(...)`. Once it is handed on, there is no limit."""

    def count(function: FunctionType, code: CodeType) -> float:
        receiver = (holder,) if holder else function.__code__.co_varnames[:1]
        uses = [
            (step.opname == "LOAD_METHOD" or "NULL" in step.argrepr, after)
            for before, step, after in _lookups(code, {name})
            if before == receiver
        ]
        is_handed_on = any(
            not is_call and not after.opname.startswith(_LOOKS) and after.argrepr != "None"
            for is_call, after in uses
        )
        return math.inf if is_handed_on else sum(is_call for is_call, _ in uses)

    return count


def function_calls(name: str) -> Counter:
    """Counts `F.<name>`, `x.<name>_`, a global that stands for that function, and so on."""

    def count(function: FunctionType, code: CodeType) -> float:
        named = {key: function.__globals__.get(key) for key in code.co_names}
        aliases = {key for key, value in named.items() if inspect.isroutine(value)}
        names = {name, f"{name}_", *(key for key in aliases if function_name(named[key]) == name)}
        return sum(
            before != function.__code__.co_varnames[:1] or "GLOBAL" in step.opname
            for before, step, _ in _lookups(code, names)
        )

    return count


def _lookups(
    code: CodeType, names: set[str]
) -> Iterator[tuple[tuple[Any, ...], dis.Instruction, dis.Instruction]]:
    """For each `<receiver>.<name>`: the receiver's last name, the step that looks it up, and the next."""
    steps = dis.get_instructions(code) if names.intersection(code.co_names) else ()
    real = [step for step in steps if step.opcode != dis.EXTENDED_ARG]
    for before, step, after in zip(real, real[1:], real[2:], strict=False):
        if step.opcode in dis.hasname and step.argval in names and step.opname.startswith("LOAD"):
            # Newer Pythons load two variables in one step.
            yield before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,), step, after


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
