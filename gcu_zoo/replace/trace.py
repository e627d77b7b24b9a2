"""Find a model's activation sites, and their kinds, from one forward pass."""

import inspect
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace import recognise
from gcu_zoo.replace.adapters import Function, PerCall, function_name
from gcu_zoo.replace.copies import light_copy, map_tensors, placement, tensors_in
from gcu_zoo.replace.dataflow import Event, Recorder
from gcu_zoo.replace.isolation import isolated, users_hooks
from gcu_zoo.replace.kinds import is_site, kind_of, sets_scale
from gcu_zoo.replace.sharing import Sharing, never_called, sharing_of


@dataclass(eq=False)
class Call:
    """An activation's call after one layer, however often that layer runs.

    Modules are named by path, so it holds for any copy of the model.
    """

    name: str
    # It is None for what stays: a sigmoid gate, attention's kernel, or a function of constants.
    kind: str | None
    forced_kind: str  # It has this kind if `sites` names it all the same.
    path: str  # It is called through this attribute, or would be if it weren't a function.
    index: int  # This is its position among the calls through that attribute.
    runs: str  # It ran this module, which is inside that attribute if a `PerCall` stands there.
    norms: set[str]  # These normalisation layers feed it.
    convolutions: set[str]  # These convolutions feed it with no normalisation between.
    function: Function | None  # It is set where the code calls a function, not an attribute.
    reachable: bool  # If true, replacing the attribute changes this call.
    has_separate_backward: bool  # If true, its backward pass would keep the old function.
    modified_later: bool
    relies_on_in_place: bool
    rank: int  # Its input has so many axes.
    channels: int | None  # It is None where the data flow shows no axis of a fixed size.
    axis: int  # The channels lie on this axis, counted from the end.
    sharing: Sharing = field(repr=False)

    def holder(self, model: nn.Module) -> tuple[nn.Module, str]:
        parent, _, attribute = self.path.rpartition(".")
        return model.get_submodule(parent), attribute

    def activation(self, model: nn.Module) -> nn.Module:
        """What this call ran when it was traced. For what a replacement then put in, see `installed_at`."""
        parent, _, attribute = self.runs.rpartition(".")
        found = self.function or getattr(model.get_submodule(parent), attribute)
        return found if isinstance(found, nn.Module) else Function(found)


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
    refuse_lazy_layers(model)
    sizes = dict.fromkeys([native_size(model), 32])
    tried = [blank_images(model, size) for size in sizes] if example_inputs is None else [example_inputs]
    errors = []
    for inputs in tried:
        try:
            return _trace(model, inputs, guessed=example_inputs is None)
        except Exception as error:
            errors.append(error)
    raise TraceError(cannot_run(model, tried[0], errors[0])) from errors[0]


def cannot_run(model: nn.Module, inputs: Any, error: Exception) -> str:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors_in(inputs))
    cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
    return f"{type(model).__name__} can't run on input of shape {shapes} ({cause})."


def refuse_lazy_layers(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            "the model has lazy layers that have no weights yet. Run one batch through it first."
        )


def native_size(model: nn.Module) -> int:
    """The image size that a model declares, as timm's and the built-in ones do, or else 224."""
    size = getattr(model, "native_image_size", None)  # A loaded model's config has its training size.
    size = size or (getattr(model, "pretrained_cfg", None) or {}).get("input_size", [None])[-1]
    size = size or getattr(model, "image_size", None)
    return size if isinstance(size, int) else 224


def blank_images(model: nn.Module, size: int) -> Tensor:
    return torch.zeros((), dtype=placement(model)[1], device="cpu").expand(2, 3, size, size)


