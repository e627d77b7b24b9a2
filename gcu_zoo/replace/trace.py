"""Find a model's activation sites, and their kinds, from one forward pass."""

import inspect
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import BatchNorm, tree_map_only
from gcu_zoo.errors import InputError
from gcu_zoo.replace import other_paths, recognise
from gcu_zoo.replace.adapters import Function, PerCall, function_name
from gcu_zoo.replace.copies import light_copy, placement, private_randomness
from gcu_zoo.replace.dataflow import ACTIVATION, Event, Node, Recorder, tensors_in
from gcu_zoo.replace.isolation import isolated, users_hooks
from gcu_zoo.replace.locations import Location
from gcu_zoo.replace.routes import Route

KINDS = ("conv", "gate", "dense")


@dataclass(eq=False)
class Call:
    """One call of an activation. Modules are named by path, so it holds for any copy of the model."""

    name: str
    kind: str | None  # None for what stays: a sigmoid gate, attention's kernel, a function of constants
    path: str  # the attribute that it is called through, or would be for a function
    index: int  # among the calls through that attribute
    scope: str  # the innermost module that runs once and makes all those calls
    norms: set[str]  # the normalisation layers that feed it
    convolutions: set[str]  # those that feed it with no normalisation between
    function: Function | None  # set where the code calls a function, not an attribute
    method: str  # of the module that calls that function
    reachable: bool  # whether replacing the attribute changes this call
    modified_later: bool
    relies_on_in_place: bool
    rank: int  # of its input
    channels: int | None  # None where the data flow shows no axis of a fixed size
    axis: int  # that of the channels, counted from the end
    location: Location = ()
    turn: int = 0  # among the calls at that location
    # The rest describes all the calls through that attribute, those in training mode included.
    table: dict[Location, Route] = field(default_factory=dict, repr=False)  # leads to their indices
    can_be_counted: bool = True  # whether training makes them as they were traced, if it makes any
    has_untraced_calls: bool = False  # whether there are others, which are no sites

    def holder(self, model: nn.Module) -> tuple[nn.Module, str]:
        parent, _, attribute = self.path.rpartition(".")
        return model.get_submodule(parent), attribute

    def activation(self, model: nn.Module) -> nn.Module:
        """What this call runs now."""
        found = self.function or getattr(*self.holder(model))
        if isinstance(found, PerCall):
            return self.within(found)
        return found if isinstance(found, nn.Module) else Function(found)

    def within(self, shared: PerCall) -> nn.Module:
        """The activation that a shared module gives this call."""
        index = shared.routes.target_at(self.location, self.turn) if shared.routes else self.index
        return shared.activation_for(
            index if index is not None or hasattr(shared, "untraced") else self.index
        )


class Trace(list[Call]):
    """The calls in forward order, with the names of the activations that nothing called."""

    never_called: tuple[str, ...] = ()


class TraceError(InputError):
    """The model could not be run on the input."""

    def __init__(self, summary: str) -> None:
        super().__init__(f"{summary} Pass example_inputs: a batch that the model takes.")
        self.summary = summary


def trace(model: nn.Module, example_inputs: Any = None) -> list[Call]:
    """Every activation call in eval mode, in forward order. The model and the RNG are left untouched."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise InputError(
            "a TorchScript module can't be changed. Replace its activations before scripting it."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            "the model has lazy layers that have no weights yet. Run one batch through it first."
        )
    tried = [example_inputs] if example_inputs is not None else _default_inputs(model)
    errors = []
    for inputs in tried:
        try:
            return _trace(model, inputs, guessed=example_inputs is None)
        except Exception as error:
            errors.append(error)
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(tried[0]))
    cause = f"{type(errors[0]).__name__}: {str(errors[0]).rstrip('.')}"
    raise TraceError(f"{type(model).__name__} can't run on input of shape {shapes} ({cause}).") from errors[0]


def activation_modules(model: nn.Module, images: Tensor) -> list[tuple[str, nn.Module, int]]:
    """(site name, module, which of its calls) for each conv site that is a module, in forward order."""
    calls = trace(model, images)
    kinds = {call.name: call.kind for call in calls}
    with suppress(TraceError):  # small images make late maps look pooled
        kinds.update({call.name: call.kind for call in trace(model)})
    found, made = [], Counter[nn.Module]()
    for call in calls:
        if not call.function and isinstance(module := getattr(*call.holder(model)), nn.Module):
            if kinds[call.name] == "conv":
                found.append((call.name, module, made[module]))
            made[module] += 1
    return found


def native_size(model: nn.Module) -> int:
    """The image size that a model declares, as timm's and the built-in ones do, or else 224."""
    size = getattr(model, "native_image_size", None)  # a loaded model's config has its training size
    size = size or (getattr(model, "pretrained_cfg", None) or {}).get("input_size", [None])[-1]
    size = size or getattr(model, "image_size", None)
    return size if isinstance(size, int) else 224


