"""The sample of the user's inputs that a conversion is fitted on, and the part that it is checked on.

The sample is the inputs with the smallest hashes. So it spreads over all that was given, whatever the order,
and no input is both fitted on and held out.
"""

import hashlib
import heapq
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import length_hint
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler
from tqdm import tqdm

from gcu_zoo.convert.batch_inputs import BatchReader
from gcu_zoo.convert.running import count_of, named_tensors, room_for, run_on, split, tensors_of, with_tensors
from gcu_zoo.errors import InputError

# More inputs would change the result little. Large ones count several times, so that 18 batches hold them.
MAX_INPUTS, _FULL_BATCHES = 4608, 18
MIN_INPUTS = 32
_HELD_OUT_EVERY = 9
_STREAM_LIMIT = 64  # How many samples' worth is read of a stream that has no length.
_BATCH_SIZE = 64
_PIECES = 12  # A full batch is cut into so many. Their tensors then fit a CPU's cache, and a backward pass.
_BYTES_IN_MEMORY = 2**25


class _Form:
    """The shapes and types of inputs, which turn their bytes back into tensors."""

    def __init__(self, inputs: Any, is_cut: bool) -> None:
        tensors = tensors_of(inputs)
        self.is_cut, self.room, self.rows = is_cut, room_for(inputs), 1 if is_cut else count_of(inputs)
        self._blank = with_tensors(inputs, (torch.empty_like(x, device="meta") for x in tensors))
        self._shapes = [(-1, *x.shape[1:]) if is_cut else x.shape for x in tensors]
        # Two forms can share a batch if this is equal.
        self.joins = (*self._shapes, *(x.dtype for x in tensors)) if is_cut else self
        # How much of the sample one row, or one uncut batch, takes up. There is always room for enough.
        load = min(max(1, MAX_INPUTS / (_FULL_BATCHES * self.room)), MAX_INPUTS / MIN_INPUTS)
        self.load = min(self.rows * load, MAX_INPUTS / _HELD_OUT_EVERY)

    def inputs_from(self, table: Tensor) -> Any:
        blanks = tensors_of(self._blank)
        widths = [x.shape[self.is_cut :].numel() * x.element_size() for x in blanks]
        tensors = []
        for blank, shape, columns in zip(blanks, self._shapes, table.split(widths, 1), strict=True):
            x = columns.flatten().clone().view(blank.dtype).reshape(shape)
            is_channels_last = x.ndim == 4 and blank.stride(1) < blank.stride(3)
            tensors.append(x.contiguous(memory_format=torch.channels_last) if is_channels_last else x)
        return with_tensors(self._blank, tensors)


@dataclass(frozen=True)
class _Stored:
    """Where one input lies in the sample's file, or one batch that can't be cut."""

    key: int
    form: _Form
    offset: int
    size: int


