"""Reading batches of images in worker processes."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from gcu_zoo.errors import InputError

Reader = Callable[[np.ndarray], Any]


def map_in_workers(
    read: Reader, batches: Sequence[np.ndarray], workers: int, pin: bool = False
) -> Iterator[Any]:
    """What `read` gives for each batch of indices, in order."""
    if workers := min(workers, len(batches)) if len(batches) > 1 else 0:
        check_workers_start()
    loader = DataLoader(
        _Reading(read),
        batch_size=None,
        sampler=batches,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_parent,
        generator=torch.Generator(),  # Otherwise the loader draws its seed from the global generator.
    )
    for outcome in loader:
        if isinstance(outcome, InputError):
            raise outcome
        yield outcome


def in_chunks(
    read: Reader, indices: np.ndarray, step: int, workers: int, label: str
) -> Iterator[tuple[np.ndarray, Any]]:
    """Each `step` of the indices with what `read` gives for them, under a progress bar."""
    chunks = np.split(indices, range(step, len(indices), step))
    with progress_bar(len(indices), label) as progress:
        for chunk, outcome in zip(chunks, map_in_workers(read, chunks, workers), strict=True):
            progress.update(len(chunk))
            yield chunk, outcome


def workers_are_forked() -> bool:
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method == "fork"


@cache
def check_workers_start() -> None:
    """Try an idle one. Python waits for ever on a spawned worker that dies before it has read its task."""
    if workers_are_forked():
        return
    worker = multiprocessing.Process()
    worker.start()
    worker.join()
    if worker.exitcode:
        raise InputError(
            "a worker could not start: here each one imports the main script again. Put the script's work"
            ' under `if __name__ == "__main__":`, or set data.num_workers to 0.'
        )


def progress_bar(total: int, label: str) -> tqdm:
    return tqdm(total=total, desc=label, unit=" images", delay=2, leave=False, disable=None)


@dataclass
class _Reading(Dataset):
    read: Reader

    def __getitem__(self, indices: np.ndarray) -> Any:
        try:
            return self.read(indices)
        except InputError as error:
            return error  # Raised in a worker, it would arrive with a traceback in its message.


def _leave_signals_to_parent(_worker: int) -> None:
    """Terminals and schedulers signal every process of a job. A killed worker would look like a crash."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
