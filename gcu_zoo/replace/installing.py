"""Put new activations into a model, at the sites that a trace found."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from torch import nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.compat.torch_internals import share_hooks
from gcu_zoo.replace.adapters import InPlaceSafe, PerCall, unwrapped
from gcu_zoo.replace.locations import Location, agree, method_names
from gcu_zoo.replace.recognise import ARGUMENTS_MARK
from gcu_zoo.replace.rerouting import cover, function_routes, set_function_routes
from gcu_zoo.replace.routes import Route, Routes
from gcu_zoo.replace.trace import Call
from gcu_zoo.replace.transformers_models import record_when_saved


def install(model: nn.Module, calls: list[Call], replacements: Mapping[Call, nn.Module]) -> None:
    """`calls` is the whole trace, of this model or of one that it is a copy of."""
    by_path = defaultdict(list)
    for call in calls:
        by_path[call.path].append(call)
    for path in dict.fromkeys(call.path for call in replacements):
        _install(model, by_path[path], replacements)
    if replacements:
        _leave_fused_transformer_path(model)
        record_when_saved(model)


def installed_at(model: nn.Module, call: Call) -> nn.Module | None:
    """The module that `install` put at a site, or the one that it left there. None for a function."""
    found = getattr(*call.holder(model), None)
    if isinstance(found, PerCall):
        found = call.within(found)
    return unwrapped(found) if isinstance(found, nn.Module) else None


def _install(model: nn.Module, calls: list[Call], replacements: Mapping[Call, nn.Module]) -> None:
    """Put the new activations at the one attribute that all of `calls` go through."""
    first = calls[0]
    (holder, attribute), scope = first.holder(model), model.get_submodule(first.scope)
    old = getattr(holder, attribute, None)
    old_routes = function_routes(holder, attribute) or (old.routes if isinstance(old, PerCall) else None)
    is_function = any(call.function for call in calls) or function_routes(holder, attribute) is not None
    modules = [
        _fitted(replacements[call], call, call.activation(model))
        if call in replacements
        else call.activation(model)
        for call in calls
    ]
    forms = {(_form(module), call in replacements) for module, call in zip(modules, calls, strict=True)}
    table = dict(first.table)
    if old_routes and isinstance(old, nn.Module):
        _keep_other_routes(old, old_routes, table, modules)
        forms |= {(_form(module), True) for module in modules[len(calls) :]}
    if len(forms) == 1 and not modules[0].state_dict():  # One module serves all the calls.
        modules = modules[:1]
        table = {location: _renumbered(route, lambda _: 0) for location, route in table.items()}
    routes = None
    if (
        is_function
        or old_routes
        or first.has_untraced_calls
        or (len(modules) > 1 and not first.can_be_counted)
    ):
        expected = min(len(calls), old_routes.expected) if old_routes else len(calls)
        routes = Routes(first.path, table, expected)

    new, untraced = modules[0], None
    if routes and not is_function:
        untraced = getattr(old, "untraced", None) if isinstance(old, PerCall) else None
        untraced = first.activation(model) if untraced is None else untraced
        new = PerCall(modules, routes, untraced)
    elif len(modules) > 1:
        new = PerCall(modules, routes)
        if not routes:
            new.count_within(scope, first.path.removeprefix(f"{first.scope}."))
    if isinstance(old, PerCall):
        share_hooks(old, new)
    if isinstance(old, nn.Module) and not isinstance(old, Matched) and old is not untraced:
        _keep_keys(old, new)
    setattr(holder, attribute, new.train(getattr(old, "training", holder.training)))
    if isinstance(holder, nn.TransformerDecoderLayer):
        vars(holder)[attribute] = new  # Otherwise a copy or a pickle of the layer goes back to ReLU.
    if routes:
        if is_function:
            set_function_routes(holder, attribute, routes)
        # The holder's methods may also be called directly, from outside its scope.
        methods = {name for location in table for name in method_names(location)}
        cover(holder, methods, routes, is_scope=False, outdated=old_routes)
        cover(scope, (), routes, is_scope=True, outdated=old_routes)


def _keep_other_routes(
    old: nn.Module, routes: Routes, table: dict[Location, Route], modules: list[nn.Module]
) -> None:
    """Add what an earlier replacement installed on paths that this trace didn't take."""

    def kept(index: int) -> int:
        module = old.activation_for(index) if isinstance(old, PerCall) else old
        if module not in modules:
            modules.append(module)
        return modules.index(module)

    traced = [location for location, route in table.items() if set(route.targets) != {None}]
    for location, route in routes.table.items():
        if not any(agree(location, other) for other in traced):
            table[location] = _renumbered(route, kept)


def _renumbered(route: Route, number: Callable[[int], int]) -> Route:
    return Route(tuple(None if index is None else number(index) for index in route.targets), route.depth)


def _form(module: nn.Module) -> str:
    """Equal for modules that do the same. Arguments differ where a factory asked for the channel count."""
    return repr(
        (module, getattr(module, "write_back", None), getattr(unwrapped(module), ARGUMENTS_MARK, None))
    )


def _fitted(activation: nn.Module, call: Call, old: nn.Module) -> nn.Module:
    """The new activation with the old one's hooks, and safe among the in-place code around it."""
    if unwrapped(old) not in activation.modules():  # A watcher runs the old one, and so its hooks.
        share_hooks(unwrapped(old), activation)
    if call.modified_later or call.relies_on_in_place:
        activation = InPlaceSafe(activation, write_back=call.relies_on_in_place)
    if isinstance(old, InPlaceSafe):
        share_hooks(old, activation)
    return activation


def _keep_keys(old: nn.Module, new: nn.Module) -> None:
    """A learnable activation's values stay behind as buffers, so that the model's checkpoints still load."""
    for key, value in old.state_dict().items():
        if "." not in key and not hasattr(new, key):
            new.register_buffer(key, value)


def _leave_fused_transformer_path(model: nn.Module) -> None:
    """In eval mode, torch's encoder runs a fused kernel with ReLU or GELU built in."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
