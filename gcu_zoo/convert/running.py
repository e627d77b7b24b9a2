"""Run a model on its inputs, which are a tensor, a tuple of arguments or a dict of keyword arguments."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from inspect import Parameter, signature
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import tree_leaves, tree_map_only
from gcu_zoo.errors import InputError, out_of_memory
from gcu_zoo.replace.copies import placement, tensors_in
from gcu_zoo.replace.trace import as_arguments, cannot_run

# What one batch may hold. A token stands for a whole vector, so tokens are far fewer than pixels' values.
_MOST_VALUES, _MOST_TOKENS = 64 * 3 * 224 * 224, 2048
_ROUNDING = 1e-3  # Rounding may change a tensor by this share of its norm.


def tensors_of(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def with_tensors(inputs: Any, tensors: Iterable[Tensor]) -> Any:
    """The same structure, with `tensors` in the places of its own."""
    remaining = iter(tensors)
    return tree_map_only(Tensor, lambda _: next(remaining), inputs)


def named_tensors(model: nn.Module, inputs: Any) -> list[tuple[str, Tensor]]:
    """What `tensors_of` gives, each with the name of the argument that holds it."""
    if not isinstance(inputs, dict):
        names = [parameter.name for parameter in parameters_of(type(model).forward)]
        values = inputs if isinstance(inputs, tuple) else (inputs,)
        inputs = {names[at] if at < len(names) else f"argument {at}": v for at, v in enumerate(values)}
    return [(str(name), tensor) for name, value in inputs.items() for tensor in tensors_of(value)]


@lru_cache(maxsize=1)
def parameters_of(forward: Callable[..., Any]) -> list[Parameter]:
    return list(signature(forward).parameters.values())[1:]


def count_of(inputs: Any) -> int:
    return next(len(tensor) for tensor in tensors_of(inputs) if tensor.ndim)


def has_rows(inputs: Any) -> bool:
    """Whether the inputs are all tensors of one length."""
    leaves = tree_leaves(inputs)
    return all(isinstance(x, Tensor) and x.ndim for x in leaves) and len(set(map(len, leaves))) == 1


def rows_of(inputs: Any, rows: slice | list[int]) -> Any:
    return tree_map_only(Tensor, itemgetter(rows), inputs)


def split(inputs: Any, size: int) -> Iterable[Any]:
    return (rows_of(inputs, slice(start, start + size)) for start in range(0, count_of(inputs), size))


def room_for(inputs: Any) -> int:
    """How many inputs like these one batch has room for."""
    first = next(tensor for tensor in tensors_of(inputs) if tensor.ndim)
    room = _MOST_VALUES if first.is_floating_point() else _MOST_TOKENS
    return max(1, room // max(first.shape[1:].numel(), 1))


def run_on(model: nn.Module, inputs: Any) -> list[Tensor]:
    """All the floating-point outputs but scalars, such as a loss. The model gets a copy of the inputs."""
    device, dtype = placement(model)
    placed = tree_map_only(
        Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True), inputs
    )
    args, kwargs = as_arguments(model, placed)
    try:
        found = tensors_in(model(*args, **kwargs))
    except Exception as error:  # The user's `forward` may raise anything.
        if isinstance(error, InputError) or out_of_memory(error):
            raise
        raise InputError(cannot_run(model, inputs, error)) from error
    real = (
        torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found if x.ndim and x.numel()
    )
    if outputs := [x for x in real if x.is_floating_point()]:
        return outputs
    raise InputError(f"{type(model).__name__} gives no floating-point tensor to compare a conversion by.")


def repeatable(model: nn.Module) -> AbstractContextManager[None]:
    """Afterwards the same random numbers come again, so that a model that draws some can be compared."""
    device = placement(model)[0]
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@torch.no_grad()
def try_on(model: nn.Module, inputs: Any) -> list[Tensor] | None:
    """The outputs, or None if the model doesn't take such inputs."""
    try:
        with repeatable(model):
            return run_on(model, inputs)
    except InputError:
        return None


def are_alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).norm() <= _ROUNDING * first.norm())
