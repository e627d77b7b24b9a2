"""Build the requested activation for a site, and tell whether the site has it already."""

from typing import Any

import torch
from torch import nn

from gcu_zoo.activations.registry import is_registered
from gcu_zoo.activations.sources import PlainFunction, Source, build, site_arguments
from gcu_zoo.errors import InputError
from gcu_zoo.replace.adapters import Function
from gcu_zoo.replace.copies import placement, private_randomness
from gcu_zoo.replace.recognise import ARGUMENTS_MARK, NAME_MARK, activation_label
from gcu_zoo.replace.request import Request
from gcu_zoo.replace.trace import Call


def arguments_by_kind(request: Request) -> dict[str, dict[str, Any]]:
    """`activation_args` go to each of the requested activations that takes them. One must."""
    arguments, refusals = {}, []
    for kind, name in request.wanted.items():
        try:
            with private_randomness(torch.device("cpu")):
                _try_out(name, request.sources[kind], request.activation_args)
            arguments[kind] = request.activation_args
        except InputError as error:
            arguments[kind] = {}
            refusals.append(error)
    if len(refusals) == len(arguments):
        raise refusals[0]
    return arguments


def _try_out(name: str, source: Source, arguments: dict[str, Any]) -> None:
    """torch's activations look at their arguments only when they are called."""
    module = build(name, source, arguments)
    try:
        module.eval().forward(torch.zeros(2, 2, 2, 2))
    except Exception as error:  # other errors may come from the shape, which is a guess
        if arguments and isinstance(error, TypeError):
            raise InputError(f"activation {name!r} can't run with arguments {arguments}: {error}") from error


def new_activation(
    model: nn.Module, call: Call, name: str, source: Source, arguments: dict[str, Any]
) -> nn.Module:
    arguments = site_arguments(source, call.channels or 1, call.axis) | arguments
    module = build(name, source, arguments).to(*placement(model))
    vars(module).update({NAME_MARK: name, ARGUMENTS_MARK: arguments})
    return module


def same_activation(old: nn.Module, new: nn.Module, source: Source) -> bool:
    """Whether `new`, which `source` built, would change nothing but what `old` has learnt."""
    if (name := activation_label(new)) != activation_label(old):
        return False
    if not is_registered(name) and not _is_built_by(old, source):
        return False  # Two functions may have one name, as all lambdas do.
    if isinstance(old, Function):
        return not old.args and old.kwargs.keys() <= {"inplace"} and not getattr(new, ARGUMENTS_MARK)
    if hasattr(old, ARGUMENTS_MARK):
        return type(old) is type(new) and getattr(old, ARGUMENTS_MARK) == getattr(new, ARGUMENTS_MARK)
    settings = [
        key for key, value in vars(new).items() if isinstance(value, str | float | int) and key[0] != "_"
    ]
    return all(getattr(old, key, None) == getattr(new, key) for key in {*settings} - {"inplace", "training"})


def _is_built_by(module: nn.Module, source: Source) -> bool:
    return source is (module.function if isinstance(module, Function | PlainFunction) else type(module))
