"""The calls that go through one attribute: which are one site, and whether the code has more of them."""

import inspect
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from types import CodeType

from torch import nn

from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, function_name
from gcu_zoo.replace.code_reading import (
    attribute_calls,
    function_calls,
    functions_of,
    names_in,
    other_methods,
    with_inner_code,
)
from gcu_zoo.replace.dataflow import Event, Recorder
from gcu_zoo.replace.routes import START, Table


@dataclass(frozen=True)
class Sharing:
    """What all the calls through one attribute have in common. Layers are named from the scope."""

    scope: str  # the innermost module that runs once, holds the attribute and makes all its calls
    layers: tuple[str, ...]  # all those in the scope, whether they ran or not
    table: Table
    order: tuple[int, ...]  # the site of each call that the trace made
    has_other_calls: bool  # whether the code has calls that it didn't make
    methods: frozenset[str]  # the names of those that may call the function, if it is one

    @property
    def has_unused_layers(self) -> bool:
        return not self.table.keys() >= {*self.layers}


def sharing_of(model: nn.Module, recorder: Recorder, events: list[Event]) -> Sharing:
    """The calls that follow the same layer are one site, however often that layer runs."""
    path = events[0].path
    scope = next(
        (
            scope
            for scope in reversed(events[0].stack)
            if recorder.visits[scope] == 1
            and is_inside(path, scope)
            and all(scope in event.stack for event in events)
        ),
        "",
    )
    layers = {layer: relative(layer, scope) for layer in recorder.layers_in(scope)}
    sites: dict[tuple[str, int], int] = {}
    order, made = [], Counter[int]()
    for event in events:
        times = range(event.time - 1, recorder.entered.get(scope, 0) - 1, -1)
        time = next((time for time in times if recorder.finished[time] in layers), -1)
        layer = START if time < 0 else layers[recorder.finished[time]]
        order.append(sites.setdefault((layer, made[time]), len(sites)))
        made[time] += 1
    ran = [START, *(layers[layer] for layer in recorder.finished if layer in layers)]
    table: Table = dict.fromkeys(ran, ())
    for (layer, _), index in sites.items():
        table[layer] += (index,)
    parent = path.rpartition(".")[0]
    feeding = [relative(f"{scope}.{layer}".lstrip("."), parent).partition(".")[0] for layer, _ in sites]
    other_calls, methods = _read_code(model, events, feeding)
    return Sharing(scope, tuple(layers.values()), table, tuple(order), other_calls, methods)


def is_inside(path: str, module: str) -> bool:
    return path.startswith(f"{module}.") if module else bool(path)


def relative(path: str, module: str) -> str:
    return path.removeprefix(f"{module}.")


def _read_code(model: nn.Module, events: list[Event], feeding: list[str]) -> tuple[bool, frozenset[str]]:
    """Whether the code has calls that the trace didn't make, and the methods that may make any.

    `feeding` has, for each site, the holder's child that holds its layer.
    """
    parent, _, attribute = events[0].path.rpartition(".")
    holder = model.get_submodule(parent)
    if attribute.startswith(FUNCTION_PREFIX):
        name = attribute.removeprefix(FUNCTION_PREFIX)
        readers = [(holder, function_calls(name))]
        # After `self.act = F.relu`, any call of `self.act` is one of this function too.
        has_other_calls = name in _held_functions(holder)
    else:
        has_other_calls = False
        readers = [(holder, attribute_calls(attribute))]
        if parent:
            outer, _, name = parent.rpartition(".")
            readers.append((model.get_submodule(outer), attribute_calls(attribute, name)))
    made: dict[CodeType | None, set[object]] = defaultdict(set)
    for event in events:
        made[event.place[0]].add(event.place[1])
    methods = {name for event in events for name in event.functions}
    for module, count in readers:
        others = other_methods(module)
        for function in [*functions_of(module), *others]:
            counts = {code: count(function, code) for code in with_inner_code(function.__code__)}
            if not any(counts.values()):
                continue
            methods.add(function.__name__)
            if function in others:
                # It may run the same layers again, as timm's `forward_intermediates` does, or only list them.
                total = sum(1 if written == math.inf else written for written in counts.values())
                if total <= sum(layer in names_in(function) for layer in feeding):
                    continue
            has_other_calls |= any(written > len(made[code]) for code, written in counts.items())
    return has_other_calls, frozenset(methods)


def never_called(model: nn.Module, recorder: Recorder, shared: dict[str, Sharing]) -> list[str]:
    """The activations that the pass didn't call, and the unused modules whose code calls one."""
    modules = dict(model.named_modules(remove_duplicate=False))
    ran = {modules[path] for path in recorder.visits if path in modules}
    children = defaultdict(list)
    for path in filter(None, modules):
        children[path.rpartition(".")[0]].append(path)
    # A class of the user's own is known to be an activation only where one of its modules was tried.
    tried = {type(modules.get(event.path)) for event in recorder.events if event.behaviour == "activation"}

    def unused_in(path: str) -> list[str]:
        module, holder = modules[path], modules[path.rpartition(".")[0]]
        if path in shared or recognise.is_replacement(module):
            return []
        if recognise.is_plain_activation(module) or (type(module) in tried and module not in ran):
            return [] if module in ran and holder in ran else [path]  # It may have run under another name.
        inside = [name for child in children[path] for name in unused_in(child)]
        return [path] if not inside and module not in ran and _calls_old_function(module) else inside

    # Other calls may be a loss's. They are a sign of more sites only where layers went unused too.
    partly = [
        f"some calls of {path}"
        for path, sharing in shared.items()
        if sharing.has_other_calls
        and sharing.has_unused_layers
        and not (path in modules and recognise.is_replacement(modules[path]))
    ]
    return [name for child in children[""] for name in unused_in(child)] + partly


def _calls_old_function(module: nn.Module) -> bool:
    replaced = {name.removeprefix(FUNCTION_PREFIX) for name, _ in module.named_children()}
    named = {name for function in functions_of(module) for name in names_in(function)}
    return bool((named | _held_functions(module)) & (recognise.PLAIN_FUNCTIONS - replaced))


def _held_functions(module: nn.Module) -> set[str]:
    values = (value.func if isinstance(value, partial) else value for value in vars(module).values())
    return {function_name(value) for value in values if inspect.isroutine(value)}
