"""What lies off the traced path: calls that only training makes, and activations that nothing called."""

import inspect
from collections import defaultdict

from torch import nn

from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, function_name
from gcu_zoo.replace.code_reading import count_written_calls, mentions
from gcu_zoo.replace.dataflow import Event, Recorder
from gcu_zoo.replace.locations import Location, agree
from gcu_zoo.replace.routes import Route


def may_differ_in_training(model: nn.Module, recorder: Recorder) -> bool:
    """Whether a module that could call an activation asks for the mode. If none does, one pass tells all."""
    callers = {event.stack[-1] for event in recorder.events}
    return any(
        mentions(module, {"training"})
        for path, module in model.named_modules()
        if path in callers or any(True for _ in module.children())
    )


def pair_up(traced: list[Event], in_training: list[Event]) -> list[int | None]:
    """For each call of one activation in training, the index of the traced call that it is, if any."""
    at_location = defaultdict(list)
    for index, event in enumerate(traced):
        at_location[event.location].append(index)
    unmade = set(range(len(traced)))
    unmade -= {
        index for location in {event.location for event in in_training} for index in at_location[location]
    }
    order: list[int | None] = []
    turns: dict[Location, int] = defaultdict(int)
    for event in in_training:
        if indices := at_location[event.location]:
            order.append(indices[turns[event.location] % len(indices)])
            turns[event.location] += 1
            continue
        same_code = [
            at for at, other in enumerate(traced) if agree(other.location[-other.depth :], event.location)
        ]
        # An `if self.training` may have the same layer and its activation written out in both branches.
        same_layers = [at for at in sorted(unmade) if traced[at].layers == event.layers]
        order.append(next(iter([*(at for at in same_code if at in unmade), *same_layers, *same_code]), None))
        unmade.discard(order[-1])
    return order


def route_table(
    traced: list[Event], in_training: list[Event], order: list[int | None]
) -> dict[Location, Route]:
    table: dict[Location, Route] = {}
    for events, targets in (in_training, order), (traced, range(len(traced))):
        turns = defaultdict(list)
        for event, target in zip(events, targets, strict=True):
            turns[event.location].append(target)
        table = {event.location: Route(tuple(turns[event.location]), event.depth) for event in events} | {
            location: route for location, route in table.items() if location not in turns
        }
    return table


def has_unmade_calls(holder: nn.Module, attribute: str, events: list[Event]) -> bool:
    """Whether other arguments, such as labels, could make a module call this activation in more places."""
    if len(inspect.signature(type(holder).forward).parameters) <= 2:
        return False
    name = attribute.removeprefix(FUNCTION_PREFIX)
    made = {event.location[-1:] for event in events}
    return count_written_calls(holder, name, on_self=name == attribute) > len(made)


def never_called(model: nn.Module, recorders: list[Recorder]) -> list[str]:
    """The activations that no pass called, and the unused modules whose code calls one."""
    modules = dict(model.named_modules(remove_duplicate=False))
    ran = {modules[path] for recorder in recorders for path in recorder.visits if path in modules}
    events, children = defaultdict(list), defaultdict(list)
    for event in (event for recorder in recorders for event in recorder.events):
        events[event.path].append(event)
    for path in filter(None, modules):
        children[path.rpartition(".")[0]].append(path)
    # A class of the user's own is known to be an activation only where one of its modules was tried.
    tried = {type(modules.get(path)) for path in events if events[path][0].behaviour != "squashing"}

    def unused_in(path: str) -> list[str]:
        module, holder = modules[path], modules[path.rpartition(".")[0]]
        if path in events or recognise.is_replacement(module):
            return []
        if recognise.is_plain_activation(module) or (type(module) in tried and module not in ran):
            return [] if module in ran and holder in ran else [path]  # It may have run under another name.
        inside = [name for child in children[path] for name in unused_in(child)]
        return [path] if not inside and module not in ran and _calls_old_function(module) else inside

    names = [name for child in children[""] for name in unused_in(child)]
    for path, group in events.items():
        parent, _, attribute = path.rpartition(".")
        if group[0].function and path not in modules and has_unmade_calls(modules[parent], attribute, group):
            # They may be a loss's. They are a sign of more sites only where layers went unused too.
            layers = (layer for layer in modules[parent].modules() if list(layer.parameters(recurse=False)))
            if not ran.issuperset(layers):
                names.append(f"some calls of {path}")
    return names


def _calls_old_function(module: nn.Module) -> bool:
    replaced = {name.removeprefix(FUNCTION_PREFIX) for name, _ in module.named_children()}
    functions = recognise.FUNCTIONS - recognise.SQUASHING_FUNCTIONS - replaced
    held = {function_name(value) for value in vars(module).values() if inspect.isroutine(value)}
    return bool(held & functions) or mentions(module, functions)
