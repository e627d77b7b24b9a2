"""Run the models that earlier releases pickled, and load the checkpoints that they saved.

Those releases told the calls of a shared activation apart by counting, or by their place in the code. The
modules `gcu_zoo.replacement` and `gcu_zoo.models.adapters` lead their pickles to the names here.
"""

import copy
import dis
import re
import warnings
from bisect import bisect_left
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from gcu_zoo.compat.torch_internals import is_in_backward
from gcu_zoo.errors import InputError
from gcu_zoo.replace import adapters
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, Function, InPlaceSafe
from gcu_zoo.replace.adapters import accept_plain_keys as _accept_plain_keys
from gcu_zoo.replace.rerouting import frames, reroute, run_rerouted, subclass
from gcu_zoo.replace.routes import OWN_MODULE
from gcu_zoo.replace.transformers_models import save_with_record

__all__ = ["Function", "InPlaceSafe", "_accept_plain_keys", "run_rerouted", "save_with_record"]

_rerouted_forward = run_rerouted
_MISCOUNTED = f"this model's shared activation counts its calls, and they aren't as traced. {OWN_MODULE}"
# The functions that lead to a call, outermost first, each with the number of the call that it is making.
Location = tuple[tuple[str, int], ...]


class PerCall(adapters.PerCall):
    """Without routes, it gives its activations to the calls in turn."""

    routes = None
    made, in_scope = 0, False

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        if self.routes is not None or index is not None:
            return super().forward(x, index)
        if not self.in_scope and not isinstance(x, fx.Proxy):
            if is_in_backward():
                raise InputError(_MISCOUNTED)
            warnings.warn(_MISCOUNTED, stacklevel=1)
        self.made += 1
        return self.calls[(self.made - 1) % len(self.calls)](x)

    def _restart(self, *_: Any) -> None:
        self.made, self.in_scope = 0, True

    def _check(self, *_: Any) -> None:
        made, self.made, self.in_scope = self.made, 0, False
        if made not in (0, len(self.calls)):
            raise InputError(_MISCOUNTED)


class Route(NamedTuple):
    # Each turn of a loop has an activation's index. None is the old activation.
    targets: tuple[int | None, ...]
    depth: int  # So many of the location's innermost steps make it this site, whichever way leads to them.


class Routes:
    """Chooses an activation by the call's location."""

    table: dict[Location, Route]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.table = state["table"]
        self.turns: dict[Location, int] = {}

    def choose(self, x: Tensor) -> int | None:
        here = _location()
        known = [at for at in self.table if here[-len(at) :] == at] or [
            at for at, route in self.table.items() if here[-route.depth :] == at[-route.depth :]
        ]
        if not known:
            return None
        location = min(known, key=lambda at: self.turns.get(at, 0))
        turn = self.turns[location] = self.turns.get(location, 0) + 1
        if is_in_backward() and len({target for at in known for target in self.table[at].targets}) > 1:
            raise InputError(_MISCOUNTED)
        targets = self.table[location].targets
        return targets[(turn - 1) % len(targets)]

    def restart(self, *_: Any) -> None:
        self.turns = {}

    def check(self, *_: Any) -> None:
        for location, made in self.turns.items():
            if len(set(targets := self.table[location].targets)) > 1 and made % len(targets):
                raise InputError(_MISCOUNTED)


def new_instance(base: Any, methods: tuple[str, ...]) -> nn.Module:
    """A module that calls functions, or whose `forward` begins a pass of some routes."""

    def set_state(module: nn.Module, state: dict[str, Any]) -> None:
        covered = state.pop("_gcu_zoo_covered_routes", {})
        module.__class__ = subclass(base, methods)
        module.__setstate__(state)
        for routes in (routes for routes, is_scope in covered.items() if is_scope):
            module.register_forward_pre_hook(routes.restart)
            module.register_forward_hook(routes.check)

    return object.__new__(type(base.__name__, (base,), {"__setstate__": set_state}))


def accept_a_state_per_turn(
    path: str, order: tuple[int, ...], scope: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Load a checkpoint in which a layer that runs several times has other constants on each turn.

    `order` has the index of today's activation for each of the traced calls through `path`.
    """
    parent, _dot, attribute = path.rpartition(".")
    holder, present = scope.get_submodule(parent), scope.get_submodule(path)
    activations = list(present.calls) if isinstance(present, adapters.PerCall) else [present]
    numbered = re.compile(rf"{re.escape(prefix + path)}\.calls\.(\d+)\.")
    if any(int(found[1]) >= len(activations) for key in state if (found := numbered.match(key))):
        counted = PerCall(copy.deepcopy(activations[index % len(activations)]) for index in order)
        setattr(holder, attribute, counted.train(present.training))
        scope.register_forward_pre_hook(counted._restart)
        scope.register_forward_hook(counted._check)
        if attribute.startswith(FUNCTION_PREFIX):
            reroute(holder, attribute, None)


def _location() -> Location:
    steps = []
    for frame in frames():
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith("torch.nn.modules.") and module != "torch.nn.modules.module":
            steps.append((code.co_qualname, 0))
        elif not module.startswith(("torch.", "gcu_zoo.replace.")) and code.co_name != "call_module":
            steps.append((code.co_qualname, _call_number(code, frame.f_lasti)))
    return tuple(reversed(steps))


@lru_cache(maxsize=4096)
def _call_number(code: CodeType, offset: int) -> int:
    """How many calls end earlier in the function's source than the one at this bytecode offset."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    calls = (step.positions for step in dis.get_instructions(code) if step.opname.startswith("CALL"))
    ends = sorted({(at.end_lineno or 0, at.end_col_offset or 0) for at in calls if at})
    return bisect_left(ends, (line or 0, column or 0))
