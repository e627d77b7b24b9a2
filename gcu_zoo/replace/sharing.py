"""The calls that go through one attribute: which are one site, and whether the code has more of them."""

import inspect
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FunctionType

from torch import nn

from gcu_zoo.compat.torch_internals import child_table
from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, function_name
from gcu_zoo.replace.code_reading import ANY, SELF, Use, functions_of, names_in, other_methods, uses_in
from gcu_zoo.replace.dataflow import Event, Recorder
from gcu_zoo.replace.routes import START, Table

# A finder lists the uses of one activation in a function's code.
Finder = Callable[[FunctionType], list[Use]]


@dataclass(frozen=True)
class Sharing:
    """What all the calls through one attribute have in common. Layers are named from the scope."""

    scope: str  # This is the innermost module that runs once, holds the attribute and makes all its calls.
    layers: tuple[str, ...]  # These are all the layers in the scope, whether they ran or not.
    table: Table
    order: tuple[int, ...]  # This has the site of each call that the trace made.
    has_other_calls: bool  # If true, the code has calls that the trace didn't make.
    methods: frozenset[str]  # Where the activation is a function, these methods may call it.
    bypasses: dict[int, str]  # By site: a method that gives its layer the old activation in another way.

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
    feeding = [relative(f"{scope}.{layer}".lstrip("."), path.rpartition(".")[0]) for layer, _ in sites]
    other_calls, methods = _read_code(model, events, feeding)
    bypasses = dict(_bypasses(model, recorder, events[0], feeding))
    return Sharing(scope, tuple(layers.values()), table, tuple(order), other_calls, methods, bypasses)


def is_inside(path: str, module: str) -> bool:
    return path.startswith(f"{module}.") if module else bool(path)


def relative(path: str, module: str) -> str:
    return path.removeprefix(f"{module}.")


def _read_code(model: nn.Module, events: list[Event], feeding: list[str]) -> tuple[bool, frozenset[str]]:
    """Whether the code has calls that the trace didn't make, and the methods that may make any.

    `feeding` has each site's layer, named from the module that holds the activation.
    """
    path, layers = events[0].path, [layer.partition(".")[0] for layer in feeding]
    traced = {place for event in events for place in event.places}
    methods = {code.co_name for code, _, _ in traced}
    # After `self.act = F.relu`, any call of `self.act` is one of this function too.
    parent, _, attribute = path.rpartition(".")
    has_other_calls = attribute in {
        FUNCTION_PREFIX + name for name in _held_functions(model.get_submodule(parent))
    }
    for module, find in _finders(model, path):
        used, others = functions_of(module), other_methods(module)
        # A helper that names no layer is one more way to write the activation.
        helpers = {f.__name__ for f in used if find(f) and names_in(f).isdisjoint(layers)} - {"forward"}
        for function in [*used, *others]:
            uses = find(function) + _uses_named(helpers, function)
            if uses:
                methods.add(function.__name__)
            # Another method may run the same layers again, as timm's `forward_intermediates` does.
            if function in used or len(uses) > sum(layer in names_in(function) for layer in layers):
                has_other_calls |= any(use.place not in traced for use in uses)
    return has_other_calls, frozenset(methods)


def _finders(model: nn.Module, path: str) -> Iterator[tuple[nn.Module, Finder]]:
    """A function is called by its own module's code, and an attribute by that of any module around it."""
    *outer, attribute = steps = path.split(".")
    modules = [model.get_submodule(".".join(outer[:depth])) for depth in range(len(steps))]
    if attribute.startswith(FUNCTION_PREFIX):
        yield modules[-1], partial(_function_uses, modules[-1], attribute.removeprefix(FUNCTION_PREFIX))
        return
    ways = [
        {name, ANY, str(int(name) - len(child_table(module))) if name.isdigit() else name}
        for module, name in zip(modules, steps, strict=True)
    ]
    if not all(map(recognise.may_be_activation, modules[-1].children())):
        ways[-1].remove(ANY)  # `self.layers[i]` runs the layers in turn.
    for depth, module in enumerate(modules):
        yield module, partial(_attribute_uses, ways[depth:])


def _attribute_uses(ways: list[set[str]], function: FunctionType) -> list[Use]:
    """`ways` has the spellings of each step from `self` to the attribute."""
    return [
        use
        for use in (uses_in(function) if names_in(function) & ways[0] else ())
        if len(use.names) == len(ways) + 1 and all(map(set.__contains__, [{SELF}, *ways], use.names))
    ]


def _function_uses(holder: nn.Module, name: str, function: FunctionType) -> list[Use]:
    """`F.<name>`, `x.<name>_`, a global that stands for that function, and so on."""
    named = {key: function.__globals__.get(key) for key in names_in(function)}
    aliases = {
        key for key, value in named.items() if inspect.isroutine(value) and function_name(value) == name
    }
    uses = _uses_named({name, f"{name}_", *aliases}, function)
    return [use for use in uses if use.names[:-1] != (SELF,) or not hasattr(holder, use.names[-1])]


def _uses_named(names: set[str], function: FunctionType) -> list[Use]:
    return [use for use in uses_in(function) if use.names[-1] in names] if names & names_in(function) else []


def _bypasses(
    model: nn.Module, recorder: Recorder, event: Event, feeding: list[str]
) -> Iterator[tuple[int, str]]:
    """Untraced code such as `F.relu(self.a(x))`, where the trace saw `self.relu(self.a(x))`."""
    parent, _, attribute = event.path.rpartition(".")
    holder, label = model.get_submodule(parent), event.node.label
    finders: list[Finder] = [
        partial(_attribute_uses, [{name}])
        for name, child in holder.named_children()
        if name != attribute
        and recognise.is_known_activation(child)
        and recognise.activation_label(child) == label
    ]
    if not attribute.startswith(FUNCTION_PREFIX):
        finders.append(partial(_function_uses, holder, "silu" if label == "swish" else label))
    sites = {(SELF, *layer.split(".")): index for index, layer in enumerate(feeding)}
    for function in [*functions_of(holder), *other_methods(holder)]:
        for use in (use for find in finders for use in find(function) if use.argument in sites):
            if use.place and not any(use.place in other.places for other in recorder.events):
                yield sites[use.argument], function.__qualname__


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
