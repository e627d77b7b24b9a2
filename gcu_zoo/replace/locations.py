"""Where in a model's code a call is made, read from Python's stack."""

import dis
import inspect
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FrameType

from torch import nn

# The functions that lead to a call, outermost first, each with the number of the call that it is making.
# Line numbers would not do, because a pickled model has to outlive a new comment in its source file.
Location = tuple[tuple[str, int], ...]


def frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """The running frames, innermost first."""
    frame = start or inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def current_location(entry: FrameType | None) -> Location:
    """The way from the frame `entry` to the current call, without the machinery that passes calls on."""
    steps = []
    for frame in frames():
        if frame is entry:
            break
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module":
            steps.append((code.co_qualname, 0))  # torch's code changes between its versions.
        elif not module.startswith(("torch.", "gcu_zoo.replace.")) and code.co_name != "call_module":
            steps.append((code.co_qualname, _call_number(code, frame.f_lasti)))
    return tuple(reversed(steps))


def agree(first: Location, second: Location) -> bool:
    """Whether two locations are the same, as far out as both go."""
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def method_names(location: Location) -> set[str]:
    """The names of a location's functions. A lambda counts as the function that it is written in."""
    return {name.partition(".<locals>.<")[0].rpartition(".")[2] for name, _ in location}


def calling_method(start: FrameType | None = None) -> tuple[nn.Module | None, str]:
    """The module, and its method, that makes the current call, directly or through plain functions."""
    for frame in frames(start):
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            return module, frame.f_code.co_name
    return None, ""


@lru_cache(maxsize=4096)
def _call_number(code: CodeType, offset: int) -> int:
    """How many calls end earlier in the function's source than the one at this bytecode offset."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    return bisect_left(_call_ends(code), (line or 0, column or 0))


@lru_cache(maxsize=1024)
def _call_ends(code: CodeType) -> list[tuple[int, int]]:
    calls = (step.positions for step in dis.get_instructions(code) if step.opname.startswith("CALL"))
    return sorted({(at.end_lineno or 0, at.end_col_offset or 0) for at in calls if at})