def blank_images(model: nn.Module, size: int) -> Tensor:
    return torch.zeros((), dtype=placement(model)[1]).expand(2, 3, size, size)


def _default_inputs(model: nn.Module) -> list[Tensor]:
    return [blank_images(model, size) for size in dict.fromkeys([native_size(model), 32])]


@dataclass(frozen=True)
class _Conditions:
    """How a pass is run."""

    device: torch.device
    gradients: bool = False
    users_hooks: bool = False
    training: bool = False


def _trace(model: nn.Module, inputs: Any, guessed: bool) -> Trace:
    recorders = [_record_somehow(model, inputs, guessed, training=False)]
    if other_paths.may_differ_in_training(model, recorders[0]):
        with suppress(Exception):  # In training it may need more input, such as targets.
            recorders.append(_record_somehow(model, inputs, False, training=True))
    calls = Trace(_calls(model, *recorders))
    calls.never_called = tuple(other_paths.never_called(model, recorders))
    return calls


def _record_somehow(model: nn.Module, inputs: Any, guessed: bool, training: bool) -> Recorder:
    """Try the cheapest and quietest way first."""
    with suppress(Exception):  # The meta device costs nothing, but lacks values and some operations.
        return _record(model, inputs, guessed, _Conditions(torch.device("meta"), training=training))
    conditions = _Conditions(placement(model)[0], training=training)
    while True:
        try:
            return _record(model, inputs, guessed, conditions)
        except Exception as error:
            if not conditions.gradients and "grad" in str(error):  # `forward` takes a derivative.
                conditions = replace(conditions, gradients=True)
            elif not conditions.users_hooks and not training and users_hooks(model):  # It needs what they do.
                conditions = replace(conditions, users_hooks=True)
            else:
                raise


def _record(model: nn.Module, inputs: Any, guessed: bool, conditions: _Conditions) -> Recorder:
    def copied(tensor: Tensor) -> Tensor:
        needs_gradient = conditions.gradients and tensor.requires_grad
        return tensor.detach().to(conditions.device, copy=True).requires_grad_(needs_gradient)

    def copied_argument(value: Any) -> Any:
        if isinstance(value, Mapping) and not isinstance(value, dict):
            return type(value)(copied_argument(dict(value)))  # type: ignore[call-arg]
        return tree_map_only(Tensor, copied, value)

    with (
        isolated(model, quiet=not conditions.users_hooks),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.set_grad_enabled(conditions.gradients),
        private_randomness(placement(model)[0]),
    ):
        # The model's mode is set, and put back, because a closure in the copy can reach the model's layers.
        for module in model.modules():  # Batch norm can't train on one example, and calls nothing.
            module.training = conditions.training and not isinstance(module, BatchNorm)
        twin = light_copy(model, copied, _needs_copy_per_place)
        for module in list(twin.modules()):
            for name, value in list(vars(module).items()):
                if inspect.isroutine(value) and function_name(value) in recognise.FUNCTIONS:
                    setattr(module, name, Function(value))
        args, kwargs = as_arguments(model, inputs)
        args, kwargs = tuple(map(copied_argument, args)), copied_argument(kwargs)
        recorder = Recorder(twin, model, _batch_size(model, inputs))
        output = recorder.run(twin, args, kwargs)
    # After `x.view(-1, features)` a wrong image size still runs, as a larger batch.
    if guessed and isinstance(output, Tensor) and output.ndim == 2 and len(output) != len(inputs):
        raise ValueError(f"{len(inputs)} images gave {len(output)} rows of output")
    return recorder