def _trace(model: nn.Module, inputs: Any, guessed: bool) -> Trace:
    recorder = _record_somehow(model, inputs, guessed)
    groups = defaultdict(list)
    for event in recorder.events:
        groups[event.path].append(event)
    shared = {path: sharing_of(model, recorder, events) for path, events in groups.items()}
    by_first_event: dict[Event, Call] = {}
    for path, events in groups.items():
        by_first_event |= _calls(events, shared[path])
    calls = Trace(by_first_event[event] for event in recorder.events if event in by_first_event)
    calls.never_called = tuple(never_called(model, recorder, shared))
    return calls


def _record_somehow(model: nn.Module, inputs: Any, guessed: bool) -> Recorder:
    """Try the cheapest and quietest way first."""
    with suppress(Exception):  # The meta device costs nothing, but lacks values and some operations.
        return _record(model, inputs, guessed, torch.device("meta"))
    gradients = hooks = False
    while True:
        try:
            return _record(model, inputs, guessed, placement(model)[0], gradients, hooks)
        except Exception as error:
            if not gradients and "grad" in str(error):  # `forward` takes a derivative.
                gradients = True
            elif not hooks and users_hooks(model):  # It needs what they do.
                hooks = True
            else:
                raise


def _record(
    model: nn.Module,
    inputs: Any,
    guessed: bool,
    device: torch.device,
    gradients: bool = False,
    hooks: bool = False,
) -> Recorder:
    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True).requires_grad_(gradients and tensor.requires_grad)

    with (
        isolated(model, quiet=not hooks),
        warnings.catch_warnings(action="ignore"),
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        private_randomness(placement(model)[0]),
    ):
        # The model's mode is set, and put back, because a closure in the copy can reach the model's layers.
        for module in model.modules():
            module.training = False
        replica = light_copy(model, copied, _needs_copy_per_place)
        for module in list(replica.modules()):
            for name, value in list(vars(module).items()):
                if inspect.isroutine(value) and function_name(value) in recognise.FUNCTIONS:
                    setattr(module, name, Function(value))
        args, kwargs = as_arguments(model, map_tensors(copied, inputs))
        recorder = Recorder(replica, model, _batch_size(model, inputs))
        output = recorder.run(replica, args, kwargs)
    # After `x.view(-1, features)` a wrong image size still runs, as a larger batch.
    if guessed and isinstance(output, Tensor) and output.ndim == 2 and len(output) != len(inputs):
        raise ValueError(f"{len(inputs)} images gave {len(output)} rows of output")
    return recorder


def _needs_copy_per_place(module: nn.Module) -> bool:
    """With a copy at each attribute, a call tells which one it came through. A `PerCall` has only one."""
    return recognise.may_be_activation(module) and not isinstance(module, PerCall)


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


def _calls(events: list[Event], sharing: Sharing) -> dict[Event, Call]:
    """The calls through one attribute, each by its first event."""
    repeats = defaultdict(list)
    for event, index in zip(events, sharing.order, strict=True):
        repeats[index].append(event)
    calls, path = {}, events[0].path
    for index, same in repeats.items():
        site = next(filter(is_site, same), None)
        event = site or same[0]
        kind = kind_of(event)
        feeders = [node for turn in same for node in turn.node.upstream(sets_scale)]
        axes = {(turn.axis, turn.shape[turn.axis]) for turn in same if turn.axis}
        axis, channels = axes.pop() if len(axes) == 1 else (-1, None)
        calls[same[0]] = Call(
            name=path if len(repeats) == 1 else f"{path}#{index}",
            kind=kind if site else None,
            forced_kind=kind,
            path=path,
            index=index,
            runs=event.runs,
            norms={node.norm for node in feeders if node.norm},
            convolutions={node.convolution for node in feeders if node.convolution},
            function=event.function,
            reachable=all(turn.reachable for turn in events),
            has_separate_backward=any(turn.has_separate_backward for turn in same),
            modified_later=any(turn.modified_later for turn in same),
            relies_on_in_place=any(turn.relies_on_in_place for turn in same),
            rank=max(len(turn.shape) for turn in same),
            channels=channels,
            axis=axis,
            sharing=sharing,
        )
    return calls
