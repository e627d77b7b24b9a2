"""What a model takes of a user's batch, and what it gives for that."""

from collections.abc import Iterable, Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

from torch import Tensor, nn

from gcu_zoo.compat.torch_internals import tree_leaves, tree_map_only
from gcu_zoo.errors import InputError
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.trace import as_arguments

_LABEL_KEYS = {"label", "labels", "target", "targets", "y"}


def has_rows(inputs: Any) -> bool:
    """Whether a batch is known to be independent inputs along its first axis, and so may be cut or joined."""
    leaves = tree_leaves(inputs)
    are_tables = all(isinstance(leaf, Tensor) and leaf.ndim > 1 for leaf in leaves)
    return isinstance(inputs, Tensor | dict) and are_tables and len({len(leaf) for leaf in leaves}) == 1


def as_batches(batches: Any) -> Iterable[Any]:
    """One tensor, or one mapping such as a tokenizer's output, holds the inputs and not batches of them."""
    if isinstance(batches, Tensor | Mapping):
        return [batches]
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise InputError(f"batches must be an iterable such as a DataLoader, not {type(batches).__name__}.")
    return batches


def inputs_of(batch: Any, model: nn.Module) -> Any:
    """What the model takes of a batch: a tensor, a tuple of arguments or a dict of keyword arguments."""
    if isinstance(batch, Mapping):
        inputs = _named_inputs({k: v for k, v in batch.items() if k not in _LABEL_KEYS}, model)
    elif isinstance(batch, Sequence) and batch and not isinstance(batch, str):
        needed = sum(parameter.default is parameter.empty for parameter in _named_parameters(model))
        inputs = tuple(batch[:needed]) if needed > 1 else batch[0]
        inputs = _named_inputs(inputs, model) if isinstance(inputs, Mapping) else inputs
    else:
        inputs = batch
    tensors = [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]
    if not any(tensor.ndim for tensor in tensors):
        raise InputError(
            f"a batch is a tensor, an (inputs, labels) pair or a dict of tensors, not {batch!r:.80}."
        )
    if not all(tensor.isfinite().all() for tensor in tensors):
        raise InputError("a batch holds NaN or an infinite value.")
    return inputs


def count_of(inputs: Any) -> int:
    return next(len(leaf) for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim)


def run_on(model: nn.Module, inputs: Any) -> Tensor:
    """The model's first floating-point output, on a copy of the inputs that it may change in place."""
    device, dtype = placement(model)
    placed = tree_map_only(
        Tensor, lambda x: x.to(device, dtype if x.is_floating_point() else None, copy=True), inputs
    )
    args, kwargs = as_arguments(model, placed)
    output = model(*args, **kwargs)
    for leaf in tree_leaves(output):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim:
            return leaf
    raise InputError(f"{type(model).__name__} gives no floating-point tensor to compare a conversion by.")


def _named_parameters(model: nn.Module) -> list[Parameter]:
    parameters = list(signature(type(model).forward).parameters.values())[1:]
    return [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]


def _named_inputs(batch: Mapping[str, Any], model: nn.Module) -> Any:
    """The items that `forward` names. If it names none: the only floating-point tensor, or else all."""
    if named := {p.name: batch[p.name] for p in _named_parameters(model) if p.name in batch}:
        return named
    floats = [value for value in batch.values() if isinstance(value, Tensor) and value.is_floating_point()]
    return floats[0] if len(floats) == 1 else dict(batch)