def _needs_copy_per_place(module: nn.Module) -> bool:
    return recognise.may_be_activation(module) and not isinstance(
        module, PerCall
    )  # Its hooks name one object.


def as_arguments(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple is the arguments and a mapping the keyword arguments, unless `forward` takes it whole."""
    with suppress(TypeError):
        if isinstance(inputs, tuple | Mapping):
            args, kwargs = (inputs, {}) if isinstance(inputs, tuple) else ((), dict(inputs))
            inspect.signature(type(model).forward).bind(model, *args, **kwargs)
            return args, kwargs
    return (inputs,), {}


def _batch_size(model: nn.Module, inputs: Any) -> int:
    shape = next((tensor.shape for tensor in tensors_in(inputs) if tensor.ndim > 1), (1,))
    sequence_first = any(getattr(module, "batch_first", True) is False for module in model.modules())
    return min(shape[:2]) if sequence_first else shape[0]


def _calls(model: nn.Module, recorder: Recorder, in_training: Recorder | None = None) -> list[Call]:
    groups, training_groups = _by_path(recorder), _by_path(in_training)
    visits, training_visits = Counter(recorder.visits), Counter(in_training.visits if in_training else ())
    calls = {}
    for path, group in groups.items():
        training_group = training_groups[path]
        order = other_paths.pair_up(group, training_group)
        parent, _, attribute = path.rpartition(".")
        has_untraced_calls = None in order or (
            not group[0].function
            and other_paths.has_unmade_calls(model.get_submodule(parent), attribute, group + training_group)
        )
        # The scope must also hold the calls that stay, to tell them from the traced ones.
        held = group + training_group if None in order else group
        scopes = [
            scope
            for scope in group[0].stack
            if visits[scope] == 1 and all(scope in event.stack for event in held)
        ]
        repeats = max(training_visits[scopes[-1]] if scopes else 1, 1)
        can_be_counted = order in ([], list(range(len(group))) * repeats)
        table, turns = other_paths.route_table(group, training_group, order), Counter[Location]()
        reachable = all(event.reachable for event in group)
        for index, event in enumerate(group):
            feeders = list(event.node.upstream(_sets_scale))
            calls[event] = Call(
                name=path if len(group) == 1 else f"{path}#{index}",
                kind=_kind(event),
                path=path,
                index=index,
                scope=scopes[-1] if scopes else "",
                norms={node.norm for node in feeders if node.norm},
                convolutions={node.convolution for node in feeders if node.convolution},
                function=event.function,
                method=event.method,
                reachable=reachable,
                modified_later=event.modified_later,
                relies_on_in_place=event.relies_on_in_place,
                rank=len(event.shape),
                channels=event.shape[event.axis] if event.axis else None,
                axis=event.axis or -1,
                location=event.location,
                turn=turns[event.location],
                table=table,
                can_be_counted=can_be_counted,
                has_untraced_calls=has_untraced_calls,
            )
            turns[event.location] += 1
    return [calls[event] for event in recorder.events]


def _by_path(recorder: Recorder | None) -> dict[str, list[Event]]:
    groups = defaultdict(list)
    for event in recorder.events if recorder else ():
        groups[event.path].append(event)
    return groups


def _sets_scale(node: Node) -> bool:
    return node.norm is not None or node.is_layer or node.op == ACTIVATION


def _kind(event: Event) -> str | None:
    if not event.node.parents:
        return None
    users = list(event.node.downstream(lambda node: _sets_scale(node) or node.is_product or node.is_index))
    feeds_layer = any(node.is_layer and not node.is_product or node.norm for node in users)
    if not feeds_layer and (event.behaviour == "squashing" or any(node.is_attention for node in users)):
        return None
    if event.spatial:
        return "conv"
    # A detector's boxes go on to pick parts of maps, which is not gating them.
    later = event.node.downstream(
        lambda node: event.node.per_region and (node.is_index or node.pools_regions)
    )
    return (
        "gate"
        if any(node.joins_map and not (event.node.per_region and node.pools_regions) for node in later)
        else "dense"
    )