class StoredBatches:
    """Inputs in a file, in batches of our own size, so that nothing depends on the user's."""

    def __init__(self, file: IO[bytes], stored: list[_Stored], count: int) -> None:
        self.count, self.keys, self._file = count, {item.key for item in stored}, file
        self._batches: list[list[_Stored]] = []
        filling: dict[Any, list[_Stored]] = {}
        for item in stored:
            batch = filling.get(item.form.joins)
            if batch is None or len(batch) == min(item.form.room, _BATCH_SIZE):
                self._batches.append(batch := [])
                filling[item.form.joins] = batch
            batch.append(item)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._batches)

    def in_pieces(self, enough: float = math.inf, full_batches: float = math.inf) -> Iterator[Any]:
        """In smaller batches, until it has given `enough` inputs, or what fills so many batches' room."""
        for batch in self._batches:
            form, inputs = batch[0].form, self._read(batch)
            size = min(max(1, form.room // _PIECES), _BATCH_SIZE)
            for piece in split(inputs, size) if form.is_cut else [inputs]:
                yield piece
                enough, full_batches = enough - count_of(piece), full_batches - count_of(piece) / form.room
                if enough <= 0 or full_batches <= 0:
                    return

    def _read(self, batch: list[_Stored]) -> Any:
        table = np.empty((len(batch), batch[0].size), np.uint8)
        for item, row in zip(batch, table, strict=True):
            self._file.seek(item.offset)
            row[:] = np.frombuffer(self._file.read(item.size), np.uint8)
        return batch[0].form.inputs_from(torch.from_numpy(table))


@dataclass(frozen=True)
class Sample:
    fitting: StoredBatches
    held_out: StoredBatches

    def ranges(self, model: nn.Module) -> dict[str, tuple[float, float]]:
        """The least and the greatest value of each floating-point argument that is fitted on."""
        ends: dict[str, list[float]] = defaultdict(list)
        for inputs in self.fitting:
            for name, x in named_tensors(model, inputs):
                if x.is_floating_point() and x.numel():
                    ends[name] += map(float, x.aminmax())
        return {name: (min(values), max(values)) for name, values in ends.items()}


class _Reservoir:
    """Keeps the inputs with the smallest keys that fit in a sample."""

    def __init__(self, file: IO[bytes]) -> None:
        self.kept: dict[int, _Stored] = {}
        self._file, self._load, self._end = file, 0.0, 0
        self._largest_first: list[int] = []
        self._least_dropped = math.inf
        # For each size, these are the offsets that dropped inputs have freed.
        self._free: dict[int, list[int]] = defaultdict(list)

    def offer(self, form: _Form, data: np.ndarray) -> None:
        if (key := _key(data)) >= self._least_dropped or key in self.kept:
            return
        offset = self._free[len(data)].pop() if self._free[len(data)] else self._end
        self._end = max(self._end, offset + len(data))
        self._write(offset, data)
        self.kept[key] = _Stored(key, form, offset, len(data))
        heapq.heappush(self._largest_first, -key)
        self._load += form.load
        while round(self._load) > MAX_INPUTS:
            dropped = self.kept.pop(-heapq.heappop(self._largest_first))
            self._least_dropped, self._load = dropped.key, self._load - dropped.form.load
            self._free[dropped.size].append(dropped.offset)

    def _write(self, offset: int, data: np.ndarray) -> None:
        try:
            self._file.seek(offset)
            self._file.write(data.data)
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"the conversion's inputs can't be stored in {gettempdir()} ({error.strerror}). Make room"
                " there, or set TMPDIR to another folder."
            ) from error


@contextmanager
def sampled(
    batches: Any, reader: BatchReader, *, least: int = MIN_INPUTS, is_shuffled: bool = False
) -> Iterator[Sample]:
    """Of batches that are known to come in a random order, no more are read than a sample holds."""
    file = SpooledTemporaryFile(_BYTES_IN_MEMORY, prefix="gcu-zoo-")  # noqa: SIM115 (closing may fail)
    try:
        stored = _draw(batches, reader, file, is_shuffled)
        yield _divided(stored, file, reader.model, least)
    finally:
        with suppress(OSError):  # Closing writes again what a full disk has refused.
            file.close()


def require_enough(count: int, least: int = MIN_INPUTS) -> None:
    if count < least:
        raise InputError(
            f"too few inputs: a conversion needs at least {least} different ones to be fitted and checked,"
            f" and got {count}. It does well with several hundred."
        )


def as_batches(batches: Any) -> Iterable[Any]:
    """One tensor, or one mapping such as a tokenizer's output, holds the inputs and not batches of them."""
    if isinstance(batches, Tensor | Mapping):
        return [batches]
    if isinstance(batches, str) or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise InputError(f"batches must be an iterable such as a DataLoader, not {type(batches).__name__}.")
    return batches


def reshuffled(batches: Any, most: float = math.inf) -> Any:
    """For a DataLoader that can be read in any order, one of `most` random inputs. Else the same batches."""
    if type(batches) is not DataLoader or isinstance(batches.dataset, IterableDataset):
        return batches
    if not (batches.batch_size and isinstance(sampler := batches.sampler, Sized)):
        return batches
    indices = range(len(sampler)) if type(sampler) is SequentialSampler else list(sampler)
    shared = (
        "batch_size",
        "collate_fn",
        "drop_last",
        "num_workers",
        "worker_init_fn",
        "multiprocessing_context",
    )
    return DataLoader(
        batches.dataset,
        sampler=random.sample(indices, int(min(most, len(indices)))),
        **{name: getattr(batches, name) for name in shared},
    )


def keys_of(inputs: Any, reader: BatchReader) -> list[int]:
    """The hash of each input in a batch, or the one hash of a batch that can't be cut."""
    if not reader.can_cut(inputs):
        return [_key(_as_bytes(inputs, 1)[0])]
    keys = {
        row: _key(data)
        for rows, part in reader.parts(inputs)
        for row, data in zip(rows, _as_bytes(part, len(rows)), strict=True)
    }
    return [keys[row] for row in range(len(keys))]


def _draw(batches: Any, reader: BatchReader, file: IO[bytes], is_shuffled: bool) -> list[_Stored]:
    batches, reservoir = reshuffled(as_batches(batches), MAX_INPUTS), _Reservoir(file)
    limit = MAX_INPUTS * (1 if is_shuffled else math.inf if length_hint(batches) else _STREAM_LIMIT)
    load, count = 0.0, 0
    for batch in tqdm(batches, "Reading", unit=" batches", delay=2, leave=False, disable=None):
        if not count_of(inputs := reader.inputs_of(batch)):
            continue
        is_cut = reader.can_cut(inputs)
        for rows, part in reader.parts(inputs) if is_cut else [([0], inputs)]:
            form = _Form(part, is_cut)
            for data in _as_bytes(part, len(rows)):
                reservoir.offer(form, data)
            load, count = load + len(rows) * form.load, count + len(rows) * form.rows
        if load >= limit:
            if not is_shuffled:
                warnings.warn(
                    f"the batches have no length, so only their first {count:,} inputs were read. To sample"
                    " from all of them, pass a list or a DataLoader.",
                    stacklevel=5,
                )
            break
    return [reservoir.kept[key] for key in sorted(reservoir.kept)]


@torch.no_grad()
def _divided(stored: list[_Stored], file: IO[bytes], model: nn.Module, least: int) -> Sample:
    """A ninth is held out, or of few inputs up to half, so that the figures rest on enough of them."""

    def count(item: _Stored) -> int:
        """The first axis of a batch that can't be cut may be time, so its answers are counted."""
        output = None if item.form.is_cut else run_on(model, *StoredBatches(file, [item], 0))[0]
        return len(output) if output is not None and output.ndim > 1 else 1

    counts = np.cumsum([0, *map(count, stored)]).tolist()
    require_enough(total := counts[-1], least)
    if len(stored) < 2:
        raise InputError(
            f"too few batches: {type(model).__name__} doesn't take a batch's rows as separate inputs, so a"
            " whole batch is held out. Pass a list of several batches."
        )
    wanted = max(total / _HELD_OUT_EVERY, min(total // 2, MIN_INPUTS))
    cut = min(int(np.searchsorted(counts, wanted)), len(stored) - 1)
    return Sample(
        StoredBatches(file, stored[cut:], total - counts[cut]), StoredBatches(file, stored[:cut], counts[cut])
    )


def _as_bytes(inputs: Any, rows: int) -> np.ndarray:
    flat = (
        x.detach().cpu().clone(memory_format=torch.contiguous_format).flatten() for x in tensors_of(inputs)
    )
    return np.concatenate([x.view(torch.uint8).numpy().reshape(rows, -1) for x in flat], 1)


def _key(data: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(data.data).digest()[:8])
