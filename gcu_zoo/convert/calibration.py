"""The unlabelled inputs that a conversion is fitted on, and those that it is checked on."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from gcu_zoo.compat.torch_internals import tree_leaves, tree_map_only
from gcu_zoo.convert.batch_inputs import as_batches, count_of, has_rows, inputs_of
from gcu_zoo.errors import InputError

HELD_OUT_EVERY = 9
# What one batch may hold. A token stands for a whole vector, so tokens are far fewer than pixels' values.
_MOST_INPUTS, _MOST_VALUES, _MOST_TOKENS = 64, 64 * 3 * 224 * 224, 2048
# Past either of these the rest of the user's batches isn't read, as it would change the result little.
MAX_INPUTS, _MAX_FULL_BATCHES = 4608, 18
_PIECES = 6  # of a full batch, for a pass that keeps its tensors for a backward pass


class StoredBatches:
    """Batches on disk, so that they can be gone through again and memory doesn't grow with their number."""

    def __init__(self, folder: Path, batch_first: bool) -> None:
        self.sizes: list[int] = []
        self._folder, self._batch_first = folder, batch_first
        folder.mkdir()

    def add(self, inputs: Any) -> None:
        # A copy, because a slice would take its whole base along.
        copied = tree_map_only(Tensor, lambda x: x.detach().to("cpu", copy=True), inputs)
        torch.save(copied, self._folder / str(len(self)))
        self.sizes.append(count_of(inputs))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Any:
        return torch.load(self._folder / str(index), weights_only=False)  # a file that `add` has just written

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def with_progress(self, label: str) -> Iterable[Any]:
        return tqdm(self, label, unit=" batches", delay=2, leave=False, disable=None)

    def in_pieces(self, enough: float = math.inf) -> Iterator[Any]:
        """In smaller batches, until `enough` inputs have been given."""
        for inputs, size in zip(self, self.sizes, strict=True):
            is_divisible = self._batch_first and has_rows(inputs)
            yield from (
                _split(inputs, max(1, _inputs_that_fit(inputs) // _PIECES)) if is_divisible else [inputs]
            )
            if (enough := enough - size) <= 0:
                return


@contextmanager
def stored_batches(batches: Any, model: nn.Module) -> Iterator[tuple[StoredBatches, StoredBatches]]:
    """The inputs to fit on, and those held out: every ninth, or every ninth batch if those can't be cut."""
    batch_first = all(getattr(module, "batch_first", True) for module in model.modules())
    given = (inputs_of(batch, model) for batch in as_batches(batches))
    with TemporaryDirectory(prefix="gcu-zoo-") as folder:
        fitting, held_out = (
            StoredBatches(Path(folder, name), batch_first) for name in ("fitting", "held_out")
        )
        load, count = 0.0, 0
        for number, inputs in enumerate(_regrouped(given) if batch_first else given):
            if batch_first and has_rows(inputs):
                is_held_out = torch.arange(count, count + count_of(inputs)) % HELD_OUT_EVERY == 0
                for part, rows in (held_out, is_held_out), (fitting, ~is_held_out):
                    if rows.any():
                        part.add(tree_map_only(Tensor, itemgetter(rows), inputs))
            else:
                (fitting if number % HELD_OUT_EVERY else held_out).add(inputs)
            load, count = load + count_of(inputs) / _inputs_that_fit(inputs), count + count_of(inputs)
            if load >= _MAX_FULL_BATCHES or count >= MAX_INPUTS:
                break
        if not (fitting and held_out):
            raise InputError(
                "a conversion needs at least 2 inputs, or 2 batches where it can't cut them, and does well"
                " with several hundred inputs."
            )
        yield fitting, held_out


def _regrouped(batches: Iterable[Any]) -> Iterator[Any]:
    """In batches of our own size, so that neither the result nor the memory depends on the caller's."""
    waiting = None
    for inputs in batches:
        if waiting is not None and has_rows(inputs) and _form(waiting) == _form(inputs):
            joined = (
                torch.cat([waiting, inputs])
                if isinstance(inputs, Tensor)
                else {key: torch.cat([waiting[key], value]) for key, value in inputs.items()}
            )
            waiting, inputs = None, joined
        if waiting is not None:
            yield waiting
            waiting = None
        if not has_rows(inputs):
            yield inputs
            continue
        for part in _split(inputs, size := min(_inputs_that_fit(inputs), _MOST_INPUTS)):
            if count_of(part) == size:
                yield part
            else:
                waiting = part
    if waiting is not None:
        yield waiting


def _inputs_that_fit(inputs: Any) -> int:
    """How many inputs like these one batch has room for."""
    first = next(leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor) and leaf.ndim)
    room = _MOST_VALUES if first.is_floating_point() else _MOST_TOKENS
    return max(1, room // max(first.shape[1:].numel(), 1))


def _form(inputs: Any) -> Any:
    return tree_map_only(Tensor, lambda x: (x.shape[1:], x.dtype), inputs)


def _split(inputs: Any, size: int) -> Iterator[Any]:
    for start in range(0, count_of(inputs), size):
        yield tree_map_only(Tensor, itemgetter(slice(start, start + size)), inputs)
