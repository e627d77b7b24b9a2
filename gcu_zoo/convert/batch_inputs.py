"""What a model takes of the user's batches. The model settles that, by being tried on the first batch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter
from itertools import takewhile
from operator import itemgetter
from typing import Any

from torch import Tensor, nn

from gcu_zoo.convert.padding import Trimmer
from gcu_zoo.convert.running import (
    are_alike,
    count_of,
    has_rows,
    parameters_of,
    room_for,
    rows_of,
    split,
    tensors_of,
    try_on,
)
from gcu_zoo.errors import InputError

Reading = Callable[[Any], Any]  # A reading turns a batch into the model's inputs.

_LABEL_NAMES = {"label", "labels", "target", "targets", "y"}
_ROWS_AT_ONCE = 4096


class BatchReader:
    """Reads all batches as it reads the first. `forward_args` is as for `convert_activations`."""

    def __init__(self, model: nn.Module, forward_args: int | None = None) -> None:
        self.model, self._forward_args = model, forward_args
        self._reading: Reading | None = None
        self._has_independent_rows: bool | None = None
        self._trimmer = Trimmer(model)

    def inputs_of(self, batch: Any) -> Any:
        self._reading = self._reading or _reading(self.model, batch, self._forward_args)
        try:
            inputs = self._reading(batch)
        except (LookupError, TypeError) as error:
            raise InputError(f"a batch lacks items that the first one has: {batch!r:.80}.") from error
        if not any(tensor.ndim for tensor in tensors_of(inputs)):
            raise InputError(
                f"a batch is a tensor, an (inputs, labels) pair or a dict of tensors, not {batch!r:.80}."
            )
        if not all(tensor.isfinite().all() for tensor in tensors_of(inputs)):
            raise InputError("a batch holds NaN or an infinite value.")
        return inputs

    def can_cut(self, inputs: Any) -> bool:
        """Whether each row is an input of its own, so that batches may be cut and joined."""
        if self._has_independent_rows is None:
            self._has_independent_rows = _has_independent_rows(self.model, inputs)
        return self._has_independent_rows and has_rows(inputs)

    def parts(self, inputs: Any) -> Iterator[tuple[list[int], Any]]:
        """A batch that can be cut, in parts of a modest size without padding, each with its rows' numbers."""
        size = min(max(room_for(inputs), 64), _ROWS_AT_ONCE)
        for number, chunk in enumerate(split(inputs, size)):
            for rows, part in self._trimmer.parts(chunk):
                yield [number * size + row for row in rows], part


def _reading(model: nn.Module, batch: Any, forward_args: int | None) -> Reading:
    if isinstance(batch, Mapping):
        return _by_name(model, batch)
    if not isinstance(batch, Sequence) or isinstance(batch, str) or not batch:
        if (forward_args or 1) > 1:
            raise InputError(
                f"forward_args is {forward_args}, but a batch has one item. Pass [(x, cond), ...]."
            )
        return lambda batch: batch
    if forward_args is not None and forward_args > len(batch):
        raise InputError(f"forward_args is {forward_args}, but a batch has only {len(batch)} items.")
    count = forward_args or _argument_count(model, batch)
    if count > 1:
        return lambda batch: tuple(batch[at] for at in range(count))
    if isinstance(batch[0], Mapping):
        by_name = _by_name(model, batch[0])
        return lambda batch: by_name(batch[0])
    return itemgetter(0)


def _argument_count(model: nn.Module, batch: Sequence[Any]) -> int:
    """The fewest leading items that the model runs on. The rest must be labels.

    An item that `forward` has a place for is a label if it has a label's name and changes no output, or if it
    is a vector of class numbers on which `forward` fails.
    """
    kinds = Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD
    parameters = parameters_of(type(model).forward)
    positional = [parameter for parameter in parameters if parameter.kind in kinds]
    takes_any = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in parameters)
    least = min(max(1, sum(p.default is p.empty for p in positional)), len(batch))
    places = len([*takewhile(lambda parameter: not isinstance(parameter.default, bool), positional)])
    most = len(batch) if takes_any else min(len(batch), places)
    if most <= least or isinstance(batch[0], Mapping):
        return least
    tried = {count: _try_on_some(model, tuple(batch[:count])) for count in range(least, most + 1)}
    fewest = next((count for count, outputs in tried.items() if outputs), None)
    if fewest is None:
        return least  # The model's own error will show.
    for count in range(fewest + 1, most + 1):
        names = [parameter.name for parameter in positional[fewest:count]]
        is_named = bool(names) and _LABEL_NAMES.issuperset(names)
        if outputs := tried[count]:
            is_label = is_named and _includes(outputs, tried[fewest] or [])
        else:
            is_label = is_named or _has_classes(batch[fewest])
        if not is_label:
            raise InputError(
                f"item {count} of a batch may be a label, or {type(model).__name__}'s argument"
                f" {(names or ['*args'])[-1]}. Pass forward_args={count} if the model takes it, or"
                f" forward_args={fewest} if not."
            )
    return fewest


def _has_classes(item: Any) -> bool:
    return isinstance(item, Tensor) and item.ndim == 1 and not item.is_floating_point()


def _by_name(model: nn.Module, batch: Mapping[str, Any]) -> Reading:
    """The fullest reading that the model runs on, without labels where they change nothing."""
    parameters = parameters_of(type(model).forward)
    named = [parameter.name for parameter in parameters if parameter.name in batch]
    tensors = [key for key, value in batch.items() if isinstance(value, Tensor)]
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    fullest = [*named, *(key for key in tensors if key not in named and (takes_any or not named))]
    for keys in dict.fromkeys([(*fullest,), (*(named or batch),)]):
        unlabelled = _items([key for key in keys if key not in _LABEL_NAMES])
        plain = _try_on_some(model, unlabelled(batch))
        labelled = _try_on_some(model, _items(keys)(batch)) if _LABEL_NAMES.intersection(keys) else None
        if labelled and not (plain and _includes(labelled, plain)):
            return _items(keys)
        if plain:
            return unlabelled
    # `forward` may just have another name for the one input. If not, the model's own error will show.
    floats = [key for key in tensors if key not in _LABEL_NAMES and batch[key].is_floating_point()]
    return itemgetter(floats[0]) if len(floats) == 1 and not named else _items(fullest)


def _items(keys: Sequence[str]) -> Reading:
    return lambda batch: {key: batch[key] for key in keys}


def _includes(outputs: list[Tensor], others: list[Tensor]) -> bool:
    return all(any(are_alike(output, other) for output in outputs) for other in others)


def _try_on_some(model: nn.Module, inputs: Any) -> list[Tensor] | None:
    """One batch may be a whole data set, which is too much to run at once."""
    if has_rows(inputs):
        inputs = rows_of(inputs, slice(min(room_for(inputs), _ROWS_AT_ONCE)))
    return try_on(model, inputs)


def _has_independent_rows(model: nn.Module, inputs: Any) -> bool:
    """Whether a row's outputs stay when its neighbour changes. A graph's nodes, or time steps, fail this."""
    if not has_rows(inputs):
        return False
    alone, among = (try_on(model, rows_of(inputs, [0, middle, 0])) for middle in (0, count_of(inputs) - 1))
    alike = [
        first.shape == second.shape and are_alike(first.reshape(3, -1)[::2], second.reshape(3, -1)[::2])
        for first, second in zip(alone or (), among or (), strict=False)
        if len(first) % 3 == 0
    ]
    return bool(alike) and all(alike)
