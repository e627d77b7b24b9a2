"""All that depends on Python's instructions. Source can't serve: a file may be edited after its import."""

import dis
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType
from typing import Any

ATTRIBUTE, ITEM = ".", "[]"
Use = tuple[str, str] | None  # A use is an attribute or an item, with its name. None is any other use.


def nested(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of every function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def listing(code: CodeType) -> tuple[Any, ...]:
    """What the code does, without its docstring or its place in the file."""
    # As bytes, a name isn't taken for a string of the user's.
    listed: list[Any] = [ascii((code.co_varnames, code.co_argcount)).encode(), code.co_exceptiontable]
    for step in _steps(code):
        if step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg or 0]
            listed.append((step.opcode, listing(constant) if type(constant) is CodeType else constant))
        elif step.opname == "STORE_NAME" and step.argval in ("__doc__", "__firstlineno__"):
            listed.pop()
        else:
            listed.append(ascii((step.opname, step.argval)).encode())
    return tuple(listed)


def uses(code: CodeType) -> dict[tuple[str, bool], set[Use]]:
    """How the code uses each name from outside it. The key is the name, and whether that is a global."""
    found = defaultdict(set)
    for steps in map(_steps, nested(code)):
        for index, step in enumerate(steps):
            is_global = "GLOBAL" in step.opname or step.opname == "LOAD_NAME"
            if is_global or "DEREF" in step.opname:
                found[step.argval, is_global].add(_use(*steps[index + 1 : index + 3]))
    return dict(found)


def imports(code: CodeType) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each module that the code imports, with its leading dots, and the names that it takes from it."""
    for steps in map(_steps, nested(code)):
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield "." * level.argval + step.argval, names.argval or ()


def _use(first: dis.Instruction, second: dis.Instruction | None = None) -> Use:
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return ATTRIBUTE, first.argval
    is_text = first.opcode in dis.hasconst and isinstance(first.argval, str)
    if is_text and second and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return ITEM, first.argval
    return None


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
