"""Tell the calls of one function, or of one shared module, apart by where in the code they are made."""

import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from gcu_zoo.replace.locations import Location, agree, current_location

OUTSIDE_FORWARD = (
    "a shared activation was called outside its model's forward, where its calls can't be told apart, so"
    " this one may get the wrong activation. Give each call a module of its own."
)


class Route(NamedTuple):
    """What the calls at one location run."""

    targets: tuple[int | None, ...]  # an activation's index for each turn of a loop; None is the old one
    depth: int  # how many of the location's innermost steps make it this site, whichever way leads to them


@dataclass(frozen=True, eq=False)
class Routes:
    name: str
    table: dict[Location, Route]
    expected: int  # how many calls a pass made when it was traced

    def candidates(self, location: Location) -> list[Location]:
        """The traced locations that this one is, or else those that are the same site reached another way."""
        if location in self.table:
            return [location]
        return [known for known in self.table if agree(known, location)] or [
            known for known, route in self.table.items() if agree(known[-route.depth :], location)
        ]

    def target_at(self, location: Location, turn: int) -> int | None:
        targets = next((self.table[known].targets for known in self.candidates(location)), (None,))
        return targets[turn % len(targets)]

    def next_target(self) -> int | None:
        """The index of the activation for the call that is being made. None if it keeps the old one."""
        if current := _state.passes.get(self):
            return current.next_target()
        if (target := _Pass(self, None, is_whole=False).next_target()) is None:
            warnings.warn(OUTSIDE_FORWARD, stacklevel=1)
        return target


def count_error(caller: str, made: int, traced: int) -> RuntimeError:
    return RuntimeError(
        f"{caller} called a shared activation {made} times, but {traced} times when it was traced, so its"
        " calls can't be told apart. Give each call a module of its own."
    )


class _Pass:
    """The calls of one activation during one run of a method. A whole pass can make all the traced ones."""

    def __init__(self, routes: Routes, entry: FrameType | None, is_whole: bool) -> None:
        self.routes, self.entry, self.is_whole = routes, entry, is_whole
        self.taken_for: dict[Location, Location | None] = {}
        self.turns = Counter[Location]()
        self.routed = 0
        self.untraced: Location | None = None

    def next_target(self) -> int | None:
        location = current_location(self.entry)
        if location not in self.taken_for:
            self.taken_for[location] = self._identify(location)
        targets = self._targets(location)
        target = targets[self.turns[location] % len(targets)]
        self.turns[location] += 1
        if target is None:
            self.untraced = self.untraced or location
        else:
            self.routed += 1
        return target

    def finish(self) -> None:
        for location, made in self.turns.items():
            if len(set(targets := self._targets(location))) > 1 and made != len(targets):
                raise count_error(location[-1][0], made, len(targets))
        # A call beside the traced ones, such as a loss's, is no site. One in their place probably is.
        if self.untraced and self.routed < self.routes.expected:
            warnings.warn(
                f"{self.untraced[-1][0]} took a path that wasn't traced, where {self.routes.name} keeps the"
                " old activation. Replace the activations again, with example_inputs that take this path.",
                stacklevel=1,
            )

    def _identify(self, location: Location) -> Location | None:
        candidates = self.routes.candidates(location)
        unused = [known for known in candidates if known not in self.taken_for.values()]
        targets = {target for known in candidates for target in self.routes.table[known].targets}
        if len(targets) > 1 and not self.is_whole:
            warnings.warn(OUTSIDE_FORWARD, stacklevel=1)
        elif len(targets) > 1 and not unused:
            raise count_error(location[-1][0], len(candidates) + 1, len(candidates))
        return next(iter(unused or candidates), None)

    def _targets(self, location: Location) -> tuple[int | None, ...]:
        known = self.taken_for[location]
        return (None,) if known is None else self.routes.table[known].targets


class _State(threading.local):
    def __init__(self) -> None:
        self.passes: dict[Routes, _Pass] = {}


_state = _State()


@contextmanager
def passes(covered: Iterable[tuple[Routes, bool]], entry: FrameType | None) -> Iterator[None]:
    """Begin a pass, whole or not, for each of the routes that an outer method hasn't begun one for."""
    outer = _state.passes
    begun = {routes: _Pass(routes, entry, is_whole) for routes, is_whole in covered if routes not in outer}
    _state.passes = outer | begun
    try:
        yield
    finally:
        _state.passes = outer
    for ended in begun.values():
        if ended.is_whole:
            ended.finish()
