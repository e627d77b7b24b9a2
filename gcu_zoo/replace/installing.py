"""Put new activations into a model, at the sites that a trace found."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from torch import nn

from gcu_zoo.activations.matched import Matched
from gcu_zoo.compat.torch_internals import before_loading, share_hooks
from gcu_zoo.replace.adapters import FUNCTION_PREFIX, InPlaceSafe, PerCall, unwrapped
from gcu_zoo.replace.old_models import accept_a_state_per_turn
from gcu_zoo.replace.recognise import ARGUMENTS_MARK
from gcu_zoo.replace.rerouting import function_routes, reroute
from gcu_zoo.replace.routes import Routes, Table
from gcu_zoo.replace.sharing import relative
from gcu_zoo.replace.trace import Call
from gcu_zoo.replace.transformers_models import record_when_saved


def install(
    model: nn.Module, calls: list[Call], replacements: Mapping[Call, nn.Module], *, apart: bool = False
) -> None:
    """`calls` is the whole trace, of this model or of one that it is a copy of.

    With `apart`, each site keeps a module of its own even where one would do for all.
    """
    by_path = defaultdict(list)
    for call in calls:
        by_path[call.path].append(call)
    for path in dict.fromkeys(call.path for call in replacements):
        _install(model, by_path[path], replacements, apart)
    if replacements:
        _leave_fused_transformer_path(model)
        record_when_saved(model)


def installed_at(model: nn.Module, call: Call) -> nn.Module | None:
    """The module that `install` put at a site, or the one that it left there. None for a function."""
    found = getattr(*call.holder(model), None)
    if isinstance(found, PerCall):
        found = found.calls[call.index % len(found.calls)]
    return unwrapped(found) if isinstance(found, nn.Module) else None


def _install(
    model: nn.Module, calls: list[Call], replacements: Mapping[Call, nn.Module], apart: bool
) -> None:
    """Put the new activations at the one attribute that all of `calls` go through.

    It is a plain module if every call that the code can make gets the same one. Otherwise routes choose.
    """
    first, sharing = calls[0], calls[0].sharing
    (holder, attribute), scope = first.holder(model), model.get_submodule(sharing.scope)
    old, is_function = getattr(holder, attribute, None), attribute.startswith(FUNCTION_PREFIX)
    activations = [
        _fitted(replacements[call], call, call.activation(model))
        if call in replacements
        else call.activation(model)
        for call in calls
    ]
    table = dict(sharing.table)
    old_routes = function_routes(holder, attribute) or getattr(old, "routes", None)
    if isinstance(old_routes, Routes) and isinstance(old, nn.Module):
        _keep_other_layers(old, old_routes, sharing.layers, table, activations)
        old_routes.stop_watching(model)
    is_uniform = all(call in replacements for call in calls) and len(set(map(_form, activations))) == 1
    if is_uniform and not apart and not activations[0].state_dict():
        activations, table = activations[:1], {layer: (0,) * len(table[layer]) for layer in table}

    new, routes, untraced = activations[0], None, None
    if len(activations) > 1 or sharing.has_other_calls:
        routes = Routes(first.path, table, sharing.has_other_calls)
        routes.watch(scope, sharing.layers, is_function and scope is holder)
        if not is_function and (sharing.has_other_calls or sharing.has_unused_layers):
            untraced = old.untraced if hasattr(old, "untraced") else first.activation(model)  # type: ignore[union-attr]
        if len(activations) > 1 or not is_function:
            new = PerCall(activations, routes, untraced)
    if isinstance(old, PerCall):
        share_hooks(old, new)
    if isinstance(old, nn.Module) and not isinstance(old, Matched) and old is not untraced:
        _keep_keys(old, new)
    setattr(holder, attribute, new.train(getattr(old, "training", holder.training)))
    if isinstance(holder, nn.TransformerDecoderLayer):
        vars(holder)[attribute] = new  # Otherwise a copy or a pickle of the layer goes back to ReLU.
    if is_function:
        reroute(holder, attribute, routes, sharing.methods)
    if len(sharing.order) > len(calls) and new.state_dict():
        path = relative(first.path, sharing.scope)
        before_loading(scope, partial(accept_a_state_per_turn, path, sharing.order))


def _keep_other_layers(
    old: nn.Module, routes: Routes, layers: tuple[str, ...], table: Table, activations: list[nn.Module]
) -> None:
    """Add what an earlier replacement gave to layers that this trace didn't reach."""
    for layer, targets in routes.table.items():
        if layer in layers and not table.get(layer):
            table[layer] = tuple(range(len(activations), len(activations) + len(targets)))
            activations += [old.calls[index] if isinstance(old, PerCall) else old for index in targets]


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
