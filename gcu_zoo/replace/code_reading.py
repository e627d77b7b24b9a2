"""What a module's code could do on the paths that a traced pass didn't take."""

import dis
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from torch import nn


def package_of(value: Any) -> str:
    return (getattr(value, "__module__", None) or "").partition(".")[0]


def functions_of(module: nn.Module) -> list[FunctionType]:
    """`forward`, the methods and functions that it names, and so on. torch's own are left out."""
    given = tuple(value for value in vars(module).values() if isinstance(value, FunctionType))
    kind: type = type(module)
    return _named_functions(kind, given)


def names_in(function: FunctionType) -> set[str]:
    """The attributes and globals that a function's code names."""
    return {name for code in _with_inner_code(function.__code__) for name in code.co_names}


def mentions(module: nn.Module, names: set[str]) -> bool:
    return any(names & names_in(function) for function in functions_of(module))


def count_written_calls(module: nn.Module, name: str, on_self: bool) -> int:
    """How often the code has `self.<name>(...)`, or with `on_self` off, `<anything else>.<name>(...)`."""
    return sum(
        receiver == function.__code__.co_varnames[:1] and is_call
        if on_self
        else receiver != function.__code__.co_varnames[:1]
        for function in functions_of(module)
        for code in _with_inner_code(function.__code__)
        if name in code.co_names
        for receiver, is_call in _lookups(code, name)
    )


def _lookups(code: CodeType, name: str) -> Iterator[tuple[tuple[Any, ...], bool]]:
    """For each `<receiver>.<name>`, the receiver's last name, and whether the result is called."""
    for before, step in pairwise(dis.get_instructions(code)):
        if step.argval == name and step.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            # Newer Pythons load two variables in one step, and mark a method in the step's description.
            receiver = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            yield receiver, step.opname == "LOAD_METHOD" or "NULL" in step.argrepr


@lru_cache(maxsize=512)
def _named_functions(kind: type, given: tuple[FunctionType, ...]) -> list[FunctionType]:
    def methods(name: str) -> list[Any]:
        return [vars(base)[name] for base in kind.__mro__ if name in vars(base)]

    found: dict[FunctionType, None] = {}
    pending = [*methods("forward"), *given]
    while pending:
        value = pending.pop()
        function: Any = value.fget if isinstance(value, property) else value
        if inspect.isroutine(function) or hasattr(type(function), "cache_info"):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType) and function not in found and package_of(function) != "torch":
            found[function] = None
            for name in names_in(function):
                named = function.__globals__.get(name)
                pending += [*methods(name), *([named] if package_of(named) == package_of(function) else [])]
    return list(found)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
